//! What counts as proof of a deletion, and what the watch costs.

use std::fs;
use std::path::PathBuf;

use belay::testing::kube::{Access, Kubeconfig};
use belay_lab::cluster::{Cluster, NODE_NAME, Pod, SERVER};
use belay_lab::daemon::belay_binary;
use belay_lab::prelude::*;

use crate::doubt;
use crate::hooks::only_post_start_is_given_up;
use crate::relay::Relay;
use crate::slow::{SOURCE, SlowCreate, bound_pod, watches, watches_exceed};
use crate::stage::same;

#[derive(Clone, Copy, Debug)]
enum End {
    Graceful,
    Forced,
    Replaced,
    Finished,
}

const ENDS: [End; 4] = [End::Graceful, End::Forced, End::Replaced, End::Finished];

impl End {
    async fn pod(self, cluster: &Cluster<'_>, prefix: &str) -> Result<Pod> {
        bound_pod(cluster, &format!("{prefix}-{self:?}").to_lowercase()).await
    }

    async fn befall(self, cluster: &Cluster<'_>, pod: &Pod) -> Result<()> {
        match self {
            Self::Graceful => pod.delete().await,
            Self::Forced => pod.force_delete().await,
            Self::Replaced => {
                pod.force_delete().await?;
                bound_pod(cluster, &pod.name).await.map(drop)
            }
            Self::Finished => cluster
                .patch(&format!("{}/status", pod.path()), &json!({"status": {"phase": "Failed"}}))
                .await
                .map(drop),
        }
    }
}

#[test]
fn only_proof_cancels_a_slow_create() {
    on_node(async |node| {
        let cluster = &Cluster::start(node).await?;
        scenario!(a_cluster_that_the_node_has_left_proves_nothing(node, cluster))?;
        register_node(cluster, "True").await?;
        scenario!(each_end_aborts_its_own_create_over_one_connection(node, cluster))?;
        scenario!(a_pod_that_ended_before_its_create_is_caught(node, cluster))?;
        scenario!(static_crictl_and_ready_pods_are_left_alone(node, cluster))?;
        scenario!(doctor_checks_the_credential_and_the_name(cluster))?;
        scenario!(kubelets_kubeconfig_is_found_unless_that_is_turned_off(node, cluster))?;
        scenario!(a_proxy_url_is_used(node, cluster))?;
        scenario!(only_post_start_is_given_up(node, cluster))?;
        doubt::cancels_nothing(node, cluster).await
    });
}

/// As kubelet would. The node controller sets `Unknown` for a kubelet that has fallen silent.
async fn register_node(cluster: &Cluster<'_>, ready: &str) -> Result<()> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let status = json!({"nodeInfo": {"bootID": boot_id.trim()}, "conditions": [{"type": "Ready", "status": ready}]});
    cluster.kubectl(&format!("delete node {NODE_NAME} --ignore-not-found")).await?;
    cluster.post("/api/v1/nodes", &json!({"metadata": {"name": NODE_NAME}, "status": status})).await.map(drop)
}

/// The kubeconfig of the old cluster still works, and that cluster has never heard of kubelet's pods.
async fn a_cluster_that_the_node_has_left_proves_nothing(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    for name in ["node-deleted", "node-silent"] {
        if name == "node-silent" {
            register_node(cluster, "Unknown").await?;
        }
        let mut belay = cluster.belay().start().await?;
        let log_start = belay.log().len();
        let create = SlowCreate::start(node, &belay, &pod(name).annotation(SOURCE, "api")).await?;
        eventually(async || same(belay.log()[log_start..].contains("no kubelet reports to this cluster"), true))
            .await?;
        create.succeeds(&belay).await?;
        belay.sweep_clean().await?;
        belay.terminate().await?;
    }
    Ok(())
}

async fn each_end_aborts_its_own_create_over_one_connection(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    let relay = Relay::opened()?;
    let kubeconfig = node.dir.join("relayed.conf");
    cluster.pki.issue_for_node(NODE_NAME).await?.write_kubeconfig(&kubeconfig, &relay.address)?;
    let mut belay = cluster.belay().flag("--kubeconfig", kubeconfig).start().await?;
    assert_eq!(relay.accepted(), 0, "nothing is slow yet");
    let (log_start, before) = (belay.log().len(), watches(cluster)?);

    let bystander = SlowCreate::start(node, &belay, &bound_pod(cluster, "bystander").await?.sandbox_config()).await?;
    let mut doomed = Vec::new();
    for end in ENDS {
        let pod = end.pod(cluster, "during").await?;
        doomed.push((end, SlowCreate::start(node, &belay, &pod.sandbox_config()).await?, pod));
    }
    watches_exceed(cluster, before).await?;
    relay.settles_at(1).await?;
    for (end, create, pod) in doomed {
        end.befall(cluster, &pod).await?;
        create.aborts().await.with_context(|| format!("{end:?}"))?;
    }
    let id = bystander.succeeds(&belay).await?;
    relay.settles_at(0).await?;

    let listed: Vec<String> = belay.list().await?.into_iter().map(|sandbox| sandbox.id).collect();
    assert_eq!(listed, [id], "an aborted create leaves no sandbox");
    assert_eq!(doubt::complaints(&belay.log()[log_start..]), [""; 0]);
    belay.sweep_clean().await?;
    belay.terminate().await
}

/// A kubeconfig as managed clusters have it: a program supplies the token. It has just the rights that the docs ask for.
async fn kubeconfig_with_exec_plugin(node: &Node, cluster: &Cluster<'_>) -> Result<PathBuf> {
    let setup = "create serviceaccount watcher
        kubectl create clusterrole watcher --verb=get,list,watch --resource=pods
        kubectl create clusterrolebinding watcher --clusterrole=watcher --serviceaccount=default:watcher";
    cluster.kubectl(setup).await?;
    let version = "client.authentication.k8s.io/v1";
    let status = json!({"token": cluster.kubectl("create token watcher").await?});
    let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
    let exec =
        json!({"apiVersion": version, "command": "echo", "args": [answer.to_string()], "interactiveMode": "Never"});
    let mut config: Value = serde_json::from_slice(&fs::read(&cluster.node_kubeconfig)?)?;
    config["users"][0]["user"] = json!({"exec": exec});
    let path = node.dir.join("exec.conf");
    fs::write(&path, config.to_string())?;
    Ok(path)
}

/// The Node authorizer and a credential that may get any pod give different answers about a pod that is gone.
async fn a_pod_that_ended_before_its_create_is_caught(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    let by_plugin = kubeconfig_with_exec_plugin(node, cluster).await?;
    for (prefix, kubeconfig) in [("node", &cluster.node_kubeconfig), ("plugin", &by_plugin)] {
        let mut belay = cluster.belay().flag("--kubeconfig", kubeconfig).start().await?;
        let mut pods = Vec::new();
        for end in ENDS {
            let pod = end.pod(cluster, prefix).await?;
            end.befall(cluster, &pod).await?;
            pods.push(pod);
        }
        let _add = node.cni.hold("ADD:after");
        let calls: Vec<_> = pods.iter().map(|pod| (pod, belay.run(&pod.sandbox_config()))).collect();
        for (pod, call) in calls {
            call.await.refused(Code::Aborted, &[&pod.name, "pod was deleted"])?;
        }
        belay.clean().await?;
        belay.terminate().await?;
    }
    Ok(())
}

async fn static_crictl_and_ready_pods_are_left_alone(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    let mut belay = cluster.belay().start().await?;
    let (mirror, namesake) = (bound_pod(cluster, "static").await?, bound_pod(cluster, "crictl").await?);
    let (running, control) = (bound_pod(cluster, "running").await?, bound_pod(cluster, "control").await?);
    let ready = belay.run(&running.sandbox_config()).await?;
    let from_file = SlowCreate::start(node, &belay, &mirror.sandbox_config().annotation(SOURCE, "file")).await?;
    let by_hand =
        SlowCreate::start(node, &belay, &namesake.sandbox_config().with(|pod| pod.annotations.clear())).await?;
    let before = watches(cluster)?;
    let from_api = SlowCreate::start(node, &belay, &control.sandbox_config()).await?;
    watches_exceed(cluster, before).await?;

    // The control goes last, so its abort shows that belay has seen the others go.
    for pod in [&mirror, &namesake, &running, &control] {
        pod.force_delete().await?;
    }
    from_api.aborts().await?;
    from_file.succeeds(&belay).await?;
    by_hand.succeeds(&belay).await?;
    assert!(belay.is_ready(&ready).await?);
    belay.sweep_clean().await?;
    belay.terminate().await
}

/// The node's name is not the host's, so it must come from the credential.
async fn kubelets_kubeconfig_is_found_unless_that_is_turned_off(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    let doctor = async |words: &str| {
        let report = sh(format!("{:?} doctor || true", belay_binary())).await?;
        ensure!(report.contains(words), "{report}");
        Ok(())
    };
    let mut belay = node.belay().await?;
    ensure!(belay.log().contains("deletions are not heard yet"), "the log does not say so");
    doctor("deletions are not heard yet").await?;
    cluster.install_kubeconfig()?;
    doctor("deletions are heard: /etc/kubernetes/kubelet.conf can watch the pods of node node-a").await?;
    let pod = bound_pod(cluster, "found").await?;
    let create = SlowCreate::start(node, &belay, &pod.sandbox_config()).await?;
    pod.delete().await?;
    create.aborts().await?;
    belay.terminate().await?;

    let mut belay = node.launcher().flag("--kubeconfig", "").start().await?;
    doctor("deletions are not heard, since kubeconfig is turned off").await?;
    let before = watches(cluster)?;
    let create = SlowCreate::start(node, &belay, &pod.sandbox_config()).await?;
    // Twice the time after which the watch would have begun.
    tokio::time::sleep(Duration::from_secs(2)).await;
    create.succeeds(&belay).await?;
    assert_eq!(watches(cluster)?, before);
    belay.sweep_clean().await?;
    belay.terminate().await
}

/// Nothing listens at the server's address, so only the proxy leads there.
async fn a_proxy_url_is_used(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    for scheme in ["http", "socks5"] {
        let proxy = Relay::proxy(scheme)?;
        let mut config: Value = serde_json::from_slice(&fs::read(&cluster.node_kubeconfig)?)?;
        config["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:1".into();
        config["clusters"][0]["cluster"]["proxy-url"] = format!("{scheme}://{}", proxy.address).into();
        let kubeconfig = node.dir.join("proxied.conf");
        fs::write(&kubeconfig, config.to_string())?;
        let mut belay = cluster.belay().flag("--kubeconfig", kubeconfig).start().await?;
        let pod = bound_pod(cluster, &format!("by-{scheme}")).await?;
        let create = SlowCreate::start(node, &belay, &pod.sandbox_config()).await?;
        pod.delete().await?;
        create.aborts().await.context(scheme)?;
        belay.terminate().await?;
    }
    Ok(())
}

async fn doctor_checks_the_credential_and_the_name(cluster: &Cluster<'_>) -> Result<()> {
    let refusal = async |kubeconfig: &PathBuf, name: &str| {
        let access = Access { kubeconfig: Kubeconfig::At(kubeconfig.clone()), node_name: Some(name.into()) };
        belay::testing::kube::check(&access).await.err().map(|problem| problem.message).unwrap_or_default()
    };
    assert_eq!(refusal(&cluster.node_kubeconfig, "Node-A").await, "");
    for (kubeconfig, causes) in
        [(&cluster.node_kubeconfig, [SERVER, "403"]), (&cluster.admin_kubeconfig, ["no node", "typo"])]
    {
        let said = refusal(kubeconfig, "typo").await;
        assert!(causes.iter().chain(&["--node-name"]).all(|cause| said.contains(cause)), "{said}");
    }
    Ok(())
}
