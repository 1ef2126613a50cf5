//! Creates and starts against stops, cancels and an OCI runtime that hangs.

use std::time::Instant;

use belay_lab::api::ContainerState::*;
use belay_lab::api::LinuxContainerResources;
use belay_lab::census::Kind;
use belay_lab::cgroup;
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;
use belay_lab::process::{Process, send};
use nix::sys::signal::Signal;
use tokio::time::sleep;

use crate::rig::{Rig, idle, rounds, script};

with_each_runtime!(
    a_timed_out_create_does_not_keep_its_name,
    no_process_is_left_once_a_stop_that_raced_a_create_and_start_has_returned,
    a_cancelled_create_or_start_leaves_a_status_that_matches_reality,
    crash_loops_leave_no_cgroup_and_spare_the_callers_parent,
);
with_each_runtime!(
    gated: a_pod_stops_while_the_oci_runtime_hangs_in_create_or_start,
    an_oci_runtime_that_is_killed_half_way_strands_no_process,
    a_slow_or_failing_delete_leaks_nothing,
    a_stuck_container_blocks_no_list_status_or_other_pod,
    a_wrong_pid_from_the_oci_runtime_is_never_signalled,
);

/// Any process at all that is neither the daemon nor part of the baseline.
fn strays(rig: &Rig<'_>) -> Vec<Process> {
    let known =
        |one: &Process| rig.belay.baseline.names(Kind::Process).any(|name| name == format!("{} {}", one.pid, one.name));
    Process::all().into_iter().filter(|one| !one.zombie && one.pid != rig.belay.pid() && !known(one)).collect()
}

/// Evenly spread over a little more than a create and a start take on this machine.
async fn delays(rig: &Rig<'_>, count: u64) -> Result<Vec<Duration>> {
    let pod = rig.pod().await?;
    let started = Instant::now();
    pod.launch(&idle("timed")).await?;
    let length = started.elapsed();
    rig.remove(&pod.id).await?;
    Ok((0..count).map(|round| length.mul_f64(1.2 * round as f64 / count as f64)).collect())
}

async fn a_timed_out_create_does_not_keep_its_name(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let mut gate = rig.node.failpoints.hold_if("a step of the create", |event| event.point.starts_with("container."));
    let first = pod.create(&idle("app"));
    gate.reached().await?;
    first.cancel();
    let retry = pod.create(&idle("app"));
    rig.version().await?;
    gate.open();
    let id = retry.await?;
    assert_eq!(pod.create(&idle("app")).await?, id, "an answer that was lost can be had again");
    assert_eq!(rig.list_containers().await?.len(), 1);
    pod.create(&idle("app").env("OTHER", "config")).await.refused(Code::AlreadyExists, &["app"])?;
    Ok(rig.start_container(&id).await?)
}

async fn no_process_is_left_once_a_stop_that_raced_a_create_and_start_has_returned(rig: &mut Rig<'_>) -> Result<()> {
    let mut started = 0;
    let delays = delays(rig, rounds(40, 500)).await?;
    for delay in &delays {
        let pod = rig.pod().await?;
        let stop = async {
            sleep(*delay).await;
            rig.stop(&pod.id).await.map(|()| strays(rig))
        };
        let config = idle("app");
        let (launched, left) = tokio::join!(pod.launch(&config), stop);
        let left = [left?, strays(rig)].concat();
        assert!(left.is_empty(), "after a stop at {delay:?}: {left:?}");
        assert!(rig.list_containers().await?.iter().all(|one| one.state() != ContainerRunning));
        started += usize::from(launched.is_ok());
        rig.remove(&pod.id).await?;
        assert_eq!(rig.list_containers().await?, []);
    }
    println!("{started} of {} containers started before their stop", delays.len());
    assert!(started < delays.len(), "no stop came in time");
    Ok(())
}

#[test]
fn a_failing_container_that_is_stopped_as_it_starts_never_reports_success_with_crun() {
    crate::rig::test("crun", false, async |rig| stop_failing_containers(rig, "crun").await);
}

#[test]
fn a_failing_container_that_is_stopped_as_it_starts_never_reports_success_with_runc() {
    crate::rig::test("runc", false, async |rig| stop_failing_containers(rig, "runc").await);
}

async fn stop_failing_containers(rig: &Rig<'_>, runtime: &str) -> Result<()> {
    let delays = delays(rig, rounds(20, 200)).await?;
    for stops_the_pod in [true, false] {
        // A stop signal that reaches runc's own process, before it has become the command, ends it with 2. A pod's stop
        // sends none.
        let may_give_2 = runtime == "runc" && !stops_the_pod;
        let mut overlaps = 0;
        for delay in &delays {
            let pod = rig.pod().await?;
            let id = pod.create(&idle("app").command(&["false"])).await?;
            // The delay counts from here, so that no stop comes before the start.
            let mut gate = rig.node.failpoints.hold("container.process:before");
            let start = rig.start_container(&id);
            gate.reached().await?;
            gate.open();
            sleep(*delay).await;
            overlaps += usize::from(!start.is_finished());
            if stops_the_pod {
                rig.stop(&pod.id).await?
            } else {
                rig.stop_container(&id, 30).await?
            }
            let started = start.await;
            let status = rig.container_status(&id).await?;
            assert_eq!(status.state(), ContainerExited);
            match (status.exit_code, &*status.reason) {
                (1 | 137, "Error") => started?,
                (2, "Error") if may_give_2 => started?,
                (137, "ContainerStatusUnknown") => drop(started.refused(Code::Aborted, &[])?),
                _ => bail!("after a stop at {delay:?}: {status:?}"),
            }
            assert!([1, status.created_at, status.started_at, status.finished_at].is_sorted(), "{status:?}");
            rig.stop(&pod.id).await?;
            assert_eq!(rig.container_status(&id).await?, status);
            rig.remove(&pod.id).await?;
        }
        ensure!(overlaps > 0, "every start had finished before its stop");
    }
    Ok(())
}

async fn a_cancelled_create_or_start_leaves_a_status_that_matches_reality(rig: &mut Rig<'_>) -> Result<()> {
    let delays = delays(rig, rounds(20, 100)).await?;
    let pod = rig.pod().await?;
    // These cancels are certain to meet their call. The timed ones fall between the failpoints.
    for point in ["rootfs:after", "commit:after", "launch-record:after", "process:before", "process:after"] {
        let mut gate = rig.node.failpoints.hold(&format!("container.{point}"));
        let config = idle(point);
        let id = tokio::select! {
            held = gate.reached() => held?.subject,
            launched = pod.launch(&config) => bail!("the launch was not held at {point}: {launched:?}"),
        };
        rig.version().await?;
        gate.open();
        if point.starts_with("launch") || point.starts_with("process") {
            let runs = async || (rig.state(&id).await? == ContainerRunning).then_some(()).context("it is not running");
            eventually(runs).await.with_context(|| format!("a start that lost its caller at {point} must go on"))?;
        }
    }
    for (round, delay) in delays.into_iter().enumerate() {
        if let Ok(launched) = tokio::time::timeout(delay, pod.launch(&idle(&round.to_string()))).await {
            launched?;
        }
    }
    eventually(async || {
        for listed in rig.list_containers().await? {
            let processes = processes_of(&listed.id);
            ensure!(
                processes.is_empty() != (listed.state() == ContainerRunning),
                "{:?} with {processes:?}",
                listed.state()
            );
        }
        Ok(())
    })
    .await
}

async fn crash_loops_leave_no_cgroup_and_spare_the_callers_parent(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    pod.output(&script("true")).await?;
    let before = cgroup::all().len();
    for round in 0..rounds(10, 100) {
        let command = if round % 2 == 0 { "false" } else { "no-such-program" };
        assert_eq!(pod.attempt(&idle("app").command(&[command])).await.is_ok(), round % 2 == 0);
    }
    eventually(async || (cgroup::all().len() <= before).then_some(()).context("cgroups pile up")).await?;
    rig.remove(&pod.id).await?;

    let parent = cgroup::parent("web");
    cgroup::create(&parent)?;
    let pod = rig.pod().await?;
    pod.output(&script("true")).await?;
    rig.remove(&pod.id).await?;
    assert_eq!(cgroup::directories(&parent).len(), cgroup::hierarchies().len());
    cgroup::remove(parent.split('/').nth(1).context("a top")?)
}

async fn a_pod_stops_while_the_oci_runtime_hangs_in_create_or_start(rig: &mut Rig<'_>) -> Result<()> {
    for point in ["create:before", "create:after", "start:before", "start:after"] {
        let pod = rig.pod().await?;
        let mut gate = rig.node.oci.hold(point);
        let id = pod.create(&idle("app")).await?;
        let start = rig.start_container(&id);
        gate.reached().await?;
        rig.stop(&pod.id).await?;
        assert!(strays(rig).is_empty(), "at {point}: {:?}", strays(rig));
        start.await.refused(Code::Aborted, &[])?;
        let status = rig.container_status(&id).await?;
        assert_eq!(
            (status.state(), status.exit_code, &*status.reason),
            (ContainerExited, 137, "ContainerStatusUnknown")
        );
        rig.remove(&pod.id).await?;
        assert_eq!(rig.list_containers().await?, []);
    }
    Ok(())
}

async fn an_oci_runtime_that_is_killed_half_way_strands_no_process(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    for point in ["create:after", "start:before", "start:after"] {
        let mut gate = rig.node.oci.hold(point);
        let id = pod.create(&idle(point)).await?;
        let start = rig.start_container(&id);
        let wrapper = gate.reached().await?.pid().context("a pid")?;
        // As if it had died before saving its state, so that its own `delete` finds nothing.
        std::fs::remove_dir_all(rig.belay.state.join("oci").join(&id))?;
        send(wrapper, Signal::SIGKILL)?;
        start.await.failed(&["SIGKILL"])?;
        assert_eq!(Vec::from_iter(strays(rig).into_iter().map(|one| one.name)), ["belay-init"], "at {point}");
        assert_eq!(rig.container_status(&id).await?.reason, "StartError");
    }
    Ok(())
}

async fn a_slow_or_failing_delete_leaks_nothing(rig: &mut Rig<'_>) -> Result<()> {
    for kills_the_pods_init in [false, true] {
        let pod = rig.pod_of(pod("web").host_network().shared_pid()).await?;
        let id = pod.launch(&idle("app")).await?;
        let mut delete = rig.node.oci.hold("delete:before");
        if kills_the_pods_init {
            let init = Process::all().into_iter().find(|one| one.cgroups().contains(&pod.id)).context("an init")?;
            send(init.pid, Signal::SIGKILL)?;
        }
        let impatient = rig.remove(&pod.id);
        delete.reached().await?;
        impatient.cancel();
        assert!(processes_of(&id).is_empty());
        drop(delete);
        rig.belay.sweep_clean().await?;
    }
    let pod = rig.pod().await?;
    pod.launch(&idle("app")).await?;
    let mut failure = rig.node.oci.fail("delete:after", "it did its work, and then failed");
    let _removal = rig.remove(&pod.id);
    failure.reached().await.map(drop)
}

async fn a_stuck_container_blocks_no_list_status_or_other_pod(rig: &mut Rig<'_>) -> Result<()> {
    let stuck = rig.pod().await?;
    for point in ["update:before", "delete:before"] {
        let id = stuck.launch(&idle(point)).await?;
        let mut gate = rig.node.oci.hold_first(1, point);
        let call = async {
            rig.resize(&id, LinuxContainerResources { cpu_shares: 9, ..Default::default() }).await?;
            rig.remove_container(&id).await.context("removing")
        };
        let meanwhile = async {
            gate.reached().await?;
            assert_eq!((rig.list().await?.len(), rig.list_containers().await?.len()), (1, 1));
            assert!(rig.is_ready(&stuck.id).await?);
            rig.container_status(&id).await?;
            rig.runtime().list_container_stats(api::ListContainerStatsRequest::default()).await?;
            assert_eq!(stuck.output(&script("echo neighbour")).await?, "neighbour");
            let other = rig.pod_of(pod("other").host_network()).await?;
            other.launch(&idle("app")).await?;
            rig.remove(&other.id).await?;
            gate.open();
            Ok(())
        };
        tokio::try_join!(call, meanwhile)?;
    }
    Ok(())
}

async fn a_wrong_pid_from_the_oci_runtime_is_never_signalled(rig: &mut Rig<'_>) -> Result<()> {
    let mut bystander = tokio::process::Command::new("sleep").arg("999").kill_on_drop(true).spawn()?;
    let pod = rig.pod().await?;
    let id = pod.create(&idle("app")).await?;
    let pid = bystander.id().context("the bystander has no pid")?;
    let pid_file = rig.belay.state.join(format!("containers/{id}/process.pid"));
    let mut lie = rig.node.oci.script("create:after", &format!("echo {pid} >{}", pid_file.display()));
    let started = rig.start_container(&id).await;
    lie.reached().await?;
    rig.stop(&pod.id).await?;
    ensure!(bystander.try_wait()?.is_none(), "the bystander was killed");
    started.failed(&[&format!("process {pid} is not one that the runtime started")])?;
    Ok(bystander.kill().await?)
}

#[test]
fn a_pod_stops_while_the_files_of_one_of_its_containers_are_being_removed() {
    crate::rig::test("crun", false, async |rig| {
        let pod = rig.pod().await?;
        let old = pod.finish(&script("true")).await?.id;
        let running = pod.launch(&idle("app")).await?;
        let mut gate = rig.node.failpoints.hold("container.release-layer:before");
        let removal = rig.remove_container(&old);
        gate.reached().await?;
        bounded("the stop", rig.stop(&pod.id)).await??;
        assert_eq!((rig.state(&running).await?, removal.is_finished()), (ContainerExited, false));
        gate.open();
        Ok(removal.await?)
    });
}

/// To a daemon in a PID namespace of its own, cgroup v2 lists such a process as 0. Written back, 0 means the writer.
#[test]
fn a_process_of_another_pid_namespace_among_a_plugins_leftovers_does_not_move_the_daemon_on_v2() {
    on_layout(Layout::V2, async |node| {
        let own_pids = ["unshare", "--pid", "--kill-child", "--mount-proc", "--propagation", "unchanged"];
        let belay = node.launcher().through(&own_pids).start().await?;
        let daemon = Process::all().into_iter().find(|one| one.parent == belay.pid()).context("no daemon")?;
        let at_first = daemon.cgroups();
        let mut stranger = tokio::process::Command::new("sleep").arg("999").kill_on_drop(true).spawn()?;
        let mut gate = node.cni.hold("ADD:after");
        let run = belay.run(&pod("web"));
        let tracker = format!("/sys/fs/cgroup/belay/{}-cni", gate.reached().await?.subject);
        std::fs::write(format!("{tracker}/cgroup.procs"), stranger.id().context("no pid")?.to_string())?;
        gate.answer("setsid tail -f /dev/null >/dev/null 2>&1 &");
        // The plugin's leftover is listed after the stranger, and so is moved after it.
        let is_moved = |one: &Process| one.name == "tail" && one.cgroups().contains("0::/belay\n");
        eventually(async || Process::all().into_iter().find(is_moved).context("the leftover has not been moved"))
            .await?;
        stranger.kill().await?;
        run.await?;
        assert!(at_first.contains("0::/") && daemon.cgroups() == at_first, "it is in {}", daemon.cgroups());
        belay.sweep().await
    });
}
