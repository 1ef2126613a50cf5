//! Pod cgroups, handled as kubelet would.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::on_disposable_machine;

const TOP: &str = "/sys/fs/cgroup";

/// A `cgroup_parent` for the pod `name`, in the form that this node's cgroup driver takes.
pub fn parent(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if on_disposable_machine() { format!("/lab.slice/lab-{name}.slice") } else { format!("/lab/{name}") }
}

/// The mount point of each hierarchy.
pub fn hierarchies() -> Vec<PathBuf> {
    if Path::new(TOP).join("cgroup.procs").exists() { vec![TOP.into()] } else { children(Path::new(TOP)) }
}

/// The directories that a cgroup has, one for each hierarchy in which it exists.
pub fn directories(cgroup: &str) -> Vec<PathBuf> {
    hierarchies().iter().map(|top| top.join(cgroup.trim_start_matches('/'))).filter(|dir| dir.exists()).collect()
}

/// Makes a cgroup and its ancestors in every hierarchy.
pub fn create(cgroup: &str) -> Result<()> {
    for mut dir in hierarchies() {
        for part in cgroup.split('/').filter(|part| !part.is_empty()) {
            let parent = dir.clone();
            dir.push(part);
            fs::create_dir_all(&dir)?;
            // A new v1 cpuset admits no process until it has CPUs and memory nodes.
            for setting in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| dir.join("tasks").exists()) {
                if let Ok(value) = fs::read(parent.join(setting)) {
                    fs::write(dir.join(setting), value)?;
                }
            }
        }
    }
    Ok(())
}

/// Removes a cgroup and all below it from every hierarchy.
pub fn remove(cgroup: &str) -> Result<()> {
    let deepest_first = directories(cgroup).into_iter().flat_map(|dir| tree(&dir)).rev();
    deepest_first.into_iter().try_for_each(|dir| fs::remove_dir(&dir).with_context(|| format!("removing {dir:?}")))
}

/// The directory of every cgroup on the node, parents first.
pub fn all() -> Vec<PathBuf> {
    hierarchies().iter().flat_map(|top| tree(top)).collect()
}

fn tree(dir: &Path) -> Vec<PathBuf> {
    [dir.to_owned()].into_iter().chain(children(dir).iter().flat_map(|child| tree(child))).collect()
}

fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

/// Makes `fork` and `pthread_create` fail with EAGAIN in one process.
pub struct PidsLimit(PathBuf);

impl PidsLimit {
    const CGROUP: &str = "/starved";

    /// Moves the process to a cgroup of its own, which has no limit yet.
    pub fn on(pid: u32) -> Result<Self> {
        create(Self::CGROUP)?;
        let dir = directories(Self::CGROUP).into_iter().find(|dir| dir.join("pids.max").exists());
        let dir = dir.context("this node has no pids controller")?;
        fs::write(dir.join("cgroup.procs"), pid.to_string())?;
        Ok(Self(dir))
    }

    /// A number, or `max`.
    pub fn set(&self, limit: &str) -> Result<()> {
        // On cgroup v2 a child of belay's is born straight into /belay, and counts there.
        let files = directories("/belay").into_iter().chain([self.0.clone()]).map(|dir| dir.join("pids.max"));
        Ok(files.filter(|file| file.exists()).try_for_each(|file| fs::write(file, limit))?)
    }

    pub fn was_hit(&self) -> bool {
        let events = directories("/belay").into_iter().chain([self.0.clone()]).map(|dir| dir.join("pids.events"));
        events.filter_map(|file| fs::read_to_string(file).ok()).any(|text| text.trim() != "max 0")
    }
}
