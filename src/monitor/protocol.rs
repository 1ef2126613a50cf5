//! What the daemon and a monitor say to each other.
//!
//! All of this may only ever be added to, with a default for each new field, and descriptors keep their order.
//! Any further descriptor is closed. A container's monitor outlives upgrades, and until its restart an old daemon starts
//! monitors from the new file.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::kernel::Kernel;
use super::progress::Run;
use crate::base::id::Id;
use crate::host::namespace::{Namespace, Setup};
use crate::host::record::RecordFile;
use crate::host::selinux::Labels;

/// In a container's bundle: where its monitor takes [`Request`]s.
pub const SOCKET: &str = "monitor.sock";
/// In a container's bundle, if its spec mounts any: the copies of shared mounts that its monitor has to make.
pub const SHARED_COPIES_FILE: &str = "shared-copies.json";
/// In an exec's directory: the OCI process to run.
pub const PROCESS_FILE: &str = "process.json";
/// Written by the OCI runtime. Not `pid`, which is the pin of a target container's PID namespace.
pub const PID_FILE: &str = "process.pid";
/// The most data in one packet.
pub const CHUNK: usize = 64 * 1024;
/// Typed into a terminal in place of closing it, which would hang it up.
pub const END_OF_FILE_KEY: u8 = 4;

#[derive(Serialize, Deserialize)]
pub enum Job {
    Container(ContainerJob),
    /// Comes with stdin, stdout and stderr.
    Exec(ExecJob),
    UserNamespace(Setup),
    Init {
        dir: PathBuf,
        namespaces: Vec<Namespace>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        labels: Option<Box<Labels>>,
        /// Whether it makes no PID namespace.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        in_host_pids: bool,
    },
}

/// How to call the OCI runtime.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Runtime {
    pub path: PathBuf,
    pub root: PathBuf,
    pub systemd: bool,
    /// A handler's own options.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(flatten)]
    pub kernel: Kernel,
}

#[derive(Serialize, Deserialize)]
pub struct ContainerJob {
    pub id: Id,
    pub runtime: Runtime,
    pub bundle: PathBuf,
    pub record: RecordFile,
    pub log: Option<PathBuf>,
    pub stdio: Stdio,
    pub cgroup: PathBuf,
    pub oom_counter: PathBuf,
    /// In bytes. Absent, it is 16 KiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub longest_log_line: Option<usize>,
    /// Whether to report `Created`, and start the container only once the daemon says so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pauses_before_start: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stdio {
    pub tty: bool,
    pub stdin: bool,
    pub stdin_once: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ExecJob {
    pub container: Id,
    pub runtime: Runtime,
    /// The exec's own directory, which the monitor removes.
    pub dir: PathBuf,
    pub tty: bool,
    /// Tells this exec's descendants from the container's other processes.
    pub mark: u64,
    /// Where those descendants can be: the monitor's own cgroup, and the container's.
    pub cgroups: [PathBuf; 2],
    pub oom_score_adj: Option<i32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The pid of a container that has yet to be started.
    Created(i32),
    Running(Run),
    /// An exec with a terminal sends it along.
    Ready,
    /// The pid of the pod's init.
    Forked(i32),
    Exited(i32),
    Failed {
        message: String,
        invalid: bool,
    },
}

/// From the daemon to a container's monitor: one tag byte, then the data.
#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    ReopenLog,
    Attach { stdin: bool },
    Stdin(&'a [u8]),
    CloseStdin,
    Resize { width: u16, height: u16 },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply<'a> {
    /// Answers `ReopenLog` and `Attach`.
    Done,
    Failed(&'a [u8]),
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Exited(u8),
}

impl<'a> Request<'a> {
    pub fn encode(&self) -> Vec<u8> {
        match *self {
            Self::ReopenLog => vec![b'R'],
            Self::Attach { stdin } => vec![b'A', stdin.into()],
            Self::Stdin(data) => [b"0", data].concat(),
            Self::CloseStdin => vec![b'C'],
            Self::Resize { width, height } => [&b"W"[..], &width.to_be_bytes(), &height.to_be_bytes()].concat(),
        }
    }

    pub fn decode(packet: &'a [u8]) -> Option<Self> {
        Some(match *packet {
            [b'R'] => Self::ReopenLog,
            [b'A', stdin] => Self::Attach { stdin: stdin != 0 },
            [b'0', ref data @ ..] => Self::Stdin(data),
            [b'C'] => Self::CloseStdin,
            [b'W', a, b, c, d] => {
                Self::Resize { width: u16::from_be_bytes([a, b]), height: u16::from_be_bytes([c, d]) }
            }
            _ => return None,
        })
    }
}

impl<'a> Reply<'a> {
    /// The tag and the data, apart, so that output is not copied.
    pub fn encode(&self) -> [&[u8]; 2] {
        match self {
            Self::Done => [b"D", &[]],
            Self::Failed(why) => [b"F", why],
            Self::Stdout(data) => [b"1", data],
            Self::Stderr(data) => [b"2", data],
            Self::Exited(code) => [b"X", std::slice::from_ref(code)],
        }
    }

    pub fn decode(packet: &'a [u8]) -> Option<Self> {
        Some(match *packet {
            [b'D'] => Self::Done,
            [b'F', ref why @ ..] => Self::Failed(why),
            [b'1', ref data @ ..] => Self::Stdout(data),
            [b'2', ref data @ ..] => Self::Stderr(data),
            [b'X', code] => Self::Exited(code),
            _ => return None,
        })
    }
}
