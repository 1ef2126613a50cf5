//! A runtime on its node, with what kubelet would do around it.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;

use crate::runtimes::Runtime;
use belay_lab::api::{PodSandbox, PodSandboxConfig, PodSandboxFilter};
use belay_lab::census::{Census, Kind};
use belay_lab::cgroup;
use belay_lab::cni::Network;
use belay_lab::cri::Cri;
use belay_lab::daemon::{Daemon, Launcher};
use belay_lab::node::Node;
use belay_lab::request::{container, pod};

const UID: &str = "io.kubernetes.pod.uid";

pub struct Stage<'a> {
    pub node: &'a Node,
    pub runtime: Runtime,
    pub daemon: Daemon,
    pub client: Client,
}

impl<'a> Stage<'a> {
    /// One pod lives and dies before the baseline is taken, so what a runtime sets up on first use is no leak.
    pub async fn set(node: &'a Node, runtime: Runtime, network: &Network) -> Result<Self> {
        Self::set_with(node, runtime, runtime.launcher(node).await?, network).await
    }

    pub async fn set_with(node: &'a Node, runtime: Runtime, launcher: Launcher<'_>, network: &Network) -> Result<Self> {
        node.cni.install(network)?;
        let mut daemon = launcher.start().await?;
        let image = daemon.pull_busybox(node).await?;
        let cri = daemon.with_deadline(belay_lab::wait::stretch(Duration::from_secs(120)));
        let client = Client { cri, image, can_share_pids: runtime != Runtime::Crio, busy_cgroups: Arc::default() };
        let pod = client.admit("first")?;
        client.launch(&pod).await?;
        client.evict(&pod).await?;
        daemon.mark_baseline().await?;
        Ok(Self { node, runtime, daemon, client })
    }

    /// What the node holds beyond its baseline. Only belay answers for its files, descriptors and empty cgroups: to
    /// tell another runtime's from its caches would take knowledge of its insides.
    pub async fn held(&self) -> Result<Census> {
        let is_strict = self.runtime == Runtime::Belay;
        let counts = |kind, name: &str| match kind {
            // crun makes this once, for the first container that has a masked directory, and uses it for all.
            Kind::File if name.ends_with("/oci/.empty-directory") => false,
            Kind::File | Kind::Descriptor | Kind::Cgroup => is_strict,
            // Plugin calls that overlap are against belay's rules, but no leak.
            Kind::PendingDel => is_strict || !name.contains("overlapped"),
            _ => true,
        };
        Ok(self.daemon.census().await?.beyond(&self.daemon.baseline).keep(counts))
    }

    /// Stops and removes all that is listed, as kubelet's garbage collector does, until the node is clean or `bound`
    /// has passed.
    pub async fn collect(&self, bound: Duration) -> Result<Aftermath> {
        let start = Instant::now();
        let cri = &self.client.cri;
        loop {
            let mut refusal = None;
            for batch in cri.list().await?.chunks(16) {
                let outcomes = join_all(batch.iter().map(|sandbox| self.client.delete(&sandbox.id))).await;
                refusal = refusal.or(outcomes.into_iter().find_map(Result::err));
            }
            // A container that has lost its sandbox is collected too.
            for container in cri.list_containers().await? {
                refusal = refusal.or(cri.remove_container(&container.id).await.err().map(Into::into));
            }
            self.client.busy_cgroups.lock().unwrap().retain(|dir| fs::remove_dir(dir).is_err() && dir.exists());
            self.daemon.discard_stopped_pulls().await?;
            let listed = cri.list().await?.len() + cri.list_containers().await?.len();
            let aftermath = Aftermath { took: start.elapsed(), listed, refusal, held: self.held().await? };
            if aftermath.is_clean() || aftermath.took > bound {
                return Ok(aftermath);
            }
            tokio::time::sleep((aftermath.took / 8).clamp(Duration::from_millis(50), Duration::from_secs(5))).await;
        }
    }
}

/// What garbage collection left.
pub struct Aftermath {
    pub took: Duration,
    /// Sandboxes and containers that would not go.
    pub listed: usize,
    pub refusal: Option<anyhow::Error>,
    pub held: Census,
}

impl Aftermath {
    pub fn is_clean(&self) -> bool {
        self.listed == 0 && self.held.is_empty()
    }
}

/// kubelet's side of a pod's life.
#[derive(Clone)]
pub struct Client {
    pub cri: Cri,
    pub image: String,
    /// CRI-O's pause container cannot start on a node that may not lower `oom_score_adj`, which is no fault in a race.
    pub can_share_pids: bool,
    /// The directories of parent cgroups that were still in use when their pods were released.
    busy_cgroups: Arc<Mutex<Vec<PathBuf>>>,
}

impl Client {
    /// Makes a pod's parent cgroup and log directory, and returns its config.
    pub fn admit(&self, name: &str) -> Result<PodSandboxConfig> {
        let pod = pod(name)
            .label("io.kubernetes.pod.name", name)
            .label("io.kubernetes.pod.namespace", "shop")
            .label(UID, &format!("uid-{name}"))
            .annotation("kubernetes.io/config.source", "api")
            .annotation("kubernetes.io/config.seen", "2030-01-01T00:00:00.000000000Z")
            .dns(&["10.96.0.10"], &["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"], &["ndots:5"]);
        cgroup::create(parent(&pod))?;
        fs::create_dir_all(&pod.log_directory)?;
        Ok(pod)
    }

    /// Runs a sandbox with one waiting container, and returns the ids of both.
    pub async fn launch(&self, pod: &PodSandboxConfig) -> Result<(String, String)> {
        let id = self.cri.run(pod).await?;
        let main = self.cri.launch(&id, pod, &container("main", &self.image)).await?;
        Ok((id, main))
    }

    pub async fn sandboxes_of(&self, pod: &PodSandboxConfig) -> Result<Vec<PodSandbox>> {
        let label_selector = [(UID.to_owned(), pod.labels[UID].clone())].into_iter().collect();
        Ok(self.cri.list_where(PodSandboxFilter { label_selector, ..Default::default() }).await?)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.cri.stop(id).await?;
        Ok(self.cri.remove(id).await?)
    }

    /// Deletes each listed sandbox of a pod, then releases it.
    pub async fn evict(&self, pod: &PodSandboxConfig) -> Result<()> {
        for sandbox in self.sandboxes_of(pod).await? {
            self.delete(&sandbox.id).await?;
        }
        self.release(pod);
        Ok(())
    }

    /// Undoes `admit`. The init of a create that is being rolled back, and so is not listed, keeps the cgroup in use for
    /// a moment. `collect` then tries again, but removes nothing that the runtime has left inside.
    pub fn release(&self, pod: &PodSandboxConfig) {
        if cgroup::remove(parent(pod)).is_err() {
            self.busy_cgroups.lock().unwrap().extend(cgroup::directories(parent(pod)));
        }
        let _ = fs::remove_dir_all(&pod.log_directory);
    }
}

pub fn parent(pod: &PodSandboxConfig) -> &str {
    pod.linux.as_ref().map_or("", |linux| &linux.cgroup_parent)
}
