//! The throwaway node, seen from inside.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::cni::{Cni, Network};
use crate::gate::{Gates, write_wrapper};
use crate::process::which;

/// kubeadm's directory, and belay's default. The node's /etc is its own.
pub const STATIC_PODS: &str = "/etc/kubernetes/manifests";

pub struct Node {
    /// Scratch space on a real disk.
    pub dir: PathBuf,
    /// The CNI directories, and the gates of the `gated-*` plugins. At first it holds `Network::default()`.
    pub cni: Cni,
    /// The gates of the OCI runtime from `Launcher::gated_oci_runtime`: `create:before`, `delete:after` and so on.
    pub oci: Gates,
    /// The failpoints of a daemon started with `Launcher::failpoints`.
    pub failpoints: Gates,
}

impl Node {
    /// The node that `hack/in-node` made for this process.
    pub async fn here() -> Result<Self> {
        let dir = std::env::var_os("BELAY_NODE").context("this must run on a throwaway node: use hack/in-node")?;
        let node = Self::at(dir.into()).await?;
        node.cni.install(&Network::default())?;
        // belay notices a new directory up to a second late. It would miss a short-lived manifest, and open its inotify
        // descriptor after a census's baseline.
        fs::create_dir_all(STATIC_PODS)?;
        Ok(node)
    }

    /// A node whose directory may hold what an earlier boot left. No network config is written.
    pub async fn at(dir: PathBuf) -> Result<Self> {
        for directory in ["logs", "certs.d"] {
            fs::create_dir_all(dir.join(directory))?;
        }
        let oci = Gates::on_loopback().await?;
        let failpoints = Gates::on_socket(&dir.join("failpoints.sock"))?;
        Ok(Self { cni: Cni::new(&dir.join("cni")).await?, oci, failpoints, dir })
    }

    /// Where every runtime on this node looks for `HOST/hosts.toml`.
    pub fn registry_config_dir(&self) -> PathBuf {
        self.dir.join("certs.d")
    }

    /// The end of each file here is shown when a test fails.
    pub fn log_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("logs/{name}.log"))
    }

    /// Writes a wrapper that stops at `self.oci`'s gates, and returns its path.
    pub fn wrap_oci_runtime(&self, runtime: &str) -> Result<PathBuf> {
        let real = which(runtime).with_context(|| format!("{runtime} is not on PATH"))?;
        let wrapper = self.dir.join("oci").join(real.file_name().context("a program has a name")?);
        write_wrapper(&wrapper, &real, &self.oci, include_str!("wrappers/oci.sh"))?;
        Ok(wrapper)
    }

    /// The recent past, for a failed test.
    pub fn report(&self) -> String {
        let mut report = String::new();
        let mut add = |title: &str, lines: Vec<String>| {
            if !lines.is_empty() {
                let _ = writeln!(report, "\n--- {title}\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
            }
        };
        for (title, gates) in [("plugins", &*self.cni), ("OCI runtime", &self.oci), ("failpoints", &self.failpoints)] {
            add(title, gates.events().iter().map(ToString::to_string).collect());
        }
        for log in fs::read_dir(self.dir.join("logs")).into_iter().flatten().flatten() {
            let text = fs::read(log.path()).unwrap_or_default();
            let lines = String::from_utf8_lossy(&text).lines().map(|line| line.chars().take(600).collect()).collect();
            add(&log.file_name().to_string_lossy(), lines);
        }
        report
    }
}
