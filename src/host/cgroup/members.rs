//! Finding and killing the processes in a cgroup. All of this blocks.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use cgroups_rs::fs::freezer::FreezerController;
use nix::libc;

use crate::base::error::{Context, Result};
use crate::base::id::Id;
use crate::ensure;
use crate::host::fs;
use crate::host::process::Process;

/// The cgroup that holds the helper cgroups, below a hierarchy's root.
pub const HELPERS: &str = "belay";
/// A process that outlasts this after SIGKILL is stuck in the kernel.
const TIMEOUT: Duration = Duration::from_secs(10);

/// `dir` and the cgroups below it, deepest first. A missing one has none.
pub fn subtree(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    let mut pending = vec![dir.to_owned()];
    while let Some(dir) = pending.pop() {
        let Some(metadata) = fs::if_exists(dir.metadata())? else { continue };
        // The link count tells whether there are subdirectories, without listing dozens of control files.
        if metadata.nlink() != 2 {
            let entries = fs::if_exists(dir.read_dir())?.into_iter().flatten().flatten();
            pending.extend(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()));
        }
        found.push(dir);
    }
    found.reverse();
    Ok(found)
}

/// The processes in `dir` and below. cgroup v2 lists each that is outside our PID namespace as 0.
pub fn members(dir: &Path) -> Result<Vec<i32>> {
    let mut pids = Vec::new();
    for cgroup in subtree(dir)? {
        match std::fs::read_to_string(cgroup.join("cgroup.procs")) {
            // Removed meanwhile, or threaded, in which case an ancestor lists its processes.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP)) => {}
            listed => pids.extend(listed.context(cgroup.display())?.lines().filter_map(|pid| pid.parse::<i32>().ok())),
        }
    }
    Ok(pids)
}

/// Kills every process in `dir` and below, and waits until none is left.
pub fn kill_members(dir: &Path) -> Result<()> {
    const BATCH: usize = 64;
    ensure_ours(dir)?;
    // Only v2 has this. It is atomic, so a fork bomb cannot outrun it.
    let _ = write(dir, "cgroup.kill", "1");
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let pids = members(dir)?;
        let Some(first) = pids.first() else { return Ok(()) };
        ensure!(Instant::now() < deadline, TimedOut, "process {first} in {} does not die of SIGKILL", dir.display());
        let mut last = None;
        for batch in pids.chunks(BATCH) {
            let opened = batch.iter().filter_map(|&pid| Process::open(pid).transpose()).collect::<Result<Vec<_>>>()?;
            // A pid may have been reused before it was opened. One that is still listed afterwards was not.
            let still_listed = members(dir)?;
            for process in opened.into_iter().filter(|process| still_listed.contains(&process.pid())) {
                process.signal(libc::SIGKILL)?;
                last = Some(process);
            }
        }
        // On v1 a frozen process does not die, and an interrupted OCI runtime can leave one so.
        for cgroup in subtree(dir)? {
            let _ = FreezerController::new(cgroup, dir.to_owned(), false).thaw();
        }
        if !last.is_some_and(|process| process.ends_within(Duration::from_millis(20))) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Removes `dir` and the cgroups below it. While they are busy it calls `vacate`.
pub(super) fn remove(dir: &Path, vacate: impl Fn() -> Result<()>) -> Result<()> {
    ensure_ours(dir)?;
    let deadline = Instant::now() + TIMEOUT;
    let mut pause = Duration::ZERO;
    loop {
        match subtree(dir)?.iter().try_for_each(|cgroup| fs::if_exists(std::fs::remove_dir(cgroup)).map(drop)) {
            // A process is no longer listed a moment before it lets go of its cgroup.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) && Instant::now() < deadline => {
                std::thread::sleep(pause);
                pause = (pause + Duration::from_micros(200)).min(Duration::from_millis(20));
                vacate()?;
            }
            removed => return removed.with_context(|| format!("removing cgroup {}", dir.display())),
        }
    }
}

/// Paths come from records. One that had lost its last part would name a pod's cgroup, or the whole machine's.
fn ensure_ours(dir: &Path) -> Result<()> {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let has_id = name.split(['-', '.']).any(|part| Id::parse(part).is_some());
    let is_helpers = dir.ancestors().skip(1).any(|above| above.ends_with(HELPERS));
    let goes_up = dir.components().any(|part| part == Component::ParentDir);
    ensure!((has_id || is_helpers) && !goes_up, Other, "{} is not a cgroup of belay's", dir.display());
    Ok(())
}

pub(super) fn write(dir: &Path, file: &str, value: &str) -> std::io::Result<()> {
    std::fs::File::options().write(true).open(dir.join(file))?.write_all(value.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plain directories stand in for the cgroups, so nothing is at stake.
    #[test]
    fn only_a_cgroup_of_ours_is_killed_or_removed() {
        let top = tempfile::tempdir().unwrap();
        let id = Id::random(Default::default()).unwrap();
        for path in ["", "kubepods/pod1", "belay", "belay/x/../../kubepods", &format!("{id}/..")] {
            let dir = top.path().join(path);
            for refusal in [kill_members(&dir), remove(&dir, || Ok(()))] {
                assert!(refusal.unwrap_err().message.ends_with("is not a cgroup of belay's"), "{path}");
            }
        }
        for path in [format!("pod1/{id}"), format!("a.slice/crio-{id}.scope"), format!("belay/{id}/update")] {
            kill_members(&top.path().join(path)).unwrap();
        }
    }
}
