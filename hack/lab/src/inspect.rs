//! Looking into containers and at a runtime's memory.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::cri::Cri;
use crate::process::Process;

impl Cri {
    /// Runs a script in a container. It must succeed; its output is returned without the last newline.
    pub async fn shell_in(&self, id: &str, script: &str) -> Result<String> {
        let reply = self.exec_sync(id, &["/bin/sh", "-ec", script], 0).await?;
        let (stdout, stderr) = (String::from_utf8_lossy(&reply.stdout), String::from_utf8_lossy(&reply.stderr));
        ensure!(reply.exit_code == 0, "`{script}` ended with {}: {stderr}{stdout}", reply.exit_code);
        Ok(stdout.trim_end_matches('\n').to_owned())
    }
}

/// The living processes in a container's cgroup and in a mount namespace other than the node's, oldest first.
pub fn processes_of(id: &str) -> Vec<Process> {
    let mounts = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let is_inside = |one: &Process| mounts(&one.pid.to_string()).is_some_and(|own| Some(own) != mounts("self"));
    let mut found: Vec<_> =
        Process::all().into_iter().filter(|one| one.cgroups().contains(id) && is_inside(one)).collect();
    found.sort_by_key(|process| process.pid);
    found
}

/// A running container's file system, as the node can reach it.
pub fn root_of(id: &str) -> Result<PathBuf> {
    Ok(format!("/proc/{}/root", processes_of(id).first().context("the container has no process")?.pid).into())
}

/// The most memory, less mapped files, that a process can have held at once. In MiB.
pub fn peak_memory(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = |key: &str| {
        let value =
            status.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
        value.with_context(|| format!("no {key} for process {pid}"))
    };
    Ok(kib("VmHWM:")?.saturating_sub(kib("RssFile:")?) >> 10)
}
