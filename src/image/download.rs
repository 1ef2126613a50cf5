//! A blob on its way. It is saved in pieces, so that several connections can fill it and a later pull can resume it.
//!
//! A piece is a file that is named by its offset, and its length says how much of it has arrived. Nothing here is
//! synced or trusted: the unpacker checks the digest of the whole.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::rate::Rate;
use super::room::ensure_room;
use crate::base::error::{Context, Result};
use crate::host::fs;

/// A range begins at a piece. None is so small that its request would cost more than its bytes.
const PIECES: u64 = 64;
const SMALLEST_PIECE: u64 = 4 << 20;
const LARGEST_PIECE: u64 = 32 << 20;
const READ_SIZE: u64 = 256 << 10;

pub struct Download {
    pub dir: PathBuf,
    pub size: u64,
    pub piece_size: u64,
    pub progress: watch::Sender<DownloadProgress>,
}

#[derive(Default)]
pub struct DownloadProgress {
    /// The length of each piece that has begun, by its offset.
    pieces: BTreeMap<u64, u64>,
    /// Present while a pull fetches it.
    pub rate: Option<Rate>,
    /// The pieces are verified and their files gone. They still count as arrived, since the fetch may not have ended.
    is_verified: bool,
}

impl Download {
    pub fn new(dir: PathBuf, size: u64) -> Self {
        let piece_size = (size / PIECES).clamp(SMALLEST_PIECE, LARGEST_PIECE);
        Self { dir, size, piece_size, progress: watch::Sender::default() }
    }

    /// Finds out what is on the disk. Blocks.
    pub fn scan(&self) -> Result<()> {
        let mut pieces = BTreeMap::new();
        for name in fs::names_in(&self.dir)? {
            let is_piece = |start: &u64| *start < self.size && start.is_multiple_of(self.piece_size);
            let Some(start) = name.parse().ok().filter(is_piece) else { continue };
            let length = self.dir.join(name).metadata().context(self.dir.display())?.len();
            pieces.insert(start, length.min(self.piece(start).end - start));
        }
        self.progress.send_replace(DownloadProgress { pieces, ..DownloadProgress::default() });
        Ok(())
    }

    /// Removes every piece. Blocks.
    pub fn clear(&self) -> Result<()> {
        fs::remove_tree(&self.dir).map(|()| self.forget_from(0))
    }

    /// Removes the files of a blob that has been verified. Blocks.
    pub fn remove_verified(&self) -> Result<()> {
        self.update_quietly(|progress| progress.is_verified = true);
        fs::remove_tree(&self.dir)
    }

    /// Nobody fetches or reads it any more.
    pub fn set_idle(&self) {
        self.update_quietly(|progress| {
            let pieces = if progress.is_verified { BTreeMap::new() } else { std::mem::take(&mut progress.pieces) };
            *progress = DownloadProgress { pieces, ..DownloadProgress::default() };
        });
    }

    /// Counts the bytes from `offset` on as missing, so that they are fetched again.
    pub fn forget_from(&self, offset: u64) {
        self.progress.send_modify(|DownloadProgress { pieces, .. }| {
            pieces.retain(|start, length| {
                *length = offset.saturating_sub(*start).min(*length);
                *length > 0
            });
        });
    }

    pub fn arrived(&self) -> u64 {
        self.progress.borrow().pieces.values().sum()
    }

    pub fn usage(&self) -> fs::Usage {
        let DownloadProgress { pieces, is_verified: false, .. } = &*self.progress.borrow() else {
            return fs::Usage::default();
        };
        fs::Usage { bytes: pieces.values().sum(), inodes: pieces.len() as u64 }
    }

    /// The piece that holds `offset`.
    pub fn piece(&self, offset: u64) -> Range<u64> {
        let start = offset - offset % self.piece_size;
        start..self.size.min(start.saturating_add(self.piece_size))
    }

    /// The offset of each piece. An empty blob has one piece, which is empty.
    pub fn piece_starts(&self) -> impl Iterator<Item = u64> + use<> {
        (0..self.size.max(1)).step_by(self.piece_size as usize)
    }

    /// What the piece at `start` still lacks.
    pub fn missing(&self, start: u64) -> Range<u64> {
        start + self.progress.borrow().pieces.get(&start).unwrap_or(&0)..self.piece(start).end
    }

    /// Where the next piece after `start` is that has begun, or else the blob's end.
    pub fn end_of_gap(&self, start: u64) -> u64 {
        self.progress.borrow().pieces.range(start + 1..).next().map_or(self.size, |(next, _)| *next)
    }

    /// `bytes` lie within one piece, directly after what it has. Blocks.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let start = self.piece(offset).start;
        // Opened for each write, so that thousands of slow downloads keep no file open.
        let file = File::options().write(true).create(true).truncate(false).open(self.piece_path(start));
        let file = file.context("saving the download")?;
        ensure_room(&file)?;
        file.write_all_at(bytes, offset - start).context("saving the download")?;
        self.progress.send_modify(|progress| _ = progress.pieces.insert(start, offset - start + bytes.len() as u64));
        Ok(())
    }

    /// The whole blob, in order. The iterator blocks until the next bytes have arrived, and ends early at a cancel.
    pub fn chunks(&self, cancel: CancellationToken) -> impl Iterator<Item = io::Result<Bytes>> {
        let runtime = tokio::runtime::Handle::current();
        let mut updates = self.progress.subscribe();
        let mut position = 0;
        std::iter::from_fn(move || {
            if position == self.size {
                return None;
            }
            let start = self.piece(position).start;
            let end = |progress: &DownloadProgress| start + progress.pieces.get(&start).unwrap_or(&0);
            let arrived = cancel.run_until_cancelled(updates.wait_for(|progress| end(progress) > position));
            let length = READ_SIZE.min(end(&*runtime.block_on(arrived)?.ok()?) - position);
            let mut chunk = vec![0; length as usize];
            let read =
                File::open(self.piece_path(start)).and_then(|file| file.read_exact_at(&mut chunk, position - start));
            position += length;
            Some(read.map(|()| chunk.into()))
        })
    }

    /// For a change that nobody waits for.
    pub fn update_quietly(&self, change: impl FnOnce(&mut DownloadProgress)) {
        self.progress.send_if_modified(|progress| {
            change(progress);
            false
        });
    }

    fn piece_path(&self, start: u64) -> PathBuf {
        self.dir.join(start.to_string())
    }
}
