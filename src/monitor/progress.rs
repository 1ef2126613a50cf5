//! Where a container's start and exit are recorded. All of this blocks.
//!
//! That is its record. If the record cannot be written, as on a disk that has turned read-only, it is a fallback file
//! beside the bundle, until the daemon has moved the exit to the record.

use std::path::{Path, PathBuf};

use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;
use crate::host::record::RecordFile;
use crate::lifecycle::progress::Progress;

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
