//! Manifests and configs that pulls share, since registries count each fetch of a manifest as a pull. A document is
//! here for as long as a pull holds it. Whether a caller may have it is for that caller to prove.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use url::Url;

use crate::base::error::{Kind, Result};
use crate::base::lock;

#[derive(Default)]
pub struct Documents(Mutex<HashMap<Url, Weak<SharedDocument>>>);

pub struct SharedDocument {
    body: Shared<BoxFuture<'static, Result<Bytes>>>,
    is_prefetch: bool,
}

pub struct Fetched {
    pub body: Bytes,
    /// The caller's own request brought it.
    pub is_own: bool,
    pub handle: Arc<SharedDocument>,
}

impl Documents {
    pub async fn get<F>(&self, url: &Url, is_prefetch: bool, fetch: impl Fn() -> F) -> Result<Fetched>
    where
        F: Future<Output = Result<Bytes>> + Send + 'static,
    {
        let mut may_join = true;
        loop {
            let (handle, is_own) = {
                let mut table = lock(&self.0);
                let has_failed = |found: &Arc<SharedDocument>| matches!(found.body.peek(), Some(Err(_)));
                match table.get(url).and_then(Weak::upgrade).filter(|found| may_join && !has_failed(found)) {
                    Some(found) => (found, false),
                    None => {
                        let own = Arc::new(SharedDocument { body: fetch().boxed().shared(), is_prefetch });
                        table.retain(|_, document| document.strong_count() > 0);
                        table.insert(url.clone(), Arc::downgrade(&own));
                        (own, true)
                    }
                }
            };
            match handle.body.clone().await {
                Ok(body) => return Ok(Fetched { body, is_own, handle }),
                Err(error) if is_own => return Err(error),
                Err(_) if handle.is_prefetch => {}
                Err(error) if error.kind == Kind::TimedOut => return Err(error),
                // It may be the other caller's login that was refused or limited. Retries are not waited for twice.
                Err(error) => may_join = error.kind != Kind::Unavailable,
            }
        }
    }
}
