//! Copies of shared mounts, in which the OCI runtime can mount at given points without that propagating to the node.
//!
//! A mount propagates if the mount that it is made on is shared. So in the copy each point is covered by a private bind
//! of itself, and all the rest stays a peer of the node's. The copies are made in a mount namespace that ends with the
//! OCI runtime's `create`, so there is nothing to release. All of this blocks.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::libc;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use serde::{Deserialize, Serialize};

use super::mount::propagation_of;
use super::namespace::on_spare_thread;
use super::{fs, sys};
use crate::base::error::{Context, Result};

#[derive(Serialize, Deserialize)]
pub struct SharedCopy {
    pub source: PathBuf,
    /// Where the copy is mounted.
    pub path: PathBuf,
    /// Relative and free of links.
    pub private_points: Vec<(PathBuf, IfMissing)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum IfMissing {
    MakeDir,
    MakeFile,
    Skip,
}

impl IfMissing {
    pub fn make_for(source: &Path) -> Self {
        if source.is_dir() { Self::MakeDir } else { Self::MakeFile }
    }
}

/// Whether a mount can be made a peer again, as it can since Linux 5.15. An older one refuses the flag.
pub fn is_supported() -> bool {
    move_mount(CWD, c"", CWD, c"", MoveMountFlags::MOVE_MOUNT_SET_GROUP) != Err(Errno::INVAL)
}

/// Runs `work` in a mount namespace that has the copies.
pub fn with_copies<T: Send>(copies: &[SharedCopy], work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if copies.is_empty() {
        return work();
    }
    let mount_and_work = || {
        unshare(CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
        for copy in copies {
            copy.mount().with_context(|| format!("preparing the shared mount of {}", copy.source.display()))?;
        }
        work()
    };
    on_spare_thread(mount_and_work)
}

const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);
const BY_DESCRIPTORS: MoveMountFlags =
    MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);

impl SharedCopy {
    fn mount(&self) -> Result<()> {
        let target = MountPoint::open("/".as_ref(), self.path.strip_prefix("/")?, IfMissing::make_for(&self.source))?;
        target.attach(&open_tree(CWD, &self.source, CLONE | OpenTreeFlags::AT_RECURSIVE)?)?;
        for (path, if_missing) in &self.private_points {
            let opened = MountPoint::open(&self.path, path, *if_missing);
            let Some(point) = fs::if_exists(opened).context(path.display())? else { continue };
            let cover = clone_of(&point.file)?;
            make_private(&cover)?;
            point.attach(&cover).context(path.display())?;
        }
        Ok(())
    }
}

struct MountPoint {
    file: OwnedFd,
    /// The root of the mount that `file` is on.
    mount: OwnedFd,
}

impl MountPoint {
    /// `root` must be a mount point. No link below it is followed, since a container may have put it there.
    fn open(root: &Path, path: &Path, if_missing: IfMissing) -> io::Result<Self> {
        const FLAGS: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
        let mut mount = rustix::fs::open(root, FLAGS, Mode::empty())?;
        let mut file = mount.try_clone()?;
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            let made = match (if_missing, names.peek()) {
                (IfMissing::Skip, _) => Ok(()),
                (IfMissing::MakeFile, None) => {
                    rustix::fs::mknodat(&file, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
                }
                _ => rustix::fs::mkdirat(&file, name, Mode::from_raw_mode(0o755)),
            };
            let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            file = rustix::fs::openat2(&file, name, FLAGS, Mode::empty(), resolve)
                .map_err(|errno| made.err().filter(|_| errno == Errno::NOENT).unwrap_or(errno))?;
            let status = rustix::fs::statx(&file, c"", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
            if status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
                mount = file.try_clone()?;
            }
        }
        Ok(Self { file, mount })
    }

    /// Mounts `tree` here and nowhere else. The mount below leaves its peers for the length of that call, and would miss
    /// a mount that one of them got in that instant.
    fn attach(&self, tree: &OwnedFd) -> Result<()> {
        let attach = || move_mount(tree, c"", &self.file, c"", BY_DESCRIPTORS).context("move_mount");
        if !propagation_of(&fs::path_of(&self.mount))?.shared {
            return attach();
        }
        let peer = clone_of(&self.mount)?;
        make_private(&self.mount)?;
        attach()?;
        move_mount(&peer, c"", &self.mount, c"", BY_DESCRIPTORS | MoveMountFlags::MOVE_MOUNT_SET_GROUP)
            .context("making a mount shared again")
    }
}

fn clone_of(file: &OwnedFd) -> Result<OwnedFd> {
    open_tree(file, c"", CLONE | OpenTreeFlags::AT_EMPTY_PATH).context("open_tree")
}

fn make_private(mount: &OwnedFd) -> Result<()> {
    let private = sys::MountAttributes { propagation: libc::MS_PRIVATE, ..Default::default() };
    sys::mount_setattr(mount.as_fd(), false, &private).context("mount_setattr")
}
