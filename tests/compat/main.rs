//! What a release stored opens whole in every later one. Each `format-*` directory is a root as that format has it, after a
//! reboot. Those files are never edited.

mod later;
mod names;
mod shapes;
mod upgrade;

use belay_lab::api::{ContainerState, Mount, PodSandboxState, Signal};
use belay_lab::prelude::*;
use belay_lab::request::image_spec;

async fn start_on(node: &Node, format: &str) -> Result<Daemon> {
    let mut belay = node.launcher().del_hold("1").start().await?;
    belay.terminate().await?;
    let stored = format!("{}/tests/compat/{format}", env!("CARGO_MANIFEST_DIR"));
    let root = belay.root.display();
    sh(&format!(
        "cp -r '{stored}/.' '{root}' && sed -i 's|CNI_BIN_DIR|{}|' '{root}'/pods/*",
        node.cni.bin_dir.display()
    ))
    .await?;
    belay.start().await?;
    Ok(belay)
}

#[test]
fn a_sandbox_and_its_container_in_format_1_are_listed_and_released() {
    on_node(async |node| {
        let mut del = node.cni.hold("DEL:before");
        let belay = start_on(node, "format-1").await?;
        let pod = belay.status("aaaa").await?;
        let metadata = pod.metadata.clone().unwrap_or_default();
        assert_eq!(
            (&*metadata.namespace, &*metadata.name, &*metadata.uid, metadata.attempt),
            ("shop", "web", "uid-1", 2)
        );
        assert_eq!((pod.state(), pod.created_at), (PodSandboxState::SandboxNotready, 1_700_000_000_000_000_000));
        assert_eq!((&*pod.labels["app"], &*pod.annotations["note"]), ("web", "two\nlines"));

        let app = belay.container_status("bbbb").await?;
        assert_eq!(
            (app.state(), app.exit_code, app.stop_signal()),
            (ContainerState::ContainerExited, 7, Signal::Sigquit)
        );
        assert_eq!((app.started_at, app.finished_at), (1_700_000_002_000_000_000, 1_700_000_003_000_000_000));
        assert_eq!((&*app.annotations["hash"], &*app.mounts[0].host_path), ("1234", "/srv/data"));
        assert_eq!(app.user.and_then(|user| user.linux).map(|user| user.uid), Some(33));
        assert_eq!(app.resources.and_then(|all| all.linux).map(|limits| limits.cpu_shares), Some(1024));

        let config = del.reached().await?.config();
        assert_eq!(
            (&config["name"], &config["prevResult"]["ips"][0]["address"]),
            (&json!("old"), &json!("10.77.0.5/24"))
        );
        del.open();
        belay.sweep().await?;
        assert_eq!(sh(&format!("cd '{}' && find pods containers -mindepth 1", belay.root.display())).await?, "");
        Ok(())
    })
}

/// `held` is from a release that deferred no DEL.
#[test]
fn dels_in_format_1_that_hold_their_pod_or_are_deferred_are_still_made() {
    on_node(async |node| {
        let del = node.cni.hold("DEL:before");
        let belay = start_on(node, "format-1-dels").await?;
        let listed = Vec::from_iter(belay.list().await?.into_iter().map(|sandbox| sandbox.id));
        assert!(matches!(&listed[..], [held] if held.starts_with("eeee")), "{listed:?}");
        let deferred: Value = belay.tool("explain deferred -o json").await?.parse()?;
        assert_eq!(deferred["deferredDel"]["since"], "2023-11-14T22:13:41.000000Z");
        assert_eq!(deferred["teardownError"], "the agent was away");
        assert_eq!(deferred["mayHaveLeaked"][0], "address 10.77.0.5");

        del.answer("fail");
        eventually(async || Ok(belay.remove("eeee").await?)).await?;
        assert_eq!(belay.deferred_dels().await?.len(), 2);
        del.open();
        belay.no_deferred_del_is_left().await?;
        let made = node.cni.subjects_where(|call| call.point == "DEL:exit" && call.succeeded());
        assert_eq!(made.len(), 2);
        assert!(node.cni.events().iter().all(|call| call.plugin() == "gated-bridge"), "portmap had had its DEL");
        Ok(())
    })
}

#[test]
fn an_image_in_format_1_has_its_names_and_its_files() {
    on_node(async |node| {
        let mut belay = start_on(node, "format-1").await?;
        let [image] = &belay.list_images().await?[..] else { bail!("one image was stored") };
        assert_eq!((&*image.repo_tags[0], image.uid.map(|uid| uid.value)), ("lab.test/old:1", Some(33)));

        let busybox = belay.pull_busybox(node).await?;
        let pod = pod("reader");
        let mut reader = container("reader", &busybox).shell("sleep 600");
        reader.mounts.push(Mount {
            container_path: "/old".into(),
            image: Some(image_spec(&image.id)),
            ..Mount::default()
        });
        let id = belay.launch(&belay.run(&pod).await?, &pod, &reader).await?;
        assert_eq!(belay.exec_sync(&id, &["cat", "/old/hello"], 0).await?.stdout, b"stored in format 1\n");
        belay.sweep().await
    })
}
