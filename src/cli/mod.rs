//! The `belay` command.

mod abandon;
mod audit;
mod client;
mod config;
mod containerd;
mod doctor;
mod handler_setting;
mod import;
mod instance;
mod logging;
mod manual;
mod metrics;
mod output;
mod pods;
mod pulls;
mod serve;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::client::{Daemon, QUICK, call};
use self::output::{Output, print};
use self::settings::Flags;
use crate::base::admin::GetSettingsRequest;
use crate::base::error::{Context, Kind, Result};
use crate::base::text::printable;

const EXIT_CODES: &str = "\
Exit codes:
  0  Success
  1  Failure
  2  A mistake on the command line
  3  audit or doctor found something wrong, or config could not carry a setting
  4  No such pod
  5  No daemon answers
  6  Only root may do this";

#[derive(Parser)]
#[command(name = "belay", version, about, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(Flags),
    #[command(flatten)]
    Tool(Tool),
}

#[derive(Subcommand)]
enum Tool {
    /// List every sandbox, with its phase and the step that it is at
    Pods {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Show a sandbox's timeline, what it waits on, what fails, what cancelled it and what it still holds
    ///
    /// This also works for the latest creates that failed or were aborted, after their sandboxes are gone.
    Explain {
        /// NAMESPACE/NAME, NAME, a pod's UID, or the start of a sandbox's or a container's id
        pod: String,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Give up a CNI DEL that will never succeed, and free the rest of the sandbox
    ///
    /// Each plugin gets one last try. What belongs to one that still fails may leak, and is noted in ROOT/abandoned.
    Abandon {
        /// NAMESPACE/NAME, NAME, or the start of a sandbox's id; takes several
        #[arg(value_name = "POD", required_unless_present = "all")]
        pods: Vec<String>,
        /// Every sandbox whose DEL has failed
        #[arg(long, conflicts_with = "pods")]
        all: bool,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// List the leases, namespaces, mounts, cgroups and processes that belong to no pod
    Audit {
        /// Free those that this daemon provably made. Safe while pods come and go, and beside other runtimes
        #[arg(long)]
        fix: bool,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// List the pulls that are running, and those that have stopped and keep what has arrived
    Pulls {
        /// Free what the stopped ones keep, so that their next try starts over
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Add the images in an archive from docker save, podman save, ctr export or skopeo copy
    ///
    /// The archive may be compressed with gzip or zstd. If any part of it is damaged, nothing is added.
    Import {
        /// The archive, or - for standard input
        file: PathBuf,
        /// A name for the archive's one image, in place of those that it has there
        #[arg(long, value_name = "NAME")]
        name: Option<String>,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Check that this host can run pods, and say how to mend what fails
    ///
    /// Beside a running daemon it checks that daemon's settings and teardowns; flags and --config override its settings.
    /// Without one it takes the same settings as serve.
    Doctor {
        /// How many pods the limits must allow
        #[arg(long, value_name = "N", default_value_t = 110)]
        pods: u32,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        flags: Flags,
    },
    /// Print the settings that these flags and the config file come to, as a config file
    Config {
        /// Print those of the running daemon instead
        #[arg(long)]
        running: bool,
        /// Take the settings from containerd's config file, and name on stderr each that belay cannot carry
        #[arg(long, value_name = "FILE", conflicts_with_all = ["running", "config"])]
        from_containerd: Option<PathBuf>,
        /// Write that file's inline mirrors and logins here, as hosts.toml files that only their owner can read
        #[arg(long, value_name = "DIR", requires = "from_containerd")]
        write_hosts: Option<PathBuf>,
        /// A commented file, or JSON for a script
        #[arg(short, long, value_name = "FORMAT", default_value = "toml", value_parser = ["toml", "json"])]
        output: String,
        #[command(flatten)]
        flags: Flags,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Print the manual page, as roff
    Man,
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(flags) => {
            // Only a lack of rights has a code of its own here. The others are about reaching a daemon.
            let served = || flags.resolve().and_then(serve::serve).map_err(|error| error.with_kind(Kind::Other));
            serve::ensure_root().and_then(|()| served()).map(|()| true)
        }
        Command::Tool(tool) => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.context("starting").and_then(|runtime| runtime.block_on(run(tool)))
        }
    };
    ExitCode::from(match outcome {
        Ok(true) => 0,
        Ok(false) => 3,
        Err(error) => {
            output::complain(&error);
            match error.kind {
                Kind::NotFound => 4,
                Kind::Unavailable => 5,
                Kind::Denied => 6,
                _ => 1,
            }
        }
    })
}

/// Says whether all was found in order.
async fn run(tool: Tool) -> Result<bool> {
    match tool {
        Tool::Pods { output, daemon } => pods::list(&daemon.socket()?, &output).await?,
        Tool::Explain { pod, output, daemon } => pods::explain(&daemon.socket()?, pod, &output).await?,
        Tool::Abandon { pods, all, yes, output, daemon } => {
            let selection = if all { abandon::Selection::All } else { abandon::Selection::Named(pods) };
            abandon::abandon(&daemon.socket()?, selection, yes, &output).await?;
        }
        Tool::Audit { fix, output, daemon } => return audit::audit(&daemon.socket()?, fix, &output).await,
        Tool::Pulls { discard: false, output, daemon } => pulls::list(&daemon.socket()?, &output).await?,
        Tool::Pulls { discard: true, output, daemon } => pulls::discard(&daemon.socket()?, &output).await?,
        Tool::Import { file, name, output, daemon } => import::import(&daemon.socket()?, &file, name, &output).await?,
        Tool::Doctor { pods, output, flags } => return doctor::doctor(&flags, pods, &output).await,
        Tool::Config { from_containerd: Some(file), write_hosts, output, flags, .. } => {
            let containerd::Conversion { given, not_carried } = containerd::convert(&file, write_hosts.as_deref())?;
            print_settings(flags.resolve_instead(given)?.to_toml(), &output)?;
            not_carried.iter().for_each(|setting| eprintln!("not carried: {}", printable(setting)));
            return Ok(not_carried.is_empty());
        }
        Tool::Config { running, output, flags, .. } => print_settings(settings_file(flags, running).await?, &output)?,
        Tool::Completions { shell } => print(&manual::completions(shell, Cli::command())?)?,
        Tool::Man => print(&manual::man(Cli::command())?)?,
    }
    Ok(true)
}

async fn settings_file(flags: Flags, of_the_daemon: bool) -> Result<String> {
    let settings = flags.resolve()?;
    if !of_the_daemon {
        return Ok(settings.to_toml());
    }
    let ask = call(&settings.config.socket, QUICK, async |mut daemon| daemon.get_settings(GetSettingsRequest {}).await);
    Ok(ask.await?.toml)
}

fn print_settings(file: String, format: &str) -> Result<()> {
    print(&if format == "json" {
        serde_json::to_string_pretty(&toml::from_str::<toml::Table>(&file)?)? + "\n"
    } else {
        file
    })
}
