//! HTTP with one host of a registry: redirects, the stall timer, and which failures may pass.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, LOCATION, PROXY_AUTHORIZATION, USER_AGENT};
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Method, StatusCode, Uri};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::Deserialize;
use url::{Position, Url};

use super::connect::{ConnectError, Connector, Network};
use super::hosts::{Host, authority};
use super::rate_limits::{LONGEST_WAIT, retry_after};
use super::tls;
use crate::base::error::{Error, Kind, Result};
use crate::base::retry::{Backoff, jittered};
use crate::base::text::excerpt;
use crate::format_err;

const MOST_IDLE_CONNECTIONS: usize = 16;
/// A pull that joins a prefetch must not wait long for one that has stalled.
const PREFETCH_STALL_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most that is read from a connection at once, and so also the limit on an answer's headers.
const READ_BUFFER: usize = 256 << 10;
const MOST_REDIRECTS: usize = 10;
const MOST_RETRIES: u32 = 4;
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(2) };

pub struct Failure {
    pub error: Error,
    /// How long to wait at least, if another try could go better.
    retry: Option<Duration>,
}

impl Failure {
    pub fn retryable(error: Error) -> Self {
        Self { error, retry: Some(Duration::ZERO) }
    }

    pub fn within(self, doing: impl std::fmt::Display) -> Self {
        Self { error: self.error.within(doing), ..self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry: None }
    }
}

pub struct Retries {
    count: u32,
    most: u32,
}

impl Retries {
    /// Waits until the next try is due, or gives the failure back as final.
    pub async fn wait(&mut self, Failure { error, retry }: Failure) -> Result<()> {
        let Some(asked) = retry else { return Err(error) };
        if self.count == self.most {
            return Err(error.within(format_args!("gave up after {} tries", self.most + 1)));
        }
        self.count += 1;
        let pause = asked.max(jittered(BACKOFF.pause(self.count)));
        tracing::info!("trying again in {:.2}s: {error}", pause.as_secs_f64());
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

/// An Authorization header, and who asked for it.
#[derive(Clone, PartialEq)]
pub struct Authorization {
    pub to: Url,
    pub value: HeaderValue,
}

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub authorization: Option<Authorization>,
    /// URL-encoded.
    pub form: Option<String>,
    /// It goes to the host's own token service, which gets the host's configured headers too.
    pub is_to_token_service: bool,
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), authorization: None, form: None, is_to_token_service: false }
    }
}

pub struct Response {
    /// After any redirects.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
}

impl Response {
    pub fn content_length(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }
}

/// Whether a secret that is meant for one URL may go to another: the same origin, or the same name with TLS added.
fn is_same_server(meant: &Url, other: &Url) -> bool {
    let is_upgrade = meant.scheme() == "http" && other.scheme() == "https" && meant.host() == other.host();
    meant.origin() == other.origin() || is_upgrade
}

/// Lives for one pull, so an idle daemon holds no connection. It speaks only HTTP/1.1, so each request has a TCP
/// connection and a window of its own.
pub struct Http {
    pub host: Arc<Host>,
    pub is_prefetch: bool,
    pub(super) network: Arc<Network>,
    client: Client<Connector, Full<Bytes>>,
    stall_timeout: Duration,
    has_answered: AtomicBool,
    /// TLS was tried in vain, and the host's plain URL is in use.
    is_plain: AtomicBool,
}

impl Http {
    /// A timeout of zero is none.
    pub fn new(host: Host, network: Arc<Network>, stall_timeout: Duration, is_prefetch: bool) -> Self {
        let host = Arc::new(host);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MOST_IDLE_CONNECTIONS)
            .http1_max_buf_size(READ_BUFFER)
            .build(Connector::new(network.clone(), host.clone()));
        let stall_timeout = if stall_timeout.is_zero() { Duration::MAX } else { stall_timeout };
        let stall_timeout = if is_prefetch { stall_timeout.min(PREFETCH_STALL_TIMEOUT) } else { stall_timeout };
        Self { host, is_prefetch, network, client, stall_timeout, has_answered: false.into(), is_plain: false.into() }
    }

    /// A prefetch leaves every retry to the pull that follows it.
    pub fn retries(&self) -> Retries {
        Retries { count: 0, most: if self.is_prefetch { 0 } else { MOST_RETRIES } }
    }

    pub fn is_rate_limited(&self) -> bool {
        self.network.rate_limits.has_refused_lately(self.root())
    }

    /// The root of the API.
    pub fn root(&self) -> &Url {
        self.host.plain_url.as_ref().filter(|_| self.is_plain.load(Relaxed)).unwrap_or(&self.host.url)
    }

    /// Whether this is the host itself, rather than one that it has redirected to.
    pub fn is_home(&self, url: &Url) -> bool {
        is_same_server(self.root(), url)
    }

    /// Follows redirects.
    pub async fn send(&self, request: &Request) -> Result<Response, Failure> {
        let mut url = request.url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let limits = &self.network.rate_limits;
            if self.is_prefetch && limits.has_refused_lately(&url) {
                return Err(format_err!(Unavailable, "{} limits its requests", authority(&url)).into());
            }
            limits.wait(&url).await;
            let response = self.send_to(url, request).await?;
            self.note_rate_limit(&response);
            let location = response.headers.get(LOCATION).filter(|_| response.status.is_redirection());
            let Some(location) = location else { return Ok(response) };
            let target = response.url.join(&String::from_utf8_lossy(location.as_bytes())).ok();
            let target = target.filter(|target| matches!(target.scheme(), "http" | "https"));
            url = target
                .ok_or_else(|| format_err!(Invalid, "redirected to something that is not an http or https URL"))?;
        }
        Err(format_err!(Invalid, "more than {MOST_REDIRECTS} redirects").into())
    }

    fn note_rate_limit(&self, Response { url, status, headers, .. }: &Response) {
        let asked = retry_after(headers).filter(|_| may_pass(*status));
        if asked.is_some() || *status == StatusCode::TOO_MANY_REQUESTS {
            // A prefetch may have met the limit for callers with no login, which must hold up no pull.
            let pause = asked.filter(|asked| *asked <= LONGEST_WAIT && !self.is_prefetch);
            self.network.rate_limits.hold(url, pause.unwrap_or_default());
        }
    }

    async fn send_to(&self, mut url: Url, request: &Request) -> Result<Response, Failure> {
        loop {
            let sent = self.unless_stalled(self.client.request(self.encode(&url, request)?)).await;
            let problem = match sent.map_err(|error| self.naming_proxy(&url, error.into()))? {
                Ok(response) => {
                    self.has_answered.store(true, Relaxed);
                    let (head, body) = response.into_parts();
                    return Ok(Response { url, status: head.status, headers: head.headers, body });
                }
                Err(problem) => problem,
            };
            let is_unreachable = matches!(connect_error(&problem), Some(ConnectError::Unreachable(_)));
            let has_spoken_tls = self.has_answered.load(Relaxed) && !self.is_plain.load(Relaxed);
            match &self.host.plain_url {
                Some(plain) if is_unreachable && !has_spoken_tls && url.origin() == self.host.url.origin() => {
                    self.is_plain.store(true, Relaxed);
                    url = format!("{}{}", &plain[..Position::BeforePath], &url[Position::BeforePath..])
                        .parse()
                        .map_err(Error::from)?;
                }
                _ if self.is_home(&url) => return Err(self.naming_proxy(&url, self.classify(&problem))),
                _ => return Err(self.naming_proxy(&url, self.classify(&problem)).within(authority(&url))),
            }
        }
    }

    fn naming_proxy(&self, url: &Url, failure: Failure) -> Failure {
        match self.network.through_proxy(url) {
            Some(words) => failure.within(words),
            None => failure,
        }
    }

    /// The request as it goes to `url`, which may be where a redirect has led. Each secret is added only for its owner.
    fn encode(&self, url: &Url, request: &Request) -> Result<hyper::Request<Full<Bytes>>> {
        let target = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
        let uri: Uri = target.parse().map_err(|why| format_err!(Invalid, "{}: {why}", authority(url)))?;
        let is_addressee = is_same_server(&request.url, url);
        let mut headers = HeaderMap::new();
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("belay/", env!("CARGO_PKG_VERSION"))));
        if self.is_home(url) || (request.is_to_token_service && is_addressee) {
            headers.extend(self.host.headers.clone());
        }
        headers.extend(request.headers.clone());
        if let Some(authorization) = request.authorization.as_ref().filter(|one| is_same_server(&one.to, url)) {
            headers.insert(AUTHORIZATION, authorization.value.clone());
        }
        if url.scheme() == "http"
            && let Some(login) = self.network.proxy_for(&uri).and_then(|proxy| proxy.basic_auth().cloned())
        {
            headers.insert(PROXY_AUTHORIZATION, login);
        }
        let form = request.form.clone().filter(|_| is_addressee);
        if form.is_some() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        }
        let mut encoded = hyper::Request::new(Full::from(form.unwrap_or_default()));
        *encoded.method_mut() = request.method.clone();
        *encoded.uri_mut() = uri;
        *encoded.headers_mut() = headers;
        Ok(encoded)
    }

    fn classify(&self, problem: &legacy::Error) -> Failure {
        match connect_error(problem) {
            Some(ConnectError::Unreachable(error)) if self.has_answered.load(Relaxed) => {
                Failure::retryable(error.clone())
            }
            // A host that was never reached is not waited for: the next one may be there.
            Some(ConnectError::Unreachable(error) | ConnectError::Refused(error)) => error.clone().into(),
            None => match tls::refusal(problem) {
                Some(refusal) => refusal.into(),
                // The client's own text is only the name of an enum's variant.
                None => Failure::retryable(broken(problem.source().unwrap_or(problem))),
            },
        }
    }

    /// The timer runs only while we wait for the network, so a slow disk or a long unpack cannot fire it.
    async fn unless_stalled<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let stalled =
            |_| format_err!(TimedOut, "stalled: nothing was received for {}s", self.stall_timeout.as_secs_f64());
        tokio::time::timeout(self.stall_timeout, wait).await.map_err(stalled)
    }

    pub async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>, Failure> {
        while let Some(frame) = self.unless_stalled(response.body.frame()).await? {
            let frame = frame.map_err(|problem| Failure::retryable(broken(&problem).within("cut off")))?;
            if let Ok(chunk) = frame.into_data() {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    pub async fn body(&self, mut response: Response, limit: u64) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        let announced = response.content_length().unwrap_or(0);
        while announced.max(body.len() as u64) <= limit {
            match self.chunk(&mut response).await? {
                Some(chunk) => body.extend(chunk),
                None => return Ok(body),
            }
        }
        Err(too_large(limit).into())
    }

    /// Passes a success on, and turns anything else into a failure in the registry's own words.
    pub async fn accept(&self, response: Response) -> Result<Response, Failure> {
        #[derive(Deserialize)]
        struct Report {
            errors: Vec<Item>,
        }
        #[derive(Deserialize)]
        struct Item {
            message: String,
        }
        let Some(mut failure) = refusal(&response) else { return Ok(response) };
        // Without TLS, the answer may be the proxy's own.
        if response.url.scheme() == "http" {
            failure = self.naming_proxy(&response.url, failure);
        }
        let body = self.body(response, 16 << 10).await.unwrap_or_default();
        if let Some(item) =
            serde_json::from_slice(&body).ok().and_then(|report: Report| report.errors.into_iter().next())
        {
            failure.error.message += &format!(": {}", excerpt(item.message.as_bytes()));
        }
        Err(failure)
    }
}

pub fn too_large(limit: u64) -> Error {
    format_err!(Invalid, "larger than the limit of {} MiB", limit >> 20)
}

/// What a status other than success means.
pub fn refusal(response: &Response) -> Option<Failure> {
    let status = response.status;
    let asked = retry_after(&response.headers).unwrap_or_default();
    Some(match status {
        _ if status.is_success() => return None,
        StatusCode::NOT_FOUND | StatusCode::GONE => format_err!(NotFound, "not found ({status})").into(),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => format_err!(Denied, "access refused ({status})").into(),
        _ if may_pass(status) && asked > LONGEST_WAIT => {
            format_err!(Unavailable, "{status}, and it asks for a pause of {}s", asked.as_secs()).into()
        }
        _ if may_pass(status) => Failure { error: format_err!(Unavailable, "{status}"), retry: Some(asked) },
        _ => format_err!(Precondition, "unexpected answer {status}").into(),
    })
}

fn may_pass(status: StatusCode) -> bool {
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED) || matches!(status.as_u16(), 408 | 429)
}

fn connect_error(problem: &legacy::Error) -> Option<&ConnectError> {
    problem.source()?.downcast_ref()
}

fn broken(problem: &(dyn std::error::Error + 'static)) -> Error {
    tls::refusal(problem).unwrap_or_else(|| Error::from(problem).with_kind(Kind::Unavailable))
}
