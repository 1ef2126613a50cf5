//! A sandbox starts whatever has become of the DEL of an earlier one of its name, and that DEL never hits it.

use belay_lab::gate::Gate;
use belay_lab::prelude::*;
use belay_lab::process::is_running;

use crate::holds_lease;

fn db(uid: &str) -> api::PodSandboxConfig {
    pod("db-0").with(|pod| pod.meta().uid = uid.into())
}

async fn start(node: &Node, hold: &str) -> Result<Daemon> {
    node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
    node.launcher().del_hold(hold).flag("--cni-del-timeout", "1h").start().await
}

fn hold_del_of(node: &Node, id: &str) -> Gate {
    let id = id.to_owned();
    node.cni.hold_if("its DEL", move |call| call.point == "DEL:before" && call.subject == id)
}

/// The calls that have begun since the latest ADD, and the one before it.
fn around_latest_add(node: &Node) -> Vec<(String, String)> {
    let mut calls = node.cni.events();
    calls.retain(|call| call.point.ends_with(":before"));
    let add = calls.iter().rposition(|call| call.point == "ADD:before").expect("there was an ADD");
    calls[add - 1..].iter().map(|call| (call.point[..3].into(), call.subject.clone())).collect()
}

fn calls<const N: usize>(expected: [(&str, &str); N]) -> Vec<(String, String)> {
    expected.map(|(verb, id)| (verb.into(), id.into())).into()
}

/// Waits until belay has had a turn at the deferred DEL, and has set the next.
async fn is_passed_over(belay: &Daemon, id: &str) -> Result<()> {
    let next_retry = async || {
        let explained: Value = belay.tool(&format!("explain {id} -o json")).await?.parse()?;
        ensure!(explained["deferredDel"]["waitsFor"].is_string(), "{explained}");
        explained["nextRetrySeconds"].as_f64().context("a try is under way")
    };
    let mut last = eventually(&next_retry).await?;
    eventually(async || {
        let now = next_retry().await?;
        (now > std::mem::replace(&mut last, now)).then_some(()).context("it has had no turn")
    })
    .await
}

#[test]
fn an_old_del_is_tried_just_before_the_add_and_right_after_the_del_and_never_between() {
    on_node(async |node| {
        // The old sandbox is still held when its namesake comes.
        let mut belay = start(node, "1h").await?;
        let old = belay.run(&db("old")).await?;
        let del = hold_del_of(node, &old);
        del.answer("fail 'the agent is away'");
        belay.stop(&old).await.failed(&["the agent is away"])?;
        let new = belay.run(&db("new")).await?;
        del.open();
        belay.remove(&old).await?;
        is_passed_over(&belay, &old).await?;
        belay.crash().await?;
        is_passed_over(&belay, &old).await?;
        assert!(holds_lease(node, &old));

        belay.stop(&new).await?;
        belay.no_deferred_del_is_left().await?;
        assert_eq!(around_latest_add(node), calls([("DEL", &old), ("ADD", &new), ("DEL", &new), ("DEL", &old)]));
        belay.sweep_clean().await
    })
}

#[test]
fn an_old_del_that_hangs_is_killed_for_the_add() {
    on_node(async |node| {
        let mut belay = start(node, "1h").await?;
        for was_left_by_a_crash in [false, true] {
            let old = belay.run(&db("old")).await?;
            let mut del = hold_del_of(node, &old);
            let stop = belay.stop(&old);
            let mut hung = vec![del.reached().await?];
            if was_left_by_a_crash {
                belay.crash().await?;
            }
            let mut add = node.cni.hold("ADD:before");
            let run = belay.run(&db("new"));
            add.reached().await?;
            hung.extend(std::iter::from_fn(|| del.try_reached()));
            assert!(!hung.iter().any(|call| is_running(call.pid().unwrap())), "a DEL overlaps the ADD");
            add.open();
            run.await?;
            assert_eq!(stop.await.is_err(), was_left_by_a_crash);
            belay.stop(&old).await?;
            del.open();
            belay.sweep_clean().await?;
        }
        Ok(())
    })
}

#[test]
fn a_pod_that_is_replaced_while_it_runs_leaves_its_namesake_alone_and_dels_do_not_pile_up() {
    on_node(async |node| {
        let belay = start(node, "1h").await?;
        let (first, second) = (belay.run(&db("first")).await?, belay.run(&db("second")).await?);
        belay.remove(&first).await?;
        is_passed_over(&belay, &first).await?;
        assert!(node.cni.events_at("DEL:before").is_empty());

        let third = belay.run(&db("third")).await?;
        belay.remove(&second).await?;
        assert_eq!(around_latest_add(node), calls([("DEL", &first), ("ADD", &third)]));
        belay.sweep_clean().await
    })
}

#[test]
fn a_host_port_passes_to_the_namesake_of_a_pod_that_is_replaced_while_it_runs() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let (old, new) = (belay.run(&db("old").port(8080, 80)).await?, belay.run(&db("new").port(8080, 80)).await?);
        belay.remove(&old).await?;
        let address = "10.88.0.1:8080".parse()?;
        belay_lab::netns::reaches(belay_lab::netns::NODE, address, belay_lab::netns::pin_of(&new), 80)?;
        assert!(node.cni.events_at("DEL:before").is_empty(), "the plugin before portmap was sent its DEL");
        belay.sweep_clean().await
    })
}

#[test]
fn a_name_with_three_deferred_dels_of_failed_adds_gets_no_add_until_one_is_made_or_the_config_changes() {
    on_node(async |node| {
        let mut belay = start(node, "1h").await?;
        let add = node.cni.fail("ADD:after", "no master link");
        let del = node.cni.fail("DEL:before", "the agent is away");
        let adds = || node.cni.events_at("ADD:before").len();
        for uid in ["a", "b", "c"] {
            belay.run(&db(uid).annotation("uid", uid)).await.failed(&["no master link", "deferred"])?;
        }
        for _ in 0..2 {
            belay.run(&db("d")).await.failed(&[
                "no further CNI ADD",
                "3 creates",
                "no master link",
                "the agent is away",
            ])?;
            assert_eq!((adds(), node.cni.leases().len(), belay.deferred_dels().await?.len()), (3, 3, 3));
            belay.crash().await?;
        }
        belay.run(&pod("other")).await.failed(&["no master link"])?;
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated().set("mtu", 1400))?;
        belay.run(&db("d")).await.failed(&["no master link"])?;
        assert_eq!(adds(), 5);

        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        drop((add, del));
        eventually(async || Ok(belay.run(&db("d")).await?)).await?;
        belay.sweep_clean().await
    })
}

#[test]
fn creates_that_fail_after_their_add_count_too_and_a_refused_add_cuts_no_del_short() {
    on_node(async |node| {
        let belay = start(node, "0").await?;
        let del = node.cni.fail("DEL:before", "the agent is away");
        let wrong = db("a").sysctl("net.ipv4.ip_local_port_range", "none");
        for _ in 0..3 {
            belay.run(&wrong).await.failed(&["ip_local_port_range", "deferred"])?;
        }
        let mut slow = node.cni.hold("DEL:before");
        del.open();
        let running = slow.reached().await?.pid().unwrap();
        belay.run(&wrong).await.failed(&["no further CNI ADD"])?;
        assert!(is_running(running) && node.cni.leases().len() == 3);
        slow.open();
        belay.clean().await
    })
}

#[test]
fn an_old_del_that_hangs_does_not_take_the_turn_of_a_namesakes_rollback() {
    on_node(async |node| {
        let belay = start(node, "1h").await?;
        let old = belay.run(&db("old")).await?;
        let mut del = hold_del_of(node, &old);
        let stop = belay.stop(&old);
        del.reached().await?;
        let mut add = node.cni.hold("ADD:after");
        let run = belay.run(&db("new"));
        let new = add.reached().await?.subject;
        stop.await?;
        eventually(async || {
            let explained: Value = belay.tool(&format!("explain {old} -o json")).await?.parse()?;
            ensure!(explained["nextRetrySeconds"].is_null(), "its next try does not wait for the ADD yet");
            Ok(())
        })
        .await?;
        add.answer("fail 'no route'");
        run.await.failed(&["no route"])?;
        assert!(!holds_lease(node, &new) && holds_lease(node, &old));
        del.open();
        belay.sweep_clean().await
    })
}

#[test]
fn a_host_port_passes_to_the_namesake_although_a_later_plugins_del_hangs() {
    on_node(async |node| {
        node.cni.install(&node.cni.add_plugin(Network::default(), "stuck")?)?;
        let belay = node.belay().await?;
        let old = belay.run(&db("old").port(8080, 80)).await?;
        let mut del = hold_del_of(node, &old);
        let stop = belay.stop(&old);
        del.reached().await?;
        let new = belay.run(&db("new").port(8080, 80)).await?;
        stop.await?;
        eventually(async || sh(format!("! iptables -t nat -S CNI-HOSTPORT-DNAT | grep {old}")).await).await?;
        let address = "10.88.0.1:8080".parse()?;
        belay_lab::netns::reaches(belay_lab::netns::NODE, address, belay_lab::netns::pin_of(&new), 80)?;
        assert!(del.try_reached().is_none(), "another plugin was sent the DEL beside the namesake");
        del.open();
        belay.sweep_clean().await
    })
}
