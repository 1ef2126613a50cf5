//! `belay pods` and `belay explain`.

use belay_lab::prelude::*;

use crate::{debtor, items, json_of, says};

#[test]
fn a_hung_plugin_is_named_with_its_pid_and_its_last_words() {
    on_node(async |node| {
        let belay = node.belay().await?;
        belay.run(&pod("db")).await?;
        let mut add = node.cni.script("ADD:before", "echo 'waiting for the agent' >&2; sleep 1000");
        let run = belay.run(&pod("web"));
        let hung = add.reached().await?;
        let (id, pid) = (&hung.subject, hung.pid().context("no pid")?);

        let words =
            ["CNI ADD (gated-bridge)", &format!("/gated-bridge, pid {pid}"), "| waiting for the agent", "running"];
        eventually(async || says("belay explain web", 0, &words).await).await?;
        let table = says("belay pods", 0, &["PHASE"]).await?;
        let row = |name| table.lines().find(|row| row.contains(name)).unwrap_or_default();
        assert!(row("shop/web").starts_with(&id[..13]) && row("shop/web").contains("creating  CNI ADD (gated-bridge)"));
        assert!(row("shop/db").contains("ready") && row("shop/db").ends_with("10.88.0.2"), "{table}");

        let explained = json_of(format!("belay explain {id:.8}"), 0).await?;
        assert_eq!(explained["holds"], json!(["record", "cgroup", "namespaces", "files", "network"]));
        assert_eq!((&explained["waitingOn"]["pid"], &explained["cancelledBy"]), (&json!(pid), &Value::Null));
        let running: Vec<_> = items(&explained["timeline"]).iter().map(|entry| entry["running"] == true).collect();
        assert_eq!(running, [false, false, false, false, true]);
        let later = json_of("belay explain shop/web", 0).await?;
        assert!(later["pod"]["stepSeconds"].as_f64() > explained["pod"]["stepSeconds"].as_f64());

        let request = api::PodSandboxStatusRequest { pod_sandbox_id: id.clone(), verbose: true };
        let info: Value =
            serde_json::from_str(&belay.runtime().pod_sandbox_status(request).await?.get_ref().info["info"])?;
        assert_eq!(info["explanation"]["waitingOn"], explained["waitingOn"]);

        let mut del = node.cni.hold("DEL:before");
        run.cancel();
        del.reached().await?;
        says("belay pods | grep shop/web", 0, &["aborting  CNI DEL (gated-bridge)"]).await?;
        del.open();
        let words =
            ["gone", "aborted during CNI ADD (gated-bridge): the caller cancelled", "nothing", "release of record"];
        eventually(async || says("belay explain web", 0, &words).await).await?;
        assert_eq!(json_of("belay explain web", 0).await?["cancelledBy"]["reason"], "caller-left");
        assert_eq!(items(&json_of("belay pods", 0).await?["pods"]).len(), 1);
        belay.sweep_clean().await
    })
}

#[test]
fn a_debt_shows_its_cause_and_next_retry_and_comes_before_the_creates_that_it_blocks() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let (id, del) = debtor(node, &belay, "web").await?;
        belay.run(&pod("web").attempt(1)).await.failed(&["still owes its DEL"])?;
        let words = [&*id, "owing-del", "stopped by StopPodSandbox", "the agent is away", "Next retry", "Same name"];
        eventually(async || says("belay explain web", 0, &words).await).await?;
        let explained = json_of("belay explain web", 0).await?;
        assert_eq!(explained["owesDel"], json!(["gated-bridge", "portmap"]));
        assert_eq!(explained["pod"]["step"], "CNI DEL (gated-bridge)");
        let blocked = explained["namesakes"][0].as_str().context("no namesake")?;
        says(format!("belay explain {blocked}"), 0, &["attempt 1", "still owes its DEL"]).await?;

        del.open();
        belay.stop(&id).await?;
        let paid = json_of(format!("belay explain {id}"), 0).await?;
        assert_eq!((&paid["pod"]["phase"], &paid["holds"]), (&json!("stopped"), &json!(["record"])));
        assert!(paid["teardownError"].is_null() && paid["nextRetrySeconds"].is_null(), "{paid}");
        belay.sweep_clean().await
    })
}

#[test]
fn the_history_keeps_the_latest_64_failures_and_no_success() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let healthy = belay.run(&pod("healthy").host_network()).await?;
        for number in 0..65 {
            let doomed = pod(&format!("job-{number}")).sysctl("net.no_such_thing", "1");
            belay.run(&doomed).await.failed(&["no_such_thing"])?;
        }
        belay.remove(&healthy).await?;
        for (name, code) in [("job-0", 4), ("job-1", 0), ("job-64", 0), ("healthy", 4)] {
            says(format!("belay explain {name}"), code, &[name]).await?;
        }
        Ok(())
    })
}

#[test]
fn a_name_that_could_mean_two_pods_is_refused_and_a_name_beats_an_id() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let first = belay.run(&pod("web").host_network()).await?;
        belay.run(&pod("web").host_network().with(|pod| pod.meta().namespace = "blog".into())).await?;
        says("belay explain web", 1, &["blog/web, shop/web"]).await?;
        says("belay explain shop/web", 0, &[&first]).await?;
        let named_like_an_id = belay.run(&pod(&first[..6]).host_network()).await?;
        says(format!("belay explain {first:.6}"), 0, &[&named_like_an_id]).await?;
        says("belay explain ''", 1, &["empty"]).await?;
        belay.sweep_clean().await
    })
}
