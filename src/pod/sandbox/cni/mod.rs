//! The network step. Every plugin that was started for an ADD gets a DEL, which is retried until it succeeds.
//!
//! [`add`] is the acquire and [`release`] the release, which holds the pod for a while if the [`del`] fails. After that
//! the DEL is [`deferred`]: the pod goes, and its record stays until the DEL succeeds or a person [`abandon`]s it.

mod abandon;
mod add;
mod deferred;
mod del;
mod release;
mod same_name;
mod stand_in;
mod state;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use self::deferred::WRITE_OFF_AFTER;
pub use self::same_name::SameName;
pub use self::state::{CniState, DeferredDel, FailedDel};
use super::handle::{Sandbox, Snapshot};
use super::stored::Note;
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
        self.sandbox.blocking(move |sandbox| sandbox.file().append(&note)).await
    }

    /// Names, in the timeline, the part of the running step that begins now. A deferred DEL is part of no step.
    fn begin_part(&self, part: String) {
        if self.state.deferred.is_none() {
            self.snapshot.send_modify(|snapshot| snapshot.timeline.begin_part(part));
        }
    }

    fn end_part(&self, result: &Result<()>) {
        if self.state.deferred.is_none() {
            self.snapshot.send_modify(|snapshot| snapshot.timeline.end(result.as_ref().err()));
        }
    }
}
