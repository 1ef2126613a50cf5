//! A Ready node: the control plane, belay with its watch on, kubelet, and a registry that holds busybox.

use belay_lab::cluster::{Cluster, Kubelet, Manifest, NODE_NAME, Pod, Site, StuckPod, Wait};
use belay_lab::daemon::Launcher;
use belay_lab::prelude::*;
use belay_lab::wait::{stretch, within};

/// Fixed, so that an image has one name on every node.
const REGISTRY: &str = "127.0.0.1:5000";

pub struct Stage<'a> {
    pub node: &'a Node,
    pub cluster: Cluster<'a>,
    pub belay: Daemon,
    pub kubelet: Kubelet,
    pub registry: Registry,
    pub busybox: String,
}

impl<'a> Stage<'a> {
    pub async fn start(node: &'a Node, kubelet_config: Value) -> Result<Self> {
        Self::start_with(node, node.launcher(), kubelet_config).await
    }

    pub async fn start_with(node: &'a Node, launcher: Launcher<'_>, kubelet_config: Value) -> Result<Self> {
        let cluster = Cluster::start(node).await?;
        cluster.install_kubeconfig()?;
        // belay is told nothing of the cluster, as on a node that kubeadm has set up.
        let mut belay = launcher.start().await?;
        let (registry, busybox) = serve_busybox(node).await?;
        belay.pull(&busybox).await?;
        let kubelet = cluster.kubelet(&belay.socket).config(kubelet_config).start(&cluster).await?;
        belay.mark_baseline().await?;
        Ok(Self { node, cluster, belay, kubelet, registry, busybox })
    }

    pub fn pod(&self, name: &str) -> Manifest {
        Manifest::new(name, &self.busybox)
    }

    pub fn site(&self) -> Site<'_> {
        Site { node: self.node, registry: &self.registry }
    }

    pub async fn stuck(&self, wait: Wait, manifest: Manifest) -> Result<StuckPod> {
        StuckPod::at(wait, self.site(), &self.cluster, manifest).await
    }

    pub async fn create(&self, manifest: Manifest) -> Result<Pod> {
        self.cluster.pods.create(&manifest).await
    }

    pub async fn run(&self, manifest: Manifest) -> Result<Pod> {
        self.cluster.pods.run(&manifest).await
    }

    /// Runs a pod that must succeed, and returns its log.
    pub async fn output(&self, manifest: Manifest) -> Result<String> {
        let pod = self.create(manifest).await?;
        let status = &pod.finished().await?["status"];
        let log = pod.log().await;
        ensure!(status["phase"] == "Succeeded", "{} failed after {log:?}: {status}", pod.name);
        log
    }

    /// Runs a script in the pod's container `main`.
    pub async fn exec(&self, pod: &Pod, script: &str) -> Result<String> {
        let id =
            main_status(&pod.latest())["containerID"].as_str().and_then(|id| Some(id.split_once("://")?.1.to_owned()));
        let reply = self.belay.exec_sync(&id.context("main has no id")?, &["sh", "-c", script], 0).await?;
        ensure!(reply.exit_code == 0, "`{script}` failed: {}", String::from_utf8_lossy(&reply.stderr));
        Ok(String::from_utf8_lossy(&reply.stdout).trim().to_owned())
    }

    pub async fn sandboxes_of(&self, name: &str) -> Result<Vec<api::PodSandbox>> {
        let mut sandboxes = self.belay.list().await?;
        sandboxes.retain(|sandbox| sandbox.metadata.as_ref().is_some_and(|metadata| metadata.name == name));
        Ok(sandboxes)
    }

    /// One of kubelet's own HTTP paths.
    pub async fn ask_kubelet(&self, path: &str) -> Result<String> {
        self.cluster.text(&format!("/api/v1/nodes/{NODE_NAME}/proxy{path}")).await
    }
}

pub async fn serve_busybox(node: &Node) -> Result<(Registry, String)> {
    let registry = Registry::start_at(node, REGISTRY).await?;
    let name = registry.push("busybox:1", &Image::busybox()?.build());
    Ok((registry, name))
}

pub fn main_status(pod: &Value) -> &Value {
    let mut statuses = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    statuses.find(|status| status["name"] == "main").unwrap_or(&Value::Null)
}

/// Nothing sweeps for kubelet here. It removes stopped sandboxes once a minute.
pub async fn back_at_baseline(belay: &Daemon) -> Result<()> {
    within(stretch(Duration::from_secs(200)), async || {
        belay.discard_stopped_pulls().await?;
        let census = belay.census().await?.matches(&belay.baseline);
        if census.is_err() {
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        census
    })
    .await
}

/// `assert_eq!` for a scenario that runs beside others, which a panic would cut short.
#[track_caller]
pub fn same<A: PartialEq<B> + std::fmt::Debug, B: std::fmt::Debug>(found: A, expected: B) -> Result<()> {
    ensure!(found == expected, "{}: found {found:#?}, expected {expected:#?}", std::panic::Location::caller());
    Ok(())
}
