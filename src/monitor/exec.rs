//! An exec's monitor: waits for the process, and kills it with all its descendants if the daemon hangs up or dies.
//!
//! The descendants carry a mark: a unique value of `RLIMIT_LOCKS`, a limit that Linux stores and hands down but has not
//! enforced since 2.4. It survives `setsid` and reparenting and costs nothing, whereas a cgroup of its own would hide
//! the container's limits from the program.

use std::ffi::OsStr;
use std::io::stdin;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};

use super::protocol::{ExecOrder, PROCESS_FILE, Report};
use super::report;
use super::runtime::{Invocation, child_signals, reap};
use crate::base::error::{Context, Result};
use crate::host::cgroup::kill_members_if;
use crate::host::fs;
use crate::host::process::{Process, read_proc};
use crate::{ensure, error};

pub fn run(order: &ExecOrder, descriptors: Vec<OwnedFd>) -> Result<()> {
    let ended = supervise(order, descriptors);
    let _ = fs::remove_tree(&order.dir);
    match ended {
        Ok(code) => {
            report(&Report::Exited(code), &[]);
            // The daemon wakes on this core, and its answer need not wait for our exit.
            std::thread::yield_now();
        }
        Err(_) => {
            let us = std::process::id() as i32;
            let is_descendant = |pid| pid != us && is_marked(pid, order.mark);
            order.cgroups.iter().try_for_each(|dir| kill_members_if(dir, is_descendant))?;
            reap(0);
        }
    }
    ended.map(drop)
}

fn supervise(order: &ExecOrder, mut stdio: Vec<OwnedFd>) -> Result<i32> {
    let runtime_copy = (stdio.len() > 3).then(|| stdio.pop()).flatten();
    let stdio: [_; 3] = stdio.try_into().map_err(|_| error!(Other, "the exec's stdio did not arrive"))?;
    setrlimit(Resource::RLIMIT_LOCKS, order.mark, order.mark)
        .context("setting RLIMIT_LOCKS, whose hard limit must be unlimited")?;
    let runtime = Invocation::new(&order.runtime, runtime_copy, &order.dir, order.tty)?;
    let process_file = order.dir.join(PROCESS_FILE);
    let args = ["--detach".as_ref(), "--process".as_ref(), process_file.as_os_str(), OsStr::new(&*order.container)];
    let spawn = || runtime.spawn_detached("exec", &args, stdio.each_ref().map(|fd| Some(fd.as_fd())));
    let call = with_oom_score(order.oom_score_adj, spawn)??;
    // Our copies of the pipes would keep them from ever closing.
    drop(stdio);
    if let Some(process) = Process::open(call.id() as i32)? {
        await_readable(process.as_fd())?;
    }
    runtime.wait("exec", call, None)?;
    let (pid, terminal, children) = (runtime.pid()?, runtime.terminal()?, child_signals()?);
    report(&Report::Ready, terminal.as_ref().map(AsFd::as_fd).as_slice());
    drop(terminal);
    loop {
        if let Some(code) = reap(pid) {
            return Ok(code);
        }
        await_readable(children.as_fd())?;
        children.read_signal()?;
    }
}

/// crun 1.8 leaves an exec with its caller's score, and ours would put it nearly out of the OOM killer's reach.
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

fn is_marked(pid: i32, mark: u64) -> bool {
    let Ok(limits) = read_proc(pid, "limits") else { return false };
    // One that has ended since it was listed may have forked first. Counting it makes the killer look again.
    let Some(limits) = limits.filter(|limits| !limits.is_empty()) else { return true };
    let hard =
        limits.lines().find_map(|line| line.strip_prefix("Max file locks")?.split_whitespace().nth(1)?.parse().ok());
    hard == Some(mark)
}
