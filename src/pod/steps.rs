//! The whole create, and beside each step its undo.
//!
//! A release looks at the host, can be repeated, and also undoes a half-made step. So this one teardown serves a
//! rollback, Stop, Remove and recovery.

use std::sync::Arc;

use futures_util::TryFutureExt;

use super::Sandbox;
use super::machine::Step;
use super::trail::Verb;
use crate::base::error::Result;

impl Sandbox {
    pub(super) async fn acquire(self: &Arc<Self>, step: Step) -> Result<()> {
        match step {
            Step::Record => self.blocking(|this| this.prepare_namespaces_during(|| this.write_record())).await,
            Step::Cgroup => self.make_parent_cgroup().await,
            Step::Namespaces => self.make_namespaces().await,
            Step::Files => self.blocking(Self::write_files).await,
            Step::Init => self.start_init().await,
            Step::Network => self.cni_add().and_then(|()| self.tune_interfaces()).await,
            Step::Containers => Ok(()),
            Step::Commit => self.blocking(Self::commit).await,
        }
    }

    pub(super) async fn release(self: &Arc<Self>, step: Step) -> Result<()> {
        match step {
            Step::Commit => self.mark_ending().await,
            Step::Containers => self.stop_containers().await,
            Step::Network => self.cni_del().await,
            Step::Init => self.stop_init().await,
            Step::Files => self.blocking(Self::remove_files).await,
            Step::Namespaces => self.remove_namespaces().await,
            Step::Cgroup => self.blocking(Self::release_parent_cgroup).await,
            Step::Record => self.erase().await,
        }
    }

    /// Whether the step has anything to do for this pod.
    pub(super) fn needs(&self, step: Step) -> bool {
        match step {
            Step::Init => self.isolation.shares_pids,
            Step::Network => self.is_networked(),
            _ => true,
        }
    }

    pub(super) fn has_work(&self, verb: Verb, step: Step) -> bool {
        self.needs(step) && (verb, step) != (Verb::Acquire, Step::Containers)
    }
}

impl Step {
    /// For failpoints, metrics and lists of what is held.
    pub fn name(self) -> &'static str {
        match self {
            Self::Record => "record",
            Self::Cgroup => "cgroup",
            Self::Namespaces => "namespaces",
            Self::Files => "files",
            Self::Init => "init",
            Self::Network => "network",
            Self::Containers => "containers",
            Self::Commit => "commit",
        }
    }
}
