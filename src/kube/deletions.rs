//! Proof that a pod is no longer wanted, from wherever that pod came. No verdict is kept from one call to the next, since
//! a deleted pod can come back with its UID.

use std::future::pending;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use lru::LruCache;
use tokio::time::{sleep, timeout};

use super::kubeconfig::Access;
use super::manifests::Manifests;
use super::pod::{PodRef, Source};
use super::watch::Watch;
use crate::base::lock;
use crate::lifecycle::Cause;
use crate::pod::Unwanted;
use crate::pod::sandbox::Action;

/// A call that ends sooner costs the API server nothing.
const SLOW: Duration = Duration::from_secs(1);
/// How long the call that follows an abort waits for new proof before it begins.
const RECHECK: Duration = Duration::from_secs(3);
const PODS_KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub struct Deletions {
    watch: Option<Arc<Watch>>,
    manifests: Option<Manifests>,
    /// The pods whose last call found them deleted.
    aborted: Mutex<LruCache<PodRef, ()>>,
}

impl Deletions {
    pub fn new(access: Option<Access>, manifests: Option<Manifests>) -> Self {
        Self { watch: access.map(Watch::new), manifests, aborted: Mutex::new(LruCache::sparse(PODS_KEPT)) }
    }

    /// Returns a future that resolves on proof that the pod is no longer wanted, or else the cause for which the call
    /// must not begin. The sandbox's create has no `action`.
    ///
    /// After an abort kubelet goes on to the pod's next container, which must not start without the one before it.
    pub async fn admit(self: &Arc<Self>, pod: &PodRef, action: Option<&Action>) -> Result<Unwanted, Cause> {
        // A container that has started always gets its hook.
        let follows_abort = !matches!(action, Some(Action::PostStart(_))) && lock(&self.aborted).pop(pod).is_some();
        let delay = if follows_abort { Duration::ZERO } else { SLOW };
        let unwanted = self.clone().wait_for_deletion(pod.clone(), action.cloned(), delay).boxed().shared();
        if follows_abort && let Ok(cause) = timeout(RECHECK, unwanted.clone()).await {
            return Err(cause);
        }
        Ok(unwanted)
    }

    async fn wait_for_deletion(self: Arc<Self>, pod: PodRef, action: Option<Action>, delay: Duration) -> Cause {
        let cause = match (&pod.source, &self.watch, &self.manifests) {
            (Source::ApiServer, Some(watch), _) => {
                sleep(delay).await;
                watch.wait_for_deletion(&pod).await;
                Cause::PodDeleted
            }
            // A static pod's mirror has another UID, and deleting the mirror stops nothing.
            (Source::File(_), _, Some(manifests)) => manifests.wait_for_withdrawal(&pod, action, delay).await,
            _ => pending().await,
        };
        // A manifest that has dropped an image says nothing about the pod's other calls.
        if cause != Cause::ManifestChanged {
            lock(&self.aborted).put(pod, ());
        }
        cause
    }
}
