//! Finding and making the directories of a layer as if it were the whole file system, so that no link leads out of it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, Timespec};
use rustix::io::{Errno, Result};

use super::attributes::{self, Attributes, IMPLIED, OPAQUE};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const MOST_LINKS: u32 = 40;

pub struct Tree {
    root: OwnedFd,
    pub has_implied_folders: bool,
}

/// A directory that is being changed, and gets its time back afterwards.
pub struct Visit {
    pub directory: OwnedFd,
    modified: Timespec,
}

impl Visit {
    pub fn begin(directory: OwnedFd) -> Result<Self> {
        Ok(Self { modified: attributes::modified(&rustix::fs::fstat(&directory)?), directory })
    }

    pub fn end(self) -> Result<()> {
        rustix::fs::futimens(&self.directory, &attributes::times(self.modified))
    }
}

impl Tree {
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self { root: rustix::fs::openat(CWD, root, DIRECTORY, Mode::empty())?, has_implied_folders: false })
    }

    /// Opens a directory by a path with no links in it.
    pub fn exact(&self, path: &Path) -> Result<OwnedFd> {
        open_exact(&self.root, Path::new(".").join(path).as_os_str())
    }

    /// Opens a directory, following links within the layer, and makes what is missing on the way.
    pub fn reach(&mut self, path: &Path) -> Result<OwnedFd> {
        if let Ok(directory) = self.exact(path) {
            return Ok(directory);
        }
        let mut ahead: Vec<OsString> = path.iter().rev().map(Into::into).collect();
        let mut reached = PathBuf::new();
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            match name.as_bytes() {
                b"/" => reached.clear(),
                b"." => {}
                b".." => drop(reached.pop()),
                _ => match self.step(self.exact(&reached)?, &name)? {
                    None => reached.push(name),
                    Some(_) if links == MOST_LINKS => return Err(Errno::LOOP),
                    Some(target) => {
                        links += 1;
                        ahead.extend(target.iter().rev().map(Into::into));
                    }
                },
            }
        }
        self.exact(&reached)
    }

    /// Sees to it that `name` is a directory, unless it is a link, whose target is returned.
    fn step(&mut self, parent: OwnedFd, name: &OsStr) -> Result<Option<PathBuf>> {
        let found = look(&parent, name)?;
        match found.as_ref().map(kind) {
            Some(FileType::Directory) => return Ok(None),
            Some(FileType::Symlink) => {
                let target = rustix::fs::readlinkat(&parent, name, Vec::new())?;
                return Ok(Some(OsStr::from_bytes(target.as_bytes()).into()));
            }
            Some(_) if !found.as_ref().is_some_and(is_whiteout) => return Err(Errno::NOTDIR),
            _ => {}
        }
        let parent = Visit::begin(parent)?;
        let directory = make_directory(&parent.directory, name)?;
        attributes::mark(&directory, IMPLIED)?;
        Attributes::IMPLIED.apply(&directory)?;
        self.has_implied_folders = true;
        parent.end().map(|()| None)
    }
}

/// Makes a directory, or keeps the one that is there. One that replaces something else hides the layers below as that did.
pub fn make_directory(parent: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
    match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
        Err(Errno::EXIST) if look(parent, name)?.as_ref().map(kind) != Some(FileType::Directory) => {
            rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
            let directory = make_directory(parent, name)?;
            attributes::mark(&directory, OPAQUE).map(|()| directory)
        }
        Ok(()) | Err(Errno::EXIST) => open_exact(parent, name),
        Err(error) => Err(error),
    }
}

pub fn open_exact(from: impl AsFd, path: &OsStr) -> Result<OwnedFd> {
    rustix::fs::openat2(from, path, DIRECTORY, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}

pub fn look(parent: impl AsFd, name: &OsStr) -> Result<Option<Stat>> {
    match rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

fn is_whiteout(stat: &Stat) -> bool {
    kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}
