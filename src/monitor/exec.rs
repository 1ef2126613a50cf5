//! An exec's monitor: waits for the process, and kills it with all its descendants if the daemon hangs up or dies.
//!
//! A command with a terminal is not killed. It gets a hang-up when the daemon closes that terminal, as under ssh.

use std::ffi::{OsStr, OsString};
use std::io::stdin;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::slice;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::daemon::report;
use super::descendants::Descendants;
use super::process::{exec_options, kill_guest_processes};
use super::protocol::{ExecJob, PROCESS_FILE, Report};
use super::runtime::{Invocation, adopt_orphans, child_signals, reap};
use crate::base::error::{Context, Result};
use crate::host::fs;
use crate::host::process::Process;
use crate::{ensure, format_err};

pub fn run(job: &ExecJob, stdio: Vec<OwnedFd>) -> Result<()> {
    let mut descendants = Descendants::mark(job.mark)?;
    adopt_orphans()?;
    let runtime = Invocation::new(&job.runtime, &job.dir, job.tty)?;
    let started = start(job, &runtime, stdio);
    let ended = started.clone().and_then(wait);
    if ended.is_err() {
        // If the runtime does not answer, the command ends with its container.
        let _ = kill_guest_processes(job, &runtime);
    }
    let _ = fs::remove_tree(&job.dir);
    if let Ok(code) = ended {
        report(&Report::Exited(code), &[]);
        // The daemon wakes on this core, and its answer need not wait for our exit.
        std::thread::yield_now();
        return Ok(());
    }
    if job.tty && started.is_ok() && job.runtime.kernel.features().child_processes {
        return Ok(());
    }
    // Our own cgroup has the monitor of every other exec too, and is searched only if the OCI runtime may be in it.
    let [_, container] = &job.cgroups;
    match started {
        Ok(command) => descendants.kill_command(command).and(descendants.kill_all(slice::from_ref(container)))?,
        Err(_) => descendants.kill_all(&job.cgroups)?,
    }
    reap(0);
    ended.map(drop)
}

/// Returns the command's pid.
fn start(job: &ExecJob, runtime: &Invocation, stdio: Vec<OwnedFd>) -> Result<i32> {
    let stdio: [_; 3] = stdio.try_into().map_err(|_| format_err!(Other, "the exec's stdio did not arrive"))?;
    let process_file = job.dir.join(PROCESS_FILE);
    let options = exec_options(job);
    let mut args = vec!["--detach".as_ref(), "--process".as_ref(), process_file.as_os_str()];
    args.extend(options.iter().map(OsString::as_os_str));
    args.push(OsStr::new(&*job.container));
    let spawn = || runtime.spawn_detached("exec", &args, stdio.each_ref().map(|fd| Some(fd.as_fd())));
    let call = with_oom_score(job.oom_score_adj, spawn)??;
    // Our copies of the pipes would keep them from ever closing.
    drop(stdio);
    if job.runtime.kernel.features().interruptible_exec
        && let Some(process) = Process::open(call.id() as i32)?
    {
        await_readable(process.as_fd())?;
    }
    runtime.wait("exec", call, None)?;
    let pid = runtime.pid()?;
    let terminal = runtime.terminal()?;
    report(&Report::Ready, terminal.as_ref().map(AsFd::as_fd).as_slice());
    Ok(pid)
}

fn wait(pid: i32) -> Result<i32> {
    let children = child_signals()?;
    loop {
        if let Some(code) = reap(pid) {
            return Ok(code);
        }
        await_readable(children.as_fd())?;
        children.read_signal()?;
    }
}

/// For a score of 0, crun before 1.9 leaves an exec with its caller's, and ours would put it nearly out of the OOM
/// killer's reach.
fn with_oom_score<T>(score: Option<i32>, spawn: impl FnOnce() -> T) -> Result<T> {
    const FILE: &str = "/proc/self/oom_score_adj";
    let Some(score) = score else { return Ok(spawn()) };
    let own = std::fs::read(FILE).context(FILE)?;
    std::fs::write(FILE, score.to_string()).context(FILE)?;
    let spawned = spawn();
    let _ = std::fs::write(FILE, own);
    Ok(spawned)
}

/// Fails if the daemon hangs up first.
fn await_readable(fd: BorrowedFd) -> Result<()> {
    let daemon = stdin();
    let mut polled = [fd, daemon.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    poll(&mut polled, PollTimeout::NONE)?;
    ensure!(polled[1].any() != Some(true), Aborted, "cancelled");
    Ok(())
}
