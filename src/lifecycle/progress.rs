//! How far a container has come. The daemon and the monitor both read and write this, and a monitor outlives upgrades,
//! so it may only ever be added to.

use serde::{Deserialize, Serialize};

use crate::host::process::Identity;

/// The first line of a container's record. Once a monitor is launched, only it writes there until it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Creating,
    Created,
    Launched,
    Running(Run),
    Exited(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub started_at: i64,
    pub monitor: Identity,
    /// The container's first process, or the pod's gVisor.
    pub process: Identity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub started_at: i64,
    pub finished_at: i64,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// What `wait` said.
    Waited {
        code: i32,
        oom_killed: bool,
    },
    StartFailed,
    /// A stop killed a slow start, monitor and all. The program may or may not have run.
    StoppedWhileStarting,
    /// The monitor or gVisor died, or the node restarted, before an exit was recorded.
    Unknown,
}
