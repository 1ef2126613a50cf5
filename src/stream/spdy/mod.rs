//! The server's side of SPDY/3.1 framing, as Kubernetes uses it: the client opens every stream, and nobody minds
//! settings or windows.

mod decode;
mod dictionary;
#[cfg(test)]
pub(super) mod tests;

pub use self::decode::{Decoder, Frame, Headers};

/// The first two bytes of a control frame: the control bit, and version 3.
const CONTROL: u32 = 0x8003_0000;
const FLAG_FIN: u8 = 1;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;

/// Our only header block is the empty one, so stored blocks stand in for a compressor and its 300 KiB of state.
#[derive(Default)]
pub struct Encoder {
    begun: bool,
}

impl Encoder {
    pub fn accept(&mut self, stream: u32) -> Vec<u8> {
        const ZLIB_HEADER: &[u8] = &[0x78, 0x01];
        const NO_HEADERS: &[u8] = &[0, 4, 0, !4, !0, 0, 0, 0, 0];
        const SYNC_FLUSH: &[u8] = &[0, 0, 0, !0, !0];
        let start = if std::mem::replace(&mut self.begun, true) { &[] } else { ZLIB_HEADER };
        control(SYN_REPLY, &[&stream.to_be_bytes(), start, NO_HEADERS, SYNC_FLUSH].concat())
    }
}

pub fn refuse(stream: u32) -> Vec<u8> {
    const REFUSED_STREAM: u32 = 3;
    control(RST_STREAM, [stream.to_be_bytes(), REFUSED_STREAM.to_be_bytes()].as_flattened())
}

pub fn ping(id: u32) -> Vec<u8> {
    control(PING, &id.to_be_bytes())
}

pub fn data(stream: u32, data: &[u8]) -> Vec<u8> {
    frame(stream, 0, data)
}

pub fn finish(stream: u32) -> Vec<u8> {
    frame(stream, FLAG_FIN, &[])
}

fn control(kind: u16, body: &[u8]) -> Vec<u8> {
    frame(CONTROL | u32::from(kind), 0, body)
}

fn frame(first_word: u32, flags: u8, body: &[u8]) -> Vec<u8> {
    debug_assert!(body.len() < 1 << 24);
    let second_word = u32::from(flags) << 24 | body.len() as u32;
    [&first_word.to_be_bytes(), &second_word.to_be_bytes(), body].concat()
}
