//! `belay abandon`.

use std::fs;

use belay_lab::census::Kind;
use belay_lab::prelude::*;
use belay_lab::process::is_running;

use crate::{holds_lease, json_of, plain_network, says, stop_with_failing_del, typed};

#[test]
fn a_pod_whose_plugin_was_uninstalled_is_freed_and_its_address_comes_back() {
    on_node(async |node| {
        node.cni.install(&plain_network())?;
        let mut belay = node.launcher().del_hold("1h").start().await?;
        let id = belay.run(&pod("web")).await?;
        says("belay abandon web --yes", 1, &["is ready", "nothing to give up"]).await?;
        fs::remove_file(node.cni.bin_dir.join("bridge"))?;
        belay.stop(&id).await.failed(&["not installed"])?;
        says("belay pods", 0, &["owing-del  CNI DEL (bridge)"]).await?;

        says("echo y | belay abandon web", 1, &["may leak", "10.88.0.2", "--yes"]).await?;
        says("echo | script -qec 'belay abandon web' /dev/null", 1, &["[y/N]", "nothing was changed"]).await?;
        belay.stop(&id).await.failed(&["not installed"])?;
        says("echo y | script -qec 'belay abandon web' /dev/null", 0, &["stopped", "given up", "belay audit"]).await?;

        let note: Value = serde_json::from_slice(&fs::read(belay.root.join(format!("abandoned/{id}.json")))?)?;
        assert_eq!((&note["pod"]["name"], &note["addresses"]), (&json!("web"), &json!(["10.88.0.2"])));
        assert_eq!(note["cni"]["network"]["plugins"][0]["type"], "bridge");
        says("belay abandon web --yes", 1, &["owes no CNI DEL"]).await?;
        // The DEL stays abandoned.
        belay.crash().await?;
        belay.stop(&id).await?;

        assert!(holds_lease(node, &id));
        says("belay audit --fix", 0, &["lease", "10.88.0.2", "Freed 1 of 1"]).await?;
        fs::remove_file(belay.root.join(format!("abandoned/{id}.json")))?;
        belay.sweep_clean().await
    })
}

#[test]
fn a_hung_del_is_cut_short_and_the_rest_of_its_chain_is_still_paid() {
    on_node(async |node| {
        node.cni.install(&plain_network().portmap().gated())?;
        let belay = node.launcher().flag("--cni-del-timeout", "1h").start().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.cni.hold("DEL:before");
        let remove = belay.remove(&id);
        let plugin = del.reached().await?.pid().context("no pid")?;

        let after = json_of("belay abandon shop/web --yes", 0).await?;
        remove.await?;
        assert_eq!(after["pod"]["phase"], "gone");
        let error = after["abandoned"]["error"].as_str().context("nothing was given up")?;
        assert!(error.contains("gated-portmap") && !error.contains("bridge"), "{error}");
        assert!(!is_running(plugin) && !holds_lease(node, &id));
        says("belay explain web", 0, &["Abandoned", &format!("abandoned/{id}.json")]).await?;
        eventually(async || {
            let is_given_up = |kind, name: &str| kind == Kind::PendingDel || name.contains("/abandoned/");
            belay.census().await?.keep(|kind, name| !is_given_up(kind, name)).matches(&belay.baseline)
        })
        .await
    })
}

#[test]
fn it_works_on_a_full_disk_and_says_that_only_the_log_has_the_note() {
    on_node(async |node| {
        let launcher = node.launcher();
        let root = launcher.root.clone();
        sh(format!("mount -t tmpfs -o X-mount.mkdir,size=1m tmpfs {root:?}")).await?;
        let belay = launcher.start().await?;
        let (id, _del) = stop_with_failing_del(node, &belay, "web").await?;
        let pod_dir = belay.state.join("pods").join(&id);
        assert!(pod_dir.exists());
        says(format!("cat /dev/zero > {root:?}/filler"), 1, &["No space"]).await?;

        says("belay abandon web --yes", 0, &["stopped", "Only in the log", "No space"]).await?;
        assert!(belay.log().lines().any(|line| line.contains("abandoned its CNI DEL") && line.contains("10.88.0.2")));
        assert!(!pod_dir.exists());
        belay.remove(&id).await?;
        says("belay pods", 0, &["No sandboxes"]).await.map(drop)
    })
}

#[test]
fn a_del_that_succeeds_at_its_last_try_gives_up_nothing() {
    on_node(async |node| {
        let belay = node.launcher().failpoints().start().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.failpoints.hold("sandbox.release-network:before");
        let stop = belay.stop(&id);
        del.reached().await?;
        let abandon = says("belay abandon web --yes", 0, &["Nothing was given up"]);
        let recover = async {
            eventually(async || belay.log().find("one last try").context("the daemon has not been asked")).await?;
            del.open();
            Ok(())
        };
        tokio::try_join!(abandon, recover)?;
        stop.await?;
        assert_eq!(json_of("belay explain web", 0).await?.get("abandoned"), Some(&Value::Null));
        // The census would count a note anywhere under the root.
        belay.sweep_clean().await
    })
}

#[test]
fn repeated_after_the_replacement_is_up_it_does_nothing_and_advises_nothing() {
    on_node(async |node| {
        let belay = node.launcher().del_hold("1h").start().await?;
        let (old, _del) = stop_with_failing_del(node, &belay, "db-0").await?;
        says("belay abandon db-0 --yes", 0, &["given up"]).await?;
        let replacement = belay.run(&pod("db-0").with(|pod| pod.meta().uid = "second".into())).await?;
        for wanted in ["db-0", "shop/db-0", &old, &replacement] {
            let said = typed(format!("belay abandon {wanted} --yes")).await?;
            assert!(said.code == 1 && said.stderr.contains("nothing to give up"), "{said:?}");
            assert!(!said.stderr.contains("crictl") && !said.stderr.contains("stop it"), "{said:?}");
        }
        ensure!(belay.is_ready(&replacement).await?, "the replacement was stopped");
        Ok(())
    })
}

#[test]
fn it_takes_several_pods_or_all_whose_del_fails_and_never_a_healthy_one() {
    on_node(async |node| {
        node.cni.install(&plain_network())?;
        let belay = node.launcher().del_hold("forever").start().await?;
        says("belay abandon --all", 0, &["No sandbox has"]).await?;
        let twin = pod("a").with(|pod| pod.meta().uid = "second".into());
        let mut ids = Vec::new();
        for config in [pod("a"), twin, pod("b"), pod("c"), pod("d")] {
            ids.push(belay.run(&config).await?);
        }
        let healthy = belay.run(&pod("healthy")).await?;
        fs::remove_file(node.cni.bin_dir.join("bridge"))?;
        for id in &ids {
            belay.stop(id).await.failed(&["not installed"])?;
        }
        let phases = async || {
            let pods = json_of("belay pods", 0).await?;
            anyhow::Ok(Value::from_iter(crate::items(&pods["pods"]).iter().map(|pod| pod["phase"].clone())))
        };

        says("belay abandon", 2, &["POD"]).await?;
        says("belay abandon --all a", 2, &["--all"]).await?;
        says("echo n | script -qec 'belay abandon --all' /dev/null", 1, &["these 5 DELs", "nothing was changed"])
            .await?;
        let words = ["shop/healthy", "nothing to give up", "\"typo\"", &ids[0], &ids[1], &ids[2]];
        says("belay abandon healthy a shop/b b typo --yes", 4, &words).await?;
        assert_eq!(phases().await?, json!(["stopped", "stopped", "stopped", "owing-del", "owing-del", "ready"]));

        let printed = says("belay abandon --all --yes -o json", 0, &[]).await?;
        let objects = serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<Vec<Value>, _>>()?;
        let given_up = objects.iter().filter(|one| one["abandoned"].is_object()).map(|one| one["pod"]["id"].clone());
        assert_eq!(Vec::from_iter(given_up), ids[3..]);
        assert_eq!(phases().await?, json!(["stopped", "stopped", "stopped", "stopped", "stopped", "ready"]));
        ensure!(holds_lease(node, &healthy), "the healthy pod lost its address");
        Ok(())
    })
}
