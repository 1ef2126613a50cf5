//! How a container's processes are signalled, killed and measured, on each [`Kernel`].

use std::sync::Arc;

use nix::libc;

use super::handle::Container;
use crate::base::error::{Context, Result};
use crate::host::cgroup::{ContainerCgroup, Usage, kill_members};
use crate::host::process::Identity;
use crate::host::quota::STATS;
use crate::monitor::kernel::Kernel;
use crate::monitor::progress::Run;

impl Container {
    /// Signals the first process.
    pub(super) async fn signal(self: &Arc<Self>, run: Run, number: i32) -> Result<()> {
        match self.record.runtime.kernel {
            Kernel::Host => self.blocking(move |_| send_signal(run.process, number)).await,
            Kernel::Gvisor => self.signal_in_gvisor(number).await,
        }
    }

    /// Kills every process, while the monitor waits for their end.
    pub(super) async fn kill_running(self: &Arc<Self>, run: Run) -> Result<()> {
        // A monitor that someone has stopped could not reap the process or record its exit.
        let resume_monitor = move || send_signal(run.monitor, libc::SIGCONT);
        match self.record.runtime.kernel {
            Kernel::Host => {
                let kill = self.blocking(move |this| {
                    resume_monitor()?;
                    send_signal(run.process, libc::SIGKILL)?;
                    kill_members(&this.cgroup_dir())
                });
                kill.await
            }
            Kernel::Gvisor => {
                self.blocking(move |this| resume_monitor().and_then(|()| kill_members(&this.cgroup_dir()))).await?;
                self.kill_in_gvisor().await
            }
        }
    }

    /// Kills whatever the OCI runtime has left, in any state. The monitor must be dead.
    pub(super) async fn kill_leftovers(self: &Arc<Self>) -> Result<()> {
        match self.record.runtime.kernel {
            Kernel::Host => self.blocking(|this| kill_members(&this.cgroup_dir())).await,
            Kernel::Gvisor => self.destroy_in_gvisor().await,
        }
    }

    /// The cgroup in which the OOM killer would find the container's work.
    pub(super) fn limited_cgroup(&self) -> ContainerCgroup {
        match self.record.runtime.kernel {
            Kernel::Host => self.record.cgroup.clone(),
            Kernel::Gvisor => self.sentry_cgroup(),
        }
    }

    /// A container that does not run has a memory usage of zero. kubelet lowers no memory limit while any container of
    /// that name, even an exited one, lacks the figure.
    pub(super) async fn usage(self: &Arc<Self>) -> Result<Usage> {
        if self.run().is_err() {
            return Ok(Usage::idle());
        }
        let this = self.clone();
        match self.record.runtime.kernel {
            Kernel::Host => STATS.run(move || Ok(this.node.cgroups.usage(&this.record.cgroup.path))).await,
            // On a task of its own, because a call must run to its end.
            Kernel::Gvisor => Ok(tokio::spawn(this.usage_in_gvisor()).await?.unwrap_or_default()),
        }
    }
}

/// Blocks: `/proc` makes a reader wait while the process is in the middle of an `exec`.
fn send_signal(process: Identity, number: i32) -> Result<()> {
    process.open()?.map_or(Ok(()), |process| process.signal(number)).context("signalling the container")
}
