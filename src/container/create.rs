//! The steps of CreateContainer, and their releases. None of them starts a process of the container.

use super::handle::Container;
use super::record::Note;
use super::resources::ContainerResources;
use super::spec::apparmor;
use super::volumes::COPY_THREADS;
use crate::base::error::Result;
use crate::base::failpoint;
use crate::host::quota::REMOVALS;
use crate::host::{blocking, fs, mount};
use crate::monitor::progress::Progress;
use crate::nri::Event;

impl ContainerResources {
    pub(super) async fn write_record(&mut self) -> Result<()> {
        self.container.blocking(|container| container.file().create(&Progress::Creating, &container.record)).await
    }

    pub(super) async fn remove_record(&mut self) -> Result<()> {
        let remove = |container: &Container| {
            container.progress_files().remove_fallback().and_then(|()| container.file().remove())
        };
        self.container.blocking(remove).await
    }

    pub(super) async fn make_writable_layer(&mut self) -> Result<()> {
        let plan = self.plan()?;
        self.container.blocking(move |container| container.make_writable_layer(&plan)).await
    }

    pub(super) async fn remove_writable_layer(&mut self) -> Result<()> {
        let files = self.container.layer_dir();
        REMOVALS.run(move || fs::remove_tree(&files)).await
    }

    pub(super) async fn mount_rootfs(&mut self) -> Result<()> {
        let plan = self.plan()?;
        self.container.blocking(move |container| container.mount_rootfs(&plan)).await
    }

    pub(super) async fn remove_bundle(&mut self) -> Result<()> {
        // An unfinished copy has files of the root filesystem open.
        (self.draft, self.volumes) = (None, None);
        self.container.blocking(|container| mount::remove_dir(&container.bundle())).await
    }

    /// False once the create has succeeded.
    pub(super) fn needs_apparmor(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| apparmor::wants_default(plan.security()))
    }

    pub(super) async fn load_apparmor(&mut self) -> Result<()> {
        apparmor::load_default(&self.container.helper_cgroup(), &self.container.token).await
    }

    pub(super) async fn write_spec(&mut self) -> Result<()> {
        let plan = self.plan()?;
        let sources = self.mount_sources.clone();
        let cdi = self.cdi.take().unwrap_or_default();
        let (draft, user, volumes) =
            self.container.blocking(move |container| container.write_spec(&plan, &sources, &cdi)).await?;
        self.draft = Some(Box::new(draft));
        self.user = Some(user);
        self.volumes = volumes.map(Box::new);
        Ok(())
    }

    /// Copies in short pieces, and ends early once the token has fired.
    pub(super) async fn fill_volumes(&mut self) -> Result<()> {
        let container = &self.container;
        while let Some(permit) = container.token.run_until_cancelled(COPY_THREADS.acquire()).await
            && let Some(copy) = self.volumes.take()
        {
            let _permit = permit?;
            let rest =
                failpoint::around("container.volume", &container.id, blocking(move || copy.copy_chunk())).await?;
            self.volumes = rest.map(Box::new);
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        let user = Note::User(self.user.take().unwrap_or_default());
        let plan = self.plan()?;
        self.plan = None;
        self.mount_sources = Vec::new();
        self.publish_note(user.clone());
        let commit = self.container.blocking(move |container| {
            container.open_bundle_to_userns_root(&plan)?;
            container.file().append(&user)?;
            container.file().set_progress(&Progress::Created).map(drop)
        });
        commit.await?;
        self.container.notify_plugins_within_step(Event::PostCreateContainer).await
    }
}
