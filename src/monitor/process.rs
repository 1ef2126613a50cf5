//! How a monitor waits for a container's process and reaches an exec's command, on each [`Kernel`].

use std::ffi::OsString;
use std::os::fd::AsFd;

use nix::libc::SIGKILL;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;

use super::gvisor;
use super::kernel::Kernel;
use super::protocol::ExecJob;
use super::runtime::{Invocation, child_signals, reap};
use crate::base::error::Result;
use crate::base::id::Id;
use crate::host::cgroup::OomWatch;
use crate::host::process::Identity;

/// Where a container's exit code comes from.
pub enum ExitWatch {
    Child(SignalFd),
    Runsc,
}

impl ExitWatch {
    /// Comes after the container's start, as [`child_signals`] must.
    pub fn open(kernel: Kernel) -> Result<Self> {
        match kernel {
            Kernel::Host => child_signals().map(Self::Child),
            Kernel::Gvisor => Ok(Self::Runsc),
        }
    }

    /// Returns the exit code, if it can be known. `process` is the one that the pid file named.
    pub fn wait(&self, runtime: &Invocation, container: &Id, process: Identity, oom: &mut OomWatch) -> Option<i32> {
        match self {
            Self::Child(children) => Some(wait_for_child(process.0, children, oom)),
            // The OOM killer ends gVisor with all its containers.
            Self::Runsc => {
                gvisor::wait(runtime, container, process).ok().or_else(|| oom.check().then_some(128 + SIGKILL))
            }
        }
    }
}

fn wait_for_child(pid: i32, children: &SignalFd, oom: &mut OomWatch) -> i32 {
    loop {
        if let Some(code) = reap(pid) {
            return code;
        }
        let sources = [(children.as_fd(), PollFlags::POLLIN)].into_iter().chain(oom.wakeup());
        let mut polled: Vec<_> = sources.map(|(fd, events)| PollFd::new(fd, events)).collect();
        // An interrupted poll finds nothing ready, and is simply repeated.
        let _ = poll(&mut polled, PollTimeout::NONE);
        if polled.get(1).is_some_and(|oom| oom.any() == Some(true)) {
            oom.check();
        }
        let _ = children.read_signal();
    }
}

/// What the runtime's `exec` must be told, so that [`kill_guest_processes`] can find the command.
pub fn exec_options(job: &ExecJob) -> Vec<OsString> {
    match job.runtime.kernel {
        Kernel::Host => Vec::new(),
        Kernel::Gvisor => vec!["--internal-pid-file".into(), job.dir.join(gvisor::INNER_PID_FILE).into()],
    }
}

/// Kills those of an exec's processes that the host cannot see.
pub fn kill_guest_processes(job: &ExecJob, runtime: &Invocation) -> Result<()> {
    match job.runtime.kernel {
        Kernel::Host => Ok(()),
        Kernel::Gvisor => gvisor::kill_exec(runtime, &job.container, &job.dir),
    }
}
