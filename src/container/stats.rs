//! What a container has consumed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tracing::{Instrument, warn};

use super::handle::Container;
use super::meters::{SCAN_INTERVAL, Scan};
use crate::base::api::{ContainerAttributes, ContainerStats, FilesystemIdentifier, FilesystemUsage, UInt64Value};
use crate::base::error::Result;
use crate::host::cgroup::{Usage, members};
use crate::host::quota::SCANS;
use crate::host::{fs, now};
use crate::monitor::progress::Progress;

/// `mountpoint` is how kubelet finds the filesystem.
pub fn filesystem_usage(mountpoint: &std::path::Path, timestamp: i64, usage: fs::Usage) -> FilesystemUsage {
    FilesystemUsage {
        timestamp,
        fs_id: Some(FilesystemIdentifier { mountpoint: mountpoint.display().to_string() }),
        used_bytes: Some(UInt64Value { value: usage.bytes }),
        inodes_used: Some(UInt64Value { value: usage.inodes }),
    }
}

/// What the files of all containers take, whether they run or have exited.
pub async fn total_disk_usage(all: &[Arc<Container>]) -> fs::Usage {
    let created = all.iter().filter(|container| container.progress() != Progress::Creating);
    let each = join_all(created.map(Container::disk_usage)).await.into_iter().flatten();
    each.fold(fs::Usage::default(), |sum, (_, usage)| fs::Usage {
        bytes: sum.bytes + usage.bytes,
        inodes: sum.inodes + usage.inodes,
    })
}

impl Container {
    /// What cannot be read is absent, and is no error: one would void kubelet's whole round of eviction.
    pub async fn stats(self: &Arc<Self>) -> Result<ContainerStats> {
        // First, because it may wait, and the other figures should be fresh.
        let disk = self.disk_usage().await;
        let Usage { cpu, memory, swap, io } = self.usage().await?;
        let attributes = ContainerAttributes {
            id: self.id.to_string(),
            metadata: Some(self.record.metadata.clone()),
            labels: self.record.labels.clone(),
            annotations: self.record.annotations.clone(),
        };
        let cpu = cpu.map(|cpu| self.meters.cpu.rate(cpu));
        let writable_layer = disk.map(|(at, usage)| filesystem_usage(self.node.images.dir(), at, usage));
        Ok(ContainerStats { attributes: Some(attributes), cpu, memory, swap, io, writable_layer })
    }

    /// Blocks.
    pub fn processes(&self) -> Result<Vec<i32>> {
        if self.run().is_ok() { members(&self.cgroup_dir()) } else { Ok(Vec::new()) }
    }

    /// With its timestamp.
    async fn disk_usage(self: &Arc<Self>) -> Option<(i64, fs::Usage)> {
        let disk = &self.meters.disk;
        let has_exited = matches!(self.progress(), Progress::Exited(_));
        let is_due = disk.send_if_modified(|disk| {
            let Some(wait) = disk.wait_for_new_scan(has_exited) else { return false };
            disk.awaited_until = Some(Instant::now() + wait);
            true
        });
        if is_due {
            tokio::spawn(self.clone().scan_files(has_exited).instrument(self.span.clone()));
        }
        let deadline = disk.borrow().awaited_until;
        if let Some(deadline) = deadline {
            let mut changes = disk.subscribe();
            let _ =
                tokio::time::timeout_at(deadline.into(), changes.wait_for(|disk| disk.awaited_until.is_none())).await;
        }
        disk.borrow().latest
    }

    async fn scan_files(self: Arc<Self>, began_after_exit: bool) {
        let this = self.clone();
        let scanned = SCANS.run(move || {
            let began = Instant::now();
            let (usage, outcome) = fs::usage_while_in_use(&this.files_dir(), "work");
            let is_removed = outcome.is_err() && this.token.is_cancelled() && !this.layer_dir().exists();
            Ok((usage, outcome.err().filter(|_| !is_removed), began.elapsed()))
        });
        let (usage, error, took) =
            scanned.await.unwrap_or_else(|error| (Default::default(), Some(error), Duration::ZERO));
        let failed_before = self.meters.disk.borrow().last_scan.is_some_and(|scan| scan.failed);
        if let Some(error) = error.as_ref().filter(|_| !failed_before) {
            warn!("the container's disk usage may be reported too low: {error}");
        }
        self.meters.disk.send_modify(|disk| {
            // A scan that failed has counted only a part, so it can raise the figure but not lower it.
            let known = disk.latest.map_or(0, |(_, known)| known.bytes);
            if error.is_none() || usage.bytes > known {
                disk.latest = Some((now(), usage));
            }
            // However many files a container has, scanning them takes a twentieth of the time at most.
            let fresh_until = Instant::now() + SCAN_INTERVAL.max(took * 20);
            disk.last_scan = Some(Scan { fresh_until, began_after_exit, failed: error.is_some() });
            disk.awaited_until = None;
        });
    }
}
