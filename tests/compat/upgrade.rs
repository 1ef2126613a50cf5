//! An upgrade in place, beneath running pods, from a real build of each release.

use std::path::Path;

use belay_lab::api::ContainerState::{ContainerCreated, ContainerExited, ContainerRunning};
use belay_lab::census::Kind;
use belay_lab::daemon::belay_binary;
use belay_lab::prelude::*;

/// Replaces both programs in `dir`, as a package manager does, with those that are beside `belay`.
async fn install(belay: &Path, dir: &Path) -> Result<()> {
    let monitor = belay.with_file_name("belay-monitor");
    sh(format!("mkdir -p {dir:?} && cp --remove-destination {belay:?} {monitor:?} {dir:?}")).await.map(drop)
}

#[test]
#[ignore = "needs belay-format-1 on PATH"]
fn pods_of_format_1_that_run_have_exited_or_await_a_del_lose_nothing() {
    on_node(async |node| {
        let released = sh("readlink -f \"$(command -v belay-format-1)\"").await?;
        let dir = node.dir.join("installed");
        install(released.trim().as_ref(), &dir).await?;
        let mut launcher = node.launcher();
        launcher.command[0] = dir.join("belay").into();
        let mut belay = launcher.start().await?;
        let registry = Registry::start(node).await?;
        registry.stand_in_for(node, "lab.test")?;
        registry.push("busybox", &Image::busybox()?.build());
        let image = "lab.test/busybox:latest";
        belay.pull(image).await?;
        belay.mark_baseline().await?;

        let config = pod("web").shared_pid();
        let web = belay.run(&config).await?;
        let script = |name, text| container(name, image).command(&["sh", "-c", text]);
        let running = script("running", "trap 'exit 3' TERM; touch /ready; sleep 999 & wait");
        let running = belay.launch(&web, &config, &running).await?;
        let exited = belay.exited(&belay.launch(&web, &config, &script("exited", "exit 7")).await?).await?;
        let created = belay.create_container(&web, &config, &script("created", "exit 5")).await?;
        let db = belay.run(&pod("db")).await?;
        let del = node.cni.fail("DEL:before", "the agent is away");
        belay.stop(&db).await.failed(&["the agent is away"])?;
        let before = (belay.status(&web).await?, belay.container_status(&running).await?, node.cni.leases());
        assert_eq!((before.1.state(), exited.state(), before.2.len()), (ContainerRunning, ContainerExited, 2));

        belay.terminate().await?;
        install(&belay_binary(), &dir).await?;
        belay.start().await?;

        assert_eq!((belay.status(&web).await?, belay.container_status(&running).await?, node.cni.leases()), before);
        assert_eq!(belay.container_status(&exited.id).await?, exited);
        assert_eq!(belay.container_status(&created).await?.state(), ContainerCreated);
        belay.start_container(&created).await?;
        assert_eq!(belay.exited(&created).await?.exit_code, 5);
        let added = belay.launch(&web, &config, &script("added", "test -s /etc/hostname")).await?;
        assert_eq!(belay.exited(&added).await?.exit_code, 0);
        let until_ready = ["sh", "-c", "until test -e /ready; do sleep 0.01; done"];
        assert_eq!(belay.exec_sync(&running, &until_ready, 30).await?.exit_code, 0);
        belay.stop_container(&running, 30).await?;
        assert_eq!(belay.container_status(&running).await?.exit_code, 3);

        belay.stop(&db).await.failed(&["the agent is away"])?;
        del.open();
        eventually(async || (node.cni.leases().len() == 1).then_some(()).context("the DEL is still pending")).await?;
        belay.sweep().await?;
        // The baseline is the earlier release's, whose daemon had other descriptors and whose store had two directories
        // less.
        let is_new_directory = |name: &str| name.ends_with("/images/downloads") || name.ends_with("/images/pulls");
        eventually(async || {
            let left = belay.census().await?.beyond(&belay.baseline);
            let left = left.keep(|kind, name| kind != Kind::Descriptor && !is_new_directory(name));
            ensure!(left.is_empty(), "{left}");
            Ok(())
        })
        .await
    })
}
