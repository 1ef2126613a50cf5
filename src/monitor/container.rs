//! A container's monitor: starts it, relays its stdio, and records its exit.

use std::ffi::OsStr;
use std::io::pipe;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::net::SocketType;

use super::daemon::report;
use super::log::Log;
use super::process::ExitWatch;
use super::progress::ProgressFiles;
use super::progress::{Ending, Exit, Progress, Run};
use super::protocol::{ContainerOrder, Report, SHARED_COPIES_FILE, SOCKET};
use super::relay::{Ends, Relay};
use super::runtime::{Invocation, adopt_orphans};
use crate::base::error::{Context, Result};
use crate::format_err;
use crate::host::cgroup::{OomWatch, kill_members};
use crate::host::process::Identity;
use crate::host::{channel, fs, now, propagation, share_pipe};

const RECORD_RETRY: Duration = Duration::from_millis(250);

pub fn run(order: &ContainerOrder) -> Result<()> {
    let log = Log::open(order.log.clone())?;
    let listener =
        channel::listen(&order.bundle.join(SOCKET), SocketType::SEQPACKET).context("making the monitor's socket")?;
    let runtime = Invocation::new(&order.runtime, &order.bundle, order.stdio.tty)?;
    if order.runtime.kernel.features().child_processes {
        adopt_orphans()?;
    }
    let (run, ends, mut oom) = start(order, &runtime)?;
    let exit_watch = ExitWatch::open(order.runtime.kernel)?;
    // On a thread of its own, because a write to the log can block for ever, and the exit must still be recorded.
    let relay = Relay::new(ends, order.stdio.stdin_once, log, listener)?.spawn()?;
    let progress = ProgressFiles::new(order.record.clone(), &order.bundle);
    retry_until_recorded(order, || progress.write(Progress::Running(run)))?;
    report(&Report::Running(run), &[]);

    let code = exit_watch.wait(&runtime, &order.id, run.process, &mut oom);
    let ending = code.map_or(Ending::Unknown, |code| Ending::Waited { code, oom_killed: oom.check() });
    let exit = Exit { started_at: run.started_at, finished_at: now().max(run.started_at), ending };
    // The daemon can read this before the sync, which also makes up for a failure.
    let _ = progress.write(Progress::Exited(exit));
    // Without a PID namespace of its own, the container's other processes do not end with the first. If one is stuck,
    // the daemon's teardown will say so.
    let _ = kill_members(&order.cgroup);
    relay.tell_exit(code.unwrap_or(u8::MAX.into()));
    let synced = retry_until_recorded(order, || progress.write_and_sync(Progress::Exited(exit)));
    relay.join();
    synced
}

/// Only this process knows what it has to record, so it goes on trying for as long as the container has a record.
fn retry_until_recorded(order: &ContainerOrder, write: impl Fn() -> Result<()>) -> Result<()> {
    loop {
        match write() {
            Err(_) if order.record.may_exist() => std::thread::sleep(RECORD_RETRY),
            written => return written,
        }
    }
}

fn start(order: &ContainerOrder, runtime: &Invocation) -> Result<(Run, Ends, OomWatch)> {
    let id = OsStr::new(&*order.id);
    let ((their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?, pipe()?);
    [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].into_iter().try_for_each(share_pipe)?;
    let input = (order.stdio.stdin && !order.stdio.tty).then(|| their_stdin.as_fd());
    let stdio = [input, Some(their_stdout.as_fd()), Some(their_stderr.as_fd())];
    let copies = fs::if_exists(std::fs::read(order.bundle.join(SHARED_COPIES_FILE))).context(SHARED_COPIES_FILE)?;
    let copies: Vec<_> = copies.map_or(Ok(Vec::new()), |json| serde_json::from_slice(&json))?;
    propagation::with_copies(&copies, || {
        let create = runtime.spawn_detached("create", &["--bundle".as_ref(), order.bundle.as_ref(), id], stdio)?;
        runtime.wait("create", create, Some(&stderr))
    })?;

    let identify = |pid| Identity::of(pid)?.ok_or_else(|| format_err!(Other, "process {pid} is gone"));
    let monitor = identify(std::process::id() as i32)?;
    let process = identify(runtime.pid()?)?;
    let terminal = runtime.terminal()?;
    let oom = OomWatch::open(&order.oom_counter);
    let (complaints, their_complaints) = pipe()?;
    let started_at = now();
    let has_stdio = order.runtime.kernel.features().stdio_from_create;
    let stdio = if has_stdio { [None, None, Some(their_complaints.as_fd())] } else { stdio };
    let start = runtime.spawn("start", &[id], stdio)?;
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
