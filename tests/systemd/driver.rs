//! Choosing the cgroup driver, and the life of slices and scopes.

use belay_lab::api::{CgroupDriver, RuntimeConfigRequest};
use belay_lab::cgroup;
use belay_lab::prelude::*;
use belay_lab::rig::idle;

use crate::no_units_left;

in_the_vm!(belay_lab::harness::on_node:
    kubelet_is_told_the_driver_and_a_parent_of_the_other_form_is_refused,
    a_slice_that_kubelet_stops_aborts_the_create_and_is_not_brought_back,
    a_container_gets_a_scope_and_only_slices_that_belay_started_are_stopped,
    a_start_that_is_cut_short_leaves_no_scope,
);

async fn driver(belay: &Cri) -> Result<CgroupDriver> {
    let config = belay.runtime().runtime_config(RuntimeConfigRequest {}).await?.into_inner();
    Ok(config.linux.context("no driver is named")?.cgroup_driver())
}

async fn kubelet_is_told_the_driver_and_a_parent_of_the_other_form_is_refused(node: &Node) -> Result<()> {
    let mut belay = node.belay().await?;
    assert_eq!(driver(&belay).await?, CgroupDriver::Systemd);
    let run = belay.run(&pod("web").cgroup_parent("/lab/web")).await;
    run.refused(Code::InvalidArgument, &["cgroupfs driver", "uses the systemd driver", "cgroupDriver to systemd"])?;
    belay.clean().await?;
    belay.terminate().await?;

    let belay = node.launcher().flag("--cgroup-driver", "cgroupfs").start().await?;
    assert_eq!(driver(&belay).await?, CgroupDriver::Cgroupfs);
    let run = belay.run(&pod("web")).await;
    run.refused(Code::InvalidArgument, &["systemd driver", "uses the cgroupfs driver", "--cgroup-driver systemd"])?;
    belay.clean().await
}

async fn a_slice_that_kubelet_stops_aborts_the_create_and_is_not_brought_back(node: &Node) -> Result<()> {
    sh("systemctl start lab-web.slice").await?;
    let belay = node.belay().await?;
    let mut add = node.cni.hold("ADD:after");
    let run = belay.run(&pod("web").shared_pid());
    add.reached().await?;
    sh("systemctl stop lab-web.slice").await?;
    add.open();
    run.await.refused(Code::Aborted, &["shop/web", "cgroup"])?;
    assert!(belay.list().await?.is_empty() && cgroup::directories(&cgroup::parent("web")).is_empty());
    assert_eq!(sh("systemctl show --value -p ActiveState lab-web.slice lab.slice | xargs").await?, "inactive active");
    belay.clean().await
}

async fn a_container_gets_a_scope_and_only_slices_that_belay_started_are_stopped(node: &Node) -> Result<()> {
    let mut rig = crate::start(node, "crun").await?;
    let web = rig.pod().await?;
    let id = web.launch(&idle("app")).await?;
    let scope = sh(format!("systemctl show --value -p ControlGroup crio-{id}.scope")).await?;
    assert_eq!(scope, format!("/lab.slice/lab-web.slice/crio-{id}.scope"));
    rig.belay.crash().await?;
    rig.belay.sweep_clean().await?;
    no_units_left().await?;

    sh("systemctl start lab-web.slice").await?;
    let web = rig.pod().await?;
    web.launch(&idle("app")).await?;
    rig.belay.sweep_clean().await?;
    sh("systemctl is-active lab-web.slice && systemctl stop lab.slice").await?;
    no_units_left().await
}

async fn a_start_that_is_cut_short_leaves_no_scope(node: &Node) -> Result<()> {
    for runtime in ["crun", "runc"] {
        let mut rig = crate::start(node, &node.wrap_oci_runtime(runtime)?.to_string_lossy()).await?;
        let web = rig.pod().await?;
        let id = web.create(&idle("app")).await?;
        let mut created = node.oci.hold("create:after");
        let start = rig.belay.start_container(&id);
        created.reached().await?;
        sh(format!("systemctl is-active crio-{id}.scope")).await?;
        // With no help from the OCI runtime.
        let _delete = node.oci.fail("delete:before", "out of order");
        rig.belay.remove(&web.id).await?;
        start.await.failed(&[])?;
        rig.belay.clean().await?;
        no_units_left().await?;
        rig.belay.terminate().await?;
    }
    Ok(())
}
