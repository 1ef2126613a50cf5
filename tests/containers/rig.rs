//! Runs a test on a [`Rig`] with each OCI runtime, and looks into its containers.

use belay_lab::api::{IdMapping, NamespaceMode, PodSandboxConfig, UserNamespace};
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;
use belay_lab::process::Process;
pub use belay_lab::rig::*;

/// Makes two tests of each `async fn NAME(rig: &mut Rig<'_>) -> Result<()>`. After `gated:`, the OCI runtime stops at
/// the gates in `node.oci`. Each test ends with a sweep, and must leave the node clean.
macro_rules! with_each_runtime {
    (gated: $($body:ident),+ $(,)?) => { $(with_each_runtime!(@one $body, true);)+ };
    ($($body:ident),+ $(,)?) => { $(with_each_runtime!(@one $body, false);)+ };
    (@one $body:ident, $gated:literal) => {
        mod $body {
            #[test]
            fn crun() {
                crate::rig::test("crun", $gated, super::$body);
            }

            #[test]
            fn runc() {
                crate::rig::test("runc", $gated, super::$body);
            }
        }
    };
}

pub fn test(runtime: &str, gated: bool, body: impl AsyncFnOnce(&mut Rig) -> Result<()>) {
    on_node(async |node| {
        let runtime = if gated { node.wrap_oci_runtime(runtime)? } else { runtime.into() };
        run(node, node.launcher().oci_runtime(runtime).failpoints().start().await?, body).await
    })
}

/// Every pod runs in gVisor, and runsc stops at the gates in `node.oci`.
pub fn test_in_gvisor(body: impl AsyncFnOnce(&mut Rig) -> Result<()>) {
    on_node(async |node| {
        let handler = format!("gvisor={}", node.wrap_oci_runtime(belay_lab::daemon::RUNSC)?.display());
        let mut belay = node.launcher().flag("--runtime-handler", handler).failpoints().start().await?;
        belay.cri = belay.with_handler("gvisor");
        run(node, belay, body).await
    })
}

async fn run(node: &Node, belay: Daemon, body: impl AsyncFnOnce(&mut Rig) -> Result<()>) -> Result<()> {
    node.cni.install(&Network::bridge("lab", "10.88.0.0/16"))?;
    let mut rig = Rig::new(node, belay).await?;
    body(&mut rig).await?;
    rig.belay.sweep_clean().await
}

pub fn user_namespace_ids() -> Vec<IdMapping> {
    vec![IdMapping { host_id: 100_000, container_id: 0, length: 65_536 }]
}

pub fn in_user_namespace(pod: PodSandboxConfig) -> PodSandboxConfig {
    let users =
        UserNamespace { mode: NamespaceMode::Pod.into(), uids: user_namespace_ids(), gids: user_namespace_ids() };
    pod.with(|pod| pod.namespaces().userns_options = Some(users))
}

/// What the OCI runtime is told about a container that has not ended.
pub fn spec_of(belay: &Daemon, id: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(belay.state.join("containers").join(id).join("config.json"))?)?)
}

/// For a script: waits until `release` is called.
pub const AWAIT_RELEASE: &str = "until [ -e /tmp/go ]; do sleep 0.05; done";

/// Works without the daemon.
pub fn release(id: &str) -> Result<()> {
    Ok(std::fs::write(belay_lab::inspect::root_of(id)?.join("tmp/go"), "")?)
}

pub fn monitor_of(id: &str) -> Result<u32> {
    let is_monitor = |one: &Process| one.name == "belay-monitor" && one.cgroups().contains(id);
    Ok(Process::all().into_iter().find(is_monitor).context("the container has no monitor")?.pid)
}

pub async fn until_empty(id: &str) -> Result<()> {
    eventually(async || {
        let left = processes_of(id);
        ensure!(left.is_empty(), "still running: {left:?}");
        Ok(())
    })
    .await
}

/// The size of a long test: `BELAY_TEST_ROUNDS=full` asks for the second.
pub fn rounds(usual: u64, full: u64) -> u64 {
    if std::env::var("BELAY_TEST_ROUNDS").is_ok_and(|value| value == "full") { full } else { usual }
}
