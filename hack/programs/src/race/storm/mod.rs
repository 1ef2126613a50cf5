//! Seeded storms. A seed fixes each client's choices; where they land in time is up to the machine.

mod backlog;
mod churn;
mod cuts;
mod deletions;
mod failing_dels;
mod kills;
mod neighbours;
mod pulls;
mod soak;
mod steady;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::deletions::Deletions;
pub use self::failing_dels::FailingDels;
pub use self::neighbours::Neighbours;
use super::stage::Stage;
use super::verdict::{Grade, Verdict, prompt};
use crate::runtimes::Runtime;
use belay_lab::cluster::Cluster;
use belay_lab::cni::Network;
use belay_lab::node::Node;

#[derive(Clone, Copy, Debug, clap::Subcommand, Serialize, Deserialize)]
pub enum Storm {
    /// Cut creates at random instants, in every way there is
    Cuts {
        #[arg(default_value_t = 10_000)]
        count: u64,
        /// End after this many seconds, even if short of the count
        #[arg(long)]
        limit: Option<u64>,
    },
    /// SIGKILL the daemon at random instants of churn with containers
    Kills {
        #[arg(default_value_t = 500)]
        count: u64,
        /// End after this many seconds, even if short of the count
        #[arg(long)]
        limit: Option<u64>,
    },
    /// Cancel, kill, send wrong bytes and fill the disk, at random instants of pulls and prefetches
    Pulls {
        #[arg(default_value_t = 300)]
        count: u64,
    },
    /// Watch running pods ten times a second while 16 clients create and delete others
    Steady {
        #[arg(default_value_t = 600)]
        seconds: u64,
        #[arg(long, default_value_t = 250, value_parser = clap::value_parser!(u16).range(1..=400))]
        pods: u16,
    },
    /// Time pods, stops and exits beside crawling pulls, floods of probes, and containers that fork and rename
    Neighbours(Neighbours),
    /// Under a real kubelet, delete pods at random instants of their start, beside slow pods that nobody deletes
    Deletions(Deletions),
    /// Under a real kubelet, delete pods whose CNI DELs fail, hang and heal at random, and SIGKILL the daemon meanwhile
    FailingDels(FailingDels),
    /// Time pods beside this many deferred CNI DELs, and then heal their plugin
    Backlog {
        #[arg(default_value_t = 1000)]
        count: usize,
    },
    /// Churn at a steady pace, and see whether the daemon grows
    Soak {
        #[arg(default_value_t = 3600)]
        seconds: u64,
        /// Pod lives a second, at most
        #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
        pace: u32,
    },
}

impl Storm {
    /// `grace` is how long the runtime has to clean up afterwards.
    pub async fn run(&self, node: &Node, runtime: Runtime, seed: u64, grace: Duration) -> Result<Verdict> {
        // A small pool, so that addresses are soon used again.
        let bridge = Network::bridge("lab", "10.88.0.0/23");
        // Gates tell of each ADD that had no DEL, but remember every call, which a long storm cannot afford.
        let is_counted = matches!(self, Self::Cuts { .. } | Self::Kills { .. });
        let mut api_server = None;
        let mut stage = match self {
            Self::Deletions(_) => deletions::set_stage(node, runtime, &bridge.gated()).await?,
            Self::FailingDels(FailingDels { hold, .. }) => {
                let network = Network::bridge("lab", "10.88.0.0/21").gated().set("ipMasq", true);
                stage_for_dels(node, runtime, &network, *hold, 3 * hold).await?
            }
            Self::Backlog { .. } => {
                stage_for_dels(node, runtime, &Network::bridge("lab", "10.88.0.0/16").gated(), 0, 60).await?
            }
            Self::Pulls { .. } => {
                pulls::set_stage(node, runtime, api_server.insert(Cluster::start(node).await?), &bridge).await?
            }
            _ => Stage::set(node, runtime, &if is_counted { bridge.gated() } else { bridge }).await?,
        };
        // The storm's cluster must last until the census is taken.
        let mut _cluster = None;
        let faults = Faults::default();
        let mut slowest = Duration::ZERO;
        let mut late = 0;
        let summary = match *self {
            Self::Cuts { count, limit } => cuts::run(&stage, &faults, seed, Goal::new(count, limit)).await?,
            Self::Kills { count, limit } => kills::run(&mut stage, &faults, seed, Goal::new(count, limit)).await?,
            Self::Pulls { count } => {
                let cluster = api_server.as_ref().expect("its stage has one");
                pulls::run(&mut stage, cluster, &faults, seed, Goal::new(count, None)).await?
            }
            Self::Steady { seconds, pods } => {
                steady::run(&stage, &faults, seed, Duration::from_secs(seconds), pods.into()).await?
            }
            Self::Neighbours(size) => {
                let summary;
                (summary, slowest) = neighbours::run(&stage, &faults, size).await?;
                summary
            }
            Self::Deletions(size) => {
                let cluster = _cluster.insert(deletions::start_cluster(&mut stage, size.evented).await?);
                deletions::run(&stage, &cluster.0, &faults, &mut late, seed, size).await?
            }
            Self::FailingDels(size) => {
                let cluster = _cluster.insert(deletions::start_cluster(&mut stage, false).await?);
                failing_dels::run(&mut stage, &cluster.0, &faults, seed, size).await?
            }
            Self::Backlog { count } => backlog::run(&mut stage, count).await?,
            Self::Soak { seconds, pace } => {
                soak::run(&stage, &faults, seed, Duration::from_secs(seconds), pace).await?
            }
        };
        let faults = faults.0.take();
        let details = faults.iter().take(20).map(|fault| format!("  {fault}\n")).collect();
        let mut verdict = Verdict { summary, details, ..Verdict::default() };
        verdict.expect(faults.is_empty(), Grade::Short, format!("{} checks failed on the way", faults.len()));
        verdict.expect(slowest < prompt(), Grade::Late, format!("a call took {} s", slowest.as_secs()));
        verdict.expect(late == 0, Grade::Late, format!("{late} pods outlasted their grace period by over 5 s"));
        verdict.weigh(&stage.collect(grace).await?);
        Ok(verdict)
    }
}

async fn stage_for_dels<'a>(
    node: &'a Node,
    runtime: Runtime,
    network: &Network,
    hold: u64,
    timeout: u64,
) -> Result<Stage<'a>> {
    ensure!(runtime == Runtime::Belay, "only belay defers DELs; hack/bench-delete compares it with containerd");
    let launcher = node.launcher().del_hold(&hold.to_string()).flag("--cni-del-timeout", timeout.to_string());
    Stage::set_with(node, runtime, launcher, network).await
}

/// What was seen on the way that must never be.
#[derive(Default)]
struct Faults(RefCell<Vec<String>>);

impl Faults {
    fn add(&self, fault: impl Display) {
        self.0.borrow_mut().push(format!("{fault:#}"));
    }

    fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    fn note<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(error)).ok()
    }
}

/// Counts by name.
#[derive(Default)]
struct Tally(RefCell<BTreeMap<&'static str, u64>>);

impl Tally {
    fn add(&self, name: &'static str) {
        *self.0.borrow_mut().entry(name).or_default() += 1;
    }

    fn total(&self) -> u64 {
        self.0.borrow().values().sum()
    }
}

impl Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts: Vec<_> = self.0.borrow().iter().map(|(name, count)| format!("{name} {count}")).collect();
        f.write_str(&counts.join(", "))
    }
}

fn dice(seed: u64, client: usize) -> fastrand::Rng {
    fastrand::Rng::with_seed(seed ^ ((client as u64) << 32))
}

/// When a storm ends.
#[derive(Clone, Copy)]
struct Goal {
    count: u64,
    end: Option<Instant>,
}

impl Goal {
    fn new(count: u64, limit: Option<u64>) -> Self {
        Self { count, end: limit.map(|seconds| Instant::now() + Duration::from_secs(seconds)) }
    }

    fn is_open(self, done: u64) -> bool {
        done < self.count && self.end.is_none_or(|end| Instant::now() < end)
    }

    /// Says so at each twentieth of a long way.
    fn progress(self, done: u64, what: &str) {
        if self.count >= 500 && done.is_multiple_of(self.count / 20) {
            eprintln!("{done} of {} {what}", self.count);
        }
    }
}
