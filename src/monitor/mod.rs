//! `belay-monitor`: the small, single-threaded process that does what must outlive the daemon or cannot be done from
//! one with threads. Its stdin is a socket to the daemon, on which it gets one [`Order`] and sends [`Report`]s.
//!
//! Only [`client`] runs in the daemon.

pub mod client;
mod container;
mod exec;
mod log;
pub mod protocol;
mod relay;
mod runtime;
mod sandbox;

use std::io::{IoSlice, stdin};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::ExitCode;

use self::protocol::{Order, Report};
use crate::base::error::{Kind, Result};
use crate::ensure;
use crate::host::channel;

pub fn main() -> ExitCode {
    let Ok((order, mut descriptors)) = receive() else {
        eprintln!("belay-monitor {}: only belay starts this program", env!("CARGO_PKG_VERSION"));
        return ExitCode::from(2);
    };
    let done = match order {
        Order::Container(order) => container::run(&order, descriptors.pop()),
        Order::Exec(order) => exec::run(&order, descriptors),
        Order::UserNamespace(setup) => sandbox::make_user_namespace(&setup),
        Order::Init { dir, namespaces } => sandbox::start_init(&dir, &namespaces),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report(&Report::Failed { invalid: error.kind == Kind::Invalid, message: error.message }, &[]);
            ExitCode::FAILURE
        }
    }
}

fn receive() -> Result<(Order, Vec<OwnedFd>)> {
    let packet = channel::receive(stdin())?;
    Ok((serde_json::from_slice(&packet.bytes)?, packet.descriptors))
}

/// The daemon may be gone, which is no reason to stop.
fn report(report: &Report, descriptors: &[BorrowedFd]) {
    if let Ok(bytes) = serde_json::to_vec(report) {
        let _ = channel::send(stdin(), &[IoSlice::new(&bytes)], descriptors);
    }
}

/// Waits until the daemon says to go on.
fn await_daemon() -> Result<()> {
    ensure!(!channel::receive(stdin())?.bytes.is_empty(), Aborted, "the daemon has gone");
    Ok(())
}
