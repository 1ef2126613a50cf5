//! belay's own service, which the commands for a person call.

mod audit;
mod containers;
mod explain;
mod images;

use std::sync::Arc;

use tonic::{Request, Streaming};

pub use self::containers::container_statuses;
pub use self::explain::{ShownPhase, describe_deferred_del, explain};
use super::{Reply, reply};
use crate::base::admin::admin_server::Admin;
use crate::base::admin::*;
use crate::base::error::Kind;
use crate::host::blocking;
use crate::pod::{Pods, Sandbox};

pub struct Service {
    pub pods: Arc<Pods>,
    /// As `belay config` prints them.
    pub settings: String,
}

#[tonic::async_trait]
impl Admin for Service {
    async fn list_pods(&self, _: Request<ListPodsRequest>) -> Reply<PodList> {
        reply(PodList { pods: explain::overview(&self.pods) })
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> Reply<Explanation> {
        let wanted = &request.get_ref().pod;
        let found = explain::find(&self.pods, wanted);
        // A refusal is newer than any sandbox of that pod, and matters more than one that holds nothing.
        let holds_nothing =
            |sandbox: &Sandbox| matches!(sandbox.read(ShownPhase::of), ShownPhase::Stopped | ShownPhase::Gone);
        if found.as_ref().map_or_else(|error| error.kind == Kind::NotFound, |(sandbox, _)| holds_nothing(sandbox))
            && let Some(refusal) = explain::explain_refusal(&self.pods, wanted)
        {
            return reply(refusal);
        }
        let (sandbox, namesakes) = found?;
        reply(Explanation { namesakes, ..explain(&sandbox) })
    }

    async fn abandon(&self, request: Request<AbandonRequest>) -> Reply<Explanation> {
        let (sandbox, namesakes) = explain::find(&self.pods, &request.get_ref().pod)?;
        self.pods.abandon(&sandbox).await?;
        reply(Explanation { namesakes, ..explain(&sandbox) })
    }

    async fn audit(&self, request: Request<AuditRequest>) -> Reply<AuditReport> {
        let pods = self.pods.clone();
        reply(blocking(move || audit::audit(&pods, request.get_ref().fix)).await?)
    }

    async fn list_pulls(&self, _: Request<ListPullsRequest>) -> Reply<PullList> {
        reply(images::pull_list(self.pods.node.images.pulls()))
    }

    async fn discard_pulls(&self, _: Request<DiscardPullsRequest>) -> Reply<PullList> {
        reply(images::pull_list(self.pods.node.images.discard_stopped_pulls().await?))
    }

    type ImportStream = images::Reports;

    async fn import(&self, requests: Request<Streaming<ImportRequest>>) -> Reply<Self::ImportStream> {
        reply(images::import(self.pods.node.images.clone(), requests.into_inner()))
    }

    async fn get_settings(&self, _: Request<GetSettingsRequest>) -> Reply<Settings> {
        reply(Settings { toml: self.settings.clone() })
    }

    async fn get_findings(&self, _: Request<GetFindingsRequest>) -> Reply<Findings> {
        let node = &self.pods.node;
        let sandboxes = self.pods.sandboxes("");
        let pods_without_plugin =
            blocking(move || Ok(sandboxes.iter().filter_map(|one| without_plugin(one)).collect()));
        reply(Findings {
            oci_runtime: node.runtime.call.path.display().to_string(),
            monitor: node.monitor.display().to_string(),
            plugin_error: node.cni.plugin_health().err().map(|error| error.message),
            nri_plugins: node.nri.connected().iter().map(ToString::to_string).collect(),
            nri_problems: node.nri.problems(),
            pods_without_plugin: pods_without_plugin.await?,
        })
    }
}

/// Names a running pod whose DEL would find a plugin missing. Blocks.
fn without_plugin(sandbox: &Sandbox) -> Option<String> {
    let saved = &sandbox.record.attachment.as_ref().filter(|_| sandbox.ensure_ready().is_ok())?.network;
    let missing = Vec::from_iter(saved.program_names().filter(|name| sandbox.node.cni.is_uninstalled(saved, name)));
    (!missing.is_empty()).then(|| format!("{} ({})", sandbox.name(), missing.join(", ")))
}
