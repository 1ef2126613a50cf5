//! A create that is sent again is never told that its name is reserved.

use std::collections::BTreeSet;

use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::{hang, listed};

#[test]
fn twenty_equal_creates_give_one_sandbox_also_after_a_restart() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let mut ids = BTreeSet::new();
        for _ in 0..2 {
            ids.extend(try_join_all((0..20).map(|_| belay.run(&pod("web")))).await?);
            assert_eq!((ids.len(), belay.list().await?.len(), node.cni.leases().len()), (1, 1, 1));
            belay.crash().await?;
        }
        assert_eq!(node.cni.events_at("ADD:before").len(), 1);
        belay.sweep_clean().await
    })
}

#[test]
fn a_create_goes_on_while_any_of_its_callers_waits() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let hung = hang(node, &belay, &pod("web")).await?;
        let impatient = belay.with_deadline(Duration::from_millis(500)).run(&pod("web")).await.failed(&[])?;
        assert!(matches!(impatient.code(), Code::Cancelled | Code::DeadlineExceeded), "{impatient}");
        assert!(!belay.is_ready(&hung.id).await?);
        hung.gate.open();
        assert_eq!(hung.run.await?, hung.id);
        belay.sweep_clean().await
    })
}

#[test]
fn a_retry_during_rollback_waits_and_then_starts_afresh() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let hung = hang(node, &belay, &pod("web")).await?;
        let mut del = node.cni.hold("DEL:before");
        hung.run.cancel();
        del.reached().await?;

        let retry = belay.run(&pod("web"));
        // Another pod's whole create gives the retry time to go wrong.
        let other = belay.run(&pod("other")).await?;
        assert!(!retry.is_finished());
        assert_eq!(node.cni.events_at("ADD:before").len(), 2);
        del.open();
        let id = retry.await?;
        belay.remove(&other).await?;
        assert!(id != hung.id && belay.is_ready(&id).await?);
        assert_eq!((listed(&belay).await?, node.cni.leases().len()), (vec![id], 1));
        belay.sweep_clean().await
    })
}

#[test]
fn a_live_name_with_another_config_already_exists() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let changed = pod("web").label("new", "label");
        let hung = hang(node, &belay, &pod("web")).await?;
        belay.run(&changed).await.refused(Code::AlreadyExists, &["shop/web"])?;
        hung.gate.open();
        let id = hung.run.await?;
        belay.run(&changed).await.refused(Code::AlreadyExists, &["shop/web"])?;
        assert!(belay.is_ready(&id).await?);
        belay.sweep_clean().await
    })
}

#[test]
fn a_stopped_sandbox_does_not_block_its_attempt_number() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let mut created = Vec::new();
        for attempt in [0, 1, 1, 0] {
            let id = belay.run(&pod("web").attempt(attempt)).await?;
            assert!(belay.is_ready(&id).await?);
            created.push(belay.status(&id).await?.created_at);
            belay.stop(&id).await?;
        }
        assert!(created.is_sorted_by(|earlier, later| earlier < later), "{created:?}");
        belay.crash().await?;
        assert_eq!(belay.list().await?.len(), 4);
        belay.sweep_clean().await
    })
}

/// The clock is the machine's, so the test moves the record instead: to belay the two look the same.
#[test]
fn creation_times_rise_within_a_pod_after_the_clock_steps_back() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let first = belay.run(&pod("web").host_network()).await?;
        belay.stop(&first).await?;
        let created = belay.status(&first).await?.created_at;
        let next_year = created + 365 * 86_400 * 1_000_000_000;
        belay.terminate().await?;
        let record = belay.root.join(format!("pods/{first}.jsonl"));
        std::fs::write(
            &record,
            std::fs::read_to_string(&record)?.replace(&created.to_string(), &next_year.to_string()),
        )?;
        belay.start().await?;
        assert_eq!(belay.status(&first).await?.created_at, next_year);

        let second = belay.run(&pod("web").host_network().attempt(1)).await?;
        assert!(belay.status(&second).await?.created_at > next_year);
        belay.sweep_clean().await
    })
}

#[test]
fn failed_creates_leave_nothing_for_the_next_start_to_trip_over() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/29").gated())?;
        let mut belay = node.belay().await?;
        for point in ["ADD:before", "ADD:after"] {
            let _fault = node.cni.fail(point, "no room on the switch");
            for _ in 0..20 {
                belay.run(&pod("web")).await.failed(&[
                    "shop/web",
                    "CNI ADD (gated-bridge)",
                    "no room on the switch",
                ])?;
                assert!(listed(&belay).await?.is_empty(), "kubelet would raise the attempt");
            }
        }
        belay.crash().await?;
        belay.run(&pod("web")).await?;
        belay.sweep_clean().await
    })
}

#[test]
fn a_del_that_fails_leaves_no_child() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let id = belay.run(&pod("web")).await?;
        let pid_file = node.dir.join("child");
        let del = node.cni.hold_first(1, "DEL:before");
        del.answer(&format!("setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $! >{pid_file:?}; fail busy"));
        belay.stop(&id).await.failed(&["busy"])?;
        assert!(!belay_lab::process::is_running(std::fs::read_to_string(pid_file)?.trim().parse()?));
        belay.sweep_clean().await
    })
}
