//! Finding where a spec has the OCI runtime mount something inside a bidirectional mount.
//!
//! Such a mount would propagate to the node, cover the node's files, and stay there after the container has ended.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use oci_spec::runtime::{Mount, Spec};

use crate::base::error::{Context, Result};
use crate::container::rootfs::{Rootfs, follow_links};
use crate::host::propagation::{self, IfMissing, SharedCopy};

/// Makes each shared mount that has others inside it a bind of a copy in `bundle`, and returns the copies to be made.
pub fn redirect_to_copies(spec: &mut Spec, rootfs: &Rootfs, bundle: &Path) -> Result<Vec<SharedCopy>> {
    let root_propagation = spec.linux().as_ref().and_then(|linux| linux.rootfs_propagation().as_deref());
    if root_propagation != Some("rshared") || !propagation::is_supported() {
        return Ok(Vec::new());
    }
    let others = other_targets(spec);
    let mounts = spec.mounts_mut().get_or_insert_default();
    let mut view = View { rootfs, mounts: Vec::new() };
    let mut points = vec![Vec::new(); mounts.len()];
    let mut note = |view: &View, target: &Path, if_missing| {
        let reached = follow_links(target, |dir, name| view.read_link(dir, name)).context(target.display())?;
        if let Some((position, mount, below)) = view.mount_at(&reached).filter(|(_, mount, _)| is_shared(mount)) {
            points[position].push((below.to_owned(), if has(mount, "ro") { IfMissing::Skip } else { if_missing }));
        }
        Result::<_>::Ok(reached)
    };
    for mount in mounts.iter() {
        let reached =
            note(&view, mount.destination(), bind_source(mount).map_or(IfMissing::MakeDir, IfMissing::make_for))?;
        view.mounts.push((reached, mount));
    }
    for (target, if_missing) in others {
        note(&view, &target, if_missing)?;
    }
    let nested = mounts.iter_mut().zip(points).enumerate().filter(|(_, (_, points))| !points.is_empty());
    let redirect = |(position, (mount, private_points)): (usize, (&mut Mount, _))| {
        let path = bundle.join(format!("shared-{position}"));
        let source = mount.source_mut().replace(path.clone()).unwrap_or_default();
        SharedCopy { source, path, private_points }
    };
    Ok(nested.map(redirect).collect())
}

/// Where the OCI runtime mounts something after the spec's mounts.
fn other_targets(spec: &Spec) -> Vec<(PathBuf, IfMissing)> {
    let has_terminal = spec.process().as_ref().is_some_and(|process| process.terminal() == Some(true));
    let protected = spec.linux().iter().flat_map(|linux| [linux.masked_paths(), linux.readonly_paths()]);
    let protected = protected.flatten().flatten().map(|path| (path.into(), IfMissing::Skip));
    protected.chain(has_terminal.then(|| ("/dev/console".into(), IfMissing::MakeFile))).collect()
}

/// The container's files, with the mounts that have been made so far.
struct View<'a> {
    rootfs: &'a Rootfs,
    /// Each with its destination, free of links.
    mounts: Vec<(PathBuf, &'a Mount)>,
}

impl View<'_> {
    /// The topmost mount that has `path`, with its position and the path inside it.
    fn mount_at<'p>(&self, path: &'p Path) -> Option<(usize, &Mount, &'p Path)> {
        let mut mounts = self.mounts.iter().enumerate().rev();
        mounts.find_map(|(position, (at, mount))| Some((position, *mount, path.strip_prefix(at).ok()?)))
    }

    fn read_link(&self, dir: &Path, name: &OsStr) -> io::Result<Option<PathBuf>> {
        match self.mount_at(dir).map(|(_, mount, below)| (bind_source(mount), below)) {
            None => self.rootfs.read_link(dir, name),
            Some((Some(source), below)) => Rootfs(source.into()).read_link(&Path::new("/").join(below), name),
            Some((None, _)) => Ok(None),
        }
    }
}

fn has(mount: &Mount, option: &str) -> bool {
    mount.options().iter().flatten().any(|given| given == option)
}

fn bind_source(mount: &Mount) -> Option<&Path> {
    mount.source().as_deref().filter(|_| has(mount, "rbind") || has(mount, "bind"))
}

/// Under a shared root, that includes a CDI device's bind that names no propagation.
fn is_shared(mount: &Mount) -> bool {
    bind_source(mount).is_some() && !["rprivate", "private", "rslave", "slave"].iter().any(|option| has(mount, option))
}
