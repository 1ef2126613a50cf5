//! What a sandbox's steps hand on to each other. Only the pod's owner task has it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::cni::PodNetwork;
use super::containers::Answers;
use super::handle::{Sandbox, Snapshot};
use super::isolation::Isolation;
use super::steps::Step;
use super::stored::{Intent, Note, Progress, Record, Stage, Stored};
use super::timeline::Timeline;
use crate::base::api::PodSandboxMetadata;
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::format_err;
use crate::host::namespace::Unpinned;
use crate::lifecycle::{Goal, Machine, Phase};
use crate::node::Node;
use crate::pod::mailbox::Mailbox;

/// A new sandbox is left out of lists for this long. kubelet backs off after a failed create only if it never saw it.
const LISTED_AFTER: Duration = Duration::from_secs(1);

pub struct State {
    pub sandbox: Arc<Sandbox>,
    pub snapshot: watch::Sender<Snapshot>,
    /// As last written to the record.
    pub(super) progress: Progress,
    pub(super) network: PodNetwork,
    /// Namespaces that were made during the first step, until they are pinned or the teardown begins.
    pub(super) unpinned: Option<Result<Unpinned>>,
    /// From the release of `Processes` until that of `Containers`.
    pub(super) container_stops: Option<Answers>,
}

impl State {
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
        let snapshot = watch::Sender::new(Snapshot {
            phase: Phase::Creating,
            goal: Goal::Run,
            cause: None,
            held: BTreeSet::new(),
            unlisted_until: Some(Instant::now() + LISTED_AFTER),
            is_removed: false,
            parent: None,
            cni: Default::default(),
            resources: None,
            containers: Vec::new(),
            unread_container: None,
            timeline: Timeline::default(),
        });
        let sandbox = Arc::new(Sandbox {
            span: tracing::error_span!(parent: None, "pod", namespace, name, %id),
            id,
            record,
            token: CancellationToken::new(),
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
        Self { sandbox, snapshot, network, progress: Progress::NEW, unpinned: None, container_stops: None }
    }

    /// Takes up a sandbox that an earlier daemon left. Blocks.
    pub fn recover<'a>(
        node: &Arc<Node>,
        id: Id,
        stored: Stored,
        isolation: Isolation,
        unread_container: Option<Error>,
        mailbox: Mailbox,
        others: impl Iterator<Item = &'a Arc<Sandbox>>,
    ) -> (Self, Machine<Step>) {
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
        let mut state = Self { progress, ..Self::new(node, id, record, isolation, mailbox, others) };
        state.snapshot.send_modify(|snapshot| {
            snapshot.unlisted_until = None;
            snapshot.parent = parent.map(Arc::new);
            snapshot.is_removed = progress.is_removed;
            snapshot.unread_container = unread_container;
        });
        let saved = state.sandbox.record.attachment.as_ref().map(|saved| &saved.network);
        state.network.update(|cni| cni.recover(&progress, &notes, saved));
        notes.into_iter().for_each(|note| state.take_note(note));
        let goal = progress.stage.goal_after_restart(same_boot && state.is_intact());
        if goal == Goal::Run {
            state.network.update(|cni| cni.is_connected = cni.started_plugins > 0);
            // A sandbox of format 1 may have none. Without it, only its network series are missing.
            let _ = state.sandbox.make_placeholder();
        }
        (state, Machine::recover(Step::Commit, goal))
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

    /// Applies a note of the record to what is in memory.
    pub(super) fn take_note(&mut self, note: Note) {
        self.snapshot.send_modify(|snapshot| match note {
            // The network keeps these.
            Note::CniResult(_) | Note::CniDeleted(_) | Note::CniDelFailed(_) | Note::CniDelEnded => {}
            Note::Resources(resources) => snapshot.resources = Some(resources),
            Note::FirstCause(cause) => {
                snapshot.timeline.create_error = cause.during_create.then(|| format_err!(Aborted, "{}", cause.message));
                snapshot.timeline.recorded_cause = Some(cause);
            }
        });
    }

    /// Names, in the timeline, the part of the running step that begins now.
    pub(super) fn begin_part(&self, part: String) {
        self.snapshot.send_modify(|snapshot| snapshot.timeline.begin_part(part));
    }
}
