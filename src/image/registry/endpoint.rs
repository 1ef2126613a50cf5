//! The distribution API of one host, for one repository and one caller's login.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_RANGE, HeaderMap, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::{Mutex, mpsc};

use super::hosts::{self, authority};
use super::http::{Backoff, Failure, Http, Request, refusal};
use super::login::{self, Challenge, Secret};
use crate::base::error::{Kind, Result};
use crate::error;
use crate::image::digest::Digest;
use crate::image::manifest::{Descriptor, LARGEST_DOCUMENT, MEDIA_TYPES};
use crate::image::reference::Reference;

/// A download that gets this much further has earned a fresh set of retries.
const REAL_PROGRESS: u64 = 256 << 10;

pub struct Endpoint {
    pub http: Http,
    reference: Reference,
    secret: Option<Secret>,
    /// The answer to the last challenge. Locked during a login, so that parallel requests make only one.
    authorization: Mutex<Option<HeaderValue>>,
    received: Arc<AtomicU64>,
}

impl Endpoint {
    pub fn new(http: Http, reference: Reference, secret: Option<Secret>, received: Arc<AtomicU64>) -> Self {
        Self { http, reference, secret, authorization: Mutex::default(), received }
    }

    /// A manifest or a config, whole.
    pub async fn document(&self, path: &str) -> Result<Vec<u8>> {
        let mut backoff = Backoff::default();
        loop {
            let fetch = async { self.http.body(self.request(Method::GET, path, 0).await?, LARGEST_DOCUMENT).await };
            match fetch.await {
                Ok(body) => return Ok(body),
                Err(failure) => backoff.wait(failure).await?,
            }
        }
    }

    /// The digest of a manifest, if the host tells it at the first try without sending the manifest.
    pub async fn peek(&self, path: &str) -> Result<Option<Digest>> {
        match self.request(Method::HEAD, path, 0).await {
            Ok(response) => Ok(response
                .headers()
                .get("docker-content-digest")
                .and_then(|digest| digest.to_str().ok()?.parse().ok())),
            Err(Failure { error, .. }) if error.kind == Kind::TimedOut => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Asks whether this caller could download a blob.
    pub async fn confirm(&self, blob: &Descriptor) -> Result<()> {
        let mut backoff = Backoff::default();
        while let Err(failure) = self.request(Method::HEAD, &format!("blobs/{}", blob.digest), 0).await {
            backoff.wait(failure).await?;
        }
        Ok(())
    }

    /// Sends exactly `blob.size` bytes to `sink`, resuming after a break. It ends early if the sink closes.
    pub async fn stream(&self, blob: &Descriptor, sink: mpsc::Sender<Bytes>) -> Result<()> {
        let (mut backoff, mut sent, mut mark) = (Backoff::default(), 0, 0);
        while let Err(failure) = self.stream_rest(blob, &mut sent, &sink).await {
            if sent >= mark + REAL_PROGRESS {
                (backoff, mark) = (Backoff::default(), sent);
            }
            backoff.wait(failure).await?;
        }
        Ok(())
    }

    async fn stream_rest(&self, blob: &Descriptor, sent: &mut u64, sink: &mpsc::Sender<Bytes>) -> Result<(), Failure> {
        let size = blob.size;
        let wrong_size =
            |actual: &str| error!(Invalid, "wrong size: the manifest says {size} bytes, but it has {actual}");
        let mut response = self.request(Method::GET, &format!("blobs/{}", blob.digest), *sent).await?;
        let mut position = range_start(&response, *sent)?;
        let total = response.content_length().map(|length| length.saturating_add(position));
        if let Some(total) = total.filter(|&total| total != size && response.status() == StatusCode::OK) {
            return Err(wrong_size(&total.to_string()).into());
        }
        loop {
            let chunk = match self.http.chunk(&mut response).await {
                Ok(None) | Err(_) if *sent == size => return Ok(()),
                Ok(None) => return Err(Failure::passing(error!(Unavailable, "cut off after {sent} of {size} bytes"))),
                Ok(Some(chunk)) => chunk,
                Err(failure) => return Err(failure),
            };
            position += chunk.len() as u64;
            if position > size {
                return Err(wrong_size("more").into());
            }
            // A server that ignores Range starts again with what we have.
            if let Some(fresh @ 1..) = position.checked_sub(*sent) {
                if sink.send(chunk.slice(chunk.len() - fresh as usize..)).await.is_err() {
                    return Ok(());
                }
                self.received.fetch_add(fresh, Relaxed);
                *sent = position;
            }
        }
    }

    /// Logs in when challenged, which happens again whenever a token has expired.
    async fn request(&self, method: Method, path: &str, offset: u64) -> Result<Response, Failure> {
        let send = |url: Url, authorization: Option<HeaderValue>| {
            let accept = if path.starts_with("manifests/") { MEDIA_TYPES } else { "*/*" };
            let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(accept))]);
            headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
            let range = HeaderValue::try_from(format!("bytes={offset}-")).ok().filter(|_| offset > 0);
            headers.extend(range.map(|range| (RANGE, range)));
            self.http.send(Request { method: method.clone(), url, headers, form: Vec::new() })
        };
        let challenge_in = |response: &Response| {
            Challenge::find(response.headers()).filter(|_| response.status() == StatusCode::UNAUTHORIZED)
        };
        let used = self.authorization.lock().await.clone();
        let mut response = send(self.url(path), used.clone()).await?;
        if let Some(challenge) = challenge_in(&response).filter(|_| self.http.is_home(response.url())) {
            let mut current = self.authorization.lock().await;
            if *current == used {
                *current = Some(self.answer(challenge, response.url(), self.secret.as_ref()).await?);
            }
            let fresh = current.clone();
            drop(current);
            response = send(self.url(path), fresh).await?;
        }
        // A registry that we were redirected to gets no login, but may want a token even for a public image.
        if let Some(challenge @ Challenge::Bearer { .. }) = challenge_in(&response)
            && !self.http.is_home(response.url())
        {
            let token = self.answer(challenge, response.url(), None).await?;
            response = send(response.url().clone(), Some(token)).await?;
        }
        let is_denied = matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let who = who(self.secret.as_ref().filter(|_| self.http.is_home(response.url())));
        self.http.accept(response).await.map_err(|failure| if is_denied { failure.within(who) } else { failure })
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.http.host.url.clone();
        url.set_path(&format!("{}/{}/{path}", url.path().trim_end_matches('/'), self.reference.repository));
        // A host that serves several registries tells them apart by this.
        let (host, registry) = (authority(&url), &*self.reference.registry);
        if host != registry && host != hosts::usual_server(registry) {
            url.query_pairs_mut().append_pair("ns", &self.reference.registry);
        }
        url
    }

    async fn answer(
        &self,
        challenge: Challenge,
        challenger: &Url,
        secret: Option<&Secret>,
    ) -> Result<HeaderValue, Failure> {
        let (realm, service, scope) = match (challenge, secret) {
            (_, Some(Secret::RegistryToken(header))) | (Challenge::Basic, Some(Secret::Password(header))) => {
                return Ok(header.clone());
            }
            (Challenge::Basic, _) => {
                return Err(error!(Denied, "access refused: a login with a password is needed").into());
            }
            (Challenge::Bearer { realm, service, scope }, _) => (realm, service, scope),
        };
        let realm = realm.ok_or_else(|| error!(Denied, "the registry asks for a token and names no token service"))?;
        if secret.is_some() && challenger.scheme() == "https" && realm.scheme() != "https" {
            return Err(error!(Denied, "will not send the login to {} over plain HTTP", authority(&realm)).into());
        }
        let scope = scope.unwrap_or_else(|| format!("repository:{}:pull", self.reference.repository));
        let doing = format!("asking {} for a token {}", authority(&realm), who(secret));
        self.fetch_token(realm, service, scope, secret).await.map_err(|failure| failure.within(doing))
    }

    async fn fetch_token(
        &self,
        url: Url,
        service: Option<String>,
        scope: String,
        secret: Option<&Secret>,
    ) -> Result<HeaderValue, Failure> {
        #[derive(Default, Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let mut request = Request { method: Method::GET, url, headers: HeaderMap::new(), form: Vec::new() };
        let service = service.map(|service| ("service", service));
        if let Some(Secret::IdentityToken(token)) = secret {
            let fields =
                [("grant_type", "refresh_token"), ("client_id", "belay"), ("refresh_token", token), ("scope", &scope)];
            request.method = Method::POST;
            request.form = fields.map(|(key, value)| (key, value.to_owned())).into_iter().chain(service).collect();
        } else {
            let scopes = scope.split_whitespace().map(|scope| ("scope", scope));
            request.url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes);
        }
        if let Some(Secret::Password(header)) = secret {
            request.headers.insert(AUTHORIZATION, header.clone());
        }
        // Nothing of the body goes into an error: it may echo the login. OAuth 2 refuses a token with status 400.
        let response = self.http.send(request).await?;
        if response.status() == StatusCode::BAD_REQUEST {
            return Err(error!(Denied, "access refused ({})", response.status()).into());
        }
        refusal(&response).map_or(Ok(()), Err)?;
        let grant: Grant = serde_json::from_slice(&self.http.body(response, 1 << 20).await?).unwrap_or_default();
        let token = [grant.token, grant.access_token].into_iter().flatten().find(|token| !token.is_empty());
        Ok(login::header("Bearer", &token.ok_or_else(|| error!(Denied, "the answer holds no token"))?)?)
    }
}

fn who(secret: Option<&Secret>) -> &'static str {
    if secret.is_some() { "with the given login" } else { "without a login" }
}

/// Where in the blob a response begins.
fn range_start(response: &Response, wanted: u64) -> Result<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok(0);
    }
    let range = response.headers().get(CONTENT_RANGE).and_then(|value| value.to_str().ok());
    let start = range.and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
    start
        .filter(|&start| start <= wanted)
        .ok_or_else(|| error!(Invalid, "answered with a range that was not asked for"))
}
