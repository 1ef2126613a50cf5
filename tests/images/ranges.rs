//! A large layer comes over several connections, whatever the registry makes of that.

use belay_lab::image::{Artifact, noise};
use belay_lab::inspect::peak_memory;
use belay_lab::prelude::*;
use belay_lab::registry::{Distribution, Reply, Scheme, Security, Speed, login};

use crate::{data, layer_file, nothing_left, remove_all, small, start, stored};

const MIB: usize = 1 << 20;
/// Five pieces.
const SIZE: usize = 16 * MIB;
/// The layer would take minutes, so it is still on its way whenever a test has seen enough and lifts this.
const SLOW: Speed = Speed::PerConnection(400 << 10);

fn large() -> Artifact {
    Image::of([Layer::default().file("first", data("first")).file("large", noise(1, SIZE))]).build()
}

fn ranges(registry: &Registry, image: &Artifact) -> Vec<String> {
    let requests = registry.requests(&format!("GET {}", image.layers[0].digest));
    requests.iter().map(|request| request.header("range").to_owned()).collect()
}

async fn until_asked_for(registry: &Registry, image: &Artifact, range: &str) -> Result<()> {
    eventually(async || {
        let ranges = ranges(registry, image);
        ensure!(ranges.iter().any(|asked| asked == range), "only {ranges:?} were asked for");
        Ok(())
    })
    .await
}

fn is_whole(belay: &Daemon, image: &Artifact) -> Result<bool> {
    Ok(layer_file(belay, image, 0, "large")? == noise(1, SIZE))
}

#[test]
fn pieces_arrive_side_by_side_and_hold_up_neither_the_unpacker_nor_a_small_pull() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        registry.set_speed(Speed::PerConnection(1 << 20));
        let _last_is_late = registry.on_first(3, &image.layers[0].digest, Fault::Pass);
        let stall = registry.on(&image.layers[0].digest, Fault::Stall(1));
        let pull = belay.pull(&registry.push("app", &image));
        until_asked_for(&registry, &image, "bytes=4194304-8388607").await?;
        eventually(async || {
            let has_begun = |name: &String| belay.root.join(format!("images/scratch/{name}/fs/first")).exists();
            stored(&belay, "scratch")?.iter().any(has_begun).then_some(()).context("nothing is unpacked")
        })
        .await?;
        belay.pull(&registry.push("small", &small(&["a"]))).await?;
        assert!(!pull.is_finished() && registry.traffic().most_at_once >= 2);
        registry.set_speed(Speed::Unlimited);
        drop(stall);
        pull.await?;
        assert!(is_whole(&belay, &image)?);
        remove_all(&belay).await
    })
}

#[test]
fn a_second_connection_that_fails_costs_only_itself() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        let blob = &image.layers[0].digest;
        let busy = Fault::Reply(Reply::error(429, "too many connections").header("Retry-After", 30));
        let expired = Fault::Reply(Reply::error(403, "the signature has expired"));
        // After one request the fault meets the question for ranges, and after two it meets the first range.
        let cases = [(1, busy.clone()), (2, busy), (2, expired), (2, Fault::Hangup), (2, Fault::Cut(99_999))];
        for (after, fault) in cases.into_iter().chain([(2, Fault::IgnoreRange)]) {
            registry.set_speed(SLOW);
            let _first = registry.on_first(after, blob, Fault::Pass);
            let mut failure = registry.on_first(1, blob, fault.clone());
            let pull = belay.pull(&registry.push("app", &image));
            ensure!(!failure.reached().await?.header("range").is_empty(), "{fault:?} met no range");
            registry.set_speed(Speed::Unlimited);
            pull.await.with_context(|| format!("{fault:?}"))?;
            assert!(is_whole(&belay, &image)?, "{fault:?}");
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn a_registry_that_ignores_ranges_is_asked_once_and_sends_the_layer_once() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        registry.set_speed(SLOW);
        let mut ignored = registry.on(&image.layers[0].digest, Fault::IgnoreRange);
        let pull = belay.pull(&registry.push("app", &image));
        ignored.abandoned().await?;
        registry.set_speed(Speed::Unlimited);
        pull.await?;
        assert_eq!(ranges(&registry, &image), ["", "bytes=0-0"]);
        assert!(is_whole(&belay, &image)?);
        Ok(())
    })
}

#[test]
fn a_download_with_gaps_is_completed_with_ranges_or_without() {
    on_node(async |node| {
        let mut belay = node.launcher().flag("--pull-keep-min-free", "0").start().await?;
        let image = large();
        for ignores_ranges in [false, true] {
            let registry = Registry::start(node).await?;
            let name = registry.push("app", &image);
            registry.set_speed(SLOW);
            let pull = belay.pull(&name);
            eventually(async || {
                let has_second = |name: &String| belay.root.join(format!("images/downloads/{name}/4194304")).exists();
                stored(&belay, "downloads")?.iter().any(has_second).then_some(()).context("no second piece")
            })
            .await?;
            belay.crash().await?;
            drop(pull);
            let before = ranges(&registry, &image).len();
            registry.set_speed(Speed::Unlimited);
            let _ignore = ignores_ranges.then(|| registry.on(&image.layers[0].digest, Fault::IgnoreRange));
            belay.pull(&name).await?;
            let mut resumed = ranges(&registry, &image).split_off(before);
            resumed.retain(|range| range != "bytes=0-0");
            assert!(resumed[0].ends_with("-4194303") && (resumed.len() == 1) == ignores_ranges, "{resumed:?}");
            assert!(is_whole(&belay, &image)?);
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn each_range_gets_a_fresh_redirect_and_a_token_that_has_not_expired() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        let storage = Registry::start(node).await?;
        let blob = &image.layers[0].digest;
        storage.push("app", &image);
        storage.set_speed(SLOW);
        let _redirect = registry.on(blob, Fault::Redirect(storage.url()));
        let pull = belay.pull(&registry.push("app", &image));
        until_asked_for(&storage, &image, "bytes=4194304-8388607").await?;
        storage.set_speed(Speed::Unlimited);
        pull.await?;
        assert_eq!(ranges(&registry, &image).len(), ranges(&storage, &image).len());
        remove_all(&belay).await?;

        let private = Registry::start(node).await?;
        private.ask_for_login(Scheme::Bearer);
        private.set_speed(SLOW);
        let pull = belay.pull_as(&private.push("private/app", &image), Some(login()));
        until_asked_for(&private, &image, "bytes=4194304-8388607").await?;
        private.expire_tokens();
        private.set_speed(Speed::Unlimited);
        pull.await?;
        assert!(private.requests("/token").len() == 2 && is_whole(&belay, &image)?);
        Ok(())
    })
}

#[test]
fn a_range_with_wrong_bytes_fails_the_pull_and_is_not_kept() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        let name = registry.push("app", &image);
        registry.set_speed(SLOW);
        let _first = registry.on_first(2, &image.layers[0].digest, Fault::Pass);
        let mut wrong = registry.on_first(1, &image.layers[0].digest, Fault::WrongByte);
        let pull = belay.pull(&name);
        wrong.reached().await?;
        registry.set_speed(Speed::Unlimited);
        pull.await.refused(Code::InvalidArgument, &["wrong digest"])?;
        assert_eq!(stored(&belay, "downloads")?, [""; 0]);
        nothing_left(&belay).await?;
        belay.pull(&name).await?;
        assert!(is_whole(&belay, &image)?);
        Ok(())
    })
}

/// That server offers HTTP/2, on which all ranges would share one connection.
#[test]
fn a_real_registry_serves_ranges_with_tls_and_a_login() {
    on_node(async |node| {
        let belay = node.launcher().flag("--log-filter", "info,belay::image=debug").start().await?;
        let (registry, image) = (Distribution::start(node, Security::Login).await?, large());
        let name = registry.push("app", &image).await?;
        // The node's loopback is its own.
        sh("tc qdisc add dev lo root tbf rate 8mbit burst 128kb latency 50ms").await?;
        let pull = belay.pull_as(&name, Some(login()));
        eventually(async || {
            let has_second = |name: &String| belay.root.join(format!("images/downloads/{name}/4194304")).exists();
            let has_both =
                stored(&belay, "downloads")?.iter().any(has_second) && belay.log().contains("2 connections gave");
            has_both.then_some(()).context("no second connection")
        })
        .await?;
        sh("tc qdisc del dev lo root").await?;
        pull.await?;
        assert!(is_whole(&belay, &image)?);
        Ok(())
    })
}

#[test]
#[ignore = "takes minutes and 20 GiB of disk; docs/development/testing.md has the command"]
fn a_layer_of_five_gib_takes_little_memory() {
    on_node_alone(async |node| {
        let (belay, registry) = (node.belay().await?, Distribution::start(node, Security::Login).await?);
        let noise = "openssl enc -aes-128-ctr -K 00 -iv 00 </dev/zero 2>/dev/null | head -c 5G";
        let pack =
            format!("cd {:?}; {noise} >large; tar -c large --remove-files | tee layer | openssl sha256 -r", node.dir);
        let digest = format!("sha256:{}", &sh(pack).await?[..64]);
        let layer = node.dir.join("layer");
        let size = layer.metadata()?.len();
        registry.push_blob("app", &layer, &digest).await?;
        std::fs::remove_file(layer)?;
        let image = Artifact { layers: Vec::new(), ..small(&["a"]) }
            .edit_config(|config| config["rootfs"]["diff_ids"][0] = json!(digest))
            .edit_manifest(|manifest| manifest["layers"][0]["digest"] = json!(digest))
            .edit_manifest(|manifest| manifest["layers"][0]["size"] = json!(size));
        belay.pull_as(&registry.push("app", &image).await?, Some(login())).await?;
        let unpacked = belay.root.join(format!("images/layers/{}/fs/large", &digest[7..]));
        sh(format!("{noise} | cmp - {unpacked:?}")).await?;
        let peak = peak_memory(belay.pid())?;
        println!("the daemon held {peak} MiB at most");
        ensure!(peak < 100);
        Ok(())
    })
}
