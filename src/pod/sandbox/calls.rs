//! The calls of a pod's start that come after its sandbox, and have not succeeded yet. A sandbox is ready all that time,
//! so without these `belay explain` could not say why its pod does not run.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::admin::{UnfinishedCall, seconds};
use crate::base::error::{Error, Result};
use crate::base::lock;
use crate::lifecycle::Timeline;

/// kubelet tries again within five minutes. After twice that, the pod no longer wants this image or container.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const KEPT: usize = 32;

/// A pull has the image's name, and the others have the container's.
#[derive(Clone, PartialEq, Eq)]
pub enum Action {
    Pull(String),
    Create(String),
    Start(String),
    PostStart(String),
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pull(image) => write!(f, "pull of {image:.300}"),
            Self::Create(name) => write!(f, "create of container {name:.300}"),
            Self::Start(name) => write!(f, "start of container {name:.300}"),
            Self::PostStart(name) => write!(f, "postStart hook of container {name:.300}"),
        }
    }
}

/// Oldest first. Each timeline has the tries of one action.
#[derive(Default)]
pub struct Calls(Mutex<Vec<(Action, Arc<Timeline>)>>);

/// It ends when dropped, so that a try whose caller has gone is not shown as running.
struct Try {
    tries: Arc<Timeline>,
    error: Option<Error>,
}

impl Calls {
    pub async fn track<T>(&self, action: &Action, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut this_try = Try { tries: self.begin(action), error: None };
        let outcome = call.await;
        // The failure of a start or a hook ends the container, whose exit tells of it.
        this_try.error =
            outcome.as_ref().err().filter(|_| matches!(action, Action::Pull(_) | Action::Create(_))).cloned();
        if outcome.is_ok() {
            lock(&self.0).retain(|(other, _)| other != action);
        }
        outcome
    }

    fn begin(&self, action: &Action) -> Arc<Timeline> {
        let mut calls = lock(&self.0);
        calls.retain(|(_, tries)| is_current(tries));
        let known = calls.iter().find(|(other, _)| other == action).map(|(_, tries)| tries.clone());
        let tries = known.unwrap_or_else(|| {
            if calls.len() == KEPT {
                calls.remove(0);
            }
            calls.push_mut((action.clone(), Arc::default())).1.clone()
        });
        tries.begin(action.to_string());
        tries
    }

    fn current(&self) -> Vec<(Action, Arc<Timeline>)> {
        lock(&self.0).iter().filter(|(_, tries)| is_current(tries)).cloned().collect()
    }

    /// The oldest call that is running, or else the oldest that has failed, and when it was first tried.
    pub fn oldest_pending(&self) -> Option<(Action, Instant)> {
        let (action, tries) = self.current().into_iter().min_by_key(|(_, tries)| !tries.is_running())?;
        Some((action, tries.began()?))
    }

    pub fn list(&self) -> Vec<UnfinishedCall> {
        let describe = |(action, tries): (Action, Arc<Timeline>)| {
            let failure = tries.latest_failure();
            UnfinishedCall {
                action: action.to_string(),
                seconds: tries.began().map_or(0.0, |began| seconds(began.elapsed())),
                running: tries.is_running(),
                failures: tries.failures(),
                failed_seconds_ago: failure.as_ref().map(|failure| seconds(failure.since_end())),
                error: failure.and_then(|failure| failure.error).map(Into::into),
            }
        };
        self.current().into_iter().map(describe).collect()
    }
}

fn is_current(tries: &Timeline) -> bool {
    tries.is_running() || tries.latest_failure().is_some_and(|failure| failure.since_end() < FORGOTTEN_AFTER)
}

impl Drop for Try {
    fn drop(&mut self) {
        self.tries.end(self.error.as_ref());
    }
}
