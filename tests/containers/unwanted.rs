//! Which of a container's calls end once its pod is no longer wanted, and which never do. The test is in kubelet's place.

use std::fs;

use belay_lab::api::PodSandboxConfig;
use belay_lab::cluster::{Manifest, StaticPod};
use belay_lab::dead_mount::DeadMount;
use belay_lab::prelude::*;
use belay_lab::request::static_pod;

use crate::rig::Rig;

const IMAGE: &str = "lab.test/busybox:latest";
const REMOVED: &str = "its manifest was removed";

with_each_runtime!(a_manifest_ends_a_create_but_no_hook, a_dead_mount_holds_one_thread_and_no_stop);
with_each_runtime!(gated: a_hung_start_is_stopped_with_its_cause);

struct Web {
    manifest: StaticPod,
    config: PodSandboxConfig,
    id: String,
}

async fn web(rig: &mut Rig<'_>) -> Result<Web> {
    let manifest = StaticPod::new("web");
    let mut pod = Manifest::new("web", IMAGE);
    pod.0["metadata"]["namespace"] = "shop".into();
    manifest.write(&pod)?;
    let config = static_pod("web");
    fs::create_dir_all(&config.log_directory)?;
    Ok(Web { id: rig.run(&config).await?, manifest, config })
}

async fn a_manifest_ends_a_create_but_no_hook(rig: &mut Rig<'_>) -> Result<()> {
    let Web { manifest, config, id } = web(rig).await?;
    let hooked = rig.launch(&id, &config, &container("hooked", IMAGE)).await?;
    let post_start = rig.exec_sync(&hooked, &["sh", "-c", "until [ -e /go ]; do sleep 0.1; done; echo ended"], 0);
    let dead = DeadMount::at(rig.node.dir.join("dead"))?;
    let create = rig.create_container(&id, &config, &container("main", IMAGE).mount(dead.path.join("data"), "/data"));
    dead.reached().await?;
    manifest.remove()?;
    create.await.refused(Code::Aborted, &["the look-up of the host path", REMOVED])?;
    let next = rig.create_container(&id, &config, &container("next", IMAGE));
    next.await.refused(Code::Aborted, &["container next", REMOVED])?;
    rig.exec_sync(&hooked, &["touch", "/go"], 10).await?;
    assert_eq!(post_start.await?.stdout, b"ended\n");
    Ok(())
}

async fn a_hung_start_is_stopped_with_its_cause(rig: &mut Rig<'_>) -> Result<()> {
    let Web { manifest, config, id } = web(rig).await?;
    let main = rig.create_container(&id, &config, &container("main", IMAGE)).await?;
    let mut gate = rig.node.oci.hold("start:before");
    let start = rig.start_container(&main);
    gate.reached().await?;
    manifest.remove()?;
    start.await.refused(Code::Aborted, &["\"main\" of shop/web-node aborted during the OCI runtime", REMOVED])?;
    let status = rig.container_status(&main).await?;
    ensure!(status.exit_code == 137 && status.message.contains(REMOVED), "{status:?}");
    ensure!(belay_lab::inspect::processes_of(&main).is_empty(), "a process is left");
    Ok(())
}

async fn a_dead_mount_holds_one_thread_and_no_stop(rig: &mut Rig<'_>) -> Result<()> {
    let config = pod("web");
    let id = rig.run(&config).await?;
    let dead = DeadMount::at(rig.node.dir.join("dead"))?;
    let data = dead.path.join("data");
    let mut look_ups = rig.node.failpoints.script("container.host-path:before", "");
    for _ in 0..5 {
        let create = rig.create_container(&id, &config, &container("main", IMAGE).mount(&data, "/data"));
        look_ups.reached().await?;
        dead.reached().await?;
        create.cancel();
        eventually(async || sh(format!("! ls {:?}/containers/*.jsonl", rig.belay.root)).await).await?;
    }
    assert_eq!(sh(format!("cat /proc/{}/task/*/comm | grep -c host-path", rig.belay.pid())).await?, "1");
    rig.launch(&id, &config, &container("healthy", IMAGE).mount(&rig.node.dir, "/data")).await?;
    while look_ups.try_reached().is_some() {}

    let device = api::Device { host_path: dead.path.join("gpu").display().to_string(), ..Default::default() };
    let create = rig.create_container(&id, &config, &container("device", IMAGE).with(|one| one.devices.push(device)));
    look_ups.reached().await?;
    rig.stop(&id).await?;
    create.await.refused(Code::Aborted, &["stopped during its create"]).map(drop)
}
