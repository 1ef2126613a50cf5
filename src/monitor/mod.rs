//! `belay-monitor`: the small process, with no async runtime, that does what must outlive the daemon or cannot be done
//! from a process with threads. Its stdin is a socket to the daemon, on which it gets one [`Job`] and sends
//! [`Report`]s.
//!
//! [`client`] runs in the daemon, and [`progress`] in both.

pub mod client;
mod container;
mod daemon;
mod descendants;
mod exec;
mod gvisor;
mod hook;
pub mod kernel;
mod log;
mod process;
pub mod progress;
pub mod protocol;
mod relay;
mod runtime;
mod sandbox;

use std::io::stdin;
use std::process::ExitCode;

use self::daemon::report;
use self::protocol::{Job, Report};
use crate::base::error::{Kind, Result};
use crate::format_err;
use crate::host::channel::{self, Packet};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// With this argument, the monitor is the first process of a gVisor pod.
pub const PAUSE: &str = "pause";
/// With this argument, it runs the OCI hook that the next ones describe.
pub const HOOK: &str = "hook";

pub fn main() -> ExitCode {
    match std::env::args_os().nth(1).as_ref().and_then(|argument| argument.to_str()) {
        Some(PAUSE) => sandbox::pause(),
        Some(HOOK) => return hook::exec(std::env::args_os().skip(2)),
        Some("--version") => {
            println!("belay-monitor {VERSION}");
            return ExitCode::SUCCESS;
        }
        _ => {}
    }
    let Some(job) = channel::receive(stdin()).ok().filter(|packet| !packet.bytes.is_empty()) else {
        eprintln!("belay-monitor {VERSION}: only belay starts this program");
        return ExitCode::from(2);
    };
    match carry_out(job) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report(&Report::Failed { invalid: error.kind == Kind::Invalid, message: error.message }, &[]);
            ExitCode::FAILURE
        }
    }
}

fn carry_out(Packet { bytes, mut descriptors }: Packet) -> Result<()> {
    let unknown = |why| format_err!(Other, "belay-monitor {VERSION} is from another release than the daemon: {why}");
    let job = serde_json::from_slice(&bytes).map_err(unknown)?;
    drop(bytes);
    descriptors.truncate(if matches!(job, Job::Exec(_)) { 3 } else { 0 });
    match job {
        Job::Container(job) => container::run(&job),
        Job::Exec(job) => exec::run(&job, descriptors),
        Job::UserNamespace(setup) => sandbox::make_user_namespace(&setup),
        Job::Init { dir, namespaces, labels, in_host_pids } => {
            sandbox::start_init(&dir, &namespaces, labels.as_deref(), in_host_pids)
        }
    }
}
