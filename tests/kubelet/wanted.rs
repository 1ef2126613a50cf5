//! What belay infers about kubelet harms no wanted pod, and changes no graceful end.

use std::fs;

use belay_lab::cluster::{Pod, Wait};
use belay_lab::prelude::*;

use crate::stage::{Stage, main_status, same};

#[test]
fn no_guess_harms_a_pod() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        side_by_side!(&Stage::start(node, json!({})).await?;
            a_restarted_sidecar_outlasts_the_app,
            the_deletions_grace_period_counts,
            a_pod_that_is_restored_with_its_uid_runs,
            a_cleaner_of_log_directories_aborts_nothing,
        )
    });
}

async fn a_restarted_sidecar_outlasts_the_app(stage: &Stage<'_>) -> Result<()> {
    let notes = stage.node.dir.join("notes");
    fs::create_dir(&notes)?;
    let script = "cd /notes
        if [ ! -e crash ]; then until [ -e crash ]; do sleep 0.1; done; exit 1; fi
        trap 'echo sidecar >>order; exit 0' TERM; touch trapped; sleep 86400 & wait";
    let hook = "cd /notes; [ -e crash ] || exit 0; until [ -e trapped ]; do sleep 0.1; done; touch hooked; sleep 86400";
    let sidecar = json!({
        "restartPolicy": "Always",
        "lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", hook]}}},
        "volumeMounts": [{"name": "notes", "mountPath": "/notes"}],
    });
    let manifest = (stage.pod("meshed").host_path("notes", &notes))
        .serving("trap 'sleep 2; echo app >>/notes/order; exit 0' TERM")
        .add("initContainers", "sidecar", script, sidecar);
    let pod = stage.run(manifest).await?;
    fs::write(notes.join("crash"), "")?;
    eventually(async || Ok(notes.join("hooked").metadata()?)).await?;
    pod.delete().await?;
    pod.gone().await?;
    same(fs::read_to_string(notes.join("order"))?, "app\nsidecar\n")
}

/// The container ignores SIGTERM, and the spec's grace period is longer than any wait of this test.
async fn the_deletions_grace_period_counts(stage: &Stage<'_>) -> Result<()> {
    let manifest = stage.pod("hurried").shell("sleep 86400 & wait").spec(json!({"terminationGracePeriodSeconds": 600}));
    let stuck = stage.stuck(Wait::PostStart, manifest).await?;
    stage.cluster.kubectl("delete pod hurried --grace-period=1 --wait=false").await?;
    stuck.pod.gone().await?;
    same(&main_status(&stuck.pod.latest())["state"]["terminated"]["exitCode"], 137)
}

async fn a_pod_that_is_restored_with_its_uid_runs(stage: &Stage<'_>) -> Result<()> {
    let etcd = async |verb: &str, request: &Value| {
        let answer = sh(format!("curl -fsS --noproxy '*' http://127.0.0.1:2379/v3/kv/{verb} -d '{request}'")).await?;
        anyhow::Ok(serde_json::from_str::<Value>(&answer)?)
    };
    let stuck = stage.stuck(Wait::Add, stage.pod("restored")).await?;
    let pod = stuck.pod.clone();
    let key = sh("printf /registry/pods/default/restored | base64").await?;
    let backup = etcd("range", &json!({"key": key})).await?["kvs"][0]["value"].take();
    stuck.delete().await?;

    // Its start is slow again, so that belay asks about it.
    let mut add = stage.node.cni.hold_add_of("restored");
    etcd("put", &json!({"key": key, "value": backup})).await?;
    ensure!(add.reached().await?.cni_args().contains(&pod.uid), "it has another UID");
    control_is_aborted(stage, "after-restore").await?;
    add.open();
    pod.ready().await?;
    same(aborts_of(stage, &pod), 1)
}

async fn a_cleaner_of_log_directories_aborts_nothing(stage: &Stage<'_>) -> Result<()> {
    let mut held = Vec::new();
    for wait in [Wait::Add, Wait::Pull] {
        let stuck = stage.stuck(wait, stage.pod(wait.name())).await?;
        sh(format!("rmdir /var/log/pods/*_{}", stuck.pod.uid)).await?;
        held.push(stuck);
    }
    control_is_aborted(stage, "after-cleaner").await?;
    for stuck in held {
        drop(stuck.hold);
        stuck.pod.ready().await?;
        same(aborts_of(stage, &stuck.pod), 0)?;
    }
    Ok(())
}

/// Returns once belay has had the time to abort any call that began earlier.
async fn control_is_aborted(stage: &Stage<'_>, name: &str) -> Result<()> {
    stage.stuck(Wait::Add, stage.pod(name)).await?.delete().await.map(drop)
}

fn aborts_of(stage: &Stage<'_>, pod: &Pod) -> usize {
    stage.belay.log().matches(&format!("default/{} aborted", pod.name)).count()
}
