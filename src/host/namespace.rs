//! Namespaces that no process lives in: a bind mount, the *pin*, keeps each alive.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use super::sys;
use crate::base::error::{Context, Error, Kind, Result};
use crate::format_err;

/// A CNI add-on's agent runs in a container, which mounts this directory to reach pods. Some need this very spelling.
pub const NETWORK_PINS: &str = "/var/run/netns";
pub const NETWORK_PIN_PREFIX: &str = "belay-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Namespace {
    Net,
    Ipc,
    Uts,
    User,
    Pid,
}

impl Namespace {
    /// As under `/proc/PID/ns`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Net => "net",
            Self::Ipc => "ipc",
            Self::Uts => "uts",
            Self::User => "user",
            Self::Pid => "pid",
        }
    }

    pub fn flag(self) -> CloneFlags {
        match self {
            Self::Net => CloneFlags::CLONE_NEWNET,
            Self::Ipc => CloneFlags::CLONE_NEWIPC,
            Self::Uts => CloneFlags::CLONE_NEWUTS,
            Self::User => CloneFlags::CLONE_NEWUSER,
            Self::Pid => CloneFlags::CLONE_NEWPID,
        }
    }

    /// The pin that goes with `dir`, which is named by an id.
    pub fn pin_in(self, dir: &Path) -> PathBuf {
        match self {
            Self::Net => {
                format!("{NETWORK_PINS}/{NETWORK_PIN_PREFIX}{}", dir.file_name().unwrap_or_default().display()).into()
            }
            _ => dir.join(self.name()),
        }
    }

    /// Pins this namespace of a process.
    pub fn pin(self, pid: i32, dir: &Path) -> Result<()> {
        self.pin_file(format!("/proc/{pid}/ns/{}", self.name()).as_ref(), dir)
    }

    fn pin_file(self, source: &Path, dir: &Path) -> Result<()> {
        let pin = self.pin_in(dir);
        let bind = |_| Ok(mount(Some(source), &pin, None::<&str>, MsFlags::MS_BIND, None::<&str>)?);
        File::create(&pin).and_then(bind).with_context(|| format!("pinning a namespace at {}", pin.display()))
    }

    /// False for a pin that is missing, or is only a plain file.
    pub fn is_pinned_in(self, dir: &Path) -> bool {
        Self::is_pin(&self.pin_in(dir))
    }

    /// False only if the pin is known to be gone.
    pub fn may_be_pinned_in(self, dir: &Path) -> bool {
        let found = statfs(&self.pin_in(dir)).map(|filesystem| filesystem.filesystem_type());
        found.map_or_else(|errno| errno != nix::errno::Errno::ENOENT, |kind| kind == NSFS_MAGIC)
    }

    pub fn is_pin(path: &Path) -> bool {
        statfs(path).is_ok_and(|filesystem| filesystem.filesystem_type() == NSFS_MAGIC)
    }

    /// Runs `work` inside the pinned namespace. Sockets that it opens stay there.
    pub fn visit<T: Send>(self, dir: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let pin = self.pin_in(dir);
        let enter_and_work = || {
            let enter = |namespace| Ok(nix::sched::setns(namespace, self.flag())?);
            File::open(&pin).and_then(enter).with_context(|| format!("entering {}", pin.display()))?;
            work()
        };
        on_spare_thread(enter_and_work)
    }
}

/// The thread ends with the work, so no later work can find itself in a pod's namespace.
pub(super) fn on_spare_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work).context("starting a thread")?;
        thread.join().unwrap_or_else(|_| Err(format_err!(Other, "a thread panicked")))
    })
}

/// New namespaces, and what to set in them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub namespaces: Vec<Namespace>,
    pub hostname: Option<String>,
    /// Paths below `/proc/sys`, and their values.
    pub sysctls: Vec<(String, String)>,
}

impl Setup {
    /// Not for a user namespace, which a process with threads cannot make.
    pub fn make_and_pin(&self, dir: &Path) -> Result<()> {
        let pin = |one: &Namespace| one.pin_file(format!("/proc/thread-self/ns/{}", one.name()).as_ref(), dir);
        on_spare_thread(|| {
            self.unshare()?;
            self.apply()?;
            self.namespaces.iter().try_for_each(pin)
        })
    }

    pub fn unshare(&self) -> Result<()> {
        nix::sched::unshare(self.namespaces.iter().map(|namespace| namespace.flag()).collect()).context("unshare")
    }

    pub fn pin(&self, pid: i32, dir: &Path) -> Result<()> {
        self.namespaces.iter().try_for_each(|namespace| namespace.pin(pid, dir))
    }

    /// To be called from inside.
    pub fn apply(&self) -> Result<()> {
        if self.namespaces.contains(&Namespace::Net) {
            sys::raise_loopback().context("raising lo")?;
        }
        if let Some(hostname) = &self.hostname {
            nix::unistd::sethostname(hostname).context("setting the hostname")?;
        }
        set_sysctls(&self.sysctls)
    }
}

/// Writes below `/proc/sys`, in the namespaces of this thread.
pub fn set_sysctls(sysctls: &[(String, String)]) -> Result<()> {
    for (path, value) in sysctls {
        let file = File::options().write(true).open(Path::new("/proc/sys").join(path));
        file.and_then(|mut file| file.write_all(value.as_bytes())).map_err(|error| {
            let is_refused = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput);
            let error = Error::from(error).with_kind(if is_refused { Kind::Invalid } else { Kind::Other });
            error.within(format!("setting sysctl {} to {value:?}", path.replace('/', ".")))
        })?;
    }
    Ok(())
}
