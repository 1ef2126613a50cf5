//! Giving a volume's files a pod's label.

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
const SYSTEM_FOLDERS: [&str; 16] = [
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
        "{} is a system folder, which is never relabelled",
        volume.display()
    );
    let label = label.to_string();
    let set = |path: &Path| {
        if is_stopped() {
            return Err(Errno::CANCELED);
        }
        // Reading is cheaper than writing, and a restarted container finds its volumes labelled.
        let mut current = [0; 256];
        let length = rustix::fs::lgetxattr(path, ATTRIBUTE, &mut current).unwrap_or(0);
        if current[..length].split(|&byte| byte == 0).next() == Some(label.as_bytes()) {
            return Ok(());
        }
        rustix::fs::lsetxattr(path, ATTRIBUTE, label.as_bytes(), XattrFlags::empty())
    };
    let relabel = || -> io::Result<()> {
        match set(volume) {
            // The filesystem has one label for all its files, as NFS has, or one that was mounted with a context.
            Err(Errno::NOTSUP) => return Ok(()),
            set => set?,
        }
        let top = match fs::open_dir(volume) {
            Err(Errno::NOTDIR) => return Ok(()),
            opened => opened?,
        };
        fs::walk(top, AtMount::Skip, |dir, name, _| {
            fs::if_exists(set(&fs::path_of(dir).join(OsStr::from_bytes(name.to_bytes())))).map(drop)
        })
    };
    relabel().with_context(|| format!("relabelling {}", volume.display()))
}

/// Compares inodes, so that a folder is known through a bind mount too.
fn is_of_system(volume: &Path, belay: &Layout) -> Result<bool> {
    let identify = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino()));
    let identity = identify(volume).context(volume.display())?;
    let folders = SYSTEM_FOLDERS.iter().chain(&SYSTEM_TREES).map(Path::new);
    let mut folders = folders.chain(belay.root.ancestors()).chain(belay.state.ancestors());
    let is_in_tree = SYSTEM_TREES.iter().any(|tree| volume.starts_with(tree));
    Ok(is_in_tree || folders.any(|folder| identify(folder).is_ok_and(|other| other == identity)))
}
