//! A pull that stops keeps what has arrived, within limits, and the next one goes on from there.

use std::fs;
use std::os::unix::fs::FileExt;

use belay_lab::image::{Artifact, noise};
use belay_lab::prelude::*;
use belay_lab::registry::{Reply, Rule, Scheme, login};

use crate::{data, data_layer, layer_file, nothing_left, remove_all, stored, used_bytes};

const MIB: usize = 1 << 20;
/// Too small to be fetched in ranges.
const SIZE: usize = 2 * MIB;

/// Whatever the state of the machine's own disk.
async fn start_with(node: &Node, flags: &[(&str, &str)]) -> Result<(Daemon, Registry)> {
    let launcher = node.launcher().failpoints().flag("--pull-keep-min-free", "0");
    let launcher = flags.iter().fold(launcher, |launcher, (flag, value)| launcher.flag(flag, value));
    Ok((launcher.start().await?, Registry::start(node).await?))
}

/// A small layer, and a larger one with the file `large`.
fn image(seed: u64) -> Artifact {
    Image::of([data_layer(&format!("small-{seed}")), Layer::default().file("large", noise(seed, SIZE))]).build()
}

/// Waits until `belay pulls` shows the name in this state, with the small layer and at least a MiB of the other.
async fn listed(belay: &Daemon, name: &str, state: &str) -> Result<Value> {
    eventually(async || {
        let pulls = belay.pulls().await?;
        let is_it = |pull: &&Value| pull["image"] == name && pull["state"] == state && pull["finishedLayers"] == 1;
        let has_enough = |pull: &&Value| pull["arrivedBytes"].as_u64() > Some((MIB + data("").len()) as u64);
        pulls.iter().filter(is_it).find(has_enough).cloned().with_context(|| format!("{pulls:#?}"))
    })
    .await
}

fn stall(registry: &Registry, image: &Artifact) -> Rule {
    registry.on(&image.layers[1].digest, Fault::Stall(3 * MIB / 2))
}

async fn cancel_half_way(belay: &Daemon, registry: &Registry, seed: u64) -> Result<String> {
    let name = registry.push(&format!("app:{seed}"), &image(seed));
    let mut stall = stall(registry, &image(seed));
    let pull = belay.pull(&name);
    listed(belay, &name, "running").await?;
    pull.cancel();
    stall.abandoned().await?;
    Ok(name)
}

/// Without `belay pulls --discard`.
async fn until_kept(belay: &Daemon, names: &[&str]) -> Result<()> {
    eventually(async || {
        let pulls = belay.pulls().await?;
        ensure!(pulls.iter().map(|pull| &pull["image"]).eq(names), "{pulls:#?}");
        let counts =
            [stored(belay, "pulls")?.len(), stored(belay, "downloads")?.len(), stored(belay, "scratch")?.len()];
        ensure!(counts == [names.len(), names.len(), 0], "{counts:?} records, downloads and scratch directories");
        Ok(())
    })
    .await
}

fn resumed_at(registry: &Registry, image: &Artifact) -> Result<usize> {
    let request = registry.requests(&image.layers[1].digest).pop().context("no request")?;
    Ok(request.header("range").trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap_or(0))
}

#[test]
fn a_cancel_a_failure_a_kill_and_a_shutdown_each_lose_nothing() {
    on_node(async |node| {
        let (mut belay, registry) = start_with(node, &[]).await?;
        for (seed, end) in (0..).zip(["cancel", "failure", "kill", "shutdown"]) {
            let image = image(seed);
            let name = registry.push("app", &image);
            let large = &image.layers[1].digest;
            let faults = match end {
                "failure" => {
                    let cut = registry.on_first(1, large, Fault::Cut(3 * MIB / 2));
                    vec![cut, registry.on(large, Fault::Reply(Reply::error(429, "over quota")))]
                }
                _ => vec![stall(&registry, &image)],
            };
            let pull = belay.pull(&name);
            listed(&belay, &name, "running").await?;
            match end {
                "cancel" => pull.cancel(),
                "failure" => drop(pull.await.failed(&["over quota"])?),
                "kill" => belay.crash().await?,
                _ => {
                    belay.terminate().await?;
                    belay.start().await?;
                }
            }
            let kept = listed(&belay, &name, "stopped").await.context(end)?;
            drop(faults);
            assert_eq!(kept["diskBytes"], used_bytes(&belay).await?, "{end}");
            assert_eq!(belay.list_images().await?, []);

            assert_eq!(belay.pull(&name).await?, image.id());
            assert!(resumed_at(&registry, &image)? >= MIB, "{end}");
            assert_eq!(registry.requests(&format!("GET {}", image.layers[0].digest)).len(), 1, "{end}");
            assert!(layer_file(&belay, &image, 1, "large")? == noise(seed, SIZE), "{end}");
            assert_eq!(
                (belay.pulls().await?, stored(&belay, "pulls")?, stored(&belay, "downloads")?),
                Default::default()
            );
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn another_name_for_the_same_layers_resumes_them() {
    on_node(async |node| {
        let (belay, registry) = start_with(node, &[]).await?;
        cancel_half_way(&belay, &registry, 1).await?;
        belay.pull(&registry.push("other", &image(1))).await?;
        assert!(resumed_at(&registry, &image(1))? >= MIB);
        until_kept(&belay, &[]).await
    })
}

#[test]
fn a_download_that_was_damaged_is_fetched_again_within_the_same_pull() {
    on_node(async |node| {
        let (belay, registry) = start_with(node, &[]).await?;
        for (seed, offset) in [(1, 0), (2, 700_000)] {
            let name = cancel_half_way(&belay, &registry, seed).await?;
            until_kept(&belay, &[&name]).await?;
            let piece = belay.root.join("images/downloads").join(&stored(&belay, "downloads")?[0]).join("0");
            fs::File::options().write(true).open(piece)?.write_all_at(&[0; 4096], offset)?;
            belay.pull(&name).await?;
            let requests = registry.requests(&image(seed).layers[1].digest);
            let is_ranged: Vec<_> = requests.iter().map(|request| !request.header("range").is_empty()).collect();
            assert_eq!(is_ranged, [false, true, false]);
            assert!(layer_file(&belay, &image(seed), 1, "large")? == noise(seed, SIZE));
        }
        remove_all(&belay).await
    })
}

#[test]
fn a_registry_that_refuses_ranges_sends_the_layer_from_its_start() {
    on_node(async |node| {
        let (belay, registry) = start_with(node, &[]).await?;
        let name = cancel_half_way(&belay, &registry, 1).await?;
        let mut refusal = registry.on_first(1, &image(1).layers[1].digest, Fault::Reply(Reply::new(416, "")));
        belay.pull(&name).await?;
        assert_ne!(refusal.reached().await?.header("range"), "");
        assert_eq!(resumed_at(&registry, &image(1))?, 0);
        remove_all(&belay).await
    })
}

#[test]
fn a_download_whose_record_is_damaged_is_removed_at_the_start() {
    on_node(async |node| {
        let (mut belay, registry) = start_with(node, &[]).await?;
        let name = cancel_half_way(&belay, &registry, 1).await?;
        until_kept(&belay, &[&name]).await?;
        belay.kill().await?;
        fs::write(belay.root.join("images/pulls").join(&stored(&belay, "pulls")?[0]), "")?;
        belay.start().await?;
        until_kept(&belay, &[]).await?;
        nothing_left(&belay).await
    })
}

#[test]
fn a_whole_download_is_given_to_nobody_who_may_not_read_the_blob() {
    on_node(async |node| {
        let (belay, registry) = start_with(node, &[]).await?;
        let secret = Image::of([data_layer("secret")]).build();
        let blob = &secret.layers[0];
        registry.ask_for_login(Scheme::Bearer);
        let name = registry.push("private/app", &secret);
        let mut unpacker = node.failpoints.hold("pull.write:before");
        let pull = belay.pull_as(&name, Some(login()));
        unpacker.reached().await?;
        let until = async |key: &str, value: Value| {
            eventually(async || (belay.pulls().await?[0][key] == value).then_some(()).context(key.to_owned())).await
        };
        until("arrivedBytes", blob.bytes.len().into()).await?;
        pull.cancel();
        until("state", "stopped".into()).await?;
        drop(unpacker);

        belay.pull(&name).await.refused(Code::PermissionDenied, &[])?;
        let hollow = Artifact { layers: Vec::new(), ..secret.clone() };
        belay.pull(&registry.push("copy", &hollow)).await.refused(Code::NotFound, &[&blob.digest])?;
        // A registry of the thief's own would gladly confirm the last byte.
        let stranger = Registry::start(node).await?;
        let _bluff = stranger.on(&blob.digest, Fault::Reply(Reply::new(200, vec![0; blob.bytes.len()])));
        belay.pull(&stranger.push("bluff", &hollow)).await.failed(&["wrong digest"])?;
        assert_eq!(belay.list_images().await?, []);

        belay.pull_as(&name, Some(login())).await?;
        let last = registry.requests(&blob.digest).pop().context("no request")?;
        assert_eq!(last.header("range"), format!("bytes={}-", blob.bytes.len() - 1));
        Ok(())
    })
}

#[test]
fn what_is_kept_goes_when_its_time_is_up() {
    on_node(async |node| {
        for time in ["0", "2s"] {
            let (mut belay, registry) = start_with(node, &[("--pull-keep-time", time)]).await?;
            cancel_half_way(&belay, &registry, 1).await?;
            until_kept(&belay, &[]).await?;
            nothing_left(&belay).await?;
            belay.terminate().await?;
        }
        Ok(())
    })
}

#[test]
fn the_oldest_goes_when_they_keep_too_much() {
    on_node(async |node| {
        let (belay, registry) = start_with(node, &[("--pull-keep-size", "3.3MiB")]).await?;
        let first = cancel_half_way(&belay, &registry, 1).await?;
        let second = cancel_half_way(&belay, &registry, 2).await?;
        until_kept(&belay, &[&first, &second]).await?;
        let third = cancel_half_way(&belay, &registry, 3).await?;
        until_kept(&belay, &[&second, &third]).await
    })
}

#[test]
fn what_is_kept_goes_when_the_disk_is_short_or_a_pull_needs_the_room() {
    on_node(async |node| {
        let root = node.dir.join("small");
        sh(format!("mount -t tmpfs -o X-mount.mkdir,size=12M small {root:?}")).await?;
        let flags = [("--root", root.to_str().context("a path")?), ("--pull-keep-min-free", "15%")];
        let (belay, registry) = start_with(node, &flags).await?;
        let name = cancel_half_way(&belay, &registry, 1).await?;
        until_kept(&belay, &[&name]).await?;
        fs::write(root.join("filler"), vec![1; 9 * MIB])?;
        until_kept(&belay, &[]).await?;
        fs::remove_file(root.join("filler"))?;

        let name = cancel_half_way(&belay, &registry, 2).await?;
        until_kept(&belay, &[&name]).await?;
        // With its download, this takes 11 MiB.
        let needy = Image::of([Layer::default().file("needy", noise(3, 11 * MIB / 2))]).build();
        belay.pull(&registry.push("needy", &needy)).await?;
        until_kept(&belay, &[]).await
    })
}

#[test]
fn the_command_shows_progress_and_discards_only_what_has_stopped() {
    on_node(async |node| {
        let (belay, registry) = start_with(node, &[]).await?;
        assert_eq!(belay.tool("pulls").await?, "No pulls.");
        let stopped = cancel_half_way(&belay, &registry, 1).await?;
        listed(&belay, &stopped, "stopped").await?;
        let running = registry.push("running", &image(2));
        let mut silence = registry.on("/running/manifests/", Fault::Silence);
        let pull = belay.pull(&running);
        silence.reached().await?;
        assert_eq!(
            (&belay.pulls().await?[1]["image"], &belay.pulls().await?[1]["layers"]),
            (&json!(running), &json!(0))
        );
        let stall = stall(&registry, &image(2));
        drop(silence);
        let status = listed(&belay, &running, "running").await?;
        assert_eq!(status["totalBytes"], image(2).layers.iter().map(|layer| layer.bytes.len()).sum::<usize>());
        assert!(status["bytesPerSecond"].as_u64() > Some(0) && status["secondsLeft"].as_f64() > Some(0.0), "{status}");
        let table = belay.tool("pulls").await?;
        assert!(
            [&*running, &stopped, "1/2", "MiB of 2.1 MiB", "B/s"].iter().all(|word| table.contains(word)),
            "{table}"
        );

        let said = belay.tool("pulls --discard").await?;
        assert!(said.contains(&stopped) && !said.contains(&running), "{said}");
        assert_eq!((stored(&belay, "downloads")?.len(), stored(&belay, "layers")?.len()), (1, 1));
        drop(stall);
        assert_eq!(pull.await?, image(2).id());
        remove_all(&belay).await
    })
}
