//! Cancels, kills, wrong bytes and a full disk, at random instants of pulls that come in ranges. Each round has a pod
//! of the API server, whose images belay begins to prefetch.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{Faults, Goal, Tally, dice};
use crate::race::stage::Stage;
use crate::runtimes::Runtime;
use belay_lab::cluster::{Cluster, Manifest};
use belay_lab::cni::Network;
use belay_lab::cri::Call;
use belay_lab::daemon::Daemon;
use belay_lab::image::{Artifact, Image, Layer, noise};
use belay_lab::node::Node;
use belay_lab::process::sh;
use belay_lab::registry::{Fault, Registry, Reply, Speed};
use belay_lab::wait::eventually;

const IMAGES: u64 = 3;
const SIZE: usize = 14 << 20;
/// A pull then takes about a second, and is in ranges for most of it.
const SPEED: Speed = Speed::PerConnection(5 << 20);
const EVENTS: [&str; 7] = ["cancel", "kill", "wrong bytes", "cut", "429", "full disk", "damage on disk"];

/// Its root is a disk that is small enough to fill.
pub async fn set_stage<'a>(
    node: &'a Node,
    runtime: Runtime,
    cluster: &Cluster<'a>,
    network: &Network,
) -> Result<Stage<'a>> {
    ensure!(runtime == Runtime::Belay, "this storm looks into belay's own store");
    let launcher = cluster.belay();
    sh(format!("mount -t tmpfs -o X-mount.mkdir,size=400M tmpfs {:?}", launcher.root)).await?;
    Stage::set_with(node, runtime, launcher, network).await
}

struct Served {
    name: String,
    artifact: Artifact,
    /// That of the file in each layer.
    seeds: [u64; 2],
}

pub async fn run(
    stage: &mut Stage<'_>,
    cluster: &Cluster<'_>,
    faults: &Faults,
    seed: u64,
    goal: Goal,
) -> Result<String> {
    let registry = Registry::start(stage.node).await?;
    let serve = |index| {
        let seeds = [IMAGES, index];
        let artifact = Image::of(seeds.map(|seed| Layer::default().file("file", noise(seed, SIZE)))).build();
        Served { name: registry.push(&format!("app:{index}"), &artifact), artifact, seeds }
    };
    let images: Vec<_> = (0..IMAGES).map(serve).collect();
    let belay = &mut stage.daemon;
    let mut dice = dice(seed, 0);
    let events = Tally::default();
    let outcomes = Tally::default();
    let (mut round, mut prefetches) = (0, 0);
    registry.set_speed(SPEED);
    while goal.is_open(events.total()) && faults.is_empty() {
        let event = EVENTS[dice.usize(..EVENTS.len())];
        let wanted = [(); 2].map(|()| &images[dice.usize(..images.len())]);
        round += 1;
        // One of its images is not always pulled.
        let manifest = Manifest::new(&format!("round-{round}"), &wanted[0].name);
        let second = serde_json::json!({"image": images[dice.usize(..images.len())].name});
        let object = cluster.pods.create(&manifest.add("containers", "second", "", second)).await?;
        let pod = object.sandbox_config().host_network();
        let sandbox = belay.run(&pod).await?;
        sleep(Duration::from_millis(dice.u64(..400))).await;
        prefetches += belay.pulls().await?.iter().filter(|pull| pull["state"] == "prefetching").count();
        let pulls = wanted.map(|image| belay.pull_for(&image.name, &pod));
        sleep(Duration::from_millis(dice.u64(..1200))).await;
        let is_under_way = !pulls.iter().all(Call::is_finished);
        let fault = |fault| Some(registry.on_first(2, "GET /blobs/", fault));
        let mut _rule = None;
        match event {
            "cancel" => {}
            "kill" => belay.crash().await?,
            "wrong bytes" => _rule = fault(Fault::WrongByte),
            "cut" => _rule = fault(Fault::Cut(dice.usize(..1 << 20))),
            "429" => _rule = fault(Fault::Reply(Reply::error(429, "slow down"))),
            "full disk" => fill(&belay.root.join("filler"))?,
            _ => damage_a_piece(belay, &mut dice),
        }
        let answers = join_all(pulls.into_iter().filter(|_| event != "cancel")).await;
        for answer in answers {
            outcomes.add(if answer.is_ok() { "completed" } else { "failed" });
            let is_harmless = matches!(event, "cut" | "429");
            answer.err().filter(|_| is_harmless).inspect(|status| faults.add(format!("after a {event}: {status}")));
        }
        let _ = fs::remove_file(belay.root.join("filler"));
        belay.remove(&sandbox).await?;
        object.force_delete().await?;
        faults.note(check_and_remove(belay, &images).await.context(event));
        // A fault that came after both pulls has tested nothing.
        if is_under_way {
            events.add(event);
            goal.progress(events.total(), "rounds");
        }
    }
    for image in &images {
        belay.pull(&image.name).await?;
    }
    // Nothing is discarded: each pull that was kept has now been completed.
    let is_empty = |directory: &&str| files_in(&belay.root.join("images").join(directory)).is_empty();
    let is_tidy = async || ["pulls", "downloads", "scratch"].iter().all(is_empty).then_some(()).context("stray files");
    faults.note(eventually(is_tidy).await);
    faults.note(check_and_remove(belay, &images).await);
    let ranges = registry.requests("GET /blobs/").iter().filter(|request| !request.header("range").is_empty()).count();
    ensure!(ranges > 0 && prefetches > 0, "only {ranges} ranges and {prefetches} prefetches were seen");
    Ok(format!(
        "{} rounds of two pulls ({events}), with {ranges} ranges, beside {prefetches} prefetches; pulls not cancelled: {outcomes}",
        events.total()
    ))
}

/// Whatever is listed must be right.
async fn check_and_remove(belay: &Daemon, images: &[Served]) -> Result<()> {
    let listed = belay.list_images().await?;
    for image in images.iter().filter(|image| listed.iter().any(|one| one.id == image.artifact.id())) {
        for (layer, seed) in image.artifact.layers.iter().zip(image.seeds) {
            let file = belay.root.join(format!("images/layers/{}/fs/file", &layer.digest[7..]));
            ensure!(fs::read(file)? == noise(seed, SIZE), "{} is listed with wrong contents", image.name);
        }
        belay.remove_image(image.artifact.id()).await?;
    }
    Ok(())
}

fn fill(path: &Path) -> Result<()> {
    let mut file = File::create(path)?;
    let zeros = vec![0; 1 << 20];
    let error = (0..1000).find_map(|_| file.write_all(&zeros).err()).context("the disk never fills")?;
    ensure!(error.kind() == std::io::ErrorKind::StorageFull, error);
    Ok(())
}

/// There may be none, or it may go meanwhile.
fn damage_a_piece(belay: &Daemon, dice: &mut Rng) {
    let downloads = files_in(&belay.root.join("images/downloads"));
    let pieces: Vec<_> = downloads.iter().flat_map(|download| files_in(download)).collect();
    if let Some(file) = dice.choice(pieces).and_then(|piece| File::options().write(true).open(piece).ok()) {
        let _ = file.write_all_at(b"damage", 1000);
    }
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
