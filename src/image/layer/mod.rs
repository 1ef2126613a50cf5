//! From the bytes of a blob to a directory, in one pass and with flat memory: hash, decompress, hash again, unpack.

mod attributes;
pub mod entries;
pub mod implied;
mod pipeline;
mod sparse;
mod tree;
pub mod unpack;

use std::io::{self, BufRead, Read};
use std::path::Path;

use bytes::{Buf, Bytes};
use tokio_util::sync::CancellationToken;

pub use self::unpack::Traits;
use super::digest::{Digest, Verifier};
use crate::base::error::{Context, Kind, Result};
use crate::{bail, format_err};

pub struct Ingest {
    /// Of the blob. The archives of `docker save` name none.
    pub digest: Option<Digest>,
    pub diff_id: Digest,
    pub cancel: CancellationToken,
}

impl Ingest {
    /// Blocks until the chunks end. With no directory to unpack into, it only verifies.
    pub fn run(self, chunks: impl Iterator<Item = io::Result<Bytes>>, into: Option<&Path>) -> Result<Traits> {
        let mut chunks = chunks.take_while(|_| !self.cancel.is_cancelled());
        let verifier = self.digest.as_ref().map(Digest::verifier);
        let mut blob = Blob { chunks: &mut chunks, current: Bytes::new(), verifier };
        let mut content = self.diff_id.verifier();
        let unpack = |mut tar| {
            let traits = into.map_or(Ok(Traits::default()), |into| unpack::unpack(&mut tar, into, &self.cancel))?;
            drain(tar).map_err(|why| format_err!(Invalid, "malformed archive: {why}"))?;
            Ok(traits)
        };
        let outcome = decompress(&mut blob, &self.cancel).and_then(|tar| pipeline::run(tar, &mut content, unpack));
        // Damage in transit first shows as a broken archive, but the digest names the real cause.
        if outcome.as_ref().err().is_none_or(|error| error.kind == Kind::Invalid) {
            drain(&mut blob)?;
            blob.verifier.map_or(Ok(()), Verifier::finish)?;
        }
        let traits = outcome?;
        content.finish().context("it is not the layer that the image's config names")?;
        Ok(traits)
    }
}

/// Goes by the first bytes, because media types in the wild are often wrong.
pub fn decompress<'a>(mut blob: impl BufRead + 'a, cancel: &'a CancellationToken) -> Result<impl Read + 'a> {
    let mut magic = Vec::new();
    blob.by_ref().take(6).read_to_end(&mut magic)?;
    let whole = Read::chain(io::Cursor::new(magic.clone()), blob);
    let inner: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, b'1', b'A'] => {
            bail!(Invalid, "xz and bzip2 are not supported; use gzip or zstd")
        }
        _ => Box::new(whole),
    };
    Ok(Cancellable { inner, cancel })
}

fn drain(mut rest: impl BufRead) -> io::Result<()> {
    while let length @ 1.. = rest.fill_buf()?.len() {
        rest.consume(length);
    }
    Ok(())
}

struct Blob<'a> {
    chunks: &'a mut dyn Iterator<Item = io::Result<Bytes>>,
    current: Bytes,
    verifier: Option<Verifier>,
}

impl BufRead for Blob<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.is_empty()
            && let Some(chunk) = self.chunks.next().transpose()?
        {
            self.verifier.iter_mut().for_each(|verifier| verifier.update(&chunk));
            self.current = chunk;
        }
        Ok(&self.current)
    }

    fn consume(&mut self, length: usize) {
        self.current.advance(length);
    }
}

impl Read for Blob<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// One chunk can decompress to gigabytes, so a cancel must be noticed in what comes out.
struct Cancellable<'a, R> {
    inner: R,
    cancel: &'a CancellationToken,
}

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.cancel.is_cancelled() { Err(io::Error::other("it was cancelled")) } else { self.inner.read(buffer) }
    }
}
