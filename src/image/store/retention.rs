//! How long stopped pulls keep what has arrived.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::unfinished::{PullEntry, PullStatus};
use super::{Store, StoreState};
use crate::base::error::Result;
use crate::ensure;
use crate::image::workers::FILES;

/// kubelet looks at the disk every ten seconds, and this must come first.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A layer needs room for its download and its files, which are seldom more than three times as large.
const DISK_BYTES_PER_BYTE: u64 = 4;

#[derive(Clone, Copy)]
pub struct Retention {
    pub time: Duration,
    pub bytes: u64,
    /// Nothing is kept while less of the disk than this is free.
    pub min_free_percent: u8,
}

impl Store {
    /// Runs for good, and sleeps while no pull is stopped.
    pub(super) async fn enforce_retention(self: Arc<Self>) {
        loop {
            let has_stopped_pull = self.state().pulls.entries.values().any(|entry| entry.callers == 0);
            if has_stopped_pull {
                let store = self.clone();
                let _ = FILES.run(move || Ok(store.trim(store.is_disk_short(0)))).await;
            }
            let pause = if has_stopped_pull { CHECK_INTERVAL } else { Duration::MAX };
            let _ = tokio::time::timeout(pause, self.pull_stopped.notified()).await;
        }
    }

    /// Frees what stopped pulls keep, if a pull that has `bytes` to fetch would leave the disk short. Blocks.
    pub(in crate::image) fn make_room(self: &Arc<Self>, bytes: u64) {
        if self.is_disk_short(bytes.saturating_mul(DISK_BYTES_PER_BYTE)) && self.trim(true) {
            // If this fails, the collector's thread tries again and logs why.
            let _ = self.collect();
        }
    }

    /// A prefetch takes only room that it may keep, counting what all running pulls have still to fetch. Blocks.
    pub(in crate::image) fn ensure_room_for_prefetch(&self) -> Result<()> {
        let Retention { time, bytes, .. } = self.settings.retention;
        let (mut needed, mut kept) = (0u64, 0u64);
        for pull in self.pulls() {
            let to_come = if pull.is_running { pull.missing_bytes().saturating_mul(DISK_BYTES_PER_BYTE) } else { 0 };
            needed = needed.saturating_add(to_come);
            if pull.is_prefetch || !pull.is_running {
                kept = kept.saturating_add(pull.disk_bytes).saturating_add(to_come);
            }
        }
        let has_room = !time.is_zero() && kept < bytes && !self.is_disk_short(needed);
        ensure!(has_room, Exhausted, "the limits on what stopped pulls keep leave no room for it");
        Ok(())
    }

    /// Frees what all stopped pulls keep, and returns them.
    pub async fn discard_stopped_pulls(self: &Arc<Self>) -> Result<Vec<PullStatus>> {
        let mut stopped = self.pulls();
        stopped.retain(|pull| !pull.is_running);
        self.trim(true);
        self.collect_now().await.map(|()| stopped)
    }

    /// Counts as kubelet does: the space that anyone may use, of all there is.
    fn is_disk_short(&self, needed: u64) -> bool {
        rustix::fs::statvfs(&self.dir).is_ok_and(|disk| {
            let reserve = disk.f_blocks * u64::from(self.settings.retention.min_free_percent) / 100;
            disk.f_bavail < reserve.saturating_add(needed / disk.f_frsize.max(1))
        })
    }

    /// Says whether it gave up any pull.
    fn trim(self: &Arc<Self>, keep_nothing: bool) -> bool {
        let retention = self.settings.retention;
        let mut state = self.state();
        let excess =
            state.excess_pulls(if keep_nothing { Retention { time: Duration::ZERO, ..retention } } else { retention });
        let has_excess = !excess.is_empty();
        for path in excess {
            let files = state.take_pull(path);
            state.trash.extend(files);
        }
        self.collect_soon(&mut state);
        has_excess
    }
}

impl StoreState {
    pub(super) fn layers_in_images(&self) -> HashSet<&str> {
        self.images.values().flat_map(|record| &record.image.layers).map(String::as_str).collect()
    }

    /// The stopped pulls that are too old, that do not fit beside the newer ones, or that alone keep nothing.
    fn excess_pulls(&self, retention: Retention) -> Vec<PathBuf> {
        let mut entries: Vec<_> = self.pulls.entries.iter().collect();
        entries.sort_by_key(|(_, entry)| std::cmp::Reverse((entry.callers > 0, entry.since)));
        let mut kept: HashSet<_> = self.layers_in_images().into_iter().map(Kept::Layer).collect();
        let mut room = retention.bytes;
        let mut excess = Vec::new();
        for (path, entry) in entries {
            let own: HashSet<_> = self.kept_by(entry).filter(|(part, _)| !kept.contains(part)).collect();
            let bytes: u64 = own.iter().map(|(_, bytes)| bytes).sum();
            if entry.callers == 0 {
                let keeps_manifest = entry.prefetch.is_some() && matches!(self.find(&entry.record.name), Ok(None));
                if (bytes == 0 && !keeps_manifest) || bytes > room || entry.since.elapsed() >= retention.time {
                    excess.push(path.clone());
                    continue;
                }
                room -= bytes;
            }
            kept.extend(own.into_iter().map(|(part, _)| part));
        }
        excess
    }

    /// Each with its size on disk.
    fn kept_by<'a>(&'a self, entry: &'a PullEntry) -> impl Iterator<Item = (Kept<'a>, u64)> {
        let downloads = entry.downloads.iter().map(|download| (Kept::Download(&download.dir), download.usage().bytes));
        let names = entry.record.layers.iter().map(|layer| layer.diff_id.hex());
        downloads.chain(names.filter_map(|name| Some((Kept::Layer(name), self.layer(name)?.usage.bytes))))
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Kept<'a> {
    Layer(&'a str),
    Download(&'a PathBuf),
}
