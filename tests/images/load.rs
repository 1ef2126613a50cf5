//! Many slow pulls hold nothing that a pod or a healthy pull needs.

use belay_lab::image::{Artifact, noise};
use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::{data, layer_file, nothing_left, run, small, start, stored};

/// Four layers that no other image has.
fn numbered(index: usize, size: usize) -> Artifact {
    let layer = |part| Layer::default().file("file", noise((4 * index + part) as u64, size));
    Image::of((0..4).map(layer)).build()
}

fn count(belay: &Daemon, directory: &str) -> Result<usize> {
    Ok(std::fs::read_dir(format!("/proc/{}/{directory}", belay.pid()))?.count())
}

/// In MiB, without mapped files.
fn memory(belay: &Daemon) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", belay.pid()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB"));
    Ok(kib.context("no RssAnon")?.parse::<u64>()? >> 10)
}

async fn until_requested(registry: &Registry, pattern: &str, count: usize) -> Result<()> {
    eventually(async || {
        let seen = registry.requests(pattern).len();
        ensure!(seen >= count, "only {seen} of {count} requests have come");
        Ok(())
    })
    .await
}

async fn until_memory_is_near(belay: &Daemon, idle: u64) -> Result<()> {
    eventually(async || {
        let held = memory(belay)?;
        ensure!(held <= idle + 10, "the daemon holds {held} MiB, and held {idle} when idle");
        Ok(())
    })
    .await
}

#[test]
fn a_thousand_stalled_pulls_hold_up_neither_a_pod_nor_a_healthy_pull() {
    const PULLS: usize = 1000;
    on_node(async |node| {
        let belay = node.launcher().flag("--pull-stall-timeout", "0").start().await?;
        let registry = Registry::start(node).await?;
        let idle = memory(&belay)?;
        // This much is a whole config, and the start of a layer.
        let _crawl = registry.on("/slow- /blobs/", Fault::Stall(600));
        let push = |index| registry.push(&format!("slow-{index}"), &numbered(index, 8));
        let pulls: Vec<_> = (0..PULLS).map(push).map(|name| belay.pull(&name)).collect();
        // A pull fetches its config, and then three layers or more at a time.
        until_requested(&registry, "/blobs/", 4 * PULLS).await?;

        let healthy = belay.pull(&registry.push("healthy", &Image::busybox()?.build())).await?;
        let id = run(&belay, &healthy).await?;
        assert_eq!(belay.shell_in(&id, "echo alive").await?, "alive");
        belay.sweep().await?;
        belay.remove_image(&healthy).await?;
        eventually(async || {
            let (threads, files) = (count(&belay, "task")?, count(&belay, "fd")?);
            ensure!(threads < 50 && files < 4 * PULLS + 100, "{threads} threads and {files} files");
            Ok(())
        })
        .await?;
        assert!(!pulls.iter().any(|pull| pull.is_finished()));

        drop(pulls);
        nothing_left(&belay).await?;
        until_memory_is_near(&belay, idle).await
    })
}

#[test]
fn pulls_that_are_redirected_to_a_host_name_all_finish_and_give_their_memory_back() {
    const PULLS: usize = 180;
    on_node(async |node| {
        let mut belay = node.launcher().flag("--pull-stall-timeout", "0").start().await?;
        let busybox = belay.pull_busybox(node).await?;
        let (registry, storage) = (Registry::start(node).await?, Registry::start(node).await?);
        run(&belay, &busybox).await?;
        let idle = memory(&belay)?;
        let images: Vec<_> = (0..PULLS).map(|index| numbered(index, 40 << 10)).collect();
        let by_name = storage.url().replace("127.0.0.1", "localhost");
        let (mut held, mut redirects) = (Vec::new(), Vec::new());
        let mut pulls = Vec::new();
        for (index, image) in images.iter().enumerate() {
            for layer in &image.layers {
                held.push(registry.on(&layer.digest, Fault::RedirectLater(by_name.clone())));
                redirects.push(registry.on(&layer.digest, Fault::Redirect(by_name.clone())));
            }
            storage.push(&format!("app-{index}"), image);
            pulls.push(belay.pull(&registry.push(&format!("app-{index}"), image)));
        }
        // Besides the configs, more layers than tokio has blocking threads, and then each needs a name lookup.
        until_requested(&registry, "/blobs/", 4 * PULLS).await?;
        drop(held);
        bounded("the container's exit", belay.sweep()).await??;
        let ids = bounded("the pulls", try_join_all(pulls)).await??;
        assert!(ids.iter().eq(images.iter().map(Artifact::id)));
        assert!(storage.requests("").iter().all(|request| request.header("host").starts_with("localhost:")));
        assert_eq!(storage.requests("").len(), 4 * PULLS);
        until_memory_is_near(&belay, idle).await
    })
}

#[test]
fn downloads_that_stall_after_a_fast_start_leave_a_healthy_pull_its_way_through_the_disk() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let stall = registry.on("/stalled- /blobs/", Fault::Stall(70_000));
        let saved = || {
            let is_on_disk = |name: &&String| belay.root.join(format!("images/downloads/{name}/0")).exists();
            stored(&belay, "downloads").map(|names| names.iter().filter(is_on_disk).count())
        };
        // On a busy machine not every start counts as fast, so pulls are added until all 32 threads are taken.
        let (mut images, mut pulls) = (Vec::new(), Vec::new());
        while saved()? < 60 || stored(&belay, "scratch")?.len() != 32 {
            ensure!(pulls.len() < 200, "a thread is still free");
            let (image, before) = (numbered(pulls.len(), 100_000), saved()?);
            pulls.push(belay.pull(&registry.push(&format!("stalled-{}", pulls.len()), &image)));
            images.push(image);
            eventually(async || (saved()? >= before + 3).then_some(()).context("its layers have not begun")).await?;
        }
        let healthy = small(&["a"]);
        belay.pull(&registry.push("healthy", &healthy)).await?;
        assert!(layer_file(&belay, &healthy, 0, "a")? == data("a"));
        drop(stall);
        assert!(try_join_all(pulls).await?.iter().eq(images.iter().map(Artifact::id)));
        Ok(())
    })
}

#[test]
fn a_name_server_that_never_answers_holds_up_no_other_pull() {
    on_node(async |node| {
        let name_server = tokio::net::UdpSocket::bind("127.0.0.53:53").await?;
        let config = node.dir.join("resolv.conf");
        std::fs::write(&config, "nameserver 127.0.0.53\noptions timeout:30 attempts:5\n")?;
        sh(format!("mount --bind {} /etc/resolv.conf", config.display())).await?;
        let belay = node.launcher().flag("--pull-stall-timeout", "0").start().await?;
        let registry = Registry::start(node).await?;
        node.configure_registry("silent.test", format!("[host.'{}']", registry.url()))?;
        let pulls: Vec<_> = (0..600).map(|index| belay.pull(&format!("silent.test/app-{index}"))).collect();
        until_requested(&registry, "/manifests/", pulls.len()).await?;
        bounded("a question", name_server.recv(&mut [0; 512])).await??;

        belay.pull(&registry.push("healthy", &small(&["a"])).replace("127.0.0.1", "localhost")).await?;
        assert!(count(&belay, "task")? < 50);
        assert!(!pulls.iter().any(|pull| pull.is_finished()));
        Ok(())
    })
}

#[test]
fn pulls_past_their_share_of_open_files_are_refused_and_pods_still_run() {
    on_node(async |node| {
        let mut belay = node.launcher().through(&["prlimit", "--nofile=300"]).start().await?;
        let image = belay.pull_busybox(node).await?;
        let registry = Registry::start(node).await?;
        let silence = registry.on("", Fault::Silence);
        let name = registry.push("app", &small(&["a"]));
        let pulls: Vec<_> = (0..100).map(|index| belay.pull(&format!("{name}-{index}"))).collect();
        until_requested(&registry, "", pulls.len()).await?;
        let refused = belay.with_deadline(belay_lab::wait::time_limit()).pull(&name).await;
        refused.refused(Code::ResourceExhausted, &["100 connections", "open files"])?;
        run(&belay, &image).await?;
        drop((pulls, silence));
        eventually(async || Ok(belay.pull(&name).await?)).await.map(drop)
    })
}

/// Each image is a few kilobytes, and would keep a thread busy for minutes.
#[test]
fn a_cancel_ends_the_work_on_an_image_that_is_built_to_be_slow() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let deep = |depth: usize| "d/".repeat(depth);
        let bottom = deep(1500);
        let link = |index: u32| Entry::symlink(&format!("{bottom}{index}"), &format!("/{bottom}{}", index + 1));
        let links = Layer::of((0..30).map(link)).with(Entry::symlink("link", &format!("{bottom}0")));
        let through_links = (0..200).fold(links, |layer, _| layer.file("begun", "").file("link/file", ""));
        let listed = Layer::of((1..=1500).map(|depth| Entry::dir(&deep(depth)).mode(0o700)));
        let implied = Layer::default().file(&format!("{bottom}file"), "");
        // Each with the number of layers that are finished, and a file that is written, when the slow part begins.
        let cases = [(vec![through_links.zstd()], 0, "begun"), (vec![listed.zstd(), implied], 2, "d")];
        for (layers, finished, file) in cases {
            let pull = belay.pull(&registry.push("app", &Image::of(layers).build()));
            eventually(async || {
                let has_file = |name: &String| belay.root.join(format!("images/scratch/{name}/fs/{file}")).exists();
                ensure!(stored(&belay, "layers")?.len() == finished && stored(&belay, "scratch")?.iter().any(has_file));
                Ok(())
            })
            .await?;
            drop(pull);
            eventually(async || {
                ensure!(stored(&belay, "scratch")?.is_empty(), "it is still writing {file}");
                Ok(())
            })
            .await?;
            nothing_left(&belay).await?;
        }
        Ok(())
    })
}
