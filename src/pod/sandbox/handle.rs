//! A sandbox as everyone sees it: what never changes, and the snapshot that its owner last published. Nothing here waits
//! for a step.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::calls::{Action, Calls};
use super::isolation::Isolation;
use super::snapshot::Snapshot;
use super::stored::Record;
use crate::base::api::PodSandboxMetadata;
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::container::{Container, CpuMeter, Pod};
use crate::format_err;
use crate::host::cgroup::{HelperCgroup, Parent};
use crate::host::namespace::Namespace;
use crate::host::record::RecordFile;
use crate::host::subprocess::SubprocessStatus;
use crate::lifecycle::{Phase, Request, Timeline};
use crate::monitor::progress::Progress;
use crate::network::same_name::SameName;
use crate::node::{Node, SpecSettings};
use crate::pod::mailbox::Mailbox;

pub struct Sandbox {
    pub id: Id,
    pub record: Record,
    pub span: Span,
    /// Fired by the owner when the sandbox begins to end. Slow steps and streams watch it.
    pub token: CancellationToken,
    pub timeline: Timeline,
    /// The calls of the pod's start that have not succeeded yet.
    pub calls: Calls,
    /// The plugin call that is running now.
    pub plugin: SubprocessStatus,
    pub cpu: CpuMeter,
    pub(in crate::pod) mailbox: Mailbox,
    /// Fired by a person who gives up its CNI DEL.
    pub(in crate::pod) abandoned: CancellationToken,
    /// Has its deferred DEL tried now.
    pub(super) del_is_due: Notify,
    pub node: Arc<Node>,
    pub(super) isolation: Isolation,
    pub(super) same_name: Arc<SameName<Self>>,
    pub(super) snapshot: watch::Receiver<Snapshot>,
}

impl Sandbox {
    /// The owner cannot publish while `look` runs, so it must be quick, and must not read this sandbox again.
    pub fn read<T>(&self, look: impl FnOnce(&Snapshot) -> T) -> T {
        look(&self.snapshot.borrow())
    }

    pub fn phase(&self) -> Phase {
        self.read(|snapshot| snapshot.phase)
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        self.read(|snapshot| snapshot.containers.clone())
    }

    /// The action, and for a container's create or start that is running, the step that it is in.
    pub fn describe(&self, action: &Action) -> String {
        let (name, progress) = match action {
            Action::Create(name) => (name, Progress::Creating),
            Action::Start(name) => (name, Progress::Created),
            Action::Pull(_) | Action::PostStart(_) => return action.to_string(),
        };
        let is_meant = |one: &Arc<Container>| one.record.metadata.name == *name && one.progress() == progress;
        match self.containers().into_iter().filter(is_meant).max_by_key(|one| one.record.created_at) {
            Some(container) => format!("{action} ({})", container.timeline.latest_action()),
            None => action.to_string(),
        }
    }

    pub fn addresses_as_text(&self) -> Vec<String> {
        self.read(|snapshot| snapshot.cni.addresses.iter().map(ToString::to_string).collect())
    }

    pub fn metadata(&self) -> &PodSandboxMetadata {
        static NONE: LazyLock<PodSandboxMetadata> = LazyLock::new(Default::default);
        self.record.config.metadata.as_ref().unwrap_or(&NONE)
    }

    /// `namespace/name`
    pub fn name(&self) -> String {
        format!("{}/{}", self.metadata().namespace, self.metadata().name)
    }

    pub fn has_name_of(&self, pod: &PodSandboxMetadata) -> bool {
        self.metadata().name == pod.name && self.metadata().namespace == pod.namespace
    }

    pub fn is_of(&self, pod: &PodSandboxMetadata) -> bool {
        self.metadata().uid == pod.uid && self.has_name_of(pod)
    }

    /// What its handler sets, over the node's settings.
    pub(super) fn spec_settings(&self) -> SpecSettings {
        self.node.spec.with(self.record.handler.as_ref().map(|handler| &handler.spec))
    }

    pub fn has_network(&self) -> bool {
        self.isolation.has_own(Namespace::Net)
    }

    /// Runs `work` in the pod's network namespace. Blocks.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if self.has_network() { Namespace::Net.visit(&self.dir(), work) } else { work() }
    }

    pub fn ensure_ready(&self) -> Result<()> {
        if self.phase() == Phase::Ready { Ok(()) } else { Err(self.not_ready()) }
    }

    pub(in crate::pod) fn not_ready(&self) -> Error {
        format_err!(Precondition, "sandbox {} ({}) is not ready", self.name(), self.id.short())
    }

    /// For a caller that the daemon can wait for no longer. A create still learns where and why it ended.
    pub(in crate::pod) fn unfinished_at_exit(&self, request: Request) -> Error {
        let create_error = self.read(|snapshot| snapshot.create_error.clone());
        let what = match create_error.filter(|_| request == Request::Create) {
            Some(ended) => format!("{ended}; undoing it"),
            None => format!("sandbox {}", self.name()),
        };
        let during = self.timeline.latest_action();
        format_err!(Unavailable, "{what} is unfinished during {during}, and belay will finish it at its next start")
    }

    /// Resolves once no create and no first pass of a teardown is under way.
    pub(in crate::pod) async fn until_settled(&self) {
        self.until(|snapshot| !matches!(snapshot.phase, Phase::Creating | Phase::Stopping)).await;
    }

    /// Resolves once the condition holds, or the sandbox is gone.
    pub(in crate::pod) async fn until(&self, condition: impl FnMut(&Snapshot) -> bool) {
        let _ = self.snapshot.clone().wait_for(condition).await;
    }

    pub(in crate::pod) fn for_containers(&self) -> Result<Pod> {
        self.ensure_ready()?;
        // kubelet does not see such a container, and would start a second copy.
        self.read(|snapshot| snapshot.unread_container.clone()).map_or(Ok(()), Err)?;
        Ok(Pod {
            id: self.id.clone(),
            span: self.span.clone(),
            config: self.record.config.clone(),
            dir: self.dir(),
            namespaces: self.isolation.pinned(),
            root: self.isolation.root(),
            cgroup: self.parent().ok_or_else(|| format_err!(Other, "the sandbox has no parent cgroup"))?,
            runtime: self.runtime(),
            settings: self.spec_settings(),
            labels: self.record.labels.as_deref().cloned(),
            is_privileged: self.record.config.is_privileged(),
        })
    }

    pub fn parent(&self) -> Option<Arc<Parent>> {
        self.read(|snapshot| snapshot.parent.clone())
    }

    /// A pod that names no parent shares the default one with others.
    pub fn own_parent(&self) -> Option<Arc<Parent>> {
        self.parent().filter(|_| !self.record.config.cgroup_parent().is_empty())
    }

    /// Its own namespaces, each with the path of its pin.
    pub fn pins(&self) -> Vec<(Namespace, PathBuf)> {
        self.isolation.pinned().into_iter().map(|namespace| (namespace, namespace.pin_in(&self.dir()))).collect()
    }

    /// The latest plugin's answer to ADD, until the DEL.
    pub fn cni_result(&self) -> Option<Value> {
        self.read(|snapshot| snapshot.cni.result())
    }

    pub(in crate::pod) fn parent_has_vanished(&self) -> bool {
        self.parent().is_some_and(|parent| parent.has_vanished())
    }

    pub(super) fn file(&self) -> RecordFile {
        RecordFile::new(&self.node.layout.pod_records(), &self.id)
    }

    pub(super) fn dir(&self) -> PathBuf {
        self.node.layout.pod_dirs().join(&self.id)
    }

    /// Holds the process that makes a user namespace, and the calls that start gVisor. It also holds the init where the
    /// pod has no cgroup, or is of format 1.
    pub(super) fn helper_cgroup(&self) -> HelperCgroup {
        self.node.cgroups.helper_cgroup(&self.id)
    }

    pub(super) fn cni_cgroup(&self) -> HelperCgroup {
        self.node.cgroups.helper_cgroup(&format!("{}-cni", self.id))
    }

    pub(super) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        crate::host::blocking(move || work(&this)).await
    }
}
