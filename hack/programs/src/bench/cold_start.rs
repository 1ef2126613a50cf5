//! From creating pods in the API server until all their containers run, with their images in a distant registry.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde_json::json;

use super::first_instruction::first_output;
use super::rows::{Column, Row, Samples};
use super::workload;
use crate::runtimes::Runtime;
use belay_lab::cluster::{Cluster, Manifest};
use belay_lab::image::{Image, Layer, noise};
use belay_lab::node::Node;
use belay_lab::registry::{Registry, Speed};

const LINE_MIB: u32 = 40;
const SPEED: Speed = Speed::Distant { line: LINE_MIB << 20, connection: 10 << 20, latency: Duration::from_millis(150) };
const INIT_SECONDS: u32 = 10;

pub async fn measure(node: &Node, runtime: Runtime, row: Row) -> Result<Samples> {
    let (pods, sizes) = if row == Row::ColdInit { (1, [300, 60, 20]) } else { (12, [22, 7, 3]) };
    workload::prepare_for_kubelet(node).await?;
    let cluster = Cluster::start(node).await?;
    let launcher = match runtime {
        Runtime::Belay => cluster.belay().flag("--pull-keep-min-free", "0"),
        _ => runtime.launcher(node).await?,
    };
    let mut daemon = launcher.start().await?;
    let busybox = daemon.pull_busybox(node).await?;
    let defaults = json!({"serializeImagePulls": true, "registryPullQPS": 5});
    let _kubelet = cluster.kubelet(&daemon.socket).config(defaults).start(&cluster).await?;
    // It pays for the bridge and for any pause image.
    cluster.pods.run(&Manifest::new("first", &busybox)).await?;

    let registry = Registry::start(node).await?;
    let manifest = |index: u32| {
        let bases = [Layer::default(), Layer::default(), Layer::busybox()?];
        // The programs are part of the last layer's size.
        let fill = |(base, size): (Layer, u32)| {
            let length = ((size as usize) << 20).saturating_sub(base.archive().len());
            base.file(&size.to_string(), noise((index << 16 | size).into(), length))
        };
        let name = format!("cold-{index}");
        let image = registry.push(&name, &Image::of(bases.into_iter().zip(sizes).map(fill)).build());
        let manifest = Manifest::new(&name, &image).shell(&format!("echo; {}", workload::SCRIPT));
        let (init, from) = (format!("sleep {INIT_SECONDS}"), json!({"image": busybox}));
        anyhow::Ok(if row == Row::ColdInit { manifest.add("initContainers", "init", &init, from) } else { manifest })
    };
    let manifests = (0..pods).map(manifest).collect::<Result<Vec<_>>>()?;
    registry.set_speed(SPEED);
    let created = Timestamp::now();
    let outputs = try_join_all(manifests.iter().map(|manifest| first_output(&cluster, manifest))).await?;
    let mut samples = Samples::default();
    samples.add(
        row,
        runtime.into(),
        outputs.into_iter().max().unwrap_or(created).duration_since(created).as_secs_f64(),
    );
    let on_the_line = f64::from(pods * sizes.iter().sum::<u32>()) / f64::from(LINE_MIB);
    samples.add(
        row,
        Column::Floor,
        if row == Row::ColdInit { on_the_line.max(INIT_SECONDS.into()) } else { on_the_line },
    );
    Ok(samples)
}
