//! The process by which node agents find a pod.

use belay_lab::netns::pin_of;
use belay_lab::prelude::*;
use belay_lab::process::{Process, is_running, send};
use belay_lab::rig::{Rig, idle};
use nix::sys::signal::Signal;

on_each_layout!(a_pod_without_containers_is_found_through_proc_and_outlives_that_process);

/// As istio-cni's repair looks for a pod whose init container is in back-off.
async fn a_pod_without_containers_is_found_through_proc_and_outlives_that_process(node: &Node) -> Result<()> {
    let mut rig = Rig::new(node, node.launcher().oci_runtime("runc").start().await?).await?;
    let web = rig.pod_of(pod("web")).await?;
    let cgroup = format!("/lab/web/crio-{}.scope", web.id);
    let found = Vec::from_iter(Process::all().into_iter().filter(|process| process.cgroups().contains(&cgroup)));
    let [init] = &found[..] else { bail!("the pod's cgroup has {found:?}") };
    sh(format!("test $(stat -Lc %i {:?}) = $(stat -Lc %i /proc/{}/ns/net)", pin_of(&web.id), init.pid)).await?;
    sh(format!("grep -Pzq 'Uid:\\t65534(?s).*CapEff:\\t0+\\n' /proc/{}/status", init.pid)).await?;

    let id = web.launch(&idle("app")).await?;
    send(init.pid, Signal::SIGKILL)?;
    eventually(async || (!is_running(init.pid)).then_some(()).context("the init lives")).await?;
    rig.belay.crash().await?;
    assert!(rig.is_ready(&web.id).await?);
    rig.shell_in(&id, "true").await?;
    web.launch(&idle("later")).await?;
    rig.belay.sweep_clean().await
}
