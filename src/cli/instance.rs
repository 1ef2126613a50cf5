//! One daemon to a root, a state directory and a socket.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;
use crate::host::socket::DYING_TIME;

/// Locks `file` on behalf of `what`. A POSIX lock belongs to the process, so unlike `flock` no child can inherit it.
pub fn lock(file: &Path, what: &Path) -> Result<File> {
    fs::make_dir(file.parent().unwrap_or(file), 0o711)?;
    let lock =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(file).context(file.display())?;
    let deadline = Instant::now() + DYING_TIME;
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
