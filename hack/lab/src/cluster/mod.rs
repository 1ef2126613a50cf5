//! A real Kubernetes cluster on the throwaway node: etcd, kube-apiserver with the Node authorizer, and kubelets.
//!
//! The programs come from PATH; `need_kubernetes` in hack/lib.sh puts them there.

mod client;
mod del_fault;
mod device_plugin;
mod hold;
mod kubelet;
mod manifest;
mod pki;
mod pods;
mod program;
mod static_pod;
mod stuck;

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

pub use self::client::Client;
pub use self::del_fault::{DelFault, PodWithDelFault};
pub use self::device_plugin::serve_device;
pub use self::hold::{Hold, Site, Wait};
pub use self::kubelet::{Kubelet, KubeletLauncher, SHIELD_SYSCTLS, throwaway_config};
pub use self::manifest::{Manifest, merge};
pub use self::pki::{Credential, Pki};
pub use self::pods::{Pod, Pods};
use self::program::Program;
pub use self::static_pod::StaticPod;
pub use self::stuck::StuckPod;
use crate::daemon::Launcher;
use crate::node::Node;
use crate::process::{quote, sh};
use crate::wait::eventually;

/// kubelet and the API server refuse loopback, so the node has this address on `BRIDGE`.
pub const ADDRESS: &str = "10.99.0.1";
pub const BRIDGE: &str = "cluster0";
pub const SERVER: &str = "10.99.0.1:6443";
const SERVICES: &str = "10.96.0.0/24";
/// The API server, as pods reach it.
const SERVER_SERVICE: &str = "10.96.0.1";
pub const NODE_NAME: &str = "node-a";

/// The control plane. It derefs to a client with every right.
pub struct Cluster<'a> {
    node: &'a Node,
    pub pki: Pki,
    pub admin_kubeconfig: PathBuf,
    /// kubelet's own: a certificate for `system:node:node-a`.
    pub node_kubeconfig: PathBuf,
    /// The pods of the namespace `default`.
    pub pods: Pods,
    /// The API server's certificate, and the key that signs service accounts' tokens.
    serving: Credential,
    client: Client,
    dir: PathBuf,
    programs: Vec<Program>,
}

impl Deref for Cluster<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl<'a> Cluster<'a> {
    pub async fn start(node: &'a Node) -> Result<Self> {
        // Both need controllers that most tests do without.
        Self::start_with(node, &["disable-admission-plugins=ServiceAccount,TaintNodesByCondition"]).await
    }

    /// Adds what Kubernetes' own tests expect: every controller and default admission plugin, and kube-proxy.
    pub async fn start_whole(node: &'a Node) -> Result<Self> {
        let mut cluster = Self::start_with(node, &[]).await?;
        // The node has no default route, and kube-proxy's rules see only packets that have a route.
        sh(format!("ip route add {SERVICES} dev {BRIDGE}")).await?;
        let controllers = cluster.leaderless("kube-controller-manager").flag("root-ca-file", cluster.pki.authority());
        let proxy = Program::new(node, "kube-proxy")
            .flag("kubeconfig", &cluster.admin_kubeconfig)
            .flag("hostname-override", NODE_NAME)
            .flag("bind-address", ADDRESS)
            // Their sysctls do not exist until the conntrack module is loaded.
            .flags(&["conntrack-tcp-timeout-established=0", "conntrack-tcp-timeout-close-wait=0"])
            // With the default, kube-proxy resizes the whole machine's conntrack table.
            .flags(&["conntrack-max-per-core=0", "oom-score-adj=0", "masquerade-all"]);
        let started = [
            cluster.leaderless("kube-scheduler").start()?,
            controllers.flag("service-account-private-key-file", &cluster.serving.pem).start()?,
            proxy.start()?,
        ];
        cluster.programs.extend(started);
        Ok(cluster)
    }

    async fn start_with(node: &'a Node, api_server_flags: &[&str]) -> Result<Self> {
        let dir = node.dir.join("cluster");
        sh(format!("ip link add {BRIDGE} type bridge; ip addr add {ADDRESS}/24 dev {BRIDGE}; ip link set {BRIDGE} up"))
            .await?;
        let pki = Pki::create(&dir.join("pki")).await?;
        let admin = pki.issue("/O=system:masters/CN=admin").await?;
        let (admin_kubeconfig, node_kubeconfig) = (dir.join("admin.conf"), dir.join("kubelet.conf"));
        admin.write_kubeconfig(&admin_kubeconfig, SERVER)?;
        pki.issue_for_node(NODE_NAME).await?.write_kubeconfig(&node_kubeconfig, SERVER)?;

        let serving = pki.issue_for_server().await?;
        let api_server = api_server(node, &dir, &pki, &serving, &admin)?.flags(api_server_flags);
        let mut programs = vec![etcd(node, &dir)?, api_server.start()?];
        // The proxy does the TLS, which leaves the rig plain HTTP.
        let socket = dir.join("api.sock");
        let proxy = Program::new(node, "kubectl").arg("proxy").flag("unix-socket", &socket);
        programs.push(proxy.flag("kubeconfig", &admin_kubeconfig).start()?);
        let client = Client::new(socket);
        eventually(async || {
            programs.iter_mut().try_for_each(Program::check)?;
            client.text("/readyz").await?;
            client.get("/api/v1/namespaces/default").await
        })
        .await?;
        let pods = Pods::follow(client.clone()).await?;
        Ok(Self { node, pki, admin_kubeconfig, node_kubeconfig, pods, serving, client, dir, programs })
    }

    /// Adds the scheduler, and the controllers behind Deployments.
    pub fn start_controllers(&mut self) -> Result<()> {
        let controllers = "controllers=deployment,replicaset,daemonset,statefulset,job,garbagecollector,namespace";
        let started = [
            self.leaderless("kube-scheduler").start()?,
            self.leaderless("kube-controller-manager").flags(&[controllers]).start()?,
        ];
        self.programs.extend(started);
        Ok(())
    }

    fn leaderless(&self, name: &'static str) -> Program {
        let program = Program::new(self.node, name).flag("kubeconfig", &self.admin_kubeconfig);
        program.flags(&["leader-elect=false", "secure-port=0"])
    }

    /// Fails if one of the control plane's programs has ended.
    pub fn check(&mut self) -> Result<()> {
        self.programs.iter_mut().try_for_each(Program::check)
    }

    /// Puts kubelet's kubeconfig where kubeadm does, for a belay that is told nothing.
    pub fn install_kubeconfig(&self) -> Result<()> {
        fs::create_dir_all("/etc/kubernetes")?;
        Ok(fs::copy(&self.node_kubeconfig, "/etc/kubernetes/kubelet.conf").map(drop)?)
    }

    /// belay with the deletion watch on, under kubelet's credential.
    pub fn belay(&self) -> Launcher<'a> {
        self.node.launcher().flag("--kubeconfig", &self.node_kubeconfig).flag("--node-name", NODE_NAME)
    }

    /// The kubelet of `NODE_NAME`, for the runtime at `socket`.
    pub fn kubelet(&self, socket: &Path) -> KubeletLauncher<'a> {
        KubeletLauncher::new(self.node, socket, NODE_NAME, ADDRESS, &self.node_kubeconfig, &self.pki.authority())
    }

    /// Runs `kubectl WORDS`, which are shell, and returns its output.
    pub async fn kubectl(&self, words: &str) -> Result<String> {
        let dir = quote(&self.dir.to_string_lossy());
        sh(format!("export KUBECONFIG={dir}/admin.conf KUBECACHEDIR={dir}/cache; kubectl {words}")).await
    }

    /// The API server's own record of each request under a node's credential whose user agent starts with `agent`.
    pub fn requests_by(&self, agent: &str) -> Result<Vec<Value>> {
        let log = fs::read_to_string(self.dir.join("audit.jsonl"))?;
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let agent = format!(r#""userAgent":"{agent}"#);
        whole_lines.filter(|line| line.contains(&agent)).map(|line| Ok(serde_json::from_str(line)?)).collect()
    }
}

fn etcd(node: &Node, dir: &Path) -> Result<Program> {
    Program::new(node, "etcd").flag("data-dir", dir.join("etcd")).flags(&["unsafe-no-fsync", "log-level=error"]).start()
}

fn api_server(node: &Node, dir: &Path, pki: &Pki, serving: &Credential, admin: &Credential) -> Result<Program> {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete"],
        "rules": [{"level": "Metadata", "userGroups": ["system:nodes"]}],
    });
    fs::write(dir.join("audit-policy.json"), policy.to_string())?;
    Ok(Program::new(node, "kube-apiserver")
        .flags(&[
            "etcd-servers=http://127.0.0.1:2379",
            "authorization-mode=Node,RBAC",
            "enable-admission-plugins=NodeRestriction",
            "service-account-issuer=https://kubernetes.default.svc",
            "kubelet-preferred-address-types=InternalIP",
            "allow-privileged",
            // With an etcd as old as conda-forge's, this one does nothing but fill the log with timeouts.
            "feature-gates=SizeBasedListCostEstimate=false",
        ])
        .flag("service-cluster-ip-range", SERVICES)
        .flag("advertise-address", ADDRESS)
        .flag("client-ca-file", pki.authority())
        .flag("tls-cert-file", &serving.pem)
        .flag("tls-private-key-file", &serving.pem)
        .flag("service-account-key-file", &serving.pem)
        .flag("service-account-signing-key-file", &serving.pem)
        .flag("kubelet-client-certificate", &admin.pem)
        .flag("kubelet-client-key", &admin.pem)
        .flag("audit-policy-file", dir.join("audit-policy.json"))
        .flag("audit-log-path", dir.join("audit.jsonl")))
}
