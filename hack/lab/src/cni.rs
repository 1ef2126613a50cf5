//! The node's CNI directories, with the real plugins and a gated wrapper of each.
//!
//! `gated-NAME` runs the plugin NAME between the points `VERB:before` and `VERB:after`, and reports how it ended at
//! `VERB:exit`.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::gate::write_wrapper;
use crate::gate::{Event, Gate, Gates};

/// A plugin chain that starts with `bridge` and `host-local`.
#[derive(Clone, Debug)]
pub struct Network(pub Value);

/// `gated-bridge` with masquerading on 10.88.0.0/16, then `portmap`.
impl Default for Network {
    fn default() -> Self {
        Self::bridge("lab", "10.88.0.0/16").gated().set("ipMasq", true).portmap()
    }
}

impl Network {
    /// The real plugin alone: no gates and no masquerading. The bridge device is `NAME0`.
    pub fn bridge(name: &str, subnet: &str) -> Self {
        let ipam = json!({"type": "host-local", "ranges": [[{"subnet": subnet}]], "routes": [{"dst": "0.0.0.0/0"}]});
        let bridge = json!({"type": "bridge", "bridge": format!("{name}0"), "isGateway": true, "ipam": ipam});
        Self(json!({"cniVersion": "1.0.0", "name": name, "plugins": [bridge]}))
    }

    /// Appends a plugin.
    pub fn then(mut self, plugin: Value) -> Self {
        self.plugins().push(plugin);
        self
    }

    pub fn portmap(self) -> Self {
        self.then(json!({"type": "portmap", "capabilities": {"portMappings": true}}))
    }

    /// Puts the last plugin behind gates.
    pub fn gated(mut self) -> Self {
        let kind = self.plugins().last().and_then(|plugin| plugin["type"].as_str()).map(|kind| format!("gated-{kind}"));
        self.set("type", kind)
    }

    /// Sets a key of the last plugin.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.plugins().last_mut().expect("a network has a plugin")[key] = value.into();
        self
    }

    /// Replaces host-local's address ranges.
    pub fn ranges(mut self, ranges: Value) -> Self {
        self.plugins()[0]["ipam"]["ranges"] = ranges;
        self
    }

    fn plugins(&mut self) -> &mut Vec<Value> {
        self.0["plugins"].as_array_mut().expect("a network has a list of plugins")
    }
}

#[derive(Clone)]
pub struct Cni {
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    /// host-local's `dataDir`, with a directory for each network.
    pub lease_dir: PathBuf,
    gates: Gates,
}

impl Deref for Cni {
    type Target = Gates;

    fn deref(&self) -> &Gates {
        &self.gates
    }
}

impl Cni {
    pub(crate) async fn new(dir: &Path) -> Result<Self> {
        let real_dir = ["/usr/lib/cni", "/opt/cni/bin"].into_iter().find(|dir| Path::new(dir).join("bridge").exists());
        let real_dir = real_dir.context("the CNI plugins are in neither /usr/lib/cni nor /opt/cni/bin")?;
        let (conf_dir, bin_dir, lease_dir) = (dir.join("net.d"), dir.join("bin"), dir.join("leases"));
        let _ = fs::remove_dir_all(&bin_dir);
        fs::create_dir_all(&conf_dir)?;
        let gates = Gates::on_loopback().await?;
        for plugin in fs::read_dir(real_dir)? {
            let plugin = plugin?;
            let wrapper = bin_dir.join(format!("gated-{}", plugin.file_name().display()));
            write_wrapper(&wrapper, &plugin.path(), &gates, include_str!("wrappers/cni.sh"))?;
            symlink(plugin.path(), bin_dir.join(plugin.file_name()))?;
        }
        Ok(Self { conf_dir, bin_dir, lease_dir, gates })
    }

    /// The file that `install` writes.
    pub fn conf_file(&self) -> PathBuf {
        self.conf_dir.join("10-lab.conflist")
    }

    /// Replaces the node's network.
    pub fn install(&self, network: &Network) -> Result<()> {
        // containerd reloads when a file is renamed within this directory, and not when one is moved into it.
        let staged = self.conf_dir.join("staged");
        fs::write(&staged, format!("{:#}", self.render(network)))?;
        Ok(fs::rename(staged, self.conf_file())?)
    }

    /// The network as a config, with its leases where the census looks.
    pub fn render(&self, network: &Network) -> Value {
        let mut network = network.clone();
        for ipam in network.plugins().iter_mut().filter_map(|plugin| plugin.get_mut("ipam")) {
            ipam["dataDir"] = self.lease_dir.to_string_lossy().into();
        }
        network.0
    }

    /// Holds each ADD for pods of this name, once the plugin has done its work.
    pub fn hold_add_of(&self, pod_name: &str) -> Gate {
        self.hold_for(pod_name, "ADD:after")
    }

    /// Holds each arrival at `point` for pods of this name.
    pub fn hold_for(&self, pod_name: &str, point: &str) -> Gate {
        let (wanted, point) = (pod_name.to_owned(), point.to_owned());
        self.hold_if(&format!("{point} of {pod_name}"), move |event| event.point == point && event.is_for(&wanted))
    }

    /// Installs a gated plugin of this name that does nothing, and chains it to the network.
    pub fn add_plugin(&self, network: Network, name: &str) -> Result<Network> {
        symlink("gated-portmap", self.bin_dir.join(name))?;
        Ok(network.then(json!({"type": name})))
    }

    pub fn remove_plugin(&self, name: &str) -> Result<()> {
        Ok(fs::remove_file(self.bin_dir.join(name))?)
    }

    /// The ids of the sandboxes of this name for which a gated plugin has begun an ADD.
    pub fn adds_for(&self, pod_name: &str) -> BTreeSet<String> {
        self.subjects_where(|event| event.point == "ADD:before" && event.is_for(pod_name))
    }

    /// Only a gated plugin tells whose a lease is.
    pub fn has_lease_for(&self, pod_name: &str) -> bool {
        let leases = self.leases();
        let ids = self.adds_for(pod_name);
        leases.iter().any(|(_, owner)| ids.contains(owner))
    }

    /// Each leased address, with the id of the sandbox that holds it.
    pub fn leases(&self) -> Vec<(IpAddr, String)> {
        let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let lease = |file: fs::DirEntry| {
            let address = file.file_name().to_str()?.parse().ok()?;
            Some((address, fs::read_to_string(file.path()).ok()?.lines().next().unwrap_or("").to_owned()))
        };
        entries(&self.lease_dir).flat_map(|network| entries(&network.path())).filter_map(lease).collect()
    }

    /// Each gated plugin whose ADD has had no successful DEL since, and each DEL that ran beside another call.
    pub fn pending_dels(&self) -> Vec<String> {
        let mut open = BTreeSet::new();
        let mut overlaps = Vec::new();
        for event in self.events() {
            let call = format!("{} for {}", event.plugin(), event.subject);
            match event.point.as_str() {
                "ADD:before" => drop(open.insert(format!("no DEL after the ADD of {call}"))),
                "DEL:exit" if event.succeeded() => drop(open.remove(&format!("no DEL after the ADD of {call}"))),
                "DEL:before" if event.overlapped => overlaps.push(format!("DEL of {call} overlapped another call")),
                _ => {}
            }
        }
        open.into_iter().chain(overlaps).collect()
    }
}

/// What a gated plugin reports.
impl Event {
    pub fn plugin(&self) -> &str {
        &self.details[1]
    }

    pub fn netns(&self) -> &str {
        &self.details[2]
    }

    pub fn cni_args(&self) -> &str {
        &self.details[3]
    }

    pub fn pod_name(&self) -> &str {
        self.cni_args().split(';').find_map(|arg| arg.strip_prefix("K8S_POD_NAME=")).unwrap_or_default()
    }

    pub fn is_for(&self, pod_name: &str) -> bool {
        self.pod_name() == pod_name
    }

    pub fn succeeded(&self) -> bool {
        self.details[4] == "0"
    }

    /// The plugin's standard input.
    pub fn config(&self) -> Value {
        serde_json::from_str(&self.details[5]).expect("a plugin is given JSON")
    }
}
