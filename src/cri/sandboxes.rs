//! RunPodSandbox, StopPodSandbox and RemovePodSandbox, and sandboxes as CRI shows them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::starting::CREATE_OF_SANDBOX;
use super::{Service, about_pod, has_labels, stats, validate};
use crate::base::api::*;
use crate::base::error::{Error, Result, if_found};
use crate::base::id::Id;
use crate::kube::PodRef;
use crate::lifecycle::Phase;
use crate::pod::Sandbox;
use crate::pod::sandbox::Snapshot;

impl Service {
    /// The create is aborted if its caller leaves, its id is stopped or removed, or its pod is deleted.
    pub(super) async fn run_sandbox(&self, request: RunPodSandboxRequest) -> Result<Id> {
        about_pod(request.config.as_ref());
        let pod = request.config.as_ref().and_then(|config| config.metadata.clone());
        let refuse = |error: &Error| pod.iter().for_each(|pod| self.pods.refusals.note(pod, error));
        let handler = self.pods.node.handlers.find(&request.runtime_handler).inspect_err(refuse)?;
        let config = Arc::new(validate::sandbox(request.config).inspect_err(refuse)?);
        if PodRef::of(&config).is_some() {
            self.crio_socket.claim().await;
        }
        let waits_for = || match config.metadata.as_ref().and_then(|pod| self.pods.newest_sandbox_of(pod)) {
            Some(sandbox) => sandbox.timeline.latest_action(),
            None => CREATE_OF_SANDBOX.into(),
        };
        let run = |unwanted| self.pods.run(config.clone(), handler, unwanted);
        let id = self.abort_if_pod_deleted(&config, None, waits_for, run).await?;
        self.pods.sandbox(&id).into_iter().for_each(|sandbox| self.prefetches.start(sandbox));
        Ok(id)
    }

    /// An unknown sandbox holds nothing, so for that this is OK.
    pub(super) async fn stop_sandbox(&self, id: &str) -> Result<()> {
        let Some(sandbox) = if_found(self.pods.sandbox(id))? else { return Ok(()) };
        let stop = self.pods.stop(&sandbox);
        let Some(pod) = PodRef::of(&sandbox.record.config) else { return stop.await };
        self.reporting_if_slow(&pod, || sandbox.timeline.latest_action(), stop).await
    }

    pub(super) async fn remove_sandbox(&self, id: &str) -> Result<()> {
        let Some(sandbox) = if_found(self.pods.sandbox(id))? else { return Ok(()) };
        self.pods.remove(&sandbox).await
    }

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
        // All at once, since each may wait for a first measurement. The quotas of the thread pool bound the work.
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
