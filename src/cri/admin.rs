//! belay's own service, which the commands for a person call.

use std::sync::Arc;

use tonic::Request;

use super::{Reply, reply};
use crate::base::admin::admin_server::Admin;
use crate::base::admin::*;
use crate::host::blocking;
use crate::pod::Pods;

pub struct Service {
    pub pods: Arc<Pods>,
    /// As `belay config` prints them.
    pub settings: String,
}

#[tonic::async_trait]
impl Admin for Service {
    async fn list_pods(&self, _: Request<ListPodsRequest>) -> Reply<PodList> {
        reply(PodList { pods: self.pods.overview() })
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> Reply<Explanation> {
        reply(self.pods.explain(&request.get_ref().pod)?)
    }

    async fn abandon(&self, request: Request<AbandonRequest>) -> Reply<Explanation> {
        let Explanation { pod, namesakes, .. } = self.pods.explain(&request.get_ref().pod)?;
        let sandbox = self.pods.sandbox(&pod.unwrap_or_default().id)?;
        sandbox.abandon().await?;
        reply(Explanation { namesakes, ..sandbox.explain() })
    }

    async fn audit(&self, request: Request<AuditRequest>) -> Reply<AuditReport> {
        let pods = self.pods.clone();
        reply(blocking(move || pods.audit(request.get_ref().fix)).await?)
    }

    async fn get_settings(&self, _: Request<GetSettingsRequest>) -> Reply<Settings> {
        reply(Settings { toml: self.settings.clone() })
    }
}
