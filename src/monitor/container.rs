//! A container's monitor: starts it, relays its stdio, and records its exit.

use std::ffi::OsStr;
use std::io::pipe;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::SocketType;

use super::log::Log;
use super::protocol::{ContainerOrder, Ending, Exit, Progress, Report, Run, SOCKET};
use super::relay::{Ends, Relay};
use super::report;
use super::runtime::Invocation;
use crate::base::error::{Context, Result};
use crate::error;
use crate::host::cgroup::{OomWatch, kill_members};
use crate::host::process::Identity;
use crate::host::{channel, now, share_pipe};

pub fn run(order: &ContainerOrder, runtime_copy: Option<OwnedFd>) -> Result<()> {
    let log = Log::open(order.log.clone())?;
    let listener =
        channel::listen(&order.bundle.join(SOCKET), SocketType::SEQPACKET).context("making the monitor's socket")?;
    let (run, ends, mut oom) = start(order, runtime_copy)?;
    let mut relay = Relay::new(ends, order.stdio.stdin_once, log, listener)?;
    order.record.set_progress(&Progress::Running(run))?;
    report(&Report::Running(run), &[]);

    let code = relay.until_exit_of(run.process.0, &mut oom);
    let ending = Ending::Waited { code, oom_killed: oom.check() };
    let exit = Exit { started_at: run.started_at, finished_at: now().max(run.started_at), ending };
    let recorded = order.record.set_progress(&Progress::Exited(exit));
    // Without a PID namespace of its own, the container's other processes do not end with the first. If one is stuck,
    // the daemon's teardown will say so.
    let _ = kill_members(&order.cgroup);
    relay.finish(code);
    Ok(recorded?.sync_data()?)
}

fn start(order: &ContainerOrder, runtime_copy: Option<OwnedFd>) -> Result<(Run, Ends, OomWatch)> {
    let runtime = Invocation::new(&order.runtime, runtime_copy, &order.bundle, order.stdio.tty)?;
    let id = OsStr::new(&*order.id);
    let ((their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?, pipe()?);
    [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].into_iter().try_for_each(share_pipe)?;
    let input = (order.stdio.stdin && !order.stdio.tty).then(|| their_stdin.as_fd());
    let stdio = [input, Some(their_stdout.as_fd()), Some(their_stderr.as_fd())];
    let create = runtime.spawn_detached("create", &["--bundle".as_ref(), order.bundle.as_ref(), id], stdio)?;
    runtime.wait("create", create, Some(&stderr))?;

    let identify = |pid| Identity::of(pid)?.ok_or_else(|| error!(Other, "process {pid} is gone"));
    let (monitor, process) = (identify(std::process::id() as i32)?, identify(runtime.pid()?)?);
    let (terminal, oom) = (runtime.terminal()?, OomWatch::open(&order.oom_counter));
    let (complaints, their_complaints) = pipe()?;
    let started_at = now();
    let start = runtime.spawn("start", &[id], [None, None, Some(their_complaints.as_fd())])?;
    runtime.wait("start", start, Some(&complaints))?;

    let ends = match terminal {
        Some(master) => Ends {
            stdin: order.stdio.stdin.then(|| master.try_clone()).transpose()?,
            output: [Some(master.try_clone()?), None],
            terminal: Some(master),
        },
        None => Ends {
            stdin: order.stdio.stdin.then(|| stdin.into()),
            output: [stdout, stderr].map(|pipe| Some(OwnedFd::from(pipe))),
            terminal: None,
        },
    };
    Ok((Run { started_at, monitor, process }, ends, oom))
}
