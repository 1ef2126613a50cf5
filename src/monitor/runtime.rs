//! Calling the OCI runtime, and taking over the process that it leaves behind.

use std::ffi::{OsStr, OsString};
use std::io::{PipeReader, Read, pipe};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rustix::net::{SocketFlags, SocketType};
use rustix::process::WaitOptions;

use super::protocol::{PID_FILE, Runtime};
use crate::base::error::{Context, Error, Result};
use crate::base::text::excerpt;
use crate::host::subprocess::pending_bytes;
use crate::host::{channel, fs};
use crate::{ensure, format_err};

const LOG: &str = "runtime.log";
const CONSOLE: &str = "console.sock";

impl Runtime {
    /// The options that come before any verb.
    pub fn global_args(&self) -> Vec<OsString> {
        let mut args = Vec::from_iter(self.args.iter().map(OsString::from));
        args.extend(["--root".into(), self.root.clone().into()]);
        args.extend(self.systemd.then(|| "--systemd-cgroup".into()));
        args
    }
}

/// One `create` or `exec`, with the directory in which the runtime leaves its answers.
pub struct Invocation<'a> {
    runtime: &'a Runtime,
    dir: &'a Path,
    console: Option<Console>,
}

struct Console {
    listener: OwnedFd,
    /// By way of `_dir`, to fit in a socket address.
    address: PathBuf,
    _dir: std::fs::File,
}

impl<'a> Invocation<'a> {
    pub fn new(runtime: &'a Runtime, dir: &'a Path, tty: bool) -> Result<Self> {
        let console = || -> std::io::Result<Console> {
            let open = std::fs::File::open(dir)?;
            let address =
                format!("/proc/{}/fd/{}/{CONSOLE}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&open));
            Ok(Console {
                listener: channel::listen(&dir.join(CONSOLE), SocketType::STREAM)?,
                address: address.into(),
                _dir: open,
            })
        };
        let console = tty.then(console).transpose().context("making the console socket")?;
        Ok(Self { runtime, dir, console })
    }

    /// Absent stdio is `/dev/null`.
    pub fn spawn(&self, verb: &str, args: &[&OsStr], stdio: [Option<BorrowedFd>; 3]) -> Result<Child> {
        let spawn = || {
            let lend =
                |fd: Option<BorrowedFd>| fd.map_or(Ok(Stdio::null()), |fd| fd.try_clone_to_owned().map(Stdio::from));
            let [stdin, stdout, stderr] = stdio.map(lend);
            let mut command = Command::new(&self.runtime.path);
            command.args(self.runtime.global_args());
            // With a log file of their own, the runtime's warnings stay out of the container's stderr.
            command.arg("--log").arg(self.dir.join(LOG)).args(["--log-format", "json", verb]).args(args);
            // Before 1.19 crun briefly mounts itself on a file in this directory, by default /tmp, and a kill would leave
            // both behind. Where it cannot make the file, it copies itself into memory instead.
            command.env("_LIBCONTAINER_STATEDIR", "/dev/null");
            command.stdin(stdin?).stdout(stdout?).stderr(stderr?).spawn()
        };
        spawn().with_context(|| format!("starting {}", self.runtime.path.display()))
    }

    /// For a verb that leaves a process behind.
    pub fn spawn_detached(&self, verb: &str, args: &[&OsStr], stdio: [Option<BorrowedFd>; 3]) -> Result<Child> {
        let pid_file = self.dir.join(PID_FILE);
        let mut options = vec!["--pid-file".as_ref(), pid_file.as_os_str()];
        if let Some(console) = &self.console {
            options.extend(["--console-socket".as_ref(), console.address.as_os_str()]);
        }
        self.spawn(verb, &[&options, args].concat(), stdio)
    }

    /// Runs a verb to its end, and returns its stdout.
    pub fn output(&self, verb: &str, args: &[&OsStr]) -> Result<Vec<u8>> {
        let (mut stdout, their_stdout) = pipe()?;
        let call = self.spawn(verb, args, [None, Some(their_stdout.as_fd()), None])?;
        drop(their_stdout);
        let mut output = Vec::new();
        stdout.read_to_end(&mut output)?;
        self.wait(verb, call, None).map(|()| output)
    }

    /// Fails in the runtime's own words.
    pub fn wait(&self, verb: &str, mut call: Child, stderr: Option<&PipeReader>) -> Result<()> {
        let status = call.wait()?;
        if status.success() { Ok(()) } else { Err(self.failure(verb, status, stderr)) }
    }

    /// The process that the runtime left behind. It has become our child, and keeps its pid until we reap it. Any other
    /// pid is refused, because this one will be signalled. runsc names gVisor itself, which never is.
    pub fn pid(&self) -> Result<i32> {
        let read = || {
            let pid = std::fs::read_to_string(self.dir.join(PID_FILE))?.trim().parse()?;
            let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
            let is_child = pid > 0 && waitid(Id::Pid(Pid::from_raw(pid)), peek) != Err(Errno::ECHILD);
            let must_be_child = self.runtime.kernel.features().child_processes;
            ensure!(is_child || !must_be_child, Other, "process {pid} is not one that the runtime started");
            Ok(pid)
        };
        read().context("reading the OCI runtime's pid file")
    }

    /// The terminal's master side, which the runtime sent before it exited.
    pub fn terminal(&self) -> Result<Option<OwnedFd>> {
        let receive = |console: &Console| {
            let connection = rustix::net::accept_with(&console.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
            let master = channel::receive_up_to(connection, 4096)?.descriptors.pop();
            let master = master.ok_or_else(|| format_err!(Other, "none was sent"))?;
            rustix::io::ioctl_fionbio(&master, true)?;
            Ok::<_, Error>(master)
        };
        self.console.as_ref().map(receive).transpose().context("receiving the terminal from the OCI runtime")
    }

    fn failure(&self, verb: &str, status: ExitStatus, stderr: Option<&PipeReader>) -> Error {
        #[derive(serde::Deserialize)]
        struct Line {
            level: String,
            msg: String,
        }

        let log = fs::read_limited(&self.dir.join(LOG), 1 << 20).unwrap_or_default();
        let mut lines = log.rsplit(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Line>(line).ok());
        let said = lines.find(|line| line.level == "error").map(|line| line.msg.into_bytes());
        let said = said.or_else(|| pending_bytes(stderr?).ok()).filter(|said| !said.is_empty());
        let name = self.runtime.path.file_name().unwrap_or_default().display();
        format_err!(Other, "{name} {verb} failed: {}", said.map_or(status.to_string(), |said| excerpt(&said)))
    }
}

/// The runtime exits and leaves its process an orphan, which only a subreaper can wait for.
pub fn adopt_orphans() -> Result<()> {
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

/// Reaps every child that has ended, and returns the exit code of `pid` if it is among them.
pub fn reap(pid: i32) -> Option<i32> {
    let mut code = None;
    while let Ok(Some((child, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        if child.as_raw_pid() == pid {
            code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        }
    }
    code
}

/// Readable when a child has ended. Children would inherit the blocked signal, so this comes after the last spawn, and
/// a `reap` after it.
pub fn child_signals() -> Result<nix::sys::signalfd::SignalFd> {
    use nix::sys::signalfd::{SfdFlags, SigSet, SignalFd};

    let child = SigSet::from(nix::sys::signal::SIGCHLD);
    child.thread_block()?;
    Ok(SignalFd::with_flags(&child, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}
