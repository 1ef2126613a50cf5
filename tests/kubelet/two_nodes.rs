//! A Deployment on two nodes, under the real scheduler and controller manager.
//!
//! The second node is a throwaway node inside the first, where this same test runs again and plays the other part.

use std::fs::File;
use std::path::{Path, PathBuf};

use belay_lab::cluster::{BRIDGE, KubeletLauncher, NODE_NAME, Pod, SERVER};
use belay_lab::prelude::*;
use belay_lab::process::quote;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};

use crate::stage::{Stage, back_at_baseline, same, serve_busybox};

const FIRST_NODE: &str = "BELAY_FIRST_NODE";
const NAME: &str = "node-b";
const ADDRESS: &str = "10.99.0.2";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const REPLICAS: usize = 6;

#[test]
fn a_rollout_scaled_to_zero_over_a_hung_plugin_leaves_nothing() {
    on_node(async |node| match std::env::var_os(FIRST_NODE) {
        None => be_the_first_node(node).await,
        Some(directory) => be_the_second_node(node, &PathBuf::from(directory)).await,
    });
}

async fn be_the_first_node(node: &Node) -> Result<()> {
    let mut stage = Stage::start(node, json!({})).await?;
    stage.cluster.start_controllers()?;
    let (mut second, mut line) = start_second_node(&stage).await?;
    eventually(async || stage.cluster.node_is_ready(NAME).await).await?;
    line.write_u8(0).await?;
    bounded("the second node's baseline", line.read_u8()).await??;
    stage.belay.mark_baseline().await?;

    let change = async |spec: Value| stage.cluster.patch(&format!("{DEPLOYMENTS}/web"), &json!({"spec": spec})).await;
    stage.cluster.post(DEPLOYMENTS, &deployment(&stage)).await?;
    rolled_out(&stage, "1").await?;

    let mut add = node.cni.hold("ADD:after");
    change(json!({"template": {"metadata": {"labels": {"version": "2"}}}})).await?;
    for _ in 0..REPLICAS / 2 {
        add.reached().await?;
    }
    change(json!({"replicas": 0})).await?;
    no_pod_is_left(&stage).await.context("while the plugin hangs")?;
    same(node.cni.leases(), [])?;

    add.open();
    change(json!({"replicas": REPLICAS})).await?;
    rolled_out(&stage, "2").await?;
    change(json!({"replicas": 0})).await?;
    no_pod_is_left(&stage).await?;

    // The second node's cgroups are part of this census, so it must not end first.
    back_at_baseline(&stage.belay).await?;
    line.write_u8(0).await?;
    // The second node's wait has its own bound, and its error names what is left.
    line.read_u8().await.context("the second node's census failed")?;
    ensure!(bounded("the second node's end", second.wait()).await??.success(), "the second node failed");
    Ok(())
}

/// Each version is spread evenly, and a new one starts whole beside the old.
fn deployment(stage: &Stage<'_>) -> Value {
    let selector = json!({"matchLabels": {"app": "web"}});
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": selector,
        "matchLabelKeys": ["version"],
    });
    let pod = stage.pod("web").spec(json!({"nodeName": null, "topologySpreadConstraints": [spread]}));
    json!({"metadata": {"name": "web"}, "spec": {
        "replicas": REPLICAS,
        "selector": selector,
        "strategy": {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}},
        "template": {"metadata": {"labels": {"app": "web", "version": "1"}}, "spec": pod.0["spec"]},
    }})
}

async fn rolled_out(stage: &Stage<'_>, version: &str) -> Result<()> {
    eventually(async || {
        let pods: Vec<Value> = stage.cluster.pods.existing().iter().map(Pod::latest).collect();
        let serving = pods.iter().filter(|pod| Pod::is_ready(pod) && pod["metadata"]["labels"]["version"] == version);
        let on = |name: &str| serving.clone().filter(|pod| pod["spec"]["nodeName"] == name).count();
        same([pods.len(), on(NODE_NAME), on(NAME)], [REPLICAS, REPLICAS / 2, REPLICAS / 2])
    })
    .await
}

async fn no_pod_is_left(stage: &Stage<'_>) -> Result<()> {
    let names = || stage.cluster.pods.existing().into_iter().map(|pod| pod.name).collect::<Vec<_>>();
    eventually(async || same(names(), [""; 0])).await
}

/// Returns the node's process, and a line on which each side sends a byte when the other may go on.
async fn start_second_node(stage: &Stage<'_>) -> Result<(Child, UnixStream)> {
    let directory = &stage.node.dir;
    stage.cluster.pki.issue_for_node(NAME).await?.write_kubeconfig(&directory.join("second.conf"), SERVER)?;
    std::fs::copy(stage.cluster.pki.authority(), directory.join("ca.crt"))?;
    let listener = UnixListener::bind(directory.join("second.sock"))?;
    let log = File::create(stage.node.log_path("second-node"))?;
    let test = std::thread::current().name().context("a test's thread bears its name")?.to_owned();
    // The second node cannot see the first one's processes, so it is handed the network namespace.
    let child = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/hack/in-node"))
        .arg(std::env::current_exe()?)
        .args(["--exact", &test, "--nocapture"])
        .env(FIRST_NODE, directory)
        .stdin(File::open("/proc/self/ns/net")?)
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;
    Ok((child, bounded("the second node", listener.accept()).await??.0))
}

async fn be_the_second_node(node: &Node, first: &Path) -> Result<()> {
    let first_net = quote(&format!("/proc/{}/fd/0", std::process::id()));
    sh(format!(
        "ip link add eth0 type veth peer name {NAME} netns {first_net}
         nsenter --net={first_net} ip link set {NAME} master {BRIDGE} up
         ip addr add {ADDRESS}/24 dev eth0
         ip link set eth0 up"
    ))
    .await?;
    node.cni.install(&Network::bridge("lab", "10.89.0.0/16").gated())?;
    let kubeconfig = first.join("second.conf");
    let mut belay = node.launcher().flag("--kubeconfig", &kubeconfig).flag("--node-name", NAME).start().await?;
    belay.pull(&serve_busybox(node).await?.1).await?;
    let _kubelet =
        KubeletLauncher::new(node, &belay.socket, NAME, ADDRESS, &kubeconfig, &first.join("ca.crt")).spawn()?;

    let mut line = UnixStream::connect(first.join("second.sock")).await?;
    line.read_u8().await?;
    belay.mark_baseline().await?;
    line.write_u8(0).await?;
    line.read_u8().await?;
    back_at_baseline(&belay).await?;
    Ok(line.write_u8(0).await?)
}
