//! The `belay` command.

mod config;
mod instance;
mod logging;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::config::Options;
use crate::base::error::Result;
use crate::base::text::printable;

#[derive(Parser)]
#[command(name = "belay", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(Options),
}

pub fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("belay: {}", printable(&error.message));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(options) => serve::serve(options.resolve()?),
    }
}
