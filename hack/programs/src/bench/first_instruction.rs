//! From creating a pod in the API server until its container's first line of output, under a real kubelet.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use tokio::time::sleep;

use super::pass::TRIES;
use super::rows::{Row, Samples};
use super::workload;
use crate::runtimes::Runtime;
use belay_lab::cluster::{Cluster, Manifest};
use belay_lab::node::Node;
use belay_lab::process::sh;

pub async fn measure(node: &Node, runtime: Runtime) -> Result<Samples> {
    workload::prepare_for_kubelet(node).await?;
    let cluster = Cluster::start(node).await?;
    let launcher = if runtime == Runtime::Belay { cluster.belay() } else { runtime.launcher(node).await? };
    let mut daemon = launcher.start().await?;
    let image = daemon.pull_busybox(node).await?;
    let _kubelet = cluster.kubelet(&daemon.socket).start(&cluster).await?;
    let mut samples = Samples::default();
    // The first pod pays for the bridge and for any pause image.
    for index in 0..=TRIES {
        let name = format!("first-{index}");
        let manifest = Manifest::new(&name, &image).shell(&format!("echo; {}", workload::SCRIPT));
        // kubelet's loops have periods of their own, and the pods must not fall in step with them.
        sleep(Duration::from_millis(fastrand::u64(..200))).await;
        let created = Timestamp::now();
        let logged = first_output(&cluster, &manifest).await?;
        if index > 0 {
            samples.add(Row::FirstInstruction, runtime.into(), logged.duration_since(created).as_secs_f64() * 1e3);
        }
    }
    Ok(samples)
}

/// Creates a pod, and returns the time of the first line in the log of its container `main`.
pub async fn first_output(cluster: &Cluster<'_>, manifest: &Manifest) -> Result<Timestamp> {
    cluster.pods.create(manifest).await?.ready().await?;
    let log = sh(format!("cat /var/log/pods/default_{}_*/main/0.log", manifest.name())).await?;
    Ok(log.split(' ').next().context("an empty log")?.parse()?)
}
