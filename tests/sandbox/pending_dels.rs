//! Once a CNI ADD has started, its DEL is pending until it succeeds. Here it holds its pod all that time.

use std::fs;
use std::os::unix::fs::symlink;

use belay_lab::prelude::*;

use crate::{gone, holds_lease, listed, network_is};

async fn holding(node: &Node) -> Result<Daemon> {
    node.launcher().del_hold("forever").start().await
}

#[test]
fn when_add_and_del_both_fail_the_sandbox_stays_listed_until_the_plugin_heals() {
    on_node(async |node| {
        let mut belay = holding(node).await?;
        let mut add = node.cni.fail("ADD:after", "no route to the agent");
        let del = node.cni.fail("DEL:before", "the agent is away");
        belay.run(&pod("web")).await.failed(&["shop/web", "no route to the agent"])?;
        let id = add.reached().await?.subject;
        assert_eq!(listed(&belay).await?, [&*id]);
        belay.crash().await?;
        assert!(!belay.is_ready(&id).await? && holds_lease(node, &id));

        del.open();
        gone(&belay, &id).await?;
        belay.clean().await
    })
}

#[test]
fn a_later_plugin_that_fails_both_verbs_does_not_drain_the_pool() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/29").then(json!({"type": "gated-tuning"})))?;
        let belay = holding(node).await?;
        let faults = ["ADD:before", "DEL:before"].map(|point| node.cni.fail(point, "the agent is away"));
        for attempt in 0..20 {
            belay.run(&pod("web").attempt(attempt)).await.failed(&["the agent is away"])?;
            assert_eq!((node.cni.leases().len(), belay.list().await?.len()), (0, 1));
        }
        drop(faults);
        belay.run(&pod("web").attempt(20)).await?;
        belay.sweep_clean().await
    })
}

#[test]
fn a_plugin_that_vanishes_mid_create_costs_no_address() {
    on_node(async |node| {
        node.cni.install(&Network::default())?;
        let belay = holding(node).await?;
        let portmap = node.cni.bin_dir.join("portmap");
        let real = fs::read_link(&portmap)?;
        let uninstall = node.cni.script("ADD:after", &format!("rm {}", portmap.display()));
        for _ in 0..20 {
            belay.run(&pod("web")).await.failed(&["portmap"])?;
            assert!(node.cni.leases().is_empty());
        }
        uninstall.open();
        symlink(real, portmap)?;
        belay.sweep_clean().await
    })
}

#[test]
fn stop_never_answers_ok_while_del_fails_whatever_the_error_says() {
    on_node(async |node| {
        let mut belay = holding(node).await?;
        let id = belay.run(&pod("web")).await?;
        let del = node.cni.fail("DEL:before", "pod not found: no such file or directory");
        for _ in 0..3 {
            let status = belay.stop(&id).await.failed(&["shop/web", "gated-bridge", "pod not found"])?;
            assert_ne!(status.code(), Code::NotFound, "kubelet takes that for success");
        }
        belay.crash().await?;
        belay.remove(&id).await.failed(&["pod not found"])?;
        assert!(!belay.is_ready(&id).await? && holds_lease(node, &id));
        del.open();
        belay.sweep_clean().await
    })
}

#[test]
fn a_hung_del_is_killed_reported_and_tried_again() {
    on_node(async |node| {
        let timeout = belay_lab::wait::stretch(Duration::from_secs(3)).as_secs().max(3).to_string();
        let belay = node.launcher().del_hold("forever").flag("--cni-del-timeout", timeout).start().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.cni.hold("DEL:before");
        belay.stop(&id).await.failed(&["shop/web", "DEL", "gated-bridge"])?;
        assert!(!belay_lab::process::is_running(del.reached().await?.pid().unwrap()));
        assert!(holds_lease(node, &id));
        del.reached().await?;
        del.open();
        belay.sweep_clean().await
    })
}

#[test]
fn del_uses_the_config_of_its_add_after_that_is_deleted_or_replaced() {
    on_node(async |node| {
        let mut belay = holding(node).await?;
        let (first, second) = (belay.run(&pod("first").port(8080, 80)).await?, belay.run(&pod("second")).await?);
        fs::remove_file(node.cni.conf_file())?;
        network_is(&belay, false, &[]).await?;
        belay.stop(&first).await?;

        node.cni.install(&Network::bridge("other", "10.99.0.0/24").gated())?;
        belay.crash().await?;
        belay.stop(&second).await?;
        let (adds, dels) = (node.cni.events_at("ADD:before"), node.cni.events_at("DEL:before"));
        assert_eq!(dels.len(), 2);
        for (add, del) in adds.iter().zip(dels) {
            let mut config = del.config();
            assert!(config.as_object_mut().unwrap().remove("prevResult").is_some());
            assert_eq!((config, del.cni_args(), del.netns()), (add.config(), add.cni_args(), add.netns()));
        }
        belay.sweep_clean().await
    })
}

#[test]
fn the_namespace_lives_until_del_succeeds_so_no_address_is_on_two_interfaces() {
    on_node(async |node| {
        let one_address = json!([[{"subnet": "10.88.0.0/24", "rangeStart": "10.88.0.9", "rangeEnd": "10.88.0.9"}]]);
        node.cni.install(&Network::default().ranges(one_address))?;
        let belay = holding(node).await?;
        let old = belay.run(&pod("old")).await?;
        let is_old = {
            let old = old.clone();
            move |event: &belay_lab::gate::Event| event.point == "DEL:before" && event.subject == old
        };
        let mut del = node.cni.hold_if("the old pod's DEL", is_old);
        del.answer("fail 'the link is busy'");
        belay.stop(&old).await.failed(&["the link is busy"])?;
        let netns = del.reached().await?.netns().to_owned();
        assert!(sh(format!("nsenter --net={netns} ip -o address")).await?.contains("10.88.0.9/"));
        belay.run(&pod("new")).await.failed(&["no IP addresses available"])?;

        del.open();
        belay.stop(&old).await?;
        let dels = node.cni.events_at("DEL:before");
        assert!(dels.iter().filter(|del| del.subject == old).all(|del| del.netns() == netns));
        assert_eq!(belay.ip(&belay.run(&pod("new")).await?).await?, "10.88.0.9");
        belay.sweep_clean().await
    })
}

#[test]
fn every_plugin_gets_its_del_in_reverse_order_even_if_one_fails() {
    on_node(async |node| {
        node.cni.install(&Network::default().gated())?;
        let belay = holding(node).await?;
        let id = belay.run(&pod("web").port(8080, 80)).await?;
        let fault = node.cni.script("DEL:before", "[[ $0 != *portmap ]] || fail 'the table is locked'");
        belay.stop(&id).await.failed(&["gated-portmap", "the table is locked"])?;
        assert!(!holds_lease(node, &id));
        fault.open();
        belay.stop(&id).await?;
        let order: Vec<_> = node.cni.events_at("DEL:before").iter().map(|del| del.plugin().to_owned()).collect();
        assert_eq!(order[..2], ["gated-portmap", "gated-bridge"]);
        belay.sweep_clean().await
    })
}

#[test]
fn a_retried_del_skips_the_plugins_that_have_succeeded_also_after_a_restart() {
    on_node(async |node| {
        node.cni.install(&Network::default().gated())?;
        let mut belay = holding(node).await?;
        let id = belay.run(&pod("web").port(8080, 80)).await?;
        let fault = node.cni.script("DEL:before", "[[ $0 != *portmap ]] || fail 'the table is locked'");
        belay.stop(&id).await.failed(&["gated-portmap", "the table is locked"])?;
        belay.stop(&id).await.failed(&["gated-portmap", "the table is locked"])?;
        belay.kill().await?;
        belay.start().await?;
        belay.stop(&id).await.failed(&["gated-portmap", "the table is locked"])?;
        fault.open();
        belay.stop(&id).await?;
        let dels = |plugin| node.cni.events_at("DEL:before").iter().filter(|del| del.plugin() == plugin).count();
        assert_eq!(dels("gated-bridge"), 1);
        assert!(dels("gated-portmap") >= 4);
        belay.sweep_clean().await
    })
}

const MISTYPED_SUBNET: &str = "10.88.0.0/61";

#[test]
fn a_pod_starts_at_its_next_create_once_a_mistyped_config_is_put_right() {
    on_node(async |node| {
        let belay = holding(node).await?;
        // Release 1.1 of the plugin fails one more ADD if the ADD that made its bridge has failed.
        belay.remove(&belay.run(&pod("first")).await?).await?;
        let right = node.cni.render(&Network::default().set("snat", true).gated());
        for (key, mistake) in [
            ("/plugins/0/ipam/ranges/0/0/subnet", json!(MISTYPED_SUBNET)),
            ("/plugins/0/ipam/dataDir", json!("/etc/passwd")),
            ("/plugins/0/isGateway", json!("true")),
            ("/plugins/1/snat", json!("yes")),
        ] {
            let mut wrong = right.clone();
            *wrong.pointer_mut(key).context(key)? = mistake;
            fs::write(node.cni.conf_file(), wrong.to_string())?;
            belay.run(&pod("web")).await.failed(&["CNI ADD", "undoing it failed too"]).context(key)?;
            belay.run(&pod("web").attempt(1)).await.failed(&["still owes its DEL"]).context(key)?;

            fs::write(node.cni.conf_file(), right.to_string())?;
            let id = belay.run(&pod("web").attempt(2)).await.context(key)?;
            assert_eq!(listed(&belay).await?, [id], "{key}");
            belay.sweep_clean().await?;
        }
        Ok(())
    })
}

#[test]
fn a_corrected_config_ends_a_failing_del_unasked_also_after_a_restart_and_behind_another_network() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", MISTYPED_SUBNET).gated())?;
        let mut belay = holding(node).await?;
        belay.run(&pod("web")).await.failed(&[MISTYPED_SUBNET, "undoing it failed too"])?;
        let id = listed(&belay).await?.remove(0);
        node.cni.install(&Network::bridge("lab", "10.88.0.0/62").gated())?;
        belay.stop(&id).await.failed(&[MISTYPED_SUBNET, "with the current config", "10.88.0.0/62"])?;

        belay.crash().await?;
        let other = node.cni.render(&Network::bridge("other", "10.99.0.0/24"));
        fs::write(node.cni.conf_dir.join("05-other.conflist"), other.to_string())?;
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        gone(&belay, &id).await?;

        fs::remove_file(node.cni.conf_dir.join("05-other.conflist"))?;
        eventually(async || Ok(belay.run(&pod("web")).await?)).await?;
        belay.sweep_clean().await
    })
}

#[test]
fn neither_another_network_nor_another_plugin_is_sent_the_del() {
    on_node(async |node| {
        let saved = Network::bridge("lab", "10.88.0.0/16").gated();
        node.cni.install(&saved)?;
        let belay = holding(node).await?;
        let id = belay.run(&pod("web")).await?;
        let fault = node.cni.script("DEL:before", "[[ $config != *10.88.0.0* ]] || fail 'the agent is away'");
        for (current, cause) in [
            (saved, "the agent is away"),
            (Network::bridge("other", "10.99.0.0/24").gated(), "the network lab is no longer in the CNI config"),
            (Network::bridge("lab", "10.99.0.0/24").set("type", "gated-ptp"), "lab no longer has this plugin"),
        ] {
            node.cni.install(&current)?;
            let status = belay.stop(&id).await.failed(&["the agent is away", cause])?;
            assert!(!status.message().contains("current config") && holds_lease(node, &id), "{status}");
        }
        let sent = node.cni.events_at("DEL:before");
        assert!(sent.len() >= 3 && sent.iter().all(|del| del.config().to_string().contains("10.88.0.0")));
        fault.open();
        belay.sweep_clean().await
    })
}

#[test]
fn del_follows_plugins_that_have_dropped_its_version_or_moved_to_another_directory() {
    on_node(async |node| {
        let mut old = Network::default();
        old.0["cniVersion"] = "0.4.0".into();
        node.cni.install(&old)?;
        let mut belay = holding(node).await?;
        let upgraded = belay.run(&pod("upgraded").port(8080, 80)).await?;
        let _refusal = node.cni.script("DEL:before", r#"[[ $config != *'"0.4.0"'* ]] || fail 'incompatible version'"#);
        belay.stop(&upgraded).await.failed(&["incompatible version"])?;
        node.cni.install(&Network::default())?;
        belay.stop(&upgraded).await?;

        let moved = belay.run(&pod("moved")).await?;
        let directory = node.dir.join("moved");
        fs::rename(&node.cni.bin_dir, &directory)?;
        belay.stop(&moved).await.failed(&["not installed"])?;
        belay.command.extend(["--cni-bin-dir".into(), directory.into()]);
        belay.crash().await?;
        belay.stop(&moved).await?;
        belay.sweep_clean().await
    })
}
