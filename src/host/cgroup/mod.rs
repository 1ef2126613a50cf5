//! The host's cgroups: v1, hybrid or v2, managed directly or through systemd.

mod claims;
mod container;
mod helper;
mod members;
mod oom;
mod parent;
mod sandbox;
mod systemd;
mod usage;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use cgroups_rs::fs::hierarchies;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use serde::{Deserialize, Serialize};

pub use self::claims::Claims;
pub use self::container::ContainerCgroup;
pub use self::helper::HelperCgroup;
pub use self::members::{HELPERS, kill_members, members, subtree};
pub use self::oom::OomWatch;
pub use self::parent::Parent;
pub use self::usage::{Usage, field};
use crate::base::error::Result;
use crate::format_err;

const MOUNT: &str = hierarchies::UNIFIED_MOUNTPOINT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    Cgroupfs,
    Systemd,
}

#[derive(Debug)]
struct Hierarchy {
    mount: PathBuf,
    /// Empty for v2.
    v1_options: Vec<String>,
}

pub struct Cgroups {
    pub driver: Driver,
    hierarchies: Vec<Hierarchy>,
    scopes_have_oom_policy: AtomicBool,
}

impl Cgroups {
    /// Only looks; `prepare` comes before any child is started.
    pub fn detect(driver: Driver) -> Result<Self> {
        let v1 = hierarchies::mountinfo_self()
            .into_iter()
            .filter(|mount| mount.mount_point.parent() == Some(MOUNT.as_ref()));
        let v1 = v1.map(|mount| Hierarchy { mount: mount.mount_point, v1_options: mount.super_opts });
        let is_v2 = |path: &PathBuf| statfs(path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC);
        let v2 = [MOUNT.into(), Path::new(MOUNT).join("unified")].into_iter().find(is_v2);
        let mut hierarchies: Vec<_> = v2.map(|mount| Hierarchy { mount, v1_options: Vec::new() }).into_iter().collect();
        if !hierarchies::is_cgroup2_unified_mode() {
            // The mount table also lists what later mounts have covered.
            hierarchies.extend(v1.filter(|hierarchy| hierarchy.mount.join("tasks").exists()));
            hierarchies.sort_by(|a, b| a.mount.cmp(&b.mount));
            hierarchies.dedup_by(|a, b| a.mount == b.mount);
        }
        let cgroups = Self { driver, hierarchies, scopes_have_oom_policy: false.into() };
        cgroups
            .v2()
            .or(cgroups.v1("freezer"))
            .ok_or_else(|| format_err!(Precondition, "neither cgroup v2 nor the v1 freezer is mounted at {MOUNT}"))?;
        Ok(cgroups)
    }

    /// Whether v2 is all there is.
    pub fn is_unified(&self) -> bool {
        self.v2() == Some(MOUNT.as_ref())
    }

    /// Whether controllers are spread over both versions, which crun refuses.
    pub fn is_split(&self) -> bool {
        !self.is_unified() && !self.v2_controllers().is_empty()
    }

    pub fn layout(&self) -> &'static str {
        match self.v2() {
            None => "v1",
            Some(_) if self.is_unified() => "v2",
            Some(_) => "hybrid",
        }
    }

    /// Whether an OCI runtime can set this controller's limits.
    pub fn has_controller(&self, name: &str) -> bool {
        if self.is_unified() {
            self.v2_controllers().iter().any(|known| known == name)
        } else {
            self.v1(name).is_some()
        }
    }

    pub fn accounts_for_swap(&self) -> bool {
        match self.v1("memory") {
            Some(memory) => memory.join("memory.memsw.limit_in_bytes").exists(),
            // The root has no limit files, so look one level down. Until `memory` is enabled there, assume so.
            None => {
                let child = Path::new(MOUNT).join(HELPERS);
                child.join("memory.swap.max").exists() || !child.join("memory.max").exists()
            }
        }
    }

    /// The root of each hierarchy.
    pub fn mounts(&self) -> impl Iterator<Item = &Path> {
        self.hierarchies.iter().map(|hierarchy| hierarchy.mount.as_path())
    }

    fn v1(&self, option: &str) -> Option<&Path> {
        let has_option = |hierarchy: &&Hierarchy| hierarchy.v1_options.iter().any(|known| known == option);
        self.hierarchies.iter().find(has_option).map(|hierarchy| hierarchy.mount.as_path())
    }

    fn v2(&self) -> Option<&Path> {
        self.hierarchies.iter().find(|hierarchy| hierarchy.v1_options.is_empty()).map(|found| found.mount.as_path())
    }

    fn v2_controllers(&self) -> Vec<String> {
        let listed = self.v2().and_then(|mount| std::fs::read_to_string(mount.join("cgroup.controllers")).ok());
        listed.unwrap_or_default().split_whitespace().map(String::from).collect()
    }

    /// The hierarchy in which a container's processes are looked for. Every OCI runtime uses it.
    fn primary(&self) -> &Path {
        self.v1("freezer").or(self.v2()).unwrap_or(MOUNT.as_ref())
    }
}
