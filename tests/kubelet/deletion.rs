//! Deleting a pod ends its stuck create or pull. hack/bench-delete times the same tries.

use belay_lab::cluster::{Manifest, Pod, StuckPod};
use belay_lab::image::{Artifact, noise};
use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::doubt::complaints;
use crate::stage::{Stage, back_at_baseline, main_status, same};

const TRIES: u32 = 20;

#[test]
fn deletion_ends_a_stuck_create_or_pull() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let stage = &Stage::start(node, json!({})).await?;
        scenario!(during_a_hung_add(stage))?;
        scenario!(during_a_crawling_pull(stage))?;
        side_by_side!(stage; by_force_and_by_replacement, one_of_two_that_share_a_pull, beside_a_running_container)?;
        same(complaints(&stage.belay.log()), [""; 0])?;
        back_at_baseline(&stage.belay).await
    });
}

/// The deletions are spread over the two seconds after the hang, so they come both before and after the watch starts.
async fn delete_in_turn(index: u32, stuck: StuckPod) -> Result<()> {
    tokio::time::sleep(Duration::from_secs(2) * index / TRIES).await;
    stuck.delete().await.map(drop)
}

async fn during_a_hung_add(stage: &Stage<'_>) -> Result<()> {
    let tries = (0..TRIES).map(async |index| {
        let manifest = stage.pod(&format!("add-{index}"));
        delete_in_turn(index, StuckPod::in_add(stage.node, &stage.cluster, &manifest).await?).await
    });
    try_join_all(tries).await?;
    same(stage.node.cni.leases(), [])?;
    same(stage.belay.list().await?, [])
}

async fn during_a_crawling_pull(stage: &Stage<'_>) -> Result<()> {
    let tries = (0..TRIES).map(async |index| {
        let name = format!("pull-{index}");
        delete_in_turn(index, StuckPod::in_pull(stage.node, &stage.cluster, &stage.registry, &name).await?).await
    });
    try_join_all(tries).await?;
    same(stage.node.cni.leases(), [])
}

async fn by_force_and_by_replacement(stage: &Stage<'_>) -> Result<()> {
    let mut add = stage.node.cni.hold_add_of("web-0");
    let old = stage.create(stage.pod("web-0")).await?;
    let old_id = add.reached().await?.subject;
    old.force_delete().await?;
    // As a StatefulSet would. This one's ADD hangs too, and it must not be taken for its predecessor.
    let new = stage.create(stage.pod("web-0")).await?;
    ensure!(add.reached().await?.cni_args().contains(&new.uid), "the old pod was tried again");
    ensure!(stage.node.cni.leases().iter().all(|(_, owner)| *owner != old_id), "the old pod keeps its address");
    tokio::time::sleep(Duration::from_secs(2)).await;
    add.open();
    new.ready().await?;
    let sandboxes = stage.sandboxes_of("web-0").await?.into_iter().filter_map(|sandbox| sandbox.metadata);
    same(sandboxes.map(|sandbox| (sandbox.uid, sandbox.attempt)).collect::<Vec<_>>(), [(new.uid.clone(), 0)])?;
    remove(&new).await
}

fn large_image(seed: u64) -> Result<(Artifact, String)> {
    let image = Image::busybox()?.layer(Layer::default().file("ballast", noise(seed, 1 << 20))).build();
    let blob = format!("GET /blobs/{}", image.layers.last().context("it has layers")?.digest);
    Ok((image, blob))
}

async fn one_of_two_that_share_a_pull(stage: &Stage<'_>) -> Result<()> {
    let (image, blob) = large_image(1)?;
    let name = stage.registry.push("shared:1", &image);
    let resolutions = || stage.registry.requests("/v2/shared/manifests/1").len();
    let mut crawl = stage.registry.on(&blob, Fault::Crawl(64));
    let first = stage.create(Manifest::new("first", &name)).await?;
    crawl.reached().await?;
    let by_first = resolutions();
    let second = stage.create(Manifest::new("second", &name)).await?;
    eventually(async || same(resolutions(), 2 * by_first)).await.context("the second pod's pull never began")?;

    // The pod that began the download goes, and the download stays.
    remove(&first).await?;
    same(&main_status(&second.latest())["state"]["waiting"]["reason"], "ContainerCreating")?;
    drop(crawl);
    second.ready().await?;
    same(stage.registry.requests(&blob).len(), 1)?;
    remove(&second).await?;
    Ok(stage.belay.remove_image(&name).await?)
}

/// The watch ends the pulls, one after another, and leaves the running container its grace period.
async fn beside_a_running_container(stage: &Stage<'_>) -> Result<()> {
    let mut manifest = stage.pod("graceful").serving("trap 'sleep 2; exit 7' TERM; touch /trapped");
    let mut crawls = Vec::new();
    for (seed, name) in [(2, "late"), (3, "later")] {
        let (image, blob) = large_image(seed)?;
        crawls.push(stage.registry.on(&blob, Fault::Crawl(64)));
        manifest = manifest.add("containers", name, "true", json!({"image": stage.registry.push(name, &image)}));
    }
    let trapped =
        json!({"postStart": {"exec": {"command": ["sh", "-c", "until [ -e /trapped ]; do sleep 0.1; done"]}}});
    let pod = stage.create(manifest.main(json!({"lifecycle": trapped}))).await?;
    crawls[0].reached().await?;
    remove(&pod).await?;
    crawls[0].abandoned().await?;
    same(&main_status(&pod.latest())["state"]["terminated"]["exitCode"], 7)
}

async fn remove(pod: &Pod) -> Result<()> {
    pod.delete().await?;
    pod.gone().await.map(drop)
}
