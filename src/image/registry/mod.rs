//! A repository as one caller sees it: its mirrors in order, then the registry itself.

mod blob;
mod connect;
mod documents;
mod endpoint;
pub mod hosts;
mod http;
mod login;
mod proxy;
mod rate_limits;
mod tls;
mod token;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;

pub use self::blob::BlobBody;
pub use self::connect::Network;
pub use self::documents::SharedDocument;
pub use self::endpoint::Endpoint;
use self::http::Http;
pub use self::http::{Failure, Retries};
use self::login::{Access, Login};
use super::Settings;
use super::digest::Digest;
use super::manifest::{Descriptor, Document, LARGEST_DOCUMENT};
use super::reference::{Reference, Version};
use super::workers::FILES;
use crate::base::api::AuthConfig;
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::lock;
use crate::{ensure, format_err};

pub struct Repository {
    pub reference: Reference,
    /// Each with whether it was found to be down.
    endpoints: Vec<(Arc<Endpoint>, AtomicBool)>,
    documents: Mutex<Vec<Arc<SharedDocument>>>,
}

pub enum Resolved<T> {
    Stored(T),
    New(Document),
}

impl Repository {
    pub async fn open(
        reference: Reference,
        auth: Option<AuthConfig>,
        settings: &Settings,
        network: &Arc<Network>,
        is_prefetch: bool,
    ) -> Result<Self> {
        let login = Login::new(auth.unwrap_or_default(), &reference.registry)?;
        let dirs = settings.registry_config_dirs.clone();
        let registry = reference.registry.clone();
        let hosts = FILES.run(move || hosts::load(&dirs, &registry)).await?;
        let endpoints = hosts.into_iter().flat_map(hosts::Host::with_each_identity).map(|host| {
            let access = login.as_ref().map_or(Access::Anonymous, |login| login.for_host(&host, &reference.registry));
            let http = Http::new(host, network.clone(), settings.stall_timeout, is_prefetch);
            (Arc::new(Endpoint::new(http, reference.clone(), access)), AtomicBool::new(false))
        });
        Ok(Self { endpoints: endpoints.collect(), reference, documents: Mutex::default() })
    }

    /// What the reference names. Docker Hub counts each fetch of a manifest as a pull. So for one that `was_pulled`
    /// before, or that another pull has fetched, this caller asks only for its digest, which also proves its access.
    pub async fn resolve<T>(
        &self,
        was_pulled: bool,
        stored: &impl Fn(&Digest) -> Option<T>,
    ) -> Result<(Digest, Resolved<T>)> {
        let version = &self.reference.version;
        let pinned = if let Version::Digest(digest) = version { Some(digest) } else { None };
        let digest_of = |body: &[u8]| match pinned {
            None => Ok(Digest::of(body)),
            Some(digest) => digest.verify(body).map(|()| digest.clone()),
        };
        self.first_success(pinned.is_none(), |endpoint| async move {
            let path = format!("manifests/{version}");
            let mut named = if was_pulled { endpoint.peek(&path).await? } else { None };
            if let Some(digest) = named.clone().filter(|named| pinned.is_none_or(|pinned| pinned == named))
                && let Some(image) = stored(&digest)
            {
                return Ok((digest, Resolved::Stored(image)));
            }
            let (mut body, is_own) = self.share(&endpoint, &path, pinned).await?;
            if !is_own && named.is_none() {
                named = endpoint.peek(&path).await?;
            }
            if !is_own && named != Some(digest_of(&body)?) {
                body = endpoint.document(&path).await?;
            }
            let digest = digest_of(&body)?;
            let document = Document::parse(&body)?;
            let resolved = stored(&digest).map_or(Resolved::New(document), Resolved::Stored);
            Ok((digest, resolved))
        })
        .await
    }

    /// A verified document from `manifests` or `blobs`, for a caller that has resolved a name in this repository.
    pub async fn fetch(&self, collection: &str, wanted: &Descriptor) -> Result<Bytes> {
        if wanted.size > LARGEST_DOCUMENT {
            return Err(http::too_large(LARGEST_DOCUMENT));
        }
        self.with_any_host(|endpoint| async move {
            let path = format!("{collection}/{}", wanted.digest);
            let (body, _) = self.share(&endpoint, &path, Some(&wanted.digest)).await?;
            let size = wanted.size;
            let actual = body.len() as u64;
            ensure!(actual == size, Invalid, "wrong size: the manifest says {size} bytes, but it has {actual}");
            Ok(body)
        })
        .await
    }

    /// Also says whether it was this caller who fetched it.
    async fn share(&self, endpoint: &Arc<Endpoint>, path: &str, digest: Option<&Digest>) -> Result<(Bytes, bool)> {
        let fetch = || {
            let (endpoint, path, digest) = (endpoint.clone(), path.to_owned(), digest.cloned());
            async move {
                let body = endpoint.document(&path).await?;
                digest.map_or(Ok(()), |digest| digest.verify(&body)).map(|()| body)
            }
        };
        let http = &endpoint.http;
        let fetched = http.network.documents.get(&endpoint.url(path), http.is_prefetch, fetch).await?;
        lock(&self.documents).push(fetched.handle);
        Ok((fetched.body, fetched.is_own))
    }

    /// Other pulls share these for as long as they are held.
    pub fn documents(&self) -> Vec<Arc<SharedDocument>> {
        lock(&self.documents).clone()
    }

    pub async fn with_any_host<T, F>(&self, attempt: impl Fn(Arc<Endpoint>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.first_success(false, attempt).await
    }

    /// The error tells what each host said, and has the kind of the answer that says most about the image.
    async fn first_success<T, F>(&self, resolving: bool, attempt: impl Fn(Arc<Endpoint>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut candidates: Vec<_> = self.endpoints.iter().collect();
        candidates.retain(|(one, _)| if resolving { one.http.host.resolves } else { one.http.host.pulls });
        // A dead mirror costs its timeout once a pull, not once a layer.
        candidates.sort_by_cached_key(|(_, is_down)| is_down.load(Relaxed));
        let mut so_far: Option<Error> = None;
        for (endpoint, is_down) in candidates {
            let error = match attempt(endpoint.clone()).await {
                Ok(value) => {
                    so_far.inspect(|error| tracing::info!("fell back to another host after {error}"));
                    return Ok(value);
                }
                // The fault is this machine's, and another host cannot help.
                Err(error) if matches!(error.kind, Kind::Other | Kind::Exhausted | Kind::Aborted) => return Err(error),
                Err(error) => error.within(hosts::authority(endpoint.http.root())),
            };
            is_down.store(matches!(error.kind, Kind::Unavailable | Kind::TimedOut), Relaxed);
            so_far = Some(match so_far {
                Some(earlier) => {
                    let kind = std::cmp::max_by_key(earlier.kind, error.kind, significance);
                    Error::new(kind, format!("{earlier}; {error}"))
                }
                None => error,
            });
        }
        let needed = if resolving { "resolve" } else { "pull" };
        Err(so_far.unwrap_or_else(|| format_err!(Precondition, "no host in hosts.toml has the capability {needed}")))
    }
}

/// Reads each registry's directory as a pull would, with its certificates, and says how it went. Blocks.
pub fn check_config(config_dirs: &[PathBuf]) -> Result<Vec<Result<()>>> {
    let check = |(registry, dir): (String, PathBuf)| {
        let mut hosts = hosts::load_from(&dir, &registry)?.into_iter().flat_map(hosts::Host::with_each_identity);
        hosts.try_for_each(|host| tls::Config::load(&host.tls, false).map(drop).context(dir.display()))
    };
    Ok(hosts::configured(config_dirs)?.into_iter().map(check).collect())
}

/// An image that was found and refused outranks an answer about it, which outranks a host that gave none.
fn significance(kind: &Kind) -> u8 {
    match kind {
        Kind::Invalid => 3,
        Kind::NotFound | Kind::Denied => 2,
        Kind::Precondition => 1,
        _ => 0,
    }
}
