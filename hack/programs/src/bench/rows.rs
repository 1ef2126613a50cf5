//! What is measured, and what belay must reach. Less is better throughout.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::runtimes::Runtime;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    RunBridge,
    RunHost,
    StopRemove,
    StartContainer,
    Exec,
    StartMany,
    DeleteMany,
    List,
    PodMemory,
    IdleMemory,
    Pull,
    PullUnsynced,
    Logs,
    IdleCpu,
    ScrapedCpu,
    FirstInstruction,
    ColdInit,
    ColdPods,
    PullLayer,
    PullFiles,
    PullRanges,
    PullConnections,
    PullCancelled,
    PullKilled,
    GrowthRun,
    GrowthStatus,
    GrowthMemory,
    GrowthList,
    GrowthRecovery,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Column {
    Floor,
    Belay,
    Crio,
    Containerd,
    /// In the rows on large pulls, where `Containerd` has its defaults.
    ContainerdWithRanges,
    /// In the rows on growth, where `Belay` has ten times as many pods.
    BelayAtHundred,
}

impl From<Runtime> for Column {
    fn from(runtime: Runtime) -> Self {
        match runtime {
            Runtime::Belay => Self::Belay,
            Runtime::Crio => Self::Crio,
            Runtime::Containerd => Self::Containerd,
        }
    }
}

impl Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Floor => f.pad("floor"),
            Self::Belay => Runtime::Belay.fmt(f),
            Self::Crio => Runtime::Crio.fmt(f),
            Self::Containerd => Runtime::Containerd.fmt(f),
            Self::ContainerdWithRanges => f.pad("containerd with ranges"),
            Self::BelayAtHundred => f.pad("at 100"),
        }
    }
}

/// belay's median is at most `factor` times that of `column`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Target {
    pub factor: f64,
    pub column: Column,
}

/// The most that belay may take of any peer's time or memory, and so of the best one's.
const PEER_FACTOR: f64 = 0.65;

pub struct Spec {
    pub title: &'static str,
    pub unit: &'static str,
    pub targets: Vec<Target>,
}

impl Row {
    pub fn spec(self) -> Spec {
        use Column::{Containerd, ContainerdWithRanges, Crio, Floor};
        let against = |column| Target { factor: PEER_FACTOR, column };
        let peers = || vec![against(Crio), against(Containerd)];
        let both_containerds = || vec![against(Containerd), against(ContainerdWithRanges)];
        // The CNI plugin takes most of these rows' time, whichever runtime calls it.
        let floor = |factor| vec![Target { factor, column: Floor }];
        let (title, unit, targets) = match self {
            Self::RunBridge => ("RunPodSandbox, bridge", "ms", floor(1.35)),
            Self::RunHost => ("RunPodSandbox, host network", "ms", peers()),
            Self::StopRemove => ("Stop and Remove, bridge", "ms", floor(1.15)),
            Self::StartContainer => ("CreateContainer and StartContainer", "ms", peers()),
            Self::Exec => ("ExecSync of true", "ms", peers()),
            Self::StartMany => ("110 pods with a container, 16 at a time", "ms", peers()),
            Self::DeleteMany => ("Deleting those 110", "ms", peers()),
            Self::List => ("Listing them", "ms", peers()),
            Self::PodMemory => ("Runtime memory per pod (PSS)", "KiB", peers()),
            Self::IdleMemory => ("Idle daemon (PSS)", "MiB", peers()),
            Self::Pull => ("Pulling 500 MiB, containerd with sync", "ms", vec![against(Containerd)]),
            Self::PullUnsynced => ("Pulling 500 MiB, peers' default sync", "ms", peers()),
            Self::Logs => ("Logging 64 MiB", "ms", peers()),
            Self::IdleCpu => ("Idle CPU, 110 pods under a kubelet", "ms/s", peers()),
            // Nearly all of this is kubelet's time.
            Self::ScrapedCpu => ("The same with kubelet's own, scraped every 15 s", "ms/s", Vec::new()),
            Self::FirstInstruction => ("From the API server to a pod's first output", "ms", peers()),
            Self::ColdInit => ("Cold start: 380 MiB after an init container of 10 s", "s", floor(1.35)),
            Self::ColdPods => ("Cold start: twelve pods, each with its own 32 MiB", "s", floor(1.35)),
            Self::PullLayer => {
                let targets = [Containerd, ContainerdWithRanges].map(|column| Target { factor: 0.7, column });
                ("750 MiB of real files in one layer, from loopback", "ms", targets.into())
            }
            Self::PullFiles => ("200,000 small files in one layer, from loopback", "ms", Vec::new()),
            Self::PullRanges => ("256 MiB at 10 MiB/s a connection", "ms", both_containerds()),
            Self::PullConnections => ("256 MiB over a line of 40 MiB/s", "connections at most", Vec::new()),
            Self::PullCancelled => ("316 MiB, cancelled at 60%", "times sent", Vec::new()),
            Self::PullKilled => ("316 MiB, SIGKILL at 60%", "times sent", Vec::new()),
            Self::GrowthRun => ("RunPodSandbox, host network", "ms", Vec::new()),
            Self::GrowthStatus => ("PodSandboxStatus", "ms", Vec::new()),
            Self::GrowthMemory => ("Runtime memory per pod (PSS)", "KiB", Vec::new()),
            Self::GrowthList => ("Listing", "ms", Vec::new()),
            Self::GrowthRecovery => ("Recovery after SIGKILL", "ms", Vec::new()),
        };
        Spec { title, unit, targets }
    }

    pub fn is_large_pull(self) -> bool {
        (Self::PullLayer..=Self::PullKilled).contains(&self)
    }

    pub fn is_growth(self) -> bool {
        self >= Self::GrowthRun
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Samples(pub BTreeMap<Row, BTreeMap<Column, Vec<f64>>>);

impl Samples {
    pub fn add(&mut self, row: Row, column: Column, value: f64) {
        self.0.entry(row).or_default().entry(column).or_default().push(value);
    }

    /// `work` must not have begun.
    pub async fn time<T>(&mut self, row: Row, column: Column, work: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let outcome = work.await;
        self.add(row, column, start.elapsed().as_secs_f64() * 1e3);
        outcome
    }

    /// Takes over what `other` has of `rows`.
    pub fn merge(&mut self, other: Self, rows: &[Row]) {
        for (row, columns) in other.0.into_iter().filter(|(row, _)| rows.contains(row)) {
            for (column, values) in columns {
                values.into_iter().for_each(|value| self.add(row, column, value));
            }
        }
    }
}
