//! An archive may hold `tmp/x` and no `tmp/`, which leaves `/tmp` as the layers below have it. But overlayfs takes a
//! directory's owner and mode from the topmost layer, and ours are unpacked side by side and shared between images, so
//! none knows what lies below it. An image that would show a wrong directory gets one more layer, of directories alone.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType};
use tokio_util::sync::CancellationToken;

use super::attributes::{Attributes, IMPLIED, OPAQUE, has_mark};
use super::tree::{self, Tree};
use crate::base::error::Result;
use crate::ensure;

/// Opened anew for each look, because an image can have hundreds.
struct Layer<'a>(&'a Path);

impl Layer<'_> {
    fn exact(&self, path: &Path) -> Result<OwnedFd> {
        Ok(Tree::open(self.0)?.exact(path)?)
    }
}

/// Writes into an empty directory what must be laid over `layers` (bottom first), and tells whether there was anything.
pub fn restore(layers: &[PathBuf], into: &Path, cancel: &CancellationToken) -> Result<bool> {
    let layers: Vec<_> = layers.iter().rev().map(|layer| Layer(layer)).collect();
    let mut cover = Tree::open(into)?;
    Attributes::IMPLIED.apply(cover.exact(Path::new(""))?)?;
    let mut is_needed = false;
    // Only a directory that several layers share can be wrong, or hold one that is. These are few.
    let mut shared = vec![(PathBuf::new(), layers.iter().collect::<Vec<_>>())];
    while let Some((path, stack)) = shared.pop() {
        for name in subdirectories(&path, &stack[..stack.len().saturating_sub(1)])? {
            ensure!(!cancel.is_cancelled(), Aborted, "the pull was cancelled");
            let below = merged(&path, &name, &stack)?;
            let child = path.join(&name);
            if below.len() < 2 {
                continue;
            }
            let intended = intended(&child, &below)?;
            if Attributes::of(below[0].exact(&child)?)? != intended {
                copy_directories(&child, &layers, &mut cover)?;
                is_needed = true;
            }
            shared.push((child, below));
        }
    }
    Ok(is_needed)
}

fn subdirectories(path: &Path, stack: &[&Layer]) -> Result<BTreeSet<OsString>> {
    let mut names = BTreeSet::new();
    for layer in stack {
        for entry in Dir::new(layer.exact(path)?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if matches!(entry.file_type(), FileType::Directory | FileType::Unknown) && name != "." && name != ".." {
                names.insert(name.to_owned());
            }
        }
    }
    Ok(names)
}

/// The layers, top first, whose directory `parent/name` overlayfs merges.
fn merged<'a>(parent: &Path, name: &OsStr, stack: &[&'a Layer<'a>]) -> Result<Vec<&'a Layer<'a>>> {
    let mut merged = Vec::new();
    for &layer in stack {
        let parent = layer.exact(parent)?;
        match tree::look(&parent, name)?.as_ref().map(tree::kind) {
            None => continue,
            Some(FileType::Directory) => merged.push(layer),
            Some(_) => break,
        }
        if has_mark(tree::open_exact(&parent, name)?, OPAQUE)? {
            break;
        }
    }
    Ok(merged)
}

/// As the topmost archive that lists the directory has it.
fn intended(path: &Path, stack: &[&Layer]) -> Result<Attributes> {
    for layer in stack {
        let directory = layer.exact(path)?;
        if !has_mark(&directory, IMPLIED)? {
            return Ok(Attributes::of(&directory)?);
        }
    }
    Ok(Attributes::IMPLIED)
}

/// The cover lies on top, so each directory on the way must be right as well.
fn copy_directories(path: &Path, layers: &[Layer], cover: &mut Tree) -> Result<()> {
    let mut reached = PathBuf::new();
    let mut stack = layers.iter().collect::<Vec<_>>();
    for name in path {
        stack = merged(&reached, name, &stack)?;
        reached.push(name);
        if cover.exact(&reached).is_err() {
            intended(&reached, &stack)?.apply(cover.reach(&reached)?)?;
        }
    }
    Ok(())
}
