//! The daemon's listening sockets.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Mode;

use super::fs;
use super::process::Process;
use crate::base::error::{Context, Result};
use crate::ensure;

/// A daemon that was killed a moment ago holds its locks and sockets until it has finished dying.
pub const DYING_TIME: Duration = Duration::from_secs(3);

/// Removes a stale socket, and refuses one that another program serves.
pub fn clear_socket(socket: &Path) -> Result<()> {
    let Some(found) = fs::if_exists(socket.symlink_metadata()).context(socket.display())? else { return Ok(()) };
    ensure!(found.file_type().is_socket(), AlreadyExists, "{} exists and is not a socket", socket.display());
    // A child that a dead daemon had just forked may still hold the socket open, so check the process that bound it.
    if let Ok(connection) = UnixStream::connect(socket) {
        let server = nix::sys::socket::getsockopt(&connection, nix::sys::socket::sockopt::PeerCredentials)?.pid();
        // Pid 0 is a process of another PID namespace.
        let is_dead = server != 0 && Process::open(server)?.is_none_or(|server| server.ends_within(DYING_TIME));
        ensure!(is_dead, AlreadyExists, "another program is already serving {}", socket.display());
    }
    fs::remove_file(socket)
}

/// Whether a program has a socket at this path. No connection is made, which that program would see and log.
pub fn is_bound(path: &Path) -> bool {
    let refusal = UnixDatagram::unbound().and_then(|probe| probe.connect(path)).err();
    refusal.is_none_or(|error| error.raw_os_error() == Some(nix::libc::EPROTOTYPE))
}

/// At no instant can anyone but root connect.
pub fn listen(path: &Path) -> Result<UnixListener> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

    let listen = || {
        let socket = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        // The file takes its mode from the socket.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        rustix::net::listen(&socket, 1024).map(|()| socket.into())
    };
    listen().with_context(|| format!("listening on {}", path.display()))
}

/// A socket at a path that belongs to another program if that one is installed.
pub struct BorrowedSocket {
    path: PathBuf,
    inode: u64,
    /// Keeps the inode's number from being reused.
    _listener: UnixListener,
}

impl BorrowedSocket {
    pub fn listen(path: &Path) -> Result<(Self, UnixListener)> {
        fs::make_dir(path.parent().unwrap_or(path), 0o711)?;
        clear_socket(path)?;
        let listener = listen(path)?;
        let inode = path.metadata().context(path.display())?.ino();
        Ok((Self { path: path.into(), inode, _listener: listener.try_clone()? }, listener))
    }

    /// The other program may have started since, and put its own socket there.
    pub fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|found| found.ino() == self.inode)
    }
}

impl Drop for BorrowedSocket {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
