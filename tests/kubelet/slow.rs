//! Slow creates for pods of the API server, with the test in kubelet's place so that it decides the order of events.

use belay_lab::cluster::{Cluster, Manifest, Pod};
use belay_lab::cri::Call;
use belay_lab::gate::Gate;
use belay_lab::prelude::*;

pub const SOURCE: &str = "kubernetes.io/config.source";

/// A pod that is bound to the node. No kubelet runs it.
pub async fn bound_pod(cluster: &Cluster<'_>, name: &str) -> Result<Pod> {
    cluster.pods.create(&Manifest::new(name, "unused")).await
}

pub struct SlowCreate {
    name: String,
    call: Call<String>,
    add: Gate,
}

impl SlowCreate {
    /// Returns once the plugin hangs.
    pub async fn start(node: &Node, belay: &Daemon, config: &api::PodSandboxConfig) -> Result<Self> {
        let name = config.metadata.as_ref().context("a pod has a name")?.name.clone();
        let mut add = node.cni.hold_add_of(&name);
        let call = belay.run(config);
        add.reached().await?;
        Ok(Self { name, call, add })
    }

    /// The plugin goes on, and the sandbox becomes READY.
    pub async fn succeeds(self, belay: &Daemon) -> Result<String> {
        self.add.open();
        let id = self.call.await.with_context(|| format!("the create of {} was cancelled", self.name))?;
        ensure!(belay.is_ready(&id).await?, "{} is not READY", self.name);
        Ok(id)
    }

    /// The call ends although the plugin still hangs.
    pub async fn aborts(self) -> Result<()> {
        let pod = format!("default/{}", self.name);
        self.call.await.refused(Code::Aborted, &[&pod, "CNI ADD", "pod was deleted"]).map(drop)
    }
}

/// The watches that belay has opened, by the API server's log.
pub fn watches(cluster: &Cluster<'_>) -> Result<usize> {
    Ok(cluster.requests_by("belay/")?.iter().filter(|request| request["verb"] == "watch").count())
}

pub async fn watches_exceed(cluster: &Cluster<'_>, count: usize) -> Result<()> {
    eventually(async || {
        ensure!(watches(cluster)? > count, "belay has opened no new watch");
        Ok(())
    })
    .await
}
