//! What a container has consumed.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Container;
use crate::base::api::{
    ContainerAttributes, ContainerStats, CpuUsage, FilesystemIdentifier, FilesystemUsage, UInt64Value,
};
use crate::base::error::Result;
use crate::base::lock;
use crate::host::cgroup::Usage;
use crate::host::{blocking, fs, now};

/// A walk of the writable layer that takes longer goes on in the background, and the last figure is given.
const WALK_PATIENCE: Duration = Duration::from_millis(100);
const WALK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Meters {
    cpu: CpuMeter,
    disk: Mutex<Disk>,
}

#[derive(Default)]
struct Disk {
    /// With its timestamp.
    latest: Option<(i64, fs::Usage)>,
    fresh_until: Option<Instant>,
    walking: bool,
}

/// Turns cumulative CPU time into a rate.
#[derive(Default)]
pub struct CpuMeter(Mutex<Option<Sample>>);

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    used: u64,
    rate: Option<u64>,
}

impl CpuMeter {
    pub fn rate(&self, usage: CpuUsage) -> CpuUsage {
        let (used, mut last) = (usage.usage_core_nano_seconds.map_or(0, |used| used.value), lock(&self.0));
        let sample = match *last {
            // Over a shorter time the figure would be mostly noise.
            Some(last) if last.at.elapsed() < Duration::from_millis(500) => last,
            last => {
                let rate =
                    last.map(|last| (used.saturating_sub(last.used) as f64 / last.at.elapsed().as_secs_f64()) as u64);
                Sample { at: Instant::now(), used, rate }
            }
        };
        *last = Some(sample);
        CpuUsage { usage_nano_cores: sample.rate.map(|value| UInt64Value { value }), ..usage }
    }
}

/// `mountpoint` is how kubelet finds the filesystem.
pub fn filesystem_usage(mountpoint: &std::path::Path, timestamp: i64, usage: fs::Usage) -> FilesystemUsage {
    FilesystemUsage {
        timestamp,
        fs_id: Some(FilesystemIdentifier { mountpoint: mountpoint.display().to_string() }),
        used_bytes: Some(UInt64Value { value: usage.bytes }),
        inodes_used: Some(UInt64Value { value: usage.inodes }),
    }
}

impl Container {
    /// What cannot be read is absent, and is no error: one would void kubelet's whole round of eviction.
    pub async fn stats(self: &Arc<Self>) -> Result<ContainerStats> {
        let this = self.clone();
        let read =
            move || Ok(this.run().map(|_| this.node().cgroups.usage(&this.record.cgroup.path)).unwrap_or_default());
        let Usage { cpu, memory, swap, io } = blocking(read).await?;
        let attributes = ContainerAttributes {
            id: self.id.to_string(),
            metadata: Some(self.record.metadata.clone()),
            labels: self.record.labels.clone(),
            annotations: self.record.annotations.clone(),
        };
        let (cpu, writable_layer) = (cpu.map(|cpu| self.meters.cpu.rate(cpu)), self.writable_layer().await);
        Ok(ContainerStats { attributes: Some(attributes), cpu, memory, swap, io, writable_layer })
    }

    pub fn last_disk_usage(&self) -> Option<fs::Usage> {
        lock(&self.meters.disk).latest.map(|(_, usage)| usage)
    }

    async fn writable_layer(self: &Arc<Self>) -> Option<FilesystemUsage> {
        let is_due = {
            let mut disk = lock(&self.meters.disk);
            disk.fresh_until.is_none_or(|until| until <= Instant::now()) && !std::mem::replace(&mut disk.walking, true)
        };
        if is_due {
            let this = self.clone();
            let _ =
                tokio::time::timeout(WALK_PATIENCE, tokio::task::spawn_blocking(move || this.walk_writable_layer()))
                    .await;
        }
        let (timestamp, usage) = lock(&self.meters.disk).latest?;
        Some(filesystem_usage(self.node().images.dir(), timestamp, usage))
    }

    fn walk_writable_layer(&self) {
        let began = Instant::now();
        let usage = fs::usage(&self.layer_dir().join("upper"));
        let mut disk = lock(&self.meters.disk);
        // However many files a container has, walking them takes a twentieth of the time at most.
        let fresh_until = Some(Instant::now() + WALK_INTERVAL.max(began.elapsed() * 20));
        *disk = Disk { latest: usage.ok().map(|usage| (now(), usage)).or(disk.latest), fresh_until, walking: false };
    }
}
