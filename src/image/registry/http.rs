//! HTTP with one host of a registry: connections, redirects, the stall timer, and which failures may pass.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, HeaderMap, LOCATION, RETRY_AFTER};
use reqwest::{Client, Method, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::hosts::{Host, authority, is_loopback};
use super::tls;
use crate::base::error::{Error, Kind, Result};
use crate::base::text::excerpt;
use crate::{error, host};

const MOST_REDIRECTS: usize = 10;
const MOST_RETRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Failure {
    pub error: Error,
    /// How long to wait at least, if another try could go better.
    retry: Option<Duration>,
}

impl Failure {
    pub fn passing(error: Error) -> Self {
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

#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Waits until the next try is due, or gives the failure back as final.
    pub async fn wait(&mut self, Failure { error, retry }: Failure) -> Result<()> {
        let Some(asked) = retry else { return Err(error) };
        if self.retries == MOST_RETRIES {
            return Err(error.within(format_args!("gave up after {} tries", MOST_RETRIES + 1)));
        }
        // The nodes of a cluster fail together, and should not come back together.
        let jitter = 1.0 + (host::now() % 1009) as f64 / 4000.0;
        let pause = (FIRST_PAUSE * (1 << self.retries)).max(asked).min(LONGEST_PAUSE).mul_f64(jitter);
        tracing::info!("trying again in {pause:.1?}: {error}");
        self.retries += 1;
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub form: Vec<(&'static str, String)>,
}

/// Lives for one pull, so an idle daemon holds no connection and no certificates.
pub struct Http {
    pub host: Host,
    stall_timeout: Duration,
    /// For plain loopback, TLS loopback, and the rest.
    clients: [OnceCell<Client>; 3],
    has_answered: AtomicBool,
    is_plain: AtomicBool,
}

impl Http {
    /// A timeout of zero is none.
    pub fn new(host: Host, stall_timeout: Duration) -> Self {
        let stall_timeout = if stall_timeout.is_zero() { Duration::MAX } else { stall_timeout };
        Self { host, stall_timeout, clients: Default::default(), has_answered: false.into(), is_plain: false.into() }
    }

    pub fn is_home(&self, url: &Url) -> bool {
        let is_plain_twin = self.is_plain.load(Relaxed) && authority(url) == authority(&self.host.url);
        url.origin() == self.host.url.origin() || is_plain_twin
    }

    /// Follows redirects itself, so that no secret follows one to another host.
    pub async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send_once(&request).await?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Ok(response) };
            let target = location.to_str().ok().and_then(|location| response.url().join(location).ok());
            request.url = target.ok_or_else(|| error!(Invalid, "redirected to something that is not a URL"))?;
            if request.url.origin() != response.url().origin() {
                request.headers.remove(AUTHORIZATION);
                request.form.clear();
            }
        }
        Err(error!(Invalid, "more than {MOST_REDIRECTS} redirects").into())
    }

    async fn send_once(&self, request: &Request) -> Result<Response, Failure> {
        let is_home = self.is_home(&request.url);
        let mut url = request.url.clone();
        loop {
            if is_home && self.is_plain.load(Relaxed) {
                let _ = url.set_scheme("http");
            }
            let mut builder = self.client(&url).await?.request(request.method.clone(), url.clone());
            if is_home {
                builder = builder.headers(self.host.headers.clone());
            }
            if !request.form.is_empty() {
                builder = builder.form(&request.form);
            }
            let problem = match self.unless_stalled(builder.headers(request.headers.clone()).send()).await? {
                Ok(response) => {
                    self.has_answered.store(true, Relaxed);
                    return Ok(response);
                }
                Err(problem) => problem,
            };
            let speaks_tls = tls::peer_speaks_tls(&problem);
            // A host that was never reached is not waited for: the next one may be there.
            let never_reached = problem.is_connect() && !self.has_answered.load(Relaxed);
            if never_reached && !speaks_tls && is_home && self.host.may_be_plain && url.scheme() == "https" {
                self.is_plain.store(true, Relaxed);
                continue;
            }
            let retry = (!never_reached && !speaks_tls && !problem.is_builder()).then_some(Duration::ZERO);
            let failure = Failure { error: unavailable(problem), retry };
            return Err(if is_home { failure } else { failure.within(authority(&url)) });
        }
    }

    /// Loopback is never proxied, and plain loopback spares itself reading the system's certificates.
    async fn client(&self, url: &Url) -> Result<&Client> {
        let (is_local, is_tls) = (is_loopback(url), url.scheme() == "https");
        let build = || {
            let (settings, dial_timeout) = (self.host.tls.clone(), self.host.dial_timeout);
            host::blocking(move || {
                let tls = tls::config(&settings, is_tls || !is_local).map_err(|why| why.with_kind(Kind::Invalid))?;
                let builder = Client::builder()
                    .tls_backend_preconfigured(tls)
                    .user_agent(concat!("belay/", env!("CARGO_PKG_VERSION")))
                    .redirect(reqwest::redirect::Policy::none())
                    .connect_timeout(dial_timeout);
                Ok(if is_local { builder.no_proxy() } else { builder }.build()?)
            })
        };
        self.clients[if is_local { usize::from(is_tls) } else { 2 }].get_or_try_init(build).await
    }

    /// The timer runs only while we wait for the network, so a slow disk or a long unpack cannot fire it.
    async fn unless_stalled<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let stalled = |_| error!(TimedOut, "stalled: nothing was received for {:?}", self.stall_timeout);
        tokio::time::timeout(self.stall_timeout, wait).await.map_err(stalled)
    }

    pub async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>, Failure> {
        let broken = |problem| Failure::passing(unavailable(problem).within("cut off"));
        self.unless_stalled(response.chunk()).await?.map_err(broken)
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
    error!(Invalid, "larger than the limit of {} MiB", limit >> 20)
}

/// What a status other than success means.
pub fn refusal(response: &Response) -> Option<Failure> {
    let status = response.status();
    let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Some(match status {
        _ if status.is_success() => return None,
        StatusCode::NOT_FOUND => error!(NotFound, "not found ({status})").into(),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => error!(Denied, "access refused ({status})").into(),
        _ if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
            Failure { error: error!(Unavailable, "{status}"), retry: Some(Duration::from_secs(asked.unwrap_or(0))) }
        }
        _ => error!(Unavailable, "unexpected answer {status}").into(),
    })
}

fn unavailable(problem: reqwest::Error) -> Error {
    Error::from(problem.without_url()).with_kind(Kind::Unavailable)
}
