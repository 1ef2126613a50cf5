//! What everyone reads of a sandbox. It is a view of its owner's state, and only the owner task writes it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use super::cni_state::CniState;
use super::stored::FirstCause;
use crate::base::admin::Abandonment;
use crate::base::error::Error;
use crate::container::Container;
use crate::format_err;
use crate::host::cgroup::Parent;
use crate::lifecycle::{Cause, Phase};
use crate::pod::mailbox::PodSize;

#[derive(Clone)]
pub struct Snapshot {
    pub phase: Phase,
    pub cause: Option<Cause>,
    /// The names of the steps whose resources it holds.
    pub holds: Vec<&'static str>,
    /// Set for as long as it is too young to be listed.
    pub unlisted_until: Option<Instant>,
    /// Whether CRI does not know it: it has been removed and only a deferred DEL keeps it, or it is a stand-in.
    pub is_hidden: bool,
    pub parent: Option<Arc<Parent>>,
    pub cni: CniState,
    pub abandoned: Option<Box<Abandonment>>,
    pub resources: Option<Box<PodSize>>,
    pub containers: Vec<Arc<Container>>,
    pub unread_container: Option<Error>,
    /// What the create's callers were told, if it did not succeed.
    pub create_error: Option<Error>,
    /// What an earlier daemon wrote in the record.
    recorded_cause: Option<Box<FirstCause>>,
    /// Set from a teardown's first failure until it is through.
    pub failing: Option<Box<Failing>>,
    pub retry_at: Option<Instant>,
}

#[derive(Clone)]
pub struct Failing {
    /// What failed last.
    pub action: Cow<'static, str>,
    pub since: Instant,
    pub why: String,
}

impl Snapshot {
    pub(super) fn new(unlisted_until: Instant) -> Self {
        Self {
            phase: Phase::Creating,
            cause: None,
            holds: Vec::new(),
            unlisted_until: Some(unlisted_until),
            is_hidden: false,
            parent: None,
            cni: CniState::default(),
            abandoned: None,
            resources: None,
            containers: Vec::new(),
            unread_container: None,
            create_error: None,
            recorded_cause: None,
            failing: None,
            retry_at: None,
        }
    }

    pub fn is_listed(&self) -> bool {
        self.unlisted_until.is_none_or(|until| until <= Instant::now())
    }

    /// Whether its create has succeeded.
    pub fn has_been_ready(&self) -> bool {
        self.phase != Phase::Creating && self.create_error.is_none()
    }

    /// Whether it is ending, and a plugin that was started for an ADD still needs its DEL.
    pub fn has_pending_del(&self) -> bool {
        self.cni.started_plugins > 0 && (self.cni.add_failed || self.cause.is_some())
    }

    /// Whether that DEL has not been deferred.
    pub fn is_held_by_del(&self) -> bool {
        self.has_pending_del() && self.cni.deferred.is_none()
    }

    /// `known` is the cause that this daemon has, which after a restart says only that the sandbox was recovered.
    pub fn first_cause(&self, known: Cause) -> FirstCause {
        self.recorded_cause.as_deref().cloned().unwrap_or_else(|| FirstCause {
            reason: known.name().into(),
            message: self.create_error.as_ref().map_or_else(|| known.to_string(), ToString::to_string),
            during_create: self.create_error.is_some(),
        })
    }

    pub(super) fn recover_cause(&mut self, cause: Box<FirstCause>) {
        self.create_error = cause.during_create.then(|| format_err!(Aborted, "{}", cause.message));
        self.recorded_cause = Some(cause);
    }
}
