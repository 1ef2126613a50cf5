//! A DEL that does not succeed lets its pod go, and is still made.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};

use belay_lab::census::Kind;
use belay_lab::netns;
use belay_lab::prelude::*;
use belay_lab::process::is_running;
use futures_util::future::try_join_all;

use crate::{holds_lease, listed};

const NO_HOLD: &str = "0";
/// Under this, a pod goes only for another reason than the end of its hold.
const LONG_HOLD: &str = "1h";

#[test]
fn a_failing_del_is_deferred_unasked_when_its_hold_ends_and_later_frees_even_the_nat_rules() {
    on_node(async |node| {
        // The first try must end within it.
        let hold = belay_lab::wait::stretch(Duration::from_secs(3)).as_secs().max(3);
        let belay = node.launcher().del_hold(&hold.to_string()).start().await?;
        let id = belay.run(&pod("web").port(8080, 80)).await?;
        let del = node.cni.fail("DEL:before", "the agent is away");
        belay.stop(&id).await.failed(&["the agent is away"])?;
        eventually(async || belay.deferred_dels().await?.pop().context("it is not deferred")).await?;

        belay.stop(&id).await?;
        assert_eq!((belay.is_ready(&id).await?, belay.ip(&id).await?), (false, String::new()));
        belay.remove(&id).await?;
        belay.status(&id).await.refused(Code::NotFound, &[])?;
        assert_eq!((listed(&belay).await?, belay.deferred_dels().await?), (vec![], vec![id.clone()]));
        eventually(async || {
            let left = belay.census().await?.beyond(&belay.baseline);
            let counts = [Kind::Link, Kind::Mount, Kind::Cgroup].map(|kind| left.count(kind));
            ensure!(counts == [0; 3] && left.count(Kind::NatRule) > 0 && holds_lease(node, &id), "{left}");
            Ok(())
        })
        .await?;

        del.open();
        belay.clean().await
    })
}

#[test]
fn a_del_that_is_killed_at_its_timeout_is_deferred_and_a_try_that_hangs_holds_up_no_call() {
    on_node(async |node| {
        node.cni.install(&Network::default().gated())?;
        let mut belay = node.launcher().del_hold(LONG_HOLD).flag("--cni-del-timeout", "2").start().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.cni.hold("DEL:before");
        belay.stop(&id).await?;
        for plugin in ["gated-portmap", "gated-bridge"] {
            let call = del.reached().await?;
            assert_eq!((call.plugin(), call.netns()), (plugin, &*netns::pin_of(&id).to_string_lossy()));
            assert!(!is_running(call.pid().unwrap()));
        }

        belay.kill().await?;
        *belay.command.last_mut().unwrap() = "1h".into();
        while del.try_reached().is_some() {}
        belay.start().await?;
        let hung = del.reached().await?.pid().unwrap();
        belay.stop(&id).await?;
        belay.remove(&id).await?;
        assert!(is_running(hung) && holds_lease(node, &id));
        del.open();
        belay.clean().await
    })
}

#[test]
fn restarts_do_not_begin_the_hold_anew() {
    on_node(async |node| {
        let mut belay = node.launcher().del_hold("4").flag("--cni-del-timeout", "1h").start().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.cni.hold("DEL:before");
        let _stop = belay.stop(&id);
        del.reached().await?;
        belay.crash().await?;
        belay.remove(&id).await?;
        assert!(holds_lease(node, &id));
        del.open();
        belay.clean().await
    })
}

#[test]
fn a_create_whose_add_and_del_both_fail_is_gone_at_once_and_leaks_nothing() {
    on_node(async |node| {
        let mut belay = node.launcher().del_hold(LONG_HOLD).start().await?;
        let mut add = node.cni.fail("ADD:after", "no route to the agent");
        let del = node.cni.fail("DEL:before", "the agent is away");
        belay.run(&pod("web")).await.failed(&["no route to the agent", "deferred", "the agent is away"])?;
        let id = add.reached().await?.subject;
        assert!(listed(&belay).await?.is_empty(), "kubelet would raise the attempt");
        belay.crash().await?;
        assert!(listed(&belay).await?.is_empty() && holds_lease(node, &id));
        assert_eq!(belay.deferred_dels().await?, [id]);
        del.open();
        belay.clean().await
    })
}

#[test]
fn nothing_answers_on_the_address_after_stop_even_if_the_namespace_is_kept_open() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let belay = node.launcher().del_hold(NO_HOLD).start().await?;
        // The second plugin frees the address and leaves the link.
        for script in ["fail", "CNI_NETNS="] {
            let id = belay.run(&pod("web")).await?;
            let pin = netns::pin_of(&id);
            let namespace = File::open(&pin)?;
            let _server = netns::inside(&pin, || TcpListener::bind("0.0.0.0:80"))?;
            sh(format!("ip link add second type veth peer name net1 netns {pin:?}; ip link set second up")).await?;
            let address = SocketAddr::new(belay.ip(&id).await?.parse()?, 80);
            TcpStream::connect(address)?;

            let mut del = node.cni.script("DEL:before", script);
            belay.stop(&id).await?;
            del.reached().await?;
            assert!(TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_err(), "{script}");
            let kept = format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&namespace));
            assert_eq!(sh(format!("nsenter --net={kept} ip -o link | cut -d: -f2")).await?.trim(), "lo", "{script}");
        }
        belay.sweep_clean().await
    })
}

on_each_layout!(a_deferred_del_outlives_removal_restarts_and_a_reboot);
async fn a_deferred_del_outlives_removal_restarts_and_a_reboot(node: &Node) -> Result<()> {
    let mut belay = node.launcher().del_hold(NO_HOLD).start().await?;
    let (stopped, removed) = (belay.run(&pod("stopped")).await?, belay.run(&pod("removed")).await?);
    let mut del = node.cni.fail("DEL:before", "the agent is away");
    belay.stop(&stopped).await?;
    belay.stop(&removed).await?;
    belay.remove(&removed).await?;
    // A deferred DEL stays so under any hold.
    *belay.command.last_mut().unwrap() = "forever".into();
    for reboots in [false, true] {
        if reboots {
            belay.reboot().await?
        } else {
            belay.crash().await?
        }
        assert_eq!(listed(&belay).await?, [&*stopped]);
        belay.stop(&stopped).await?;
        while del.try_reached().is_some() {}
        while del.reached().await?.subject != removed {}
        assert_eq!((belay.deferred_dels().await?.len(), node.cni.leases().len()), (2, 2));
    }
    del.open();
    belay.no_deferred_del_is_left().await?;
    assert!(node.cni.leases().is_empty());

    let dels = node.cni.events_at("DEL:before").len();
    belay.crash().await?;
    belay.sweep_clean().await?;
    assert_eq!(node.cni.events_at("DEL:before").len(), dels, "a DEL that had succeeded was sent again");
    Ok(())
}

#[test]
fn a_del_is_deferred_and_made_on_a_full_disk() {
    on_node(async |node| {
        let launcher = node.launcher().del_hold(NO_HOLD);
        let root = launcher.root.clone();
        sh(format!("mount -t tmpfs -o X-mount.mkdir,size=1m tmpfs {root:?}")).await?;
        let mut belay = launcher.start().await?;
        let id = belay.run(&pod("web")).await?;
        let del = node.cni.fail("DEL:before", "the agent is away");
        // The record's last page is filled too, so that no note fits.
        sh(format!("truncate -s %4096 {root:?}/pods/{id}.jsonl; ! cat /dev/zero >{root:?}/filler")).await?;
        belay.remove(&id).await?;
        assert_eq!(fs::metadata(root.join(format!("pods/{id}.jsonl")))?.len() % 4096, 0, "a note was written");
        belay.crash().await?;
        assert_eq!((listed(&belay).await?, belay.deferred_dels().await?), (vec![], vec![id]));
        del.open();
        belay.clean().await
    })
}

#[test]
fn only_a_plugin_that_is_gone_from_both_the_config_and_the_disk_has_no_hold() {
    on_node(async |node| {
        node.cni.install(&node.cni.add_plugin(Network::default(), "mesh")?)?;
        let belay = node.launcher().del_hold(LONG_HOLD).start().await?;
        let id = belay.run(&pod("web")).await?;
        node.cni.remove_plugin("mesh")?;
        belay.stop(&id).await.failed(&["mesh", "not installed"])?;
        fs::write(node.cni.conf_file(), "{")?;
        belay.stop(&id).await.failed(&["mesh", "not installed"])?;
        node.cni.install(&Network::default())?;
        belay.remove(&id).await?;
        assert!(!holds_lease(node, &id));
        let dels = |plugin| node.cni.events_at("DEL:before").iter().filter(|del| del.plugin() == plugin).count();
        assert_eq!((dels("gated-bridge"), belay.deferred_dels().await?), (1, vec![id]));

        node.cni.add_plugin(Network::default(), "mesh")?;
        belay.clean().await?;
        assert_eq!((dels("gated-bridge"), dels("mesh")), (1, 1));
        Ok(())
    })
}

#[test]
fn a_plugin_that_is_gone_has_its_delegates_lease_freed_once_and_is_written_off_after_a_day() {
    on_node(async |node| {
        // It passes its calls on to the network that the node has without it.
        let delegate = Network::bridge("lab", "10.88.0.0/16").gated();
        let mut config = node.cni.render(&delegate)["plugins"][0].clone();
        (config["name"], config["cniVersion"]) = ("lab".into(), "1.0.0".into());
        let script = format!("#!/bin/sh\necho '{config}' | exec {:?}\n", node.cni.bin_dir.join("bridge"));
        belay_lab::process::write_executable(&node.cni.bin_dir.join("meta"), &script)?;
        node.cni.install(&Network(json!({"cniVersion": "1.0.0", "name": "meta", "plugins": [{"type": "meta"}]})))?;
        let mut belay = node.launcher().del_hold(LONG_HOLD).start().await?;
        let id = belay.run(&pod("web")).await?;
        node.cni.remove_plugin("meta")?;
        node.cni.install(&delegate)?;
        fs::write(node.cni.conf_dir.join("99-loopback.conf"), r#"{"cniVersion": "0.2.0", "type": "loopback"}"#)?;
        assert!(holds_lease(node, &id));
        belay.remove(&id).await?;
        let explained: Value = belay.tool("explain web -o json").await?.parse()?;
        assert!(!holds_lease(node, &id));
        assert_eq!((&explained["owesDel"], &explained["pod"]["addresses"]), (&json!(["meta"]), &json!([])));

        // The clock is the machine's, so the test moves the record instead.
        let record = belay.root.join(format!("pods/{id}.jsonl"));
        let age = |hours: i64| -> Result<()> {
            let text = fs::read_to_string(&record)?;
            let mut note: Value = text.lines().rfind(|line| line.contains("gone_since")).context("no note")?.parse()?;
            let since = &mut note["cni_del_failed"]["gone_since"];
            *since = (since.as_i64().context("it is not gone")? - hours * 3_600_000_000_000).into();
            Ok(fs::write(&record, format!("{text}{note}\n"))?)
        };
        belay.kill().await?;
        age(23)?;
        belay.start().await?;
        // A namesake's create waits for a try.
        belay.run(&pod("web").attempt(1)).await?;
        assert_eq!(belay.deferred_dels().await?, [&*id]);
        belay.kill().await?;
        age(2)?;
        belay.start().await?;
        belay.no_deferred_del_is_left().await?;

        let path = belay.root.join(format!("abandoned/{id}.json"));
        let note: Value = serde_json::from_slice(&fs::read(&path)?)?;
        assert!(note["error"].as_str().is_some_and(|error| error.contains("gone for a day")), "{note}");
        assert_eq!((&note["cni"]["network"]["name"], &note["addresses"]), (&json!("meta"), &json!([])));
        assert_eq!(node.cni.events_at("DEL:before").iter().filter(|del| del.subject == id).count(), 1);
        fs::remove_file(path)?;
        belay.sweep_clean().await
    })
}

#[test]
fn a_del_goes_without_its_stand_in_if_that_cannot_be_made() {
    on_node(async |node| {
        let belay = node.launcher().del_hold(NO_HOLD).failpoints().start().await?;
        let id = belay.run(&pod("web")).await?;
        let (del, mut stand_in) = (node.cni.hold_first(1, "DEL:before"), node.failpoints.hold("cni.stand-in:before"));
        del.answer("fail");
        stand_in.fail();
        belay.remove(&id).await?;
        stand_in.reached().await?;
        belay.no_deferred_del_is_left().await?;
        assert!(!holds_lease(node, &id) && belay.log().contains("may leave masquerade rules"));
        Ok(())
    })
}

#[test]
fn a_backlog_that_hangs_holds_up_neither_a_new_pod_nor_another_plugins_del() {
    on_node(async |node| {
        let plain = Network::bridge("lab", "10.88.0.0/16");
        node.cni.install(&node.cni.add_plugin(plain.clone(), "stuck")?)?;
        let belay = node.launcher().del_hold(NO_HOLD).flag("--cni-del-timeout", "1h").start().await?;
        let ids = try_join_all((0..12).map(|number| belay.run(&pod(&format!("old-{number}"))))).await?;
        // Only the first DEL of each fails.
        let mut seen = std::collections::BTreeSet::new();
        let first =
            node.cni.hold_if("first", move |call| call.point == "DEL:before" && seen.insert(call.subject.clone()));
        first.answer("fail");
        let mut later = node.cni.hold_if("later", |call| call.point == "DEL:before" && call.plugin() == "stuck");
        try_join_all(ids.iter().map(|id| belay.remove(id))).await?;
        for _ in &ids {
            later.reached().await?;
        }

        node.cni.install(&plain.gated())?;
        let id = belay.run(&pod("new")).await?;
        belay.remove(&id).await?;
        eventually(async || (!holds_lease(node, &id)).then_some(()).context("its DEL waits")).await?;
        assert_eq!(node.cni.events_at("DEL:before").iter().filter(|del| del.subject == id).count(), 2);
        later.open();
        belay.clean().await
    })
}
