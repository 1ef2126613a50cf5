//! A worker from `kubeadm join` to `kubeadm reset`, under a Service's traffic.

use belay_lab::kubeadm::{CONTROL_PLANE, Cluster, WORKER};
use belay_lab::prelude::*;

#[test]
fn a_worker_is_upgraded_drained_rebooted_and_reset() {
    on_node_alone(async |node| {
        let mut cluster = Cluster::boot(node).await?;
        cluster.set_up().await?;
        start_traffic(&cluster).await?;
        upgrade(&cluster).await.context("upgrade")?;
        reboot(&mut cluster).await.context("reboot")?;
        for machine in [&cluster.worker, &cluster.control_plane] {
            machine.sh("kubeadm reset --force; systemctl stop belay").await?;
            eventually(async || machine.check_census().await).await?;
        }
        Ok(())
    });
}

/// One server on each node, which answers with the node's name, and a client on the control plane's.
async fn start_traffic(cluster: &Cluster) -> Result<()> {
    let labels = json!({"app": "web"});
    let server = json!({
        "name": "web", "image": "busybox", "imagePullPolicy": "IfNotPresent",
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "command": ["sh", "-c", "trap 'exit 0' TERM; echo $NODE >/tmp/index.html; httpd -f -h /tmp & wait"],
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1},
        // As for any Service: kube-proxy hears of a deletion no sooner than kubelet.
        "lifecycle": {"preStop": {"sleep": {"seconds": 10}}},
    });
    let apart = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}]);
    let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [server], "affinity": affinity}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
    cluster
        .apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}))
        .await?;
    cluster.kubectl("expose deployment web --port 80 --cluster-ip 10.96.0.80").await?;

    let requests = "until timeout 5 wget -qO- 10.96.0.80 &>/dev/null; do sleep 0.2; done
        for n in $(seq 5000); do timeout 10 wget -qO- 10.96.0.80 2>&1 || echo failed; sleep 0.2; done";
    let client = json!({"name": "client", "image": "busybox", "command": ["sh", "-c", requests]});
    let spec = json!({"nodeName": CONTROL_PLANE, "containers": [client], "automountServiceAccountToken": false});
    let client = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec});
    eventually(async || cluster.apply(&client).await).await?;
    both_answer(cluster).await
}

/// Waits for a new answer from each node.
async fn both_answer(cluster: &Cluster) -> Result<()> {
    let before = eventually(async || cluster.kubectl("logs client").await).await?.lines().count();
    eventually(async || {
        let log = cluster.kubectl("logs client").await?;
        let new: Vec<_> = log.lines().skip(before).collect();
        ensure!(new.contains(&WORKER) && new.contains(&CONTROL_PLANE), "the answers are {new:?}");
        Ok(())
    })
    .await
}

/// The id of the worker's server, and how often it has restarted.
async fn workers_server(cluster: &Cluster) -> Result<String> {
    let fields = "{.items[*].status.containerStatuses[0]['containerID','restartCount']}";
    cluster
        .kubectl(&format!("get pods -l app=web --field-selector spec.nodeName={WORKER} -o \"jsonpath={fields}\""))
        .await
}

/// Once beneath the running pods, and once with a drain.
async fn upgrade(cluster: &Cluster) -> Result<()> {
    let replace_belay = async || {
        cluster.worker.install_belay().await?;
        cluster.worker.sh("systemctl restart belay").await?;
        eventually(async || cluster.worker.sh("belay pods").await).await
    };
    let server = eventually(async || {
        Some(workers_server(cluster).await?).filter(|server| server.starts_with("belay://")).context("no server")
    })
    .await?;
    replace_belay().await?;
    both_answer(cluster).await?;
    assert_eq!(workers_server(cluster).await?, server);

    cluster.kubectl(&format!("drain {WORKER} --ignore-daemonsets")).await?;
    assert_eq!(workers_server(cluster).await?, "");
    replace_belay().await?;
    cluster.kubectl(&format!("uncordon {WORKER}")).await?;
    both_answer(cluster).await?;
    let log = cluster.kubectl("logs client").await?;
    ensure!(log.lines().all(|line| [WORKER, CONTROL_PLANE].contains(&line)), "a request failed: {log}");
    Ok(())
}

async fn reboot(cluster: &mut Cluster) -> Result<()> {
    cluster.worker.power_off().await?;
    cluster.worker.boot().await?;
    eventually(async || {
        let server = workers_server(cluster).await?;
        server.ends_with(" 1").then_some(()).with_context(|| format!("the server is {server}"))
    })
    .await?;
    both_answer(cluster).await?;
    assert_eq!(cluster.worker.sh("find /var/lib/cni -name '10.*' | wc -l").await?, "1");
    Ok(())
}
