//! The steps that write and remove a sandbox's record.

use std::sync::Arc;

use tracing::warn;

use super::handle::Sandbox;
use super::state::State;
use super::stored::{Intent, Note, Progress, Stage};
use crate::base::error::Result;
use crate::lifecycle::Cause;
use crate::pod::mailbox::Resources;

impl State {
    pub(super) async fn write_record(&mut self) -> Result<()> {
        let write = self.sandbox.blocking(|sandbox| {
            let cgroups = &sandbox.node.cgroups;
            let path = cgroups.driver.parent_path(sandbox.record.config.cgroup_parent())?;
            let parent = sandbox.node.parent_claims.claim(cgroups, &sandbox.id, path);
            let intent = Intent { sandbox: &sandbox.record, parent: &parent };
            let (unpinned, written) =
                sandbox.isolation.prepare_during(|| sandbox.file().create(&Progress::NEW, &intent));
            written.map(|()| (parent, unpinned))
        });
        let (parent, unpinned) = write.await?;
        self.unpinned = unpinned;
        self.snapshot.send_modify(|snapshot| snapshot.parent = Some(Arc::new(parent)));
        Ok(())
    }

    pub(super) async fn remove_record(&mut self) -> Result<()> {
        let remove = self.sandbox.blocking(|sandbox| {
            // The parent cgroup is claimed with the record, so even a create that got no further has a claim.
            sandbox.node.parent_claims.release(&sandbox.node.cgroups, &sandbox.id)?;
            sandbox.file().remove()
        });
        remove.await
    }

    pub(super) async fn mark_removed(&mut self) -> Result<()> {
        self.try_set_progress(|progress| (progress.stage, progress.is_removed) = (Stage::Removing, true)).await?;
        self.snapshot.send_modify(|snapshot| snapshot.is_removed = true);
        Ok(())
    }

    /// What the plugins have left running is spared from here on.
    pub(super) async fn commit(&mut self) -> Result<()> {
        let progress = self.change_progress(|progress| progress.stage = Stage::Ready);
        let commit = self.sandbox.blocking(move |sandbox| {
            if sandbox.has_network() {
                sandbox.cni_tracker().remove_without_killing_now()?;
            }
            sandbox.write_progress(progress)
        });
        commit.await
    }

    /// The first release of every teardown. It tells the next daemon to finish the teardown, and why it began.
    pub(super) async fn record_goal(&mut self) -> Result<()> {
        self.unpinned = None;
        let (goal, first_cause) = self.sandbox.read(|snapshot| {
            let cause = snapshot.cause.filter(|cause| *cause != Cause::Recovered);
            (snapshot.goal, cause.map(|cause| snapshot.timeline.first_cause(cause)))
        });
        let progress = self.change_progress(|progress| progress.stage = Stage::heading_for(goal));
        let record = self.sandbox.blocking(move |sandbox| {
            sandbox.try_write_progress(progress);
            // The note is only for `belay explain`, so a teardown on a full disk goes on without it.
            let _ = first_cause.map(|cause| sandbox.file().append(&Note::FirstCause(Box::new(cause))));
            Ok(())
        });
        record.await
    }

    pub async fn resize(&mut self, resources: Box<Resources>) -> Result<()> {
        self.append(Note::Resources(resources)).await
    }

    /// Adds a note to the record. It holds in memory even if that fails.
    pub(super) async fn append(&mut self, note: Note) -> Result<()> {
        self.take_note(note.clone());
        self.sandbox.blocking(move |sandbox| sandbox.file().append(&note)).await
    }

    /// Changes the progress in memory, and returns it for writing.
    pub(super) fn change_progress(&mut self, change: impl FnOnce(&mut Progress)) -> Progress {
        change(&mut self.progress);
        self.progress
    }

    pub(super) async fn set_progress(&mut self, change: impl FnOnce(&mut Progress)) -> Result<()> {
        let progress = self.change_progress(change);
        self.sandbox.blocking(move |sandbox| sandbox.write_progress(progress)).await
    }

    /// Like [`Sandbox::try_write_progress`], it does not fail with the disk.
    pub(super) async fn try_set_progress(&mut self, change: impl FnOnce(&mut Progress)) -> Result<()> {
        let progress = self.change_progress(change);
        let write = self.sandbox.blocking(move |sandbox| {
            sandbox.try_write_progress(progress);
            Ok(())
        });
        write.await
    }
}

impl Sandbox {
    /// Blocks.
    pub(super) fn write_progress(&self, progress: Progress) -> Result<()> {
        self.file().set_progress(&progress).map(drop)
    }

    /// For the teardown, which must go on even when the disk refuses. Recovery would only repeat some of it. Blocks.
    pub(super) fn try_write_progress(&self, progress: Progress) {
        if let Err(error) = self.write_progress(progress)
            && self.file().path().exists()
        {
            warn!("{error}");
        }
    }
}
