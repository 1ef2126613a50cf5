//! Containers as CRI shows them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Service, has_labels};
use crate::base::api::{self, *};
use crate::base::error::Result;
use crate::container::Container;
use crate::monitor::progress::{Exit, Progress};

impl Service {
    fn select_containers(
        &self,
        id: &str,
        sandbox: &str,
        labels: &BTreeMap<String, String>,
    ) -> impl Iterator<Item = Arc<Container>> {
        let is_wanted = move |container: &Arc<Container>| {
            container.record.sandbox.starts_with(sandbox) && has_labels(&container.record.labels, labels)
        };
        self.pods.containers(id).into_iter().filter(is_wanted)
    }

    pub(super) fn containers(&self, filter: Option<ContainerFilter>) -> Vec<api::Container> {
        let filter = filter.unwrap_or_default();
        let summary = |container: Arc<Container>| {
            let record = &container.record;
            let state = state_of(container.progress())?.into();
            let describe = || api::Container {
                id: container.id.to_string(),
                pod_sandbox_id: record.sandbox.to_string(),
                metadata: Some(record.metadata.clone()),
                image: Some(record.image.clone()),
                image_ref: record.image_ref.clone(),
                image_id: record.image_id.clone(),
                state,
                created_at: record.created_at,
                labels: record.labels.clone(),
                annotations: record.annotations.clone(),
            };
            filter.state.is_none_or(|wanted| wanted.state == state).then(describe)
        };
        self.select_containers(&filter.id, &filter.pod_sandbox_id, &filter.label_selector).filter_map(summary).collect()
    }

    pub(super) async fn containers_stats(&self, filter: Option<ContainerStatsFilter>) -> Result<Vec<ContainerStats>> {
        let filter = filter.unwrap_or_default();
        let selected = self.select_containers(&filter.id, &filter.pod_sandbox_id, &filter.label_selector);
        let mut shown: Vec<_> = selected.filter(|container| state_of(container.progress()).is_some()).collect();
        // Newest first, for a client that takes the first container of a name.
        shown.sort_by_key(|container| Reverse(container.record.created_at));
        // All at once, so that their waits for a scan overlap. The shares bound the work.
        try_join_all(shown.iter().map(Container::stats)).await
    }
}

/// A container is not shown until it is created.
fn state_of(progress: Progress) -> Option<ContainerState> {
    match progress {
        Progress::Creating => None,
        Progress::Created | Progress::Launched => Some(ContainerState::ContainerCreated),
        Progress::Running(_) => Some(ContainerState::ContainerRunning),
        Progress::Exited(_) => Some(ContainerState::ContainerExited),
    }
}

pub fn status(container: &Container) -> Result<ContainerStatus> {
    let record = &container.record;
    let now = container.status();
    let state = state_of(now.progress)
        .ok_or_else(|| crate::format_err!(NotFound, "container {} is not created", container.id))?;
    let (started_at, finished_at, (exit_code, reason)) = match now.progress {
        Progress::Running(run) => (run.started_at, 0, (0, "")),
        Progress::Exited(Exit { started_at, finished_at, ending }) => {
            (started_at, finished_at, ending.code_and_reason())
        }
        _ => (0, 0, (0, "")),
    };
    // The clock may have stepped back in between.
    let in_order = |time: i64| if time == 0 { 0 } else { time.max(record.created_at) };
    Ok(ContainerStatus {
        id: container.id.to_string(),
        metadata: Some(record.metadata.clone()),
        state: state.into(),
        created_at: record.created_at,
        started_at: in_order(started_at),
        finished_at: in_order(finished_at),
        exit_code,
        reason: reason.into(),
        message: now.message,
        image: Some(ImageSpec { image: record.image_name.clone(), ..record.image.clone() }),
        image_ref: record.image_ref.clone(),
        image_id: record.image_id.clone(),
        labels: record.labels.clone(),
        annotations: record.annotations.clone(),
        mounts: record.mounts.clone(),
        log_path: record.log_path.as_ref().map(|path| path.display().to_string()).unwrap_or_default(),
        resources: Some(ContainerResources { linux: Some(*now.resources.unwrap_or_default()) }),
        user: Some(ContainerUser { linux: now.user }),
        stop_signal: record.cri_stop_signal().into(),
    })
}
