//! The kinds of pod that people run.

use std::fs;

use belay_lab::cluster::{ADDRESS, NODE_NAME};
use belay_lab::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::restarts::{a_static_pod_outlives_restarts, unused_images_are_collected};
use crate::stage::{Stage, back_at_baseline, main_status, same};
use crate::streaming::*;

const WEB_SERVER: &str = "mkdir /www; echo served >/www/index.html; httpd -p 8080 -h /www";

#[test]
fn kubelet_runs_every_kind_of_pod() {
    on_node(async |node| {
        let rotation = json!({"containerLogMaxSize": "64Ki", "containerLogMonitorInterval": "3s"});
        let mut stage = Stage::start(node, rotation).await?;
        scenario!(a_static_pod_outlives_restarts(&mut stage))?;
        stage.belay.mark_baseline().await?;

        side_by_side!(&stage;
            plain, init_containers_and_sidecar, probes, lifecycle_hooks, crash_loop, oom_kill, host_network, host_port,
            shared_pid_namespace, user_namespace, volumes, resize_in_place, debug_container, log_rotation, summary,
            kubectl_exec, kubectl_attach, kubectl_port_forward, kubectl_debug_target, kubectl_cp,
        )?;

        for pod in stage.cluster.pods.existing().iter().filter(|pod| !pod.name.ends_with(NODE_NAME)) {
            pod.delete().await?;
        }
        back_at_baseline(&stage.belay).await?;
        scenario!(unused_images_are_collected(&mut stage))
    });
}

async fn fetch(address: &str) -> Result<()> {
    let mut stream = tokio::net::TcpStream::connect(address).await?;
    let mut page = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    bounded("the page", stream.read_to_string(&mut page)).await??;
    ensure!(page.ends_with("served\n"), "{address} answered {page:?}");
    Ok(())
}

pub async fn plain(stage: &Stage<'_>) -> Result<()> {
    let manifest = stage.pod("plain").serving(&format!("echo \"$GREETING from $(hostname)\"; {WEB_SERVER}"));
    let pod = stage.run(manifest.main(json!({"env": [{"name": "GREETING", "value": "grüße"}]}))).await?;
    let address = format!("{}:8080", pod.latest()["status"]["podIP"].as_str().context("the pod has no address")?);
    eventually(async || fetch(&address).await).await?;
    eventually(async || same(stage.cluster.kubectl("logs plain").await?, "grüße from plain")).await?;
    let node = stage.cluster.get(&format!("/api/v1/nodes/{NODE_NAME}")).await?;
    let version = &node["status"]["nodeInfo"]["containerRuntimeVersion"];
    same(version, concat!("belay://", env!("CARGO_PKG_VERSION")))
}

pub async fn init_containers_and_sidecar(stage: &Stage<'_>) -> Result<()> {
    let shared = json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]});
    let mut sidecar = shared.clone();
    sidecar["restartPolicy"] = "Always".into();
    let answer = "trap 'exit 0' TERM; until [ -e /shared/ask ]; do sleep 0.1; done; echo sidecar >>/shared/order; sleep 999 & wait";
    let manifest = stage
        .pod("init")
        .once("touch /shared/ask; until grep -q sidecar /shared/order; do sleep 0.1; done; cat /shared/order")
        .main(shared.clone())
        .spec(json!({"volumes": [{"name": "shared", "emptyDir": {}}]}))
        .add("initContainers", "first", "echo first >>/shared/order", shared.clone())
        .add("initContainers", "sidecar", answer, sidecar)
        .add("initContainers", "second", "echo second >>/shared/order", shared);
    same(stage.output(manifest).await?, "first\nsecond\nsidecar\n")
}

async fn probes(stage: &Stage<'_>) -> Result<()> {
    let probe = |kind: &str, action: Value| json!({kind: action, "periodSeconds": 1, "timeoutSeconds": 60});
    let probes = json!({
        "readinessProbe": probe("httpGet", json!({"port": 8080})),
        "livenessProbe": probe("exec", json!({"command": ["sh", "-c", "touch /probed; test ! -e /sick"]})),
    });
    let pod = stage.run(stage.pod("probes").serving(WEB_SERVER).main(probes)).await?;
    eventually(async || stage.exec(&pod, "test -e /probed").await).await?;
    same(&main_status(&pod.latest())["restartCount"], 0)?;
    stage.exec(&pod, "touch /sick").await?;
    let is_back = |pod: &Value| main_status(pod)["restartCount"] == 1 && main_status(pod)["ready"] == true;
    pod.until("restarted by its probe", is_back).await.map(drop)
}

async fn lifecycle_hooks(stage: &Stage<'_>) -> Result<()> {
    let directory = stage.node.dir.join("hooks");
    let hook = |name| json!({"exec": {"command": ["sh", "-c", format!("echo {name} >>/out/order")]}});
    let manifest = stage
        .pod("hooks")
        .serving("trap 'echo TERM >>/out/order; exit 0' TERM; touch /out/trapped")
        .spec(json!({"volumes": [{"name": "out", "hostPath": {"path": directory, "type": "DirectoryOrCreate"}}]}))
        .main(json!({"volumeMounts": [{"name": "out", "mountPath": "/out"}]}))
        .main(json!({"lifecycle": {"postStart": hook("postStart"), "preStop": hook("preStop")}}));
    let pod = stage.run(manifest).await?;
    eventually(async || Ok(fs::metadata(directory.join("trapped"))?)).await?;
    pod.delete().await?;
    pod.gone().await?;
    same(fs::read_to_string(directory.join("order"))?, "postStart\npreStop\nTERM\n")
}

pub async fn crash_loop(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.create(stage.pod("crash").shell("echo oops >&2; printf why >/dev/termination-log; exit 3")).await?;
    let backs_off = |pod: &Value| main_status(pod)["state"]["waiting"]["reason"] == "CrashLoopBackOff";
    let looping = pod.until("backing off", |pod| backs_off(pod) && main_status(pod)["restartCount"] != 0).await?;
    let last = &main_status(&looping)["lastState"]["terminated"];
    same(json!([last["exitCode"], last["reason"], last["message"]]), json!([3, "Error", "why"]))?;
    eventually(async || same(stage.cluster.kubectl("logs --previous crash").await?, "oops")).await?;
    same(stage.sandboxes_of("crash").await?.len(), 1)
}

async fn oom_kill(stage: &Stage<'_>) -> Result<()> {
    let glutton = stage.pod("oom").once("exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    let pod =
        stage.create(glutton.main(json!({"resources": {"limits": {"memory": "32Mi"}}}))).await?.finished().await?;
    let end = &main_status(&pod)["state"]["terminated"];
    same(json!([end["exitCode"], end["reason"]]), json!([137, "OOMKilled"]))
}

async fn host_network(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("host-network").spec(json!({"hostNetwork": true}))).await?;
    same(stage.exec(&pod, "readlink /proc/self/ns/net").await?, sh("readlink /proc/self/ns/net").await?)?;
    same(&pod.latest()["status"]["podIP"], ADDRESS)?;
    same(stage.sandboxes_of("host-network").await?.len(), 1)
}

async fn host_port(stage: &Stage<'_>) -> Result<()> {
    let ports = json!({"ports": [{"containerPort": 8080, "hostPort": 18080}, {"containerPort": 9090}]});
    stage.run(stage.pod("host-port").serving(WEB_SERVER).main(ports)).await?;
    eventually(async || fetch(&format!("{ADDRESS}:18080")).await).await
}

async fn shared_pid_namespace(stage: &Stage<'_>) -> Result<()> {
    let manifest = stage
        .pod("shared-pid")
        .once("until killall tail 2>/dev/null; do sleep 0.1; done; test $$ != 1 && echo signalled")
        .add("containers", "other", "tail -f /dev/null; true", json!({}))
        .spec(json!({"shareProcessNamespace": true}));
    same(stage.output(manifest).await?, "signalled\n")
}

async fn user_namespace(stage: &Stage<'_>) -> Result<()> {
    let manifest = stage
        .pod("user-namespace")
        .once("touch /data/file /file && stat -c %u /bin/sh /file /data/file && cat /proc/self/uid_map")
        .main(json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}))
        .spec(json!({"hostUsers": false, "volumes": [{"name": "data", "emptyDir": {}}]}));
    let output = stage.output(manifest).await?;
    let words: Vec<&str> = output.split_whitespace().collect();
    ensure!(matches!(words[..], ["0", "0", "0", "0", host, "65536"] if host != "0"), "owners and map: {output}");
    Ok(())
}

async fn volumes(stage: &Stage<'_>) -> Result<()> {
    let object = |field: &str, text| json!({"metadata": {"name": "volumes"}, field: {"key": text}});
    stage.cluster.post("/api/v1/namespaces/default/configmaps", &object("data", "setting\n")).await?;
    stage.cluster.post("/api/v1/namespaces/default/secrets", &object("stringData", "secret\n")).await?;
    let manifest = stage
        .pod("volumes")
        .once("cat /config/key /secret/key /etc/one; ! touch /config/x 2>&- && touch /disk/x /memory/x && stat -fc %T /memory")
        .spec(json!({"volumes": [
            {"name": "config", "configMap": {"name": "volumes"}},
            {"name": "secret", "secret": {"secretName": "volumes"}},
            {"name": "disk", "emptyDir": {}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
        ]}))
        .main(json!({"volumeMounts": [
            {"name": "config", "mountPath": "/config"},
            {"name": "config", "mountPath": "/etc/one", "subPath": "key"},
            {"name": "secret", "mountPath": "/secret"},
            {"name": "disk", "mountPath": "/disk"},
            {"name": "memory", "mountPath": "/memory"},
        ]}));
    same(stage.output(manifest).await?, "setting\nsecret\nsetting\ntmpfs\n")
}

pub async fn resize_in_place(stage: &Stage<'_>) -> Result<()> {
    const LIMITS: &str = "cd /sys/fs/cgroup; cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us \
                          2>/dev/null | cut -d' ' -f1";
    let size =
        |memory, cpu| json!({"limits": {"memory": memory, "cpu": cpu}, "requests": {"memory": "16Mi", "cpu": "10m"}});
    let pod = stage.run(stage.pod("resize").main(json!({"resources": size("64Mi", "500m")}))).await?;
    same(stage.exec(&pod, LIMITS).await?, "67108864\n50000")?;
    let change = json!({"spec": {"containers": [{"name": "main", "resources": size("96Mi", "700m")}]}});
    stage.cluster.patch(&format!("{}/resize", pod.path()), &change).await?;
    let resized = pod.until("resized", |pod| main_status(pod)["resources"] == size("96Mi", "700m")).await?;
    same(&main_status(&resized)["restartCount"], 0)?;
    eventually(async || same(stage.exec(&pod, LIMITS).await?, "100663296\n70000")).await
}

/// What `kubectl debug --target --profile sysadmin` makes, in a pod that was not privileged.
async fn debug_container(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("debugged")).await?;
    let command = ["readlink", "/proc/self/ns/pid"];
    let debugger = json!({"name": "debug", "image": stage.busybox, "command": command, "targetContainerName": "main",
        "securityContext": {"privileged": true}});
    let change = json!({"spec": {"ephemeralContainers": [debugger]}});
    stage.cluster.patch(&format!("{}/ephemeralcontainers", pod.path()), &change).await?;
    let has_run = |pod: &Value| pod["status"]["ephemeralContainerStatuses"][0]["state"]["terminated"].is_object();
    pod.until("debugged", has_run).await?;
    same(stage.cluster.kubectl("logs debugged -c debug").await?, stage.exec(&pod, &command.join(" ")).await?)
}

async fn log_rotation(stage: &Stage<'_>) -> Result<()> {
    let script = "seq 5000; until [ -e /rotated ]; do sleep 0.1; done; seq 5001 5100";
    let pod = stage.run(stage.pod("rotation").serving(script)).await?;
    let in_logs = async |script| sh(format!("cd /var/log/pods/default_rotation_{}/main; {script}", pod.uid)).await;
    eventually(async || in_logs("ls 0.log.* 0.log").await).await?;
    stage.exec(&pod, "touch /rotated").await?;
    eventually(async || same(pod.log().await?.lines().last(), Some("5100"))).await?;
    ensure!(!pod.log().await?.starts_with("1\n"), "the current file holds what was rotated");
    eventually(async || in_logs("zcat -f 0.log.* 0.log | cut -d' ' -f4 | cmp - <(seq 5100)").await).await.map(drop)
}

pub async fn summary(stage: &Stage<'_>) -> Result<()> {
    const MIB: u64 = 1 << 20;
    stage.run(stage.pod("summary").serving("dd if=/dev/urandom of=/scratch bs=1M count=2; echo written")).await?;
    eventually(async || {
        let summary: Value = serde_json::from_str(&stage.ask_kubelet("/stats/summary").await?)?;
        let mut pods = summary["pods"].as_array().into_iter().flatten();
        let pod = pods.find(|pod| pod["podRef"]["name"] == "summary").context("the summary lacks the pod")?;
        for (stats, path, least) in [
            (pod, "/cpu/usageCoreNanoSeconds", 1),
            (pod, "/memory/workingSetBytes", 1),
            (pod, "/ephemeral-storage/usedBytes", 2 * MIB),
            (pod, "/containers/0/cpu/usageCoreNanoSeconds", 1),
            (pod, "/containers/0/memory/workingSetBytes", 1),
            (pod, "/containers/0/rootfs/usedBytes", 2 * MIB),
            (pod, "/containers/0/logs/usedBytes", 1),
            (&summary["node"], "/runtime/imageFs/usedBytes", MIB),
            (&summary["node"], "/runtime/imageFs/capacityBytes", MIB),
        ] {
            ensure!(stats.pointer(path).and_then(Value::as_u64) >= Some(least), "{path} is below {least}: {stats}");
        }
        Ok(())
    })
    .await
}
