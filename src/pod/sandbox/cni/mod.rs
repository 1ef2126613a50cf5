//! The network step. Every plugin that was started for an ADD gets a DEL, which is retried until it succeeds.
//!
//! [`add`] is the acquire and [`release`] the release, which holds the pod for a while if the [`del`] fails. After that
//! the DEL is [`deferred`]: the pod goes, and its record stays until the DEL succeeds or a person [`abandon`]s it.

mod abandon;
mod add;
mod deferred;
mod del;
mod release;
mod stand_in;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use self::deferred::WRITE_OFF_AFTER;
use super::cni_state::{CniState, DeferredDel};
use super::handle::Sandbox;
use super::snapshot::Snapshot;
use super::stored::{FailedDel, Note, RecordHeader};
use crate::base::error::Result;

/// What a DEL gets when a pod is waiting and there is no more time: enough for a healthy plugin.
const SHORT_TRY: Duration = Duration::from_secs(2);

/// A sandbox's CNI calls, and what has come of them.
pub struct PodNetwork {
    sandbox: Arc<Sandbox>,
    snapshot: watch::Sender<Snapshot>,
    state: CniState,
}

impl PodNetwork {
    pub fn new(sandbox: Arc<Sandbox>, snapshot: watch::Sender<Snapshot>) -> Self {
        Self { sandbox, snapshot, state: CniState::default() }
    }

    pub fn state(&self) -> &CniState {
        &self.state
    }

    pub fn update(&mut self, change: impl FnOnce(&mut CniState)) {
        change(&mut self.state);
        self.snapshot.send_modify(|snapshot| snapshot.cni.clone_from(&self.state));
    }

    /// Adds a note to the record. It holds in memory even if that fails.
    async fn append(&mut self, note: Note) -> Result<()> {
        self.update(|state| state.take_note(&note));
        self.sandbox.append(note).await
    }

    /// Names, in the timeline, the part of the running step that begins now. A deferred DEL is part of no step.
    fn begin_part(&self, part: String) {
        if self.state.deferred.is_none() {
            self.sandbox.timeline.begin_part(part);
        }
    }

    fn end_part(&self, result: &Result<()>) {
        if self.state.deferred.is_none() {
            self.sandbox.timeline.end(result.as_ref().err());
        }
    }
}

impl Sandbox {
    /// The other sandboxes of this name for which `is_meant` holds, oldest first.
    fn namesakes(&self, is_meant: impl Fn(&Snapshot) -> bool) -> Vec<Arc<Sandbox>> {
        let mut others = self.same_name.sandboxes();
        others.retain(|other| other.id != self.id && other.read(&is_meant));
        others.sort_by_key(|other| other.record.created_at);
        others
    }

    /// The newest other sandbox of this name that has its network.
    pub fn connected_namesake(&self) -> Option<Arc<Sandbox>> {
        self.namesakes(|other| other.cni.is_connected).pop()
    }
}
