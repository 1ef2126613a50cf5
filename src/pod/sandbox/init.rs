//! The steps of the pod's init: one idle process in its namespaces and its cgroup, by which node agents find the pod.
//!
//! If the pod shares a PID namespace, this is its PID 1, and the pod ends with it. Otherwise nothing depends on it.

use std::sync::Arc;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use super::stored::RecordHeader;
use crate::base::error::Result;
use crate::container::Container;
use crate::host::cgroup::{ContainerCgroup, Parent, members};
use crate::host::namespace::Namespace;
use crate::host::process::Identity;
use crate::monitor::client::Monitor;
use crate::monitor::protocol::{Job, Report};
use crate::{bail, format_err};

impl SandboxResources {
    pub(super) async fn start_init(&mut self) -> Result<()> {
        let (sandbox, parent) = (&self.sandbox, self.parent.clone());
        let make_cgroup = sandbox.blocking(move |sandbox| {
            sandbox.node.cgroups.make_sandbox_cgroup(&sandbox.own_cgroup(parent), sandbox.helper_cgroup())
        });
        let cgroup = make_cgroup.await?;
        // Joining the user namespace ends the right to join anything else, so it comes last.
        let namespaces = sandbox.isolation.setup.namespaces.iter().rev().copied().collect();
        let in_host_pids = !sandbox.isolation.shares_pids;
        let job = Job::Init { dir: sandbox.dir(), namespaces, labels: sandbox.record.labels.clone(), in_host_pids };
        let monitor = Monitor::launch(&sandbox.node.monitor, &sandbox.id, &cgroup, job, &[]).await?;
        let Report::Forked(pid) = sandbox.report_of(&monitor).await? else {
            bail!(Other, "the monitor did not report the init")
        };
        if !in_host_pids {
            let progress = self.progress;
            let pin_and_record = sandbox.blocking(move |sandbox| {
                let identity = Identity::of(pid)?.ok_or_else(|| format_err!(Other, "the init died at once"))?;
                Namespace::Pid.pin(pid, &sandbox.dir())?;
                let progress = RecordHeader { init: Some(identity), ..progress };
                sandbox.write_progress(progress)?;
                Ok(progress)
            });
            self.progress = pin_and_record.await?;
        }
        monitor.go_on().await?;
        // From here on the init is alone in its cgroup.
        monitor.dismiss().await;
        Ok(())
    }

    /// A future of the exit of the process with which the pod ends, if it has one.
    pub fn watch_init(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        self.progress.init.map(Identity::ended)
    }

    pub(super) async fn stop_init(&mut self) -> Result<()> {
        self.sandbox.helper_cgroup().kill().await?;
        let parent = self.parent.clone();
        self.sandbox
            .blocking(move |sandbox| sandbox.node.cgroups.remove_container_cgroup(&sandbox.own_cgroup(parent)))
            .await
    }
}

impl Sandbox {
    /// A process in the pod's namespaces: its init, or else that of the container which has run longest. Blocks.
    pub fn pid(&self) -> Option<i32> {
        let init = || {
            let parent = self.parent().filter(|_| !self.has_sentry())?;
            members(&self.node.cgroups.members_dir(&self.own_cgroup(Some(parent)))).ok()?.pop()
        };
        let running = |container: &Arc<Container>| Some((container.record.created_at, container.pid()?));
        init().or_else(|| self.containers().iter().filter_map(running).min().map(|(_, pid)| pid))
    }

    /// Blocks.
    pub(super) fn own_cgroup(&self, parent: Option<Arc<Parent>>) -> ContainerCgroup {
        self.node.cgroups.sandbox_cgroup(parent.as_deref(), &self.id)
    }
}
