//! Giving the files of a volume, or of the images, a label.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::Label;
use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs::{self, AtMount};
use crate::host::layout::Layout;

const ATTRIBUTE: &str = "security.selinux";
/// Nothing in these is a pod's.
const SYSTEM_TREES: [&str; 11] =
    ["/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/proc", "/sbin", "/sys", "/usr"];
/// These may hold volumes, but also much else.
const SYSTEM_DIRECTORIES: [&str; 16] = [
    "/",
    "/home",
    "/media",
    "/mnt",
    "/opt",
    "/root",
    "/run",
    "/srv",
    "/tmp",
    "/var",
    "/var/lib",
    "/var/lib/kubelet",
    "/var/lib/kubelet/pods",
    "/var/log",
    "/var/log/pods",
    "/var/tmp",
];

/// Labels `volume`, which has no link in its path, and all in it. No link is followed, and no mount entered. It ends
/// early, with an error, once `is_stopped` says so. Blocks.
pub fn relabel(volume: &Path, label: &Label, belay: &Layout, is_stopped: impl Fn() -> bool) -> Result<()> {
    ensure!(
        !is_of_system(volume, belay)?,
        Invalid,
        "{} is a system directory, which is never relabelled",
        volume.display()
    );
    let label = label.to_string();
    let set = |path: &Path| if is_stopped() { Err(Errno::CANCELED) } else { set_label(path, &label) };
    match set(volume) {
        // The filesystem has one label for all its files, as NFS has, or one that was mounted with a context.
        Err(Errno::NOTSUP) => Ok(()),
        top => top.map_err(Into::into).and_then(|()| for_each_below(volume, set)),
    }
    .with_context(|| format!("relabelling {}", volume.display()))
}

/// Labels one of belay's own directories, unless that has been done. New files in it inherit the label. Blocks.
pub(super) fn relabel_once(dir: &Path, label: &Label) -> Result<()> {
    let label = label.to_string();
    if has_label(dir, &label) {
        return Ok(());
    }
    let set = |path: &Path| set_label(path, &label);
    // The top comes last, since it stands for all.
    for_each_below(dir, set).and_then(|()| Ok(set(dir)?)).with_context(|| format!("relabelling {}", dir.display()))
}

fn for_each_below(top: &Path, set: impl Fn(&Path) -> Result<(), Errno>) -> io::Result<()> {
    let top = match fs::open_dir(top) {
        Err(Errno::NOTDIR) => return Ok(()),
        opened => opened?,
    };
    fs::walk(top, AtMount::Skip, |dir, name, _| {
        fs::if_exists(set(&fs::path_of(dir).join(OsStr::from_bytes(name.to_bytes())))).map(drop)
    })
}

/// Reading is cheaper than writing, and a restarted container finds its volumes labelled.
fn set_label(path: &Path, label: &str) -> Result<(), Errno> {
    if has_label(path, label) {
        return Ok(());
    }
    rustix::fs::lsetxattr(path, ATTRIBUTE, label.as_bytes(), XattrFlags::empty())
}

fn has_label(path: &Path, label: &str) -> bool {
    let mut current = [0; 256];
    let length = rustix::fs::lgetxattr(path, ATTRIBUTE, &mut current).unwrap_or(0);
    current[..length].split(|&byte| byte == 0).next() == Some(label.as_bytes())
}

/// Compares inodes, so that a directory is known through a bind mount too.
fn is_of_system(volume: &Path, belay: &Layout) -> Result<bool> {
    let identify = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino()));
    let identity = identify(volume).context(volume.display())?;
    let directories = SYSTEM_DIRECTORIES.iter().chain(&SYSTEM_TREES).map(Path::new);
    let mut directories = directories.chain(belay.root.ancestors()).chain(belay.state.ancestors());
    let is_in_tree = SYSTEM_TREES.iter().any(|tree| volume.starts_with(tree));
    Ok(is_in_tree || directories.any(|directory| identify(directory).is_ok_and(|other| other == identity)))
}
