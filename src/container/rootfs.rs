//! Reading a container's root filesystem during its create.
//!
//! Nobody else can reach the tree yet, but the image chose every name, link and file type in it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs::{self, Owner};

/// Its directory in the bundle.
pub const ROOTFS: &str = "rootfs";

/// The directories that the kernel's own filesystems cover.
const KERNEL_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/sys"];
/// As in the kernel.
const MOST_LINKS: u32 = 40;

pub struct Rootfs(pub PathBuf);

pub fn is_in_kernel_directory(path: &Path) -> bool {
    KERNEL_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

impl Rootfs {
    /// crun before 1.28, and runc before 1.3.6 and 1.4.3, follow a link at `/dev` out to the node, and make or delete
    /// files there.
    pub fn replace_links_at_kernel_directories(&self, owner: Option<Owner>) -> Result<()> {
        for directory in KERNEL_DIRECTORIES {
            let path = self.0.join(&directory[1..]);
            if fs::if_exists(path.symlink_metadata()).context(directory)?.is_some_and(|found| !found.is_dir()) {
                fs::remove_file(&path)?;
                fs::make_dir_for(&path, 0o755, owner)?;
            }
        }
        Ok(())
    }

    /// A missing file reads as empty. The type is checked first, since opening a device already runs its driver.
    pub fn read(&self, path: &str, limit: u64) -> Result<Vec<u8>> {
        let Some(file) = fs::if_exists(fs::resolve_in(&self.0, path.as_ref()))? else { return Ok(Vec::new()) };
        let stat = rustix::fs::fstat(&file)?;
        ensure!(FileType::from_raw_mode(stat.st_mode).is_file(), Invalid, "not a regular file");
        ensure!(stat.st_size as u64 <= limit, Invalid, "larger than the limit of {} KiB", limit / 1024);
        Ok(std::fs::read(fs::path_of(&file))?)
    }

    /// Whether a directory is at `path`, or can be made there.
    pub fn has_room_for_directory(&self, path: &Path) -> bool {
        match fs::resolve_in(&self.0, path) {
            Ok(found) => fs::path_of(&found).is_dir(),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    /// Where `path` leads in the container, whether or not anything is there yet. The image's links below `mounts` will
    /// be hidden, and so are not followed.
    pub fn follow_links(&self, path: &Path, mounts: &[Mount]) -> io::Result<PathBuf> {
        let is_hidden = |directory: &Path| mounts.iter().any(|mount| directory.starts_with(mount.destination()));
        follow_links(
            path,
            |directory, name| if is_hidden(directory) { Ok(None) } else { self.read_link(directory, name) },
        )
    }

    /// `None` if there is no link of that name.
    pub fn read_link(&self, directory: &Path, name: &OsStr) -> io::Result<Option<PathBuf>> {
        let read = |directory| Ok(rustix::fs::readlinkat(directory, name, Vec::new())?);
        match fs::resolve_in(&self.0, directory).and_then(read) {
            Ok(target) => Ok(Some(OsString::from_vec(target.into_bytes()).into())),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => Ok(None),
                _ => Err(error),
            },
        }
    }
}

/// Where `path` leads, given the link of each name in a directory.
pub fn follow_links(
    path: &Path,
    read_link: impl Fn(&Path, &OsStr) -> io::Result<Option<PathBuf>>,
) -> io::Result<PathBuf> {
    let mut ahead: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let mut reached = PathBuf::from("/");
    let mut links = 0..MOST_LINKS;
    while let Some(name) = ahead.pop() {
        if name == ".." {
            reached.pop();
        } else if name == "/" {
            reached = name.into();
        } else if let Some(target) = read_link(&reached, &name)? {
            links.next().ok_or(Errno::LOOP)?;
            ahead.extend(target.iter().rev().map(Into::into));
        } else if name != "." {
            reached.push(name);
        }
    }
    Ok(reached)
}
