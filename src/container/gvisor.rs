//! What the daemon must ask of runsc, because a gVisor container has no process and no cgroup on the host.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::handle::Container;
use crate::base::api::{CpuUsage, MemoryUsage, UInt64Value};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::id::random;
use crate::ensure;
use crate::host::cgroup::{ContainerCgroup, HelperCgroup, Usage, kill_members, members};
use crate::host::now;
use crate::host::subprocess::Subprocess;

/// gVisor answers within milliseconds unless it is stuck.
const TIMEOUT: Duration = Duration::from_secs(10);
/// kubelet asks about all containers at once, and each answer takes a process.
static STATS_CALLS: Semaphore = Semaphore::const_new(8);

impl Container {
    pub(super) async fn signal_in_gvisor(&self, signal: i32) -> Result<()> {
        self.ask_runsc(&["kill", &self.id, &signal.to_string()], None).await.map(drop)
    }

    /// Kills the container's processes, while its monitor waits for their end.
    pub(super) async fn kill_in_gvisor(self: &Arc<Self>) -> Result<()> {
        match self.ask_runsc(&["kill", "--all", &self.id, "KILL"], None).await {
            Err(error) if error.kind == Kind::TimedOut => self.kill_sentry(error).await,
            // runsc refuses if the container has ended meanwhile, and then the monitor reports that.
            _ => Ok(()),
        }
    }

    /// Ends the container in whatever state a killed runsc has left it. Its monitor must be dead. This also follows an
    /// exit and a restart of the daemon, so a failure is retried and costs the pod's other containers nothing.
    pub(super) async fn destroy_in_gvisor(self: &Arc<Self>) -> Result<()> {
        // runsc's directory goes with gVisor, and a call would make it again.
        let has_sentry = self.blocking(|this| {
            let sentry = this.node.cgroups.members_dir(&this.sentry_cgroup());
            Ok(this.record.runtime.root.try_exists()? && !members(&sentry)?.is_empty())
        });
        if has_sentry.await? {
            self.run_runsc(&["delete", "--force", &self.id], self.helper_cgroup(), None).await?;
        }
        Ok(())
    }

    /// This ends the whole pod, but no process may outlive a stop.
    async fn kill_sentry(self: &Arc<Self>, why: Error) -> Result<()> {
        warn!("killing the pod's gVisor, which did not end the container: {why}");
        self.blocking(|this| kill_members(&this.node.cgroups.members_dir(&this.sentry_cgroup()))).await
    }

    pub(super) fn sentry_cgroup(&self) -> ContainerCgroup {
        self.record.cgroup.of_sandbox(&self.record.sandbox)
    }

    /// gVisor has one figure for memory, which is a share of the whole pod's.
    pub(super) async fn usage_in_gvisor(self: Arc<Self>) -> Result<Usage> {
        let _place = STATS_CALLS.acquire().await?;
        let event = self.ask_runsc(&["events", "--stats", &self.id], Some(&self.token)).await?;
        let event: Value = serde_json::from_slice(&event)?;
        let figure = |path| event.pointer(path).and_then(Value::as_u64).map(|value| UInt64Value { value });
        let timestamp = now();
        let cpu =
            CpuUsage { timestamp, usage_core_nano_seconds: figure("/data/cpu/usage/total"), ..Default::default() };
        let bytes = figure("/data/memory/usage/usage");
        let memory = MemoryUsage { timestamp, usage_bytes: bytes, working_set_bytes: bytes, ..Default::default() };
        Ok(Usage { cpu: Some(cpu), memory: Some(memory), ..Default::default() })
    }

    /// For a call that is no step, and so can meet the teardown.
    async fn ask_runsc(&self, words: &[&str], cancel: Option<&CancellationToken>) -> Result<Vec<u8>> {
        let _running = self.launches.token();
        ensure!(!self.launches.is_closed(), Precondition, "container {} is not running", self.id.short());
        let helper_cgroup = self.node.cgroups.helper_cgroup(&format!("{}/{}", self.id, hex::encode(random::<8>()?)));
        self.run_runsc(words, helper_cgroup, cancel).await
    }

    async fn run_runsc(
        &self,
        words: &[&str],
        helper_cgroup: HelperCgroup,
        cancel: Option<&CancellationToken>,
    ) -> Result<Vec<u8>> {
        let output = Subprocess { timeout: TIMEOUT, cancel, ..self.runtime_call(words, &helper_cgroup) }.run().await;
        helper_cgroup.kill().await?;
        output.map_err(Into::into).and_then(|output| output.success()).with_context(|| format!("runsc {}", words[0]))
    }
}
