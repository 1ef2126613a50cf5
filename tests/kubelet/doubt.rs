//! Each way for the watch to fail: it cancels nothing, delays nothing, is reported once, and mends by itself.

use std::fs;
use std::path::{Path, PathBuf};

use belay_lab::cluster::{Cluster, NODE_NAME, Pod, SERVER};
use belay_lab::prelude::*;

use crate::relay::Relay;
use crate::slow::{SlowCreate, bound_pod, watches, watches_exceed};

pub async fn cancels_nothing(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    let lab = &Lab { node, cluster };
    scenario!(unreachable_server(lab))?;
    scenario!(forbidden(lab))?;
    scenario!(expired_then_rotated_certificate(lab))?;
    scenario!(kubeconfig_not_there_yet(lab))?;
    scenario!(damaged_kubeconfig(lab))?;
    scenario!(dropped_watch_and_rotation(lab))?;
    scenario!(wrong_node_name(lab))?;
    scenario!(another_machines_name_and_credential(lab))
}

async fn unreachable_server(lab: &Lab<'_>) -> Result<()> {
    let relay = Relay::shut()?;
    lab.cluster.pki.issue_for_node(NODE_NAME).await?.write_kubeconfig(&lab.kubeconfig(), &relay.address)?;
    let trial = lab.trial("unreachable", &lab.kubeconfig(), NODE_NAME).await?;
    trial.mends(&[&relay.address, "Connection refused"], async || relay.open()).await
}

async fn forbidden(lab: &Lab<'_>) -> Result<()> {
    lab.cluster.pki.issue("/CN=stranger").await?.write_kubeconfig(&lab.kubeconfig(), SERVER)?;
    lab.cluster.kubectl("create clusterrole see-pods --verb=list,watch --resource=pods").await?;
    let grant =
        async || lab.cluster.kubectl("create clusterrolebinding see-pods --clusterrole=see-pods --user=stranger").await;
    let trial = lab.trial("forbidden", &lab.kubeconfig(), NODE_NAME).await?;
    trial.mends(&["403 Forbidden", "stranger"], async || grant().await.map(drop)).await?;

    // With those rights alone, a pod on another node looks the same as one that is gone.
    let trial = lab.trial("half-forbidden", &lab.kubeconfig(), "typo").await?;
    trial.lasts(&["cannot tell", "system:node:typo"]).await
}

async fn expired_then_rotated_certificate(lab: &Lab<'_>) -> Result<()> {
    let pki = &lab.cluster.pki;
    let expired = pki.issue_expired_for_node(NODE_NAME).await?;
    let fresh = pki.issue_for_node(NODE_NAME).await?;
    expired.write_kubeconfig(&lab.kubeconfig(), SERVER)?;
    let trial = lab.trial("expired", &lab.kubeconfig(), NODE_NAME).await?;
    trial.mends(&["401 Unauthorized", "expired"], async || expired.rotate_to(&fresh)).await
}

async fn kubeconfig_not_there_yet(lab: &Lab<'_>) -> Result<()> {
    let later = lab.node.dir.join("later.conf");
    let trial = lab.trial("missing", &later, NODE_NAME).await?;
    trial.mends(&["later.conf", "No such file"], async || lab.put_good_kubeconfig(&later).await).await
}

async fn damaged_kubeconfig(lab: &Lab<'_>) -> Result<()> {
    fs::write(lab.kubeconfig(), "users:\n- name: lab\n  user:\n    token: hunter2\n   oops: [\n")?;
    let trial = lab.trial("damaged", &lab.kubeconfig(), NODE_NAME).await?;
    trial.mends(&["doubt.conf", "line 5"], async || lab.put_good_kubeconfig(&lab.kubeconfig()).await).await?;
    ensure!(!fs::read_to_string(lab.node.log_path("belay"))?.contains("hunter2"), "the token is in the log");
    Ok(())
}

async fn dropped_watch_and_rotation(lab: &Lab<'_>) -> Result<()> {
    let relay = Relay::opened()?;
    let pki = &lab.cluster.pki;
    let (first, second) = (pki.issue_for_node(NODE_NAME).await?, pki.issue_for_node(NODE_NAME).await?);
    first.write_kubeconfig(&lab.kubeconfig(), &relay.address)?;
    let before = watches(lab.cluster)?;
    let trial = lab.trial("dropped", &lab.kubeconfig(), NODE_NAME).await?;
    watches_exceed(lab.cluster, before).await?;
    // The log is written when a request arrives. An event that belay acts on shows that the watch is open.
    let control = bound_pod(lab.cluster, "dropped-control").await?;
    let create = SlowCreate::start(lab.node, &trial.belay, &control.sandbox_config()).await?;
    control.delete().await?;
    create.aborts().await?;

    let credential = || {
        let last = lab.cluster.requests_by("belay/")?.pop().context("belay has asked")?;
        anyhow::Ok(last["user"]["extra"]["authentication.kubernetes.io/credential-id"][0].clone())
    };
    let old = credential()?;
    first.rotate_to(&second)?;
    relay.cut();
    trial.mends(&["the watch was dropped"], async || Ok(())).await?;
    assert_ne!(credential()?, old, "the new watch uses the rotated certificate");
    Ok(())
}

async fn wrong_node_name(lab: &Lab<'_>) -> Result<()> {
    let trial = lab.trial("wrong-name", &lab.cluster.node_kubeconfig, "typo").await?;
    trial.lasts(&["403 Forbidden", "typo", "--node-name"]).await?;
    // This credential may ask about any node, and is told that there are no pods.
    let trial = lab.trial("wrong-name-admin", &lab.cluster.admin_kubeconfig, "typo").await?;
    trial.lasts(&[NODE_NAME, "typo", "--node-name"]).await
}

async fn another_machines_name_and_credential(lab: &Lab<'_>) -> Result<()> {
    let twin = json!({"metadata": {"name": "twin"}, "status": {"nodeInfo": {"bootID": "another"}}});
    lab.cluster.post("/api/v1/nodes", &twin).await?;
    lab.cluster.pki.issue_for_node("twin").await?.write_kubeconfig(&lab.kubeconfig(), SERVER)?;
    lab.trial("twin", &lab.kubeconfig(), "twin").await?.lasts(&["twin", "another boot id"]).await
}

struct Lab<'a> {
    node: &'a Node,
    cluster: &'a Cluster<'a>,
}

impl Lab<'_> {
    fn kubeconfig(&self) -> PathBuf {
        self.node.dir.join("doubt.conf")
    }

    async fn put_good_kubeconfig(&self, path: &Path) -> Result<()> {
        self.cluster.pki.issue_for_node(NODE_NAME).await?.write_kubeconfig(path, SERVER)
    }

    async fn trial(&self, name: &str, kubeconfig: &Path, node_name: &str) -> Result<Trial> {
        let launcher = self.cluster.belay().flag("--kubeconfig", kubeconfig).flag("--node-name", node_name);
        let belay = launcher.start().await?;
        let log_start = belay.log().len();
        let survivor = bound_pod(self.cluster, &format!("{name}-survivor")).await?;
        let other = bound_pod(self.cluster, &format!("{name}-other")).await?;
        let quick = bound_pod(self.cluster, &format!("{name}-quick")).await?;
        let survivor = SlowCreate::start(self.node, &belay, &survivor.sandbox_config()).await?;
        let other_create = SlowCreate::start(self.node, &belay, &other.sandbox_config()).await?;
        Ok(Trial { belay, log_start, survivor: Some(survivor), other, other_create: Some(other_create), quick })
    }
}

/// A belay whose watch has a fault, with two creates hanging.
struct Trial {
    belay: Daemon,
    log_start: usize,
    survivor: Option<SlowCreate>,
    other: Pod,
    other_create: Option<SlowCreate>,
    quick: Pod,
}

impl Trial {
    /// For a fault that only a restart with other flags can mend.
    async fn lasts(mut self, cause: &[&str]) -> Result<()> {
        self.creates_go_on(cause).await?;
        self.other_create.take().context("it hangs")?.succeeds(&self.belay).await?;
        self.end().await
    }

    /// A deletion that the fault hid is found after the repair.
    async fn mends(mut self, cause: &[&str], repair: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
        self.creates_go_on(cause).await?;
        self.other.delete().await?;
        repair().await?;
        self.other_create.take().context("it hangs")?.aborts().await?;
        self.end().await
    }

    async fn creates_go_on(&mut self, cause: &[&str]) -> Result<()> {
        let said = eventually(async || self.complaints().pop().context("belay has reported nothing")).await?;
        ensure!(cause.iter().all(|words| said.contains(words)), "the report does not name {cause:?}: {said}");
        self.belay.run(&self.quick.sandbox_config()).await?;
        // Room for two more tries, none of which may cancel or be reported.
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.survivor.take().context("it hangs")?.succeeds(&self.belay).await.map(drop)
    }

    async fn end(mut self) -> Result<()> {
        let said = self.complaints();
        ensure!(said.len() == 1, "one fault was reported {} times: {said:#?}", said.len());
        self.belay.sweep_clean().await?;
        self.belay.terminate().await
    }

    fn complaints(&self) -> Vec<String> {
        complaints(&self.belay.log()[self.log_start..])
    }
}

pub fn complaints(log: &str) -> Vec<String> {
    log.lines().filter(|line| line.contains("the deletion watch is not working")).map(str::to_owned).collect()
}
