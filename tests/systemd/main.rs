//! What only a disposable machine with systemd, and AppArmor or SELinux, can show. `hack/vm-test` runs these.

/// Makes a test of each `async fn NAME(node: &Node) -> Result<()>`, which `$run` runs.
macro_rules! in_the_vm {
    ($run:path: $($body:ident),+ $(,)?) => {$(
        mod $body {
            #[test]
            #[ignore = "needs the virtual machine of hack/vm-test"]
            fn vm() {
                assert!(belay_lab::process::on_disposable_machine(), "this would disturb the host: use hack/vm-test");
                $run(super::$body);
            }
        }
    )+};
}

mod apparmor;
mod cgroup_options;
mod disks;
mod driver;
mod limits;
mod selinux;
mod service;

use belay_lab::api::{ContainerConfig, PodSandboxConfig};
use belay_lab::prelude::*;

/// A daemon with one pod on the host's network, and the busybox image.
struct Stage {
    belay: Daemon,
    image: String,
    pod: PodSandboxConfig,
    pod_id: String,
}

impl Stage {
    async fn new(node: &Node, oci_runtime: &str) -> Result<Self> {
        let mut belay = node.launcher().oci_runtime(oci_runtime).start().await?;
        let image = belay.pull_busybox(node).await?;
        let pod = pod("web").host_network();
        Ok(Self { pod_id: belay.run(&pod).await?, belay, image, pod })
    }

    async fn launch(&self, name: &str, change: impl FnOnce(&mut ContainerConfig)) -> Result<String> {
        self.belay.launch(&self.pod_id, &self.pod, &container(name, &self.image).with(change)).await
    }

    async fn end(self) -> Result<()> {
        self.belay.sweep_clean().await?;
        no_units_left().await
    }
}

/// The census sees cgroups. A unit can outlast its cgroup, as a failed scope does.
async fn no_units_left() -> Result<()> {
    eventually(async || {
        let units = sh("systemctl list-units --all --plain --no-legend 'crio-*.scope' 'lab*.slice'").await?;
        let left: Vec<_> = units.lines().filter(|unit| !unit.contains(" inactive ")).collect();
        ensure!(left.is_empty(), "systemd still has {left:#?}");
        Ok(())
    })
    .await
}
