//! A container as everyone sees it: what never changes, and the status that its owner last published.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Span;

use super::meters::Meters;
use super::post_start::PostStart;
use super::record::{ByPlugins, Record};
use crate::base::api::{LinuxContainerResources, LinuxContainerUser};
use crate::base::error::{Error, Kind, Result};
use crate::base::failpoint;
use crate::base::id::Id;
use crate::format_err;
use crate::host::cgroup::HelperCgroup;
use crate::host::record::RecordFile;
use crate::lifecycle::Timeline;
use crate::monitor::progress::ProgressFiles;
use crate::monitor::progress::{Progress, Run};
use crate::node::Node;

/// More would compete for the container's CPU time with the commands that have started, and make those time out. It is
/// half of the node's quota, so one container's execs leave room for the others'.
pub(super) const EXEC_STARTS: usize = 8;

pub struct Container {
    pub id: Id,
    pub record: Record,
    pub span: Span,
    /// Fired by the owner when the container begins to end. Slow steps watch it.
    pub token: CancellationToken,
    pub timeline: Timeline,
    pub(super) node: Arc<Node>,
    pub(super) status: watch::Receiver<Status>,
    /// The execs whose monitors are being launched, and the calls to runsc. They do not go through the owner, so the
    /// teardown waits for them.
    pub(super) launches: TaskTracker,
    /// Places for the execs that are being started.
    pub(super) exec_starts: Semaphore,
    pub(super) meters: Meters,
    pub post_start: PostStart,
}

#[derive(Clone, Debug)]
pub struct Status {
    pub progress: Progress,
    /// False once the teardown has seen that none of its processes is left, and before the start.
    pub may_have_processes: bool,
    /// Why it could not start, or why its exit code is unknown.
    pub message: String,
    pub user: Option<LinuxContainerUser>,
    pub resources: Option<Box<LinuxContainerResources>>,
    pub by_plugins: Option<Box<ByPlugins>>,
    /// Its first process and the time of its start, as soon as each is known. NRI plugins learn them before CRI does.
    pub(super) launch: (i32, i64),
}

impl Container {
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub fn progress(&self) -> Progress {
        self.status.borrow().progress
    }

    /// Resolves once it is ending and none of its processes is left. The rest of its teardown may take longer.
    pub async fn processes_ended(&self) {
        self.token.cancelled().await;
        let _ = self.status.clone().wait_for(|status| !status.may_have_processes).await;
    }

    pub fn stopped_during_create(&self) -> Error {
        self.aborted_or("was stopped during its create")
    }

    pub fn stopped_while_starting(&self) -> Error {
        self.aborted_or("was stopped while it was starting")
    }

    /// An abort has left its own explanation in the status.
    fn aborted_or(&self, what: &str) -> Error {
        match &*self.status.borrow().message {
            "" => format_err!(Aborted, "container {:?} {what}", self.record.metadata.name),
            explanation => Error::new(Kind::Aborted, explanation),
        }
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.run().map(drop)
    }

    pub fn pid(&self) -> Option<i32> {
        self.run().ok().map(|run| run.process.0)
    }

    pub(super) fn run(&self) -> Result<Run> {
        match self.progress() {
            Progress::Running(run) => Ok(run),
            _ => Err(format_err!(Precondition, "container {} is not running", self.id.short())),
        }
    }

    pub(super) fn file(&self) -> RecordFile {
        RecordFile::new(&self.node.layout.container_records(), &self.id)
    }

    pub(super) fn progress_files(&self) -> ProgressFiles {
        ProgressFiles::new(self.file(), &self.bundle())
    }

    pub(super) fn layer_dir(&self) -> PathBuf {
        self.node.layout.container_records().join(&self.id)
    }

    /// Has the overlay's `upper` and `work`, and the image's volumes. cadvisor measures a directory only under this name.
    /// Blocks.
    pub fn files_dir(&self) -> PathBuf {
        let is_of_format_1 = self.layer_dir().join("upper").exists();
        if is_of_format_1 { self.layer_dir() } else { self.layer_dir().join("diff") }
    }

    pub(super) fn bundle(&self) -> PathBuf {
        self.node.layout.bundles().join(&self.id)
    }

    /// Where its processes are listed.
    pub(super) fn cgroup_dir(&self) -> PathBuf {
        self.node.cgroups.members_dir(&self.record.cgroup)
    }

    /// Holds its monitors, and their calls to the OCI runtime.
    pub(super) fn helper_cgroup(&self) -> HelperCgroup {
        self.node.cgroups.helper_cgroup(&self.id)
    }

    pub(super) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        crate::host::blocking(move || work(&this)).await
    }

    /// Blocking work that is not a step, and so needs failpoints of its own.
    pub(super) async fn at_failpoint<T: Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        failpoint::around(name, &self.id, self.blocking(work)).await
    }
}
