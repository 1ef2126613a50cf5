//! Filling the volumes that an image declares with the image's files. All of this blocks.
//!
//! The image chooses how much there is to copy. So the copy goes in small chunks, between which a stop is heard and
//! other work gets the thread. No link is followed, only regular files and directories are opened, and a file is copied
//! once however many names or volumes it has.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, SeekFrom, Stat, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;
use tokio::sync::Semaphore;

use super::rootfs::Rootfs;
use crate::base::error::{Context, Result};
use crate::host::fs::{self, Owner};

/// Their directory in the bundle, and beside the writable layer.
pub const VOLUMES: &str = "volumes";

/// The blocking threads for all copies, which take turns chunk by chunk. A stop ends the wait for one, but must wait for
/// a chunk that has begun, or that would write to a directory that is being removed.
pub static COPY_THREADS: Semaphore = Semaphore::const_new(8);

/// One chunk is this much. Each name counts as `ENTRY_BYTES`.
const STEP_BYTES: u64 = 32 << 20;
const ENTRY_BYTES: u64 = 128 << 10;
/// Beside the volumes during the copy: a hard link to each copied file that has more names to come.
const LINKS: &str = "links";

pub struct VolumeCopy {
    rootfs: OwnedFd,
    /// Holds one directory for each volume, named by its position.
    dir: PathBuf,
    /// The volumes' paths in the image, sorted.
    volumes: Vec<PathBuf>,
    /// Directories that have been made, and not filled yet. Siblings share their parent's paths.
    pending: Vec<(Arc<Paths>, OsString)>,
    directory: Option<OpenDirectory>,
    file: Option<OpenFile>,
}

/// Below the root filesystem, and below `VolumeCopy::dir`.
struct Paths {
    source: PathBuf,
    target: PathBuf,
}

struct OpenDirectory {
    paths: Arc<Paths>,
    source: OwnedFd,
    target: OwnedFd,
    entries: Dir,
}

struct OpenFile {
    name: OsString,
    source: File,
    target: File,
    offset: u64,
}

impl VolumeCopy {
    /// Makes the volumes' directories in `dir`. One that the image lacks stays empty, and belongs to `user`.
    pub fn begin(rootfs: &Rootfs, volumes: Vec<PathBuf>, dir: PathBuf, user: Owner) -> Result<Self> {
        // The root of a user namespace passes through it when the OCI runtime mounts a volume.
        fs::make_dir_for(&dir, 0o711, None)?;
        fs::make_dir(&dir.join(LINKS), 0o700)?;
        let rootfs = File::open(&rootfs.0)?.into();
        let mut pending = Vec::new();
        for (position, volume) in volumes.iter().enumerate() {
            let paths = Paths { source: volume.clone(), target: position.to_string().into() };
            match open_directory(&rootfs, volume) {
                Ok(_) => {
                    fs::make_dir(&dir.join(&paths.target), 0o700)?;
                    pending.push((Arc::new(paths), OsString::new()));
                }
                // The only links left in a volume's path are those that one of the pod's mounts hides.
                Err(Errno::NOENT | Errno::LOOP) => fs::make_dir_for(&dir.join(&paths.target), 0o755, Some(user))?,
                Err(errno) => return Err(errno).with_context(|| format!("the image's volume {volume:?}")),
            }
        }
        Ok(Self { rootfs, dir, volumes, pending, directory: None, file: None })
    }

    /// Copies a bounded amount. `None` once all is copied.
    pub fn copy_chunk(mut self) -> Result<Option<Self>> {
        let mut copied = 0;
        while copied < STEP_BYTES {
            if let Some(mut directory) = self.directory.take() {
                let paths = directory.paths.clone();
                let doing = || format!("copying the image's {} to a volume", paths.source.display());
                match self.advance(&mut directory).with_context(doing)? {
                    Some(bytes) => {
                        copied += ENTRY_BYTES + bytes;
                        self.directory = Some(directory);
                    }
                    // Last, since adding entries changes a directory's time, and they would inherit its group and ACL.
                    None => directory.copy_attributes(".".as_ref()).with_context(doing)?,
                }
            } else if let Some((parent, name)) = self.pending.pop() {
                let paths = Paths { source: parent.source.join(&name), target: parent.target.join(&name) };
                self.directory = Some(self.open(paths).context("opening a directory of the image's volume")?);
            } else {
                return fs::remove_tree(&self.dir.join(LINKS)).map(|()| None);
            }
        }
        Ok(Some(self))
    }

    fn open(&self, paths: Paths) -> io::Result<OpenDirectory> {
        let source = open_directory(&self.rootfs, &paths.source)?;
        let target = open_directory(&File::open(&self.dir)?.into(), &paths.target)?;
        Ok(OpenDirectory { paths: Arc::new(paths), entries: Dir::read_from(&source)?, source, target })
    }

    /// Copies the next part of the open file, or else the next entry. Returns the bytes, or `None` at the directory's end.
    fn advance(&mut self, directory: &mut OpenDirectory) -> io::Result<Option<u64>> {
        if let Some(mut file) = self.file.take() {
            let bytes = file.copy_next_extent()?;
            if bytes == 0 {
                directory.copy_attributes(&file.name)?;
            } else {
                self.file = Some(file);
            }
            return Ok(Some(bytes));
        }
        let Some(entry) = directory.entries.read().transpose()? else { return Ok(None) };
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            self.copy_entry(directory, name)?;
        }
        Ok(Some(0))
    }

    fn copy_entry(&mut self, directory: &OpenDirectory, name: &OsStr) -> io::Result<()> {
        let OpenDirectory { source, target, paths, .. } = directory;
        let stat = rustix::fs::statat(source, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if kind.is_dir() {
            // Another volume will cover this directory if it has its path, and gets its files.
            if self.volumes.binary_search(&paths.source.join(name)).is_err() {
                self.pending.push((paths.clone(), name.into()));
            }
            return Ok(rustix::fs::mkdirat(target, name, Mode::RWXU)?);
        }
        let first_copy = (stat.st_nlink > 1).then(|| self.dir.join(format!("{LINKS}/{}-{}", stat.st_dev, stat.st_ino)));
        if let Some(first) = &first_copy
            && fs::if_exists(rustix::fs::linkat(CWD, first, target, name, AtFlags::empty()))?.is_some()
        {
            return Ok(());
        }
        match kind {
            FileType::RegularFile => self.file = Some(OpenFile::begin(directory, name, &stat)?),
            FileType::Symlink => {
                rustix::fs::symlinkat(rustix::fs::readlinkat(source, name, Vec::new())?, target, name)?
            }
            _ => rustix::fs::mknodat(target, name, kind, Mode::empty(), stat.st_rdev)?,
        }
        if !kind.is_file() {
            directory.copy_attributes(name)?;
        }
        first_copy.map_or(Ok(()), |first| Ok(rustix::fs::linkat(target, name, CWD, first, AtFlags::empty())?))
    }
}

fn open_directory(root: &OwnedFd, path: &Path) -> Result<OwnedFd, Errno> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(root, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve)
}

impl OpenDirectory {
    /// The owner comes first, because a change of owner clears set-id bits and capabilities.
    fn copy_attributes(&self, name: &OsStr) -> io::Result<()> {
        let stat = rustix::fs::statat(&self.source, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let uid = Uid::from_raw(stat.st_uid);
        let gid = Gid::from_raw(stat.st_gid);
        rustix::fs::chownat(&self.target, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        if !FileType::from_raw_mode(stat.st_mode).is_symlink() {
            rustix::fs::chmodat(&self.target, name, Mode::from_raw_mode(stat.st_mode), AtFlags::empty())?;
        }
        copy_xattrs(&fs::path_of(&self.source).join(name), &fs::path_of(&self.target).join(name))?;
        let modified = Timespec { tv_sec: stat.st_mtime as _, tv_nsec: stat.st_mtime_nsec as _ };
        let times = Timestamps { last_access: modified, last_modification: modified };
        Ok(rustix::fs::utimensat(&self.target, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn copy_xattrs(source: &Path, target: &Path) -> io::Result<()> {
    let mut names = vec![0; rustix::fs::llistxattr_query(source)?];
    let length = rustix::fs::llistxattr(source, &mut names[..])?;
    // The label is the node's choice, not the image's.
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty() && name != b"security.selinux")
    {
        let mut value = vec![0; rustix::fs::lgetxattr_query(source, name)?];
        let length = rustix::fs::lgetxattr(source, name, &mut value[..])?;
        rustix::fs::lsetxattr(target, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}

impl OpenFile {
    fn begin(directory: &OpenDirectory, name: &OsStr, stat: &Stat) -> io::Result<Self> {
        let open =
            |dir, flags| rustix::fs::openat(dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        let source = File::from(open(&directory.source, OFlags::RDONLY)?);
        let target = File::from(open(&directory.target, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
        // What is not written afterwards stays a hole.
        target.set_len(stat.st_size as u64)?;
        Ok(Self { name: name.into(), source, target, offset: 0 })
    }

    /// Returns the bytes copied, which are none once only holes are left.
    fn copy_next_extent(&mut self) -> io::Result<u64> {
        let start = match rustix::fs::seek(&self.source, SeekFrom::Data(self.offset)) {
            Err(Errno::NXIO) => return Ok(0),
            start => start?,
        };
        let end = rustix::fs::seek(&self.source, SeekFrom::Hole(start))?.min(start + STEP_BYTES);
        rustix::fs::seek(&self.source, SeekFrom::Start(start))?;
        rustix::fs::seek(&self.target, SeekFrom::Start(start))?;
        self.offset = end;
        io::copy(&mut (&self.source).take(end - start), &mut self.target)
    }
}
