//! How far a container has come. The daemon and the monitor both read and write this, and a monitor outlives upgrades,
//! so it may only ever be added to. The reading and the writing block.
//!
//! It is kept in the container's record. If the record cannot be written, as on a disk that has turned read-only, it is
//! a fallback file beside the bundle, until the daemon has moved the exit to the record.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;
use crate::host::process::Identity;
use crate::host::record::RecordFile;

/// The first line of a container's record. Once a monitor is launched, only it writes there until it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Creating,
    Created,
    Launched,
    Running(Run),
    Exited(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub started_at: i64,
    pub monitor: Identity,
    /// The container's first process, or the pod's gVisor.
    pub process: Identity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub started_at: i64,
    pub finished_at: i64,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// What `wait` said.
    Waited {
        code: i32,
        oom_killed: bool,
    },
    StartFailed,
    /// A stop killed a slow start, monitor and all. The program may or may not have run.
    StoppedWhileStarting,
    /// The monitor or gVisor died, or the node restarted, before an exit was recorded.
    Unknown,
}

impl Ending {
    /// containerd's, which kubelet and its users know.
    pub fn code_and_reason(self) -> (i32, &'static str) {
        match self {
            // A program that outlives a child's OOM kill and succeeds has completed.
            Self::Waited { code: 0, .. } => (0, "Completed"),
            Self::Waited { code, oom_killed: true } => (code, "OOMKilled"),
            Self::Waited { code, .. } => (code, "Error"),
            Self::StartFailed => (128, "StartError"),
            // kubelet's own words for a container that was killed unseen.
            Self::StoppedWhileStarting => (137, "ContainerStatusUnknown"),
            Self::Unknown => (255, "Unknown"),
        }
    }
}

#[derive(Clone)]
pub struct ProgressFiles {
    record: RecordFile,
    fallback: PathBuf,
}

impl ProgressFiles {
    pub fn new(record: RecordFile, bundle: &Path) -> Self {
        Self { record, fallback: bundle.with_added_extension("progress") }
    }

    pub fn write(&self, progress: Progress) -> Result<()> {
        self.record.set_progress(&progress).map(drop).or_else(|error| self.write_fallback(progress).or(Err(error)))
    }

    pub fn write_and_sync(&self, progress: Progress) -> Result<()> {
        self.sync_to_record(progress).or_else(|error| self.write_fallback(progress).or(Err(error)))
    }

    fn sync_to_record(&self, progress: Progress) -> Result<()> {
        self.record.set_progress(&progress)?.sync_data().context(self.record.path().display())
    }

    fn write_fallback(&self, progress: Progress) -> Result<()> {
        // It is removed with the record, and so would stay for good.
        ensure!(self.record.may_exist(), NotFound, "the container has no record");
        fs::write_durably(&self.fallback, &serde_json::to_vec(&progress)?)
    }

    fn read_fallback(&self) -> Result<Option<Progress>> {
        let text = fs::if_exists(std::fs::read(&self.fallback)).context(self.fallback.display())?;
        Ok(text.and_then(|text| serde_json::from_slice(&text).ok()))
    }

    /// An error of kind `Invalid` means damage.
    pub fn read(&self) -> Result<Progress> {
        // First, because it is removed once the record has the exit.
        match self.read_fallback()? {
            Some(exited @ Progress::Exited(_)) => Ok(exited),
            Some(running) => self.record.progress().map(|recorded| later_of(recorded, running)),
            None => self.record.progress(),
        }
    }

    /// The progress, given what the record has just said.
    pub fn update(&self, recorded: Progress) -> Result<Progress> {
        Ok(self.read_fallback()?.map_or(recorded, |fallback| later_of(recorded, fallback)))
    }

    pub fn has_fallback(&self) -> bool {
        self.fallback.exists()
    }

    /// The monitor must have ended.
    pub fn move_exit_to_record(&self) -> Result<()> {
        if let Some(exited @ Progress::Exited(_)) = self.read_fallback()? {
            self.sync_to_record(exited)?;
        }
        self.remove_fallback()
    }

    pub fn remove_fallback(&self) -> Result<()> {
        fs::remove_file(&self.fallback.with_added_extension("tmp")).and_then(|()| fs::remove_file(&self.fallback))
    }
}

fn later_of(recorded: Progress, fallback: Progress) -> Progress {
    if matches!(recorded, Progress::Exited(_)) { recorded } else { fallback }
}
