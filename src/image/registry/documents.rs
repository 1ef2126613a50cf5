//! Manifests and configs that pulls share, since registries count each fetch of a manifest as a pull. A document is
//! here for as long as a pull holds it. Whether a caller may have it is for that caller to prove.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use url::Url;

use crate::base::error::{Kind, Result};
use crate::base::lock;

#[derive(Clone, Default)]
pub struct Documents(Arc<Mutex<BTreeMap<Url, Weak<SharedDocument>>>>);

pub struct SharedDocument {
    body: Shared<BoxFuture<'static, Result<Bytes>>>,
    is_prefetch: bool,
    url: Url,
    table: Documents,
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
                // It outlives the lock, which its drop may take.
                let found;
                let mut table = lock(&self.0);
                found = table.get(url).and_then(Weak::upgrade);
                match found.as_ref().filter(|found| may_join && !matches!(found.body.peek(), Some(Err(_)))) {
                    Some(found) => (found.clone(), false),
                    None => {
                        let body = fetch().boxed().shared();
                        let own = Arc::new(SharedDocument { body, is_prefetch, url: url.clone(), table: self.clone() });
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

impl Drop for SharedDocument {
    fn drop(&mut self) {
        let mut table = lock(&self.table.0);
        if table.get(&self.url).is_some_and(|listed| listed.strong_count() == 0) {
            table.remove(&self.url);
        }
    }
}
