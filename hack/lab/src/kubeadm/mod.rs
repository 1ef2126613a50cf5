//! A cluster that kubeadm sets up on two machines, each with belay installed at its defaults.
//!
//! This node is their network, their registry and the operator's desk. The programs come from PATH.

mod images;
mod machine;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

pub use self::machine::Machine;
use crate::cluster::{ADDRESS, BRIDGE, SHIELD_SYSCTLS, merge, throwaway_config};
use crate::daemon::belay_binary;
use crate::node::Node;
use crate::process::{quote, sh};
use crate::registry::Registry;
use crate::wait::eventually;

pub const CONTROL_PLANE: &str = "control-plane";
pub const WORKER: &str = "worker";
/// Each machine's name, its address, and the addresses of its pods.
const MACHINES: [(&str, &str, &str); 2] =
    [(CONTROL_PLANE, "10.99.0.2", "10.244.0.0/24"), (WORKER, "10.99.0.3", "10.244.1.0/24")];
pub const BELAY_ENDPOINT: &str = "unix:///run/belay/belay.sock";
/// These are about the host.
const IGNORED_CHECKS: &str = "--ignore-preflight-errors=SystemVerification,Swap,NumCPU,KubeletVersion";
const SYSTEMCTL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/kubeadm/systemctl.sh");
/// As the unit in kubeadm's packages starts it.
const KUBELET: &str = "kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
    --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS";

pub struct Cluster {
    pub control_plane: Machine,
    pub worker: Machine,
    /// It answers for `docker.io` and `registry.k8s.io`.
    pub registry: Registry,
    dir: PathBuf,
}

impl Cluster {
    /// Boots both machines with belay running and kubelet installed. Call this first: each machine runs the caller again,
    /// as far as here.
    pub async fn boot(node: &Node) -> Result<Self> {
        machine::serve_if_machine(node).await?;
        sh(format!("ip link add {BRIDGE} type bridge; ip addr add {ADDRESS}/24 dev {BRIDGE}; ip link set {BRIDGE} up"))
            .await?;
        let registry = Registry::start_at(node, &format!("{ADDRESS}:5000")).await?;
        let [control_plane, worker] = MACHINES.map(|(name, address, _)| Machine::new(node, name, address));
        let mut cluster = Self { control_plane, worker, registry, dir: node.dir.clone() };
        let config = cluster.write_config().await?;
        images::push_all(&cluster.registry, &sh(format!("kubeadm config images list --config {config:?}")).await?)
            .await?;
        let mirror = format!("server = \"{}\"\n", cluster.registry.url());
        for (machine, (.., pods)) in [&mut cluster.control_plane, &mut cluster.worker].into_iter().zip(MACHINES) {
            machine.power_on().await?;
            machine.install(pods, &mirror).await?;
            machine.start_up().await?;
        }
        Ok(cluster)
    }

    pub async fn set_up(&self) -> Result<()> {
        self.init().await?;
        self.join(BELAY_ENDPOINT).await
    }

    pub async fn init(&self) -> Result<()> {
        let config = self.dir.join("kubeadm.yaml");
        self.control_plane.sh(format!("kubeadm init --config {config:?} {IGNORED_CHECKS}")).await?;
        self.wait_until_ready(CONTROL_PLANE).await
    }

    /// An empty endpoint leaves the choice to kubeadm.
    pub async fn join(&self, endpoint: &str) -> Result<()> {
        let join = self.control_plane.sh("kubeadm token create --print-join-command").await?;
        self.worker.sh(format!("{join} --cri-socket={endpoint} {IGNORED_CHECKS}")).await?;
        self.wait_until_ready(WORKER).await
    }

    pub async fn wait_until_ready(&self, name: &str) -> Result<()> {
        eventually(async || self.kubectl(&format!("wait --for condition=Ready --timeout 5s node/{name}")).await)
            .await?;
        let proxy = format!("-n kube-system pods -l k8s-app=kube-proxy --field-selector spec.nodeName={name}");
        eventually(async || self.kubectl(&format!("wait --for condition=Ready --timeout 5s {proxy}")).await)
            .await
            .map(drop)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.control_plane.disk.join("etc/kubernetes/admin.conf")
    }

    /// Runs `kubectl WORDS`, which are shell, and returns its output.
    pub async fn kubectl(&self, words: &str) -> Result<String> {
        let (kubeconfig, cache) = (self.kubeconfig(), self.dir.join("kubectl"));
        sh(format!("export KUBECONFIG={kubeconfig:?} KUBECACHEDIR={cache:?}; kubectl {words}")).await
    }

    pub async fn apply(&self, object: &Value) -> Result<()> {
        self.kubectl(&format!("apply -f - <<<{}", quote(&object.to_string()))).await.map(drop)
    }

    async fn write_config(&self) -> Result<PathBuf> {
        let etcd_version = sh("etcd --version | sed -n 's/^etcd Version: //p'").await?;
        // Before 3.5.11 etcd has only this endpoint.
        let probe = json!({"httpGet": {"path": "/health"}});
        let etcd = json!({"name": "etcd", "livenessProbe": probe, "readinessProbe": probe, "startupProbe": probe});
        let patches = self.dir.join("patches");
        std::fs::create_dir(&patches)?;
        std::fs::write(patches.join("etcd.json"), json!({"spec": {"containers": [etcd]}}).to_string())?;
        let mut kubelet = throwaway_config();
        merge(&mut kubelet, json!({"cgroupDriver": "cgroupfs"}));
        let documents = [
            json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration",
                "nodeRegistration": {"criSocket": BELAY_ENDPOINT, "taints": []},
                "patches": {"directory": patches}, "skipPhases": ["addon/coredns"]}),
            json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration",
                "kubernetesVersion": sh("kubeadm version -o short").await?,
                "networking": {"podSubnet": "10.244.0.0/16"},
                "etcd": {"local": {"imageTag": etcd_version, "extraArgs": [{"name": "unsafe-no-fsync", "value": "true"}]}}}),
            // With the defaults, kube-proxy resizes the whole machine's conntrack table.
            json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "oomScoreAdj": 0,
                "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"}}),
            kubelet,
        ];
        let path = self.dir.join("kubeadm.yaml");
        std::fs::write(&path, documents.map(|document| document.to_string()).join("\n---\n"))?;
        Ok(path)
    }
}

impl Machine {
    /// After `power_off`.
    pub async fn boot(&mut self) -> Result<()> {
        self.power_on().await?;
        self.start_up().await
    }

    /// Replaces both programs, as a package manager does.
    pub async fn install_belay(&self) -> Result<()> {
        let belay = belay_binary();
        let monitor = belay.with_file_name("belay-monitor");
        self.sh(format!("install -t /usr/local/bin {belay:?} {monitor:?}")).await.map(drop)
    }

    /// `script` ends in `exec`.
    pub async fn install_service(&self, name: &str, script: &str) -> Result<()> {
        self.write(&format!("/usr/local/lib/services/{name}"), script).await
    }

    async fn install(&self, pods: &str, mirror: &str) -> Result<()> {
        self.install_belay().await?;
        self.install_service("belay", "exec belay serve").await?;
        let kubelet = format!("source /var/lib/kubelet/kubeadm-flags.env && exec {SHIELD_SYSCTLS:?} {KUBELET}");
        self.install_service("kubelet", &kubelet).await?;
        for registry in ["docker.io", "registry.k8s.io"] {
            self.write(&format!("/etc/belay/certs.d/{registry}/hosts.toml"), mirror).await?;
        }
        // With no bridge, a Service needs no br_netfilter.
        let ipam = json!({"type": "host-local", "ranges": [[{"subnet": pods}]], "routes": [{"dst": "0.0.0.0/0"}]});
        let plugins =
            json!([{"type": "ptp", "ipam": ipam}, {"type": "portmap", "capabilities": {"portMappings": true}}]);
        let network = json!({"cniVersion": "1.0.0", "name": "cluster", "plugins": plugins});
        self.write("/etc/cni/net.d/10-cluster.conflist", &network.to_string()).await?;
        self.sh(format!(
            "install {SYSTEMCTL:?} /usr/local/bin/systemctl; systemctl enable belay; systemctl enable kubelet"
        ))
        .await
        .map(drop)
    }

    async fn start_up(&self) -> Result<()> {
        for (_, address, pods) in MACHINES.into_iter().filter(|(name, ..)| *name != self.name) {
            self.sh(format!("ip route add {pods} via {address}")).await?;
        }
        self.sh("systemctl default").await?;
        eventually(async || self.sh("! systemctl is-enabled belay || belay pods").await).await.map(drop)
    }
}
