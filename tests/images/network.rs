//! Retries, the stall timer and cancellation.

use std::time::Instant;

use belay_lab::prelude::*;
use belay_lab::registry::Reply;
use belay_lab::wait::stretch;

use crate::{nothing_left, remove_all, small, start, stored};

#[test]
fn a_busy_or_broken_registry_is_tried_again_after_the_pause_it_asks_for() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = small(&["a"]);
        let layer = &image.layers[0].digest;
        let _faults = [
            registry.on_first(1, "/manifests/", Fault::Reply(Reply::error(429, "slow down").header("Retry-After", 2))),
            registry.on_first(1, image.id(), Fault::Cut(10)),
            registry.on_first(1, layer, Fault::Reply(Reply::error(503, "restarting"))),
            registry.on_first(1, layer, Fault::Hangup),
        ];
        let pull = belay.pull(&registry.push("app", &image));
        let started = Instant::now();
        eventually(async || registry.requests("/manifests/").get(1).cloned().context("no second try")).await?;
        assert!(started.elapsed() >= Duration::from_secs(2));
        pull.await?;
        assert_eq!(["/manifests/", image.id(), layer].map(|pattern| registry.requests(pattern).len()), [2, 2, 3]);
        Ok(())
    })
}

#[test]
fn a_broken_download_resumes_whether_or_not_the_registry_serves_ranges() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = small(&["a"]);
        let name = registry.push("app", &image);
        let layer = &image.layers[0].digest;
        for ignores_ranges in [false, true] {
            let _cut = registry.on_first(1, layer, Fault::Cut(30_000));
            let _whole = ignores_ranges.then(|| registry.on(layer, Fault::IgnoreRange));
            belay.pull(&name).await?;
            assert_eq!(registry.requests(layer).last().context("asked")?.header("range"), "bytes=30000-");
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn a_silent_registry_ends_the_pull_and_the_retry_works() {
    on_node(async |node| {
        let belay = node.launcher().flag("--pull-stall-timeout", "1").start().await?;
        let registry = Registry::start(node).await?;
        let image = small(&["a", "b"]);
        let name = registry.push("app", &image);
        for (pattern, fault) in [("/manifests/", Fault::Silence), (&image.layers[1].digest, Fault::Stall(30_000))] {
            let mut silence = registry.on(pattern, fault);
            belay.pull(&name).await.failed(&["stalled", "1s"])?;
            silence.abandoned().await?;
            nothing_left(&belay).await?;
        }
        assert_eq!(belay.pull(&name).await?, image.id());
        Ok(())
    })
}

#[test]
fn a_stall_timeout_of_zero_waits() {
    on_node(async |node| {
        let belay = node.launcher().flag("--pull-stall-timeout", "0").start().await?;
        let registry = Registry::start(node).await?;
        let image = small(&["a", "b"]);
        let mut stall = registry.on_first(1, &image.layers[1].digest, Fault::Stall(30_000));
        let pull = belay.pull(&registry.push("app", &image));
        stall.reached().await?;
        drop(stall);
        assert_eq!(pull.await?, image.id());
        Ok(())
    })
}

#[test]
fn neither_a_slow_download_nor_a_slow_unpack_is_a_stall() {
    on_node(async |node| {
        let timeout = stretch(Duration::from_secs(2)).as_secs();
        let belay = node.launcher().failpoints().flag("--pull-stall-timeout", timeout.to_string());
        // So a second request could only be a retry.
        let belay = belay.flag("--pull-connections", "1").start().await?;
        let registry = Registry::start(node).await?;
        let image = Image::of([Layer::default().file("big", vec![1; 16 << 20]), crate::data_layer("slow")]).build();
        let mut crawl = registry.on(&image.layers[1].digest, Fault::Crawl(10));
        let mut unpacker = node.failpoints.hold("pull.write:before");
        let pull = belay.pull(&registry.push("app", &image));
        crawl.reached().await?;
        unpacker.reached().await?;
        tokio::time::sleep(Duration::from_secs(timeout + 1)).await;
        assert!(!pull.is_finished());
        drop((crawl, unpacker));
        pull.await?;
        assert_eq!(registry.requests(&image.layers[0].digest).len(), 1);
        Ok(())
    })
}

#[test]
fn a_pull_that_nobody_waits_for_closes_its_connection_and_leaves_nothing_unlisted() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, small(&["a", "b"]));
        let name = registry.push("app", &image);
        let mut stall = registry.on(&image.layers[1].digest, Fault::Stall(30_000));
        let pull = belay.pull(&name);
        eventually(async || {
            ensure!((stored(&belay, "layers")?.len(), stored(&belay, "downloads")?.len()) == (1, 1), "not half done");
            Ok(())
        })
        .await?;
        stall.reached().await?;
        pull.cancel();
        stall.abandoned().await?;
        nothing_left(&belay).await
    })
}

#[test]
fn a_long_pull_logs_its_progress() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, small(&["a", "b"]));
        let _stall = registry.on(&image.layers[1].digest, Fault::Stall(30_000));
        let _pull = belay.pull(&registry.push("app", &image));
        eventually(async || belay.log().find("1 of 2 layers ready").context("no progress line")).await.map(drop)
    })
}

/// Docker Hub counts each GET of a manifest against its limit, and `imagePullPolicy: Always` pulls at every start.
#[test]
fn a_manifest_that_has_not_changed_is_not_fetched_again() {
    on_node(async |node| {
        let ((belay, registry), old, new) = (start(node).await?, small(&["a"]), small(&["b"]));
        let name = registry.push("app", &old);
        let fetches = || registry.requests("GET /manifests/").len();
        for name in [&name, &name, &format!("{name}@{}", old.manifest.digest)] {
            assert_eq!((&*belay.pull(name).await?, fetches()), (old.id(), 1));
        }
        registry.push("app", &new);
        assert_eq!((&*belay.pull(&name).await?, fetches()), (new.id(), 2));
        let other_digest = Reply::new(200, "").header("Docker-Content-Digest", &new.manifest.digest);
        let lie = registry.on("HEAD", Fault::Reply(other_digest));
        assert_eq!((&*belay.pull(&format!("{name}@{}", old.manifest.digest)).await?, fetches()), (old.id(), 3));
        drop(lie);
        let _no_head = registry.on("HEAD", Fault::Reply(Reply::new(405, "")));
        assert_eq!((&*belay.pull(&name).await?, fetches()), (new.id(), 4));
        Ok(())
    })
}
