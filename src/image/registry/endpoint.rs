//! The distribution API of one host, for one repository and one caller's login.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use hyper::header::{ACCEPT, HeaderValue, RANGE};
use hyper::{Method, StatusCode};
use tokio::sync::Mutex;
use url::Url;

use super::blob::BlobBody;
use super::hosts::{self, authority};
use super::http::{Authorization, Failure, Http, Request, Response};
use super::login::{self, Access, Challenge, Secret};
use super::token::TokenRequest;
use crate::base::error::{Kind, Result};
use crate::base::lock;
use crate::format_err;
use crate::image::digest::Digest;
use crate::image::manifest::{LARGEST_DOCUMENT, MEDIA_TYPES};
use crate::image::reference::Reference;

pub struct Endpoint {
    pub http: Http,
    reference: Reference,
    access: Access,
    /// The answer to the last challenge. Locked during a login, so that parallel requests make only one.
    authorization: Mutex<Option<Authorization>>,
    /// Where the host has redirected a blob to, which is often a signed URL that expires.
    locations: std::sync::Mutex<HashMap<Digest, Url>>,
}

impl Endpoint {
    pub fn new(http: Http, reference: Reference, access: Access) -> Self {
        Self { http, reference, access, authorization: Mutex::default(), locations: Default::default() }
    }

    /// A manifest or a config, whole.
    pub async fn document(&self, path: &str) -> Result<Bytes> {
        let mut retries = self.http.retries();
        loop {
            let fetch = async { self.http.body(self.request(Method::GET, path, None).await?, LARGEST_DOCUMENT).await };
            match fetch.await {
                Ok(body) => return Ok(body.into()),
                Err(failure) => retries.wait(failure).await?,
            }
        }
    }

    /// The digest of a manifest, if the host tells it at the first try without sending the manifest.
    pub async fn peek(&self, path: &str) -> Result<Option<Digest>> {
        match self.request(Method::HEAD, path, None).await {
            Ok(response) => {
                Ok(response.headers.get("docker-content-digest").and_then(|digest| digest.to_str().ok()?.parse().ok()))
            }
            Err(Failure { error, .. }) if error.kind == Kind::TimedOut => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Asks whether this caller could download a blob.
    pub async fn confirm(&self, blob: &Digest) -> Result<()> {
        let mut retries = self.http.retries();
        while let Err(failure) = self.request(Method::HEAD, &format!("blobs/{blob}"), None).await {
            retries.wait(failure).await?;
        }
        Ok(())
    }

    /// One try at a range of a blob of `size` bytes.
    pub async fn blob(&self, blob: &Digest, size: u64, wanted: Range<u64>) -> Result<BlobBody<'_>, Failure> {
        let range = match wanted {
            Range { start, end } if end < size => Some(format!("bytes={start}-{}", end - 1)),
            Range { start: 0, .. } => None,
            Range { start, .. } => Some(format!("bytes={start}-")),
        };
        let location = lock(&self.locations).get(blob).cloned();
        if let Some(location) = location {
            let request = self.prepare(Method::GET, location, "*/*", range.clone()).await;
            match async { self.http.accept(self.http.send(&request).await?).await }.await {
                Ok(response) => return Ok(BlobBody::new(&self.http, response, size, wanted)?),
                Err(failure) => {
                    lock(&self.locations).remove(blob);
                    if failure.error.kind == Kind::TimedOut {
                        return Err(failure);
                    }
                }
            }
        }
        let path = format!("blobs/{blob}");
        let response = self.request(Method::GET, &path, range).await?;
        if response.url != self.url(&path) {
            lock(&self.locations).insert(blob.clone(), response.url.clone());
        }
        Ok(BlobBody::new(&self.http, response, size, wanted)?)
    }

    async fn prepare(&self, method: Method, url: Url, accept: &'static str, range: Option<String>) -> Request {
        let mut request = Request::new(method, url);
        request.headers.insert(ACCEPT, HeaderValue::from_static(accept));
        request.headers.extend(range.and_then(|range| Some((RANGE, range.try_into().ok()?))));
        request.authorization = self.authorization.lock().await.clone();
        request
    }

    /// Logs in when challenged, which happens again whenever a token has expired.
    async fn request(&self, method: Method, path: &str, range: Option<String>) -> Result<Response, Failure> {
        let accept = if path.starts_with("manifests/") { MEDIA_TYPES } else { "*/*" };
        let mut request = self.prepare(method, self.url(path), accept, range).await;
        let mut response = self.http.send(&request).await?;
        if let Some(challenge) = challenge_in(&response).filter(|_| self.http.is_home(&response.url)) {
            let mut current = self.authorization.lock().await;
            if *current == request.authorization {
                *current = Some(self.answer(challenge, &response.url).await?);
            }
            request.authorization = current.clone();
            drop(current);
            // The host may just have turned out to be plain.
            request.url = self.url(path);
            response = self.http.send(&request).await?;
        }
        // A registry that we were redirected to gets no login, but may want a token even for a public image.
        if let Some(challenge @ Challenge::Bearer { .. }) = challenge_in(&response)
            && !self.http.is_home(&response.url)
        {
            request.authorization = Some(self.answer(challenge, &response.url).await?);
            request.url = response.url;
            response = self.http.send(&request).await?;
        }
        // A registry that asks for logins may say of a private image that there is none.
        let is_denied = matches!(response.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
            || (response.status == StatusCode::NOT_FOUND && request.authorization.is_some());
        let who = self.who(&response.url);
        self.http.accept(response).await.map_err(|failure| if is_denied { failure.within(who) } else { failure })
    }

    pub(super) fn url(&self, path: &str) -> Url {
        let mut url = self.http.root().clone();
        url.set_path(&format!("{}/{}/{path}", url.path().trim_end_matches('/'), self.reference.repository));
        // A host that serves several registries tells them apart by this.
        if !hosts::is_registry_itself(&url, &self.reference.registry) {
            url.query_pairs_mut().append_pair("ns", &self.reference.registry);
        }
        url
    }

    async fn answer(&self, challenge: Challenge, challenger: &Url) -> Result<Authorization, Failure> {
        let is_home = self.http.is_home(challenger);
        let secret = match &self.access {
            Access::Login(secret) if is_home => Some(secret),
            _ => None,
        };
        let who = self.who(challenger);
        let value = match (challenge, secret) {
            (_, Some(Secret::RegistryToken(header))) => header.clone(),
            (Challenge::Basic, Some(Secret::Password { user, password })) => login::basic(user, password)?,
            (Challenge::Basic, _) => {
                return Err(format_err!(Denied, "{who}: access refused: a login with a password is needed").into());
            }
            (Challenge::Bearer { realm: None, .. }, _) => {
                return Err(format_err!(Denied, "the registry asks for a token and names no token service").into());
            }
            (Challenge::Bearer { realm: Some(realm), service, scope }, _) => {
                let name = authority(&realm);
                let is_downgrade = realm.scheme() == "http" && !self.http.host.allows_plain();
                if is_downgrade && secret.is_some() {
                    return Err(format_err!(Denied, "will not send the login to {name} over plain HTTP").into());
                }
                // Some registries name no scope, or one that leaves out the repository.
                let needed = format!("repository:{}:pull", self.reference.repository);
                let scopes = scope.iter().flat_map(|scope| scope.split_whitespace()).chain([&*needed]).collect();
                let request =
                    TokenRequest { realm, service, scopes, secret, is_the_hosts_own: is_home && !is_downgrade };
                let doing = format!("asking {name} for a token {who}");
                request.send(&self.http).await.map_err(|failure| failure.within(doing))?
            }
        };
        Ok(Authorization { to: challenger.clone(), value })
    }

    /// For an error from `url`.
    fn who(&self, url: &Url) -> &'static str {
        match (&self.access, self.http.is_home(url)) {
            (Access::Login(_), true) => "with the given login",
            (Access::Login(_), false) => "without the login, which does not follow a redirect to another host",
            (Access::Withheld, true) => "without the login, which a mirror gets only with forward_login = true",
            _ => "without a login",
        }
    }
}

fn challenge_in(response: &Response) -> Option<Challenge> {
    Challenge::find(&response.headers).filter(|_| response.status == StatusCode::UNAUTHORIZED)
}
