//! The changes of state that GetContainerEvents reports.

use std::sync::Arc;

use tokio::sync::broadcast;

use super::sandbox::{Sandbox, Snapshot};
use crate::base::api::ContainerEventType::{
    self, ContainerCreatedEvent as Created, ContainerDeletedEvent as Deleted, ContainerStartedEvent as Started,
    ContainerStoppedEvent as Stopped,
};
use crate::base::id::Id;
use crate::host::now;
use crate::lifecycle::Phase;
use crate::monitor::progress::Progress;

/// How far a reader may fall behind.
pub const BACKLOG: usize = 1024;

pub struct Change {
    /// Of the sandbox, or of one of its containers.
    pub id: Id,
    pub kind: ContainerEventType,
    /// After the new state was published. kubelet keeps whichever status has the later time.
    pub at: i64,
    pub sandbox: Arc<Sandbox>,
}

/// The latest change that has been sent for one sandbox or container.
#[derive(Default)]
pub(super) struct Sent(Option<ContainerEventType>);

impl Sent {
    /// Sends those of `reached` that are new.
    pub fn catch_up(
        &mut self,
        reached: &[ContainerEventType],
        id: &Id,
        sandbox: &Arc<Sandbox>,
        readers: &broadcast::Sender<Arc<Change>>,
    ) {
        for &kind in reached {
            let is_unheard_of = self.0.is_none() && kind == Deleted;
            if Some(kind) > self.0 && !is_unheard_of {
                self.0 = Some(kind);
                let _ = readers.send(Arc::new(Change { id: id.clone(), kind, at: now(), sandbox: sandbox.clone() }));
            }
        }
    }
}

/// A sandbox that is being created is NOTREADY, which kubelet would take for its death. So it has no changes.
pub(super) fn of_sandbox(snapshot: &Snapshot) -> &'static [ContainerEventType] {
    match snapshot.phase {
        _ if !snapshot.has_been_ready() => &[],
        _ if snapshot.is_hidden => &[Deleted],
        Phase::Ready => &[Created, Started],
        Phase::Gone => &[Stopped, Deleted],
        _ => &[Stopped],
    }
}

/// `None` is a container that is gone.
pub(super) fn of_container(progress: Option<Progress>) -> &'static [ContainerEventType] {
    match progress {
        Some(Progress::Creating) => &[],
        Some(Progress::Created | Progress::Launched) => &[Created],
        Some(Progress::Running(_)) => &[Started],
        Some(Progress::Exited(_)) => &[Stopped],
        None => &[Deleted],
    }
}
