//! Cgroups that limit nothing and only keep track of belay's children, so that none can escape: not by `setsid`, a
//! double fork or the daemon's death.
//!
//! They are under `/belay`, outside both the pod's cgroup and the daemon's. So no plugin keeps a deleted pod's cgroup
//! alive, and stopping the daemon's unit touches no monitor.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::Cgroups;
use super::members::{HELPERS, kill_members, members, remove, write};
use crate::base::error::{Context, Result};
use crate::host::{blocking, fs};

/// Exists from the first spawn until `kill` or `remove_without_killing`.
#[derive(Clone, Debug)]
pub struct HelperCgroup {
    dir: PathBuf,
    /// Where a child starts, at most once for each hierarchy.
    joined: Vec<Joined>,
}

#[derive(Clone, Debug)]
struct Joined {
    dir: PathBuf,
    is_v2: bool,
    is_made_on_demand: bool,
}

/// What a child needs in order to start inside a helper cgroup.
pub(in crate::host) struct CgroupFds {
    pub v2: Option<OwnedFd>,
    pub v1_tasks: Vec<OwnedFd>,
}

impl Cgroups {
    /// Makes the cgroups that stay for good.
    pub fn prepare(&self) -> Result<()> {
        [self.helpers_dir()].into_iter().chain(self.outside_unit()).try_for_each(|dir| fs::make_dir(&dir, 0o755))
    }

    pub fn helper_cgroup(&self, name: &str) -> HelperCgroup {
        let dir = self.helpers_dir().join(name);
        let own = Joined { dir: dir.clone(), is_v2: self.v2().is_some(), is_made_on_demand: true };
        let outside_unit = self.outside_unit().map(|dir| Joined { dir, is_v2: false, is_made_on_demand: true });
        HelperCgroup { dir, joined: outside_unit.into_iter().chain([own]).collect() }
    }

    pub fn helpers_dir(&self) -> PathBuf {
        self.v2().unwrap_or(self.primary()).join(HELPERS)
    }

    /// If systemd tracks units in a v1 hierarchy, a child joins this cgroup there, so that stopping the daemon's unit
    /// does not kill it.
    fn outside_unit(&self) -> Option<PathBuf> {
        self.v1("name=systemd").map(|mount| mount.join(HELPERS))
    }
}

impl HelperCgroup {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Has a child start in `dir` in the hierarchy at `mount`. It is then for the caller to kill what is there.
    pub(super) fn with_existing(mut self, mount: &Path, dir: PathBuf, is_v2: bool) -> Self {
        self.joined.retain(|other| !other.dir.starts_with(mount));
        self.joined.push(Joined { dir, is_v2, is_made_on_demand: false });
        self
    }

    pub(in crate::host) fn open(&self) -> Result<CgroupFds> {
        let mut fds = CgroupFds { v2: None, v1_tasks: Vec::new() };
        for Joined { dir, is_v2, is_made_on_demand } in &self.joined {
            if *is_made_on_demand {
                fs::make_dir(dir, 0o755)?;
            }
            match is_v2 {
                true => fds.v2 = Some(File::open(dir).context(dir.display())?.into()),
                false => fds
                    .v1_tasks
                    .push(File::options().write(true).open(dir.join("tasks")).context(dir.display())?.into()),
            }
        }
        Ok(fds)
    }

    /// Kills all that it tracks, waits for that, and removes it.
    pub async fn kill(&self) -> Result<()> {
        let dir = self.dir.clone();
        blocking(move || remove(&dir, || kill_members(&dir))).await
    }

    /// Removes it without harm to what a program left running on purpose, which moves up to `/belay`.
    pub async fn remove_without_killing(&self) -> Result<()> {
        let this = self.clone();
        blocking(move || this.remove_without_killing_now()).await
    }

    /// Blocks.
    pub fn remove_without_killing_now(&self) -> Result<()> {
        let move_up = |dir: &Path| {
            // Writing 0, as which a process outside our PID namespace is listed, would move the daemon itself.
            for pid in members(dir)?.into_iter().filter(|&pid| pid != 0) {
                // A process that has just ended cannot be moved, and need not be.
                let _ = write(&dir.join(".."), "cgroup.procs", &pid.to_string());
            }
            Ok(())
        };
        remove(&self.dir, || move_up(&self.dir))
    }
}
