//! Moves a container's output to its log and its attachers, and their input to it.
//!
//! An attacher that reads slowly slows the container's output, and one that has stopped reading is cut off.

use std::io::{self, IoSlice, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::io::Errno;
use rustix::net::SocketFlags;

use super::log::{Log, Stream};
use super::protocol::{CHUNK, END_OF_FILE_KEY, Reply, Request};
use crate::base::error::{Context, Result};
use crate::host::{channel, resize_terminal};

/// How far an attacher may fall behind before the output waits for it. The kernel holds these bytes, and only while it
/// lags.
const BACKLOG: usize = 8 << 20;
/// How long the output waits for an attacher that takes nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A socket polls as writable only once it is three quarters empty, which would take a slow reader for a stopped one.
const SEND_RETRY_MS: u16 = 2;
/// Once the container is dead, only a process outside it can be holding its pipes open.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Our ends of the container's stdio.
pub struct Ends {
    pub stdin: Option<OwnedFd>,
    /// Indexed by [`Stream`].
    pub output: [Option<OwnedFd>; 2],
    pub terminal: Option<OwnedFd>,
    /// The container's end of the terminal. While we hold it, the output does not end when the container closes its
    /// stdio, as systemd does before it writes to `/dev/console`.
    pub terminal_peer: Option<OwnedFd>,
}

pub struct Relay {
    ends: Ends,
    stdin_once: bool,
    /// Input that the container has not taken yet. While there is some, no more is read.
    unwritten: Vec<u8>,
    closing_stdin: bool,
    log: Log,
    listener: OwnedFd,
    clients: Vec<Client>,
    buffer: Vec<u8>,
}

pub struct RelayThread {
    thread: JoinHandle<()>,
    /// Carries the exit code, as one byte.
    exit: PipeWriter,
}

impl RelayThread {
    /// Has the relay copy the last of the output, and pass the exit code on to the attachers.
    pub fn tell_exit(&self, code: i32) {
        let _ = (&self.exit).write_all(&[code as u8]);
    }

    pub fn join(self) {
        let _ = self.thread.join();
    }
}

struct Client {
    socket: OwnedFd,
    attached: bool,
    writes_stdin: bool,
    gone: bool,
    /// A packet that the socket had no room for, and since when. While there is one, no output is read.
    unsent: Option<(Vec<u8>, Instant)>,
}

#[derive(Clone, Copy)]
enum Source {
    Output(Stream),
    Stdin,
    Client(usize),
    Listener,
    Exit,
}

impl Relay {
    pub fn new(ends: Ends, stdin_once: bool, log: Log, listener: OwnedFd) -> Result<Self> {
        for end in ends.output.iter().chain([&ends.stdin]).flatten() {
            rustix::io::ioctl_fionbio(end, true)?;
        }
        let unwritten = Vec::new();
        let clients = Vec::new();
        let buffer = Vec::with_capacity(CHUNK);
        Ok(Self { ends, stdin_once, unwritten, closing_stdin: false, log, listener, clients, buffer })
    }

    pub fn spawn(self) -> Result<RelayThread> {
        let (exit_reader, exit) = io::pipe()?;
        let thread = std::thread::Builder::new().name("belay-relay".into()).spawn(move || self.run(exit_reader));
        Ok(RelayThread { thread: thread.context("starting the monitor's relay thread")?, exit })
    }

    fn run(mut self, mut exit: PipeReader) {
        loop {
            let timeout = if self.is_held_up() { SEND_RETRY_MS.into() } else { PollTimeout::NONE };
            for source in wait_for(&self.sources(exit.as_fd()), timeout) {
                match source {
                    Source::Output(_) if self.is_held_up() => {}
                    Source::Output(stream) => self.copy_output(stream),
                    Source::Stdin => self.write_stdin(),
                    Source::Client(index) => self.serve(index),
                    Source::Listener => self.accept(),
                    Source::Exit => {
                        let mut code = [0];
                        if exit.read_exact(&mut code).is_ok() {
                            self.finish(code[0]);
                        }
                        return;
                    }
                }
            }
            self.clients.iter_mut().for_each(Client::send_again);
            self.drop_gone_clients();
        }
    }

    fn is_held_up(&self) -> bool {
        self.clients.iter().any(|client| client.unsent.is_some())
    }

    fn finish(mut self, code: u8) {
        self.ends.terminal_peer = None;
        // The exit waits for nobody, so each attacher gets room for what is left in the pipes.
        for client in &mut self.clients {
            client.make_room(2 * BACKLOG);
            client.send_again();
        }
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && self.ends.output.iter().any(Option::is_some)
        {
            for source in wait_for(&self.outputs().collect::<Vec<_>>(), left.as_millis() as u16) {
                if let Source::Output(stream) = source {
                    self.copy_output(stream);
                }
            }
        }
        self.log.finish(Stream::Stdout);
        self.log.finish(Stream::Stderr);
        broadcast(&mut self.clients, &Reply::Exited(code));
    }

    fn outputs(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>, PollFlags)> {
        let open = |stream| {
            Some((Source::Output(stream), self.ends.output[stream as usize].as_ref()?.as_fd(), PollFlags::POLLIN))
        };
        [Stream::Stdout, Stream::Stderr].into_iter().filter_map(open)
    }

    fn sources<'a>(&'a self, exit: BorrowedFd<'a>) -> Vec<(Source, BorrowedFd<'a>, PollFlags)> {
        let is_backed_up = !self.unwritten.is_empty();
        let mut sources: Vec<_> = self.outputs().filter(|_| !self.is_held_up()).collect();
        sources.push((Source::Listener, self.listener.as_fd(), PollFlags::POLLIN));
        sources.extend(
            self.ends.stdin.iter().filter(|_| is_backed_up).map(|fd| (Source::Stdin, fd.as_fd(), PollFlags::POLLOUT)),
        );
        let heard = self.clients.iter().enumerate().filter(|(_, client)| !(client.writes_stdin && is_backed_up));
        sources.extend(heard.map(|(index, client)| (Source::Client(index), client.socket.as_fd(), PollFlags::POLLIN)));
        sources.push((Source::Exit, exit, PollFlags::POLLIN));
        sources
    }

    fn copy_output(&mut self, stream: Stream) {
        let Some(end) = &self.ends.output[stream as usize] else { return };
        self.buffer.clear();
        match rustix::io::read(end, rustix::buffer::spare_capacity(&mut self.buffer)) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            // A terminal ends with EIO.
            Ok(0) | Err(_) => {
                self.ends.output[stream as usize] = None;
                self.log.finish(stream);
            }
            Ok(_) => {
                self.log.write(stream, &self.buffer);
                let reply = match stream {
                    Stream::Stdout => Reply::Stdout(&self.buffer),
                    Stream::Stderr => Reply::Stderr(&self.buffer),
                };
                broadcast(&mut self.clients, &reply);
            }
        }
    }

    fn write_stdin(&mut self) {
        match self.ends.stdin.as_ref().map(|stdin| rustix::io::write(stdin, &self.unwritten)) {
            Some(Ok(length)) => drop(self.unwritten.drain(..length)),
            Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            Some(Err(_)) | None => self.unwritten.clear(),
        }
        if self.closing_stdin && self.unwritten.is_empty() {
            self.ends.stdin = None;
        }
    }

    fn accept(&mut self) {
        if let Ok(socket) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            self.clients.push(Client { socket, attached: false, writes_stdin: false, gone: false, unsent: None });
        }
    }

    fn serve(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let packet = match channel::receive(&client.socket) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            received => received.unwrap_or_default(),
        };
        match Request::decode(&packet.bytes) {
            Some(Request::ReopenLog) => match self.log.reopen() {
                Ok(()) => client.send(&Reply::Done),
                Err(error) => client.send(&Reply::Failed(error.message.as_bytes())),
            },
            Some(Request::Attach { stdin }) => {
                client.make_room(BACKLOG);
                (client.attached, client.writes_stdin) = (true, stdin);
                client.send(&Reply::Done);
            }
            Some(Request::Stdin(data)) if client.writes_stdin && !self.closing_stdin => {
                self.unwritten.extend_from_slice(data);
                self.write_stdin();
            }
            Some(Request::Stdin(_)) => {}
            Some(Request::CloseStdin) => self.end_input_of(index),
            Some(Request::Resize { width, height }) => {
                self.ends.terminal.iter().for_each(|terminal| resize_terminal(terminal, width, height));
            }
            None => client.gone = true,
        }
    }

    /// The container's stdin stays open for the next attacher, unless it was asked for once only.
    fn end_input_of(&mut self, index: usize) {
        if std::mem::take(&mut self.clients[index].writes_stdin) && self.stdin_once && !self.closing_stdin {
            self.closing_stdin = true;
            self.unwritten.extend(self.ends.terminal.as_ref().map(|_| END_OF_FILE_KEY));
            self.write_stdin();
        }
    }

    fn drop_gone_clients(&mut self) {
        while let Some(index) = self.clients.iter().position(|client| client.gone) {
            self.end_input_of(index);
            self.clients.swap_remove(index);
        }
    }
}

impl Client {
    fn make_room(&self, bytes: usize) {
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&self.socket, bytes);
    }

    fn send(&mut self, reply: &Reply) {
        // Only after the exit can there be a packet before this one, and nothing may follow a gap.
        self.gone |= self.unsent.is_some();
        let parts = reply.encode();
        if !self.try_send(&parts) {
            self.unsent = Some((parts.concat(), Instant::now()));
        }
    }

    fn send_again(&mut self) {
        let Some((packet, since)) = self.unsent.take() else { return };
        if !self.try_send(&[&packet, &[]]) {
            self.gone = since.elapsed() > STALL_TIMEOUT;
            self.unsent = Some((packet, since));
        }
    }

    /// False if it is worth another try.
    fn try_send(&mut self, parts: &[&[u8]; 2]) -> bool {
        match (!self.gone).then(|| channel::send(&self.socket, &parts.map(IoSlice::new), &[])) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return false,
            sent => self.gone = !matches!(sent, Some(Ok(_))),
        }
        true
    }
}

fn broadcast(clients: &mut [Client], reply: &Reply) {
    clients.iter_mut().filter(|client| client.attached).for_each(|client| client.send(reply));
}

fn wait_for(sources: &[(Source, BorrowedFd, PollFlags)], timeout: impl Into<PollTimeout>) -> Vec<Source> {
    let mut polled: Vec<_> = sources.iter().map(|&(_, fd, events)| PollFd::new(fd, events)).collect();
    // An interrupted poll finds nothing ready, and is simply repeated.
    let _ = poll(&mut polled, timeout);
    sources.iter().zip(polled).filter(|(_, polled)| polled.any() == Some(true)).map(|(source, _)| source.0).collect()
}
