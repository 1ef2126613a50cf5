//! A sandbox's containers as the commands show them, with the codes and reasons that CRI gives them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::base::admin::{ContainerExit, ContainerSummary, NriChanges, rfc3339_of_nanos};
use crate::base::api::{ContainerState, ContainerStatus};
use crate::cri::containers;
use crate::pod::Sandbox;

/// Newest first. One that is still being created has no status.
pub fn container_statuses(sandbox: &Sandbox) -> Vec<ContainerStatus> {
    let mut statuses: Vec<_> = sandbox.containers().iter().filter_map(|one| containers::status(one).ok()).collect();
    statuses.sort_by_key(|status| Reverse(status.created_at));
    statuses
}

/// The newest container of each name.
pub fn summaries(sandbox: &Sandbox) -> Vec<ContainerSummary> {
    let mut by_name = BTreeMap::new();
    for status in container_statuses(sandbox) {
        let metadata = status.metadata.clone().unwrap_or_default();
        let state = match status.state() {
            ContainerState::ContainerExited => "exited",
            ContainerState::ContainerRunning => "running",
            _ => "created",
        };
        let summary = by_name.entry(metadata.name.clone()).or_insert_with(|| ContainerSummary {
            name: metadata.name,
            id: status.id.clone(),
            attempt: metadata.attempt,
            state: state.into(),
            last_exit: None,
            nri_changes: nri_changes(sandbox, &status.id),
        });
        if summary.last_exit.is_none() && status.state() == ContainerState::ContainerExited {
            summary.last_exit = Some(ContainerExit {
                at: rfc3339_of_nanos(status.finished_at),
                code: status.exit_code,
                reason: status.reason,
                message: Some(status.message).filter(|message| !message.is_empty()),
            });
        }
    }
    by_name.into_values().collect()
}

fn nri_changes(sandbox: &Sandbox, id: &str) -> Vec<NriChanges> {
    let done = sandbox.containers().iter().find(|one| *one.id == *id).and_then(|one| one.status().by_plugins);
    let changes = done.into_iter().flat_map(|done| done.changes);
    changes.map(|(plugin, changed)| NriChanges { plugin, changed: changed.into_iter().collect() }).collect()
}

/// A sentence, if the newest container of this name has exited with an error.
pub fn crash(container: &ContainerSummary) -> Option<String> {
    let exit = container.last_exit.as_ref().filter(|exit| container.state == "exited" && exit.code != 0)?;
    let message = exit.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
    let ContainerSummary { name, attempt, .. } = container;
    Some(format!("container {name}, attempt {attempt}, exited with code {} ({}){message}", exit.code, exit.reason))
}
