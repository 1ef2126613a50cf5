//! Containers while the daemon, a monitor or the whole node is down.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use belay_lab::api::ContainerState::*;
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;
use belay_lab::process::{is_running, send};
use nix::sys::signal::Signal;
use rustix::fs::inotify;

use crate::logs::count_in;
use crate::rig::{AWAIT_RELEASE, Pod, Rig, idle, monitor_of, release, rounds, script, test, until_empty};

with_each_runtime!(
    containers_outlive_a_killed_daemon_and_lose_no_log_line,
    an_exit_that_nobody_watched_keeps_its_code,
    a_container_whose_monitor_died_can_be_stopped_and_never_reports_success,
    a_wedged_monitor_holds_up_neither_the_start_nor_a_stop,
    a_daemon_killed_at_any_moment_of_a_life_cycle_leaves_nothing,
);
with_each_runtime!(gated: a_daemon_killed_during_each_call_of_the_oci_runtime_leaves_nothing);

async fn exits_7_on_release(pod: &Pod, name: &str) -> Result<String> {
    pod.launch(&idle(name).shell(&format!("{AWAIT_RELEASE}; exit 7"))).await
}

async fn until_gone(pid: u32) -> Result<()> {
    eventually(async || (!is_running(pid)).then_some(()).context("still running")).await
}

async fn containers_outlive_a_killed_daemon_and_lose_no_log_line(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod_of(pod("web").shared_pid()).await?;
    let counter = script("n=0; until [ -e /tmp/go ]; do seq $((n + 1)) $((n += 500)); usleep 20000; done");
    let id = pod.launch_until_ready(&counter).await?;
    let unstarted = pod.create(&idle("unstarted")).await?;
    let before = rig.container_status(&id).await?;
    let pid = processes_of(&id)[0].pid;
    let log = [before.log_path.clone()];
    for _ in 0..3 {
        rig.belay.kill().await?;
        // More than a pipe holds.
        let wanted = count_in(&log)? + 15_000;
        eventually(async || (count_in(&log)? > wanted).then_some(()).context("the log has stopped")).await?;
        rig.belay.start().await?;
        assert_eq!(rig.container_status(&id).await?, before);
    }
    assert!(is_running(pid));
    rig.start_container(&unstarted).await?;
    rig.shell_in(&id, "touch /tmp/go").await?;
    assert_eq!((rig.exited(&id).await?.exit_code, count_in(&log)? % 500), (0, 0));
    Ok(())
}

async fn an_exit_that_nobody_watched_keeps_its_code(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let (down, starting) = (exits_7_on_release(&pod, "down").await?, exits_7_on_release(&pod, "starting").await?);
    let last = exits_7_on_release(&pod, "last").await?;
    let cut_off = pod.launch(&idle("cut-off")).await?;
    let end_unwatched = async |id: &str| {
        let monitor = monitor_of(id)?;
        release(id)?;
        until_gone(monitor).await
    };
    rig.belay.kill().await?;
    end_unwatched(&down).await?;
    release(&starting)?;
    rig.belay.start().await?;
    assert_eq!((rig.container_status(&down).await?.exit_code, rig.exited(&starting).await?.exit_code), (7, 7));

    rig.belay.kill().await?;
    end_unwatched(&last).await?;
    rig.belay.reboot().await?;
    for (id, code) in [(down, 7), (starting, 7), (last, 7), (cut_off, 255)] {
        let status = rig.exited(&id).await?;
        assert_eq!(status.exit_code, code);
        assert!([1, status.created_at, status.started_at, status.finished_at].is_sorted(), "{status:?}");
    }
    Ok(())
}

async fn a_container_whose_monitor_died_can_be_stopped_and_never_reports_success(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    for daemon_is_down in [false, true] {
        let id = pod.launch(&idle(&daemon_is_down.to_string())).await?;
        if daemon_is_down {
            rig.belay.kill().await?;
        }
        let monitor = monitor_of(&id)?;
        send(monitor, Signal::SIGKILL)?;
        until_gone(monitor).await?;
        if daemon_is_down {
            rig.belay.start().await?;
        }
        if rig.state(&id).await? == ContainerExited {
            assert!(processes_of(&id).is_empty(), "EXITED while it runs");
        }
        rig.stop_container(&id, 600).await?;
        let status = rig.container_status(&id).await?;
        assert!(
            status.state() == ContainerExited && status.exit_code != 0 && processes_of(&id).is_empty(),
            "{status:?}"
        );
    }
    Ok(())
}

async fn a_wedged_monitor_holds_up_neither_the_start_nor_a_stop(rig: &mut Rig<'_>) -> Result<()> {
    let (pod, other) = (rig.pod().await?, rig.pod_of(pod("other").host_network()).await?);
    let resumed = exits_7_on_release(&pod, "resumed").await?;
    let stuck = pod.launch(&idle("stuck")).await?;
    let bystander = other.launch(&idle("app")).await?;
    for id in [&resumed, &stuck] {
        send(monitor_of(id)?, Signal::SIGSTOP)?;
    }
    rig.belay.crash().await?;
    assert_eq!(rig.shell_in(&bystander, "echo alive").await?, "alive");
    assert_eq!((rig.state(&resumed).await?, rig.state(&stuck).await?), (ContainerRunning, ContainerRunning));
    release(&resumed)?;
    until_empty(&resumed).await?;
    send(monitor_of(&resumed)?, Signal::SIGCONT)?;
    assert_eq!(rig.exited(&resumed).await?.exit_code, 7);
    rig.stop(&pod.id).await?;
    assert!(processes_of(&stuck).is_empty() && monitor_of(&stuck).is_err());
    Ok(())
}

async fn life_cycle(cri: Cri, name: String) -> Result<()> {
    let pod = pod(&name).host_network();
    let pod_id = cri.run(&pod).await?;
    let id = cri.launch(&pod_id, &pod, &idle("app")).await?;
    cri.exec_sync(&id, &["true"], 0).await?;
    cri.resize(&id, api::LinuxContainerResources { cpu_shares: 9, ..Default::default() }).await?;
    cri.stop_container(&id, 0).await?;
    cri.remove_container(&id).await?;
    Ok(cri.remove(&pod_id).await?)
}

async fn a_daemon_killed_during_each_call_of_the_oci_runtime_leaves_nothing(rig: &mut Rig<'_>) -> Result<()> {
    for verb in ["create", "start", "exec", "update", "delete"] {
        for side in ["before", "after"] {
            let mut gate = rig.node.oci.hold_first(1, &format!("{verb}:{side}"));
            let client = tokio::spawn(life_cycle(rig.belay.cri.clone(), format!("{verb}-{side}")));
            gate.reached().await?;
            client.abort();
            rig.belay.crash().await?;
            // The call is still held, so the new daemon has to find and end it.
            rig.belay.sweep_clean().await.with_context(|| format!("at {verb}:{side}"))?;
        }
    }
    Ok(())
}

async fn a_daemon_killed_at_any_moment_of_a_life_cycle_leaves_nothing(rig: &mut Rig<'_>) -> Result<()> {
    let started = std::time::Instant::now();
    let rounds = rounds(10, 200);
    life_cycle(rig.belay.cri.clone(), "timed".into()).await?;
    let length = started.elapsed();
    let mut cuts = 0;
    for round in 0..rounds {
        let client = tokio::spawn(life_cycle(rig.belay.cri.clone(), format!("cut-{round}")));
        tokio::time::sleep(length.mul_f64(round as f64 / rounds as f64)).await;
        rig.belay.kill().await?;
        client.abort();
        cuts += usize::from(std::fs::read_dir(rig.belay.root.join("pods"))?.next().is_some());
        // And once more during recovery.
        rig.belay.spawn()?;
        tokio::time::sleep(Duration::from_millis(round * 7 % 40)).await;
        rig.belay.crash().await?;
        rig.sweep().await?;
    }
    ensure!(cuts > 0, "no kill came while there was a pod");
    Ok(())
}

fn record_of(rig: &Rig<'_>, id: &str) -> PathBuf {
    rig.belay.root.join(format!("containers/{id}.jsonl"))
}

fn progress_in_record(rig: &Rig<'_>, id: &str) -> Result<String> {
    Ok(std::fs::read_to_string(record_of(rig, id))?.lines().next().context("an empty record")?.into())
}

async fn make_records_read_only(rig: &Rig<'_>) -> Result<()> {
    sh(format!("cd {:?}; mount --bind -o ro containers containers", rig.belay.root)).await.map(drop)
}

async fn make_records_writable(rig: &Rig<'_>) -> Result<()> {
    sh(format!("umount {:?}/containers", rig.belay.root)).await.map(drop)
}

#[test]
fn an_exit_that_the_disk_refuses_keeps_its_code_through_a_restart_and_reaches_the_record_later() {
    test("crun", false, async |rig| {
        let pod = rig.pod().await?;
        let (watched, unwatched) = (pod.launch(&script(AWAIT_RELEASE)).await?, exits_7_on_release(&pod, "late").await?);
        let unstarted = pod.create(&idle("unstarted")).await?;
        make_records_read_only(rig).await?;
        release(&watched)?;
        let exited = rig.exited(&watched).await?;
        assert_eq!(exited.exit_code, 0);
        rig.stop_container(&watched, 0).await?;
        rig.start_container(&unstarted).await.failed(&["Read-only file system"])?;

        rig.belay.kill().await?;
        let monitor = monitor_of(&unwatched)?;
        release(&unwatched)?;
        until_gone(monitor).await?;
        rig.belay.start().await?;
        assert_eq!(rig.container_status(&watched).await?, exited);
        assert!(progress_in_record(rig, &watched)?.contains("running"));

        make_records_writable(rig).await?;
        let codes = [(watched, 0), (unwatched, 7), (unstarted, 128)];
        for (id, _) in &codes {
            eventually(async || progress_in_record(rig, id)?.contains("exited").then_some(()).context("not yet"))
                .await?;
        }
        rig.belay.reboot().await?;
        for (id, code) in &codes {
            assert_eq!(rig.exited(id).await?.exit_code, *code);
        }
        Ok(())
    });
}

#[test]
fn a_start_that_the_disk_refuses_to_record_succeeds_and_survives_a_restart() {
    test("crun", true, async |rig| {
        let id = rig.pod().await?.create(&idle("app").shell(&format!("{AWAIT_RELEASE}; exit 7"))).await?;
        let mut gate = rig.node.oci.hold("start:after");
        let start = rig.start_container(&id);
        gate.reached().await?;
        make_records_read_only(rig).await?;
        gate.open();
        start.await?;
        make_records_writable(rig).await?;
        assert!(progress_in_record(rig, &id)?.contains("launched"));
        rig.belay.crash().await?;
        assert_eq!(rig.state(&id).await?, ContainerRunning);
        release(&id)?;
        assert_eq!(rig.exited(&id).await?.exit_code, 7);
        Ok(())
    });
}

/// The test plays the monitor, and stops in the middle of its write until the daemon has read the record.
#[test]
fn a_record_that_is_read_while_its_exit_is_being_written_is_not_damaged() {
    test("crun", false, async |rig| {
        let id = exits_7_on_release(&rig.pod().await?, "job").await?;
        let (running, monitor) = (progress_in_record(rig, &id)?, monitor_of(&id)?);
        rig.belay.kill().await?;
        release(&id)?;
        until_gone(monitor).await?;
        let exited = progress_in_record(rig, &id)?;
        let record = std::fs::File::options().write(true).open(record_of(rig, &id))?;
        record.write_all_at(&running.as_bytes()[64..], 64)?;
        assert!(progress_in_record(rig, &id)?.parse::<Value>().is_err());

        let reads = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)?;
        inotify::add_watch(&reads, record_of(rig, &id), inotify::WatchFlags::CLOSE_NOWRITE)?;
        rig.belay.spawn()?;
        eventually(async || Ok(rustix::io::read(&reads, &mut [0; 64])?)).await?;
        record.write_all_at(exited.as_bytes(), 0)?;
        rig.belay.ready().await?;
        assert_eq!(rig.container_status(&id).await?.exit_code, 7);
        Ok(())
    });
}
