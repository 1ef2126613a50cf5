//! Sandboxes as CRI shows them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Service, has_labels, stats};
use crate::base::api::*;
use crate::base::error::Result;
use crate::lifecycle::Phase;
use crate::pod::Sandbox;
use crate::pod::sandbox::Snapshot;

impl Service {
    fn select_sandboxes(&self, id: &str, labels: &BTreeMap<String, String>) -> impl Iterator<Item = Arc<Sandbox>> {
        // An id is answered from the first instant. kubelet never filters by one.
        let is_shown = move |sandbox: &Arc<Sandbox>| !id.is_empty() || sandbox.read(Snapshot::is_listed);
        self.pods
            .sandboxes(id)
            .into_iter()
            .filter(is_shown)
            .filter(|sandbox| has_labels(&sandbox.record.config.labels, labels))
    }

    pub(super) fn sandboxes(&self, filter: Option<PodSandboxFilter>) -> Vec<PodSandbox> {
        let filter = filter.unwrap_or_default();
        let summary = |sandbox: Arc<Sandbox>| {
            let config = &sandbox.record.config;
            let state = state_of(sandbox.phase()).into();
            let describe = || PodSandbox {
                id: sandbox.id.to_string(),
                metadata: config.metadata.clone(),
                state,
                created_at: sandbox.record.created_at,
                labels: config.labels.clone(),
                annotations: config.annotations.clone(),
                runtime_handler: sandbox.record.handler_name().into(),
            };
            filter.state.is_none_or(|wanted| wanted.state == state).then(describe)
        };
        self.select_sandboxes(&filter.id, &filter.label_selector).filter_map(summary).collect()
    }

    pub(super) async fn sandbox_stats(&self, filter: Option<PodSandboxStatsFilter>) -> Result<Vec<PodSandboxStats>> {
        let filter = filter.unwrap_or_default();
        let ready: Vec<_> = self
            .select_sandboxes(&filter.id, &filter.label_selector)
            .filter(|sandbox| sandbox.ensure_ready().is_ok())
            .collect();
        // All at once, since each may wait for a first measurement. The shares of the thread pool bound the work.
        try_join_all(ready.iter().map(stats::of_sandbox)).await
    }
}

/// CRI has no word for a sandbox that is being created.
fn state_of(phase: Phase) -> PodSandboxState {
    if phase == Phase::Ready { PodSandboxState::SandboxReady } else { PodSandboxState::SandboxNotready }
}

pub fn status(sandbox: &Sandbox) -> PodSandboxStatus {
    let (state, cni) = sandbox.read(|snapshot| (state_of(snapshot.phase), snapshot.cni.clone()));
    // Once the DEL is deferred, an address is the plugin's and no longer the pod's.
    let mut addresses = cni.addresses.iter().filter(|_| cni.deferred.is_none()).map(ToString::to_string);
    let ip = addresses.next().unwrap_or_default();
    let config = &sandbox.record.config;
    PodSandboxStatus {
        id: sandbox.id.to_string(),
        metadata: config.metadata.clone(),
        state: state.into(),
        created_at: sandbox.record.created_at,
        network: Some(PodSandboxNetworkStatus { ip, additional_ips: addresses.map(|ip| PodIp { ip }).collect() }),
        linux: Some(LinuxPodSandboxStatus {
            namespaces: Some(Namespace { options: config.namespace_options().cloned() }),
        }),
        labels: config.labels.clone(),
        annotations: config.annotations.clone(),
        runtime_handler: sandbox.record.handler_name().into(),
    }
}
