//! A sandbox's empty cgroup, which stands where a pause container's would. cadvisor reports a pod's network only under
//! such a cgroup. All of this blocks.

use std::path::Path;

use super::members::remove;
use super::{Cgroups, Parent};
use crate::base::error::{Context, Result};
use crate::base::id::Id;
use crate::host::fs;

impl Cgroups {
    /// It is a plain directory under systemd too, which has no empty scopes. A parent that is gone is not made again.
    pub fn make_placeholder(&self, parent: &Parent, sandbox: &Id) -> Result<()> {
        let dir = self.placeholder_hierarchy().join(parent.container_cgroup(sandbox).path);
        match fs::if_exists(std::fs::create_dir(&dir)) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            made => made.map(drop).with_context(|| format!("making cgroup {}", dir.display())),
        }
    }

    /// The parent is unknown if the sandbox's record is damaged.
    pub fn remove_placeholder(&self, parent: Option<&Parent>, sandbox: &Id) -> Result<()> {
        let hierarchy = self.placeholder_hierarchy();
        let cgroup = parent.map(|parent| parent.container_cgroup(sandbox)).or_else(|| self.search(hierarchy, sandbox));
        cgroup.map_or(Ok(()), |cgroup| remove(&hierarchy.join(cgroup.path), || Ok(())))
    }

    /// One is enough for cadvisor to notice it.
    fn placeholder_hierarchy(&self) -> &Path {
        self.v1("cpu").unwrap_or(self.primary())
    }
}
