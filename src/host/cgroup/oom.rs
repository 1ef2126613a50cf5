//! Whether the OOM killer struck in a container's cgroup.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::usage::field;
use super::{Cgroups, ContainerCgroup, members};

const V1_COUNTER: &str = "memory.oom_control";
const V2_COUNTER: &str = "memory.events";
/// How long to wait for the notice that v1 sends, an RCU grace period after a cgroup is removed.
const REMOVAL_NOTICE_MS: u16 = 1000;

impl Cgroups {
    /// The file in which a container's OOM kills are counted.
    pub fn oom_counter(&self, cgroup: &ContainerCgroup) -> PathBuf {
        match self.v1("memory") {
            Some(memory) => memory.join(&cgroup.path).join(V1_COUNTER),
            None => self.members_dir(cgroup).join(V2_COUNTER),
        }
    }
}

/// Remembers an OOM kill. systemd removes a scope the moment it is empty, so the counter cannot wait for the exit, and
/// may be gone before the first look.
pub struct OomWatch {
    counter: Option<File>,
    fallback: Option<Fallback>,
    killed: bool,
}

/// Evidence of an OOM kill that can still be read after systemd has removed the scope.
enum Fallback {
    /// On v2, the slice's counter, which includes the scope's. `seen` is its count when the scope was last there.
    Slice { counter: File, seen: u64 },
    /// On v1, where counts do not add up, a notice of each time that the scope or its pod ran out of memory.
    Notices { notices: EventFd, heard: bool },
}

impl OomWatch {
    pub fn open(path: &Path) -> Self {
        let counter = File::open(path).ok();
        let scope = path.parent().filter(|dir| dir.extension().is_some_and(|kind| kind == "scope"));
        let fallback = scope.and_then(|scope| {
            if path.ends_with(V1_COUNTER) {
                Fallback::notices(scope, counter.as_ref()?)
            } else {
                Fallback::slice(scope)
            }
        });
        Self { counter, fallback, killed: false }
    }

    /// What to poll for between checks. A sibling's kill wakes us too, so that it is not taken for ours later.
    pub fn wakeup(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        match &self.fallback {
            Some(Fallback::Slice { counter, .. }) => Some((counter.as_fd(), PollFlags::POLLPRI)),
            Some(Fallback::Notices { notices, .. }) => Some((notices.as_fd(), PollFlags::POLLIN)),
            None => Some((self.counter.as_ref()?.as_fd(), PollFlags::POLLPRI)),
        }
    }

    /// Whether the OOM killer has struck so far.
    pub fn check(&mut self) -> bool {
        // Read first, so that what it shows came about while the scope was there, if the scope still is.
        let reading = self.fallback.as_ref().and_then(Fallback::read);
        let Some(kills) = self.counter.as_ref().and_then(oom_kills) else {
            self.counter = None;
            self.killed |= self.fallback.take().is_some_and(|fallback| fallback.saw_a_kill(reading.unwrap_or(0)));
            return self.killed;
        };
        match (&mut self.fallback, reading) {
            (Some(Fallback::Slice { seen, .. }), Some(count)) => *seen = count,
            (Some(Fallback::Slice { .. }), None) => self.fallback = None,
            (Some(Fallback::Notices { heard, .. }), Some(_)) => *heard = true,
            _ => {}
        }
        self.killed |= kills > 0;
        self.killed
    }
}

impl Fallback {
    fn slice(scope: &Path) -> Option<Self> {
        let counter = File::open(scope.with_file_name(V2_COUNTER)).ok()?;
        Some(Self::Slice { seen: oom_kills(&counter)?, counter })
    }

    fn notices(scope: &Path, counter: &File) -> Option<Self> {
        let notices = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok()?;
        let request = format!("{} {}", notices.as_raw_fd(), counter.as_raw_fd());
        members::write(scope, "cgroup.event_control", &request).ok()?;
        Some(Self::Notices { notices, heard: false })
    }

    /// The slice's count, or the number of new notices if there are any.
    fn read(&self) -> Option<u64> {
        match self {
            Self::Slice { counter, .. } => oom_kills(counter),
            Self::Notices { notices, .. } => notices.read().ok(),
        }
    }

    /// The verdict once the scope is gone, given a reading from just before that was noticed.
    fn saw_a_kill(&self, reading: u64) -> bool {
        match self {
            Self::Slice { seen, .. } => self.read() > Some(*seen),
            Self::Notices { heard: true, .. } => true,
            // The scope's removal sends a notice too, a little later. So a lone one was a kill if another follows.
            Self::Notices { notices, .. } => match reading + self.read().unwrap_or(0) {
                1 => poll(&mut [PollFd::new(notices.as_fd(), PollFlags::POLLIN)], REMOVAL_NOTICE_MS) == Ok(1),
                count => count > 1,
            },
        }
    }
}

/// `None` once the cgroup is gone.
fn oom_kills(counter: &File) -> Option<u64> {
    let mut text = [0; 256];
    let length = counter.read_at(&mut text, 0).ok()?;
    Some(field(&String::from_utf8_lossy(&text[..length]), "oom_kill").unwrap_or(0))
}
