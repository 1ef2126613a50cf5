//! Pulls that are running, and pulls that have stopped and keep their layers and downloads for the next try.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::records::{self, Origin, PullRecord, PulledLayer};
use super::{Store, StoreState, unique_name};
use crate::base::error::{Context, Result};
use crate::base::text;
use crate::format_err;
use crate::host::fs;
use crate::image::digest::Digest;
use crate::image::download::Download;
use crate::image::rate::Rate;
use crate::image::reference::Reference;
use crate::image::registry::SharedDocument;
use crate::image::workers::FILES;

#[derive(Default)]
pub(super) struct Pulls {
    /// By the path of the record.
    pub entries: BTreeMap<PathBuf, PullEntry>,
    /// By `download_key`. Each is here for as long as an entry has it.
    downloads: HashMap<String, SharedDownload>,
}

struct SharedDownload {
    entries: usize,
    download: Arc<Download>,
    /// Held by the one [`Claim`].
    lock: Arc<Mutex<()>>,
}

/// All callers that pull one manifest under one name. It holds the layers, whether they are here yet or not.
pub(super) struct PullEntry {
    pub record: PullRecord,
    /// One for each layer of the record.
    pub downloads: Vec<Arc<Download>>,
    /// Zero once it has stopped.
    pub callers: usize,
    /// When it began or stopped.
    pub since: Instant,
    /// Present while nobody has asked for it. It keeps the manifest and the config for the pull that will follow.
    pub prefetch: Option<Prefetch>,
}

pub type Prefetch = Vec<Arc<SharedDocument>>;

/// How far a pull has come.
pub struct PullStatus {
    pub name: String,
    pub is_running: bool,
    pub is_prefetch: bool,
    /// Since it began, or since it stopped.
    pub age: Duration,
    /// Zero while the manifest is being fetched.
    pub layers: usize,
    pub finished_layers: usize,
    /// Of all layers, as the registry sends them.
    pub total_bytes: u64,
    pub arrived_bytes: u64,
    pub bytes_per_second: u64,
    /// Its downloads, and its layers that no image has.
    pub disk_bytes: u64,
}

impl PullStatus {
    pub fn missing_bytes(&self) -> u64 {
        self.total_bytes - self.arrived_bytes
    }

    /// At the present rate, and without the unpacking that is left.
    pub fn time_left(&self) -> Option<Duration> {
        let missing = Some(self.missing_bytes()).filter(|&missing| missing > 0)?;
        Duration::try_from_secs_f64(missing as f64 / self.bytes_per_second as f64).ok()
    }
}

impl Display for PullStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [arrived, total, rate] = [self.arrived_bytes, self.total_bytes, self.bytes_per_second].map(text::size);
        write!(f, "{} of {} layers ready, {arrived} of {total} at {rate}/s", self.finished_layers, self.layers)?;
        self.time_left().map_or(Ok(()), |left| write!(f, ", {} left", text::duration(left.as_secs_f64())))
    }
}

/// One caller's part in a pull. Whatever works on the pull's files holds this, so a stopped pull's files lie still.
pub struct Running {
    store: Arc<Store>,
    path: PathBuf,
}

/// The sole right to fill, read and clear a download.
pub struct Claim {
    download: Arc<Download>,
    _lock: OwnedMutexGuard<()>,
    _pull: Arc<Running>,
}

/// A blob from one registry is no proof of a blob from another, so the registry is part of it.
fn download_key(registry: &str, layer: &PulledLayer) -> String {
    Digest::of(format!("{registry} {} {}", layer.blob, layer.size).as_bytes()).hex().to_owned()
}

impl Store {
    /// Lists a pull in memory only, for as long as it has no manifest.
    pub(in crate::image) fn list_pull(self: &Arc<Self>, record: PullRecord, is_prefetch: bool) -> Running {
        self.join_or_add(record, is_prefetch.then(Vec::new)).0
    }

    /// Joins or resumes the same pull, or records a new one. Blocks.
    pub(in crate::image) fn begin_pull(
        self: &Arc<Self>,
        record: PullRecord,
        prefetch: Option<Prefetch>,
    ) -> Result<Running> {
        let encoded = records::encode(&record)?;
        let is_prefetch = prefetch.is_some();
        let (running, is_new) = self.join_or_add(record, prefetch);
        if let Some(status) = running.status().filter(|_| !is_prefetch) {
            self.make_room(status.missing_bytes());
        }
        if is_new {
            // Not synced: a record that a power cut damages costs only a download.
            std::fs::write(&running.path, encoded).context("recording the pull")?;
        }
        if is_prefetch {
            self.ensure_room_for_prefetch()?;
        }
        Ok(running)
    }

    fn join_or_add(self: &Arc<Self>, record: PullRecord, prefetch: Option<Prefetch>) -> (Running, bool) {
        let mut state = self.state();
        let same = state.pulls.entries.iter().find(|(_, entry)| entry.record == record).map(|(path, _)| path.clone());
        let is_new = same.is_none();
        let path = same.unwrap_or_else(|| self.dir.join(format!("pulls/{}.json", unique_name())));
        if is_new {
            state.add_pull(path.clone(), record, |key| self.download_path(key));
        }
        if let Some(entry) = state.pulls.entries.get_mut(&path) {
            entry.since = if entry.callers == 0 { Instant::now() } else { entry.since };
            if entry.callers == 0 || prefetch.is_none() {
                entry.prefetch = prefetch;
            }
            entry.callers += 1;
        }
        (Running { store: self.clone(), path }, is_new)
    }

    /// A new name each time, because an earlier download of the same blob may still be in the trash.
    fn download_path(&self, key: &str) -> PathBuf {
        self.dir.join(format!("downloads/{key}-{}", unique_name()))
    }

    /// What no readable record names is trash. Blocks.
    pub(super) fn load_pulls(&self, state: &mut StoreState) -> Result<()> {
        let paths_in = |directory| {
            let dir = self.dir.join(directory);
            fs::names_in(&dir).map(|names| names.into_iter().map(move |name| (dir.join(&name), name)))
        };
        let mut directories = HashMap::new();
        for (path, name) in paths_in("downloads")? {
            let key = name.split('-').next().unwrap_or_default().to_owned();
            state.trash.extend(directories.insert(key, path));
        }
        for (path, _) in paths_in("pulls")? {
            match records::read(&path) {
                Ok(record) => {
                    state.add_pull(path, record, |key| {
                        directories.remove(key).unwrap_or_else(|| self.download_path(key))
                    });
                }
                Err(error) => {
                    tracing::warn!("a stopped pull will start over: {error}");
                    state.trash.push(path);
                }
            }
        }
        state.trash.extend(directories.into_values());
        for SharedDownload { download, .. } in state.pulls.downloads.values() {
            download.scan().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(())
    }

    /// Oldest first.
    pub fn pulls(&self) -> Vec<PullStatus> {
        let state = self.state();
        let in_images = state.layers_in_images();
        state.pulls.entries.values().map(|entry| state.status(entry, |layer| in_images.contains(layer))).collect()
    }

    /// The running pull of a name, once it has its manifest.
    pub fn running_pull(&self, name: &str) -> Option<PullStatus> {
        let name = name.parse::<Reference>().ok()?.to_string();
        let state = self.state();
        let is_it = |entry: &&PullEntry| entry.callers > 0 && entry.record.name == name && !entry.downloads.is_empty();
        state.pulls.entries.values().find(is_it).map(|entry| state.status(entry, |_| true))
    }
}

impl StoreState {
    fn add_pull(&mut self, path: PathBuf, record: PullRecord, mut directory_for: impl FnMut(&str) -> PathBuf) {
        self.hold(&record.layer_names());
        let share = |layer: &PulledLayer| {
            let shared = self.pulls.downloads.entry(download_key(&record.registry, layer)).or_insert_with_key(|key| {
                let download = Arc::new(Download::new(directory_for(key), layer.size));
                SharedDownload { entries: 0, download, lock: Arc::default() }
            });
            shared.entries += 1;
            shared.download.clone()
        };
        let downloads = record.layers.iter().map(share).collect();
        self.pulls
            .entries
            .insert(path, PullEntry { record, downloads, callers: 0, since: Instant::now(), prefetch: None });
    }

    /// Forgets a pull, and returns the paths that the caller must have removed.
    pub(super) fn take_pull(&mut self, path: PathBuf) -> Vec<PathBuf> {
        let Some(PullEntry { record, .. }) = self.pulls.entries.remove(&path) else { return Vec::new() };
        self.release(&record.layer_names());
        let mut paths = vec![path];
        for key in record.layers.iter().map(|layer| download_key(&record.registry, layer)) {
            let Some(shared) = self.pulls.downloads.get_mut(&key) else { continue };
            shared.entries -= 1;
            if shared.entries == 0 {
                paths.extend(self.pulls.downloads.remove(&key).map(|shared| shared.download.dir.clone()));
            }
        }
        if self.pulls.downloads.is_empty() {
            self.pulls.downloads.shrink_to_fit();
        }
        paths
    }

    pub(super) fn downloads(&self) -> impl Iterator<Item = &Arc<Download>> {
        self.pulls.downloads.values().map(|shared| &shared.download)
    }

    /// `is_in_an_image` tells which layers do not count towards `disk_bytes`.
    pub(super) fn status(&self, entry: &PullEntry, is_in_an_image: impl Fn(&str) -> bool) -> PullStatus {
        let mut status = PullStatus {
            name: entry.record.name.clone(),
            is_running: entry.callers > 0,
            is_prefetch: entry.prefetch.is_some(),
            age: entry.since.elapsed(),
            layers: entry.downloads.len(),
            finished_layers: 0,
            total_bytes: 0,
            arrived_bytes: 0,
            bytes_per_second: 0,
            disk_bytes: 0,
        };
        for (layer, download) in entry.record.layers.iter().zip(&entry.downloads) {
            let origin = Origin { registry: entry.record.registry.clone(), blob: layer.blob.clone() };
            let stored = self.layer(layer.diff_id.hex());
            let is_finished = stored.as_ref().is_some_and(|stored| stored.origins.contains(&origin));
            let saved = download.usage().bytes;
            let rate = download.progress.borrow().rate;
            let arrived = if is_finished { layer.size } else { download.arrived() };
            let unpacked = stored.filter(|_| !is_in_an_image(layer.diff_id.hex()));
            status.finished_layers += usize::from(is_finished);
            // A manifest may claim any size.
            status.total_bytes = status.total_bytes.saturating_add(layer.size);
            status.arrived_bytes = status.arrived_bytes.saturating_add(arrived);
            status.bytes_per_second += rate.map_or(0, |rate| rate.bytes_per_second() as u64);
            status.disk_bytes += saved + unpacked.map_or(0, |layer| layer.usage.bytes);
        }
        status
    }
}

impl Running {
    pub fn status(&self) -> Option<PullStatus> {
        let state = self.store.state();
        state.pulls.entries.get(&self.path).map(|entry| state.status(entry, |_| true))
    }

    /// Waits for any earlier claim on the layer's download to end.
    pub async fn claim(self: &Arc<Self>, registry: &str, layer: &PulledLayer) -> Result<Arc<Claim>> {
        let shared = |shared: &SharedDownload| (shared.download.clone(), shared.lock.clone());
        let found = self.store.state().pulls.downloads.get(&download_key(registry, layer)).map(shared);
        let (download, lock) = found.ok_or_else(|| format_err!(Other, "the pull has no such layer"))?;
        let claim = Claim { download, _lock: lock.lock_owned().await, _pull: self.clone() };
        let prepare = move || {
            fs::make_dir(&claim.dir, 0o700)?;
            claim.scan()?;
            claim.update_quietly(|progress| progress.rate = Some(Rate::begin()));
            Ok(Arc::new(claim))
        };
        FILES.run(prepare).await
    }

    /// The image is listed, so the last caller removes the pull's files before it answers. Blocks.
    pub fn finish(self: Arc<Self>) {
        let mut state = self.store.state();
        let is_last = state.pulls.entries.get(&self.path).is_some_and(|entry| entry.callers == 1);
        if is_last && Arc::strong_count(&self) == 1 {
            let mut paths = state.take_pull(self.path.clone());
            drop(state);
            paths.retain(|path| fs::remove_tree(path).is_err());
            state = self.store.state();
            state.trash.extend(paths);
            self.store.collect_soon(&mut state);
        }
        // Before `self`, whose drop takes the lock.
        drop(state);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut state = self.store.state();
        let Some(entry) = state.pulls.entries.get_mut(&self.path) else { return };
        entry.callers -= 1;
        if entry.callers > 0 {
            return;
        }
        entry.since = Instant::now();
        if entry.downloads.is_empty() {
            state.take_pull(self.path.clone());
        } else {
            self.store.pull_stopped.notify_one();
        }
    }
}

impl Deref for Claim {
    type Target = Download;

    fn deref(&self) -> &Download {
        &self.download
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.set_idle();
    }
}
