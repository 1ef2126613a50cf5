//! A RuntimeClass, and a device plugin's CDI device.

use belay_lab::cluster::{NODE_NAME, serve_device};
use belay_lab::prelude::*;

use crate::stage::{Stage, back_at_baseline, main_status, same};
use crate::streaming::kubectl_on_terminal;

const RESOURCE: &str = "lab.test/noise";

#[test]
fn a_gvisor_pod_and_a_pod_with_a_device_run_beside_an_ordinary_one() {
    on_node(async |node| {
        let stage = Stage::start_with(node, node.launcher().gvisor(), json!({})).await?;
        let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "sandboxed"}, "handler": "gvisor"});
        stage.cluster.post("/apis/node.k8s.io/v1/runtimeclasses", &class).await?;
        side_by_side!(&stage; ordinary, sandboxed, with_a_device)?;
        for pod in stage.cluster.pods.existing() {
            pod.delete().await?;
        }
        back_at_baseline(&stage.belay).await
    });
}

async fn ordinary(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("ordinary")).await?;
    same(stage.exec(&pod, "uname -r").await?, sh("uname -r").await?)
}

async fn sandboxed(stage: &Stage<'_>) -> Result<()> {
    let probes = json!({
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1},
        "livenessProbe": {"exec": {"command": ["true"]}, "timeoutSeconds": 10},
        "resources": {"limits": {"memory": "512Mi"}},
    });
    let script = "dmesg | head -n 1; mkdir /www; echo served >/www/index.html; httpd -p 8080 -h /www";
    let manifest = stage.pod("sandboxed").serving(script).main(probes).spec(json!({"runtimeClassName": "sandboxed"}));
    let pod = stage.run(manifest).await?;
    let log = stage.cluster.kubectl("logs sandboxed").await?;
    ensure!(log.contains("Starting gVisor"), "the log is {log:?}");
    same(stage.cluster.kubectl("exec -i sandboxed -- tr a-z A-Z <<<hello").await?, "HELLO")?;

    let mut terminal = kubectl_on_terminal(stage, "exec -it sandboxed -- sh")?;
    terminal.shows("# ").await?;
    terminal.enter("exit 7")?;
    same(terminal.exit_code().await?, Some(7))?;

    let mut forward = kubectl_on_terminal(stage, "port-forward sandboxed 8080:8080")?;
    forward.shows("Forwarding from").await?;
    same(sh("curl -s http://127.0.0.1:8080/").await?, "served")?;

    eventually(async || {
        let summary: Value = stage.ask_kubelet("/stats/summary").await?.parse()?;
        let pods = summary["pods"].as_array().context("no pods")?;
        let ours = pods.iter().find(|one| one["podRef"]["name"] == "sandboxed").context("it is not in the summary")?;
        let has_memory = |of: &Value| of["memory"]["workingSetBytes"].as_u64() > Some(0);
        ensure!(has_memory(ours) && has_memory(&ours["containers"][0]), "{ours}");
        Ok(())
    })
    .await?;
    same(&main_status(&pod.latest())["restartCount"], 0)
}

async fn with_a_device(stage: &Stage<'_>) -> Result<()> {
    let edits = json!({"deviceNodes": [{"path": "/dev/noise0", "hostPath": "/dev/urandom"}], "env": ["NOISE=0"]});
    let spec = json!({"cdiVersion": "0.6.0", "kind": RESOURCE, "devices": [{"name": "0", "containerEdits": edits}]});
    std::fs::create_dir_all("/var/run/cdi")?;
    std::fs::write("/var/run/cdi/noise.json", spec.to_string())?;
    serve_device(RESOURCE, &format!("{RESOURCE}=0")).await?;
    eventually(async || {
        same(&stage.cluster.get(&format!("/api/v1/nodes/{NODE_NAME}")).await?["status"]["allocatable"][RESOURCE], "1")
    })
    .await?;
    let manifest = stage.pod("device").once("head -c 64 /dev/noise$NOISE | wc -c");
    same(stage.output(manifest.main(json!({"resources": {"limits": {RESOURCE: "1"}}}))).await?.trim(), "64")
}
