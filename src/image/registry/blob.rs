//! The answer to a request for a blob, or for a range of it.

use std::ops::Range;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::CONTENT_RANGE;

use super::http::{Failure, Http, Response};
use crate::base::error::{Error, Result};
use crate::format_err;

pub struct BlobBody<'a> {
    /// Where in the blob it ends. A host that ignores the range sends the whole blob.
    pub end: u64,
    pub is_range: bool,
    http: &'a Http,
    response: Response,
    /// Of the whole blob.
    size: u64,
    /// Received and not yet read. It begins at `position`.
    pending: Bytes,
    position: u64,
}

impl<'a> BlobBody<'a> {
    pub(super) fn new(http: &'a Http, response: Response, size: u64, wanted: Range<u64>) -> Result<Self> {
        let is_range = response.status == StatusCode::PARTIAL_CONTENT;
        let Range { start, end } = if is_range {
            let start = range_start(&response).filter(|&start| start <= wanted.start);
            start.ok_or_else(|| format_err!(Invalid, "answered with a range that was not asked for"))?..wanted.end
        } else if wanted != (0..size) && response.headers.contains_key(CONTENT_RANGE) {
            return Err(format_err!(Invalid, "answered a range with both status 200 and Content-Range"));
        } else if let Some(length) = response.content_length().filter(|&length| length != size) {
            return Err(wrong_size(size, length));
        } else {
            0..size
        };
        Ok(Self { end, is_range, http, response, size, pending: Bytes::new(), position: start })
    }

    /// At least one byte from the start of `wanted`. Whatever comes before that is skipped.
    pub async fn read(&mut self, wanted: Range<u64>) -> Result<Bytes, Failure> {
        loop {
            while self.pending.is_empty() {
                let Self { position, size, .. } = *self;
                let cut = || Failure::retryable(format_err!(Unavailable, "cut off after {position} of {size} bytes"));
                self.pending = self.http.chunk(&mut self.response).await?.ok_or_else(cut)?;
            }
            let is_skipped = self.position < wanted.start;
            let most = if is_skipped { wanted.start } else { wanted.end } - self.position;
            let bytes = self.pending.split_to(most.min(self.pending.len() as u64) as usize);
            self.position += bytes.len() as u64;
            if !is_skipped {
                return Ok(bytes);
            }
        }
    }

    /// Reads past `end`, which frees the connection for another request, and shows a blob that is too long.
    pub async fn finish(&mut self) -> Result<()> {
        let has_more = !self.pending.is_empty() || matches!(self.http.chunk(&mut self.response).await, Ok(Some(_)));
        if has_more && self.end == self.size { Err(wrong_size(self.size, "more")) } else { Ok(()) }
    }
}

fn range_start(response: &Response) -> Option<u64> {
    response.headers.get(CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

fn wrong_size(size: u64, actual: impl std::fmt::Display) -> Error {
    format_err!(Invalid, "wrong size: the manifest says {size} bytes, but it has {actual}")
}
