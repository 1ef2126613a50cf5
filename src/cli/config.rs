//! The settings: each is a flag, and a key of the same name in the optional TOML file. The flag wins.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use serde::Deserialize;

use crate::base::error::{Context, Result};
use crate::base::text;
use crate::host::cgroup::Driver;
use crate::host::layout::Layout;
use crate::host::{self, fs};
use crate::{ensure, error};

const FILE_LIMIT: u64 = 1 << 20;

#[derive(Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// A TOML file whose keys are these flags' names
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// The CRI socket, for root only [default: /run/belay/belay.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Records and images; survives a reboot [default: /var/lib/belay]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Namespaces, mounts and sockets; does not survive a reboot [default: /run/belay]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Where the CNI config is [default: /etc/cni/net.d]
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,
    /// Where CNI plugins are; repeatable [default: /opt/cni/bin, /usr/lib/cni]
    #[arg(long, value_name = "DIR")]
    cni_bin_dir: Vec<PathBuf>,
    /// How long one plugin's DEL may take before it is killed and retried [default: 60]
    #[arg(long, value_name = "SECS")]
    cni_del_timeout: Option<u64>,
    /// A name on PATH, or a path [default: crun if it works on this host, else runc]
    #[arg(long, value_name = "PROGRAM")]
    oci_runtime: Option<PathBuf>,
    /// auto means systemd where systemd runs [default: auto]
    #[arg(long, value_name = "DRIVER")]
    cgroup_driver: Option<DriverChoice>,
    /// Mirrors and certificates, as HOST/hosts.toml [default: /etc/belay/certs.d]
    #[arg(long, value_name = "DIR")]
    registry_config_dir: Option<PathBuf>,
    /// How long a registry may be silent before a pull tries again [default: 60]
    #[arg(long, value_name = "SECS")]
    pull_stall_timeout: Option<u64>,
    /// Ends the slow create or pull of a deleted pod; kubelet's own file is enough [default: off]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// This node's name in the cluster [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Where exec, attach and port-forward are served [default: 127.0.0.1:0]
    #[arg(long, value_name = "IP:PORT")]
    stream_address: Option<SocketAddr>,
    /// Where Prometheus metrics are served [default: off]
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    /// [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// A level, or a list such as warn,belay::image=debug [default: info]
    #[arg(long, value_name = "FILTER")]
    log_filter: Option<String>,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum DriverChoice {
    Auto,
    Cgroupfs,
    Systemd,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

/// The settings in force.
pub struct Config {
    pub socket: PathBuf,
    pub layout: Layout,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dirs: Vec<PathBuf>,
    pub cni_del_timeout: Duration,
    pub oci_runtime: Option<PathBuf>,
    pub cgroup_driver: Driver,
    pub registry_config_dir: PathBuf,
    pub pull_stall_timeout: Duration,
    pub kubeconfig: Option<PathBuf>,
    pub node_name: String,
    pub stream_address: SocketAddr,
    pub metrics_address: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub log_filter: String,
}

impl Options {
    pub fn resolve(self) -> Result<Config> {
        let file = self.config.as_deref().map(load).transpose()?.unwrap_or_default();
        let path = |flag: Option<PathBuf>, key: Option<PathBuf>, default: &str| {
            absolute(flag.or(key).unwrap_or_else(|| default.into()))
        };
        let seconds = |name: &str, value: Option<u64>| {
            ensure!(value != Some(0), Invalid, "{name} must be at least 1 second");
            Ok(Duration::from_secs(value.unwrap_or(60)))
        };
        let bin_dirs = [self.cni_bin_dir, file.cni_bin_dir].into_iter().find(|dirs| !dirs.is_empty());
        Ok(Config {
            socket: path(self.socket, file.socket, "/run/belay/belay.sock")?,
            layout: Layout {
                root: path(self.root, file.root, "/var/lib/belay")?,
                state: path(self.state, file.state, "/run/belay")?,
            },
            cni_conf_dir: path(self.cni_conf_dir, file.cni_conf_dir, "/etc/cni/net.d")?,
            cni_bin_dirs: bin_dirs
                .unwrap_or_else(|| vec!["/opt/cni/bin".into(), "/usr/lib/cni".into()])
                .into_iter()
                .map(absolute)
                .collect::<Result<_>>()?,
            cni_del_timeout: seconds("cni-del-timeout", self.cni_del_timeout.or(file.cni_del_timeout))?,
            oci_runtime: self.oci_runtime.or(file.oci_runtime),
            cgroup_driver: match self.cgroup_driver.or(file.cgroup_driver) {
                Some(DriverChoice::Cgroupfs) => Driver::Cgroupfs,
                Some(DriverChoice::Systemd) => Driver::Systemd,
                Some(DriverChoice::Auto) | None if sd_notify::booted().unwrap_or(false) => Driver::Systemd,
                Some(DriverChoice::Auto) | None => Driver::Cgroupfs,
            },
            registry_config_dir: path(self.registry_config_dir, file.registry_config_dir, "/etc/belay/certs.d")?,
            pull_stall_timeout: seconds("pull-stall-timeout", self.pull_stall_timeout.or(file.pull_stall_timeout))?,
            kubeconfig: self.kubeconfig.or(file.kubeconfig).map(absolute).transpose()?,
            // kubelet registers under the host name in lower case.
            node_name: self
                .node_name
                .or(file.node_name)
                .map_or_else(|| host::hostname().map(|name| name.to_lowercase()), Ok)?,
            stream_address: self.stream_address.or(file.stream_address).unwrap_or(([127, 0, 0, 1], 0).into()),
            metrics_address: self.metrics_address.or(file.metrics_address),
            log_format: self.log_format.or(file.log_format).unwrap_or(LogFormat::Text),
            log_filter: self.log_filter.or(file.log_filter).unwrap_or_else(|| "info".into()),
        })
    }
}

fn absolute(path: PathBuf) -> Result<PathBuf> {
    std::path::absolute(&path).with_context(|| format!("the path {path:?}"))
}

fn load(path: &Path) -> Result<Options> {
    let text = text::decode(&fs::read_limited(path, FILE_LIMIT)?).context(path.display())?;
    toml::from_str(&text).map_err(|error| {
        let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
        error!(Invalid, "{}, line {line}: {}", path.display(), error.message())
    })
}
