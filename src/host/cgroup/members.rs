//! Finding and killing the processes in a cgroup. All of this blocks.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::libc;

use super::subtree;
use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::process::Process;

/// A process that outlasts this after SIGKILL is stuck in the kernel.
const PATIENCE: Duration = Duration::from_secs(10);

/// The processes in `dir` and below.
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
    // Only v2 has this. It is atomic, so a fork bomb cannot outrun it.
    let _ = write(dir, "cgroup.kill", "1");
    kill_members_if(dir, |_| true)
}

pub fn kill_members_if(dir: &Path, is_doomed: impl Fn(i32) -> bool) -> Result<()> {
    const BATCH: usize = 64;
    let deadline = Instant::now() + PATIENCE;
    let doomed = || members(dir).map(|pids| pids.into_iter().filter(|&pid| is_doomed(pid)).collect::<Vec<_>>());
    loop {
        let pids = doomed()?;
        let Some(first) = pids.first() else { return Ok(()) };
        ensure!(Instant::now() < deadline, TimedOut, "process {first} in {} does not die of SIGKILL", dir.display());
        let mut last = None;
        for batch in pids.chunks(BATCH) {
            let opened = batch.iter().filter_map(|&pid| Process::open(pid).transpose()).collect::<Result<Vec<_>>>()?;
            // A pid may have been reused before it was opened. One that is still listed afterwards was not.
            let still_listed = doomed()?;
            for process in opened.into_iter().filter(|process| still_listed.contains(&process.pid())) {
                process.signal(libc::SIGKILL)?;
                last = Some(process);
            }
        }
        // On v1 a frozen process does not die, and an interrupted OCI runtime can leave one so.
        for cgroup in subtree(dir)? {
            let _ = write(&cgroup, "freezer.state", "THAWED");
        }
        if !last.is_some_and(|process| process.ends_within(Duration::from_millis(20))) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Removes `dir` and the cgroups below it. While they are busy it calls `vacate`.
pub(super) fn remove(dir: &Path, vacate: impl Fn() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::ZERO;
    loop {
        match subtree(dir)?.iter().try_for_each(|cgroup| super::fs::if_exists(std::fs::remove_dir(cgroup)).map(drop)) {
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

pub(super) fn write(dir: &Path, file: &str, value: &str) -> std::io::Result<()> {
    std::fs::File::options().write(true).open(dir.join(file))?.write_all(value.as_bytes())
}
