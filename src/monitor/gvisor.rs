//! What a monitor must ask of runsc, because a gVisor container's processes are not the host's.

use std::ffi::OsStr;
use std::path::Path;

use super::runtime::Invocation;
use crate::base::error::{Context, Result};
use crate::base::id::Id;
use crate::base::retry::back_off;
use crate::host::fs;
use crate::host::process::Identity;

/// Written by `runsc exec`: the command's pid inside gVisor.
pub const INNER_PID_FILE: &str = "inner.pid";
/// They take a minute.
const MOST_RETRIES: u32 = 8;

/// Returns the container's exit code, and kills what its first process has left. Fails if gVisor itself has ended.
pub fn wait(runsc: &Invocation, container: &Id, sentry: Identity) -> Result<i32> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Waited {
        exit_status: i32,
    }

    let container = OsStr::new(&**container);
    let has_ended = |pause| sentry.open().is_ok_and(|sentry| sentry.is_none_or(|sentry| sentry.ends_within(pause)));
    let mut failures = 0;
    let Waited { exit_status } = loop {
        match runsc.output("wait", &[container]) {
            Ok(output) => break serde_json::from_slice(&output)?,
            Err(error) if failures == MOST_RETRIES || has_ended(back_off(failures)) => return Err(error),
            // A runsc that could not be started, or was killed, says nothing of the container.
            Err(_) => failures += 1,
        }
    };
    // If this fails, the daemon's teardown will say so.
    let _ = runsc.output("kill", &["--all".as_ref(), container, "KILL".as_ref()]);
    Ok(exit_status)
}

/// Kills an exec's command, and then the descendants that it had. One whose parent has ended earlier cannot be told
/// from the container's other processes.
pub fn kill_exec(runsc: &Invocation, container: &Id, exec_dir: &Path) -> Result<()> {
    let Some(command) = fs::if_exists(std::fs::read_to_string(exec_dir.join(INNER_PID_FILE)))? else { return Ok(()) };
    let container = OsStr::new(&**container);
    let table = runsc.output("ps", &[container]).context("listing the command's descendants")?;
    for pid in with_descendants(command.trim(), &String::from_utf8_lossy(&table)) {
        // It may have ended meanwhile.
        let _ = runsc.output("kill", &["--pid".as_ref(), pid.as_ref(), container, "KILL".as_ref()]);
    }
    Ok(())
}

/// Parents first. The table's columns begin with UID, PID and PPID.
fn with_descendants<'a>(pid: &'a str, table: &'a str) -> Vec<&'a str> {
    let columns = |line: &'a str| line.split_whitespace().nth(1).zip(line.split_whitespace().nth(2));
    let mut others: Vec<_> = table.lines().filter_map(columns).collect();
    let mut found = vec![pid];
    while let Some(position) = others.iter().position(|(_, parent)| found.contains(parent)) {
        found.push(others.swap_remove(position).0);
    }
    found
}
