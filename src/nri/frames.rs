//! NRI's wire: ttRPC messages on two byte streams, which frames multiplex over one socket. Integers are big-endian.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::base::error::{Error, Result};
use crate::{bail, ensure};

/// ttRPC's limit.
pub const LARGEST_BODY: usize = 4 << 20;
/// On this channel belay calls the plugin.
pub const TO_PLUGIN: u32 = 1;
/// On this one the plugin calls belay.
pub const TO_RUNTIME: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
/// The channel and the length.
const FRAME_HEADER: usize = 8;
/// The body's length, the call's id, the type and the flags.
const MESSAGE_HEADER: usize = 10;
/// Go's reader fails on a frame larger than the buffer with which it waits, and at a message's start that has this size.
const FIRST_FRAME: usize = 4096;

#[derive(Debug, PartialEq, Eq)]
pub struct Message {
    pub channel: u32,
    /// A response has the id of its request.
    pub id: u32,
    pub body: Bytes,
}

impl Message {
    /// As belay sends it.
    pub fn encode(&self) -> Vec<u8> {
        let mut message = Vec::with_capacity(MESSAGE_HEADER + self.body.len());
        message.put_u32(self.body.len() as u32);
        message.put_u32(self.id);
        message.put_slice(&[if self.channel == TO_PLUGIN { REQUEST } else { RESPONSE }, 0]);
        message.put_slice(&self.body);
        // The rest is one frame, because Go's reader hangs up once 256 wait.
        let (first, rest) = message.split_at(message.len().min(FIRST_FRAME));
        let mut frames = Vec::with_capacity(2 * FRAME_HEADER + message.len());
        for part in [first, rest].into_iter().filter(|part| !part.is_empty()) {
            frames.put_u32(self.channel);
            frames.put_u32(part.len() as u32);
            frames.put_slice(part);
        }
        frames
    }
}

/// Reads what a plugin sends. It holds at most one message of each channel, and one frame.
#[derive(Default)]
pub struct Decoder {
    to_plugin: BytesMut,
    to_runtime: BytesMut,
}

impl tokio_util::codec::Decoder for Decoder {
    type Item = Message;
    type Error = Error;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Message>> {
        loop {
            for (channel, stream) in [(TO_PLUGIN, &mut self.to_plugin), (TO_RUNTIME, &mut self.to_runtime)] {
                if let Some(message) = take_message(channel, stream)? {
                    return Ok(Some(message));
                }
            }
            let Some(mut header) = input.get(..FRAME_HEADER) else { return Ok(None) };
            let (channel, length) = (header.get_u32(), header.get_u32() as usize);
            let stream = match channel {
                TO_PLUGIN => &mut self.to_plugin,
                TO_RUNTIME => &mut self.to_runtime,
                _ => bail!(Invalid, "it sent a frame on the unknown channel {channel}"),
            };
            ensure!(length <= MESSAGE_HEADER + LARGEST_BODY, Invalid, "it sent a frame of {length} bytes, over 4 MiB");
            let Some(data) = input.get(FRAME_HEADER..FRAME_HEADER + length) else { return Ok(None) };
            stream.extend_from_slice(data);
            input.advance(FRAME_HEADER + length);
        }
    }
}

fn take_message(channel: u32, stream: &mut BytesMut) -> Result<Option<Message>> {
    let Some(mut header) = stream.get(..MESSAGE_HEADER) else { return Ok(None) };
    let (length, id, kind) = (header.get_u32() as usize, header.get_u32(), header.get_u8());
    ensure!(length <= LARGEST_BODY, Invalid, "it sent a message of {length} bytes, over 4 MiB");
    let expected = if channel == TO_PLUGIN { RESPONSE } else { REQUEST };
    ensure!(kind == expected, Invalid, "it sent a message of type {kind} on channel {channel}");
    let is_whole = stream.len() >= MESSAGE_HEADER + length;
    Ok(is_whole.then(|| Message {
        channel,
        id,
        body: stream.split_to(MESSAGE_HEADER + length).split_off(MESSAGE_HEADER).freeze(),
    }))
}
