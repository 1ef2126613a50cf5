//! The steps that write and remove a sandbox's record.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tracing::warn;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use super::stored::{Intent, Note, RecordHeader, Stage};
use crate::base::error::Result;
use crate::nri::Event;
use crate::pod::mailbox::PodSize;

impl SandboxResources {
    pub(super) async fn write_record(&mut self) -> Result<()> {
        let write = self.sandbox.blocking(|sandbox| {
            let cgroups = &sandbox.node.cgroups;
            let path = cgroups.driver.parent_path(sandbox.record.config.cgroup_parent())?;
            let parent = sandbox.node.parent_claims.claim(cgroups, &sandbox.id, path);
            sandbox.file().create(&RecordHeader::NEW, &Intent { sandbox: &sandbox.record, parent: &parent })?;
            Ok(parent)
        });
        self.parent = Some(Arc::new(write.await?));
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
        (self.progress.stage, self.progress.is_removed) = (Stage::Removing, true);
        self.sandbox.try_save(self.progress).await
    }

    /// What the plugins have left running is spared from here on.
    pub(super) async fn commit(&mut self) -> Result<()> {
        if self.sandbox.has_network() {
            self.sandbox.cni_cgroup().remove_without_killing().await?;
        }
        self.progress.stage = Stage::Ready;
        self.sandbox.save(self.progress).await
    }

    /// The first release of every teardown. It tells the next daemon to finish the teardown, and why it began.
    pub(super) async fn record_goal(&mut self) -> Result<()> {
        self.progress.stage = Stage::heading_for(self.teardown.goal);
        self.sandbox.try_save(self.progress).await?;
        if let Some(cause) = self.teardown.first_cause.take() {
            // The note is only for `belay explain`, so a teardown on a full disk goes on without it.
            let _ = self.sandbox.append(Note::FirstCause(Box::new(cause))).await;
        }
        Ok(())
    }

    /// The new size holds in memory even if it cannot be written.
    pub async fn resize(&mut self, resources: Box<PodSize>) -> Result<()> {
        self.sandbox.ask_plugins_about(&resources).await?;
        self.resources = Some(resources.clone());
        self.snapshot.send_modify(|snapshot| self.describe(snapshot));
        self.sandbox.blocking(|sandbox| sandbox.file().replace_last(&[Note::Resources(resources)])).await?;
        self.sandbox
            .timeline
            .end_after(OptionFuture::from(self.sandbox.notify_plugins(Event::PostUpdatePodSandbox)))
            .await
    }
}

impl Sandbox {
    pub(super) async fn append(self: &Arc<Self>, note: Note) -> Result<()> {
        self.blocking(move |sandbox| sandbox.file().append(&note)).await
    }

    pub(super) async fn save(self: &Arc<Self>, progress: RecordHeader) -> Result<()> {
        self.blocking(move |sandbox| sandbox.write_progress(progress)).await
    }

    /// For the teardown, which must go on even when the disk refuses. Recovery would only repeat some of it.
    pub(super) async fn try_save(self: &Arc<Self>, progress: RecordHeader) -> Result<()> {
        let write = self.blocking(move |sandbox| {
            if let Err(error) = sandbox.write_progress(progress)
                && sandbox.file().path().exists()
            {
                warn!("{error}");
            }
            Ok(())
        });
        write.await
    }

    /// Blocks.
    pub(super) fn write_progress(&self, progress: RecordHeader) -> Result<()> {
        self.file().set_progress(&progress).map(drop)
    }
}
