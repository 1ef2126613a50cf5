//! Getting a freshly written tree onto the disk, at the least cost.

use std::fs::File;
use std::io;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};

use super::fs::{AtMount, Usage, walk};
use super::sys::start_writeback;

/// One `fsync` takes about as long as writing this much.
const BYTES_PER_FSYNC: u64 = 128 << 10;

/// `syncfs` waits for everybody's dirty data, and an `fsync` for each file waits for as many flushes of the disk. This
/// takes whichever should be quicker.
pub fn sync_tree(root: &File, size: Usage) -> io::Result<()> {
    if dirty_bytes().is_some_and(|dirty| dirty <= size.inodes.saturating_mul(BYTES_PER_FSYNC)) {
        return Ok(rustix::fs::syncfs(root)?);
    }
    let each_file = |act: fn(&File) -> io::Result<()>| {
        walk(root.try_clone()?.into(), AtMount::Fail, |dir, name, is_dir| {
            // Links and devices cannot be opened for this. They reach the disk with their directory.
            let kind = || rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).map(|stat| stat.st_mode);
            if !is_dir && FileType::from_raw_mode(kind()?) != FileType::RegularFile {
                return Ok(());
            }
            act(&rustix::fs::openat(dir, name, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
        })
    };
    // With all writes under way, the first sync's journal commit serves most of the others.
    each_file(|file| {
        start_writeback(file);
        Ok(())
    })?;
    each_file(File::sync_all)?;
    root.sync_all()
}

fn dirty_bytes() -> Option<u64> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = report.lines().find_map(|line| line.strip_prefix("Dirty:"))?.trim().strip_suffix(" kB")?;
    Some(kib.parse::<u64>().ok()? << 10)
}
