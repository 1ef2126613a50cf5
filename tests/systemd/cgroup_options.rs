//! A privileged container shares the node's cgroup namespace, in which a new mount of cgroup2 would set its options.

use belay_lab::prelude::*;
use belay_lab::rig::idle;

in_the_vm!(belay_lab::harness::on_node: they_outlast_a_privileged_container_of_crun, they_outlast_a_privileged_container_of_runc);

async fn they_outlast_a_privileged_container_of_crun(node: &Node) -> Result<()> {
    options_stay(node, "crun").await
}

async fn they_outlast_a_privileged_container_of_runc(node: &Node) -> Result<()> {
    options_stay(node, "runc").await
}

async fn options_stay(node: &Node, oci_runtime: &str) -> Result<()> {
    let options = || sh("findmnt --noheadings --types cgroup2 --output FS-OPTIONS | sort -u");
    // As systemd sets them at boot. A failed run of this test would have taken them away.
    sh("mount -o remount,nsdelegate,memory_recursiveprot $(findmnt -fn -t cgroup2 -o TARGET)").await?;
    let before = options().await?;
    ensure!(before.contains("nsdelegate"), "there is no option to lose: {before}");

    let rig = crate::start(node, oci_runtime).await?;
    let web = rig.pod_of(pod("admin").host_network().with(|pod| pod.security().privileged = true)).await?;
    web.launch(&idle("app").with(|config| config.security().privileged = true)).await?;
    assert_eq!(options().await?, before);
    crate::end(rig).await
}
