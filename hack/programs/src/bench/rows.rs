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
    PullLayer,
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

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    /// At most this many times another column's median.
    Times(f64, Column),
    Ahead(Column),
    AtMost(f64),
}

pub struct Spec {
    pub title: &'static str,
    pub unit: &'static str,
    pub targets: Vec<Target>,
}

impl Row {
    pub fn spec(self) -> Spec {
        use Column::{BelayAtHundred, Containerd, ContainerdWithRanges, Crio, Floor};
        use Target::{Ahead, AtMost, Times};
        let ahead = || vec![Ahead(Crio), Ahead(Containerd)];
        let peers = |crio, containerd| vec![Times(crio, Crio), Times(containerd, Containerd)];
        let grows = |factor| vec![Times(factor, BelayAtHundred)];
        let (title, unit, targets) = match self {
            Self::RunBridge => ("RunPodSandbox, bridge", "ms", vec![Times(1.15, Floor)]),
            Self::RunHost => ("RunPodSandbox, host network", "ms", peers(1.0 / 3.0, 1.0 / 20.0)),
            Self::StopRemove => ("Stop and Remove, bridge", "ms", vec![Times(1.15, Floor)]),
            Self::StartContainer => {
                ("CreateContainer and StartContainer", "ms", [vec![Times(1.1, Floor)], peers(0.7, 0.7)].concat())
            }
            Self::Exec => ("ExecSync of true", "ms", [vec![Times(1.1, Floor)], ahead()].concat()),
            Self::StartMany => ("110 pods with a container, 16 at a time", "ms", peers(0.4, 1.0 / 3.0)),
            Self::DeleteMany => ("Deleting those 110", "ms", ahead()),
            Self::List => ("Listing them", "ms", ahead()),
            Self::PodMemory => ("Runtime memory per pod (PSS)", "KiB", vec![AtMost(150.0)]),
            Self::IdleMemory => ("Idle daemon (PSS)", "MiB", vec![AtMost(12.0)]),
            Self::Pull => ("Pulling 500 MiB, containerd with sync", "ms", vec![Ahead(Containerd)]),
            Self::PullUnsynced => ("Pulling 500 MiB, peers' default sync", "ms", Vec::new()),
            Self::Logs => ("Logging 64 MiB", "ms", ahead()),
            Self::IdleCpu => ("Idle CPU, 110 pods under a kubelet", "ms/s", ahead()),
            Self::ScrapedCpu => ("The same with kubelet's own, scraped every 15 s", "ms/s", ahead()),
            Self::FirstInstruction => ("From the API server to a pod's first output", "ms", ahead()),
            Self::PullLayer => (
                "750 MiB of real files in one layer, from loopback",
                "ms",
                vec![Ahead(Containerd), Ahead(ContainerdWithRanges)],
            ),
            Self::PullRanges => ("256 MiB at 10 MiB/s a connection", "ms", vec![Times(1.0 / 6.0, Floor)]),
            Self::PullConnections => ("256 MiB over a line of 40 MiB/s", "connections at most", vec![AtMost(4.0)]),
            Self::PullCancelled => ("316 MiB, cancelled at 60%", "times sent", vec![AtMost(1.1)]),
            Self::PullKilled => ("316 MiB, SIGKILL at 60%", "times sent", vec![AtMost(1.1)]),
            Self::GrowthRun => ("RunPodSandbox, host network", "ms", grows(1.5)),
            Self::GrowthStatus => ("PodSandboxStatus", "ms", grows(1.5)),
            Self::GrowthMemory => ("Runtime memory per pod (PSS)", "KiB", grows(1.5)),
            Self::GrowthList => ("Listing", "ms", grows(10.0)),
            Self::GrowthRecovery => ("Recovery after SIGKILL", "ms", grows(10.0)),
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
