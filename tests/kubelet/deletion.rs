//! Deleting a pod ends whatever its start is stuck on. hack/bench-delete times the same tries.

use belay_lab::cluster::{Manifest, Pod, Wait};
use belay_lab::image::{Artifact, noise};
use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::doubt::complaints;
use crate::stage::{Stage, back_at_baseline, main_status, same};

const TRIES: u32 = 8;

#[test]
fn deletion_ends_a_start_wherever_it_is_stuck() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let stage = &Stage::start_with(node, node.launcher().gated_oci_runtime()?, json!({})).await?;
        for wait in Wait::ALL {
            stuck_pods_go(stage, wait).await.with_context(|| format!("{wait:?}"))?;
        }
        side_by_side!(stage;
            by_force_and_by_replacement,
            one_of_two_that_share_a_pull,
            beside_a_running_container,
            a_container_whose_post_start_is_given_up_ends_gracefully,
        )?;
        same(complaints(&stage.belay.log()), [""; 0])?;
        back_at_baseline(&stage.belay).await
    });
}

/// The deletions are spread over the two seconds after the hang, so they come both before and after the watch starts.
async fn stuck_pods_go(stage: &Stage<'_>, wait: Wait) -> Result<()> {
    let tries = (0..TRIES).map(async |index| {
        let name = format!("{}-{index}", wait.name());
        let stuck = stage.stuck(wait, stage.pod(&name)).await?;
        tokio::time::sleep(Duration::from_secs(2) * index / TRIES).await;
        stuck.delete().await?;
        let is_abort =
            |line: &str| line.contains(&format!("default/{name} aborted")) && line.contains("pod was deleted");
        ensure!(stage.belay.log().lines().any(is_abort), "no call of {name} was aborted");
        Ok(())
    });
    try_join_all(tries).await?;
    same(stage.node.cni.leases(), [])?;
    if wait == Wait::Add { same(stage.belay.list().await?, []) } else { Ok(()) }
}

/// Its `preStop` outlasts the second after which a call can be aborted. The pod's next container is refused at once.
async fn a_container_whose_post_start_is_given_up_ends_gracefully(stage: &Stage<'_>) -> Result<()> {
    let notes = stage.node.dir.join("notes");
    let manifest = (stage.pod("hooked").host_path("notes", &notes))
        .serving("trap 'sleep 1; echo TERM >>/notes/order; exit 7' TERM; touch /notes/trapped")
        .hook("preStop", "sleep 3; echo preStop >>/notes/order")
        .add("containers", "next", "true", json!({}));
    let stuck = stage.stuck(Wait::PostStart, manifest).await?;
    eventually(async || Ok(notes.join("trapped").metadata()?)).await?;
    let pod = stuck.pod.clone();
    stuck.delete().await?;
    same(std::fs::read_to_string(notes.join("order"))?, "preStop\nTERM\n")?;
    same(&main_status(&pod.latest())["state"]["terminated"]["exitCode"], 7)?;
    let refusal = "create of container next for default/hooked aborted: pod was deleted";
    ensure!(stage.belay.log().contains(refusal), "the next container was not refused");
    Ok(())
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
    let mut crawl = stage.registry.on(&blob, Fault::Crawl(64));
    let first = stage.create(Manifest::new("first", &name)).await?;
    crawl.reached().await?;
    let second = stage.create(Manifest::new("second", &name)).await?;
    // A prefetch asks the registry too, so only belay can tell that kubelet's own pull has got as far as the layers.
    for pod in [&first, &second] {
        let is_pulling = |line: &str| line.contains(&pod.uid) && line.contains(&format!("pulling {name}: "));
        eventually(async || stage.belay.log().lines().any(is_pulling).then_some(()).context("no pull has begun"))
            .await?;
    }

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
