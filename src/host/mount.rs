//! Making and removing mounts.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags};

use super::namespace::on_spare_thread;
use super::selinux::Labels;
use super::{fs, sys};
use crate::base::error::{Context, Result};
use crate::format_err;

const NONE: Option<&str> = None;

pub fn tmpfs(target: &Path, options: &str) -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    fs::make_dir(target, 0o700)?;
    mount(Some("tmpfs"), target, Some("tmpfs"), flags, Some(options))
        .with_context(|| format!("mounting a tmpfs on {}", target.display()))
}

/// Mounts `layers`, bottom first. With `writable`, changes go to its subdirectories `upper` and `work`.
pub fn overlay(layers: &[PathBuf], writable: Option<&Path>, labels: Option<&Labels>, target: &Path) -> Result<()> {
    // All options share one page, so each directory is named by its descriptor's number, relative to /proc/self/fd. That
    // has room for the kernel's 500 layers, also where it lacks `lowerdir+`, and keeps `:` and `,` out of the names.
    let mut open = Vec::new();
    let mut short_path = |dir: &Path| -> Result<String> {
        let dir = File::open(dir).context(dir.display())?;
        let number = dir.as_raw_fd();
        open.push(dir);
        Ok(number.to_string())
    };
    let mut lower = Vec::new();
    for (position, layer) in layers.iter().enumerate().rev() {
        // overlayfs refuses a directory twice, and the higher of the two hides the lower anyway.
        if !layers[position + 1..].contains(layer) {
            lower.push(short_path(layer)?);
        }
    }
    fs::make_dir(target, 0o755)?;
    let (flags, upper) = match writable {
        // `volatile` spares the unmount a sync of the whole disk. No writable layer is used again after a crash.
        Some(dir) => {
            let upper = short_path(&dir.join("upper"))?;
            let work = short_path(&dir.join("work"))?;
            (MsFlags::empty(), format!(",upperdir={upper},workdir={work},volatile"))
        }
        None => {
            // Without an upper layer two lower ones are needed; the empty mount point serves as one.
            if lower.len() < 2 {
                lower.push(short_path(target)?);
            }
            (MsFlags::MS_RDONLY | MsFlags::MS_NODEV | MsFlags::MS_NOSUID, String::new())
        }
    };
    let options = format!("lowerdir={}{upper},index=off{}", lower.join(":"), Labels::mount_option(labels));
    let absolute_target = std::path::absolute(target)?;
    let mount_from_descriptors = || {
        // The thread gets a working directory of its own.
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
        std::env::set_current_dir("/proc/self/fd")?;
        Ok(mount(Some("overlay"), &absolute_target, Some("overlay"), flags, Some(options.as_str()))?)
    };
    let mounted = on_spare_thread(mount_from_descriptors);
    mounted.with_context(|| format!("mounting an overlay of {} layers on {}", lower.len(), target.display()))
}

/// A copy of a mount that is attached nowhere yet, and vanishes if it is dropped so.
pub struct Detached {
    tree: OwnedFd,
    recursive: bool,
}

impl Detached {
    pub fn copy_of(source: &Path, recursive: bool) -> Result<Self> {
        let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
        let tree =
            rustix::mount::open_tree(CWD, source, flags).with_context(|| format!("binding {}", source.display()))?;
        // As a peer, the copy's unmounting would unmount the original's submounts too.
        Self { tree, recursive }.with(sys::MountAttributes { propagation: libc::MS_SLAVE, ..Default::default() })
    }

    pub fn read_only(self) -> Result<Self> {
        self.with(sys::MountAttributes { set: libc::MOUNT_ATTR_RDONLY, ..Default::default() })
    }

    /// Sets `MOUNT_ATTR_` flags on the top mount only, as the options of a bind mount do.
    pub fn restricted(self, flags: u64) -> Result<Self> {
        let attributes = sys::MountAttributes { set: flags, ..Default::default() };
        sys::mount_setattr(self.tree.as_fd(), false, &attributes).context("mount_setattr")?;
        Ok(self)
    }

    /// Shifts file owners as the pinned user namespace shifts users.
    pub fn id_mapped(self, user_namespace: &Path) -> Result<Self> {
        let namespace = File::open(user_namespace).context(user_namespace.display())?;
        let user_namespace = namespace.as_raw_fd() as u64;
        self.with(sys::MountAttributes { set: libc::MOUNT_ATTR_IDMAP, user_namespace, ..Default::default() })
            .context("id-mapping a mount, which its filesystem must support")
    }

    fn with(self, attributes: sys::MountAttributes) -> Result<Self> {
        sys::mount_setattr(self.tree.as_fd(), self.recursive, &attributes).context("mount_setattr")?;
        Ok(self)
    }

    /// Leads to the copy for as long as it is not dropped.
    pub fn path(&self) -> PathBuf {
        fs::path_of(&self.tree)
    }

    /// Makes the mount point too.
    pub fn attach(self, target: &Path) -> Result<()> {
        let attach = || {
            if self.path().is_dir() {
                std::fs::create_dir(target)?
            } else {
                drop(File::create(target)?)
            }
            rustix::mount::move_mount(&self.tree, c"", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            std::io::Result::Ok(())
        };
        attach().with_context(|| format!("mounting on {}", target.display()))
    }
}

/// Detaches whatever is mounted on `target`, busy or not.
pub fn unmount(target: &Path) -> Result<()> {
    loop {
        match umount2(target, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(errno) => return Err(errno).with_context(|| format!("unmounting {}", target.display())),
        }
    }
}

pub fn is_mount_point(path: &Path) -> bool {
    let found = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    found.is_ok_and(|found| found.stx_attributes.contains(rustix::fs::StatxAttributes::MOUNT_ROOT))
}

/// Removes a file that may be a mount point.
pub fn remove_file(path: &Path) -> Result<()> {
    unmount(path).and_then(|()| fs::remove_file(path))
}

/// Removes a directory of ours whose entries may be mount points.
pub fn remove_dir(dir: &Path) -> Result<()> {
    for name in fs::names_in(dir)? {
        unmount(&dir.join(name))?;
    }
    fs::remove_tree(dir)
}

/// Keeps mounts made below `target` in any namespace from appearing here, where they would block its removal.
pub fn make_private(target: &Path) -> Result<()> {
    mount(NONE, target, NONE, MsFlags::MS_PRIVATE | MsFlags::MS_REC, NONE)
        .with_context(|| format!("making {} private", target.display()))
}

/// Makes a directory whose mounts also appear in the containers that have it mounted.
pub fn make_shared_dir(dir: &Path) -> Result<()> {
    fs::make_dir(dir, 0o755)?;
    if propagation_of(dir)?.shared {
        return Ok(());
    }
    if !is_mount_point(dir) {
        mount(Some(dir), dir, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE).context(dir.display())?;
    }
    mount(NONE, dir, NONE, MsFlags::MS_SHARED, NONE).with_context(|| format!("making {} shared", dir.display()))
}

pub struct Propagation {
    pub shared: bool,
    pub slave: bool,
}

/// How the mount that holds `path` propagates.
pub fn propagation_of(path: &Path) -> Result<Propagation> {
    const TABLE: &str = "/proc/thread-self/mountinfo";
    let id = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).context(path.display())?.stx_mnt_id;
    let table = std::fs::read(TABLE).context(TABLE)?;
    let table = String::from_utf8_lossy(&table);
    let prefix = format!("{id} ");
    let line = table.lines().find(|line| line.starts_with(&prefix));
    let line = line.ok_or_else(|| format_err!(Other, "{} is on no listed mount", path.display()))?;
    let has = |tag| line.split(' ').skip(6).take_while(|field| *field != "-").any(|field| field.starts_with(tag));
    Ok(Propagation { shared: has("shared:"), slave: has("master:") })
}

/// Moves this process into a mount namespace that holds nothing but an empty, read-only root.
pub fn enter_empty_root(labels: Option<&Labels>) -> Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
    make_private(Path::new("/"))?;
    // Any directory will do as the mount point, and this one is sure to exist.
    let options = format!("mode=555{}", Labels::mount_option(labels));
    mount(Some("tmpfs"), "/proc", Some("tmpfs"), MsFlags::MS_RDONLY, Some(&*options))
        .context("mounting an empty root")?;
    std::env::set_current_dir("/proc")?;
    nix::unistd::pivot_root(".", ".").context("pivot_root")?;
    umount2(".", MntFlags::MNT_DETACH).context("detaching the host's root")
}
