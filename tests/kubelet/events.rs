//! What `kubectl describe pod` says of a start that waits, of an abort, and of a DEL that fails.

use belay_lab::cluster::{StaticPod, Wait};
use belay_lab::daemon::belay_binary;
use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::stage::{Stage, same};

#[test]
fn events_say_what_a_pod_waits_for() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let stage = &Stage::start_with(node, node.launcher().gated_oci_runtime()?, json!({})).await?;
        scenario!(a_healthy_pod_gets_no_event(stage))?;
        scenario!(a_dropped_nri_plugin_is_named_on_the_node(stage))?;
        side_by_side!(stage;
            each_wait_is_named,
            a_mirror_pod_shows_them_too,
            a_failing_del_is_one_event,
            a_deleted_namespace_is_no_fault,
        )
    });
}

async fn events_of(stage: &Stage<'_>, pod: &str) -> Result<Vec<Value>> {
    let query = format!("/api/v1/namespaces/default/events?fieldSelector=source%3Dbelay,involvedObject.name%3D{pod}");
    Ok(stage.cluster.get(&query).await?["items"].as_array().cloned().unwrap_or_default())
}

async fn event(stage: &Stage<'_>, pod: &str, reason: &str, words: &str) -> Result<Value> {
    eventually(async || {
        let events = events_of(stage, pod).await?;
        let is_meant = |event: &&Value| {
            event["reason"] == reason && event["message"].as_str().is_some_and(|text| text.contains(words))
        };
        events.iter().find(is_meant).cloned().with_context(|| format!("no {reason} with {words:?}: {events:#?}"))
    })
    .await
}

async fn a_healthy_pod_gets_no_event(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("healthy").hook("postStart", "true")).await?;
    pod.delete().await?;
    pod.gone().await?;
    let mut requests = stage.cluster.requests_by("belay/")?;
    requests.retain(|request| request["objectRef"]["resource"] == "events");
    same(requests, [Value::Null; 0])
}

async fn a_dropped_nri_plugin_is_named_on_the_node(stage: &Stage<'_>) -> Result<()> {
    let hung = belay_lab::nri::plugin("10-hung").start().await?;
    let _hang = hung.hold("CreateContainer");
    stage.run(stage.pod("beside-a-plugin")).await?;
    eventually(async || {
        let described = stage.cluster.kubectl("describe node").await?;
        let is_it = |line: &str| line.contains("DroppedNRIPlugin") && line.contains("10-hung");
        described.lines().any(is_it).then_some(()).context(described)
    })
    .await
}

async fn each_wait_is_named(stage: &Stage<'_>) -> Result<()> {
    let check = async |wait: Wait| {
        let words = match wait {
            Wait::Add => "CNI ADD (gated-bridge)",
            Wait::Pull => "pull of 127.0.0.1:5000/pull:latest",
            Wait::DeadMount => "/holds/dead-mount/data",
            Wait::OciCreate | Wait::OciStart => "the OCI runtime",
            Wait::PostStart => "postStart hook of container main",
        };
        let name = wait.name();
        let stuck = stage.stuck(wait, stage.pod(name)).await?;
        let waiting = event(stage, name, "Waiting", words).await?;
        ensure!(waiting["message"].as_str().is_some_and(|text| text.starts_with("waiting ")), "{waiting}");
        if wait == Wait::Pull {
            event(stage, name, "Waiting", "1 of 2 layers ready, ").await?;
            event(stage, name, "Waiting", " left").await?;
        }
        let belay = belay_binary();
        let described = stage.cluster.kubectl(&format!("describe pod {name}")).await?;
        for shown in
            [described, sh(format!("{belay:?} pods")).await?, sh(format!("{belay:?} explain default/{name}")).await?]
        {
            ensure!(shown.contains(words), "{words:?} is not in {shown}");
        }
        stuck.delete().await?;
        event(stage, name, "Aborted", words).await?;
        event(stage, name, "Aborted", "pod was deleted").await.map(drop)
    };
    try_join_all(Wait::ALL.map(check)).await.map(drop)
}

async fn a_mirror_pod_shows_them_too(stage: &Stage<'_>) -> Result<()> {
    let pod = StaticPod::new("static");
    let (_hold, manifest) = stage.site().hold(Wait::Add, &pod.name, stage.pod("static"))?;
    pod.write(&manifest)?;
    event(stage, &pod.name, "Waiting", "CNI ADD").await?;
    let described = stage.cluster.kubectl(&format!("describe pod {}", pod.name)).await?;
    ensure!(described.contains("s for CNI ADD (gated-bridge)"), "{described}");
    Ok(())
}

/// No controller runs here, so a namespace stays Terminating until its finalizer is taken off.
async fn a_deleted_namespace_is_no_fault(stage: &Stage<'_>) -> Result<()> {
    let cluster = &stage.cluster;
    for (namespace, refusal) in [("terminating", "being terminated"), ("gone", "not found")] {
        cluster.kubectl(&format!("create namespace {namespace}")).await?;
        let mut add = stage.node.cni.hold_add_of(namespace);
        let mut manifest = stage.pod(namespace).0;
        manifest["metadata"]["namespace"] = namespace.into();
        let path = format!("/api/v1/namespaces/{namespace}");
        cluster.post(&format!("{path}/pods"), &manifest).await?;
        add.reached().await?;
        cluster.delete(&path).await?;
        if namespace == "gone" {
            let bare = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}});
            cluster.kubectl(&format!("replace --raw {path}/finalize -f - <<<'{bare}'")).await?;
        }
        eventually(async || {
            let answer = cluster.post(&format!("{path}/secrets"), &json!({"metadata": {"generateName": "a"}})).await;
            ensure!(answer.is_err_and(|error| error.to_string().contains(refusal)), "{namespace} takes new objects");
            Ok(())
        })
        .await?;
        cluster.delete(&format!("{path}/pods/{namespace}")).await?;
        eventually(async || {
            let is_post = |request: &Value| request["requestURI"] == format!("{path}/events");
            same(cluster.requests_by("belay/")?.iter().any(is_post), true)
        })
        .await?;
    }
    // Events are sent in order, so this one shows that the others have had their answers.
    stage.stuck(Wait::Add, stage.pod("later")).await?.delete().await?;
    event(stage, "later", "Aborted", "pod was deleted").await?;
    same(stage.belay.log().lines().find(|line| line.contains("posting Events")), None)
}

async fn a_failing_del_is_one_event(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("no-del")).await?;
    let id = stage.sandboxes_of("no-del").await?.remove(0).id;
    let del = stage.node.cni.hold_if("its DEL", move |call| call.point == "DEL:before" && call.subject == id);
    del.answer("fail 'the agent is away'");
    pod.delete().await?;
    eventually(async || {
        let failing = event(stage, "no-del", "FailedCNIDel", "the agent is away").await?;
        ensure!(failing["type"] == "Warning" && failing["count"].as_u64() >= Some(2), "{failing}");
        Ok(())
    })
    .await?;
    same(events_of(stage, "no-del").await?.len(), 1)?;
    del.open();
    pod.gone().await.map(drop)
}
