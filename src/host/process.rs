//! Processes, held by pidfd so that a reused pid is never signalled.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::libc;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use super::quota::WATCH_FILES;
use super::sys;
use crate::base::error::{Context, Result};
use crate::format_err;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Names one process for as long as the host is up: its pid, and the clock tick at which it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(pub i32, pub u64);

impl Identity {
    /// `None` if there is no such process.
    pub fn of(pid: i32) -> Result<Option<Self>> {
        let Some(stat) = read_proc(pid, "stat")? else { return Ok(None) };
        // The name comes in parentheses and may hold anything. The start time is the 20th field after it.
        let started = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(19)?.parse().ok());
        Ok(Some(Self(pid, started.ok_or_else(|| format_err!(Other, "/proc/{pid}/stat has no start time"))?)))
    }

    /// `None` if the process is gone.
    pub fn open(self) -> Result<Option<Process>> {
        let process = Process::open(self.0)?;
        Ok(if Self::of(self.0)? == Some(self) { process } else { None })
    }

    /// Waits for the process to end, and reaps it if it is our child.
    pub async fn ended(self) {
        wait_for_end(|| self.open()).await
    }
}

/// For a process that may run for long. A descriptor is held on it if their share has room, and otherwise it is looked
/// up again and again, so that no number of running containers leaves the daemon without descriptors for a stop.
pub async fn wait_for_end(open: impl Fn() -> Result<Option<Process>>) {
    loop {
        let reserved = WATCH_FILES.reserve(1);
        match open() {
            Ok(None) => return,
            Ok(Some(process)) if reserved.is_ok() || process.ends_within(Duration::ZERO) => {
                process.ended().await;
                return;
            }
            // An error while looking is not an ending.
            Ok(Some(_)) | Err(_) => {}
        }
        drop(reserved);
        tokio::time::sleep(POLL_INTERVAL).await;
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
    pub(super) pid: i32,
    pub(super) pidfd: OwnedFd,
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

    /// Blocks until the process has ended, or for `timeout`. Says whether it has.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        let mut pidfd = [nix::poll::PollFd::new(self.pidfd.as_fd(), nix::poll::PollFlags::POLLIN)];
        nix::poll::poll(&mut pidfd, u16::try_from(timeout.as_millis()).unwrap_or(u16::MAX)) == Ok(1)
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
