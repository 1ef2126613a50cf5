//! Opens a connection for a URL: the name lookup, TCP, a proxy's tunnel and TLS.

use std::fmt::{self, Display};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_openssl::SslStream;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::{self, Connected, HttpConnector};
use hyper_util::client::proxy::matcher::Intercept;
use tokio::sync::{OnceCell, OwnedSemaphorePermit};
use tower::{Service, ServiceExt, service_fn};
use url::Url;

use super::documents::Documents;
use super::hosts::{Host, Verify, is_loopback};
use super::proxy::Proxies;
use super::rate_limits::RateLimits;
use super::tls;
use crate::base::connect::{is_socks5, tunnel};
use crate::base::error::{Context as _, Error, Kind, Result};
use crate::format_err;
use crate::image::single_flight::SingleFlight;
use crate::image::workers::{FILES, LOOKUPS, Workers};

const KEEPALIVE: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// For a host that may be plain, since some plain servers leave a TLS hello unanswered.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// What the requests of all pulls share.
pub struct Network {
    pub(super) documents: Documents,
    pub(super) rate_limits: RateLimits,
    workers: Arc<Workers>,
    proxies: Proxies,
    /// A name whose server is silent takes one thread, however many pulls ask for it.
    lookups: SingleFlight<String, Result<Vec<SocketAddr>>>,
}

impl Network {
    pub fn new(workers: Arc<Workers>) -> Self {
        let (documents, rate_limits, lookups) = Default::default();
        Self { documents, rate_limits, workers, proxies: Proxies::from_env(), lookups }
    }

    pub fn proxy_for(&self, uri: &Uri) -> Option<Intercept> {
        self.proxies.choose(uri)
    }

    /// The words that an error about `url` begins with, if that goes through a proxy.
    pub fn through_proxy(&self, url: &Url) -> Option<String> {
        let proxy = self.proxy_for(&url.origin().ascii_serialization().parse().ok()?)?;
        Some(format!("through the proxy {}", proxy.uri().authority()?))
    }

    async fn look_up(self: Arc<Self>, name: Name) -> io::Result<std::vec::IntoIter<SocketAddr>> {
        let key = name.as_str().to_owned();
        let look_up = LOOKUPS.run(move || Ok((name.as_str(), 0).to_socket_addrs()?.collect()));
        let (addresses, _) = self.lookups.join_or_start(key, look_up);
        addresses.await.map(Vec::into_iter).map_err(|error| io::Error::other(error.message))
    }
}

#[derive(Debug)]
pub enum ConnectError {
    /// Nothing there speaks the protocol, at least for now.
    Unreachable(Error),
    /// Neither another try nor another protocol would help.
    Refused(Error),
}

impl Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unreachable(error) | Self::Refused(error)) = self;
        error.fmt(f)
    }
}

impl std::error::Error for ConnectError {}

fn unreachable(problem: impl Into<Error>) -> ConnectError {
    ConnectError::Unreachable(problem.into().with_kind(Kind::Unavailable))
}

/// Connects with the settings of one host, also to where that host redirects.
#[derive(Clone)]
pub struct Connector {
    network: Arc<Network>,
    host: Arc<Host>,
    /// Without and with the system's authorities, which are slow to read.
    tls: Arc<[OnceCell<tls::Config>; 2]>,
}

impl Connector {
    pub fn new(network: Arc<Network>, host: Arc<Host>) -> Self {
        Self { network, host, tls: Arc::default() }
    }

    async fn connect(self, uri: Uri) -> Result<Connection, ConnectError> {
        let permit = self.network.workers.reserve_connection().map_err(ConnectError::Refused)?;
        let proxy = self.network.proxy_for(&uri);
        let is_tls = uri.scheme_str() == Some("https");
        let (stream, is_to_proxy) = match &proxy {
            None => (self.open(&uri).await?, false),
            Some(proxy) if is_tls => (self.handshake(self.tunnel(proxy, &uri).await?, &uri).await?, false),
            Some(proxy) if is_socks5(proxy.uri()) => (self.tunnel(proxy, &uri).await?, false),
            Some(proxy) => (self.open(proxy.uri()).await?, true),
        };
        Ok(Connection { stream, is_to_proxy, _permit: permit })
    }

    async fn open(&self, uri: &Uri) -> Result<Box<dyn Stream>, ConnectError> {
        let scheme = uri.scheme_str().unwrap_or_default();
        if !matches!(scheme, "http" | "https") && !is_socks5(uri) {
            return Err(ConnectError::Refused(format_err!(Precondition, "{scheme} proxies are not supported")));
        }
        let network = self.network.clone();
        let mut tcp = HttpConnector::new_with_resolver(service_fn(move |name| network.clone().look_up(name).boxed()));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(self.host.dial_timeout);
        let stream = Box::new(tcp.oneshot(uri.clone()).boxed().await.map_err(unreachable)?);
        if scheme == "https" { self.handshake(stream, uri).await } else { Ok(stream) }
    }

    async fn tunnel(&self, proxy: &Intercept, to: &Uri) -> Result<Box<dyn Stream>, ConnectError> {
        let this = self.clone();
        let open = service_fn(move |proxy: Uri| {
            let this = this.clone();
            async move { this.open(&proxy).await }.boxed()
        });
        let opening = tunnel(open, proxy, to.clone());
        let silent = |_| unreachable(format_err!(Unavailable, "the proxy did not open a tunnel in time"));
        tokio::time::timeout(HANDSHAKE_TIMEOUT, opening).await.map_err(silent)?.map_err(|why| unreachable(&*why))
    }

    async fn handshake(&self, stream: Box<dyn Stream>, uri: &Uri) -> Result<Box<dyn Stream>, ConnectError> {
        let name = uri.host().unwrap_or_default();
        let verifies = match self.host.tls.verify {
            Verify::Always => true,
            Verify::ExceptLoopback => !is_loopback(name),
            Verify::Never => false,
        };
        let session = self.tls_config(verifies).await.and_then(|config| config.session(name, verifies));
        let stream = session.and_then(|session| SslStream::new(session, stream).context("starting TLS"));
        let mut stream = stream.map_err(ConnectError::Refused)?;
        let timeout = if self.host.plain_url.is_some() { PROBE_TIMEOUT } else { HANDSHAKE_TIMEOUT };
        let silent = |_| unreachable(format_err!(Unavailable, "the TLS handshake took over {}s", timeout.as_secs()));
        match tokio::time::timeout(timeout, Pin::new(&mut stream).connect()).await.map_err(silent)? {
            Ok(()) => Ok(Box::new(stream)),
            Err(problem) => Err(match tls::handshake_refusal(&problem, stream.ssl(), name) {
                Some(refusal) => ConnectError::Refused(refusal),
                None => unreachable(format_err!(Unavailable, "it closed the connection or does not speak TLS")),
            }),
        }
    }

    async fn tls_config(&self, verifies: bool) -> Result<&tls::Config> {
        let host = self.host.clone();
        let load = move || tls::Config::load(&host.tls, verifies).map_err(|why| why.with_kind(Kind::Invalid));
        self.tls[usize::from(verifies)].get_or_try_init(|| FILES.run(load)).await
    }
}

impl Service<Uri> for Connector {
    type Response = Connection;
    type Error = ConnectError;
    type Future = BoxFuture<'static, Result<Connection, ConnectError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ConnectError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        self.clone().connect(uri).boxed()
    }
}

trait Stream: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Stream for T {}

pub struct Connection {
    stream: Box<dyn Stream>,
    /// Requests on it must name the whole URL.
    is_to_proxy: bool,
    _permit: OwnedSemaphorePermit,
}

impl connect::Connection for Connection {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_to_proxy)
    }
}

impl Read for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, to)
    }
}

impl Write for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
