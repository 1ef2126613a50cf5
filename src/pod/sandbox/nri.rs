//! What NRI plugins are told of a sandbox.

use std::sync::Arc;

use futures_util::future::{OptionFuture, try_join_all};
use tokio_util::sync::CancellationToken;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use crate::base::api::{LinuxContainerResources, PodSandboxMetadata};
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::host::namespace::Namespace;
use crate::lifecycle::Timeline;
use crate::nri::api::{LinuxNamespace, LinuxPodSandbox, LinuxResources, PodSandbox};
use crate::nri::{Description, Event, Round, Subject};
use crate::pod::mailbox::PodSize;

impl SandboxResources {
    /// The containers' own teardowns may not have come to their StopContainer yet. No plugin hears one twice.
    pub(super) fn notify_plugins_of_stop(&self) -> Option<impl Future<Output = Result<()>> + use<>> {
        let (sandbox, stop) = (self.sandbox.clone(), self.sandbox.nri_round(Event::StopPodSandbox)?);
        let nri = &sandbox.node.nri;
        let containers =
            Vec::from_iter(self.teardown.containers.iter().filter_map(|one| nri.round(Event::StopContainer, one)));
        Some(async move {
            let unseen = Timeline::default();
            try_join_all(containers.into_iter().map(|round| round.notify(&unseen))).await?;
            stop.notify(&sandbox.timeline).await
        })
    }
}

impl Sandbox {
    pub(super) fn nri_round(self: &Arc<Self>, event: Event) -> Option<Round> {
        self.node.nri.round(event, self)
    }

    pub(super) fn notify_plugins<'a>(
        self: &'a Arc<Self>,
        event: Event,
    ) -> Option<impl Future<Output = Result<()>> + 'a> {
        Some(self.nri_round(event)?.notify(&self.timeline))
    }

    pub(super) async fn ask_plugins_about(self: &Arc<Self>, size: &PodSize) -> Result<()> {
        let ask = |round: Round| round.update_pod(to_nri(&size.overhead), to_nri(&size.resources));
        self.timeline.end_after(OptionFuture::from(self.nri_round(Event::UpdatePodSandbox).map(ask))).await
    }
}

impl Subject for Sandbox {
    fn id(&self) -> &Id {
        &self.id
    }

    fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    fn token(&self) -> &CancellationToken {
        &self.token
    }

    fn aborted(&self) -> Error {
        self.not_ready()
    }

    fn describe(&self) -> Description {
        let (config, PodSandboxMetadata { name, uid, namespace, .. }) = (&self.record.config, self.metadata().clone());
        let at_start =
            config.linux.clone().map(|linux| PodSize { overhead: linux.overhead, resources: linux.resources });
        let size = self.read(|snapshot| snapshot.resources.as_deref().cloned()).or(at_start).unwrap_or_default();
        let pins = self.pins().into_iter().filter(|(namespace, _)| namespace.is_pinned_in(&self.dir()));
        let namespaces = pins.map(|(namespace, path)| LinuxNamespace {
            r#type: if namespace == Namespace::Net { "network" } else { namespace.name() }.into(),
            path: path.display().to_string(),
        });
        Description::Pod(Box::new(PodSandbox {
            id: self.id.to_string(),
            name,
            uid,
            namespace,
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
            runtime_handler: self.record.handler_name().into(),
            pid: self.pid().unwrap_or(0) as u32,
            ips: self.addresses_as_text(),
            linux: Some(LinuxPodSandbox {
                pod_overhead: to_nri(&size.overhead),
                pod_resources: to_nri(&size.resources),
                cgroup_parent: config.cgroup_parent().into(),
                cgroups_path: self.own_cgroup(self.parent()).oci_path(&self.id).display().to_string(),
                namespaces: namespaces.collect(),
                resources: Some(LinuxResources::default()),
            }),
        }))
    }
}

fn to_nri(resources: &Option<LinuxContainerResources>) -> Option<LinuxResources> {
    resources.as_ref().map(Into::into)
}
