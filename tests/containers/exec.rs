//! ExecSync.

use belay_lab::api::{ContainerState, NamespaceMode};
use belay_lab::inspect::{peak_memory, processes_of};
use belay_lab::prelude::*;
use belay_lab::process::send;
use futures_util::future::try_join_all;
use nix::sys::signal::Signal;

use crate::namespaces::in_pid_mode;
use crate::rig::{Rig, idle, rounds, script, until_empty};

with_each_runtime!(
    an_exec_runs_as_the_container_does_and_gives_its_output_and_code,
    endless_output_is_capped_with_flat_memory,
    a_probe_that_is_timed_out_or_cancelled_leaves_no_descendant,
);
with_each_runtime!(gated: an_exec_that_races_the_containers_end_leaves_no_survivor);

fn sleepers(id: &str, seconds: &str) -> usize {
    let wanted = format!("sleep\0{seconds}\0").into_bytes();
    processes_of(id)
        .iter()
        .filter(|one| std::fs::read(format!("/proc/{}/cmdline", one.pid)).is_ok_and(|line| line == wanted))
        .count()
}

async fn until_sleepers(id: &str, seconds: &str, count: usize) -> Result<()> {
    eventually(async || {
        let found = sleepers(id, seconds);
        ensure!(found == count, "{found} run `sleep {seconds}`, not {count}");
        Ok(())
    })
    .await
}

async fn an_exec_runs_as_the_container_does_and_gives_its_output_and_code(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let config = idle("app").env("A", "b").with(|config| (config.working_dir, config.tty) = ("/tmp".into(), true));
    let id = pod.launch(&config).await?;
    let reply = rig.exec_sync(&id, &["sh", "-c", r"cat; echo $A $PWD; printf '\377\0' >&2; exit 5"], 600).await?;
    assert_eq!((&reply.stdout[..], &reply.stderr[..], reply.exit_code), (&b"b /tmp\n"[..], &b"\xff\0"[..], 5));
    assert_eq!(rig.exec_sync(&id, &["sh", "-c", "kill -9 $$"], 0).await?.exit_code, 137);

    // What a hook leaves running is its own business, even if that keeps the pipes open.
    assert_eq!(rig.shell_in(&id, "sleep 555 & echo started").await?, "started");
    until_sleepers(&id, "555", 1).await?;

    rig.exec_sync(&id, &["no-such-program"], 0).await.failed(&["no-such-program"])?;
    rig.exec_sync(&id, &[], 0).await.refused(Code::InvalidArgument, &["cmd is empty"])?;
    rig.exec_sync("f00d", &["true"], 0).await.refused(Code::NotFound, &["f00d"])?;
    let ended = pod.finish(&script("true")).await?.id;
    rig.exec_sync(&ended, &["true"], 0).await.refused(Code::FailedPrecondition, &["not running"]).map(drop)
}

async fn endless_output_is_capped_with_flat_memory(rig: &mut Rig<'_>) -> Result<()> {
    let id = rig.pod().await?.launch(&idle("app")).await?;
    let flood = "dd if=/dev/zero bs=1M count=200; dd if=/dev/zero bs=1M count=200 >&2; exit 4";
    let reply = rig.exec_sync(&id, &["sh", "-c", flood], 0).await?;
    assert!(reply.exit_code == 4 && reply.stdout.len() >= 1 << 20 && reply.stderr.len() >= 1 << 20);
    let peak = peak_memory(rig.belay.pid())?;
    assert!(peak < 80, "the daemon held {peak} MiB");
    Ok(())
}

async fn a_probe_that_is_timed_out_or_cancelled_leaves_no_descendant(rig: &mut Rig<'_>) -> Result<()> {
    let id = rig.pod().await?.launch(&idle("app")).await?;
    let bystander = rig.exec_sync(&id, &["sleep", "555"], 0);
    let probe = ["sh", "-c", "(setsid sleep 777 &); sleep 777 | sleep 777"];
    let cancelled = rig.exec_sync(&id, &probe, 0);
    until_sleepers(&id, "777", 3).await?;
    cancelled.cancel();
    until_sleepers(&id, "777", 0).await?;

    let probes =
        (0..rounds(8, 50)).map(async |_| rig.exec_sync(&id, &probe, 1).await.refused(Code::DeadlineExceeded, &[]));
    try_join_all(probes).await?;
    assert_eq!((sleepers(&id, "777"), sleepers(&id, "555"), bystander.is_finished()), (0, 1, false));
    assert_eq!(rig.state(&id).await?, ContainerState::ContainerRunning);
    Ok(())
}

async fn an_exec_that_races_the_containers_end_leaves_no_survivor(rig: &mut Rig<'_>) -> Result<()> {
    for mode in [NamespaceMode::Container, NamespaceMode::Pod, NamespaceMode::Node] {
        let pod = rig.pod_of(in_pid_mode(mode)).await?;
        for point in ["exec:before", "exec:after"] {
            let id = pod.launch(&idle(point).command(&["sleep", "999"])).await?;
            let (main, mut gate) = (processes_of(&id)[0].pid, rig.node.oci.hold(point));
            let exec = rig.exec_sync(&id, &["sleep", "777"], 0);
            gate.reached().await?;
            send(main, Signal::SIGKILL)?;
            gate.open();
            assert_eq!(rig.exited(&id).await?.exit_code, 137, "{mode:?} {point}");
            assert!(!exec.await.is_ok_and(|reply| reply.exit_code == 0));
            until_empty(&id).await?;
        }
    }
    Ok(())
}
