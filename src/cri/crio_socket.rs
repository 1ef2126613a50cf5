//! CRI-O's socket. cadvisor asks there for the names of containers, and kubeadm and crictl look there for a runtime when
//! they are told of none. So it speaks both cadvisor's HTTP and CRI.
//!
//! kubeadm refuses to choose between two sockets that answer. So until a kubelet uses belay, the socket exists only while
//! no other runtime answers.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::base::error::Result;
use crate::base::lock;
use crate::host::blocking;
use crate::host::socket::BorrowedSocket;
use crate::pod::Pods;
use crate::{cadvisor, ensure};

/// The other places where kubeadm and crictl look.
const OTHER_RUNTIMES: [&str; 2] = ["/run/containerd/containerd.sock", "/run/cri-dockerd.sock"];
const HTTP2_PREFACE: &[u8] = b"PR";
const PAUSE: Duration = Duration::from_secs(1);

/// A CRI client's connection, and a token to keep for as long as that lasts.
pub type Client = (UnixStream, Option<Arc<i32>>);

pub struct CrioSocket {
    /// `None` if it is turned off.
    path: Option<PathBuf>,
    pods: Arc<Pods>,
    to_cri: mpsc::Sender<Client>,
    /// The pids of the CRI clients that are connected here.
    cri_clients: Mutex<Vec<Weak<i32>>>,
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    is_claimed: bool,
    has_warned: bool,
    open: Option<(BorrowedSocket, AbortOnDropHandle<()>)>,
}

impl CrioSocket {
    pub async fn start(
        path: Option<PathBuf>,
        pods: Arc<Pods>,
        is_claimed: bool,
    ) -> (Arc<Self>, mpsc::Receiver<Client>) {
        let (to_cri, clients) = mpsc::channel(1);
        let state = State { is_claimed, ..Default::default() }.into();
        let socket = Arc::new(Self { path, pods, to_cri, cri_clients: Mutex::default(), state });
        if !socket.update().await {
            let socket = socket.clone();
            tokio::spawn(async move {
                while socket.pods.closing.run_until_cancelled(tokio::time::sleep(PAUSE)).await.is_some()
                    && !socket.update().await
                {}
            });
        }
        (socket, clients)
    }

    /// A kubelet uses belay.
    pub async fn claim(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.state.lock().await.is_claimed, true) {
            self.update().await;
        }
    }

    pub async fn close(&self) {
        self.state.lock().await.open = None;
    }

    /// Opens or closes the socket, and says whether it now stays as it is.
    async fn update(self: &Arc<Self>) -> bool {
        let Some(path) = self.path.clone() else { return true };
        let mut state = self.state.lock().await;
        if self.pods.closing.is_cancelled() {
            return true;
        }
        if !state.is_claimed
            && blocking(|| Ok(OTHER_RUNTIMES.map(Path::new).into_iter().any(answers))).await == Ok(true)
        {
            state.open = None;
        } else if state.open.is_none() {
            match self.open(path).await {
                Ok(open) => state.open = Some(open),
                Err(_) if std::mem::replace(&mut state.has_warned, true) => {}
                Err(error) => warn!("kubelet's /metrics/cadvisor will not name belay's pods: {error}"),
            }
        }
        state.is_claimed && state.open.is_some()
    }

    async fn open(self: &Arc<Self>, path: PathBuf) -> Result<(BorrowedSocket, AbortOnDropHandle<()>)> {
        let listen = move || {
            ensure!(!answers(&path), AlreadyExists, "another program is already serving {}", path.display());
            BorrowedSocket::listen(&path)
        };
        let (socket, listener) = blocking(listen).await?;
        Ok((socket, AbortOnDropHandle::new(tokio::spawn(self.clone().accept(UnixListener::from_std(listener)?)))))
    }

    async fn accept(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => drop(tokio::spawn(self.clone().serve(connection))),
                // Out of descriptors, accepting fails at once, again and again.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn serve(self: Arc<Self>, connection: UnixStream) {
        let mut start = [0; HTTP2_PREFACE.len()];
        let peek = || Ok(rustix::net::recv(&connection, &mut start, RecvFlags::PEEK)?.0);
        let Ok(length @ 1..) = connection.async_io(Interest::READABLE, peek).await else { return };
        let pid = connection.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0);
        let is_cri = HTTP2_PREFACE.starts_with(&start[..length]);
        let token = Arc::new(pid);
        let is_cri_client = {
            let mut clients = lock(&self.cri_clients);
            clients.retain(|client| client.strong_count() > 0);
            clients.extend(is_cri.then(|| Arc::downgrade(&token)));
            clients.iter().any(|client| client.upgrade().is_some_and(|client| client == token))
        };
        if is_cri {
            let _ = self.to_cri.send((connection, Some(token))).await;
        } else {
            cadvisor::serve(connection, self.pods.clone(), is_cri_client).await;
        }
    }
}

/// Blocks.
fn answers(socket: &Path) -> bool {
    std::os::unix::net::UnixStream::connect(socket).is_ok()
}
