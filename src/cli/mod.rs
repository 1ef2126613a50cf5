//! The `belay` command.

mod config;
mod instance;
mod logging;
mod manual;
mod serve;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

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
    Serve(Box<Options>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, as roff
    Man,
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
        Command::Completions { shell } => print(&manual::completions(shell, Cli::command())?),
        Command::Man => print(&manual::man(Cli::command())?),
    }
}

/// A reader that has had enough, as `head` has, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
