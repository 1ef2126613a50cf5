//! CNI config files as people and installers write them.

use std::fs;
use std::os::unix::fs::symlink;

use belay_lab::prelude::*;

use crate::{listed, network_is};

fn list(node: &Node, name: &str, third_byte: u8) -> String {
    format!("{:#}", node.cni.render(&Network::bridge(name, &format!("10.88.{third_byte}.0/24")).gated()))
}

fn single(node: &Node, name: &str, third_byte: u8) -> String {
    let mut plugin = serde_json::from_str::<Value>(&list(node, name, third_byte)).unwrap()["plugins"][0].take();
    (plugin["name"], plugin["cniVersion"]) = (name.into(), "1.0.0".into());
    format!("{plugin:#}")
}

/// The name of the network that a new pod joins.
async fn network_in_use(node: &Node, belay: &Daemon) -> Result<Value> {
    belay.remove(&belay.run(&pod("probe")).await?).await?;
    Ok(node.cni.events_at("ADD:before").pop().unwrap().config()["name"].take())
}

#[test]
fn without_a_config_only_host_network_pods_start_until_one_arrives() {
    on_node(async |node| {
        fs::remove_dir_all(&node.cni.conf_dir)?;
        let belay = node.belay().await?;
        let directory = node.cni.conf_dir.to_string_lossy();
        network_is(&belay, false, &[&directory]).await?;
        belay.run(&pod("web")).await.failed(&["shop/web", &directory])?;
        assert!(listed(&belay).await?.is_empty());
        belay.clean().await?;
        belay.run(&pod("installer").host_network()).await?;

        fs::create_dir(&node.cni.conf_dir)?;
        node.cni.install(&Network::default())?;
        belay.run(&pod("web")).await?;
        network_is(&belay, true, &[]).await?;
        belay.sweep_clean().await
    })
}

#[test]
fn either_shape_works_under_any_suffix_and_clutter_is_ignored() {
    on_node(async |node| {
        let dir = &node.cni.conf_dir;
        fs::create_dir(dir.join("00-directory.conflist"))?;
        for clutter in ["00-old.conflist.bak", "00-new.conf.tmp", "00-README"] {
            fs::write(dir.join(clutter), "not JSON")?;
        }
        let belay = node.belay().await?;
        for suffix in ["conf", "conflist", "json"] {
            for (shape, text) in [("list", list(node, "list", 1)), ("single", single(node, "single", 2))] {
                let file = dir.join(format!("05-net.{suffix}"));
                fs::write(&file, text)?;
                assert_eq!(network_in_use(node, &belay).await?, shape, "{suffix}");
                fs::remove_file(file)?;
            }
        }
        belay.clean().await
    })
}

#[test]
fn a_config_works_as_editors_save_it_and_behind_a_link() {
    on_node(async |node| {
        let belay = node.belay().await?;
        fs::write(node.cni.conf_file(), format!("\u{feff}{}\r\n", list(node, "notepad", 1).replace('\n', "\r\n")))?;
        assert_eq!(network_in_use(node, &belay).await?, "notepad");

        let target = node.dir.join("elsewhere");
        symlink(&target, node.cni.conf_dir.join("05-link.conflist"))?;
        for (name, third_byte) in [("linked", 2), ("edited", 3)] {
            fs::write(&target, list(node, name, third_byte))?;
            assert_eq!(network_in_use(node, &belay).await?, name);
        }
        belay.clean().await
    })
}

#[test]
fn a_broken_first_file_is_named_with_the_position_and_never_skipped() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let old = belay.run(&pod("old")).await?;
        let file = node.cni.conf_dir.join("05-new.conflist");
        let whole = list(node, "new", 1);
        for (text, cause) in [
            ("", "empty"),
            (&whole[..whole.len() / 2], "line"),
            ("{\n  \"name\": \"new\",\n}", "line 3 column 1"),
            (r#"{"cniVersion": "1.0.0", "name": "new", "plugins": []}"#, "plugins"),
            (r#"{"cniVersion": "1.0.0", "name": "new", "plugins": [{"type": "../bin/bridge"}]}"#, "../bin/bridge"),
            (&whole.replace("gated-bridge", "not-installed"), "not-installed"),
            (&whole.replace("gated-bridge", "bridge").replace("host-local", "no-such-ipam"), "no-such-ipam"),
            (&format!("{whole}{}", " ".repeat(1 << 20)), "limit of 1024 KiB"),
        ] {
            fs::write(&file, text)?;
            belay.run(&pod("web")).await.failed(&["05-new.conflist", cause])?;
        }
        network_is(&belay, false, &["05-new.conflist", "limit of 1024 KiB"]).await?;
        assert_eq!(node.cni.events_at("ADD:before").len(), 1);
        belay.remove(&old).await?;

        fs::write(&file, whole)?;
        network_is(&belay, true, &[]).await?;
        assert_eq!(network_in_use(node, &belay).await?, "new");
        belay.clean().await
    })
}

#[test]
fn the_first_file_in_byte_order_wins_and_old_pods_leave_by_their_own() {
    on_node(async |node| {
        fs::remove_file(node.cni.conf_file())?;
        let write = |file: &str, name, byte| fs::write(node.cni.conf_dir.join(file), list(node, name, byte));
        write("9-c.conflist", "c", 3)?;
        write("100-b.conflist", "b", 2)?;
        write("10-a.conflist", "a", 1)?;
        let belay = node.belay().await?;
        let old = belay.run(&pod("old")).await?;
        assert_eq!(belay.ip(&old).await?, "10.88.1.2");

        write("05-d.conflist", "d", 4)?;
        assert_eq!(network_in_use(node, &belay).await?, "d");
        belay.remove(&old).await?;
        assert_eq!(node.cni.events_at("DEL:before").pop().unwrap().config()["name"], "a");
        belay.clean().await
    })
}
