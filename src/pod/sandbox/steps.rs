//! All that a sandbox acquires, in order, and beside each step its release.
//!
//! A release looks at the host, can be repeated, and also undoes a half-made step. So one teardown serves a rollback, a
//! stop, a removal and recovery.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::state::State;
use crate::base::error::Result;
use crate::lifecycle::Verb::{self, Acquire, Release};
use crate::lifecycle::{self, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Step {
    Record,
    /// Being known to CRI. It ends before the record does only if a deferred CNI DEL keeps that.
    Listing,
    /// The records and writable layers of the containers, which later calls add.
    ContainerRecords,
    Cgroup,
    Namespaces,
    Files,
    Init,
    /// Its release waits for the rest of every container's stop, which can be slow or fail for a reason that need not
    /// keep the network, such as an OCI runtime that hangs.
    Containers,
    /// Its release can be deferred: see [`super::cni`].
    Network,
    /// An empty cgroup, under which cadvisor reports the pod's network.
    Placeholder,
    /// gVisor's kernel, in the placeholder's cgroup. It takes over the addresses of the network.
    Sentry,
    /// Its release stops every container, and waits only until none can still run.
    Processes,
    /// Marks the record as ready. It stays last, because a sandbox has no start to run later steps.
    Commit,
}

impl State {
    /// `None` if there is nothing to do.
    pub fn work(&mut self, verb: Verb, step: Step) -> Option<BoxFuture<'_, Result<()>>> {
        Some(match (step, verb) {
            (Step::Record, Acquire) => self.write_record().boxed(),
            (Step::Record, Release) => self.remove_record().boxed(),
            (Step::Listing, Release) if self.progress.deferred_at.is_some() => self.mark_removed().boxed(),
            (Step::ContainerRecords, Release) if self.has_containers() => self.ask_containers(step).boxed(),
            (Step::Cgroup, Acquire) => self.make_parent_cgroup().boxed(),
            (Step::Cgroup, Release) => self.release_parent_cgroup().boxed(),
            (Step::Namespaces, Acquire) => self.make_namespaces().boxed(),
            (Step::Namespaces, Release) => self.remove_namespaces().boxed(),
            (Step::Files, Acquire) => self.sandbox.blocking(|sandbox| sandbox.write_files()).boxed(),
            (Step::Files, Release) => self.sandbox.blocking(|sandbox| sandbox.remove_files()).boxed(),
            (Step::Init, Acquire) if self.sandbox.has_init() => self.start_init().boxed(),
            (Step::Init, Release) if self.sandbox.has_init() => self.stop_init().boxed(),
            (Step::Containers, Release) => self.wait_for_container_stops().boxed(),
            (Step::Network, Acquire) if self.sandbox.has_network() => self.cni_add().boxed(),
            (Step::Network, Release) if self.sandbox.has_network() => self.cni_del().boxed(),
            (Step::Placeholder, Acquire) => self.sandbox.blocking(|sandbox| sandbox.make_placeholder()).boxed(),
            (Step::Placeholder, Release) => self.sandbox.blocking(|sandbox| sandbox.remove_placeholder()).boxed(),
            (Step::Sentry, Acquire) if self.sandbox.has_sentry() => self.start_sentry().boxed(),
            (Step::Sentry, Release) if self.sandbox.has_sentry() => self.kill_sentry().boxed(),
            (Step::Processes, Release) if self.has_containers() => self.kill_containers().boxed(),
            (Step::Commit, Acquire) => self.commit().boxed(),
            (Step::Commit, Release) => self.record_goal().boxed(),
            _ => return None,
        })
    }
}

impl Step {
    /// What this step's release asks of every container.
    pub fn request_to_containers(self) -> Option<Request> {
        match self {
            Self::Processes | Self::Containers => Some(Request::KILL),
            Self::ContainerRecords => Some(Request::Remove),
            _ => None,
        }
    }
}

impl lifecycle::Step for Step {
    const ALL: &[Self] = &[
        Self::Record,
        Self::Listing,
        Self::ContainerRecords,
        Self::Cgroup,
        Self::Namespaces,
        Self::Files,
        Self::Init,
        Self::Containers,
        Self::Network,
        Self::Placeholder,
        Self::Sentry,
        Self::Processes,
        Self::Commit,
    ];
    const COMMIT: Self = Self::Commit;

    fn is_kept_until_removal(self) -> bool {
        matches!(self, Self::Record | Self::Listing | Self::ContainerRecords)
    }

    fn is_needed_by(self, later: Self) -> bool {
        match self {
            Self::Record | Self::Listing | Self::ContainerRecords => true,
            Self::Cgroup => matches!(later, Self::Placeholder | Self::Sentry | Self::Processes | Self::Containers),
            Self::Namespaces => matches!(later, Self::Network | Self::Sentry | Self::Processes),
            Self::Files | Self::Network => matches!(later, Self::Sentry | Self::Processes),
            Self::Placeholder => later == Self::Sentry,
            // Killing the init or the sentry is one more way to kill the containers.
            Self::Init | Self::Sentry | Self::Processes | Self::Containers | Self::Commit => false,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Record => "record",
            Self::Listing => "listing",
            Self::ContainerRecords => "container-records",
            Self::Cgroup => "cgroup",
            Self::Namespaces => "namespaces",
            Self::Files => "files",
            Self::Init => "init",
            Self::Network => "network",
            Self::Placeholder => "placeholder",
            Self::Sentry => "sentry",
            Self::Processes => "processes",
            Self::Containers => "containers",
            Self::Commit => "commit",
        }
    }
}
