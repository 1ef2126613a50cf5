//! Resizing a container in place.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use oci_spec::runtime::{LinuxResources, Spec};
use tracing::{info, warn};

use super::bundle::{load_spec, save_spec};
use super::handle::{Container, Status};
use super::record::{ByPlugins, Note};
use super::resources::ContainerResources;
use super::spec::{resources, scope};
use crate::base::api::LinuxContainerResources;
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::host::cgroup::{Cgroups, Driver};
use crate::host::subprocess::Subprocess;
use crate::monitor::progress::Progress;
use crate::nri::api::convert;
use crate::nri::{self, Event, Update};

#[derive(Clone)]
pub enum Resize {
    /// What it leaves at zero stays as it is.
    Asked(LinuxContainerResources),
    /// Other plugins are not told of it.
    ByPlugin(Box<Update>),
}

/// All of a container's limits.
#[derive(Clone, PartialEq)]
pub(super) struct Limits {
    pub cri: LinuxContainerResources,
    pub by_plugins: ByPlugins,
}

impl Limits {
    pub fn of(status: &Status) -> Self {
        let Status { resources, by_plugins, .. } = status.clone();
        Self { cri: *resources.unwrap_or_default(), by_plugins: *by_plugins.unwrap_or_default() }
    }

    /// The rules for devices are not limits, and stay in the spec.
    pub fn overlay(&mut self, change: nri::api::LinuxResources) {
        let (cri, mut others) = change.split();
        others.devices.clear();
        self.cri = merge(&self.cri, cri);
        self.by_plugins.other_limits.overlay(others);
    }

    fn update(&mut self, Update { plugin, resources, .. }: Update) {
        self.by_plugins.changes.entry(plugin).or_default().extend(resources.names());
        self.overlay(resources);
    }

    pub fn to_oci(&self, cgroups: &Cgroups) -> Result<LinuxResources> {
        let limits = resources::limits(&self.cri, cgroups)?;
        if self.by_plugins.other_limits == Default::default() {
            return Ok(limits);
        }
        let mut all: nri::api::LinuxResources = convert(&limits)?;
        all.overlay(self.by_plugins.other_limits.clone());
        convert(&all)
    }
}

impl ContainerResources {
    pub async fn resize(&mut self, resize: Resize) -> Result<()> {
        let container = self.container.clone();
        let mut limits = Limits::of(&container.status());
        let mut asked = match resize {
            Resize::Asked(asked) => asked,
            Resize::ByPlugin(update) => {
                limits.update(*update);
                return self.set_limits(limits).await;
            }
        };
        // kubelet sends a zero for each page size in every update, also to a container that has huge pages.
        asked.hugepage_limits.retain(|pages| pages.limit != 0);
        let ask = container.nri_round(Event::UpdateContainer).map(|round| round.update_container((&asked).into()));
        let updates = container.timeline.end_after(OptionFuture::from(ask)).await?;
        limits.cri = merge(&limits.cri, asked);
        updates.into_iter().for_each(|update| limits.update(update));
        self.set_limits(limits).await?;
        container.timeline.end_after(OptionFuture::from(container.notify_plugins(Event::PostUpdateContainer))).await
    }

    async fn set_limits(&mut self, limits: Limits) -> Result<()> {
        let container = self.container.clone();
        let current = Limits::of(&container.status());
        if (&limits.cri, &limits.by_plugins.other_limits) != (&current.cri, &current.by_plugins.other_limits) {
            if let Err(error) = container.apply(&limits).await {
                // The runtime sets one limit after another, and stops at the first that the kernel refuses.
                let back = Limits { cri: rollback_limits(&current.cri, &limits.cri), ..current };
                if !container.token.is_cancelled()
                    && let Err(error) = container.apply(&back).await
                {
                    warn!("a failed resize could not be undone: {error}");
                }
                return Err(error);
            }
            info!("resized");
        }
        self.record_limits(limits).await
    }

    pub(super) async fn record_limits(&mut self, limits: Limits) -> Result<()> {
        if limits == Limits::of(&self.container.status()) {
            return Ok(());
        }
        let notes = [Note::Resources(limits.cri.into()), Note::ByPlugins(limits.by_plugins.into())];
        notes.iter().for_each(|note| self.publish_note(note.clone()));
        let record = move |container: &Container| container.file().replace_last(&notes);
        self.container.at_failpoint("container.note-resources", record).await
    }
}

impl Container {
    /// crun before 1.18 does not tell systemd of a set of CPUs, and takes none from an annotation.
    pub(super) async fn tell_systemd_of_cpuset(&self) -> Result<()> {
        let is_pinned =
            |asked: &LinuxContainerResources| !(asked.cpuset_cpus.is_empty() && asked.cpuset_mems.is_empty());
        match self.status().resources {
            Some(asked) if is_pinned(&asked) && self.record.runtime.kernel.features().container_cgroups => {
                self.tell_systemd(&resources::limits(&asked, &self.node.cgroups)?).await
            }
            _ => Ok(()),
        }
    }

    /// A reload of systemd undoes each limit that systemd does not know of.
    async fn tell_systemd(&self, limits: &LinuxResources) -> Result<()> {
        if self.record.cgroup.driver != Driver::Systemd {
            return Ok(());
        }
        let told = self.node.cgroups.set_scope_properties(&self.record.cgroup, scope::properties(limits)?);
        self.token.run_until_cancelled(told).await.unwrap_or(Ok(()))
    }

    async fn apply(self: &Arc<Self>, asked: &Limits) -> Result<()> {
        let mut limits = asked.to_oci(&self.node.cgroups)?;
        if self.progress() == Progress::Created {
            let rewrite = move |this: &Self| {
                let mut spec: Spec = load_spec(&this.bundle())?;
                if let Some(linux) = spec.linux_mut() {
                    limits.set_devices(linux.resources().as_ref().and_then(|old| old.devices().clone()));
                    linux.set_resources(Some(limits));
                }
                scope::annotate(&mut spec, &this.node.cgroups)?;
                save_spec(&this.bundle(), &spec)
            };
            return self.at_failpoint("container.rewrite-spec", rewrite).await;
        }
        if !self.record.runtime.kernel.features().container_cgroups {
            return Ok(());
        }
        // This comes first, because systemd then writes its defaults over the files that it has no property for.
        self.tell_systemd(&limits).await.context("updating the limits")?;
        // A helper cgroup of its own, since giving up on the call must not kill the monitor.
        let helper_cgroup = self.node.cgroups.helper_cgroup(&format!("{}/update", self.id));
        let call = self.runtime_call(&["update", "--resources", "-", &self.id], &helper_cgroup);
        let call = Subprocess { input: serde_json::to_vec(&limits)?, cancel: Some(&self.token), ..call };
        let output = failpoint::around("container.update", &self.id, async { Ok(call.run().await?) }).await;
        helper_cgroup.kill().await?;
        output.context("updating the limits")?.success().context("updating the limits")?;
        if asked.cri.cpu_quota < 0 {
            let lift = |this: &Self| this.node.cgroups.lift_v1_cpu_quota(&this.record.cgroup);
            self.at_failpoint("container.lift-quota", lift).await?;
        }
        Ok(())
    }
}

/// `current`, with -1 for each limit that it lacks and `attempted` has: to leave one out would leave it as it is.
fn rollback_limits(current: &LinuxContainerResources, attempted: &LinuxContainerResources) -> LinuxContainerResources {
    let back = |limit: fn(&LinuxContainerResources) -> i64| match (limit(current), limit(attempted)) {
        (0, 1..) => -1,
        (old, _) => old,
    };
    LinuxContainerResources {
        cpu_quota: back(|limits| limits.cpu_quota),
        memory_limit_in_bytes: back(|limits| limits.memory_limit_in_bytes),
        memory_swap_limit_in_bytes: back(|limits| limits.memory_swap_limit_in_bytes),
        ..current.clone()
    }
}

fn merge(current: &LinuxContainerResources, change: LinuxContainerResources) -> LinuxContainerResources {
    fn or<T: Clone + Default + PartialEq>(new: T, old: &T) -> T {
        if new == T::default() { old.clone() } else { new }
    }

    // Swap is counted together with memory, so a new memory limit alone carries the same room for swap along.
    let swap =
        match (change.memory_swap_limit_in_bytes, change.memory_limit_in_bytes, current.memory_swap_limit_in_bytes) {
            (0, memory @ 1.., both @ 1..) => memory.saturating_add(both.saturating_sub(current.memory_limit_in_bytes)),
            (new, _, old) => or(new, &old),
        };
    let mut hugepage_limits = current.hugepage_limits.clone();
    for new in change.hugepage_limits {
        hugepage_limits.retain(|old| old.page_size != new.page_size);
        hugepage_limits.push(new);
    }
    LinuxContainerResources {
        cpu_period: or(change.cpu_period, &current.cpu_period),
        cpu_quota: or(change.cpu_quota, &current.cpu_quota),
        cpu_shares: or(change.cpu_shares, &current.cpu_shares),
        memory_limit_in_bytes: or(change.memory_limit_in_bytes, &current.memory_limit_in_bytes),
        memory_swap_limit_in_bytes: swap,
        // No OCI runtime can change this for a running process.
        oom_score_adj: current.oom_score_adj,
        cpuset_cpus: or(change.cpuset_cpus, &current.cpuset_cpus),
        cpuset_mems: or(change.cpuset_mems, &current.cpuset_mems),
        hugepage_limits,
        unified: current.unified.clone().into_iter().chain(change.unified).collect(),
    }
}
