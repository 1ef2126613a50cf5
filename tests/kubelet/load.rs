//! Many pods under kubelet: one after another, and deleted as they start.

use belay_lab::prelude::*;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::slow::{watches, watches_exceed};
use crate::stage::{Stage, back_at_baseline, main_status, same};

#[test]
fn only_a_slow_create_makes_belay_watch_the_api_server() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let stage = &Stage::start(node, json!({})).await?;
        scenario!(fifty_pods_start_with_one_read_each(stage))?;
        scenario!(a_create_of_eight_seconds_is_the_only_attempt(stage))
    });
}

async fn fifty_pods_start_with_one_read_each(stage: &Stage<'_>) -> Result<()> {
    let mut quiet = 0;
    let mut excused = 0;
    let mut requests = 0;
    while quiet < 50 {
        let name = format!("pod-{}", quiet + excused);
        let manifest = stage.pod(&name).main(json!({"imagePullPolicy": "Always"}));
        stage.run(manifest).await?.delete().await?;
        let mut seen = stage.cluster.requests_by("belay/")?;
        // Prefetching reads each pod once.
        let mut read = std::collections::HashSet::new();
        seen.retain(|request| !(request["verb"] == "get" && read.insert(request["requestURI"].to_string())));
        if seen.len() == requests {
            quiet += 1;
            continue;
        }
        // On an overloaded machine a call can really take a second. kubelet's own timing has to bear that out.
        (excused, requests) = (excused + 1, seen.len());
        ensure!(slow_calls(stage).await? >= excused, "belay asked although nothing was slow: {:#}", seen[requests - 1]);
        ensure!(excused < 100, "this machine is too slow to show a healthy node");
    }
    println!("50 pods started with no other request from belay; {excused} more did not count, because a call was slow");
    Ok(())
}

/// The creates and pulls that may have taken a second. kubelet's histogram has bounds at 0.49 s and 1.22 s.
async fn slow_calls(stage: &Stage<'_>) -> Result<u64> {
    let metrics = stage.ask_kubelet("/metrics").await?;
    let at_most = |call: &str, bound: &str| {
        let series =
            format!(r#"kubelet_runtime_operations_duration_seconds_bucket{{operation_type="{call}",le="{bound}"#);
        let line = metrics.lines().find(|line| line.starts_with(&series)).with_context(|| format!("no {series}"))?;
        anyhow::Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?)
    };
    ["run_podsandbox", "pull_image"].iter().map(|call| Ok(at_most(call, "+Inf")? - at_most(call, "0.48")?)).sum()
}

/// kubelet sees the sandbox listed as NOTREADY meanwhile, and must not replace it.
async fn a_create_of_eight_seconds_is_the_only_attempt(stage: &Stage<'_>) -> Result<()> {
    let before = watches(&stage.cluster)?;
    let mut add = stage.node.cni.hold_add_of("slow");
    let pod = stage.create(stage.pod("slow").serving("until [ -e /quit ]; do sleep 0.2; done; exit")).await?;
    let id = add.reached().await?.subject;
    tokio::time::sleep(Duration::from_secs(8)).await;
    same(stage.sandboxes_of("slow").await?.len(), 1)?;
    // This also shows that the log would have caught a request for one of the fifty.
    watches_exceed(&stage.cluster, before).await?;
    add.open();
    same(&pod.ready().await?["status"]["phase"], "Running")?;

    // Once kubelet has restarted the container, it has also done the sync that the listing queued. The exec may die
    // with its container, so its answer means nothing.
    let _ = stage.exec(&pod, "touch /quit").await;
    pod.until("restarted", |pod| main_status(pod)["restartCount"] == 1).await?;
    let describe = |sandbox: api::PodSandbox| (sandbox.state(), sandbox.id, sandbox.metadata.map(|it| it.attempt));
    let sandboxes: Vec<_> = stage.sandboxes_of("slow").await?.into_iter().map(describe).collect();
    same(sandboxes, [(api::PodSandboxState::SandboxReady, id, Some(0))])
}

#[test]
fn failing_pods_deleted_as_they_start_never_succeed_and_leave_nothing() {
    const PODS: u32 = 150;
    const AT_ONCE: usize = 8;
    on_node_alone(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let stage = &Stage::start(node, json!({})).await?;
        let lives = stream::iter(0..PODS).map(async |index| {
            let pod = stage.create(stage.pod(&format!("doomed-{index}")).once("exit 1")).await?;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..2000))).await;
            pod.delete().await?;
            pod.gone().await?;
            anyhow::Ok(pod.versions())
        });
        let lives: Vec<Vec<Value>> = lives.buffer_unordered(AT_ONCE).try_collect().await?;

        let exited = |pod: &Value, code: i32| {
            ["state", "lastState"].iter().any(|state| main_status(pod)[state]["terminated"]["exitCode"] == code)
        };
        for pod in lives.iter().flatten() {
            ensure!(pod["status"]["phase"] != "Succeeded" && !exited(pod, 0), "a pod reported success: {pod:#}");
        }
        let ran = lives.iter().filter(|life| life.iter().any(|pod| exited(pod, 1))).count();
        println!("{PODS} pods are gone; {ran} of them had run and reported their failure");
        ensure!(ran > 0, "every pod was deleted before it ran");
        back_at_baseline(&stage.belay).await
    });
}
