//! A deleted pod leaves whatever its CNI plugins do, and its DEL is made when they work again.

use std::fs;

use belay_lab::cluster::{DelFault, NODE_NAME, Pod};
use belay_lab::prelude::*;

use crate::stage::{Stage, same};

fn network() -> Network {
    Network::bridge("lab", "10.88.0.0/16").gated()
}

#[test]
fn a_deleted_pod_leaves_and_its_del_is_made_later() {
    on_node(async |node| {
        node.cni.install(&network())?;
        // With this hold, a pod goes only if it has none.
        let launcher = node.launcher().flag("--cni-del-timeout", "4").del_hold("1h");
        let mut stage = Stage::start_with(node, launcher, json!({})).await?;
        stage.cluster.start_controllers()?;
        scenario!(a_plugin_has_been_uninstalled(&stage))?;
        scenario!(a_daemon_set_removes_its_own_plugin(&stage))?;
        side_by_side!(&stage; the_add_never_succeeded, the_del_hangs)?;
        *stage.belay.command.last_mut().context("no flag")? = "2".into();
        stage.belay.crash().await?;
        scenario!(the_del_keeps_failing(&stage))?;
        same((node.cni.leases(), node.cni.pending_dels()), (vec![], vec![]))
    });
}

async fn leaves(stage: &Stage<'_>, fault: DelFault, name: &str) -> Result<impl Sized> {
    let faulty = fault.set_up(&stage.node.cni, &network(), &stage.cluster, &stage.pod(name)).await?;
    faulty.pod.delete().await?;
    faulty.pod.gone().await?;
    let listed = stage.belay.tool("pods").await?;
    ensure!(listed.lines().any(|line| line.contains(name) && line.contains("del-deferred")), "{listed}");
    same(stage.node.cni.has_lease_for(name), fault != DelFault::Uninstalled)?;
    Ok(faulty)
}

async fn a_plugin_has_been_uninstalled(stage: &Stage<'_>) -> Result<()> {
    leaves(stage, DelFault::Uninstalled, "uninstalled").await?;
    stage.node.cni.add_plugin(network(), DelFault::UNINSTALLED)?;
    stage.belay.no_deferred_del_is_left().await
}

async fn the_add_never_succeeded(stage: &Stage<'_>) -> Result<()> {
    drop(leaves(stage, DelFault::NeverAdded, "never-added").await?);
    stage.belay.no_deferred_del_is_left().await
}

async fn the_del_hangs(stage: &Stage<'_>) -> Result<()> {
    drop(leaves(stage, DelFault::Hangs, "hangs").await?);
    stage.belay.no_deferred_del_is_left().await
}

async fn the_del_keeps_failing(stage: &Stage<'_>) -> Result<()> {
    let fault = leaves(stage, DelFault::Fails, "fails").await?;
    eventually(async || {
        let described = stage.cluster.kubectl(&format!("describe node {NODE_NAME}")).await?;
        let words = ["Warning", "DeferredCNIDel", "default/fails", "address 10.88.0.", "the agent is away"];
        ensure!(described.lines().any(|line| words.iter().all(|word| line.contains(word))), "{described}");
        Ok(())
    })
    .await?;
    drop(fault);
    stage.belay.no_deferred_del_is_left().await
}

/// The first pod starts with the plugin in the chain, as after a reboot. Only its successor can put the plugin back.
async fn a_daemon_set_removes_its_own_plugin(stage: &Stage<'_>) -> Result<()> {
    let cni = &stage.node.cni;
    let with_plugin = cni.add_plugin(network(), "agent")?;
    cni.install(&with_plugin)?;
    fs::write(cni.conf_dir.join("with"), cni.render(&with_plugin).to_string())?;
    fs::write(cni.conf_dir.join("without"), cni.render(&network()).to_string())?;
    let script = "
        use() { cp /conf/$1 /conf/new && mv /conf/new /conf/10-lab.conflist; }
        trap 'use without; rm /plugins/agent; exit 0' TERM
        ln -sf gated-portmap /plugins/agent; use with; touch /ready
        sleep 86400 & wait";
    let probe = json!({"readinessProbe": {"exec": {"command": ["test", "-e", "/ready"]}, "periodSeconds": 1}});
    let pod = stage.pod("agent").shell(script).main(probe);
    let mut spec = pod.host_path("conf", &cni.conf_dir).host_path("plugins", &cni.bin_dir).0["spec"].take();
    spec.as_object_mut().context("no spec")?.remove("nodeName");
    let labels = json!({"app": "agent"});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let set =
        json!({"metadata": {"name": "agent"}, "spec": {"selector": {"matchLabels": labels}, "template": template}});
    stage.cluster.post("/apis/apps/v1/namespaces/default/daemonsets", &set).await?;
    let other_than = async |uid: &str| -> Result<Pod> {
        let is_meant = |pod: &Pod| pod.name.starts_with("agent-") && pod.uid != uid;
        let pod =
            eventually(async || stage.cluster.pods.existing().into_iter().find(is_meant).context("no pod")).await?;
        pod.ready().await.map(|_| pod)
    };

    let first = other_than("").await?;
    stage.cluster.kubectl("rollout restart daemonset agent").await?;
    let second = other_than(&first.uid).await?;
    first.gone().await?;
    let log = stage.belay.log();
    ensure!(log.lines().any(|line| line.contains(&first.name) && line.contains("deferred its CNI DEL")), "no deferral");
    stage.belay.no_deferred_del_is_left().await?;
    stage.cluster.kubectl("delete daemonset agent").await?;
    second.gone().await.map(drop)
}

#[test]
#[ignore = "needs multus on PATH"]
fn under_multus_a_pod_leaves_and_no_address_leaks() {
    on_node(async |node| {
        let stage = &Stage::start_with(node, node.launcher().del_hold("1h"), json!({})).await?;
        let program = belay_lab::process::which("multus").context("multus is not on PATH")?;
        std::os::unix::fs::symlink(program, node.cni.bin_dir.join("multus"))?;
        let delegates = [node.cni.render(&network())];
        let multus = json!({"type": "multus", "kubeconfig": stage.cluster.admin_kubeconfig, "delegates": delegates});
        node.cni
            .install(&Network(json!({"cniVersion": "1.0.0", "name": "multus-cni-network", "plugins": [multus]})))?;
        scenario!(a_second_networks_master_is_missing(stage))?;
        scenario!(multus_has_been_uninstalled(stage))
    });
}

async fn a_second_networks_master_is_missing(stage: &Stage<'_>) -> Result<()> {
    const GROUP: &str = "k8s.cni.cncf.io";
    const PLURAL: &str = "network-attachment-definitions";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "metadata": {"name": format!("{PLURAL}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"plural": PLURAL, "kind": "NetworkAttachmentDefinition"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    stage.cluster.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await?;
    let ipam = json!({"type": "host-local", "subnet": "10.77.0.0/24", "dataDir": stage.node.cni.lease_dir});
    let macvlan =
        json!({"cniVersion": "1.0.0", "name": "second", "type": "macvlan", "master": "missing0", "ipam": ipam});
    let second = json!({
        "apiVersion": format!("{GROUP}/v1"),
        "kind": "NetworkAttachmentDefinition",
        "metadata": {"name": "second"},
        "spec": {"config": macvlan.to_string()},
    });
    let path = format!("/apis/{GROUP}/v1/namespaces/default/{PLURAL}");
    eventually(async || stage.cluster.post(&path, &second).await).await?;

    let mut manifest = stage.pod("two-networks");
    manifest.0["metadata"]["annotations"] = json!({"k8s.v1.cni.cncf.io/networks": "second"});
    let pod = stage.create(manifest).await?;
    let has_failed = |line: &str| line.contains("CNI DEL (multus)") && line.contains("Link not found");
    eventually(async || stage.belay.log().lines().any(has_failed).then_some(()).context("no DEL has failed")).await?;
    pod.delete().await?;
    pod.gone().await?;
    stage.belay.no_deferred_del_is_left().await?;
    same((stage.node.cni.leases(), stage.node.cni.pending_dels()), (vec![], vec![]))
}

async fn multus_has_been_uninstalled(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.run(stage.pod("one-network")).await?;
    same(stage.node.cni.leases().len(), 1)?;
    stage.node.cni.install(&network())?;
    stage.node.cni.remove_plugin("multus")?;
    pod.delete().await?;
    pod.gone().await?;
    let explained: Value = stage.belay.tool("explain one-network -o json").await?.parse()?;
    same(&explained["mayHaveLeaked"], &json!(["any rules, routes or records of multus"]))?;
    same(stage.node.cni.leases(), [])
}
