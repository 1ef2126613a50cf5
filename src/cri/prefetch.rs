//! Fetching a pod's images before kubelet asks, since it pulls each only when its container's turn comes.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::sync::watch;
use tracing::Instrument;

use crate::base::api::AuthConfig;
use crate::base::id::Id;
use crate::base::lock;
use crate::image::{Reference, Store};
use crate::kube::{PodImages, PodRef};
use crate::pod::Sandbox;

pub struct Prefetches {
    /// `None` turns prefetching off.
    images: Option<PodImages>,
    running: Mutex<HashMap<Id, watch::Sender<OwnPulls>>>,
}

/// What kubelet's pulls for one pod have shown.
#[derive(Default)]
struct OwnPulls {
    /// By registry.
    logins: HashMap<String, AuthConfig>,
    ended: HashSet<String>,
}

/// One of kubelet's pulls. When it ends, however that is, so does the prefetch of its image.
pub struct OwnPull {
    pulls: watch::Sender<OwnPulls>,
    name: String,
}

impl Prefetches {
    pub fn new(images: Option<PodImages>) -> Self {
        Self { images, running: Mutex::default() }
    }

    /// Goes on until the sandbox begins to end.
    pub fn start(self: &Arc<Self>, sandbox: Arc<Sandbox>) {
        let Some(pod) = PodRef::of(&sandbox.record.config).filter(|_| self.images.is_some()) else { return };
        let pulls = watch::Sender::default();
        match lock(&self.running).entry(sandbox.id.clone()) {
            std::collections::hash_map::Entry::Occupied(_) => return,
            vacant => vacant.or_insert(pulls.clone()),
        };
        let (this, span) = (self.clone(), sandbox.span.clone());
        let task = async move {
            sandbox.token.run_until_cancelled(Box::pin(this.fetch_all(&pod, &sandbox.node.images, &pulls))).await;
            lock(&this.running).remove(&sandbox.id);
        };
        tokio::spawn(task.instrument(span));
    }

    pub fn note_pull(&self, sandbox: &Sandbox, image: &str, auth: Option<&AuthConfig>) -> Option<OwnPull> {
        let pulls = lock(&self.running).get(&sandbox.id)?.clone();
        let reference: Reference = image.parse().ok()?;
        pulls.send_modify(|pulls| pulls.logins.extend(auth.map(|auth| (reference.registry.clone(), auth.clone()))));
        Some(OwnPull { pulls, name: reference.to_string() })
    }

    async fn fetch_all(&self, pod: &PodRef, store: &Arc<Store>, pulls: &watch::Sender<OwnPulls>) {
        let Some(images) = &self.images else { return };
        let names = images.of(pod).await.inspect_err(|error| tracing::debug!("prefetching nothing: {error}"));
        let mut references: Vec<Reference> = names.iter().flatten().filter_map(|name| name.parse().ok()).collect();
        let mut seen = HashSet::new();
        references.retain(|reference| seen.insert(reference.to_string()));
        let until_pulled = async |reference: Reference| {
            let (name, mut updates) = (reference.to_string(), pulls.subscribe());
            tokio::select! {
                biased;
                () = async { drop(updates.wait_for(|pulls| pulls.ended.contains(&name)).await) } => {}
                () = fetch(store, reference, pulls.subscribe()) => {}
            }
        };
        join_all(references.into_iter().map(until_pulled)).await;
    }
}

/// After a failure it tries again only with a new login, which kubelet has sent for this pod and this registry.
async fn fetch(store: &Arc<Store>, reference: Reference, mut pulls: watch::Receiver<OwnPulls>) {
    loop {
        let login = pulls.borrow().logins.get(&reference.registry).cloned();
        let Err(error) = store.prefetch(reference.clone(), login.clone()).await else { return };
        tracing::debug!("prefetching {reference}: {error}");
        if pulls.wait_for(|pulls| pulls.logins.get(&reference.registry) != login.as_ref()).await.is_err() {
            return;
        }
    }
}

impl Drop for OwnPull {
    fn drop(&mut self) {
        self.pulls.send_modify(|pulls| _ = pulls.ended.insert(std::mem::take(&mut self.name)));
    }
}
