//! hack/cluster: a cluster of two nodes, and a shell in which to try it.

use std::ffi::OsString;

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use belay_lab::kubeadm::Cluster;
use belay_lab::node::Node;

/// Runs `command`, or else a shell, and exits with its status.
pub async fn run(command: Vec<OsString>) -> Result<()> {
    let node = Node::here().await?;
    let start = async {
        let cluster = Cluster::boot(&node).await?;
        eprintln!("Running kubeadm init and kubeadm join");
        cluster.set_up().await.map(|()| cluster)
    };
    let cluster = start.await.with_context(|| node.report())?;

    let shell = ["bash", "--norc"].map(OsString::from);
    if command.is_empty() {
        eprintln!(
            "\nBoth nodes are Ready. They have no route out and no DNS, and their registry holds busybox. Try\n\n    \
             kubectl get pods -A -o wide\n    kubectl run hello --image busybox\n    kubectl exec -it hello -- sh\n\n\
             The logs are in $BELAY_NODE/logs. Leaving this shell removes everything.\n"
        );
    }
    let words = if command.is_empty() { &shell[..] } else { &command };
    let _ctrl_c_is_the_commands = signal(SignalKind::interrupt())?;
    let status = Command::new(&words[0])
        .args(&words[1..])
        .env("KUBECONFIG", cluster.kubeconfig())
        .env("KUBECACHEDIR", node.dir.join("kubectl"))
        .env("PS1", r"cluster:\w\$ ")
        .status()
        .await
        .with_context(|| format!("starting {:?}", words[0]))?;
    std::process::exit(status.code().unwrap_or(1))
}
