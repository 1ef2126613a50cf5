//! What a sandbox's steps hand on to each other. Only the pod's owner task has it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Shared};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::cni::PodNetwork;
use super::handle::Sandbox;
use super::isolation::Isolation;
use super::snapshot::Snapshot;
use super::stored::{FirstCause, Intent, Note, Record, RecordHeader, Stage, Stored};
use crate::base::api::PodSandboxMetadata;
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::container::Container;
use crate::host::cgroup::Parent;
use crate::lifecycle::Goal;
use crate::node::Node;
use crate::pod::mailbox::{Mailbox, PodSize};

/// A new sandbox is left out of lists for this long. kubelet backs off after a failed create only if it never saw it.
const LISTED_AFTER: Duration = Duration::from_secs(1);

/// The first error among the containers' answers to a request.
pub(super) type Answers = Shared<BoxFuture<'static, Result<()>>>;

pub struct SandboxResources {
    pub sandbox: Arc<Sandbox>,
    /// No step reads this. The network and a resize write to it, since plugins must see the change before they end.
    pub snapshot: watch::Sender<Snapshot>,
    /// As last written to the record.
    pub(super) progress: RecordHeader,
    /// Known once the record is written.
    pub(super) parent: Option<Arc<Parent>>,
    pub network: PodNetwork,
    pub(super) resources: Option<Box<PodSize>>,
    /// Why the record of one more container could not be read. This daemon can neither list nor stop that one.
    pub(super) unread_container: Option<Error>,
    pub teardown: Teardown,
    /// From the release of `ContainerProcesses` until that of `Containers`.
    pub(super) container_stops: Option<Answers>,
}

/// What the owner tells the releases before each of them.
pub struct Teardown {
    pub goal: Goal,
    /// Absent if an earlier daemon began the teardown.
    pub first_cause: Option<FirstCause>,
    pub containers: Vec<Arc<Container>>,
}

impl SandboxResources {
    /// `others` are the node's other sandboxes.
    pub fn new<'a>(
        node: &Arc<Node>,
        id: Id,
        record: Record,
        isolation: Isolation,
        mailbox: Mailbox,
        mut others: impl Iterator<Item = &'a Arc<Sandbox>>,
    ) -> Self {
        let pod = record.config.metadata.clone().unwrap_or_default();
        let same_name = others.find(|other| other.has_name_of(&pod)).map(|other| other.same_name.clone());
        let PodSandboxMetadata { namespace, name, .. } = pod;
        let snapshot = watch::Sender::new(Snapshot::new(Instant::now() + LISTED_AFTER));
        let sandbox = Arc::new(Sandbox {
            span: tracing::error_span!(parent: None, "pod", namespace, name, %id),
            id,
            record,
            token: CancellationToken::new(),
            timeline: Default::default(),
            calls: Default::default(),
            plugin: Default::default(),
            cpu: Default::default(),
            mailbox,
            abandoned: CancellationToken::new(),
            del_is_due: Default::default(),
            node: node.clone(),
            isolation,
            same_name: same_name.unwrap_or_default(),
            snapshot: snapshot.subscribe(),
        });
        sandbox.same_name.insert(&sandbox);
        let network = PodNetwork::new(sandbox.clone(), snapshot.clone());
        Self {
            sandbox,
            snapshot,
            progress: RecordHeader::NEW,
            parent: None,
            network,
            resources: None,
            unread_container: None,
            teardown: Teardown { goal: Goal::Run, first_cause: None, containers: Vec::new() },
            container_stops: None,
        }
    }

    /// Takes up a sandbox that an earlier daemon left, and says what is to become of it. Blocks.
    pub fn recover<'a>(
        node: &Arc<Node>,
        id: Id,
        stored: Stored,
        isolation: Isolation,
        unread_container: Option<Error>,
        mailbox: Mailbox,
        others: impl Iterator<Item = &'a Arc<Sandbox>>,
    ) -> (Self, Goal) {
        let Stored { mut progress, intent: Intent { sandbox: record, mut parent }, notes } = stored;
        let same_boot = record.boot_id == node.boot_id;
        if !same_boot && progress.stage == Stage::Creating {
            // A power cut may have cost the record all of its progress: the pod may even have run.
            progress.stage = Stage::Stopped;
            progress.started_plugins = record.attachment.as_ref().map_or(0, |saved| saved.network.plugins.len());
        }
        if let Some(parent) = parent.as_mut().filter(|_| same_boot && progress.holds_parent) {
            node.cgroups.refresh_inodes(parent);
            node.parent_claims.restore(&id, parent);
        }
        let new = Self::new(node, id, record, isolation, mailbox, others);
        let mut state = Self { progress, parent: parent.map(Arc::new), unread_container, ..new };
        state.snapshot.send_modify(|snapshot| snapshot.unlisted_until = None);
        let saved = state.sandbox.record.attachment.as_ref().map(|saved| &saved.network);
        state.network.update(|cni| cni.recover(&progress, &notes, saved));
        for note in notes {
            match note {
                Note::Resources(resources) => state.resources = Some(resources),
                Note::FirstCause(cause) => state.snapshot.send_modify(|snapshot| snapshot.recover_cause(cause)),
                Note::CniResult(_) | Note::CniDeleted(_) | Note::CniDelFailed(_) | Note::CniDelEnded => {}
            }
        }
        let goal = progress.stage.goal_after_restart(same_boot && state.is_intact());
        if goal == Goal::Run {
            state.network.update(|cni| cni.is_connected = cni.started_plugins > 0);
        }
        (state, goal)
    }

    /// Whether all that made it ready is still there. Blocks.
    fn is_intact(&self) -> bool {
        let sandbox = &self.sandbox;
        let init = self.progress.init.map(|init| init.open());
        // An error while looking is not a death.
        let has_init = !matches!(init, Some(Ok(None)));
        let has_pins = sandbox.isolation.pinned().iter().all(|namespace| namespace.may_be_pinned_in(&sandbox.dir()));
        let has_address = !sandbox.has_network() || !self.network.state().addresses.is_empty();
        has_init && has_pins && has_address && sandbox.has_files()
    }

    /// Fills in its part of the snapshot.
    pub fn describe(&self, snapshot: &mut Snapshot) {
        snapshot.is_hidden = self.progress.is_removed;
        snapshot.parent.clone_from(&self.parent);
        snapshot.resources.clone_from(&self.resources);
        snapshot.unread_container.clone_from(&self.unread_container);
    }

    /// Stands for the sandbox of containers that have none that can be read. CRI does not know it, and it holds nothing.
    pub fn stand_in(node: &Arc<Node>, id: Id, mailbox: Mailbox) -> Self {
        let record = Record::stand_in(&id, &node.boot_id);
        let state = Self::new(node, id, record, Isolation::default(), mailbox, std::iter::empty());
        Self { progress: RecordHeader { is_removed: true, ..RecordHeader::NEW }, ..state }
    }
}
