//! Serves gRPC clients that send the socket's path as `:authority`, as Python's and older Go ones do.
//!
//! The h2 crate resets a request whose authority is not a host name, and has no option to accept it. So the header is
//! taken out of such a client's requests before h2 sees them. Any other client's bytes pass unchanged.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes, BytesMut};
use hyper::http::uri::Authority;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;
use tonic::transport::server::{Connected, UdsConnectInfo};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD: usize = 9;
/// The server's limit on a frame, and on a request's headers.
const MAX_LENGTH: usize = 16 << 10;
/// The size of the table of headers that HTTP/2 starts with. The server never changes it.
const TABLE_SIZE: usize = 4096;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

pub struct Connection {
    reader: StreamReader<FramedRead<OwnedReadHalf, Filter>, Bytes>,
    writer: OwnedWriteHalf,
    /// See [`super::crio_socket::Client`].
    _token: Option<Arc<i32>>,
}

impl Connection {
    pub fn new(stream: UnixStream, _token: Option<Arc<i32>>) -> Self {
        let (reader, writer) = stream.into_split();
        Self { reader: StreamReader::new(FramedRead::new(reader, Filter::new())), writer, _token }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ReadPhase {
    BeforePreface,
    BeforeFirstRequest,
    Rewriting,
    Unchanged,
}

/// Headers are compressed against those before them, so once one request is rewritten, all must be.
struct Filter {
    state: ReadPhase,
    decoder: loona_hpack::Decoder<'static>,
    encoder: loona_hpack::Encoder<'static>,
}

impl Filter {
    fn new() -> Self {
        let mut decoder = loona_hpack::Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_SIZE);
        Self { state: ReadPhase::BeforePreface, decoder, encoder: loona_hpack::Encoder::new() }
    }

    /// `frames` are a HEADERS frame and its CONTINUATION frames, and `block` is the headers in them.
    fn rewrite(&mut self, frames: Bytes, block: &[u8]) -> io::Result<Bytes> {
        let mut headers = self.decoder.decode(block).map_err(io::Error::other)?;
        let count = headers.len();
        headers.retain(|(name, value)| name != b":authority" || Authority::try_from(&value[..]).is_ok());
        if self.state == ReadPhase::BeforeFirstRequest && headers.len() == count {
            self.state = ReadPhase::Unchanged;
            return Ok(frames);
        }
        self.state = ReadPhase::Rewriting;
        let block = self.encoder.encode(headers.iter().map(|(name, value)| (&name[..], &value[..])));
        let mut frame = BytesMut::new();
        frame.put_uint(block.len() as u64, 3);
        frame.put_slice(&[HEADERS, frames[4] & END_STREAM | END_HEADERS]);
        frame.put_slice(&frames[5..FRAME_HEAD]);
        frame.put_slice(&block);
        Ok(frame.freeze())
    }
}

impl Decoder for Filter {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let length = match self.state {
            ReadPhase::Unchanged => input.len(),
            ReadPhase::BeforePreface if input.starts_with(PREFACE) => {
                self.state = ReadPhase::BeforeFirstRequest;
                PREFACE.len()
            }
            ReadPhase::BeforePreface if PREFACE.starts_with(input) => 0,
            ReadPhase::BeforePreface => {
                self.state = ReadPhase::Unchanged;
                input.len()
            }
            ReadPhase::BeforeFirstRequest | ReadPhase::Rewriting => match Frame::first_of(input)? {
                Some(frame) if frame.kind != HEADERS => frame.length(),
                _ => {
                    let Some((length, block)) = header_block(input)? else { return Ok(None) };
                    return self.rewrite(input.split_to(length).freeze(), &block).map(Some);
                }
            },
        };
        Ok((length > 0).then(|| input.split_to(length).freeze()))
    }
}

struct Frame<'a> {
    kind: u8,
    flags: u8,
    payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// `None` until the whole frame has arrived.
    fn first_of(input: &'a [u8]) -> io::Result<Option<Self>> {
        let Some((&[high, middle, low, kind, flags, ..], rest)) = input.split_first_chunk::<FRAME_HEAD>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > MAX_LENGTH {
            return Err(io::Error::other("an HTTP/2 frame is too long"));
        }
        Ok(rest.get(..length).map(|payload| Self { kind, flags, payload }))
    }

    fn length(&self) -> usize {
        FRAME_HEAD + self.payload.len()
    }

    /// The payload without its padding and priority.
    fn headers(&self) -> Option<&'a [u8]> {
        let has = |flag| self.kind == HEADERS && self.flags & flag != 0;
        let (&padding, rest) = if has(PADDED) { self.payload.split_first()? } else { (&0, self.payload) };
        rest.get(if has(PRIORITY) { 5 } else { 0 }..rest.len().checked_sub(padding.into())?)
    }
}

/// The length of the frames that hold one request's headers, and those headers. `None` until all have arrived.
fn header_block(input: &[u8]) -> io::Result<Option<(usize, Vec<u8>)>> {
    let mut length = 0;
    let mut block = Vec::new();
    while let Some(frame) = Frame::first_of(&input[length..])? {
        let is_in_order = length == 0 || frame.kind == CONTINUATION;
        length += frame.length();
        let part = frame.headers().filter(|_| is_in_order && length <= FRAME_HEAD + MAX_LENGTH);
        block.extend(part.ok_or_else(|| io::Error::other("a request's headers are malformed or too long"))?);
        if frame.flags & END_HEADERS != 0 {
            return Ok(Some((length, block)));
        }
    }
    Ok(None)
}

impl Connected for Connection {
    type ConnectInfo = UdsConnectInfo;

    fn connect_info(&self) -> UdsConnectInfo {
        self.writer.as_ref().connect_info()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_headers_make_it_panic(flags: u8, payload in prop::collection::vec(any::<u8>(), 0..24)) {
            let head = [0, 0, payload.len() as u8, HEADERS, flags, 0, 0, 0, 1];
            let mut input = BytesMut::from(&[PREFACE, &head, &payload].concat()[..]);
            let mut filter = Filter::new();
            prop_assert_eq!(filter.decode(&mut input)?.unwrap(), PREFACE);
            if let Ok(Some(frame)) = filter.decode(&mut input) {
                prop_assert!(input.is_empty() && frame[3] == HEADERS);
            }
        }
    }
}
