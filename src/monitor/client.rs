//! The daemon's side of a monitor.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use super::protocol::{Job, Report};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::id::Id;
use crate::host::blocking;
use crate::host::cgroup::HelperCgroup;
use crate::host::channel::{self, Channel};
use crate::host::mount::Detached;
use crate::host::process::Process;
use crate::host::program::{Program, find_program};
use crate::{bail, format_err};

const NAME: &str = "belay-monitor";

/// `belay-monitor` is found beside `belay`.
pub fn locate() -> Result<PathBuf> {
    let daemon = std::env::current_exe().context("finding belay's own path")?;
    let dir = daemon.parent().unwrap_or(Path::new("/"));
    find_program(NAME, [dir])
        .ok_or_else(|| format_err!(Precondition, "{NAME} is not in {}; install it beside belay", dir.display()))
}

pub struct Monitor {
    /// `None` once someone else has taken over the waiting.
    process: Option<Process>,
    pid: i32,
    channel: Channel,
}

impl Monitor {
    /// Starts a monitor for the sandbox or container `id`.
    pub async fn launch(
        path: &Path,
        id: &Id,
        helper_cgroup: &HelperCgroup,
        job: Job,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Self> {
        let role = match job {
            Job::Container(_) => "container",
            Job::Exec(_) => "exec",
            Job::UserNamespace(_) => "userns",
            Job::Init { .. } => "init",
        };
        let (ours, theirs) = channel::pair().context("making a socket for the monitor")?;
        let channel = Channel::new(ours)?;
        channel.send(&serde_json::to_vec(&job)?, descriptors).await.context("instructing the monitor")?;
        // The arguments are only for whoever runs `ps`.
        let mut program = Program::new(path, [role, id]);
        let helper_cgroup = helper_cgroup.clone();
        let is_pid_1 = matches!(job, Job::Init { in_host_pids: false, .. });
        let process = blocking(move || {
            // The pod's containers can see the init, and must not be able to write to its `/proc/1/exe`.
            let sealed = is_pid_1.then(|| Detached::copy_of(&program.path, false)?.read_only()).transpose()?;
            program.path = sealed.as_ref().map_or(program.path, Detached::path);
            program.spawn(&helper_cgroup, [Some(theirs.as_fd()), None, None])
        });
        process.await.map(|process| Self { pid: process.pid(), process: Some(process), channel })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// The next report other than a failure, and any descriptor that came with it.
    pub async fn report(&self) -> Result<(Report, Option<OwnedFd>)> {
        let mut packet = self.channel.receive().await.context("listening to the monitor")?;
        match serde_json::from_slice(&packet.bytes) {
            Ok(Report::Failed { message, invalid }) => {
                Err(Error::new(if invalid { Kind::Invalid } else { Kind::Other }, message))
            }
            Ok(report) => Ok((report, packet.descriptors.pop())),
            Err(_) if packet.bytes.is_empty() => bail!(Other, "the monitor was killed"),
            Err(error) => Err(error).context("reading the monitor's report"),
        }
    }

    pub async fn go_on(&self) -> Result<()> {
        self.channel.send(b"go", &[]).await.context("instructing the monitor")
    }

    /// Ends any monitor but a container's, and waits until it has cleaned up.
    pub async fn dismiss(&self) {
        self.channel.hang_up();
        if let Some(process) = &self.process {
            process.ended().await;
        }
    }

    /// Leaves the reaping to the caller.
    pub fn detach(mut self) {
        self.process = None;
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.channel.hang_up();
        if let Some(process) = self.process.take() {
            process.reap_later();
        }
    }
}
