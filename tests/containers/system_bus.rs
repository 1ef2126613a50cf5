//! The daemon's calls to systemd, on a bus of the test's own with a mock behind it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use belay_lab::prelude::*;

/// More than the bus lets root connect at once.
const CONTAINERS: usize = 30;
const BUS_CONFIG: &str = r#"<busconfig>
  <listen>unix:path=/run/test-bus</listen>
  <limit name="max_connections_per_user">24</limit>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"#;
const BUS_ADDRESS: &str = "unix:path=/run/test-bus";

#[derive(Default)]
struct Calls {
    stopped: Vec<String>,
    under_way: usize,
    most_at_once: usize,
}

struct Systemd(Arc<Mutex<Calls>>);

#[zbus::interface(name = "org.freedesktop.systemd1.Manager")]
impl Systemd {
    /// Slow, so that calls overlap.
    async fn stop_unit(&self, name: String, _mode: String) {
        {
            let mut calls = self.0.lock().unwrap();
            calls.under_way += 1;
            calls.most_at_once = calls.most_at_once.max(calls.under_way);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        let mut calls = self.0.lock().unwrap();
        calls.under_way -= 1;
        calls.stopped.push(name);
    }

    fn reset_failed_unit(&self, _name: String) {}
}

struct Stage {
    belay: Daemon,
    sandbox: String,
    containers: Vec<String>,
    calls: Arc<Mutex<Calls>>,
    _bus: (tokio::process::Child, zbus::Connection),
}

impl Stage {
    /// Leaves the daemon killed, with running containers whose records say that systemd has their cgroups.
    async fn new(node: &Node, count: usize) -> Result<Self> {
        std::fs::write("/run/test-bus.conf", BUS_CONFIG)?;
        let mut bus = tokio::process::Command::new("dbus-daemon");
        let bus = bus.args(["--nofork", "--config-file=/run/test-bus.conf"]).kill_on_drop(true).spawn()?;
        let calls = Arc::<Mutex<Calls>>::default();
        let systemd = eventually(async || {
            let builder = zbus::connection::Builder::address(BUS_ADDRESS)?.name("org.freedesktop.systemd1")?;
            Ok(builder.serve_at("/org/freedesktop/systemd1", Systemd(calls.clone()))?.build().await?)
        });
        let systemd = systemd.await?;
        let mut belay = node.launcher().env("DBUS_SYSTEM_BUS_ADDRESS", BUS_ADDRESS).start().await?;
        let image = belay.pull_busybox(node).await?;
        let config = pod("web").host_network();
        let sandbox = belay.run(&config).await?;
        let mut containers = Vec::new();
        for index in 0..count {
            let app = container(&index.to_string(), &image).command(&["sleep", "600"]);
            containers.push(belay.launch(&sandbox, &config, &app).await?);
        }
        belay.kill().await?;
        sh(format!(r#"sed -i 's/"driver":"cgroupfs"/"driver":"systemd"/' {:?}/containers/*.jsonl"#, belay.root))
            .await?;
        Ok(Self { belay, sandbox, containers, calls, _bus: (bus, systemd) })
    }

    async fn all_scopes_are_stopped_with_at_most(&self, connections: usize) -> Result<()> {
        let scopes = BTreeSet::from_iter(self.containers.iter().map(|id| format!("crio-{id}.scope")));
        let stopped = || BTreeSet::from_iter(self.calls.lock().unwrap().stopped.clone());
        eventually(async || (stopped() == scopes).then_some(()).context("scopes are left")).await?;
        let most = self.calls.lock().unwrap().most_at_once;
        ensure!((2..=connections).contains(&most), "{most} calls at once");
        ensure!(!self.belay.log().contains("cannot reach the system bus"), "the bus refused a connection");
        Ok(())
    }
}

#[test]
fn a_restart_stops_the_scopes_of_exited_containers_a_few_at_a_time_and_only_once() {
    on_node(async |node| {
        let mut stage = Stage::new(node, CONTAINERS).await?;
        for id in &stage.containers {
            belay_lab::process::send(belay_lab::inspect::processes_of(id)[0].pid, nix::sys::signal::SIGKILL)?;
            eventually(async || crate::rig::monitor_of(id).err().context("its monitor still runs")).await?;
        }
        stage.belay.start().await?;
        stage.all_scopes_are_stopped_with_at_most(8).await?;
        stage.belay.stop(&stage.sandbox).await?;

        stage.belay.crash().await?;
        stage.belay.sweep().await?;
        assert_eq!(stage.calls.lock().unwrap().stopped.len(), CONTAINERS);
        Ok(())
    })
}

#[test]
fn the_stop_of_many_containers_stays_within_the_buses_limit() {
    on_node(async |node| {
        let mut stage = Stage::new(node, CONTAINERS).await?;
        stage.belay.start().await?;
        stage.belay.stop(&stage.sandbox).await?;
        stage.all_scopes_are_stopped_with_at_most(16).await
    })
}

#[test]
fn a_call_to_systemd_needs_no_new_thread() {
    on_node(async |node| {
        let mut stage = Stage::new(node, 1).await?;
        stage.belay.start().await?;
        let limit = belay_lab::cgroup::PidsLimit::on(stage.belay.pid())?;
        limit.set("0")?;
        stage.belay.stop_container(&stage.containers[0], 0).await?;
        ensure!(limit.was_hit() && !stage.belay.log().contains("panicked"));
        assert_eq!(stage.calls.lock().unwrap().stopped.len(), 1);
        Ok(())
    })
}
