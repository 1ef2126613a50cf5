//! Files and directories.

mod usage;

use std::ffi::CStr;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

pub use self::usage::{Usage, usage, usage_while_in_use};
use crate::base::error::{Context, Result};
use crate::ensure;

/// Turns "no such file" into `None`, since for a release that is success.
pub fn if_exists<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Makes a directory and any missing parents.
pub fn make_dir(path: &Path, mode: u32) -> Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).with_context(|| format!("making {}", path.display()))
}

/// The names in a directory, sorted by their bytes. A missing directory has none.
pub fn names_in(dir: &Path) -> Result<Vec<String>> {
    let list = || -> io::Result<Vec<String>> {
        let entries = if_exists(dir.read_dir())?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    };
    let mut names = list().with_context(|| format!("listing {}", dir.display()))?;
    names.sort();
    Ok(names)
}

/// Reads a regular file of at most `limit` bytes. A FIFO in its place cannot block the caller.
pub fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
        ensure!(file.metadata()?.is_file(), Invalid, "not a regular file");
        let mut bytes = Vec::new();
        file.take(limit + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= limit, Invalid, "larger than the limit of {} KiB", limit / 1024);
        Ok(bytes)
    };
    read().context(path.display())
}

pub fn sync_dir(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).with_context(|| format!("syncing {}", dir.display()))
}

/// Publishes a file whole and durably, by way of `PATH.tmp`, which only a crash can leave behind.
pub fn write_durably(path: &Path, contents: &[u8]) -> Result<()> {
    let staged = path.with_added_extension("tmp");
    let publish = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged)?;
        file.write_all(contents)?;
        file.sync_data()?;
        std::fs::rename(&staged, path)
    };
    publish()
        .inspect_err(|_| drop(std::fs::remove_file(&staged)))
        .with_context(|| format!("writing {}", path.display()))?;
    path.parent().map_or(Ok(()), sync_dir)
}

pub fn remove_file(path: &Path) -> Result<()> {
    if_exists(std::fs::remove_file(path)).map(drop).with_context(|| format!("removing {}", path.display()))
}

/// A short path to an open file, for interfaces that limit a path's length or must not resolve it again.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&fd.as_fd())).into()
}

/// Removes a directory with all in it, or a file. It fails at a mount point rather than cross it.
pub fn remove_tree(path: &Path) -> Result<()> {
    let remove = || {
        let root = match open_dir(path) {
            Err(Errno::NOTDIR | Errno::LOOP) => return std::fs::remove_file(path),
            other => other?,
        };
        let holder = open_dir(&path.join(".."))?;
        if mount_id(root.as_fd())? != mount_id(holder.as_fd())? {
            return Err(Errno::BUSY.into());
        }
        walk(root, AtMount::Fail, |dir, name, is_dir| {
            let flags = if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            if_exists(rustix::fs::unlinkat(dir, name, flags)).map(drop)
        })?;
        std::fs::remove_dir(path)
    };
    if_exists(remove()).map(drop).with_context(|| format!("removing {}", path.display()))
}

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub(super) fn open_dir(path: &Path) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, DIRECTORY, Mode::empty())
}

/// Fails at a symlink or a mount point.
fn enter(from: impl AsFd, name: &CStr) -> Result<OwnedFd, Errno> {
    rustix::fs::openat2(from, name, DIRECTORY, Mode::empty(), ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS)
}

fn mount_id(fd: BorrowedFd) -> io::Result<u64> {
    Ok(rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, rustix::fs::StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// What a walk does at a directory that is a mount point.
#[derive(PartialEq)]
pub(super) enum AtMount {
    Fail,
    Skip,
}

/// Visits everything below `dir`, contents before their directory. A container chooses how deep its tree is, so this
/// holds one descriptor and no stack frame per level, and checks that `..` leads back to where it came from.
pub(super) fn walk(
    mut dir: OwnedFd,
    at_mount: AtMount,
    mut visit: impl FnMut(BorrowedFd, &CStr, bool) -> io::Result<()>,
) -> io::Result<()> {
    let mut above = Vec::new();
    let mut pending = visit_files(&dir, &mut visit)?;
    loop {
        if let Some(name) = pending.pop() {
            let child = match enter(&dir, &name) {
                Err(Errno::NOENT) => continue,
                Err(Errno::XDEV) if at_mount == AtMount::Skip => continue,
                entered => entered?,
            };
            let siblings = std::mem::replace(&mut pending, visit_files(&child, &mut visit)?);
            above.push((rustix::fs::fstat(&dir)?.st_ino, name, siblings));
            dir = child;
        } else if let Some((inode, name, siblings)) = above.pop() {
            dir = enter(&dir, c"..")?;
            if rustix::fs::fstat(&dir)?.st_ino != inode {
                return Err(io::Error::other("a directory was moved meanwhile"));
            }
            visit(dir.as_fd(), &name, true)?;
            pending = siblings;
        } else {
            return Ok(());
        }
    }
}

/// Visits what is not a directory, and returns the directories' names.
fn visit_files(
    dir: &OwnedFd,
    visit: &mut impl FnMut(BorrowedFd, &CStr, bool) -> io::Result<()>,
) -> io::Result<Vec<std::ffi::CString>> {
    let mut directories = Vec::new();
    for entry in Dir::read_from(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        let kind = match entry.file_type() {
            FileType::Unknown => if_exists(rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW))?
                .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
            known => known,
        };
        match kind {
            _ if name == c"." || name == c".." => {}
            FileType::Directory => directories.push(name.to_owned()),
            _ => visit(dir.as_fd(), name, false)?,
        }
    }
    Ok(directories)
}

/// A user and a group.
pub type Owner = (u32, u32);

/// Makes a directory with exactly this mode, whatever the umask.
pub fn make_dir_for(path: &Path, mode: u32, owner: Option<Owner>) -> Result<()> {
    make_dir(path, mode)?;
    grant(path, mode, owner)
}

/// Writes a file with exactly this mode, whatever the umask.
pub fn write_for(path: &Path, contents: impl AsRef<[u8]>, mode: u32, owner: Option<Owner>) -> Result<()> {
    std::fs::write(path, contents).with_context(|| format!("writing {}", path.display()))?;
    grant(path, mode, owner)
}

fn grant(path: &Path, mode: u32, owner: Option<Owner>) -> Result<()> {
    owner
        .map_or(Ok(()), |(user, group)| std::os::unix::fs::chown(path, Some(user), Some(group)))
        .and_then(|()| std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)))
        .with_context(|| format!("setting the permissions of {}", path.display()))
}

/// Resolves `path` as if `root` were `/`: neither `..` nor a symlink leads out. The result only names the file, so a
/// device or a FIFO is not opened.
pub fn resolve_in(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    let root = open_dir(root)?;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let mut tries = 0..100;
    loop {
        match rustix::fs::openat2(
            &root,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        ) {
            // A mount or a rename anywhere on the host makes the kernel unsure about a `..`.
            Err(Errno::AGAIN) if tries.next().is_some() => {}
            resolved => return Ok(resolved?),
        }
    }
}
