//! Where belay keeps things. Every path derives from an id, so a release needs nothing else to find it.

use std::path::PathBuf;

use super::fs;
use crate::base::error::Result;

#[derive(Clone, Debug)]
pub struct Layout {
    /// Survives a reboot.
    pub root: PathBuf,
    /// Does not.
    pub state: PathBuf,
}

impl Layout {
    pub fn prepare(&self) -> Result<()> {
        [self.pod_records(), self.container_records(), self.oci_root(), self.parent_claims()]
            .iter()
            .try_for_each(|dir| fs::make_dir(dir, 0o700))?;
        // The root of a user namespace has to pass through these to reach its own.
        [self.state.clone(), self.pod_dirs(), self.bundles()]
            .iter()
            .try_for_each(|dir| fs::make_dir_for(dir, 0o711, None))
    }

    pub fn pod_records(&self) -> PathBuf {
        self.root.join("pods")
    }

    /// Each container's record, and beside it a directory with its writable layer.
    pub fn container_records(&self) -> PathBuf {
        self.root.join("containers")
    }

    pub fn damaged(&self) -> PathBuf {
        self.root.join("damaged")
    }

    /// A note for each CNI DEL that was given up.
    pub fn abandoned(&self) -> PathBuf {
        self.root.join("abandoned")
    }

    /// For each pod, its pins other than the network's, and the files that its containers share.
    pub fn pod_dirs(&self) -> PathBuf {
        self.state.join("pods")
    }

    /// For each container, its OCI spec and mounts.
    pub fn bundles(&self) -> PathBuf {
        self.state.join("containers")
    }

    /// For each pod whose parent cgroup belay has made, a second copy of what its record says of that.
    pub fn parent_claims(&self) -> PathBuf {
        self.state.join("cgroups")
    }

    /// The OCI runtime's own state.
    pub fn oci_root(&self) -> PathBuf {
        self.state.join("oci")
    }
}
