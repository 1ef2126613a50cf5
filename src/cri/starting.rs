//! One rule for every call that kubelet makes while it starts a pod: on proof that the pod is no longer wanted, the call
//! ends with `Aborted`. While it is slow, an Event on the pod says what it waits for.

use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use tracing::Instrument;

use super::{Service, about_pod, validate};
use crate::base::api::*;
use crate::base::error::{Error, Kind, Result};
use crate::base::id::Id;
use crate::base::metrics;
use crate::container::Container;
use crate::format_err;
use crate::kube::{PodRef, Reason};
use crate::lifecycle::{Cause, Phase};
use crate::pod::sandbox::Action;
use crate::pod::{Sandbox, Unwanted};

pub(super) const CREATE_OF_SANDBOX: &str = "create of the sandbox";

impl Service {
    /// Returns the image's id.
    pub(super) async fn pull(&self, request: PullImageRequest) -> Result<String> {
        let PullImageRequest { image, auth, sandbox_config } = request;
        let spec = image.unwrap_or_default();
        let span = about_pod(sandbox_config.as_ref());
        let config = sandbox_config.unwrap_or_default();
        let sandbox = config.metadata.as_ref().and_then(|pod| self.pods.newest_sandbox_of(pod));
        let sandbox = sandbox.filter(|sandbox| sandbox.phase() == Phase::Ready);
        // All handlers share the images. A pod keeps its handler even if the settings have dropped it.
        if sandbox.as_ref().is_none_or(|sandbox| sandbox.record.handler_name() != spec.runtime_handler) {
            self.pods.node.handlers.find(&spec.runtime_handler)?;
        }
        let _noted =
            sandbox.as_ref().and_then(|sandbox| self.prefetches.note_pull(sandbox, &spec.image, auth.as_ref()));
        let action = Action::Pull(spec.image.clone());
        // Dropping this caller's wait ends the pull too, unless another caller still waits for it.
        let pull = metrics::pull(self.pods.node.images.pull(&spec.image, auth));
        let pull = |unwanted| cancel_on(unwanted, &config, &action, pull);
        Ok(self.in_sandbox(sandbox.as_deref(), &config, &action, pull).instrument(span).await?.id.clone())
    }

    pub(super) async fn create(&self, request: CreateContainerRequest) -> Result<Id> {
        let CreateContainerRequest { pod_sandbox_id, config, sandbox_config } = request;
        let name = config.as_ref().and_then(|config| config.metadata.clone()).unwrap_or_default().name;
        let config = validate::container(config);
        // A bad config is reported before a missing sandbox.
        let sandbox = &self.pods.sandbox(&pod_sandbox_id).map_err(|error| config.clone().err().unwrap_or(error))?;
        let pod_now = sandbox_config.as_ref();
        let create = |unwanted| async move { self.pods.create_container(sandbox, pod_now, config?, unwanted).await };
        self.in_sandbox(Some(sandbox), pod_now.unwrap_or(&sandbox.record.config), &Action::Create(name), create).await
    }

    pub(super) async fn start(&self, container: &Container) -> Result<()> {
        let sandbox = self.pods.sandbox(&container.record.sandbox)?;
        let action = Action::Start(container.record.metadata.name.clone());
        let start = |unwanted| self.pods.start_container(&sandbox, container, unwanted);
        self.in_sandbox(Some(&sandbox), &sandbox.record.config, &action, start).await
    }

    /// A hook that is given up is killed, and reported as a success. After a failure kubelet would stop this container by
    /// itself, ahead of the pod's others and with the spec's grace period in place of the deletion's.
    pub(super) async fn run_post_start(
        &self,
        container: &Arc<Container>,
        command: Vec<String>,
    ) -> Result<ExecSyncResponse> {
        let sandbox = self.pods.sandbox(&container.record.sandbox)?;
        let config = &sandbox.record.config;
        let action = Action::PostStart(container.record.metadata.name.clone());
        let proof = OnceLock::new();
        let run = |unwanted: Unwanted| {
            let unwanted = unwanted.map(|cause| *proof.get_or_init(|| cause));
            cancel_on(unwanted, config, &action, container.exec_sync(command, None))
        };
        let outcome = self.in_sandbox(Some(&sandbox), config, &action, run).instrument(container.span.clone()).await;
        if proof.get().is_some() { Ok(ExecSyncResponse::default()) } else { outcome }
    }

    /// Also lists the call for `belay pods` and `belay explain`.
    async fn in_sandbox<T, F: Future<Output = Result<T>>>(
        &self,
        sandbox: Option<&Sandbox>,
        config: &PodSandboxConfig,
        action: &Action,
        call: impl FnOnce(Unwanted) -> F,
    ) -> Result<T> {
        let waits_for = || {
            let what = sandbox.map_or_else(|| action.to_string(), |sandbox| sandbox.describe(action));
            match action {
                Action::Pull(image) if let Some(pull) = self.pods.node.images.running_pull(image) => {
                    format!("the {what}: {pull}")
                }
                _ => format!("the {what}"),
            }
        };
        let call = self.abort_if_pod_deleted(config, Some(action), waits_for, call);
        match sandbox {
            Some(sandbox) => sandbox.calls.track(action, call).await,
            None => call.await,
        }
    }

    /// `call` must end once the future that it is given resolves. The sandbox's create has no `action`.
    pub(super) async fn abort_if_pod_deleted<T, F: Future<Output = Result<T>>>(
        &self,
        config: &PodSandboxConfig,
        action: Option<&Action>,
        waits_for: impl Fn() -> String,
        call: impl FnOnce(Unwanted) -> F,
    ) -> Result<T> {
        let Some(pod) = PodRef::of(config) else { return call(std::future::pending().boxed().shared()).await };
        // The pod's first abort has had its Event, which says more than this one would.
        let refuse = |cause| aborted(config, &action.map_or(CREATE_OF_SANDBOX.into(), Action::to_string), cause);
        let unwanted = self.deletions.admit(&pod, action).await.map_err(refuse)?;
        let outcome = self.reporting_if_slow(&pod, waits_for, call(unwanted)).await;
        if let Some(error) = outcome.as_ref().err().filter(|error| error.kind == Kind::Aborted) {
            self.events.post(&pod, Reason::Aborted, &error.message);
        }
        outcome
    }
}

/// For work that frees what it holds when it is dropped.
async fn cancel_on<T>(
    unwanted: impl Future<Output = Cause>,
    config: &PodSandboxConfig,
    action: &Action,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        outcome = work => outcome,
        cause = unwanted => Err(aborted(config, &action.to_string(), cause)),
    }
}

fn aborted(config: &PodSandboxConfig, action: &str, cause: Cause) -> Error {
    let PodSandboxMetadata { namespace, name, .. } = config.metadata.clone().unwrap_or_default();
    let error = format_err!(Aborted, "{action} for {namespace}/{name} aborted: {cause}");
    tracing::warn!("{error}");
    error
}
