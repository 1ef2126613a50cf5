//! The steps of a pod's namespaces.

use std::time::Duration;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use crate::bail;
use crate::base::api::IdMapping;
use crate::base::error::{Context, Result};
use crate::host::namespace::Namespace;
use crate::host::{fs, mount};
use crate::monitor::client::Monitor;
use crate::monitor::protocol::{Job, Report};

const MONITOR_TIMEOUT: Duration = Duration::from_secs(60);

impl SandboxResources {
    pub(super) async fn make_namespaces(&mut self) -> Result<()> {
        let sandbox = &self.sandbox;
        let Some(id_maps) = sandbox.isolation.id_maps else {
            let make = sandbox.blocking(|sandbox| {
                sandbox.make_dir()?;
                sandbox.isolation.setup.make_and_pin(&sandbox.dir())
            });
            return make.await;
        };
        let job = Job::UserNamespace(sandbox.isolation.setup.clone());
        let monitor = Monitor::launch(&sandbox.node.monitor, &sandbox.id, &sandbox.helper_cgroup(), job, &[]).await?;
        sandbox.report_of(&monitor).await?;
        let pid = monitor.pid();
        let map_and_pin = sandbox.blocking(move |sandbox| {
            for (file, IdMapping { host_id, length, .. }) in ["uid_map", "gid_map"].into_iter().zip(id_maps) {
                std::fs::write(format!("/proc/{pid}/{file}"), format!("0 {host_id} {length}")).context(file)?;
            }
            sandbox.make_dir()?;
            sandbox.isolation.setup.pin(pid, &sandbox.dir())
        });
        map_and_pin.await?;
        monitor.go_on().await?;
        sandbox.report_of(&monitor).await.map(drop)
    }

    pub(super) async fn remove_namespaces(&mut self) -> Result<()> {
        self.sandbox.helper_cgroup().kill().await?;
        let unpin = self.sandbox.blocking(|sandbox| {
            mount::remove_file(&Namespace::Net.pin_in(&sandbox.dir()))?;
            mount::remove_dir(&sandbox.dir())
        });
        unpin.await
    }
}

impl Sandbox {
    /// Blocks.
    fn make_dir(&self) -> Result<()> {
        // The root of the pod's user namespace has to pass through, and must not be able to swap the pins or the files.
        match self.isolation.root() {
            Some((_, group)) => fs::make_dir_for(&self.dir(), 0o710, Some((0, group))),
            None => fs::make_dir(&self.dir(), 0o700),
        }
    }

    pub(super) async fn report_of(&self, monitor: &Monitor) -> Result<Report> {
        tokio::select! {
            report = monitor.report() => Ok(report?.0),
            () = self.token.cancelled() => bail!(Aborted, "cancelled"),
            () = tokio::time::sleep(MONITOR_TIMEOUT) => bail!(TimedOut, "the monitor did not answer within {MONITOR_TIMEOUT:?}"),
        }
    }
}
