//! Calling the OCI runtime, and taking over the process that it leaves behind.

use std::ffi::OsString;
use std::io::PipeReader;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use rustix::net::{SocketFlags, SocketType};
use rustix::process::WaitOptions;

use super::protocol::Runtime;
use crate::base::error::{Context, Error, Result};
use crate::base::text::excerpt;
use crate::error;
use crate::host::call::pending_bytes;
use crate::host::{channel, fs};

const LOG: &str = "runtime.log";
/// Not `pid`, which is the pin of a target container's PID namespace.
const PID_FILE: &str = "process.pid";
const CONSOLE: &str = "console.sock";

impl Runtime {
    /// The options that come before any verb.
    pub fn global_args(&self) -> Vec<OsString> {
        let mut args = vec!["--root".into(), self.root.clone().into()];
        args.extend(self.systemd.then(|| "--systemd-cgroup".into()));
        args
    }
}

/// One `create` or `exec`, with the folder in which the runtime leaves its answers.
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
        // The runtime exits and leaves its process an orphan, which only a subreaper can wait for.
        nix::sys::prctl::set_child_subreaper(true)?;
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
        Ok(Self { runtime, dir, console: tty.then(console).transpose().context("making the console socket")? })
    }

    pub fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.runtime.path);
        // With a log file of their own, the runtime's warnings stay out of the container's stderr.
        command.args(self.runtime.global_args()).arg("--log").arg(self.dir.join(LOG)).args([
            "--log-format",
            "json",
            verb,
        ]);
        command
    }

    /// A command for a verb that leaves a process behind.
    pub fn spawning(&self, verb: &str) -> Command {
        let mut command = self.command(verb);
        command.arg("--pid-file").arg(self.dir.join(PID_FILE));
        // Older crun briefly mounts itself on a file in this folder, by default /tmp, and a kill would leave both
        // behind. Where it cannot make the file, it copies itself into memory instead.
        command.env("_LIBCONTAINER_STATEDIR", "/dev/null");
        if let Some(console) = &self.console {
            command.arg("--console-socket").arg(&console.address);
        }
        command
    }

    pub fn pid(&self) -> Result<i32> {
        let read = || Ok::<_, Error>(std::fs::read_to_string(self.dir.join(PID_FILE))?.trim().parse()?);
        read().context("reading the OCI runtime's pid file")
    }

    /// The terminal's master side, which the runtime sent before it exited.
    pub fn terminal(&self) -> Result<Option<OwnedFd>> {
        let receive = |console: &Console| {
            let connection = rustix::net::accept_with(&console.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
            let master = channel::receive_up_to(connection, 4096)?.descriptors.pop();
            let master = master.ok_or_else(|| error!(Other, "none was sent"))?;
            rustix::io::ioctl_fionbio(&master, true)?;
            Ok::<_, Error>(master)
        };
        self.console.as_ref().map(receive).transpose().context("receiving the terminal from the OCI runtime")
    }

    /// Why `verb` failed, in the runtime's own words.
    pub fn failure(&self, verb: &str, status: ExitStatus, stderr: Option<&PipeReader>) -> Error {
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
        error!(Other, "{name} {verb} failed: {}", said.map_or(status.to_string(), |said| excerpt(&said)))
    }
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
