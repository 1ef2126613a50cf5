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
use crate::nri::Event;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    Record,
    /// Being known to CRI. It ends before the record does only if a deferred CNI DEL keeps that.
    Listing,
    /// Being known to NRI plugins, which `Nri` begins. Its release tells them of the removal.
    NriListing,
    /// The records and writable layers of the containers, which later calls add.
    ContainerRecords,
    Cgroup,
    Namespaces,
    Files,
    /// The init that `InitStart` starts. PID 1 cannot end before the containers' processes have been reaped, so it is
    /// released here, after them.
    Init,
    /// Its release waits for the rest of every container's stop, which can be slow or fail for a reason that need not
    /// keep the network, such as an OCI runtime that hangs.
    Containers,
    /// Its release can be deferred: see [`super::cni`].
    Network,
    /// After the network, so that while a plugin hangs nothing keeps kubelet from removing the pod's cgroup.
    InitStart,
    /// gVisor's kernel, in the init's place. It takes over the addresses of the network.
    Sentry,
    /// Tells NRI plugins of the pod. Its release tells them of the stop, while the pod still has its network.
    Nri,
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
            (Step::Listing | Step::NriListing, Acquire) => return None,
            (Step::Listing, Release) if self.progress.deferred_at.is_none() => return None,
            (Step::Listing, Release) => self.mark_removed().boxed(),
            (Step::NriListing, Release) => self.sandbox.notify_plugins(Event::RemovePodSandbox)?.boxed(),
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
            (Step::Init, Acquire) | (Step::InitStart, Release) => return None,
            (Step::Init, Release) => self.stop_init().boxed(),
            (Step::Containers, Release) => self.wait_for_container_stops().boxed(),
            (Step::Network, Acquire) => self.network.add(&mut self.progress).boxed(),
            (Step::Network, Release) => self.network.release(&mut self.progress).boxed(),
            (Step::InitStart, Acquire) => self.start_init().boxed(),
            (Step::Sentry, Acquire) => self.start_sentry().boxed(),
            (Step::Sentry, Release) => self.kill_sentry().boxed(),
            (Step::Nri, Acquire) => self.sandbox.nri_round(Event::RunPodSandbox)?.ask().boxed(),
            (Step::Nri, Release) => self.notify_plugins_of_stop()?.boxed(),
            (Step::ContainerProcesses, Release) => self.kill_containers().boxed(),
            (Step::Commit, Acquire) => self.commit().boxed(),
            (Step::Commit, Release) => self.record_goal().boxed(),
        })
    }
}

impl Step {
    fn applies_to(self, sandbox: &Sandbox) -> bool {
        match self {
            Self::Init | Self::InitStart => !sandbox.has_sentry(),
            Self::Network => sandbox.has_network(),
            Self::Sentry => sandbox.has_sentry(),
            _ => true,
        }
    }

    /// Whether `belay explain` names it among what the sandbox holds.
    pub fn is_resource_of(self, sandbox: &Sandbox, has_containers: bool) -> bool {
        match self {
            Self::Listing | Self::ContainerRecords | Self::InitStart | Self::ContainerProcesses | Self::Commit => false,
            Self::NriListing | Self::Nri => false,
            // Where the pod does not depend on it, the init counts as part of the cgroup.
            Self::Init => sandbox.isolation.shares_pids,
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
        matches!(self, Self::Record | Self::Listing | Self::NriListing | Self::ContainerRecords)
    }

    fn is_needed_by(self, later: Self) -> bool {
        match self {
            Self::Record | Self::Listing | Self::NriListing | Self::ContainerRecords => true,
            Self::Cgroup => {
                matches!(later, Self::Init | Self::Sentry | Self::ContainerProcesses | Self::Containers)
            }
            Self::Namespaces => matches!(later, Self::Network | Self::Sentry | Self::Nri | Self::ContainerProcesses),
            Self::Network => matches!(later, Self::Sentry | Self::Nri | Self::ContainerProcesses),
            Self::Files => matches!(later, Self::Sentry | Self::ContainerProcesses),
            Self::Nri => later == Self::ContainerProcesses,
            // Killing the init or the sentry is one more way to kill the containers.
            Self::Init | Self::Sentry => false,
            Self::InitStart | Self::ContainerProcesses | Self::Containers | Self::Commit => false,
        }
    }

    fn action(self, verb: Verb) -> &'static str {
        match (self, verb) {
            (Self::Record | Self::Commit, Acquire) | (Self::Listing, _) | (Self::Commit, Release) => {
                "the write of its record"
            }
            (Self::Record, Release) => "the removal of its record",
            (Self::ContainerRecords, _) => "the removal of its containers",
            (Self::Cgroup, Acquire) => "the set-up of its cgroup",
            (Self::Cgroup, Release) => "the removal of its cgroup",
            (Self::Namespaces, Acquire) => "the set-up of its namespaces",
            (Self::Namespaces, Release) => "the removal of its namespaces",
            (Self::Files, Acquire) => "the set-up of its /etc files and /dev/shm",
            (Self::Files, Release) => "the removal of its /etc files and /dev/shm",
            (Self::Init | Self::InitStart, Acquire) => "the start of its init",
            (Self::Init | Self::InitStart, Release) => "the kill of its init",
            (Self::Containers, _) => "the clean-up of its containers",
            (Self::Network, Acquire) => "the set-up of its network",
            (Self::Network, Release) => "the teardown of its network",
            (Self::Sentry, Acquire) => "the start of gVisor",
            (Self::Sentry, Release) => "the kill of gVisor",
            (Self::NriListing | Self::Nri, _) => "the NRI plugins",
            (Self::ContainerProcesses, _) => "the kill of its containers",
        }
    }
}
