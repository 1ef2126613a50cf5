//! The listener, and the life of one connection.

use std::convert::Infallible;
use std::future::ready;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::handshake::{self, Protocol, Refusal, Response};
use super::limits::{HANDSHAKES, HTTP_HEAD, LAST_WORD, SETUP_TIME, STOP_GRACE};
use super::tokens::Tokens;
use super::{Request, Work, command, forward, link};
use crate::base::error::{Context, Result};
use crate::format_err;
use crate::host::quota::{FileReservation, STREAM_FILES};

pub struct Server {
    address: SocketAddr,
    tokens: Tokens,
    connections: TaskTracker,
    shutdown: CancellationToken,
}

/// A request whose token was good, and whose client has been told to switch protocols.
struct Admitted {
    request: Request,
    protocol: Protocol,
    upgrade: OnUpgrade,
    files: FileReservation,
}

impl Server {
    pub async fn bind(address: SocketAddr) -> Result<Arc<Self>> {
        let listener = TcpListener::bind(address).await.with_context(|| format!("listen for streams on {address}"))?;
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let (tokens, connections, shutdown) = Default::default();
        let server = Arc::new(Self { address, tokens, connections, shutdown });
        tokio::spawn(server.shutdown.clone().run_until_cancelled_owned(server.clone().accept(listener)));
        Ok(server)
    }

    /// A URL at which one client can take up the request.
    pub fn url(&self, request: Request) -> Result<String> {
        Ok(format!("http://{}{}", self.address, self.tokens.issue(request)?))
    }

    /// Tells each client why its stream ends: a SPDY client would take a bare hang-up for success.
    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
        while let Ok(turn) = handshakes.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, peer)) => drop(self.connections.spawn(self.clone().serve(socket, peer, turn))),
                Err(error) => {
                    tracing::warn!("cannot accept a streaming connection: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, peer: SocketAddr, turn: OwnedSemaphorePermit) {
        let admitted = match self.shutdown.run_until_cancelled(self.handshake(socket)).await {
            Some(Ok(Some(admitted))) => admitted,
            Some(Err(error)) => return tracing::warn!(%peer, "refused a streaming connection: {error}"),
            Some(Ok(None)) | None => return,
        };
        drop(turn);
        let span = admitted.request.span.clone();
        if let Err(error) = self.converse(admitted).instrument(span.clone()).await {
            tracing::warn!(parent: &span, %peer, "closed a streaming connection: {error}");
        }
    }

    /// `None` if the client went without asking for anything.
    async fn handshake(&self, socket: TcpStream) -> Result<Option<Admitted>> {
        socket.set_nodelay(true)?;
        // There is no idle limit, so this is what notices a peer whose machine has gone.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60))?;

        let (decide, mut decision) = mpsc::channel(1);
        let service = service_fn(|http| {
            let (outcome, response) = match self.admit(http) {
                Ok((admitted, response)) => (Ok(admitted), response),
                Err(refusal) => (Err(format_err!(Invalid, "{}", refusal.reason)), refusal.response()),
            };
            // Either answer is the connection's last, so there is room.
            let _ = decide.try_send(outcome);
            ready(Ok::<_, Infallible>(response))
        });
        let http = http1::Builder::new().max_buf_size(HTTP_HEAD).serve_connection(TokioIo::new(socket), service);
        let served = timeout(SETUP_TIME, http.with_upgrades()).await;
        served.map_err(|_| format_err!(TimedOut, "no request within {SETUP_TIME:?}"))??;
        decision.try_recv().ok().transpose()
    }

    fn admit(&self, mut http: hyper::Request<Incoming>) -> Result<(Admitted, Response), Refusal> {
        let request = self.tokens.redeem(http.uri().path());
        let request = request.ok_or(Refusal::new(StatusCode::NOT_FOUND, "the token is unknown, used or expired"))?;
        let (protocol, response) = handshake::negotiate(http.method(), http.headers(), &request.work)?;
        // The client's socket, and an attach's socket to the monitor. Execs and forwarded ports reserve their own.
        let files = STREAM_FILES.reserve(1 + u64::from(matches!(request.work, Work::Attach(_))));
        let files = files.map_err(|error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error.message))?;
        Ok((Admitted { request, protocol, upgrade: hyper::upgrade::on(&mut http), files }, response))
    }

    async fn converse(&self, Admitted { request, protocol, upgrade, files: _files }: Admitted) -> Result<()> {
        let Request { work, stopping, .. } = request;
        // The upgraded connection begins with whatever the client sent behind its request.
        let (reader, writer, transmit) = link::open(TokioIo::new(upgrade.await?), protocol).await;

        let grace = if matches!(work, Work::PortForward(_)) { Duration::ZERO } else { STOP_GRACE };
        let interrupted = async {
            tokio::select! {
                () = stopping.then(|()| sleep(grace)) => format_err!(Aborted, "the pod was stopped"),
                () = self.shutdown.cancelled() => format_err!(Unavailable, "the container runtime is shutting down"),
            }
        };
        let interrupted = interrupted.shared();
        let conversation = async {
            match work {
                Work::Exec(exec) => command::exec(exec, reader, writer, interrupted.clone()).await,
                Work::Attach(attach) => command::attach(attach, reader, writer, interrupted.clone()).await,
                Work::PortForward(ports) => forward::serve(ports, reader, writer, interrupted.clone()).await,
            }
        };
        tokio::select! {
            outcome = conversation => outcome,
            () = transmit => Ok(()),
            () = interrupted.clone().then(|_| sleep(LAST_WORD)) => Ok(()),
        }
    }
}
