//! Pods in gVisor, whose containers' processes the node cannot see.

use belay_lab::api::{ContainerState, ContainerStatsRequest, NamespaceMode, NamespaceOption};
use belay_lab::prelude::*;
use belay_lab::process::{Process, send};
use nix::sys::signal::Signal;

use crate::rig::{Pod, Rig, idle, in_user_namespace, log_lines, script};

macro_rules! in_gvisor {
    ($($body:ident),+ $(,)?) => {$(
        mod $body {
            #[test]
            fn runsc() {
                crate::rig::test_in_gvisor(super::$body);
            }
        }
    )+};
}

in_gvisor!(
    a_container_runs_logs_and_exits_in_the_pods_own_kernel,
    an_exec_gives_its_output_and_code_and_is_killed_with_its_children_at_its_timeout,
    a_stop_sends_the_signal_and_then_kills_only_that_container,
    each_pid_mode_shares_what_it_should,
    stats_count_each_containers_own_work,
    containers_outlive_the_daemon_and_keep_their_exit_codes,
    a_restart_while_runsc_hangs_kills_nothing_healthy,
    a_failed_runsc_wait_is_not_the_containers_end,
    a_runsc_that_hangs_in_delete_does_not_keep_a_dead_pods_address,
    the_pod_ends_with_gvisor_and_no_container_reports_success,
    a_gvisor_that_is_stuck_does_not_hold_up_a_stop,
    a_stop_or_a_crash_during_each_call_of_runsc_leaves_nothing,
    masquerading_rules_go_with_the_pod,
    a_user_namespace_is_refused,
);

fn sentry() -> Result<u32> {
    let is_sentry = |one: &Process| {
        std::fs::read(format!("/proc/{}/cmdline", one.pid)).is_ok_and(|line| line.starts_with(b"runsc-sandbox"))
    };
    Ok(Process::all().into_iter().filter(is_sentry).min_by_key(|one| one.pid).context("gVisor is not running")?.pid)
}

fn with_pids(name: &str, mode: NamespaceMode, target: &str) -> api::ContainerConfig {
    let options = NamespaceOption { pid: mode.into(), target_id: target.into(), ..Default::default() };
    idle(name).with(|config| config.security().namespace_options = Some(options))
}

/// The commands of the processes that a container sees.
async fn commands(rig: &Rig<'_>, id: &str) -> Result<String> {
    rig.shell_in(id, "cat /proc/[0-9]*/cmdline | tr '\\0' ' '").await
}

async fn a_container_runs_logs_and_exits_in_the_pods_own_kernel(rig: &mut Rig<'_>) -> Result<()> {
    let volume = rig.volume("echo given >in").await?;
    let web = rig.pod_of(pod("web").dns(&["10.0.0.53"], &[], &[])).await?;
    let text = "dmesg | grep -o 'Starting gVisor'; hostname; cat /etc/resolv.conf /volume/in; echo taken >/volume/out";
    let status = web.finish(&script(&format!("{text}; echo complaint >&2; exit 7")).mount(&volume, "/volume")).await?;
    let lines = log_lines(&status.log_path)?;
    let of = |stream| Vec::from_iter(lines.iter().filter(|line| line.stream == stream).map(|line| &*line.text));
    assert_eq!(of("stdout"), ["Starting gVisor", "web", "nameserver 10.0.0.53", "given"]);
    assert_eq!((of("stderr"), status.exit_code), (vec!["complaint"], 7));
    assert_eq!(std::fs::read_to_string(volume.join("out"))?, "taken\n");

    web.launch(&idle("server").shell("mkdir /www; echo served >/www/index.html; httpd -f -p 80 -h /www")).await?;
    let address = rig.ip(&web.id).await?;
    assert_eq!(eventually(async || sh(format!("curl -sf http://{address}/")).await).await?, "served");
    web.attempt(&idle("missing").command(&["absent"])).await.failed(&["absent"])?;

    let on_host = rig.pod_of(pod("agent").host_network()).await?;
    let server = idle("server").shell("mkdir /www; echo near >/www/index.html; httpd -f -p 127.0.0.1:8099 -h /www");
    on_host.launch(&server).await?;
    assert_eq!(eventually(async || sh("curl -sf http://127.0.0.1:8099/").await).await?, "near");
    Ok(())
}

async fn an_exec_gives_its_output_and_code_and_is_killed_with_its_children_at_its_timeout(
    rig: &mut Rig<'_>,
) -> Result<()> {
    let id = rig.pod().await?.launch(&idle("app").env("WHO", "you")).await?;
    let reply = rig.exec_sync(&id, &["sh", "-c", "echo $WHO; echo oops >&2; exit 3"], 0).await?;
    assert_eq!((&reply.stdout[..], &reply.stderr[..], reply.exit_code), (&b"you\n"[..], &b"oops\n"[..], 3));
    rig.exec_sync(&id, &["absent"], 0).await.failed(&["absent"])?;

    let probe = rig.exec_sync(&id, &["sh", "-c", "sleep 601 & sleep 602; touch /went-on"], 5);
    eventually(async || commands(rig, &id).await?.contains("sleep 601 sleep 602").then_some(()).context("not started"))
        .await?;
    probe.await.refused(Code::DeadlineExceeded, &["timed out"])?;
    eventually(async || (!commands(rig, &id).await?.contains("sleep 60")).then_some(()).context("still running"))
        .await?;
    rig.shell_in(&id, "test ! -e /went-on").await.map(drop)
}

async fn a_stop_sends_the_signal_and_then_kills_only_that_container(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod_of(pod("web").shared_pid()).await?;
    let waiting =
        |name, trap| idle(name).shell(&format!("trap '{trap}' TERM; sleep 603 & echo ready; while :; do wait; done"));
    let polite = web.launch_until_ready(&waiting("polite", "exit 5")).await?;
    let deaf = web.launch_until_ready(&waiting("deaf", "")).await?;
    let witness = web.launch(&idle("witness")).await?;
    rig.stop_container(&polite, 600).await?;
    rig.stop_container(&deaf, 1).await?;
    assert_eq!((rig.exited(&polite).await?.exit_code, rig.exited(&deaf).await?.exit_code), (5, 137));
    let left = commands(rig, &witness).await?;
    ensure!(left.contains("belay-monitor pause") && !left.contains("sleep 603"), "{left}");
    Ok(())
}

async fn each_pid_mode_shares_what_it_should(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    let own = web.launch(&with_pids("own", NamespaceMode::Container, "").command(&["sleep", "604"])).await?;
    let other = web.launch(&with_pids("other", NamespaceMode::Container, "")).await?;
    let debug = web.launch(&with_pids("debug", NamespaceMode::Target, &own)).await?;
    assert!(commands(rig, &own).await?.starts_with("sleep 604"));
    assert!(commands(rig, &debug).await?.starts_with("sleep 604"));
    assert!(!commands(rig, &other).await?.contains("sleep 604"));
    Ok(())
}

async fn stats_count_each_containers_own_work(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod_of(pod("web")).await?;
    let quiet = web.launch(&idle("quiet")).await?;
    let busy = web.launch(&idle("busy").shell("while :; do :; done")).await?;
    let stats = async |id: &str| {
        let reply = rig.runtime().container_stats(ContainerStatsRequest { container_id: id.into() }).await?;
        let stats = reply.into_inner().stats.context("no stats")?;
        let cpu = stats.cpu.and_then(|cpu| cpu.usage_core_nano_seconds).context("no CPU time")?.value;
        anyhow::Ok((cpu, stats.memory.and_then(|memory| memory.working_set_bytes).context("no memory")?.value))
    };
    eventually(async || (stats(&busy).await?.0 > 1_000_000_000).then_some(()).context("under a second")).await?;
    let (cpu, memory) = stats(&quiet).await?;
    ensure!(cpu < stats(&busy).await?.0 / 2 && memory > 0, "the quiet one has {cpu} ns and {memory} bytes");
    Ok(())
}

async fn containers_outlive_the_daemon_and_keep_their_exit_codes(rig: &mut Rig<'_>) -> Result<()> {
    let volume = rig.volume("true").await?;
    let web = rig.pod_of(pod("web")).await?;
    let stays = web.launch(&idle("stays")).await?;
    let ends = idle("ends").shell("until [ -e /volume/go ]; do sleep 0.1; done; exit 7").mount(&volume, "/volume");
    let ends = web.launch(&ends).await?;
    let monitor = crate::rig::monitor_of(&ends)?;
    rig.belay.kill().await?;
    std::fs::write(volume.join("go"), "")?;
    eventually(async || (!belay_lab::process::is_running(monitor)).then_some(()).context("still running")).await?;
    rig.belay.start().await?;
    assert_eq!(rig.exited(&ends).await?.exit_code, 7);
    assert_eq!(rig.shell_in(&stays, "echo here").await?, "here");
    assert_eq!(web.output(&script("dmesg | grep -c 'Starting gVisor'")).await?, "1");
    Ok(())
}

async fn a_restart_while_runsc_hangs_kills_nothing_healthy(rig: &mut Rig<'_>) -> Result<()> {
    let volume = rig.volume("true").await?;
    let web = rig.pod().await?;
    let init = web.finish(&script("true")).await?.id;
    rig.stop_container(&init, 0).await?;
    let app = web.launch(&idle("app")).await?;
    let job = idle("job").shell("until [ -e /volume/go ]; do sleep 0.1; done").mount(&volume, "/volume");
    let job = web.launch(&job).await?;
    let monitor = crate::rig::monitor_of(&job)?;
    rig.belay.kill().await?;
    std::fs::write(volume.join("go"), "")?;
    eventually(async || (!belay_lab::process::is_running(monitor)).then_some(()).context("still running")).await?;

    let mut delete = rig.node.oci.hold("delete:before");
    rig.belay.start().await?;
    // The second is the retry of a call that has timed out. The init container's teardown was complete.
    for _ in 0..2 {
        assert_eq!(delete.reached().await?.subject, job);
    }
    delete.open();
    rig.stop_container(&job, 0).await?;
    assert_eq!(rig.shell_in(&app, "echo here").await?, "here");
    Ok(())
}

async fn a_failed_runsc_wait_is_not_the_containers_end(rig: &mut Rig<'_>) -> Result<()> {
    let trap = idle("app").shell("trap 'exit 5' TERM; sleep 603 & echo ready; wait");
    let id = rig.pod().await?.launch_until_ready(&trap).await?;
    let monitor = crate::rig::monitor_of(&id)?;
    let is_wait = |one: &Process| one.parent == monitor && one.name == "runsc";
    let wait = eventually(async || Process::all().into_iter().find(is_wait).context("nothing waits")).await?;
    send(wait.pid, Signal::SIGKILL)?;
    eventually(async || Process::read(wait.pid).is_none().then_some(()).context("not reaped")).await?;
    rig.stop_container(&id, 600).await?;
    assert_eq!(rig.exited(&id).await?.exit_code, 5);
    Ok(())
}

async fn a_runsc_that_hangs_in_delete_does_not_keep_a_dead_pods_address(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod_of(pod("web")).await?;
    web.launch(&idle("app")).await?;
    // As with a hung call, but without its timeout.
    let mut delete = rig.node.failpoints.hold("container.release-launch-record:before");
    let stop = rig.stop(&web.id);
    delete.reached().await?;
    eventually(async || rig.node.cni.leases().is_empty().then_some(()).context("the address is held")).await?;
    assert!(sentry().is_err());
    delete.open();
    Ok(stop.await?)
}

async fn the_pod_ends_with_gvisor_and_no_container_reports_success(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod_of(pod("web")).await?;
    let id = web.launch(&idle("app")).await?;
    send(sentry()?, Signal::SIGKILL)?;
    assert_ne!(rig.exited(&id).await?.exit_code, 0);
    eventually(async || rig.node.cni.leases().is_empty().then_some(()).context("the address is held")).await?;
    assert!(!rig.is_ready(&web.id).await?);
    Ok(())
}

async fn a_gvisor_that_is_stuck_does_not_hold_up_a_stop(rig: &mut Rig<'_>) -> Result<()> {
    let id = rig.pod_of(pod("web")).await?.launch(&idle("app")).await?;
    let sentry = sentry()?;
    send(sentry, Signal::SIGSTOP)?;
    rig.stop_container(&id, 0).await?;
    assert_eq!(rig.state(&id).await?, ContainerState::ContainerExited);
    assert!(!belay_lab::process::is_running(sentry));
    Ok(())
}

async fn a_stop_or_a_crash_during_each_call_of_runsc_leaves_nothing(rig: &mut Rig<'_>) -> Result<()> {
    for point in ["create:before", "create:after", "start:before", "start:after"] {
        let mut gate = rig.node.oci.hold(point);
        let run = rig.run(&pod("web"));
        rig.stop(&gate.reached().await?.subject).await?;
        run.await.refused(Code::Aborted, &["runsc", "StopPodSandbox"])?;
        rig.belay.sweep_clean().await?;

        let _run = rig.run(&pod("web"));
        gate.reached().await?;
        rig.belay.crash().await?;
        rig.belay.clean().await?;
        drop(gate);

        let web = rig.pod_of(pod("web")).await?;
        let witness = web.launch(&idle("witness")).await?;
        stop_while_starting(rig, &web, point).await?;
        ensure!(!commands(rig, &witness).await?.contains("sleep 605"), "it runs on after a stop at {point}");
        rig.belay.sweep_clean().await?;
    }
    Ok(())
}

async fn stop_while_starting(rig: &Rig<'_>, web: &Pod, point: &str) -> Result<()> {
    let id = web.create(&idle("app").command(&["sleep", "605"])).await?;
    let mut gate = rig.node.oci.hold(point);
    let start = rig.start_container(&id);
    gate.reached().await?;
    rig.stop_container(&id, 0).await?;
    start.await.refused(Code::Aborted, &[]).map(drop)
}

/// gVisor takes the addresses off the interface, where the bridge plugin's DEL looks for them.
async fn masquerading_rules_go_with_the_pod(rig: &mut Rig<'_>) -> Result<()> {
    let ranges = json!([[{"subnet": "10.88.0.0/16"}], [{"subnet": "fd00:88::/64"}]]);
    rig.node.cni.install(&Network::bridge("lab", "10.88.0.0/16").ranges(ranges).set("ipMasq", true))?;
    rig.pod_of(pod("web")).await?;
    assert!(rig.belay.census().await?.count(belay_lab::census::Kind::NatRule) > 0);
    Ok(())
}

async fn a_user_namespace_is_refused(rig: &mut Rig<'_>) -> Result<()> {
    rig.run(&in_user_namespace(pod("web")))
        .await
        .refused(Code::InvalidArgument, &["gVisor", "user namespace"])
        .map(drop)
}
