//! The part of the disk that images never take, so that records and logs can still be written when a layer does not fit.

use std::os::fd::AsFd;

use crate::base::error::Result;
use crate::base::text::size;
use crate::ensure;

/// Or a twentieth of the disk, if that is less.
const RESERVED_BYTES: u64 = 512 << 20;
const RESERVED_INODES: u64 = 20_000;

/// Of the file system that `file` is on.
pub fn ensure_room(file: impl AsFd) -> Result<()> {
    let disk = rustix::fs::fstatvfs(file)?;
    let bytes = RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / 20);
    let inodes = RESERVED_INODES.min(disk.f_files / 20);
    let has_bytes = disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes;
    ensure!(has_bytes, Exhausted, "No space left for images: the disk's last {} are kept for pods", size(bytes));
    ensure!(disk.f_favail >= inodes, Exhausted, "No space left for images: the last {inodes} inodes are kept for pods");
    Ok(())
}
