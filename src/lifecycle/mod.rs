//! What sandboxes and containers have in common: each is a list of [`Step`]s that a [`Machine`] runs. Nothing here
//! does I/O.

mod machine;
mod timeline;

use std::fmt;
use std::time::Duration;

pub use self::machine::Machine;
pub use self::timeline::{Entry, Timeline};

/// Something that is acquired, and later released.
pub trait Step: Copy + Ord + strum::VariantArray + Into<&'static str> {
    /// In the order of acquiring. The teardown releases them in reverse. The first is the record.
    const ALL: &[Self] = Self::VARIANTS;
    /// The last step of the create. Any that follow it are the start.
    const COMMIT: Self;
    /// A step that every teardown releases, even if it was never reached.
    const ALWAYS_RELEASED: Option<Self> = None;

    /// Whether a stop leaves this step in place.
    fn is_kept_until_removal(self) -> bool;

    /// Whether this step must not be released while the `later` one is held.
    fn is_needed_by(self, later: Self) -> bool;

    /// In an operator's words, which follow "waiting for" or "aborted during".
    fn action(self, verb: Verb) -> &'static str;

    /// For failpoints, metrics and `belay explain`.
    fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verb {
    Acquire,
    Release,
}

/// The state to reach. It moves only from `Run` to `Stop` to `Remove`, so stopping is one-way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Goal {
    Run,
    Stop,
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Creating,
    /// Created. A sandbox has no start, so it stays in this phase until it stops.
    Ready,
    Starting,
    Running,
    /// In the first pass of the teardown, or waiting for the running step to end so that it can begin.
    Stopping,
    /// A pass of the teardown has failed.
    Retrying,
    /// Also after a removal, for as long as a deferred release keeps the record.
    Stopped,
    Gone,
}

/// Why a sandbox or a container is ending. The first cause is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Stopped,
    Removed,
    CallerLeft,
    PodDeleted,
    ManifestRemoved,
    ManifestChanged,
    ParentVanished,
    Superseded,
    Shutdown,
    StepFailed,
    /// A sandbox's init or a container's first process has ended.
    Exited,
    /// An earlier daemon left it unfinished, or the node restarted.
    Recovered,
}

/// Tells the waiting requests apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallerId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    /// Waits for the create, which began when the machine was made.
    Create,
    Start,
    /// Runs between steps, and only while nothing is ending.
    Resize,
    Stop {
        grace: Duration,
    },
    Remove,
    /// Retries a failed teardown now. It stops nothing.
    Retry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Requested(CallerId, Request),
    CallerLeft(CallerId),
    /// Rolls back a create, or stops a start. It is ignored in any other phase.
    Abort(Cause),
    Exited,
    GracePeriodOver,
    /// The running step or resize has ended.
    Done {
        ok: bool,
    },
    /// The running release has ended, and what is left of it can be done with no request waiting.
    Deferred,
    DeferredDone,
    RetryDue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect<S> {
    /// Answered with [`Event::Done`].
    Run(Verb, S),
    /// Answered with [`Event::Done`].
    Resize(CallerId),
    /// Answered with [`Event::Exited`].
    WatchExit,
    /// Goes on with a deferred release, beside the steps, until that is through. Answered with [`Event::DeferredDone`].
    RunDeferred,
    SendStopSignal,
    /// Answered with [`Event::GracePeriodOver`].
    StartGracePeriod(Duration),
    /// Answered with [`Event::RetryDue`], unless a step runs before then.
    RetryLater,
    /// Fires the token that slow steps watch.
    Cancel(Cause),
    Reply(CallerId, Reply),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reply {
    Done,
    /// The create, start or resize has failed, or was aborted.
    Failed,
    TeardownFailed,
    AlreadyStarted,
    /// The sandbox or container was already ending, so the request did not run.
    TooLate,
}

impl<S> Effect<S> {
    pub fn cancellation(&self) -> Option<Cause> {
        if let Self::Cancel(cause) = self { Some(*cause) } else { None }
    }
}

impl Request {
    pub const KILL: Self = Self::Stop { grace: Duration::ZERO };
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::Acquire => "acquire",
            Self::Release => "release",
        }
    }

    /// For example `sandbox.network` or `container.release-rootfs`.
    pub fn failpoint(self, noun: &str, step: impl Step) -> String {
        match self {
            Self::Acquire => format!("{noun}.{}", step.name()),
            Self::Release => format!("{noun}.release-{}", step.name()),
        }
    }
}

impl Cause {
    /// What can end a sandbox's create.
    pub const OF_ABORTS: [Self; 9] = [
        Self::Stopped,
        Self::Removed,
        Self::CallerLeft,
        Self::PodDeleted,
        Self::ManifestRemoved,
        Self::ParentVanished,
        Self::Superseded,
        Self::Shutdown,
        Self::StepFailed,
    ];

    /// Whether kubelet no longer wants the pod, although it still waits for the call.
    pub fn is_pod_unwanted(self) -> bool {
        matches!(self, Self::PodDeleted | Self::ManifestRemoved | Self::ManifestChanged)
    }

    /// For a sandbox's metrics and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Removed => "removed",
            Self::CallerLeft => "caller-left",
            Self::PodDeleted => "pod-deleted",
            Self::ManifestRemoved => "manifest-removed",
            Self::ManifestChanged => "manifest-changed",
            Self::ParentVanished => "parent-cgroup-vanished",
            Self::Superseded => "superseded",
            Self::Shutdown => "shutdown",
            Self::StepFailed => "step-failed",
            Self::Exited => "init-died",
            Self::Recovered => "recovered",
        }
    }
}

/// As it is said of a sandbox.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stopped => "stopped by StopPodSandbox",
            Self::Removed => "removed by RemovePodSandbox",
            Self::CallerLeft => "the caller cancelled, disconnected or reached its deadline",
            Self::PodDeleted => "pod was deleted",
            Self::ManifestRemoved => "its manifest was removed",
            Self::ManifestChanged => "its manifest no longer names the image",
            Self::ParentVanished => "its parent cgroup vanished",
            Self::Superseded => "superseded by a higher attempt",
            Self::Shutdown => "belay is shutting down",
            Self::StepFailed => "a step failed",
            Self::Exited => "its init process died",
            Self::Recovered => "it was not running when belay started",
        })
    }
}
