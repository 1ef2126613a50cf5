//! hack/race: races against any CRI runtime, judged only by its answers and by what the node holds.

mod nri;
mod scenarios;
pub mod stage;
pub mod storm;
mod verdict;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

pub use self::scenarios::Scenario;
use self::stage::Stage;
use self::storm::Storm;
use self::verdict::LEGEND;
pub use self::verdict::Verdict;
use crate::job;
use crate::runtimes::Runtime;
use belay_lab::cni::Network;
use belay_lab::node::Node;

#[derive(clap::Args)]
pub struct Options {
    /// [default: belay and those on PATH; for a storm, belay]
    #[arg(long, global = true, value_delimiter = ',')]
    runtimes: Vec<Runtime>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    scenarios: Vec<Scenario>,
    #[arg(long, global = true, default_value_t = 1)]
    seed: u64,
    /// Seconds after which what is still held counts as leaked
    #[arg(long, global = true, default_value_t = 300)]
    grace: u64,
    /// Nodes at a time. No more than four run on a machine, and a storm runs alone
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Name everything that leaked
    #[arg(long)]
    verbose: bool,
    /// One long storm in place of the table
    #[command(subcommand)]
    storm: Option<Storm>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Race {
    Scenario(Scenario),
    Storm(Storm),
}

impl Race {
    /// A storm is heavy, so its node must be alone on the machine.
    pub fn is_storm(self) -> bool {
        matches!(self, Self::Storm(_) | Self::Scenario(Scenario::CutStorm | Scenario::KillStorm))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub runtime: Runtime,
    pub race: Race,
    pub seed: u64,
    pub grace: Duration,
}

/// Fails unless belay holds throughout. What another runtime does is only reported.
pub async fn run(options: Options) -> Result<()> {
    let play = async |runtime, race: Race| {
        let job = Job { runtime, race, seed: options.seed, grace: Duration::from_secs(options.grace) };
        match race.is_storm() {
            true => job::send_alone::<Verdict>("race-job", &job).await,
            false => job::send::<Verdict>("race-job", &job).await,
        }
    };
    let Some(storm) = options.storm else { return table(&options, play).await };
    for runtime in or_else(&options.runtimes, &[Runtime::Belay]) {
        let verdict = play(runtime, Race::Storm(storm)).await?;
        println!("{runtime}, seed {}: {}\n{}\n{}", options.seed, verdict.summary, verdict.cell(), verdict.details);
        ensure!(runtime != Runtime::Belay || verdict.is_sound(), "belay did not hold");
    }
    Ok(())
}

async fn table(options: &Options, play: impl AsyncFn(Runtime, Race) -> Result<Verdict>) -> Result<()> {
    let runtimes = or_else(&options.runtimes, &Runtime::available());
    let scenarios = or_else(&options.scenarios, Scenario::value_variants());
    let title = |scenario: &Scenario| scenario.to_possible_value().and_then(|value| value.get_help().cloned());
    let cells = scenarios.iter().flat_map(|scenario| runtimes.iter().map(move |runtime| (scenario, *runtime)));
    let races = stream::iter(cells.enumerate()).map(async |(index, (scenario, runtime))| {
        let (cell, is_fine) = match play(runtime, Race::Scenario(*scenario)).await {
            Ok(verdict) => {
                if options.verbose || runtime == Runtime::Belay {
                    eprint!("{}", verdict.details);
                }
                (verdict.cell(), runtime != Runtime::Belay || verdict.is_sound())
            }
            Err(error) => {
                eprintln!("{error:#}");
                ("did not run to its end".into(), false)
            }
        };
        eprintln!("{}, {runtime}: {cell}", title(scenario).unwrap_or_default());
        (index, cell, is_fine)
    });
    let mut cells: Vec<_> = races.buffer_unordered(options.jobs.into()).collect().await;
    cells.sort();
    let names: Vec<String> = runtimes.iter().map(|runtime| runtime.with_version()).collect::<Result<_>>()?;
    println!("| Race | {} |\n|---|{}", names.join(" | "), "---|".repeat(names.len()));
    for (scenario, row) in scenarios.iter().zip(cells.chunks(runtimes.len())) {
        let row: Vec<&str> = row.iter().map(|(_, cell, _)| cell.as_str()).collect();
        println!("| {} | {} |", title(scenario).unwrap_or_default(), row.join(" | "));
    }
    println!("\nSeed {}, and {} s to clean up.\n{LEGEND}", options.seed, options.grace);
    ensure!(cells.iter().all(|(_, _, is_fine)| *is_fine), "belay did not hold, or a race did not run to its end");
    Ok(())
}

pub(crate) fn or_else<T: Clone>(chosen: &[T], usual: &[T]) -> Vec<T> {
    if chosen.is_empty() { usual } else { chosen }.to_vec()
}

/// Runs one race on this node.
pub async fn play(node: &Node, Job { runtime, race, seed, grace }: Job) -> Result<Verdict> {
    let storm = match race {
        Race::Storm(storm) => storm,
        Race::Scenario(Scenario::CutStorm) => Storm::Cuts { count: 200, limit: None },
        Race::Scenario(Scenario::KillStorm) => Storm::Kills { count: 25, limit: None },
        Race::Scenario(scenario) => {
            let launcher = runtime.launcher(node).await?;
            if scenario == Scenario::HungRequiredPlugin {
                runtime.enforce_required_plugins(node)?;
            }
            let network = Network::bridge("lab", "10.88.0.0/24").gated();
            let mut stage = Stage::set_with(node, runtime, launcher, &network).await?;
            let mut verdict = scenarios::play(scenario, &mut stage).await?;
            verdict.weigh(&stage.collect(grace).await?);
            return Ok(verdict);
        }
    };
    storm.run(node, runtime, seed, grace).await
}
