//! A pod's parent cgroup. All of this blocks.
//!
//! kubelet makes and removes the parent. belay makes one only if it is missing when the create begins, as it is for
//! crictl's pods. [`super::Claims`] decides when such a one is removed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cgroups_rs::fs::{Cgroup, hierarchies};
use cgroups_rs::systemd::utils::expand_slice;
use serde::{Deserialize, Serialize};

use super::container::{ContainerCgroup, leaf_name};
use super::members::HELPERS;
use super::{Cgroups, Driver};
use crate::base::error::{Context, Result};
use crate::base::id::Id;
use crate::host::fs;
use crate::{bail, ensure, format_err};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    pub driver: Driver,
    /// Below each hierarchy's root.
    pub path: PathBuf,
    /// By hierarchy, how many leading components of `path` existed before belay made the rest. Those must not be
    /// removed. A hierarchy in which belay has made nothing has no entry.
    pub(super) foreign_depth: BTreeMap<PathBuf, usize>,
    /// Its directory in each hierarchy that had one when the create began, with the inode.
    #[serde(skip)]
    inodes_at_start: Vec<(PathBuf, u64)>,
}

impl Driver {
    /// Reads a request's cgroup parent as a path below a hierarchy's root.
    pub fn parent_path(self, parent: &str) -> Result<PathBuf> {
        let components: Vec<_> = parent.split('/').filter(|component| !component.is_empty()).collect();
        let is_plain =
            |name: &&str| ![".", ".."].contains(name) && name.len() < 256 && !name.contains(char::is_control);
        ensure!(components.iter().all(is_plain), Invalid, "{parent:?} has \"..\" or another component that is no name");
        let slice = components.last().filter(|name| name.ends_with(".slice"));
        match (self, slice) {
            (Self::Cgroupfs, _) if parent.is_empty() => Ok("belay-pods".into()),
            (Self::Systemd, _) if parent.is_empty() => Ok("system.slice".into()),
            (Self::Cgroupfs, None) => {
                ensure!(
                    components.first() != Some(&HELPERS),
                    Invalid,
                    "/{HELPERS} is reserved for belay's own processes"
                );
                Ok(components.iter().collect())
            }
            (Self::Systemd, Some(slice)) => {
                let is_unit_name = slice.chars().all(|c| c.is_ascii_alphanumeric() || "_.-\\".contains(c));
                let expanded = expand_slice(slice).ok().filter(|_| is_unit_name);
                Ok(expanded.ok_or_else(|| format_err!(Invalid, "{slice:?} is not a valid slice name"))?.into())
            }
            (Self::Cgroupfs, Some(_)) => bail!(
                Invalid,
                "{parent:?} is a slice for the systemd driver, but belay uses the cgroupfs driver; \
                 set kubelet's cgroupDriver to cgroupfs, or start belay with --cgroup-driver systemd"
            ),
            (Self::Systemd, None) => bail!(
                Invalid,
                "{parent:?} is a path for the cgroupfs driver, but belay uses the systemd driver; \
                 set kubelet's cgroupDriver to systemd, or start belay with --cgroup-driver cgroupfs"
            ),
        }
    }
}

impl Parent {
    pub(super) fn new(driver: Driver, path: PathBuf) -> Self {
        Self { driver, path, foreign_depth: BTreeMap::new(), inodes_at_start: Vec::new() }
    }

    /// Whether belay has to remove some of it.
    pub fn is_claimed(&self) -> bool {
        !self.foreign_depth.is_empty()
    }

    /// The hierarchies in which belay has to remove `part`, which is `path` or an ancestor of it.
    pub(super) fn hierarchies_claiming(&self, part: &Path) -> impl Iterator<Item = &PathBuf> {
        let depth = part.iter().count();
        self.foreign_depth.iter().filter(move |(_, foreign)| **foreign < depth).map(|(mount, _)| mount)
    }

    /// Also claims what `other` has claimed of the components that both paths begin with.
    pub(super) fn share_claims_of(&mut self, other: &Self) {
        let shared = other.path.iter().zip(&self.path).take_while(|(theirs, ours)| theirs == ours).count();
        for (mount, &foreign) in other.foreign_depth.iter().filter(|(_, foreign)| **foreign < shared) {
            let ours = self.foreign_depth.entry(mount.clone()).or_insert(foreign);
            *ours = foreign.min(*ours);
        }
    }

    pub fn was_missing(&self) -> bool {
        self.inodes_at_start.is_empty()
    }

    /// Whether a directory that was there at the start is gone, or is another one now.
    pub fn has_vanished(&self) -> bool {
        let is_gone = |(dir, inode): &(PathBuf, u64)| match fs::if_exists(dir.metadata()) {
            Ok(found) => found.is_none_or(|found| found.ino() != *inode),
            Err(_) => false,
        };
        self.inodes_at_start.iter().any(is_gone)
    }

    pub fn container_cgroup(&self, id: &Id) -> ContainerCgroup {
        ContainerCgroup { driver: self.driver, path: self.path.join(leaf_name(id)) }
    }
}

impl Cgroups {
    /// Claims the part of `path` that is missing. Makes nothing.
    pub(super) fn inspect_parent(&self, path: PathBuf) -> Parent {
        let mut parent = Parent { inodes_at_start: self.look_at(&path), ..Parent::new(self.driver, path) };
        let depth = parent.path.iter().count();
        if parent.inodes_at_start.len() == self.mounts().count() {
            return parent;
        }
        for mount in self.mounts() {
            let missing = parent.path.ancestors().take_while(|part| !mount.join(part).exists()).count();
            if missing > 0 {
                parent.foreign_depth.insert(mount.to_owned(), depth.saturating_sub(missing));
            }
        }
        parent
    }

    /// For a parent that was read from a record.
    pub fn refresh_inodes(&self, parent: &mut Parent) {
        parent.inodes_at_start = self.look_at(&parent.path);
    }

    fn look_at(&self, path: &Path) -> Vec<(PathBuf, u64)> {
        let dirs = self.mounts().map(|mount| mount.join(path));
        dirs.filter_map(|dir| dir.metadata().ok().map(|found| (dir, found.ino()))).collect()
    }

    pub fn make_parent(&self, parent: &mut Parent) -> Result<()> {
        let made = match parent.driver {
            Driver::Cgroupfs => Cgroup::new(hierarchies::auto(), &parent.path).map(drop).map_err(Into::into),
            Driver::Systemd => self.start_slice(&parent.path),
        };
        parent.inodes_at_start = self.look_at(&parent.path);
        made.with_context(|| format!("making cgroup /{}", parent.path.display()))
    }

    /// Removes `part`, which is the parent or an ancestor of it, from the hierarchies in which it is claimed.
    pub(super) fn remove_parent(&self, parent: &Parent, part: &Path) -> Result<()> {
        let has_slice = parent.hierarchies_claiming(part).any(|mount| mount == self.systemd_mount());
        if parent.driver == Driver::Systemd && has_slice {
            self.stop_slice_if_empty(part)?;
        }
        for dir in parent.hierarchies_claiming(part).map(|mount| mount.join(part)) {
            match fs::if_exists(std::fs::remove_dir(&dir)) {
                // Another program has begun to use it, so it stays.
                Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {}
                removed => drop(removed.with_context(|| format!("removing cgroup {}", dir.display()))?),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_are_read_in_the_drivers_own_form() {
        let path = |driver: Driver, parent| driver.parent_path(parent).unwrap().display().to_string();
        assert_eq!(path(Driver::Cgroupfs, "/kubepods//burstable/pod1/"), "kubepods/burstable/pod1");
        assert_eq!(path(Driver::Systemd, "/a.slice/a-b.slice"), "a.slice/a-b.slice");
        assert_eq!(path(Driver::Systemd, "a-b_c.slice"), "a.slice/a-b_c.slice");
        for (driver, parent) in [(Driver::Cgroupfs, "/a.slice"), (Driver::Systemd, "/kubepods")] {
            let message = driver.parent_path(parent).unwrap_err().message;
            assert!(message.contains("systemd driver") && message.contains("cgroupfs driver"), "{message}");
        }
        for parent in ["/a/../b", "/belay/x", "a\nb"] {
            assert!(Driver::Cgroupfs.parent_path(parent).is_err(), "{parent}");
        }
        assert!(Driver::Systemd.parent_path("a:b.slice").is_err());
    }
}
