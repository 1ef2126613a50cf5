//! belay as it is installed: under its unit, with every default. The machine itself is the throwaway node.

use std::path::Path;

use belay_lab::daemon::belay_binary;
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;

use crate::no_units_left;

in_the_vm!(crate::service::on_the_machine:
    restarts_and_crashes_of_the_unit_touch_no_container,
    the_package_installs_upgrades_beneath_a_pod_and_goes,
);

fn on_the_machine(body: impl AsyncFnOnce(&Node) -> Result<()>) {
    let run = async {
        let node = Node::at(sh("mktemp -d -p /var/tmp").await?.into()).await?;
        node.cni.install(&Network::default())?;
        body(&node).await
    };
    tokio::runtime::Runtime::new().expect("a runtime starts").block_on(run).expect("see the journal");
}

/// A pod with a container that echoes SIGUSR1 to its log.
struct Workload {
    belay: Cri,
    pod_id: String,
    id: String,
    echoes: usize,
}

impl Workload {
    /// The first call is made once only: the unit is active no sooner than the daemon answers.
    async fn start(node: &Node) -> Result<Self> {
        let belay = Cri::new(Path::new("/run/belay/belay.sock"));
        belay.version().await?;
        let image = node.serve_busybox().await?;
        let dir = node.dir.display();
        sh(format!("mkdir -p /etc/belay /etc/cni /opt/cni; cp -r {dir}/certs.d /etc/belay")).await?;
        sh(format!("ln -sfT {dir}/cni/net.d /etc/cni/net.d; ln -sfT {dir}/cni/bin /opt/cni/bin")).await?;
        belay.pull(&image).await?;
        let pod = pod("web").shared_pid();
        let script = "trap 'echo heard' USR1; echo $$ >/tmp/pid; while :; do sleep 1; done";
        let pod_id = belay.run(&pod).await?;
        let id = belay.launch(&pod_id, &pod, &container("app", &image).shell(script)).await?;
        std::fs::write(belay.container_status(&id).await?.log_path, "")?;
        eventually(async || belay.shell_in(&id, "test -s /tmp/pid").await).await?;
        Ok(Self { belay, pod_id, id, echoes: 0 })
    }

    /// Runs a script that must replace the daemon, and checks that the container notices nothing.
    async fn survives(&mut self, script: &str) -> Result<()> {
        let daemon = async || sh("systemctl show --value -p MainPID belay").await;
        let state =
            async || anyhow::Ok((self.belay.container_status(&self.id).await?, self.belay.ip(&self.pod_id).await?));
        let old = daemon().await?;
        let before = state().await?;
        sh(script).await?;
        assert_eq!(eventually(state).await?, before, "after `{script}`");
        assert_ne!(daemon().await?, old, "`{script}` left the daemon alone");
        assert!(self.belay.is_ready(&self.pod_id).await?);
        self.belay.shell_in(&self.id, "kill -USR1 $(cat /tmp/pid)").await?;
        self.echoes += 1;
        eventually(async || {
            let log = std::fs::read_to_string(&before.0.log_path)?;
            ensure!(log.matches("heard").count() == self.echoes, "after `{script}` the log has {log:?}");
            Ok(())
        })
        .await
    }

    async fn aborts_a_stuck_create_and_ends(self, node: &Node) -> Result<()> {
        let mut add = node.cni.hold("ADD:after");
        let run = self.belay.run(&pod("stuck"));
        let stuck = add.reached().await?.subject;
        assert_eq!(node.cni.leases().len(), 2);
        self.belay.stop(&stuck).await?;
        run.await.refused(Code::Aborted, &["shop/stuck", "CNI ADD"])?;
        assert_eq!(node.cni.leases().len(), 1);
        self.belay.sweep().await?;
        assert!(node.cni.leases().is_empty() && processes_of(&self.id).is_empty());
        no_units_left().await
    }
}

async fn restarts_and_crashes_of_the_unit_touch_no_container(node: &Node) -> Result<()> {
    let (belay, unit) = (belay_binary(), concat!(env!("CARGO_MANIFEST_DIR"), "/hack/belay.service"));
    // kubelet's static CPU policy needs this controller in its slice. An earlier test may have left it on.
    sh("echo -cpuset >/sys/fs/cgroup/cgroup.subtree_control").await?;
    sh(format!("ln -s {belay:?} /usr/bin/; cp {unit:?} /run/systemd/system/; systemctl start belay")).await?;
    sh("systemctl start lab.slice; grep -w cpuset /sys/fs/cgroup/lab.slice/cgroup.controllers; systemctl stop lab.slice").await?;
    let mut workload = Workload::start(node).await?;
    workload.survives("systemctl restart belay").await?;
    workload.survives("systemctl kill --signal KILL belay").await?;
    workload
        .survives(
            "systemctl stop belay; test $(systemctl show --value -p Result belay) = success; systemctl start belay",
        )
        .await?;
    workload.aborts_a_stuck_create_and_ends(node).await?;
    sh("systemctl stop belay; rm /usr/bin/belay /run/systemd/system/belay.service").await.map(drop)
}

async fn the_package_installs_upgrades_beneath_a_pod_and_goes(node: &Node) -> Result<()> {
    sh("dpkg --install /share/old.deb; systemctl is-enabled belay; systemctl is-active belay").await?;
    sh("zgrep -q serve /usr/share/man/man1/belay.1.gz; source /usr/share/bash-completion/completions/belay; complete -p belay").await?;
    let mut workload = Workload::start(node).await?;
    workload.survives("dpkg --install /share/new.deb").await?;
    workload.survives("dpkg --remove belay; test ! -e /usr/bin/belay; dpkg --install /share/new.deb").await?;
    workload.aborts_a_stuck_create_and_ends(node).await?;
    sh("dpkg --purge belay; test $(systemctl show --value -p ActiveState belay) = inactive").await?;
    assert_eq!(sh("find /etc/systemd /lib/systemd -name 'belay*'").await?, "");
    Ok(())
}
