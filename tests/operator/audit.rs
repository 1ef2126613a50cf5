//! `belay audit`.

use std::collections::BTreeSet;
use std::fs;

use belay_lab::cgroup;
use belay_lab::prelude::*;

use crate::{holds_lease, items, json_of, plain_network, says};

/// Leaves a running pod that no record tells of, as a wiped root would.
async fn leak_a_pod(belay: &mut Daemon, name: &str, image: &str) -> Result<[String; 2]> {
    let config = pod(name).shared_pid();
    let sandbox = belay.run(&config).await?;
    let app = belay.launch(&sandbox, &config, &container("app", image)).await?;
    belay.kill().await?;
    fs::remove_file(belay.root.join(format!("pods/{sandbox}.jsonl")))?;
    fs::remove_file(belay.root.join(format!("containers/{app}.jsonl")))?;
    belay.start().await?;
    Ok([sandbox, app])
}

fn field<'a>(list: &'a Value, key: &str) -> BTreeSet<&'a str> {
    items(list).iter().filter_map(|item| item[key].as_str()).collect()
}

on_each_layout!(a_planted_leak_is_found_and_freed_and_another_runtimes_lease_is_left);
async fn a_planted_leak_is_found_and_freed_and_another_runtimes_lease_is_left(node: &Node) -> Result<()> {
    node.cni.install(&plain_network())?;
    let theirs = "c0ffee00".repeat(8);
    fs::create_dir_all(node.cni.lease_dir.join("lab"))?;
    fs::write(node.cni.lease_dir.join("lab/10.88.7.7"), format!("{theirs}\r\neth0"))?;
    cgroup::create(&cgroup::parent("lost"))?;
    cgroup::create(&format!("/another-runtime/{theirs}"))?;
    // On v2 crun needs CAP_SYS_RESOURCE, which a nested node may lack.
    let mut belay = node.launcher().oci_runtime("runc").start().await?;
    let image = belay.pull_busybox(node).await?;
    let kept = belay.run(&pod("kept")).await?;
    let kept_app = belay.launch(&kept, &pod("kept"), &container("app", &image)).await?;
    says("belay audit", 0, &["Nothing of this daemon's has leaked", "10.88.7.7", "left alone"]).await?;

    let [sandbox, app] = leak_a_pod(&mut belay, "lost", &image).await?;
    let before = belay.census().await?;
    says("belay audit", 3, &["leaked", "belay audit --fix"]).await?;
    let report = json_of("belay audit", 3).await?;
    assert_eq!(field(&report["leaks"], "id"), [&*sandbox, &*app].into());
    assert_eq!(field(&report["leaks"], "kind"), ["cgroup", "folder", "lease", "mount", "namespace", "process"].into());
    eventually(async || belay.census().await?.matches(&before)).await?;

    let fixed = json_of("belay audit --fix", 0).await?;
    assert!(!items(&fixed["leaks"]).is_empty() && items(&fixed["leaks"]).iter().all(|leak| leak["freed"] == true));
    assert!(field(&fixed["foreign"], "id").contains(&*theirs) && holds_lease(node, &theirs));
    assert_eq!(json_of("belay audit", 0).await?["leaks"], json!([]));
    assert_eq!(belay.shell_in(&kept_app, "echo alive").await?, "alive");
    belay.sweep_clean().await
}

#[test]
fn a_belay_with_another_root_is_left_alone_even_while_it_is_down() {
    on_node(async |node| {
        node.cni.install(&plain_network())?;
        let _ours = node.belay().await?;
        let mut other = node.launcher();
        (other.root, other.state, other.socket) = (node.dir.join("b"), "/run/b".into(), "/run/b/belay.sock".into());
        let root = other.root.clone();
        let state = other.state.clone();
        let socket = other.socket.clone();
        let mut other = other.flag("--root", root).flag("--state", state).flag("--socket", socket).start().await?;
        let id = other.run(&pod("web").shared_pid()).await?;
        other.terminate().await?;

        let report = json_of("belay audit --fix", 0).await?;
        assert_eq!(report["leaks"], json!([]));
        let theirs =
            items(&report["foreign"]).iter().filter(|item| item["id"] == *id && item["owner"] == "other-belay");
        assert_eq!(theirs.map(|item| &item["kind"]).collect::<Vec<_>>(), ["cgroup", "namespace", "lease"]);
        other.start().await?;
        assert!(other.is_ready(&id).await? && holds_lease(node, &id));
        other.sweep_clean().await
    })
}

#[test]
fn nothing_is_taken_for_a_leak_while_pods_come_and_go() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let mut add = node.cni.hold_add_of("slow");
        let slow = belay.run(&pod("slow"));
        let slow_id = add.reached().await?.subject;
        let churn = async {
            for round in 0..6 {
                let config = pod(&format!("web-{round}")).shared_pid();
                let id = belay.run(&config).await?;
                belay.launch(&id, &config, &container("app", &image)).await?;
                belay.stop(&id).await?;
                belay.remove(&id).await?;
            }
            Result::<_>::Ok(())
        };
        let mut audits = 0;
        let audit = async {
            loop {
                let report = json_of("belay audit --fix", 0).await?;
                ensure!(report["leaks"] == json!([]), "{report}");
                audits += 1;
            }
        };
        let outcome: Result<()> = tokio::select! { done = churn => done, failed = audit => failed };
        outcome?;
        assert!(audits > 0 && holds_lease(node, &slow_id));
        add.open();
        slow.await?;
        belay.sweep_clean().await
    })
}

#[test]
fn a_lease_that_names_nobody_is_left_alone_and_has_no_id() {
    on_node(async |node| {
        let _belay = node.belay().await?;
        let lease = node.cni.lease_dir.join("lab/10.88.7.8");
        fs::create_dir_all(node.cni.lease_dir.join("lab"))?;
        fs::write(&lease, "")?;
        says("belay audit --fix", 0, &["10.88.7.8", "names no owner"]).await?;
        let expected = json!([{"kind": "lease", "name": lease, "id": null, "owner": "unknown"}]);
        assert_eq!(json_of("belay audit", 0).await?["foreign"], expected);
        Ok(())
    })
}

#[test]
fn a_record_from_a_later_release_still_holds_what_it_made() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let id = belay.run(&pod("web").shared_pid()).await?;
        belay.terminate().await?;
        let record = belay.root.join(format!("pods/{id}.jsonl"));
        fs::write(&record, fs::read_to_string(&record)?.replacen("\"format\":1", "\"format\":99", 1))?;
        belay.start().await?;
        assert!(belay.list().await?.is_empty());
        assert_eq!(json_of("belay audit --fix", 0).await?["leaks"], json!([]));
        assert!(holds_lease(node, &id));
        Ok(())
    })
}

#[test]
fn an_address_is_kept_while_something_that_could_use_it_cannot_be_freed() {
    on_node(async |node| {
        node.cni.install(&plain_network())?;
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let [sandbox, _] = leak_a_pod(&mut belay, "lost", &image).await?;
        let foreign = belay.state.join(format!("pods/{sandbox}/deep/mounted"));
        sh(format!("mount -t tmpfs -o X-mount.mkdir tmpfs {foreign:?}; echo precious > {foreign:?}/file")).await?;
        says("belay audit --fix", 3, &["not freed", "may still use the address"]).await?;
        assert!(holds_lease(node, &sandbox) && foreign.join("file").exists());
        sh(format!("umount {foreign:?}")).await?;
        says("belay audit --fix", 0, &["Freed 2 of 2"]).await?;
        assert!(!holds_lease(node, &sandbox));
        Ok(())
    })
}
