//! Which of the volumes that an image declares get a directory of their own, and where among the mounts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::mounts::bind;
use crate::base::error::{Context, Kind, Result};
use crate::container::rootfs::{Rootfs, is_in_kernel_directory};
use crate::ensure;
use crate::host::fs;

const MOST_VOLUMES: usize = 256;

/// Adds a mount of `dir/N` for the Nth volume, and returns the volumes' paths, sorted and free of the image's links.
pub fn add(declared: &[String], rootfs: &Rootfs, dir: &Path, mounts: &mut Vec<Mount>) -> Result<Vec<PathBuf>> {
    let count = declared.len();
    ensure!(count <= MOST_VOLUMES, Invalid, "the image's {count} volumes are more than the limit of {MOST_VOLUMES}");
    let follow = |volume: &String| {
        let path =
            rootfs.follow_links(volume.as_ref(), mounts).with_context(|| format!("the image's volume {volume:?}"));
        path.map_err(|error| error.with_kind(Kind::Invalid))
    };
    let paths = declared.iter().map(follow).collect::<Result<BTreeSet<_>>>()?;

    let mut volumes = Vec::new();
    for path in paths {
        if path == Path::new("/") || is_in_kernel_directory(&path) || !rootfs.has_room_for_directory(&path) {
            continue;
        }
        let outer = mounts.iter().rev().find_map(|mount| Some((mount, path.strip_prefix(mount.destination()).ok()?)));
        if let Some((mount, below)) = outer
            && !mount.source().as_ref().is_some_and(|source| source.starts_with(dir))
            && !may_cover(mount, below)
        {
            continue;
        }
        // A mount would hide one below it that came earlier.
        let position = mounts.iter().position(|inner| inner.destination().starts_with(&path)).unwrap_or(mounts.len());
        mounts.insert(position, bind(&path, dir.join(volumes.len().to_string()), "rprivate,rw")?);
        volumes.push(path);
    }
    Ok(volumes)
}

/// Whether a volume may be mounted at `below` in one of the pod's mounts: not where it would hide the pod's files, be
/// led elsewhere by a link, or propagate to the node.
fn may_cover(mount: &Mount, below: &Path) -> bool {
    let has = |option: &str| mount.options().iter().flatten().any(|given| given == option);
    let Some(source) = mount.source().as_ref().filter(|_| below != "" && !has("rshared")) else { return false };
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let found = rustix::fs::open(source, flags, Mode::empty()).and_then(|source| {
        rustix::fs::openat2(source, below, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
    });
    match found {
        Ok(directory) => fs::path_of(&directory).read_dir().is_ok_and(|mut entries| entries.next().is_none()),
        // The OCI runtime has to make the mount point.
        Err(errno) => errno == Errno::NOENT && !has("ro"),
    }
}
