//! The NRI socket. containerd and CRI-O use the same path, so belay serves it only while nobody else does.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{Nri, session};
use crate::base::error::Result;
use crate::base::lock;
use crate::ensure;
use crate::host::fs;
use crate::host::socket::{BorrowedSocket, is_bound};

const CHECK_EVERY: Duration = Duration::from_secs(2);

impl Nri {
    /// Takes the socket now if it is free. The future serves until `exiting` fires, and then removes the socket.
    pub fn serve(self: Arc<Self>, exiting: CancellationToken) -> impl Future<Output = ()> {
        let mut open = self.open();
        let serve = async move {
            let mut sessions = JoinSet::new();
            let mut checks = interval_at(Instant::now() + CHECK_EVERY, CHECK_EVERY);
            while self.settings.socket.is_some() {
                tokio::select! {
                    Some(accepted) = async { Some(open.as_ref()?.1.accept().await) } => match accepted {
                        Ok((socket, _)) => drop(sessions.spawn(session::run(self.clone(), socket))),
                        // Out of descriptors, accepting fails at once, again and again.
                        Err(_) => sleep(Duration::from_millis(100)).await,
                    },
                    Some(_) = sessions.join_next() => {}
                    _ = checks.tick() => if !open.as_ref().is_some_and(|(socket, _)| socket.is_in_place()) {
                        drop(open);
                        open = self.open();
                        // Plugins that came while the node's real runtime was restarting belong to that one.
                        if open.is_none() && lock(&self.registry).subjects.is_empty() {
                            sessions.abort_all();
                        }
                    },
                }
            }
        };
        async move { _ = exiting.run_until_cancelled(serve).await }
    }

    fn open(&self) -> Option<(BorrowedSocket, UnixListener)> {
        let path = self.settings.socket.as_deref()?;
        let open = listen(path);
        let error = open.as_ref().err().map(ToString::to_string);
        let before = std::mem::replace(&mut lock(&self.registry).socket_error, error.clone());
        match error {
            _ if error == before => {}
            Some(error) => warn!("NRI plugins cannot reach belay for now: {error}"),
            None => info!("serving NRI plugins on {}", path.display()),
        }
        open.ok()
    }
}

fn listen(path: &Path) -> Result<(BorrowedSocket, UnixListener)> {
    ensure!(!is_bound(path), AlreadyExists, "another program is serving {}", path.display());
    // Plugins mount the directory, so it is never replaced.
    fs::make_dir(path.parent().unwrap_or(path), 0o700)?;
    let (socket, listener) = BorrowedSocket::listen(path)?;
    Ok((socket, UnixListener::from_std(listener)?))
}
