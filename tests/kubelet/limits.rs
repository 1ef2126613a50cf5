//! What the docs say that kubelet does when something is wrong. Most of the time goes to kubelet's own timers.

use belay_lab::cluster::{NODE_NAME, Wait};
use belay_lab::daemon::belay_binary;
use belay_lab::prelude::*;
use belay_lab::wait::{stretch, within};

use crate::stage::{Stage, same};

/// kubelet collects garbage once a minute.
const TWO_COLLECTIONS: Duration = Duration::from_secs(130);

#[test]
#[ignore = "takes minutes; docs/development/testing.md has the command"]
fn kubelet_does_what_the_docs_say_when_something_is_wrong() {
    on_node(async |node| {
        let mut stage = Stage::start(node, json!({"serializeImagePulls": true})).await?;
        scenario!(a_pod_queued_behind_a_pull_stays_terminating(&stage, "serial"))?;
        stage.kubelet.restart(json!({"serializeImagePulls": false, "maxParallelImagePulls": 1})).await?;
        scenario!(a_pod_queued_behind_a_pull_stays_terminating(&stage, "limited"))?;
        scenario!(an_abandoned_del_lets_the_deletion_finish(&stage))?;
        scenario!(without_a_cni_config_only_host_network_pods_start(&stage))?;
        scenario!(a_damaged_sandbox_is_removed(&mut stage))?;
        scenario!(an_evicted_pods_hung_create_is_stopped(&mut stage))
    });
}

async fn a_pod_queued_behind_a_pull_stays_terminating(stage: &Stage<'_>, name: &str) -> Result<()> {
    let first = stage.stuck(Wait::Pull, stage.pod(&format!("{name}-first"))).await?;
    let queued = stage.create(stage.pod(name).main(json!({"imagePullPolicy": "Always"}))).await?;
    eventually(async || stage.cluster.kubectl(&format!("events --for pod/{name} | grep Pulling")).await).await?;
    queued.delete().await?;
    // A whole life of another pod shows that kubelet has had time to act.
    let bystander = stage.run(stage.pod("bystander")).await?;
    bystander.delete().await?;
    bystander.gone().await?;
    ensure!(queued.is_terminating(), "the queued pod has gone");
    first.delete().await?;
    queued.gone().await.map(drop)
}

async fn an_abandoned_del_lets_the_deletion_finish(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("stuck")).await?;
    let mut del = stage.node.cni.fail("DEL:before", "the agent is away");
    pod.delete().await?;
    del.reached().await?;
    del.reached().await?;
    ensure!(pod.is_terminating(), "the pod has gone although its DEL fails");
    sh(format!("{:?} abandon stuck --yes", belay_binary())).await?;
    pod.gone().await.map(drop)
}

async fn without_a_cni_config_only_host_network_pods_start(stage: &Stage<'_>) -> Result<()> {
    std::fs::remove_file(stage.node.cni.conf_file())?;
    let cause = eventually(async || stage.cluster.node_is_ready(NODE_NAME).await.err().context("it is Ready")).await?;
    ensure!(cause.to_string().contains("NetworkPluginNotReady"), "{cause}");
    let waiting = stage.create(stage.pod("waiting")).await?;
    stage.run(stage.pod("installer").spec(json!({"hostNetwork": true}))).await?;
    same(stage.sandboxes_of("waiting").await?.len(), 0)?;
    stage.node.cni.install(&Network::default())?;
    waiting.ready().await.map(drop)
}

async fn a_damaged_sandbox_is_removed(stage: &mut Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("damaged")).await?;
    let id = stage.sandboxes_of("damaged").await?.remove(0).id;
    stage.belay.kill().await?;
    std::fs::write(stage.belay.root.join(format!("pods/{id}.jsonl")), "damaged")?;
    stage.belay.start().await?;
    same(stage.belay.status(&id).await?.metadata.unwrap_or_default().namespace, "belay-damaged")?;
    eventually(async || same(stage.sandboxes_of("damaged").await?.len(), 1)).await?;
    pod.delete().await?;
    within(stretch(TWO_COLLECTIONS), async || stage.belay.status(&id).await.refused(Code::NotFound, &[]))
        .await
        .map(drop)
}

/// Under memory pressure kubelet still admits a pod that has a request, and then evicts it.
async fn an_evicted_pods_hung_create_is_stopped(stage: &mut Stage<'_>) -> Result<()> {
    for pod in stage.cluster.pods.existing() {
        pod.delete().await?;
        pod.gone().await?;
    }
    let pressure = json!({
        "evictionSoft": {"memory.available": "1Ei"},
        "evictionSoftGracePeriod": {"memory.available": "1s"},
    });
    stage.kubelet.restart(pressure).await?;
    let mut add = stage.node.cni.hold_add_of("evicted");
    let mut pod = stage.create(stage.pod("evicted").main(json!({"resources": {"requests": {"cpu": "10m"}}}))).await?;
    let id = add.reached().await?.subject;
    pod.time_limit = stretch(TWO_COLLECTIONS);
    same(&pod.finished().await?["status"]["reason"], "Evicted")?;
    let ended = |line: &str| line.contains(&id) && line.contains("aborted during CNI ADD");
    let log = stage.belay.log();
    let cause = log.lines().find(|line| ended(line)).context("the create has not ended")?;
    ensure!(cause.contains("stopped by StopPodSandbox"), "{cause}");
    Ok(())
}
