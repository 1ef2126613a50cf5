//! The daemon is stopped, killed or rebooted, or finds its state damaged.

use std::fs;

use belay_lab::prelude::*;
use nix::sys::signal::SIGTERM;

use crate::{gone, hang, holds_lease, in_pod, listed, part};

#[test]
fn sigterm_mid_create_answers_unavailable_and_leaves_nothing() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let hung = hang(node, &belay, &pod("web")).await?;
        belay.terminate().await?;
        hung.run.await.refused(Code::Unavailable, &["shop/web", "CNI ADD"])?;
        belay.start().await?;
        gone(&belay, &hung.id).await?;
        belay.clean().await
    })
}

#[test]
fn sigterm_does_not_wait_for_a_hung_rollback_and_the_create_still_learns_its_cause() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let hung = hang(node, &belay, &pod("web")).await?;
        let del = node.cni.hold("DEL:before");
        belay.terminate().await?;
        let cause = "shop/web aborted during CNI ADD (gated-bridge): belay is shutting down";
        hung.run.await.refused(Code::Unavailable, &[cause, "next start"])?;
        belay.start().await?;
        assert!(holds_lease(node, &hung.id));
        del.open();
        gone(&belay, &hung.id).await?;
        belay.clean().await
    })
}

#[test]
fn sigterm_mid_teardown_loses_nothing() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.cni.hold_first(1, "DEL:before");
        let remove = belay.remove(&id);
        del.reached().await?;
        belay.signal(SIGTERM)?;
        assert!(belay.ended().await?.success());
        remove.await.failed(&[])?;
        belay.start().await?;
        gone(&belay, &id).await?;
        belay.clean().await
    })
}

on_each_layout!(sigkill_mid_create_is_rolled_back_at_the_next_start);
async fn sigkill_mid_create_is_rolled_back_at_the_next_start(node: &Node) -> Result<()> {
    let mut belay = node.belay().await?;
    for point in ["ADD:before", "ADD:after"] {
        let mut add = node.cni.hold(point);
        let _run = belay.run(&pod("web").shared_pid());
        let id = add.reached().await?.subject;
        belay.crash().await?;
        gone(&belay, &id).await?;
        belay.clean().await?;
    }
    Ok(())
}

#[test]
fn sigkill_mid_teardown_is_finished_at_the_next_start() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        for point in ["DEL:before", "DEL:after"] {
            let id = belay.run(&pod("web").shared_pid()).await?;
            let mut del = node.cni.hold_first(1, point);
            let _stop = belay.stop(&id);
            del.reached().await?;
            belay.crash().await?;
            assert!(!belay.is_ready(&id).await?);
            eventually(async || node.cni.pending_dels().is_empty().then_some(()).context("DEL is still owed")).await?;
            belay.sweep_clean().await?;
        }
        Ok(())
    })
}

#[test]
fn an_acknowledged_pod_lives_through_the_daemons_absence() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let id = belay.run(&pod("web").shared_pid()).await?;
        let status = belay.status(&id).await?;
        let ip = belay.ip(&id).await?;
        belay.kill().await?;
        assert!(in_pod(&belay, &id, "ip -o address").await?.contains(&format!("{ip}/")));
        belay.start().await?;
        assert_eq!(belay.status(&id).await?, status);
        belay.terminate().await?;
        belay.start().await?;
        assert_eq!(belay.status(&id).await?, status);
        assert!(node.cni.events_at("DEL:before").is_empty());
        belay.sweep_clean().await
    })
}

on_each_layout!(after_a_reboot_del_is_retried_until_the_agent_is_up);
async fn after_a_reboot_del_is_retried_until_the_agent_is_up(node: &Node) -> Result<()> {
    let mut belay = node.launcher().del_hold("forever").start().await?;
    for pod in [pod("plain"), pod("shared").shared_pid(), pod("published").port(8080, 80)] {
        belay.run(&pod).await?;
    }
    let hung = hang(node, &belay, &pod("hung")).await?;
    let mut del = node.cni.fail("DEL:before", "the agent is not up yet");
    belay.reboot().await?;
    let sandboxes = belay.list().await?;
    assert!(sandboxes.iter().all(|sandbox| sandbox.state() == api::PodSandboxState::SandboxNotready));
    assert_eq!((sandboxes.len(), node.cni.leases().len()), (4, 4));
    for _ in 0..8 {
        assert_eq!(del.reached().await?.netns(), "", "a dead path was passed as the namespace");
    }

    del.open();
    eventually(async || node.cni.leases().is_empty().then_some(()).context("addresses are still leased")).await?;
    gone(&belay, &hung.id).await?;
    belay.sweep_clean().await
}

#[test]
fn a_pin_that_is_unmounted_or_deleted_does_not_stop_del() {
    on_node(async |node| {
        // Without a namespace, the bridge plugin cannot find its masquerading rules.
        node.cni.install(&Network::bridge("lab", "10.88.0.0/24").gated())?;
        let mut belay = node.belay().await?;
        for (damage, restart) in [("umount $pin", false), ("umount $pin", true), ("umount $pin; rm $pin", false)] {
            let id = belay.run(&pod("web")).await?;
            sh(format!("pin={:?}; {damage}", part(&belay, &id, "net"))).await?;
            if restart {
                belay.crash().await?;
                assert!(!belay.is_ready(&id).await?, "a sandbox without its network is ready");
            }
            belay.remove(&id).await?;
            let del = node.cni.events_at("DEL:before").pop().unwrap();
            assert_eq!((&*del.subject, del.netns()), (&*id, ""));
        }
        belay.clean().await
    })
}

#[test]
fn a_damaged_record_is_set_aside_and_its_pod_still_gets_its_del() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let bystander = belay.run(&pod("bystander")).await?;
        let status = belay.status(&bystander).await?;
        belay.mark_baseline().await?;
        let damages: [fn(&mut Vec<u8>); 3] = [Vec::clear, |text| text.truncate(text.len() / 2), |text| text.fill(0)];
        for damage in damages {
            let id = belay.run(&pod("victim").shared_pid()).await?;
            belay.kill().await?;
            let record = belay.root.join(format!("pods/{id}.jsonl"));
            let mut text = fs::read(&record)?;
            damage(&mut text);
            fs::write(&record, &text)?;

            belay.start().await?;
            belay.remove(&id).await?;
            assert!(!holds_lease(node, &id));
            assert_eq!(
                (listed(&belay).await?, belay.status(&bystander).await?),
                (vec![bystander.clone()], status.clone())
            );
            assert!(belay.log().lines().any(|line| line.contains(&id) && line.contains("damaged")));
            let kept = belay.root.join(format!("damaged/{id}.jsonl"));
            assert_eq!(fs::read(&kept)?, text);
            fs::remove_file(kept)?;
            belay.clean().await?;
        }
        Ok(())
    })
}
