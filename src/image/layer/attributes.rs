//! Owners, modes, times and extended attributes, and the marks that overlayfs reads.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::host::fs::path_of;

/// On a directory that hides its namesakes in the layers below.
pub const OPAQUE: &str = "trusted.overlay.opaque";
/// On a directory that the archive uses but does not list. Under this prefix no container sees it and no archive sets it.
pub const IMPLIED: &str = "trusted.overlay.belay-implied";

/// These would let an image redirect overlayfs to other files, choose its own SELinux label, or speak to the
/// node's other privileged programs.
const RESERVED: [&str; 3] = ["trusted.", "user.overlay.", "security.selinux"];
const LARGEST_XATTR: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub modified: Timespec,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Attributes {
    pub const IMPLIED: Self =
        Self { uid: 0, gid: 0, mode: 0o755, modified: Timespec { tv_sec: 0, tv_nsec: 0 }, xattrs: BTreeMap::new() };

    pub fn of(file: impl AsFd) -> Result<Self> {
        let stat = rustix::fs::fstat(&file)?;
        let mut names = vec![0; LARGEST_XATTR];
        let mut value = vec![0; LARGEST_XATTR];
        let length = rustix::fs::flistxattr(&file, &mut names[..])?;
        let mut xattrs = BTreeMap::new();
        for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty() && !is_reserved(name)) {
            let length = rustix::fs::fgetxattr(&file, name, &mut value[..])?;
            xattrs.insert(name.to_vec(), value[..length].to_vec());
        }
        Ok(Self { uid: stat.st_uid, gid: stat.st_gid, mode: stat.st_mode & 0o7777, modified: modified(&stat), xattrs })
    }

    /// The owner comes first, because a change of owner clears set-id bits and capabilities.
    pub fn apply(&self, file: impl AsFd) -> Result<()> {
        rustix::fs::fchown(&file, Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))?;
        rustix::fs::fchmod(&file, Mode::from_raw_mode(self.mode))?;
        self.set_xattrs(|name, value| rustix::fs::fsetxattr(&file, name, value, XattrFlags::empty()))?;
        rustix::fs::futimens(&file, &times(self.modified))
    }

    /// For what must not be opened: a symbolic link, a device or a FIFO.
    pub fn apply_at(&self, dir: impl AsFd, name: &OsStr, is_symlink: bool) -> Result<()> {
        let uid = Uid::from_raw(self.uid);
        let gid = Gid::from_raw(self.gid);
        rustix::fs::chownat(&dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        if !is_symlink {
            rustix::fs::chmodat(&dir, name, Mode::from_raw_mode(self.mode), AtFlags::empty())?;
        }
        self.set_xattrs(|key, value| match key.starts_with(b"user.") {
            // Linux keeps these on files and directories alone.
            true => Ok(()),
            false => rustix::fs::lsetxattr(path_of(&dir).join(name), key, value, XattrFlags::empty()),
        })?;
        rustix::fs::utimensat(&dir, name, &times(self.modified), AtFlags::SYMLINK_NOFOLLOW)
    }

    fn set_xattrs(&self, set: impl Fn(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        self.xattrs.iter().filter(|(name, _)| !is_reserved(name)).try_for_each(|(name, value)| match set(name, value) {
            // Such as com.apple.provenance, from an image that was built on a Mac.
            Err(Errno::NOTSUP) if !name.starts_with(b"security.") => Ok(()),
            outcome => outcome,
        })
    }
}

fn is_reserved(name: &[u8]) -> bool {
    RESERVED.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

pub fn modified(stat: &Stat) -> Timespec {
    Timespec { tv_sec: stat.st_mtime as _, tv_nsec: stat.st_mtime_nsec as _ }
}

pub fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

pub fn mark(directory: impl AsFd, mark: &str) -> Result<()> {
    rustix::fs::fsetxattr(directory, mark, b"y", XattrFlags::empty())
}

pub fn has_mark(directory: impl AsFd, mark: &str) -> Result<bool> {
    match rustix::fs::fgetxattr(directory, mark, &mut [0; 1]) {
        Err(Errno::NODATA) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}
