//! The plugin's side of NRI's wire. It shares no code with belay's side.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use tokio::io::AsyncReadExt;
use tokio::net::unix::OwnedReadHalf;

/// The runtime calls the plugin.
pub const CALLED: u32 = 1;
/// The plugin calls the runtime.
pub const CALLING: u32 = 2;
const HEADER: usize = 10;

pub fn frame(channel: u32, data: &[u8]) -> Vec<u8> {
    [&channel.to_be_bytes(), &(data.len() as u32).to_be_bytes(), data].concat()
}

/// A request on `CALLING`, and a response on `CALLED`.
pub fn message(channel: u32, id: u32, body: &impl Message) -> Vec<u8> {
    let mut data = Vec::new();
    data.put_u32(body.encoded_len() as u32);
    data.put_u32(id);
    data.put_slice(&[if channel == CALLING { 1 } else { 2 }, 0]);
    data.extend(body.encode_to_vec());
    frame(channel, &data)
}

pub struct Reader {
    socket: OwnedReadHalf,
    streams: [BytesMut; 2],
}

impl Reader {
    pub fn new(socket: OwnedReadHalf) -> Self {
        Self { socket, streams: Default::default() }
    }

    /// The channel, the call's id and the body.
    pub async fn next(&mut self) -> io::Result<(u32, u32, Bytes)> {
        loop {
            for (channel, stream) in [CALLED, CALLING].into_iter().zip(&mut self.streams) {
                let Some(mut header) = stream.get(..HEADER) else { continue };
                let (length, id) = (header.get_u32() as usize, header.get_u32());
                if stream.len() >= HEADER + length {
                    return Ok((channel, id, stream.split_to(HEADER + length).split_off(HEADER).freeze()));
                }
            }
            let channel = self.socket.read_u32().await?;
            let mut data = vec![0; self.socket.read_u32().await? as usize];
            self.socket.read_exact(&mut data).await?;
            self.streams[channel as usize - 1].extend(data);
        }
    }
}
