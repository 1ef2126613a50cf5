//! Unix packet sockets: they keep message boundaries and can carry descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::fs::path_of;

const MOST_DESCRIPTORS: usize = 4;

/// Empty `bytes` mean that the peer has closed.
#[derive(Default)]
pub struct Packet {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// A non-blocking listener.
pub fn listen(path: &Path, kind: SocketType) -> io::Result<OwnedFd> {
    let socket = open(path, kind, |socket, address| rustix::net::bind(socket, address))?;
    rustix::net::listen(&socket, 64)?;
    Ok(socket)
}

/// Goes through the directory's descriptor, because a socket's address holds only 108 bytes.
fn open(
    path: &Path,
    kind: SocketType,
    attach: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<OwnedFd> {
    let dir = std::fs::File::open(path.parent().unwrap_or(path))?;
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    attach(&socket, &SocketAddrUnix::new(path_of(&dir).join(path.file_name().unwrap_or_default()))?)?;
    Ok(socket)
}

pub fn send(socket: impl AsFd, parts: &[IoSlice], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors for one packet"));
    }
    rustix::net::sendmsg(socket, parts, &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive(socket: impl AsFd) -> io::Result<Packet> {
    let length = match rustix::net::recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC) {
        // A peer that closed with input unread is reported once, ahead of the packets that it had sent.
        Err(rustix::io::Errno::CONNRESET) => return receive(socket.as_fd()),
        peeked => peeked?.1,
    };
    receive_up_to(socket, length)
}

pub fn receive_up_to(socket: impl AsFd, length: usize) -> io::Result<Packet> {
    let mut packet = Packet { bytes: vec![0; length], descriptors: Vec::new() };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        let buffers = &mut [IoSliceMut::new(&mut packet.bytes)];
        match rustix::net::recvmsg(&socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(rustix::io::Errno::CONNRESET) => {}
            received => break received?,
        }
    };
    packet.bytes.truncate(received.bytes);
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            packet.descriptors.extend(descriptors);
        }
    }
    Ok(packet)
}

/// The daemon's end of a packet socket.
pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        super::sys::watch(socket).map(Self)
    }

    pub fn connect(path: &Path) -> io::Result<Self> {
        Self::new(open(path, SocketType::SEQPACKET, |socket, address| rustix::net::connect(socket, address))?)
    }

    pub async fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| send(socket, &[IoSlice::new(bytes)], descriptors)).await
    }

    pub async fn receive(&self) -> io::Result<Packet> {
        self.0.async_io(Interest::READABLE, |socket| receive(socket)).await
    }

    /// Tells the peer that nothing more will come, even if a child that is being forked holds a copy of the socket.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
    }
}
