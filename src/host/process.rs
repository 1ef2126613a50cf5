//! Processes, held by pidfd so that a reused pid is never signalled.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use super::cgroup::Tracker;
use super::sys;
use crate::base::error::{Context, Result};
use crate::error;

/// Names one process for as long as the host is up: its pid, and the clock tick at which it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(pub i32, pub u64);

impl Identity {
    /// `None` if there is no such process.
    pub fn of(pid: i32) -> Result<Option<Self>> {
        let Some(stat) = read_proc(pid, "stat")? else { return Ok(None) };
        // The name comes in parentheses and may hold anything. The start time is the 20th field after it.
        let started = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(19)?.parse().ok());
        Ok(Some(Self(pid, started.ok_or_else(|| error!(Other, "/proc/{pid}/stat has no start time"))?)))
    }

    /// `None` if the process is gone.
    pub fn open(self) -> Result<Option<Process>> {
        let process = Process::open(self.0)?;
        Ok(if Self::of(self.0)? == Some(self) { process } else { None })
    }
}

/// A file of `/proc/PID`, or `None` if the process is gone.
pub fn read_proc(pid: i32, file: &str) -> Result<Option<String>> {
    match std::fs::read(format!("/proc/{pid}/{file}")) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        read => Ok(Some(String::from_utf8_lossy(&read.with_context(|| format!("reading /proc/{pid}/{file}"))?).into())),
    }
}

pub struct Process {
    pid: i32,
    pidfd: OwnedFd,
}

impl Process {
    /// `None` if there is no such process.
    pub fn open(pid: i32) -> Result<Option<Self>> {
        match Pid::from_raw(pid).map_or(Err(Errno::SRCH), |pid| rustix::process::pidfd_open(pid, PidfdFlags::empty())) {
            // The last two mean that the pid is now a thread's, or that the process is being reaped.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            opened => Ok(Some(Self { pid, pidfd: opened.with_context(|| format!("opening process {pid}"))? })),
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Succeeds too if the process is already gone.
    pub fn signal(&self, signal: i32) -> Result<()> {
        match sys::send_signal(self.pidfd.as_fd(), signal) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            sent => sent.with_context(|| format!("sending signal {signal} to process {}", self.pid)),
        }
    }

    /// Blocks until the process has ended, or for `patience`. Says whether it has.
    pub fn ends_within(&self, patience: Duration) -> bool {
        let mut pidfd = [nix::poll::PollFd::new(self.pidfd.as_fd(), nix::poll::PollFlags::POLLIN)];
        nix::poll::poll(&mut pidfd, u16::try_from(patience.as_millis()).unwrap_or(u16::MAX)) == Ok(1)
    }

    /// Waits for the process to end, and reaps it if it is our child. Only a child has an exit code, given as a shell
    /// gives it. At most one task may wait at a time.
    pub async fn ended(&self) -> Option<i32> {
        // An error while looking is not an ending.
        while sys::readable(self.as_fd()).await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let status =
            rustix::process::waitid(WaitId::PidFd(self.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        status.ok().flatten().and_then(|status| status.exit_status().or(status.terminating_signal().map(|n| 128 + n)))
    }

    /// Lets go of a child without leaving a zombie.
    pub fn reap_later(self) {
        tokio::spawn(async move { self.ended().await });
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// A program to run with the daemon's environment.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub path: PathBuf,
    /// The first is the name that the program sees as its own.
    pub args: Vec<OsString>,
    pub env: Vec<(&'static str, OsString)>,
}

impl Program {
    pub fn new<A: Into<OsString>>(path: impl Into<PathBuf>, args: impl IntoIterator<Item = A>) -> Self {
        let path = path.into();
        Self {
            args: [path.clone().into()].into_iter().chain(args.into_iter().map(A::into)).collect(),
            path,
            env: vec![],
        }
    }

    /// Starts the program inside `tracker`; absent stdio is `/dev/null`. It blocks until the exec, and an error means
    /// that the program never ran.
    pub fn spawn(&self, tracker: &Tracker, stdio: [Option<BorrowedFd>; 3]) -> Result<Process> {
        let spawn = || -> Result<Process> {
            let null = File::options().read(true).write(true).open("/dev/null")?;
            let entrance = tracker.entrance()?;
            let launch = sys::Launch {
                program: &c_string(&self.path)?,
                args: &self.args.iter().map(c_string).collect::<io::Result<Vec<_>>>()?,
                env: &self.environment()?,
                stdio: stdio.map(|fd| fd.unwrap_or(null.as_fd())),
                cgroup: entrance.v2.as_ref().map(AsFd::as_fd),
                v1_tasks: &entrance.v1_tasks,
            };
            // An installer may still have the file open for writing.
            let mut tries = 0..50;
            loop {
                match sys::launch(&launch) {
                    Err(busy) if busy.kind() == io::ErrorKind::ExecutableFileBusy && tries.next().is_some() => {
                        std::thread::sleep(Duration::from_millis(20));
                    }
                    launched => return Ok(launched.map(|(pid, pidfd)| Process { pid, pidfd })?),
                }
            }
        };
        spawn().with_context(|| format!("starting {}", self.path.display()))
    }

    fn environment(&self) -> io::Result<Vec<CString>> {
        // These speak to the daemon alone; an OCI runtime would take them for its container's.
        const OURS: [&str; 4] = ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES"];
        let is_replaced = |name: &OsStr| OURS.iter().chain(self.env.iter().map(|(set, _)| set)).any(|set| name == *set);
        let inherited = std::env::vars_os().filter(|(name, _)| !is_replaced(name));
        let added = self.env.iter().map(|(name, value)| (name.into(), value.clone()));
        inherited.chain(added).map(|(name, value)| c_string([name, value].join(OsStr::new("=")))).collect()
    }
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// The first executable file called `name` in `dirs`.
pub fn find_program(name: impl AsRef<Path>, dirs: impl IntoIterator<Item = impl AsRef<Path>>) -> Option<PathBuf> {
    let is_program = |file: std::fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    dirs.into_iter().map(|dir| dir.as_ref().join(&name)).find(|path| path.metadata().is_ok_and(is_program))
}

pub fn find_on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    find_program(name, std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()))
}
