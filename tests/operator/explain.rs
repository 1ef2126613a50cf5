//! `belay pods` and `belay explain`.

use belay_lab::prelude::*;
use belay_lab::request::image_spec;

use crate::{items, json_of, says, stop_with_failing_del};

#[test]
fn a_hung_plugin_is_named_with_its_pid_and_its_last_words() {
    on_node(async |node| {
        let belay = node.belay().await?;
        belay.run(&pod("db")).await?;
        let mut add = node.cni.script("ADD:before", "echo 'waiting for the agent' >&2; sleep 1000");
        let run = belay.run(&pod("web"));
        let hung = add.reached().await?;
        let id = &hung.subject;
        let pid = hung.pid().context("no pid")?;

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
        let words = [
            "gone",
            "aborted during CNI ADD (gated-bridge): the caller cancelled",
            "nothing",
            "the removal of its record",
        ];
        eventually(async || says("belay explain web", 0, &words).await).await?;
        assert_eq!(json_of("belay explain web", 0).await?["cancelledBy"]["reason"], "caller-left");
        assert_eq!(items(&json_of("belay pods", 0).await?["pods"]).len(), 1);
        belay.sweep_clean().await
    })
}

#[test]
fn a_pending_del_shows_its_cause_and_next_retry_and_comes_before_the_creates_that_it_blocks() {
    on_node(async |node| {
        let belay = node.launcher().del_hold("forever").start().await?;
        let (id, del) = stop_with_failing_del(node, &belay, "web").await?;
        belay.run(&pod("web").attempt(1)).await.failed(&["still owes its DEL"])?;
        let words = [&*id, "owing-del", "stopped by StopPodSandbox", "the agent is away", "Next retry", "Same name"];
        eventually(async || says("belay explain web", 0, &words).await).await?;
        let explained = json_of("belay explain web", 0).await?;
        assert_eq!(explained["owesDel"], json!(["gated-bridge"]));
        assert_eq!(explained["pod"]["step"], "CNI DEL (gated-bridge)");
        let blocked = explained["namesakes"][0].as_str().context("no namesake")?;
        says(format!("belay explain {blocked}"), 0, &["attempt 1", "still owes its DEL"]).await?;

        del.open();
        belay.stop(&id).await?;
        let released = json_of(format!("belay explain {id}"), 0).await?;
        assert_eq!((&released["pod"]["phase"], &released["holds"]), (&json!("stopped"), &json!(["record"])));
        assert!(released["teardownError"].is_null() && released["nextRetrySeconds"].is_null(), "{released}");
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

async fn problems_of(name: &str) -> Result<Value> {
    Ok(json_of(format!("belay explain {name}"), 0).await?["pod"]["problems"].take())
}

#[test]
fn a_pull_that_fails_or_hangs_is_shown_until_it_succeeds() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let registry = Registry::start(node).await?;
        belay.run(&pod("web").host_network()).await?;
        belay.run(&pod("db").host_network()).await?;
        let artifact = Image::busybox()?.build();
        let image = registry.push("app:0", &artifact).replace("app:0", "app:1");
        let request =
            api::PullImageRequest { image: Some(image_spec(&image)), sandbox_config: Some(pod("web")), auth: None };
        let pull = async || belay.images().pull_image(request.clone()).await;
        pull().await.failed(&[])?;
        let error = pull().await.failed(&[])?;
        let problem = format!("pull of {image} has failed 2 times: {}", error.message());
        says("belay explain web", 0, &["Problem", &problem]).await?;
        says("belay pods", 0, &[&format!("shop/web: {problem}")]).await?;
        assert_eq!(problems_of("db").await?, json!([]));

        registry.push("app:1", &artifact);
        let mut silence = registry.on("manifests", Fault::Silence);
        let call = async || anyhow::Ok(json_of("belay explain web", 0).await?["unfinishedCalls"][0].clone());
        let hung = tokio::select! {
            answer = pull() => bail!("the pull did not hang: {answer:?}"),
            hung = async { silence.reached().await?; call().await } => hung?,
        };
        assert_eq!((&hung["running"], &hung["failures"]), (&json!(true), &json!(2)));
        eventually(async || (call().await?["running"] == false).then_some(()).context("its caller has gone")).await?;
        drop(silence);
        pull().await?;
        assert_eq!((problems_of("web").await?, call().await?), (json!([]), Value::Null));
        belay.sweep().await
    })
}

#[test]
fn a_container_that_crashes_or_cannot_be_made_or_started_is_shown() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let web = pod("web").host_network();
        let id = belay.run(&web).await?;
        let app = |attempt| container("app", &image).with(|app| app.metadata.get_or_insert_default().attempt = attempt);
        belay.exited(&belay.launch(&id, &web, &container("init", &image).shell("true")).await?).await?;
        belay.exited(&belay.launch(&id, &web, &app(4).shell("exit 3")).await?).await?;
        let crash = "container app, attempt 4, exited with code 3 (Error)";
        says("belay explain web", 0, &[crash, "code 0 (Completed)"]).await?;
        belay.crash().await?;
        says("belay pods", 0, &[&format!("shop/web: {crash}")]).await?;
        assert_eq!(problems_of("web").await?, json!([crash]));

        belay.launch(&id, &web, &app(5).command(&["no-such-program"])).await.unwrap_err();
        says("belay explain web", 0, &["attempt 5, exited with code 128 (StartError)", "no-such-program"]).await?;
        let unknown_user = app(6).with(|app| app.security().run_as_username = "nobody-here".into());
        belay.create_container(&id, &web, &unknown_user).await.failed(&["nobody-here"])?;
        says("belay explain web", 0, &["create of container app has failed once", "nobody-here"]).await?;

        belay.launch(&id, &web, &app(6).shell("sleep 600")).await?;
        let explained = json_of("belay explain web", 0).await?;
        let app = &explained["containers"][0];
        assert_eq!(json!([app["state"], app["attempt"], app["lastExit"]["code"]]), json!(["running", 6, 128]));
        assert_eq!(explained["pod"]["problems"], json!([]));
        belay.stop(&id).await?;
        assert_eq!(problems_of("web").await?, json!([]));
        belay.sweep_clean().await
    })
}

#[test]
fn the_first_cause_outlives_restarts_and_an_older_config_is_named() {
    on_node(async |node| {
        let mut belay = node.launcher().del_hold("forever").start().await?;
        let (_, del) = stop_with_failing_del(node, &belay, "db").await?;
        let _add = node.cni.fail("ADD:after", "no route to the agent");
        belay.run(&pod("web")).await.failed(&["no route to the agent"])?;
        let cause = async |name| anyhow::Ok(json_of(format!("belay explain {name}"), 0).await?["cancelledBy"].take());
        let first = (cause("web").await?, cause("db").await?);
        assert_eq!((&first.0["reason"], &first.1["reason"]), (&json!("step-failed"), &json!("stopped")));
        for _ in 0..2 {
            belay.crash().await?;
            assert_eq!((cause("web").await?, cause("db").await?), first);
        }

        assert_eq!(json_of("belay explain web", 0).await?.get("olderConfig"), Some(&Value::Null));
        let shows =
            async |words| eventually(async || says("belay explain web", 0, &["older config", words]).await).await;
        node.cni.install(&Network::default().set("snat", false))?;
        shows("it has changed since").await?;
        node.cni.install(&Network::bridge("other", "10.99.0.0/24"))?;
        shows("new pods now join the network other").await?;
        std::fs::remove_file(node.cni.conf_file())?;
        shows("no usable config").await?;

        del.open();
        belay.sweep_clean().await?;
        says("belay explain web", 0, &["gone", "no route to the agent"]).await.map(drop)
    })
}

#[test]
fn a_refused_pod_is_listed_with_its_retries_folded_until_it_starts() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        for attempt in 0..3 {
            belay.with_handler("kata").run(&pod("web").attempt(attempt)).await.failed(&["kata"])?;
        }
        says("belay pods", 0, &["shop/web  refused", "refused 3 times", "\"kata\" is unknown"]).await?;
        says("belay explain uid-web", 0, &["shop/web", "3 times: runtime_handler"]).await?;
        assert_eq!(items(&json_of("belay explain web", 0).await?["timeline"]).len(), 1);

        let id = belay.run(&pod("web")).await?;
        let app = belay.launch(&id, &pod("web"), &container("app", &image)).await?;
        assert_eq!(items(&json_of("belay pods", 0).await?["pods"]).len(), 1);
        for name in ["uid-web", &app[..13], &format!("belay://{app}")] {
            assert_eq!(json_of(format!("belay explain {name}"), 0).await?["pod"]["id"], id);
        }
        belay.sweep_clean().await
    })
}
