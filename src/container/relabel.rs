//! The step that gives a container's volumes its SELinux label.

use std::path::{Path, PathBuf};

use super::host_paths::on_own_thread;
use super::resources::ContainerResources;
use super::volumes::VOLUMES;
use crate::base::error::Result;
use crate::base::failpoint;
use crate::host::selinux::{Label, relabel};

impl ContainerResources {
    pub(super) fn has_labels(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.labels.is_some())
    }

    /// There is no release: the label of a pod that is gone lets nobody in.
    pub(super) async fn relabel_volumes(&mut self) -> Result<()> {
        let plan = self.plan()?;
        let Some(labels) = &plan.labels else { return Ok(()) };
        let mounts = plan.config.mounts.iter().zip(&self.mount_sources);
        // An image volume has no source, and was mounted with the label.
        let asked = mounts.filter(|(mount, source)| mount.selinux_relabel && *source != "").map(|(_, source)| source);
        let declared = Some(self.container.files_dir().join(VOLUMES)).filter(|dir| dir.exists());
        for volume in asked.cloned().chain(declared) {
            self.relabel(volume, labels.file.clone()).await?;
        }
        Ok(())
    }

    /// A volume may be on a dead mount, so the thread is left behind at a stop. It labels no further file.
    async fn relabel(&self, volume: PathBuf, label: Label) -> Result<()> {
        self.container.timeline.begin_part(format!("the relabelling of {volume:.300?}"));
        let container = self.container.clone();
        let work =
            move |volume: &Path| relabel(volume, &label, &container.node.layout, || container.token.is_cancelled());
        let work = failpoint::around("container.relabel-volume", &self.container.id, on_own_thread(volume, work));
        self.until_stopped(work).await
    }
}
