//! The cgroup of a pod's init, or of its gVisor kernel, which stands where a pause container's would. cadvisor reports a
//! pod's network under it, and node agents find the pod's processes by its path. All of this blocks.

use std::io::ErrorKind;
use std::path::Path;

use super::{Cgroups, ContainerCgroup, HelperCgroup, Parent};
use crate::base::error::{Context, Result};
use crate::base::id::Id;

/// The v1 hierarchies that count or track processes. An idle process has no use for the others.
const JOINED_ON_V1: [&str; 6] = ["cpu", "cpuacct", "freezer", "memory", "name=systemd", "pids"];

impl Cgroups {
    /// It is a plain directory under systemd too. The parent is unknown if the sandbox's record is damaged.
    pub fn sandbox_cgroup(&self, parent: Option<&Parent>, sandbox: &Id) -> ContainerCgroup {
        let search = || self.search(self.v1("cpu").unwrap_or(self.primary()), sandbox);
        let found = parent.map(|parent| parent.container_cgroup(sandbox)).or_else(search);
        found.unwrap_or_else(|| self.find_container_cgroup(sandbox)).of_sandbox(sandbox)
    }

    /// Makes the cgroup, and says where to start the init. A parent is never made: in a hierarchy that lacks it, the
    /// init goes where `helper` would put it.
    pub fn make_sandbox_cgroup(&self, cgroup: &ContainerCgroup, helper: HelperCgroup) -> Result<HelperCgroup> {
        let mut mounts = Vec::from_iter(JOINED_ON_V1.iter().filter_map(|name| self.v1(name)).chain(self.v2()));
        mounts.dedup();
        let make = |helper: HelperCgroup, mount: &Path| {
            let dir = mount.join(&cgroup.path);
            match std::fs::create_dir(&dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(helper),
                made => made.with_context(|| format!("making cgroup {}", dir.display()))?,
            }
            Ok(helper.with_existing(mount, dir, self.v2() == Some(mount)))
        };
        mounts.into_iter().try_fold(helper, make)
    }
}
