//! The CPU that a runtime uses while a kubelet looks after pods that do nothing, and what both use under scrapes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::{interval, sleep};

use super::LONG;
use super::pass::FULL_NODE;
use super::rows::{Row, Samples};
use super::workload::{self, Meter};
use crate::runtimes::Runtime;
use belay_lab::cluster::{Cluster, Manifest, NODE_NAME};
use belay_lab::node::Node;

/// Three rounds of kubelet's statistics, and thirty of its listing.
pub const WINDOW: Duration = Duration::from_secs(30);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
const SCRAPES: usize = 4;

pub async fn measure(node: &Node, runtime: Runtime) -> Result<Samples> {
    workload::prepare_for_kubelet(node).await?;
    let cluster = Cluster::start(node).await?;
    let mut meter = Meter::start();
    let launcher = if runtime == Runtime::Belay { cluster.belay() } else { runtime.launcher(node).await? };
    let mut daemon = launcher.start().await?;
    let image = daemon.pull_busybox(node).await?;
    let kubelet = cluster.kubelet(&daemon.socket).start(&cluster).await?;
    let with_kubelet = meter.clone();
    meter.ignore(kubelet.pid());
    let mut pods = Vec::new();
    for index in 0..FULL_NODE {
        pods.push(cluster.pods.create(&Manifest::new(&format!("idle-{index}"), &image).shell(workload::SCRIPT)).await?);
    }
    for pod in &mut pods {
        pod.time_limit = LONG;
        pod.ready().await?;
    }
    sleep(Duration::from_secs(5)).await;
    let start = Instant::now();
    let before = meter.cpu_ms();
    sleep(WINDOW).await;
    let mut samples = Samples::default();
    samples.add(Row::IdleCpu, runtime.into(), (meter.cpu_ms() - before) / start.elapsed().as_secs_f64());
    let start = Instant::now();
    let before = with_kubelet.cpu_ms();
    let mut ticks = interval(SCRAPE_INTERVAL);
    ticks.tick().await;
    for _ in 0..SCRAPES {
        scrape(&cluster).await?;
        ticks.tick().await;
    }
    samples.add(Row::ScrapedCpu, runtime.into(), (with_kubelet.cpu_ms() - before) / start.elapsed().as_secs_f64());
    Ok(samples)
}

/// What Prometheus and metrics-server ask for.
async fn scrape(cluster: &Cluster<'_>) -> Result<()> {
    for path in ["cadvisor", "resource"] {
        let text = cluster.text(&format!("/api/v1/nodes/{NODE_NAME}/proxy/metrics/{path}")).await?;
        let is_of_a_container = |line: &&str| {
            line.starts_with("container_memory_working_set_bytes") && line.contains(r#"container="main""#)
        };
        let named = text.lines().filter(is_of_a_container).count();
        ensure!(named == FULL_NODE, "/metrics/{path} names {named} containers");
    }
    Ok(())
}
