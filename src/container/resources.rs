//! What a container's steps hand on to each other. Only the pod's owner task has it.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Span;

use super::handle::{Container, EXEC_STARTS, Status};
use super::plan::{NewContainer, Plan};
use super::record::{Note, Record};
use super::spec::Draft;
use super::volumes::VolumeCopy;
use crate::base::api::LinuxContainerUser;
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::cdi::Edits;
use crate::format_err;
use crate::image::Lease;
use crate::monitor::progress::{Progress, Run};
use crate::node::Node;

pub struct ContainerResources {
    pub container: Arc<Container>,
    pub status: watch::Sender<Status>,
    /// Why the create or the start has failed, as the owner tells it.
    pub failure: Option<Error>,
    /// Keeps the image's layers on the disk until the container is gone.
    _layers: Vec<Lease>,
    /// Dropped at the end of the create, because it holds the environment.
    pub(super) plan: Option<Arc<Plan>>,
    /// What its CDI devices add. From their look-up until the spec.
    pub(super) cdi: Option<Box<Edits>>,
    /// The node's path of each mount, with no link in it. From the look-up until the commit.
    pub(super) mount_sources: Vec<PathBuf>,
    /// From the spec until NRI plugins have seen it.
    pub(super) draft: Option<Box<Draft>>,
    /// From the spec to the commit.
    pub(super) user: Option<LinuxContainerUser>,
    /// From the spec until the volumes are filled.
    pub(super) volumes: Option<Box<VolumeCopy>>,
    /// Whether this daemon has begun to start it.
    pub(super) was_started_here: bool,
    /// From the launch until the exit is watched.
    pub(super) unwatched: Option<Run>,
    /// Whether its teardown was due when this daemon started.
    pub(super) is_left_over: bool,
}

impl ContainerResources {
    pub fn create(node: &Arc<Node>, new: NewContainer) -> Self {
        let NewContainer { id, record, plan, layers } = new;
        let state = Self::new(node, id, record, Progress::Creating, layers, &plan.pod.span);
        Self { plan: Some(Arc::new(plan)), ..state }
    }

    pub(super) fn new(
        node: &Arc<Node>,
        id: Id,
        record: Record,
        progress: Progress,
        layers: Vec<Lease>,
        pod: &Span,
    ) -> Self {
        let span =
            tracing::error_span!(parent: pod, "container", container = record.metadata.name, container_id = id.short());
        let status = watch::Sender::new(Status {
            progress,
            may_have_processes: false,
            message: String::new(),
            user: None,
            resources: record.resources.clone(),
            by_plugins: None,
            launch: (0, 0),
        });
        let container = Arc::new(Container {
            id,
            record,
            span,
            token: CancellationToken::new(),
            timeline: Default::default(),
            node: node.clone(),
            status: status.subscribe(),
            launches: TaskTracker::new(),
            exec_starts: Semaphore::new(EXEC_STARTS),
            meters: Default::default(),
            post_start: Default::default(),
        });
        Self {
            container,
            status,
            failure: None,
            _layers: layers,
            plan: None,
            cdi: None,
            mount_sources: Vec::new(),
            draft: None,
            user: None,
            volumes: None,
            was_started_here: false,
            unwatched: None,
            is_left_over: false,
        }
    }

    pub(super) fn plan(&self) -> Result<Arc<Plan>> {
        self.plan.clone().ok_or_else(|| format_err!(Other, "the create is over"))
    }

    pub(super) fn publish_note(&self, note: Note) {
        self.status.send_modify(|status| match note {
            Note::User(user) => status.user = Some(user),
            Note::Resources(resources) => status.resources = Some(resources),
            Note::Message(message) => status.message = message,
            Note::ByPlugins(done) => status.by_plugins = Some(done),
        });
    }
}
