//! What a pod's teardown keeps, and what it frees, when a part of it fails.

use belay_lab::api::ContainerState::{ContainerExited, ContainerRunning};
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;

use crate::rig::{Rig, idle, test};

fn has_lease(rig: &Rig<'_>, sandbox: &str) -> bool {
    rig.node.cni.leases().iter().any(|(_, owner)| owner == sandbox)
}

fn has_namespace(sandbox: &str) -> bool {
    std::fs::exists(format!("/var/run/netns/belay-{sandbox}")).unwrap()
}

#[test]
fn a_container_that_cannot_be_killed_keeps_its_record_and_its_pods_address_and_namespace() {
    test("crun", false, async |rig| {
        let pod = rig.pod_of(pod("web")).await?;
        let id = pod.launch(&idle("app")).await?;
        let fault = rig.node.failpoints.script("container.release-process:before", "fail");
        rig.remove_container(&id).await.failed(&["fault injected"])?;
        rig.remove(&pod.id).await.failed(&["fault injected", "may still run"])?;
        assert_eq!(rig.state(&id).await?, ContainerRunning);
        assert!(!processes_of(&id).is_empty() && rig.belay.root.join(format!("containers/{id}.jsonl")).exists());
        assert!(has_lease(rig, &pod.id) && has_namespace(&pod.id));

        fault.open();
        eventually(async || rig.status(&pod.id).await.refused(Code::NotFound, &[])).await?;
        assert!(!has_lease(rig, &pod.id) && !has_namespace(&pod.id));
        Ok(())
    });
}

#[test]
fn a_dead_containers_cgroup_that_cannot_be_removed_does_not_keep_its_pods_address() {
    test("crun", false, async |rig| {
        let pod = rig.pod_of(pod("web")).await?;
        let id = pod.launch(&idle("app")).await?;
        assert!(has_lease(rig, &pod.id) && has_namespace(&pod.id));
        let fault = rig.node.failpoints.script("container.release-cgroup:before", "fail");
        rig.stop(&pod.id).await.failed(&["fault injected"])?;
        assert_eq!(rig.state(&id).await?, ContainerExited);
        assert!(!has_lease(rig, &pod.id) && !has_namespace(&pod.id));
        fault.open();
        Ok(rig.stop(&pod.id).await?)
    });
}

#[test]
fn a_stop_without_grace_gives_the_exit_code_of_sigkill() {
    test("crun", false, async |rig| {
        let id = rig.pod().await?.launch(&idle("app")).await?;
        rig.stop_container(&id, 0).await?;
        let status = rig.container_status(&id).await?;
        assert_eq!((status.state(), status.exit_code, &*status.reason), (ContainerExited, 137, "Error"));
        Ok(())
    });
}

#[test]
fn a_monitor_that_cannot_be_killed_does_not_keep_a_dead_pods_address() {
    test("crun", false, async |rig| {
        let pod = rig.pod_of(pod("web")).await?;
        pod.launch(&idle("app")).await?;
        let fault = rig.node.failpoints.script("container.release-monitor:before", "fail");
        rig.stop(&pod.id).await.failed(&["fault injected"])?;
        assert!(!has_lease(rig, &pod.id));
        fault.open();
        Ok(rig.stop(&pod.id).await?)
    });
}

#[test]
fn a_monitor_that_cannot_be_killed_does_not_keep_a_half_started_container_alive() {
    test("crun", false, async |rig| {
        let id = rig.pod().await?.create(&idle("app")).await?;
        let mut started = rig.node.failpoints.hold("container.process:after");
        let fault = rig.node.failpoints.script("container.release-monitor:before", "fail");
        let start = rig.start_container(&id);
        started.reached().await?;
        assert!(!processes_of(&id).is_empty());
        started.fail();
        start.await.failed(&["fault injected"])?;
        eventually(async || processes_of(&id).is_empty().then_some(()).context("the container runs")).await?;
        fault.open();
        Ok(rig.stop_container(&id, 0).await?)
    });
}

#[test]
fn the_address_is_released_once_the_processes_are_dead() {
    test("crun", true, async |rig| {
        let pod = rig.pod_of(pod("web")).await?;
        pod.launch(&idle("running")).await?;
        let mut start = rig.node.oci.hold("start:before");
        let _starting = rig.start_container(&pod.create(&idle("starting")).await?);
        start.reached().await?;
        let mut delete = rig.node.failpoints.hold("container.release-oci-state:before");
        let stop = rig.stop(&pod.id);
        for _ in 0..2 {
            assert!(processes_of(&delete.reached().await?.subject).is_empty());
        }
        eventually(async || (!has_lease(rig, &pod.id)).then_some(()).context("the address is held")).await?;
        assert!(!stop.is_finished());
        delete.open();
        Ok(stop.await?)
    });
}

/// kubelet stops the containers before their pod.
#[test]
fn an_oci_runtime_that_hangs_in_start_and_delete_is_soon_given_up() {
    test("crun", true, async |rig| {
        let id = rig.pod().await?.create(&idle("app")).await?;
        let (mut start, mut delete) = (rig.node.oci.hold("start:before"), rig.node.oci.hold("delete:before"));
        let _starting = rig.start_container(&id);
        start.reached().await?;
        let stop = rig.stop_container(&id, 0);
        delete.reached().await?;
        stop.await?;
        ensure!(rig.belay.log().contains("delete: no answer within 3s"));
        Ok(())
    });
}
