//! A container's monitor: starts it, relays its stdio, and records its exit.

use std::ffi::OsStr;
use std::io::pipe;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::net::SocketType;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};

use super::daemon::{await_daemon, report};
use super::log::Log;
use super::process::ExitWatch;
use super::progress::ProgressFiles;
use super::progress::{Ending, Exit, Progress, Run};
use super::protocol::{ContainerJob, Report, SHARED_COPIES_FILE, SOCKET};
use super::relay::{Ends, Relay};
use super::runtime::{Invocation, adopt_orphans};
use crate::base::error::{Context, Result};
use crate::format_err;
use crate::host::cgroup::{OomWatch, kill_members};
use crate::host::process::Identity;
use crate::host::{channel, fs, now, propagation, share_pipe};

const RECORD_RETRY: Duration = Duration::from_millis(250);

pub fn run(job: &ContainerJob) -> Result<()> {
    let log = Log::open(job.log.clone(), job.longest_log_line)?;
    let listener =
        channel::listen(&job.bundle.join(SOCKET), SocketType::SEQPACKET).context("making the monitor's socket")?;
    let runtime = Invocation::new(&job.runtime, &job.bundle, job.stdio.tty)?;
    if job.runtime.kernel.features().child_processes {
        adopt_orphans()?;
    }
    let (run, ends, mut oom) = start(job, &runtime)?;
    let exit_watch = ExitWatch::open(job.runtime.kernel)?;
    // On a thread of its own, because a write to the log can block for ever, and the exit must still be recorded.
    let relay = Relay::new(ends, job.stdio.stdin_once, log, listener)?.spawn()?;
    let progress = ProgressFiles::new(job.record.clone(), &job.bundle);
    retry_until_recorded(job, || progress.write(Progress::Running(run)))?;
    report(&Report::Running(run), &[]);

    let code = exit_watch.wait(&runtime, &job.id, run.process, &mut oom);
    let ending = code.map_or(Ending::Unknown, |code| Ending::Waited { code, oom_killed: oom.check() });
    let exit = Exit { started_at: run.started_at, finished_at: now().max(run.started_at), ending };
    // The daemon can read this before the sync, which also makes up for a failure.
    let _ = progress.write(Progress::Exited(exit));
    // Without a PID namespace of its own, the container's other processes do not end with the first. If one is stuck,
    // the daemon's teardown will say so.
    let _ = kill_members(&job.cgroup);
    relay.tell_exit(code.unwrap_or(u8::MAX.into()));
    let synced = retry_until_recorded(job, || progress.write_and_sync(Progress::Exited(exit)));
    relay.join();
    synced
}

/// Only this process knows what it has to record, so it goes on trying for as long as the container has a record.
fn retry_until_recorded(job: &ContainerJob, write: impl Fn() -> Result<()>) -> Result<()> {
    loop {
        match write() {
            Err(_) if job.record.may_exist() => std::thread::sleep(RECORD_RETRY),
            written => return written,
        }
    }
}

fn start(job: &ContainerJob, runtime: &Invocation) -> Result<(Run, Ends, OomWatch)> {
    let id = OsStr::new(&*job.id);
    let ((their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?, pipe()?);
    [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].into_iter().try_for_each(share_pipe)?;
    let input = (job.stdio.stdin && !job.stdio.tty).then(|| their_stdin.as_fd());
    let stdio = [input, Some(their_stdout.as_fd()), Some(their_stderr.as_fd())];
    let copies = fs::if_exists(std::fs::read(job.bundle.join(SHARED_COPIES_FILE))).context(SHARED_COPIES_FILE)?;
    let copies: Vec<_> = copies.map_or(Ok(Vec::new()), |json| serde_json::from_slice(&json))?;
    propagation::with_copies(&copies, || {
        let create = runtime.spawn_detached("create", &["--bundle".as_ref(), job.bundle.as_ref(), id], stdio)?;
        runtime.wait("create", create, Some(&stderr))
    })?;

    let identify = |pid| Identity::of(pid)?.ok_or_else(|| format_err!(Other, "process {pid} is gone"));
    let monitor = identify(std::process::id() as i32)?;
    let process = identify(runtime.pid()?)?;
    let terminal = runtime.terminal()?;
    if job.pauses_before_start {
        report(&Report::Created(process.0), &[]);
        await_daemon()?;
    }
    let oom = OomWatch::open(&job.oom_counter);
    let (complaints, their_complaints) = pipe()?;
    let started_at = now();
    let has_stdio = job.runtime.kernel.features().stdio_from_create;
    let stdio = if has_stdio { [None, None, Some(their_complaints.as_fd())] } else { stdio };
    let start = runtime.spawn("start", &[id], stdio)?;
    runtime.wait("start", start, Some(&complaints))?;

    let ends = match terminal {
        Some(master) => Ends {
            stdin: job.stdio.stdin.then(|| master.try_clone()).transpose()?,
            output: [Some(master.try_clone()?), None],
            // Without it the container still runs, and only what it writes after closing its terminal is lost.
            terminal_peer: ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
                .ok(),
            terminal: Some(master),
        },
        None => Ends {
            stdin: job.stdio.stdin.then(|| stdin.into()),
            output: [stdout, stderr].map(|pipe| Some(OwnedFd::from(pipe))),
            terminal: None,
            terminal_peer: None,
        },
    };
    Ok((Run { started_at, monitor, process }, ends, oom))
}
