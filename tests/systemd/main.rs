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

use belay_lab::prelude::*;
use belay_lab::rig::Rig;

async fn start<'a>(node: &'a Node, oci_runtime: &str) -> Result<Rig<'a>> {
    Rig::new(node, node.launcher().oci_runtime(oci_runtime).start().await?).await
}

async fn end(rig: Rig<'_>) -> Result<()> {
    rig.belay.sweep_clean().await?;
    no_units_left().await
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
