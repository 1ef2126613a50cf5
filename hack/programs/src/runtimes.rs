//! Other runtimes, taken from PATH and set up on the node as belay is, to compare with.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use belay_lab::daemon::{Launcher, belay_binary};
use belay_lab::image::Image;
use belay_lab::node::Node;
use belay_lab::process::which;
use belay_lab::registry::Registry;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    Belay,
    Crio,
    Containerd,
}

impl Runtime {
    /// belay, and each of the others that is on PATH.
    pub fn available() -> Vec<Self> {
        let is_there = |runtime: &Self| *runtime == Self::Belay || which(runtime.program()).is_some();
        Self::value_variants().iter().copied().filter(is_there).collect()
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Belay => "belay",
            Self::Crio => "crio",
            Self::Containerd => "containerd",
        }
    }

    /// Such as `CRI-O 1.36.3`.
    pub fn with_version(self) -> Result<String> {
        let program = if self == Self::Belay { belay_binary() } else { program(self.program())? };
        Ok(format!("{self} {}", version_of(&program)?))
    }

    /// Each runtime at its best, over the first crun on PATH.
    pub async fn launcher(self, node: &Node) -> Result<Launcher<'_>> {
        match self {
            Self::Belay => Ok(node.launcher()),
            Self::Crio => crio(node).await,
            Self::Containerd => tuned_containerd(node, false).await,
        }
    }

    /// Adds to the config that `launcher` has written. belay always enforces them.
    pub fn enforce_required_plugins(self, node: &Node) -> Result<()> {
        let settings = match self {
            Self::Belay => return Ok(()),
            Self::Crio => "[crio.nri.default_validator]\nnri_enable_default_validator = true",
            Self::Containerd => "[plugins.'io.containerd.nri.v1.nri'.default_validator]\nenable = true",
        };
        let path = node.dir.join(format!("{}.toml", self.program()));
        Ok(fs::write(&path, format!("{}\n{settings}", fs::read_to_string(&path)?))?)
    }
}

impl Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Crio { "CRI-O" } else { self.program() })
    }
}

/// containerd 2 with runc and its own defaults.
pub async fn containerd(node: &Node) -> Result<Launcher<'_>> {
    containerd_with(node, "", false).await
}

/// containerd 2 with its own fetching of a layer over several connections, and as many of them as belay takes.
pub async fn containerd_with_ranges(node: &Node) -> Result<Launcher<'_>> {
    let settings = "[plugins.'io.containerd.transfer.v1.local']
         max_concurrent_downloads = 16
         concurrent_layer_fetch_buffer = 4194304
         max_concurrent_unpacks = 3";
    containerd_with(node, settings, false).await
}

/// containerd 2 with runc behind the gates in `node.oci`, and no limit of three downloads at a time.
pub async fn gated_containerd(node: &Node) -> Result<Launcher<'_>> {
    let runc = node.wrap_oci_runtime("runc")?;
    let settings = format!(
        "containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
         containerd.runtimes.runc.options.BinaryName = {runc:?}
         [plugins.'io.containerd.transfer.v1.local']
         max_concurrent_downloads = 100"
    );
    containerd_with(node, &settings, false).await
}

/// containerd 2 with crun, raising `lo` by itself and unpacking layers side by side. Only if it `syncs` is a pulled
/// image safe from a power cut.
pub async fn tuned_containerd(node: &Node, syncs: bool) -> Result<Launcher<'_>> {
    let crun = program("crun")?;
    let settings = format!(
        "cni.use_internal_loopback = true
         containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
         containerd.runtimes.runc.options.BinaryName = {crun:?}
         [plugins.'io.containerd.transfer.v1.local']
         max_concurrent_unpacks = 3"
    );
    containerd_with(node, &settings, syncs).await
}

/// `settings` go on in the table of the CRI runtime.
async fn containerd_with<'a>(node: &'a Node, settings: &str, syncs: bool) -> Result<Launcher<'a>> {
    let pause = serve_pause(node).await?;
    let launcher = Launcher::new(node, "containerd", "containerd");
    let Launcher { root, state, socket, .. } = &launcher;
    let registries = node.registry_config_dir();
    let conf_dir = &node.cni.conf_dir;
    let bin_dir = &node.cni.bin_dir;
    let config = format!(
        "version = 3
         root = {root:?}
         state = {state:?}
         grpc.address = {socket:?}
         [plugins.'io.containerd.cri.v1.images']
         pinned_images.sandbox = {pause:?}
         image_pull_with_sync_fs = {syncs}
         registry.config_path = {registries:?}
         [plugins.'io.containerd.cri.v1.runtime']
         restrict_oom_score_adj = true
         cni.conf_dir = {conf_dir:?}
         cni.bin_dirs = [{bin_dir:?}]
         {settings}"
    );
    let path = node.dir.join("containerd.toml");
    fs::write(&path, config)?;
    Ok(launcher.flag("--config", path))
}

/// CRI-O with crun and conmon, and no pause container where a pod needs none.
async fn crio(node: &Node) -> Result<Launcher<'_>> {
    let pause = serve_pause(node).await?;
    let launcher = Launcher::new(node, "crio", "crio");
    let Launcher { root, state, socket, .. } = &launcher;
    let conf_dir = &node.cni.conf_dir;
    let bin_dir = &node.cni.bin_dir;
    let storage = state.join("storage");
    let (crun, conmon, pinns) = (program("crun")?, program("conmon")?, program("pinns")?);
    let config = format!(
        "[crio]
         root = {root:?}
         runroot = {storage:?}
         storage_driver = 'overlay'
         api.listen = {socket:?}
         image.pause_image = {pause:?}
         image.pause_command = ''
         network.network_dir = {conf_dir:?}
         network.plugin_dirs = [{bin_dir:?}]
         [crio.runtime]
         cgroup_manager = 'cgroupfs'
         drop_infra_ctr = true
         pinns_path = {pinns:?}
         default_runtime = 'crun'
         [crio.runtime.runtimes.crun]
         runtime_path = {crun:?}
         runtime_root = '/run/crun'
         monitor_path = {conmon:?}
         no_sync_log = true
         monitor_cgroup = 'pod'"
    );
    let path = node.dir.join("crio.toml");
    fs::write(&path, config)?;
    // The node's /etc is its own.
    fs::create_dir_all("/etc/containers")?;
    fs::write("/etc/containers/policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#)?;
    fs::write("/etc/containers/registries.conf", "[[registry]]\nlocation = '127.0.0.1'\ninsecure = true\n")?;
    Ok(launcher.flag("--config", path).flag("--config-dir", ""))
}

/// A lone `sleep` stands in for the pause program: like it, one small process that only waits.
async fn serve_pause(node: &Node) -> Result<String> {
    let image = Image::busybox()?.set("User", "65535").set("Cmd", ["sleep", "2147483647"].as_slice());
    Ok(Registry::start(node).await?.push("pause", &image.build()))
}

/// The first number that a program prints for `--version`.
pub fn version_of(program: &Path) -> Result<String> {
    let output = Command::new(program).arg("--version").output().with_context(|| format!("running {program:?}"))?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let mut words = said.split([' ', '\n', '+']).map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    Ok(version.unwrap_or("(unknown version)").to_owned())
}

pub fn program(name: &str) -> Result<PathBuf> {
    which(name).with_context(|| format!("{name} is not on PATH"))
}
