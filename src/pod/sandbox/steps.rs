//! All that a sandbox acquires, in order, and beside each step its release.
//!
//! A release looks at the host, can be repeated, and also undoes a half-made step. So one teardown serves a rollback, a
//! stop, a removal and recovery.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use crate::base::error::Result;
use crate::lifecycle::Verb::{self, Acquire, Release};
use crate::lifecycle::{self, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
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
    ContainerProcesses,
    /// Marks the record as ready. It stays last, because a sandbox has no start to run later steps.
    Commit,
}

impl SandboxResources {
    /// `None` if there is nothing to do. There is no wildcard, so a step without its release does not compile.
    pub fn work(&mut self, verb: Verb, step: Step) -> Option<BoxFuture<'_, Result<()>>> {
        Some(match (step, verb) {
            _ if !step.applies_to(&self.sandbox) => return None,
            (Step::Record, Acquire) => self.write_record().boxed(),
            (Step::Record, Release) => self.remove_record().boxed(),
            (Step::Listing, Acquire) => return None,
            (Step::Listing, Release) if self.progress.deferred_at.is_none() => return None,
            (Step::Listing, Release) => self.mark_removed().boxed(),
            // CreateContainer and StartContainer make what these release.
            (Step::ContainerRecords | Step::Containers | Step::ContainerProcesses, Acquire) => return None,
            (Step::ContainerRecords | Step::ContainerProcesses, Release) if !self.has_containers() => return None,
            (Step::ContainerRecords, Release) => self.ask_containers(step).boxed(),
            (Step::Cgroup, Acquire) => self.make_parent_cgroup().boxed(),
            (Step::Cgroup, Release) => self.release_parent_cgroup().boxed(),
            (Step::Namespaces, Acquire) => self.make_namespaces().boxed(),
            (Step::Namespaces, Release) => self.remove_namespaces().boxed(),
            (Step::Files, Acquire) => self.sandbox.blocking(|sandbox| sandbox.write_files()).boxed(),
            (Step::Files, Release) => self.sandbox.blocking(|sandbox| sandbox.remove_files()).boxed(),
            (Step::Init, Acquire) => self.start_init().boxed(),
            (Step::Init, Release) => self.stop_init().boxed(),
            (Step::Containers, Release) => self.wait_for_container_stops().boxed(),
            (Step::Network, Acquire) => self.network.add(&mut self.progress).boxed(),
            (Step::Network, Release) => self.network.release(&mut self.progress).boxed(),
            (Step::Placeholder, Acquire) => self.make_placeholder().boxed(),
            (Step::Placeholder, Release) => self.remove_placeholder().boxed(),
            (Step::Sentry, Acquire) => self.start_sentry().boxed(),
            (Step::Sentry, Release) => self.kill_sentry().boxed(),
            (Step::ContainerProcesses, Release) => self.kill_containers().boxed(),
            (Step::Commit, Acquire) => self.commit().boxed(),
            (Step::Commit, Release) => self.record_goal().boxed(),
        })
    }
}

impl Step {
    fn applies_to(self, sandbox: &Sandbox) -> bool {
        match self {
            Self::Init => sandbox.has_init(),
            Self::Network => sandbox.has_network(),
            Self::Sentry => sandbox.has_sentry(),
            _ => true,
        }
    }

    /// Whether `belay explain` names it among what the sandbox holds.
    pub fn is_resource_of(self, sandbox: &Sandbox, has_containers: bool) -> bool {
        match self {
            // The placeholder is part of the cgroup.
            Self::Listing | Self::ContainerRecords | Self::Placeholder | Self::ContainerProcesses | Self::Commit => {
                false
            }
            Self::Containers => has_containers,
            _ => self.applies_to(sandbox),
        }
    }

    /// What this step's release asks of every container.
    pub fn request_to_containers(self) -> Option<Request> {
        match self {
            Self::ContainerProcesses | Self::Containers => Some(Request::KILL),
            Self::ContainerRecords => Some(Request::Remove),
            _ => None,
        }
    }
}

impl lifecycle::Step for Step {
    const COMMIT: Self = Self::Commit;
    /// Its release writes the goal to the record, which an unfinished create needs too.
    const ALWAYS_RELEASED: Option<Self> = Some(Self::Commit);

    fn is_kept_until_removal(self) -> bool {
        matches!(self, Self::Record | Self::Listing | Self::ContainerRecords)
    }

    fn is_needed_by(self, later: Self) -> bool {
        match self {
            Self::Record | Self::Listing | Self::ContainerRecords => true,
            Self::Cgroup => {
                matches!(later, Self::Placeholder | Self::Sentry | Self::ContainerProcesses | Self::Containers)
            }
            Self::Namespaces => matches!(later, Self::Network | Self::Sentry | Self::ContainerProcesses),
            Self::Files | Self::Network => matches!(later, Self::Sentry | Self::ContainerProcesses),
            Self::Placeholder => later == Self::Sentry,
            // Killing the init or the sentry is one more way to kill the containers.
            Self::Init | Self::Sentry | Self::ContainerProcesses | Self::Containers | Self::Commit => false,
        }
    }
}
