//! One daemon to a root, a state directory and a socket.

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, Mode, fcntl_lock};
use rustix::io::Errno;

use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;
use crate::host::process::Process;

/// A daemon that was killed a moment ago holds its locks until it has finished dying.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Locks `file` on behalf of `what`. A POSIX lock belongs to the process, so unlike `flock` no child can inherit it.
pub fn lock(file: &Path, what: &Path) -> Result<File> {
    fs::make_dir(file.parent().unwrap_or(file), 0o711)?;
    let lock =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(file).context(file.display())?;
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => {
                ensure!(Instant::now() < deadline, AlreadyExists, "another belay is already using {}", what.display());
                std::thread::sleep(Duration::from_millis(5));
            }
            locked => return locked.map(|()| lock).context(file.display()),
        }
    }
}

/// Removes a stale socket, and refuses one that another program serves.
pub fn clear_socket(socket: &Path) -> Result<()> {
    let Some(found) = fs::if_exists(socket.symlink_metadata()).context(socket.display())? else { return Ok(()) };
    ensure!(found.file_type().is_socket(), AlreadyExists, "{} exists and is not a socket", socket.display());
    // A child that a dead daemon had just forked may still hold the socket open, so check the process that bound it.
    if let Ok(connection) = UnixStream::connect(socket) {
        let server = nix::sys::socket::getsockopt(&connection, nix::sys::socket::sockopt::PeerCredentials)?.pid();
        // Pid 0 is a process of another PID namespace.
        let is_dead = server != 0 && Process::open(server)?.is_none_or(|server| server.ends_within(TIMEOUT));
        ensure!(is_dead, AlreadyExists, "another program is already serving {}", socket.display());
    }
    fs::remove_file(socket)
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
}

/// The other program may have started since, and put its own socket there.
impl Drop for BorrowedSocket {
    fn drop(&mut self) {
        if self.path.metadata().is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
