//! The pods whose latest RunPodSandbox was refused before a sandbox was made, for `belay pods` and `belay explain`.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lru::LruCache;

use crate::base::api::PodSandboxMetadata;
use crate::base::error::Error;
use crate::base::lock;
use crate::lifecycle::Timeline;

const KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// kubelet tries again well within this time, for as long as it wants the pod.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

pub struct Refusals(Mutex<LruCache<PodSandboxMetadata, Arc<Timeline>>>);

impl Refusals {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(KEPT)))
    }

    pub fn note(&self, pod: &PodSandboxMetadata, error: &Error) {
        let tries = lock(&self.0).get_or_insert(key(pod), Arc::default).clone();
        tries.begin("the create of the sandbox");
        tries.end(Some(error));
    }

    pub fn forget(&self, pod: &PodSandboxMetadata) {
        lock(&self.0).pop(&key(pod));
    }

    /// Newest first, each with its tries.
    pub fn list(&self) -> Vec<(PodSandboxMetadata, Arc<Timeline>)> {
        let is_recent =
            |tries: &Timeline| tries.latest_failure().is_some_and(|last| last.since_end() < FORGOTTEN_AFTER);
        lock(&self.0)
            .iter()
            .filter(|(_, tries)| is_recent(tries))
            .map(|(pod, tries)| (pod.clone(), tries.clone()))
            .collect()
    }
}

/// The request may have been refused for these very fields, so they are cut to the longest name of Kubernetes.
fn key(pod: &PodSandboxMetadata) -> PodSandboxMetadata {
    let [name, namespace, uid] = [&pod.name, &pod.namespace, &pod.uid].map(|text| format!("{text:.253}"));
    PodSandboxMetadata { name, namespace, uid, attempt: 0 }
}
