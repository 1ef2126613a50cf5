//! NRI plugins, through the plugin in `belay_lab::nri`.

mod adjustments;
mod events;
mod isolation;
mod policy;
mod updates;

use belay_lab::daemon::Launcher;
use belay_lab::nri::api::*;
use belay_lab::prelude::*;
use belay_lab::rig::Rig;

/// No plugin is dropped for being slow, so a call that waited for one would hang.
fn patient(node: &Node) -> Launcher<'_> {
    node.launcher().flag("--nri-request-timeout", "1h")
}

async fn start(node: &Node) -> Result<Rig<'_>> {
    Rig::new(node, patient(node).start().await?).await
}

fn adjusting(change: impl FnOnce(&mut ContainerAdjustment)) -> CreateContainerResponse {
    let mut answer = CreateContainerResponse::default();
    change(answer.adjustment.get_or_insert_default());
    answer
}

fn variable(key: &str, value: &str) -> KeyValue {
    KeyValue { key: key.into(), value: value.into() }
}

fn shares(shares: u64) -> LinuxResources {
    LinuxResources { cpu: Some(LinuxCpu { shares: Some(shares), ..Default::default() }), ..Default::default() }
}

fn update(container: &str, resources: LinuxResources) -> ContainerUpdate {
    let linux = Some(LinuxContainerUpdate { resources: Some(resources) });
    ContainerUpdate { container_id: container.into(), linux, ignore_failure: false }
}

/// What ContainerStatus reports, once the container's cgroup has been seen to agree.
async fn shares_of(rig: &Rig<'_>, id: &str) -> Result<i64> {
    let shares = rig.container_status(id).await?.resources.and_then(|all| all.linux).unwrap_or_default().cpu_shares;
    let read = "cat /sys/fs/cgroup/cpu/cpu.shares 2>/dev/null || echo v2";
    let in_cgroup = rig.shell_in(id, read).await?;
    ensure!(
        in_cgroup == "v2" || in_cgroup == shares.to_string(),
        "its status has {shares}, and its cgroup {in_cgroup}"
    );
    Ok(shares)
}
