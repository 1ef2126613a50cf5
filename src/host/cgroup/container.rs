//! A container's cgroup. All of this blocks.

use std::path::{Path, PathBuf};

use cgroups_rs::fs::cpu::CpuController;
use serde::{Deserialize, Serialize};

use super::members::{kill_members, remove, subtree};
use super::systemd::{stop_unit, unit_name};
use super::{Cgroups, Driver};
use crate::base::error::{Context, Result};
use crate::base::id::Id;

/// The OCI runtime makes it, below the pod's parent cgroup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerCgroup {
    pub driver: Driver,
    /// Below each hierarchy's root.
    pub path: PathBuf,
}

/// cadvisor asks about a cgroup only if its name starts with this, and Falco and Cilium know it too.
const PREFIX: &str = "crio";

/// A scope's name under either driver, because kubelet finds an id after a prefix only in such a name.
pub(super) fn leaf_name(id: &Id) -> String {
    format!("{PREFIX}-{id}.scope")
}

impl ContainerCgroup {
    /// The cgroup at `path` and its owner, if it has a name that this or an earlier release gives: `crio-ID.scope`,
    /// `belay-ID.scope`, `ID` or `ID-cni`.
    pub fn at(path: &Path) -> Option<(Id, Self)> {
        let name = path.file_name()?.to_str()?;
        let scope = name.strip_suffix(".scope").and_then(|name| name.split_once('-'));
        let id = match scope {
            Some((PREFIX | "belay", id)) => id,
            _ => name.strip_suffix("-cni").unwrap_or(name),
        };
        let is_in_slice = path.parent()?.extension().is_some_and(|extension| extension == "slice");
        let driver = if scope.is_some() && is_in_slice { Driver::Systemd } else { Driver::Cgroupfs };
        Some((Id::parse(id)?, Self { driver, path: path.into() }))
    }

    /// For the container that `belay doctor` tries.
    pub fn without_pod(driver: Driver, container: &Id) -> Self {
        let parent = if driver == Driver::Systemd { "system.slice" } else { "" };
        Self { driver, path: Path::new(parent).join(leaf_name(container)) }
    }

    /// The cgroup beside this one that has the pod's init or its gVisor kernel.
    pub fn of_sandbox(&self, sandbox: &Id) -> Self {
        Self { driver: Driver::Cgroupfs, path: self.path.with_file_name(leaf_name(sandbox)) }
    }

    /// The OCI spec's `cgroupsPath`.
    pub fn oci_path(&self, container: &Id) -> PathBuf {
        match self.driver {
            Driver::Cgroupfs => Path::new("/").join(&self.path),
            Driver::Systemd => {
                let slice = self.path.parent().and_then(unit_name).unwrap_or("-.slice");
                format!("{slice}:{PREFIX}:{container}").into()
            }
        }
    }
}

impl Cgroups {
    /// Does nothing on v2, where the OCI runtime can be left to do it.
    pub fn lift_v1_cpu_quota(&self, cgroup: &ContainerCgroup) -> Result<()> {
        let lift = |cpu: &Path| CpuController::new(cpu.join(&cgroup.path), cpu.to_owned(), false).set_cfs_quota(-1);
        self.v1("cpu").map_or(Ok(()), lift).context("lifting the CPU quota")
    }

    /// Where a container's processes are listed.
    pub fn members_dir(&self, cgroup: &ContainerCgroup) -> PathBuf {
        self.primary().join(&cgroup.path)
    }

    /// Kills what is in a container's cgroup and removes it, whatever the OCI runtime has done or left undone.
    pub fn remove_container_cgroup(&self, cgroup: &ContainerCgroup) -> Result<()> {
        if let (Driver::Systemd, Some(scope)) = (cgroup.driver, unit_name(&cgroup.path)) {
            kill_members(&self.members_dir(cgroup))?;
            stop_unit(scope)?;
        }
        self.mounts().map(|mount| mount.join(&cgroup.path)).try_for_each(|dir| remove(&dir, || kill_members(&dir)))
    }

    /// Searches for the cgroup of a container whose record is lost.
    pub fn find_container_cgroup(&self, container: &Id) -> ContainerCgroup {
        let nowhere = || ContainerCgroup { driver: Driver::Cgroupfs, path: container.to_string().into() };
        self.search(self.primary(), container).unwrap_or_else(nowhere)
    }

    pub(super) fn search(&self, hierarchy: &Path, id: &Id) -> Option<ContainerCgroup> {
        let dirs = subtree(hierarchy).unwrap_or_default().into_iter();
        let mut leaves = dirs
            .filter(|dir| !dir.starts_with(self.helpers_dir()))
            .filter_map(|dir| ContainerCgroup::at(dir.strip_prefix(hierarchy).ok()?));
        leaves.find(|(owner, _)| owner == id).map(|(_, cgroup)| cgroup)
    }
}
