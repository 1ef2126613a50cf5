//! A large layer comes over several connections, whatever the registry makes of that.

use belay_lab::image::{Artifact, noise};
use belay_lab::inspect::peak_memory;
use belay_lab::prelude::*;
use belay_lab::registry::{Distribution, Reply, Scheme, Security, Speed, login};

use crate::{data, layer_file, remove_all, small, start, stored};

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

async fn until_saved(belay: &Daemon, offset: usize) -> Result<()> {
    let has_piece = |name: &String| belay.root.join(format!("images/downloads/{name}/{offset}")).exists();
    eventually(async || stored(belay, "downloads")?.iter().any(has_piece).then_some(()).context("no such piece")).await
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
        let (belay, image) = (node.belay().await?, large());
        let blob = &image.layers[0].digest;
        let busy = Fault::Reply(Reply::error(429, "too many connections").header("Retry-After", 30));
        let expired = Fault::Reply(Reply::error(403, "the signature has expired"));
        // After one request the fault meets the first range, and after two the host has served one.
        let cases = [(1, busy.clone()), (2, busy), (2, expired), (2, Fault::Hangup), (2, Fault::Cut(99_999))];
        for (after, fault) in cases.into_iter().chain([(2, Fault::IgnoreRange)]) {
            // A new one each time, since belay remembers a 429.
            let registry = Registry::start(node).await?;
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
        assert_eq!(ranges(&registry, &image), ["", "bytes=8388608-"]);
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
            until_saved(&belay, 4 * MIB).await?;
            belay.crash().await?;
            drop(pull);
            let before = ranges(&registry, &image).len();
            registry.set_speed(Speed::Unlimited);
            let _ignore = ignores_ranges.then(|| registry.on(&image.layers[0].digest, Fault::IgnoreRange));
            belay.pull(&name).await?;
            let resumed = ranges(&registry, &image).split_off(before);
            assert!(resumed[0].ends_with("-4194303") && (resumed.len() == 1) == ignores_ranges, "{resumed:?}");
            assert!(is_whole(&belay, &image)?);
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn a_pull_that_was_cut_goes_on_with_a_plain_get_if_the_host_spoils_ranges() {
    on_node(async |node| {
        let (belay, image) = (node.launcher().flag("--pull-keep-min-free", "0").start().await?, large());
        let (blob, size) = (&image.layers[0], image.layers[0].bytes.len());
        let rest = blob.bytes.slice(5 * MIB..);
        let answers = [
            Reply::error(403, "ranges are forbidden"),
            Reply::error(501, "no ranges"),
            Reply::error(416, "not satisfiable"),
            Reply::new(206, rest.clone()),
            Reply::new(200, rest).header("Content-Range", format!("bytes {}-{}/{size}", 5 * MIB, size - 1)),
        ];
        for (answer, is_cancelled) in answers.iter().flat_map(|answer| [(answer, false), (answer, true)]) {
            let registry = Registry::start(node).await?;
            let name = registry.push("app", &image);
            let mut spoilt = registry.on("RANGE", Fault::Reply(answer.clone()));
            let _cut = registry.on_first(
                1,
                &blob.digest,
                if is_cancelled { Fault::Stall(5 * MIB) } else { Fault::Cut(5 * MIB) },
            );
            if is_cancelled {
                let _pull = belay.pull(&name);
                until_saved(&belay, 4 * MIB).await?;
            }
            belay.pull(&name).await.with_context(|| format!("after {}", answer.status))?;
            spoilt.reached().await?;
            assert!(is_whole(&belay, &image)? && ranges(&registry, &image).pop().is_some_and(|last| last.is_empty()));
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn one_connection_asks_for_no_range() {
    on_node(async |node| {
        let (belay, image) = (node.launcher().flag("--pull-connections", "1").start().await?, large());
        let registry = Registry::start(node).await?;
        let _cut = registry.on_first(1, &image.layers[0].digest, Fault::Cut(5 * MIB));
        belay.pull(&registry.push("app", &image)).await?;
        assert_eq!(ranges(&registry, &image), ["", ""]);
        Ok(())
    })
}

#[test]
fn a_signed_url_is_used_until_it_is_refused() {
    on_node(async |node| {
        let (belay, image) = (node.belay().await?, large());
        for refusals in [0, 1] {
            let (registry, storage) = (Registry::start(node).await?, Registry::start(node).await?);
            storage.push("app", &image);
            storage.set_speed(SLOW);
            let _redirect = registry.on(&image.layers[0].digest, Fault::Redirect(storage.url()));
            let _expiry = storage.on_first(refusals, "RANGE", Fault::Reply(Reply::error(403, "it has expired")));
            let pull = belay.pull(&registry.push("app", &image));
            until_asked_for(&storage, &image, "bytes=4194304-8388607").await?;
            storage.set_speed(Speed::Unlimited);
            pull.await?;
            assert_eq!(ranges(&registry, &image).len(), 1 + refusals);
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn a_token_that_expires_between_ranges_is_renewed_once() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        registry.ask_for_login(Scheme::Bearer);
        registry.set_speed(SLOW);
        let mut first_range = registry.on_first(1, "RANGE", Fault::Silence);
        let pull = belay.pull_as(&registry.push("private/app", &image), Some(login()));
        first_range.reached().await?;
        registry.expire_tokens();
        drop(first_range);
        until_saved(&belay, 4 * MIB).await?;
        registry.set_speed(Speed::Unlimited);
        pull.await?;
        assert!(registry.requests("/token").len() == 2 && is_whole(&belay, &image)?);
        Ok(())
    })
}

/// Pulls from a registry that answers only `allowed` calls, and returns how many it got.
async fn calls_under_a_limit(node: &Node, allowed: usize) -> Result<usize> {
    let ((belay, registry), image) = (start(node).await?, large());
    registry.set_speed(SLOW);
    let _allowed = registry.on_first(allowed, "", Fault::Pass);
    let mut limit = registry.on("", Fault::Reply(Reply::error(429, "slow down").header("Retry-After", 60)));
    let pull = belay.pull(&registry.push("app", &image));
    limit.reached().await?;
    registry.set_speed(Speed::Unlimited);
    pull.await?;
    Ok(registry.requests("").len())
}

#[test]
fn a_registry_that_has_no_more_calls_to_give_is_refused_once_and_delays_nothing() {
    on_node(async |node| {
        // The manifest, the config and the layer.
        assert_eq!(calls_under_a_limit(node, 3).await?, 4);
        Ok(())
    })
}

#[test]
fn a_range_that_is_refused_for_the_rate_is_not_asked_for_again() {
    on_node(async |node| {
        // The manifest, the config, the layer and two of its four ranges. The other two may both be under way.
        assert!(calls_under_a_limit(node, 5).await? <= 7, "a refused range was asked for again");
        Ok(())
    })
}

#[test]
fn a_layer_with_a_wrong_range_is_fetched_again_in_one_piece() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, large());
        registry.set_speed(SLOW);
        let _wrong = registry.on("RANGE", Fault::WrongByte);
        let pull = belay.pull(&registry.push("app", &image));
        until_saved(&belay, 4 * MIB).await?;
        registry.set_speed(Speed::Unlimited);
        pull.await?;
        assert!(belay.log().contains("again in one piece") && is_whole(&belay, &image)?);
        remove_all(&belay).await
    })
}

/// That server offers HTTP/2, on which all ranges would share one connection.
#[test]
fn a_real_registry_serves_ranges_with_tls_and_a_login() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let (registry, image) = (Distribution::start(node, Security::Login).await?, large());
        let name = registry.push("app", &image).await?;
        // The node's loopback is its own.
        sh("tc qdisc add dev lo root tbf rate 8mbit burst 128kb latency 50ms").await?;
        let pull = belay.pull_as(&name, Some(login()));
        until_saved(&belay, 8 * MIB).await?;
        let pulls = belay.pulls().await?;
        ensure!(pulls[0]["arrivedBytes"].as_u64().is_some_and(|bytes| bytes < 8 << 20), "no range came: {pulls:?}");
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
