//! The steps of a pod's namespaces, and of the init of a shared PID namespace.

use std::time::Duration;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use super::stored::RecordHeader;
use crate::base::api::IdMapping;
use crate::base::error::{Context, Result};
use crate::host::namespace::Namespace;
use crate::host::process::Identity;
use crate::host::{fs, mount};
use crate::monitor::client::Monitor;
use crate::monitor::protocol::{Job, Report};
use crate::{bail, format_err};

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
        let monitor = sandbox.launch(Job::UserNamespace(sandbox.isolation.setup.clone())).await?;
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

    pub(super) async fn start_init(&mut self) -> Result<()> {
        let sandbox = &self.sandbox;
        // Joining the user namespace ends the right to join anything else, so it comes last.
        let namespaces = sandbox.isolation.setup.namespaces.iter().rev().copied().collect();
        let job = Job::Init { dir: sandbox.dir(), namespaces, labels: sandbox.record.labels.clone() };
        let monitor = sandbox.launch(job).await?;
        let Report::Forked(pid) = sandbox.report_of(&monitor).await? else {
            bail!(Other, "the monitor did not report the init")
        };
        let progress = self.progress;
        let pin_and_record = sandbox.blocking(move |sandbox| {
            let identity = Identity::of(pid)?.ok_or_else(|| format_err!(Other, "the init died at once"))?;
            Namespace::Pid.pin(pid, &sandbox.dir())?;
            let progress = RecordHeader { init: Some(identity), ..progress };
            sandbox.write_progress(progress)?;
            Ok(progress)
        });
        self.progress = pin_and_record.await?;
        monitor.go_on().await
    }

    /// A future of the init's exit, if the pod has an init.
    pub fn watch_init(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        self.progress.init.map(Identity::ended)
    }

    pub(super) async fn stop_init(&mut self) -> Result<()> {
        self.sandbox.helper_cgroup().kill().await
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

    async fn launch(&self, job: Job) -> Result<Monitor> {
        Monitor::launch(&self.node.monitor, &self.id, &self.helper_cgroup(), job, &[]).await
    }

    async fn report_of(&self, monitor: &Monitor) -> Result<Report> {
        tokio::select! {
            report = monitor.report() => Ok(report?.0),
            () = self.token.cancelled() => bail!(Aborted, "cancelled"),
            () = tokio::time::sleep(MONITOR_TIMEOUT) => bail!(TimedOut, "the monitor did not answer within {MONITOR_TIMEOUT:?}"),
        }
    }
}
