//! An unmodified kubelet.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::program::Program;
use super::{Client, NODE_NAME, merge};
use crate::node::{Node, STATIC_PODS};
use crate::wait::eventually;

/// Runs the command that follows it, which is kubelet's.
pub const SHIELD_SYSCTLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/wrappers/shield-sysctls.sh");

/// What a kubelet needs on a throwaway node, whose swap, full disk, cgroup version and lack of privilege are the host's.
pub fn throwaway_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "serializeImagePulls": false,
        "registryPullQPS": 0,
        "nodeStatusUpdateFrequency": "2s",
        "failSwapOn": false,
        "failCgroupV1": false,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": false,
    })
}

pub struct KubeletLauncher<'a> {
    node: &'a Node,
    name: String,
    program: Program,
    config: Value,
}

impl<'a> KubeletLauncher<'a> {
    pub fn new(node: &'a Node, socket: &Path, name: &str, address: &str, kubeconfig: &Path, authority: &Path) -> Self {
        let mut launcher = Self::named(node, socket, name);
        launcher.program = launcher.program.flag("kubeconfig", kubeconfig).flag("node-ip", address);
        launcher.config(json!({"authentication": {"x509": {"clientCAFile": authority}}}))
    }

    /// With no API server, so it runs only static pods.
    pub fn standalone(node: &'a Node, socket: &Path) -> Self {
        let no_server =
            json!({"authentication": {"webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"}});
        Self::named(node, socket, NODE_NAME).config(no_server).config(json!({"address": "127.0.0.1"}))
    }

    fn named(node: &'a Node, socket: &Path, name: &str) -> Self {
        let program = Program::new(node, "kubelet")
            .through(&[SHIELD_SYSCTLS])
            .flag("config", node.dir.join("kubelet.json"))
            .flag("hostname-override", name);
        Self { node, name: name.into(), program, config: throwaway_config() }.config(json!({
            "containerRuntimeEndpoint": format!("unix://{}", socket.display()),
            "staticPodPath": STATIC_PODS,
            "maxPods": 250,
        }))
    }

    /// Changes the KubeletConfiguration.
    pub fn config(mut self, change: Value) -> Self {
        merge(&mut self.config, change);
        self
    }

    /// Starts kubelet without waiting for it.
    pub fn spawn(self) -> Result<Kubelet> {
        let Self { node, name, program, config } = self;
        let config_file = node.dir.join("kubelet.json");
        fs::write(&config_file, config.to_string())?;
        Ok(Kubelet { name, program: program.start()?, config, config_file })
    }

    /// Starts kubelet and waits until its node is Ready.
    pub async fn start(self, client: &Client) -> Result<Kubelet> {
        let mut kubelet = self.spawn()?;
        let name = kubelet.name.clone();
        eventually(async || {
            kubelet.program.check()?;
            client.node_is_ready(&name).await
        })
        .await?;
        Ok(kubelet)
    }
}

pub struct Kubelet {
    pub name: String,
    program: Program,
    config: Value,
    config_file: PathBuf,
}

impl Kubelet {
    pub fn pid(&self) -> u32 {
        self.program.pid().expect("kubelet is running")
    }

    /// Fails if kubelet has ended.
    pub fn check(&mut self) -> Result<()> {
        self.program.check()
    }

    /// SIGKILL, then a new start with this change to the KubeletConfiguration. Does not wait for it.
    pub async fn restart(&mut self, change: Value) -> Result<()> {
        self.program.kill().await?;
        merge(&mut self.config, change);
        fs::write(&self.config_file, self.config.to_string())?;
        self.program.spawn()
    }
}

impl Client {
    pub async fn node_is_ready(&self, name: &str) -> Result<()> {
        let node = self.get(&format!("/api/v1/nodes/{name}")).await?;
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let ready = conditions.find(|condition| condition["type"] == "Ready");
        ensure!(ready.is_some_and(|ready| ready["status"] == "True"), "node {name} is not Ready: {ready:?}");
        Ok(())
    }
}
