//! Decompressing, hashing and writing side by side. A fixed set of buffers goes round the three, which bounds the memory.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Builder};

use crate::base::error::{Context, Result};
use crate::format_err;
use crate::image::digest::Verifier;

const BUFFERS: usize = 8;
const BUFFER_SIZE: usize = 128 << 10;

#[derive(Default)]
struct Chunk {
    buffer: Vec<u8>,
    unread: Range<usize>,
}

/// What the source gave, in order, up to its end or its error.
pub struct Hashed {
    chunks: Receiver<io::Result<Chunk>>,
    current: Chunk,
    used: Sender<Vec<u8>>,
}

/// Reads `source` on this thread, until it ends or `consume` returns.
pub fn run<T: Send>(
    mut source: impl Read,
    verifier: &mut Verifier,
    consume: impl FnOnce(Hashed) -> Result<T> + Send,
) -> Result<T> {
    thread::scope(|scope| {
        let (to_hash, unhashed) = channel::<io::Result<Chunk>>();
        let (to_consume, chunks) = channel();
        let (used, free) = channel();
        let hash = move || {
            let mut hash = |chunk: &Chunk| verifier.update(&chunk.buffer[chunk.unread.clone()]);
            unhashed.into_iter().try_for_each(|chunk| to_consume.send(chunk.inspect(&mut hash)).ok())
        };
        Builder::new().spawn_scoped(scope, hash).context("starting a thread")?;
        let hashed = Hashed { chunks, current: Chunk::default(), used };
        let consumer = Builder::new().spawn_scoped(scope, || consume(hashed)).context("starting a thread")?;
        for mut buffer in std::iter::repeat_with(|| vec![0; BUFFER_SIZE]).take(BUFFERS).chain(free) {
            let read = source.read(&mut buffer);
            let is_last = !matches!(read, Ok(1..));
            if to_hash.send(read.map(|length| Chunk { buffer, unread: 0..length })).is_err() || is_last {
                break;
            }
        }
        drop(to_hash);
        consumer.join().map_err(|_| format_err!(Other, "the unpacker panicked"))?
    })
}

impl BufRead for Hashed {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.unread.is_empty() {
            let Chunk { buffer, .. } = std::mem::take(&mut self.current);
            if !buffer.is_empty() {
                let _ = self.used.send(buffer);
            }
            self.current = self.chunks.recv().unwrap_or_else(|_| Ok(Chunk::default()))?;
        }
        Ok(&self.current.buffer[self.current.unread.clone()])
    }

    fn consume(&mut self, length: usize) {
        self.current.unread.start += length;
    }
}

impl Read for Hashed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}
