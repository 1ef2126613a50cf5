//! Writes a tar stream out as a lower directory for overlayfs. Every change is made to one name in an open directory.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::attributes::{self, Attributes, IMPLIED, OPAQUE};
use super::entries::{Content, Entries, Entry};
use super::tree::{self, Tree, Visit};
use crate::base::error::{Context, Result};
use crate::base::text::excerpt;
use crate::host::{fs, sys};
use crate::image::room::ensure_room;
use crate::{bail, ensure};

/// The disk starts on a large file while the rest of it is still being decompressed.
const WRITEBACK_STEP: usize = 4 << 20;

/// What must be known of a layer in order to stack it on others.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traits {
    pub has_implied_folders: bool,
    /// Its root is opaque, which overlayfs would ignore.
    pub hides_lower_layers: bool,
}

pub fn unpack(tar: impl BufRead, into: &Path, cancel: &CancellationToken) -> Result<Traits> {
    let mut writer = Writer { entries: Entries::new(tar), tree: Tree::open(into)?, hides_lower_layers: false };
    Attributes::IMPLIED.apply(writer.tree.exact(Path::new(""))?)?;
    // Neighbours in an archive mostly share their directory.
    let mut current: Option<(PathBuf, Visit)> = None;
    while let Some(entry) = writer.entries.next()? {
        // A chain of links can make one small entry take a second.
        ensure!(!cancel.is_cancelled(), Aborted, "the pull was cancelled");
        let mut write = || -> Result<()> {
            let path = clean(&entry.path)?;
            // The root's own owner and mode come from the container's upper layer.
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
            if let Some((_, left)) = current.take_if(|(open, _)| open != parent) {
                left.end()?;
            }
            let (_, visit) = match &mut current {
                Some(open) => open,
                closed => closed.insert((parent.to_owned(), Visit::begin(writer.tree.reach(parent)?)?)),
            };
            ensure_room(&visit.directory)?;
            match name.as_bytes().strip_prefix(b".wh.") {
                Some(b".wh..opq") if parent.as_os_str().is_empty() => writer.hides_lower_layers = true,
                Some(hidden) => white_out(&visit.directory, OsStr::from_bytes(hidden))?,
                None => writer.write(&visit.directory, name, &entry)?,
            }
            Ok(())
        };
        write().with_context(|| format!("unpacking {}", excerpt(&entry.path)))?;
    }
    current.map_or(Ok(()), |(_, visit)| visit.end())?;
    Ok(Traits { has_implied_folders: writer.tree.has_implied_folders, hides_lower_layers: writer.hides_lower_layers })
}

struct Writer<R> {
    entries: Entries<R>,
    tree: Tree,
    hides_lower_layers: bool,
}

impl<R: BufRead> Writer<R> {
    fn write(&mut self, dir: &OwnedFd, name: &OsStr, entry: &Entry) -> Result<()> {
        match &entry.content {
            Content::File => {
                let file = create(dir, name)?;
                self.fill(&file, u64::MAX)?;
                entry.attributes.apply(&file)?;
            }
            Content::SparseFile(map) => {
                let mut file = create(dir, name)?;
                file.set_len(map.size)?;
                for extent in &map.extents {
                    file.seek(SeekFrom::Start(extent.offset))?;
                    self.fill(&file, extent.length)?;
                }
                entry.attributes.apply(&file)?;
            }
            Content::Directory => {
                let directory = tree::make_directory(dir, name)?;
                if self.tree.has_implied_folders && attributes::has_mark(&directory, IMPLIED)? {
                    rustix::fs::fremovexattr(&directory, IMPLIED)?;
                }
                entry.attributes.apply(&directory)?;
            }
            Content::Symlink(target) => {
                replacing(dir, name, || rustix::fs::symlinkat(&target[..], dir, name))?;
                entry.attributes.apply_at(dir, name, true)?;
            }
            Content::Node(kind, device) => {
                replacing(dir, name, || rustix::fs::mknodat(dir, name, *kind, Mode::empty(), *device))?;
                entry.attributes.apply_at(dir, name, false)?;
            }
            Content::HardLink(target) => {
                self.link(dir, name, &clean(target)?).with_context(|| format!("linking to {}", excerpt(target)))?;
            }
        }
        Ok(())
    }

    fn fill(&mut self, mut file: &File, most: u64) -> Result<()> {
        let mut dirty = 0;
        self.entries.copy_data(most, |chunk| {
            // The entry itself was checked before its first chunk.
            if dirty > 0 {
                ensure_room(file)?;
            }
            dirty += chunk.len();
            file.write_all(chunk)?;
            if dirty >= WRITEBACK_STEP {
                sys::start_writeback(file);
                dirty = 0;
            }
            Ok(())
        })?;
        if dirty >= WRITEBACK_STEP / 16 {
            sys::start_writeback(file);
        }
        Ok(())
    }

    fn link(&mut self, dir: &OwnedFd, name: &OsStr, target: &Path) -> Result<()> {
        let (Some(parent), Some(original)) = (target.parent(), target.file_name()) else {
            bail!(Invalid, "the target is the root")
        };
        let from = self.tree.reach(parent)?;
        ensure!(tree::look(&from, original)?.is_some(), Invalid, "the target is not in this layer");
        replacing(dir, name, || rustix::fs::linkat(&from, original, dir, name, AtFlags::empty()))
    }
}

fn create(dir: &OwnedFd, name: &OsStr) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    replacing(dir, name, || rustix::fs::openat(dir, name, flags, Mode::RUSR)).map(File::from)
}

/// A whiteout hides what the layers below have under a name, never what its own layer has.
fn white_out(dir: &OwnedFd, hidden: &OsStr) -> Result<()> {
    match hidden.as_bytes() {
        b".wh..opq" => attributes::mark(dir, OPAQUE)?,
        b"" | b"." | b".." => bail!(Invalid, "the whiteout names no file"),
        // AUFS kept its own books under such names.
        name if name.starts_with(b".wh.") => {}
        _ => match tree::look(dir, hidden)?.as_ref().map(tree::kind) {
            None => rustix::fs::mknodat(dir, hidden, FileType::CharacterDevice, Mode::empty(), 0)?,
            Some(FileType::Directory) => attributes::mark(tree::open_exact(dir, hidden)?, OPAQUE)?,
            Some(_) => {}
        },
    }
    Ok(())
}

/// Of two entries with one name, the later wins.
fn replacing<T>(dir: &OwnedFd, name: &OsStr, make: impl Fn() -> Result<T, Errno>) -> Result<T> {
    match make() {
        Err(Errno::EXIST) => fs::remove_tree(&fs::path_of(dir).join(name))?,
        outcome => return Ok(outcome?),
    }
    Ok(make()?)
}

/// A relative path of plain names.
fn clean(path: &[u8]) -> Result<PathBuf> {
    let mut clean = PathBuf::new();
    for component in Path::new(OsStr::from_bytes(path)).components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => ensure!(clean.pop(), Invalid, "the path leads outside the layer"),
            _ => {}
        }
    }
    Ok(clean)
}
