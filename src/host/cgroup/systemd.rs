//! What the systemd driver asks of systemd itself. All of this blocks.

use std::path::Path;
use std::time::{Duration, Instant};

use cgroups_rs::systemd::SystemdClient;

use super::{Cgroups, members, subtree};
use crate::base::error::{Context, Result};
use crate::ensure;

const PATIENCE: Duration = Duration::from_secs(30);

impl Cgroups {
    pub(super) fn systemd_mount(&self) -> &Path {
        self.v2().or(self.v1("name=systemd")).unwrap_or(self.primary())
    }

    pub(super) fn start_slice(&self, path: &Path) -> Result<()> {
        // cgroups-rs can only start a unit that has a process.
        let (service, manager) = ("org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager");
        let bus = system_bus()?;
        let request = (unit_name(path).unwrap_or("-.slice"), "replace");
        bus.call_method(Some(service), "/org/freedesktop/systemd1", Some(manager), "StartUnit", &request)?;
        await_job(|| self.systemd_mount().join(path).exists())
    }

    /// Stopping a slice stops all that is in it, so one that others have moved into is left.
    pub(super) fn stop_slice_if_empty(&self, path: &Path) -> Result<()> {
        let dir = self.systemd_mount().join(path);
        match unit_name(path) {
            Some(slice) if subtree(&dir)?.len() <= 1 && members(&dir)?.is_empty() => {
                stop_unit(slice)?;
                // systemd removes the folder only if it knew the slice as active.
                let _ = std::fs::remove_dir(&dir);
                await_job(|| !dir.exists())
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn unit_name(cgroup: &Path) -> Option<&str> {
    cgroup.file_name()?.to_str()
}

pub(super) fn system_bus() -> Result<zbus::blocking::Connection> {
    let bus = zbus::blocking::connection::Builder::system()?.method_timeout(PATIENCE).build();
    bus.context("the systemd cgroup driver cannot reach the system bus; install and start dbus")
}

/// Also makes systemd forget a unit that has failed, as a scope does after an OOM kill.
pub(super) fn stop_unit(name: &str) -> Result<()> {
    SystemdClient::new(name, Vec::new()).and_then(|unit| unit.stop()).with_context(|| format!("stopping {name}"))
}

/// systemd answers when it has queued a job, not when it has done it.
fn await_job(is_done: impl Fn() -> bool) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !is_done() {
        ensure!(Instant::now() < deadline, TimedOut, "systemd did not finish the job within {PATIENCE:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
