//! hack/bench-delete: how long a pod outlasts its deletion if it is stuck while it starts, or its CNI DEL is.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use tokio::time::sleep;

use belay_lab::cluster::{Cluster, DelFault, Manifest, PodWithDelFault, Site, StaticPod, StuckPod, Wait};
use belay_lab::cni::Network;
use belay_lab::daemon::Daemon;
use belay_lab::image::Image;
use belay_lab::node::Node;
use belay_lab::registry::Registry;

/// The deletions are spread evenly over this long after the hang begins.
const SPREAD: Duration = Duration::from_secs(2);
/// A try starts this long after the last, so that a runtime's minutes of waiting are paid once.
const TURN: Duration = Duration::from_secs(3);
/// How long a runtime has to free the addresses once the plugin works again. It allows for two of kubelet's collections.
const HEALING: Duration = Duration::from_secs(130);
const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Options {
    runtime: Runtime,
    /// Tries of each kind
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100))]
    tries: u32,
    /// Seconds after which a pod counts as still there
    #[arg(long, default_value_t = 300)]
    cap: u64,
    #[arg(long)]
    rows: Rows,
}

/// Each has a node of its own, since the rows of DELs change the CNI config.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Rows {
    Starts,
    Dels,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Runtime {
    Belay,
    Containerd,
}

#[derive(Clone, Copy)]
enum Row {
    Deleted(Wait),
    Del(DelFault),
    StaticRemoved,
    StaticPutBack,
}

impl Row {
    fn title(self) -> &'static str {
        match self {
            Self::Deleted(Wait::Add) => "Deleted during a hung CNI ADD",
            Self::Deleted(Wait::Pull) => "Deleted during a crawling pull",
            Self::Deleted(Wait::DeadMount) => "Deleted while its create waits on a dead mount",
            Self::Deleted(Wait::OciCreate) => "Deleted while the OCI runtime's `create` hangs",
            Self::Deleted(Wait::OciStart) => "Deleted while the OCI runtime's `start` hangs",
            Self::Deleted(Wait::PostStart) => "Deleted during its `postStart` command",
            Self::Del(DelFault::Uninstalled) => "Deleted after a chained plugin was uninstalled",
            Self::Del(DelFault::NeverAdded) => "Deleted after its ADD failed, and its DEL fails too",
            Self::Del(DelFault::Fails) => "Deleted while its DEL keeps failing",
            Self::Del(DelFault::Hangs) => "Deleted while its DEL hangs",
            Self::StaticRemoved => "Static, and removed during a hung CNI ADD",
            Self::StaticPutBack => "Static, and put back during a crawling pull",
        }
    }
}

struct Bench<'a> {
    site: Site<'a>,
    cluster: &'a Cluster<'a>,
    runtime: &'a Daemon,
    busybox: String,
    cap: Duration,
    /// Held while a pod of the rows of DELs starts, since one of those changes the CNI config.
    starting: Mutex<()>,
    /// The pods of those rows, whose faults last until the end.
    faulty: RefCell<Vec<PodWithDelFault>>,
}

fn network() -> Network {
    Network::bridge("lab", "10.88.0.0/16").gated()
}

pub async fn run(options: Options) -> Result<()> {
    let node = Node::here().await?;
    measure(&node, &options).await.with_context(|| node.report())
}

async fn measure(node: &Node, options: &Options) -> Result<()> {
    node.cni.install(&network())?;
    let cluster = &Cluster::start(node).await?;
    cluster.install_kubeconfig()?;
    let launcher = match options.runtime {
        Runtime::Belay => node.launcher().gated_oci_runtime()?,
        Runtime::Containerd => crate::runtimes::gated_containerd(node).await?,
    };
    let runtime = &launcher.start().await?;
    let registry = &Registry::start(node).await?;
    let busybox = registry.push("busybox", &Image::busybox()?.build());
    let _kubelet = cluster.kubelet(&runtime.socket).start(cluster).await?;
    let warm_up = cluster.pods.run(&Manifest::new("warm-up", &busybox)).await?;
    warm_up.delete().await?;
    warm_up.gone().await?;

    let bench = &Bench {
        site: Site { node, registry },
        cluster,
        runtime,
        busybox,
        cap: Duration::from_secs(options.cap),
        starting: Mutex::default(),
        faulty: RefCell::default(),
    };
    let rows = match options.rows {
        Rows::Starts => [&Wait::ALL.map(Row::Deleted)[..], &[Row::StaticRemoved, Row::StaticPutBack]].concat(),
        Rows::Dels => DelFault::ALL.map(Row::Del).into(),
    };
    let tries = options.tries;
    let series = rows.iter().zip(0..).map(|(row, position)| {
        try_join_all((0..tries).map(move |index| async move {
            let number = position * tries + index;
            sleep(TURN * number).await;
            bench.try_once(*row, &name_of(number), SPREAD * index / tries).await.context(row.title())
        }))
    });
    let all_times = try_join_all(series).await?;
    let healed = bench.faulty.take().into_iter().map(|faulty| faulty.pod.name.clone()).collect::<Vec<_>>();
    let has_leaked = |name: &&String| node.cni.has_lease_for(name);
    bench.time_until(HEALING, async || !healed.iter().any(|name| has_leaked(&name))).await;
    let version = runtime.version().await?;
    for ((row, times), position) in rows.iter().zip(all_times).zip(0..) {
        let names = Vec::from_iter((0..tries).map(|index| name_of(position * tries + index)));
        let leaks = if let Row::Del(_) = row { names.iter().filter(has_leaked).count().to_string() } else { "".into() };
        let name = format!("{} {}", version.runtime_name, version.runtime_version);
        println!("| {name} | {} | {} | {leaks} |", row.title(), summarize(times, options.cap));
    }
    Ok(())
}

fn name_of(number: u32) -> String {
    format!("try-{number}")
}

impl Bench<'_> {
    /// `delay` lies between the hang and the deletion. `None` is a pod that outstayed the cap.
    async fn try_once(&self, row: Row, name: &str, delay: Duration) -> Result<Option<Duration>> {
        let manifest = Manifest::new(name, &self.busybox);
        let static_pod = StaticPod::new(name);
        match row {
            Row::Deleted(wait) => {
                let mut stuck = StuckPod::at(wait, self.site, self.cluster, manifest).await?;
                sleep(delay).await;
                stuck.pod.time_limit = self.cap;
                let pod = stuck.pod.clone();
                let outcome = stuck.delete().await;
                if outcome.is_err() && pod.is_terminating() { Ok(None) } else { outcome.map(Some) }
            }
            Row::Del(fault) => {
                let starting = self.starting.lock().await;
                let faulty = fault.set_up(&self.site.node.cni, &network(), self.cluster, &manifest).await?;
                drop(starting);
                let mut pod = faulty.pod.clone();
                self.faulty.borrow_mut().push(faulty);
                sleep(delay).await;
                pod.time_limit = self.cap;
                let asked = Instant::now();
                pod.delete().await?;
                Ok(pod.gone().await.ok().map(|gone| gone - asked))
            }
            Row::StaticRemoved => {
                let (mut hold, manifest) = self.site.hold(Wait::Add, &static_pod.name, manifest)?;
                static_pod.write(&manifest)?;
                hold.reached().await?;
                sleep(delay).await;
                static_pod.remove()?;
                Ok(self.time_until(self.cap, async || !self.site.node.cni.has_lease_for(&static_pod.name)).await)
            }
            Row::StaticPutBack => {
                let is_running = async || static_pod.running(self.runtime).await.is_ok();
                static_pod.write(&manifest)?;
                ensure!(self.time_until(self.cap, &is_running).await.is_some(), "the good pod never ran");
                let (mut hold, edited) = self.site.hold(Wait::Pull, &static_pod.name, manifest.clone())?;
                static_pod.write(&edited)?;
                hold.reached().await?;
                sleep(delay).await;
                static_pod.write(&manifest)?;
                Ok(self.time_until(self.cap, is_running).await)
            }
        }
    }

    async fn time_until(&self, cap: Duration, is_so: impl AsyncFn() -> bool) -> Option<Duration> {
        let began = Instant::now();
        while !is_so().await {
            if began.elapsed() > cap {
                return None;
            }
            sleep(POLL.max(began.elapsed() / 100)).await;
        }
        Some(began.elapsed())
    }
}

/// The cells gone, fastest, median and slowest.
fn summarize(mut times: Vec<Option<Duration>>, cap: u64) -> String {
    times.sort_by_key(|time| time.unwrap_or(Duration::MAX));
    let show =
        |index: usize| times[index].map_or(format!("over {cap} s"), |time| format!("{:.1} s", time.as_secs_f64()));
    let gone = times.iter().flatten().count();
    let all = times.len();
    format!("{gone} of {all} | {} | {} | {}", show(0), show(all / 2), show(all - 1))
}
