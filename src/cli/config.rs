//! The settings, each defined once: its flag, key, default, help and the forms that it takes.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgAction, Args};
use jiff::SignedDuration;
use tracing_subscriber::filter::Targets;

use super::{handler_setting, logging};
use crate::base::error::{Error, Result};
use crate::host::cgroup::Driver;
use crate::image::{Pin, Retention};
use crate::kube::{Access, Kubeconfig};
use crate::node::{HandlerSetting, KeyPattern, PodDefaults, Rlimit, SpecSettings};
use crate::nri;

const AUTO: &str = "auto";

#[derive(Args)]
#[group(skip)]
pub struct Config {
    /// The CRI socket, for root only
    #[arg(long, value_name = "PATH", value_parser = socket, default_value = "/run/belay/belay.sock")]
    pub socket: PathBuf,
    /// Records and images; survives a reboot
    #[arg(long, value_name = "DIR", value_parser = path, default_value = "/var/lib/belay")]
    pub root: PathBuf,
    /// Namespaces, mounts and sockets; does not survive a reboot
    #[arg(long, value_name = "DIR", value_parser = path, default_value = "/run/belay")]
    pub state: PathBuf,
    /// Where the CNI config is
    #[arg(long, value_name = "DIR", value_parser = path, default_value = "/etc/cni/net.d")]
    pub cni_conf_dir: PathBuf,
    /// Where CNI plugins are; takes several, and the first match counts
    #[arg(long, value_name = "DIR", value_parser = path, value_delimiter = ':')]
    #[arg(default_values = ["/opt/cni/bin", "/usr/lib/cni"])]
    pub cni_bin_dir: Vec<PathBuf>,
    /// A Go template from which a CNI config is written, once kubelet has given the node's pod CIDR
    #[arg(long, value_name = "FILE", value_parser = path)]
    pub cni_conf_template: Option<PathBuf>,
    /// How long one plugin's DEL may take before it is killed and retried
    #[arg(long, value_name = "SECS", value_parser = some_seconds, default_value = "60")]
    pub cni_del_timeout: Duration,
    /// How long a DEL that fails holds its pod before it is deferred, or forever
    #[arg(long, value_name = "SECS", value_parser = seconds_or_forever, default_value = "20")]
    pub cni_del_hold: Duration,
    /// The OCI runtime, as a name on PATH or a path; if unset, crun if it works on this host, else runc
    #[arg(long, value_name = "PROGRAM", value_parser = program)]
    pub oci_runtime: Option<PathBuf>,
    /// An OCI runtime that a RuntimeClass can name, such as gvisor=/usr/bin/runsc; takes several
    #[arg(long, value_name = "NAME=PROGRAM", value_parser = handler_setting::parse)]
    pub runtime_handler: Vec<HandlerSetting>,
    /// Where the specs of CDI devices are; takes several, and the last match counts
    #[arg(long, value_name = "DIR", value_parser = path, value_delimiter = ':')]
    #[arg(default_values = ["/etc/cdi", "/var/run/cdi"])]
    pub cdi_spec_dir: Vec<PathBuf>,
    /// A resource limit of containers, such as nofile=65536:1048576; takes several. The others are the daemon's own
    #[arg(long, value_name = "NAME=SOFT:HARD", value_parser = converted::<Rlimit>)]
    rlimit: Vec<Rlimit>,
    /// Whether a container's devices belong to its runAsUser and runAsGroup, and not to their owner on the node
    #[arg(long, value_name = "BOOL", default_value = "false", action = ArgAction::Set)]
    device_ownership_from_security_context: bool,
    /// Whether a privileged container gets only the devices that it asks for
    #[arg(long, value_name = "BOOL", default_value = "false", action = ArgAction::Set)]
    privileged_without_host_devices: bool,
    /// Whether any user may bind ports below 1024 in a pod's own network
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    enable_unprivileged_ports: bool,
    /// Whether any user may ping in a pod's own network
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    enable_unprivileged_icmp: bool,
    /// The seccomp profile for a request that names none: unconfined, runtime/default or localhost/PATH
    #[arg(long, value_name = "PROFILE", value_parser = seccomp_profile, default_value = "unconfined")]
    unset_seccomp_profile: String,
    /// A longer line of a container's output is split in its log; a size, or unlimited
    #[arg(long, value_name = "SIZE", value_parser = line_size, default_value = "16KiB")]
    max_container_log_line_size: usize,
    /// An annotation of a pod that goes into its containers' OCI specs, such as dev.gvisor.*; takes several
    #[arg(long, value_name = "PATTERN", value_parser = converted::<KeyPattern>)]
    pod_annotations: Vec<KeyPattern>,
    /// An annotation of a container that goes into its OCI spec; takes several
    #[arg(long, value_name = "PATTERN", value_parser = converted::<KeyPattern>)]
    container_annotations: Vec<KeyPattern>,
    /// Whether pods get SELinux labels: off, or auto, which means where the host's policy has types for containers
    #[arg(long, value_name = "MODE", value_parser = is_auto, default_value = AUTO, action = ArgAction::Set)]
    pub selinux: bool,
    /// cgroupfs, systemd, or auto, which means systemd where systemd runs
    #[arg(long, value_name = "DRIVER", value_parser = driver, default_value = "auto")]
    pub cgroup_driver: Driver,
    /// Mirrors and certificates, as HOST/hosts.toml; takes several, and the first that has the registry counts
    #[arg(long, value_name = "DIR", value_parser = path, value_delimiter = ':', default_value = "/etc/belay/certs.d")]
    pub registry_config_dir: Vec<PathBuf>,
    /// How long a registry may be silent before a pull gives that host up; 0 means for ever
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = "60")]
    pub pull_stall_timeout: Duration,
    /// The most connections over which one layer is fetched; 1 means that no range is ever asked for
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=32), default_value = "16")]
    pub pull_connections: u8,
    /// Whether a pod's images are fetched as soon as it has its sandbox, before kubelet asks for them
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, default_value = "true")]
    pub prefetch_images: bool,
    /// How long a pull that was cancelled or has failed keeps what has arrived; 0 means not at all
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = "3600")]
    pull_keep_time: Duration,
    /// The most disk space that such pulls keep together, such as 500MiB or 20GiB
    #[arg(long, value_name = "SIZE", value_parser = bytes, default_value = "20GiB")]
    pull_keep_size: u64,
    /// They keep nothing while less than this share of the disk is free; kubelet's own default is 15%
    #[arg(long, value_name = "PERCENT", value_parser = percent, default_value = "15%")]
    pull_keep_min_free: u8,
    /// An image that kubelet's garbage collection leaves alone, such as app:1, app:* or example.com/base/*; takes several
    #[arg(long, value_name = "NAME", value_parser = pin)]
    pub pinned_image: Vec<Pin>,
    /// Lets belay hear of deleted pods and post Events; auto is kubelet's own file, and an empty value means off
    #[arg(long, value_name = "FILE", value_parser = auto_or_path_or_off, default_value = AUTO)]
    kubeconfig: PathBuf,
    /// This node's name in the cluster; if unset, the name in the kubeconfig's credential, or else the host name
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// kubelet's staticPodPath, where belay sees that a static pod is withdrawn; an empty value means off
    #[arg(long, value_name = "PATH", value_parser = path_or_off, default_value = "/etc/kubernetes/manifests")]
    static_pod_path: PathBuf,
    /// CRI-O's socket, where cadvisor asks for names and where kubeadm and crictl look for a runtime; an empty value means off
    #[arg(long, value_name = "PATH", value_parser = path_or_off, default_value = "/var/run/crio/crio.sock")]
    cadvisor_socket: PathBuf,
    /// Where NRI plugins connect; an empty value means off
    #[arg(long, value_name = "PATH", value_parser = path_or_off, default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
    /// How long an NRI plugin may take to register, once it has connected
    #[arg(long, value_name = "SECS", value_parser = some_seconds, default_value = "5")]
    nri_registration_timeout: Duration,
    /// How long an NRI plugin may take to answer before it is dropped
    #[arg(long, value_name = "SECS", value_parser = some_seconds, default_value = "2")]
    nri_request_timeout: Duration,
    /// An NRI plugin without which no container is created; takes several
    #[arg(long, value_name = "NAME")]
    nri_required_plugin: Vec<String>,
    /// An annotation that, set to true, lets a pod start without its required NRI plugins
    #[arg(long, value_name = "KEY")]
    nri_tolerate_missing_annotation: Option<String>,
    /// What no NRI plugin may change: hooks, sysctls, default-seccomp, unconfined-seccomp or custom-seccomp; takes several
    #[arg(long, value_name = "KIND", hide_possible_values = true)]
    nri_reject: Vec<nri::Restricted>,
    /// Where exec, attach and port-forward are served; port 0 means any free one
    #[arg(long, value_name = "IP:PORT", value_parser = address, default_value = "127.0.0.1:0")]
    pub stream_address: SocketAddr,
    /// Where Prometheus metrics are served; off if unset
    #[arg(long, value_name = "IP:PORT", value_parser = address)]
    pub metrics_address: Option<SocketAddr>,
    /// The log's format: text or json
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "text")]
    pub log_format: logging::Format,
    /// What is logged: a level, or a list such as warn,belay::image=debug
    #[arg(long, value_name = "FILTER", value_parser = logging::parse_filter, default_value = "info")]
    pub log_filter: Targets,
}

impl Config {
    /// `None` if belay is to leave the API server alone.
    pub fn api_access(&self) -> Option<Access> {
        let kubeconfig = match self.kubeconfig.to_str() {
            Some("") => return None,
            Some(AUTO) => Kubeconfig::Kubelets,
            _ => Kubeconfig::At(self.kubeconfig.clone()),
        };
        Some(Access { kubeconfig, node_name: self.node_name.clone() })
    }

    pub fn spec_settings(&self) -> SpecSettings {
        SpecSettings {
            rlimit: Some(self.rlimit.clone()),
            privileged_without_host_devices: Some(self.privileged_without_host_devices),
            pod_annotations: Some(self.pod_annotations.clone()),
            container_annotations: Some(self.container_annotations.clone()),
        }
    }

    pub fn pod_defaults(&self) -> PodDefaults {
        PodDefaults {
            unprivileged_ports: self.enable_unprivileged_ports,
            unprivileged_icmp: self.enable_unprivileged_icmp,
            device_ownership_from_security_context: self.device_ownership_from_security_context,
            unset_seccomp_profile: self.unset_seccomp_profile.clone(),
            longest_log_line: self.max_container_log_line_size,
        }
    }

    pub fn nri(&self) -> nri::Settings {
        nri::Settings {
            socket: Some(self.nri_socket.clone()).filter(|path| *path != *""),
            registration_timeout: self.nri_registration_timeout,
            request_timeout: self.nri_request_timeout,
            required_plugins: self.nri_required_plugin.clone(),
            tolerate_missing_annotation: self.nri_tolerate_missing_annotation.clone(),
            reject: self.nri_reject.clone(),
        }
    }

    pub fn retention(&self) -> Retention {
        Retention { time: self.pull_keep_time, bytes: self.pull_keep_size, min_free_percent: self.pull_keep_min_free }
    }

    pub fn static_pod_path(&self) -> Option<&Path> {
        Some(&*self.static_pod_path).filter(|path| *path != "")
    }

    pub fn cadvisor_socket(&self) -> Option<&Path> {
        Some(&*self.cadvisor_socket).filter(|path| *path != "")
    }

    /// The node's name, as far as it is known without the API server. kubelet uses it in lower case.
    pub fn likely_node_name(&self) -> Result<String> {
        Ok(self.node_name.clone().map_or_else(crate::host::hostname, Ok)?.trim().to_lowercase())
    }
}

fn path_or_off(text: &str) -> Result<PathBuf, String> {
    if text.is_empty() { Ok(PathBuf::new()) } else { path(text) }
}

fn auto_or_path_or_off(text: &str) -> Result<PathBuf, String> {
    if text == AUTO { Ok(AUTO.into()) } else { path_or_off(text) }
}

fn path(text: &str) -> Result<PathBuf, String> {
    std::path::absolute(text).map_err(|_| "it must be a path".into())
}

/// kubelet and crictl write a socket as a URL.
pub fn without_scheme(socket: &Path) -> &Path {
    socket.to_str().and_then(|url| url.strip_prefix("unix://")).map_or(socket, Path::new)
}

fn socket(text: &str) -> Result<PathBuf, String> {
    path(&without_scheme(Path::new(text)).to_string_lossy())
}

pub(super) fn program(text: &str) -> Result<PathBuf, String> {
    if text.contains('/') || text.is_empty() { path(text) } else { Ok(text.into()) }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let with_unit = || text.trim().parse::<SignedDuration>().ok().filter(|time| time.subsec_nanos() == 0);
    let seconds = text.trim().parse::<u32>().ok().or_else(|| with_unit()?.as_secs().try_into().ok());
    Ok(Duration::from_secs(seconds.ok_or("it must be a whole number of seconds, or a time such as 90s or 2m")?.into()))
}

fn seconds_or_forever(text: &str) -> Result<Duration, String> {
    let is_forever = text.trim().eq_ignore_ascii_case("forever");
    if is_forever { Ok(Duration::MAX) } else { seconds(text).map_err(|error| format!("{error}, or forever")) }
}

fn some_seconds(text: &str) -> Result<Duration, String> {
    Some(seconds(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "it must be at least 1 second".into())
}

fn bytes(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.0).map_err(|_| "it must be a size, such as 500MiB or 20GiB".into())
}

fn line_size(text: &str) -> Result<usize, String> {
    let size = if text.trim() == "unlimited" { Ok(u64::MAX) } else { bytes(text) };
    let size = size.ok().filter(|size| *size > 0).ok_or("it must be a size such as 16KiB, or unlimited")?;
    Ok(size.try_into().unwrap_or(usize::MAX))
}

fn seccomp_profile(text: &str) -> Result<String, String> {
    let is_known =
        ["unconfined", "runtime/default", "docker/default"].contains(&text) || text.starts_with("localhost//");
    is_known
        .then(|| text.into())
        .ok_or_else(|| "it must be unconfined, runtime/default, or localhost/ and an absolute path".into())
}

fn converted<T: TryFrom<String, Error = String>>(text: &str) -> Result<T, String> {
    text.to_owned().try_into()
}

fn percent(text: &str) -> Result<u8, String> {
    let percent = text.trim().trim_end_matches('%').trim_end().parse().ok().filter(|percent| *percent <= 100);
    percent.ok_or_else(|| "it must be a whole percentage from 0 to 100, such as 15%".into())
}

fn pin(text: &str) -> Result<Pin, String> {
    text.parse().map_err(|error: Error| error.message)
}

fn driver(text: &str) -> Result<Driver, String> {
    match &*text.trim().to_lowercase() {
        "systemd" => Ok(Driver::Systemd),
        "auto" if sd_notify::booted().unwrap_or(false) => Ok(Driver::Systemd),
        "auto" | "cgroupfs" => Ok(Driver::Cgroupfs),
        _ => Err("it must be auto, cgroupfs or systemd".into()),
    }
}

fn is_auto(text: &str) -> Result<bool, String> {
    match &*text.trim().to_lowercase() {
        AUTO => Ok(true),
        "off" => Ok(false),
        _ => Err("it must be auto or off".into()),
    }
}

pub fn driver_name(driver: Driver) -> &'static str {
    if driver == Driver::Systemd { "systemd" } else { "cgroupfs" }
}

/// Also as Go programs write one.
fn address(text: &str) -> Result<SocketAddr, String> {
    let parsed = match text.trim().split_once(':') {
        Some(("", port)) => port.parse().ok().map(|port: u16| (Ipv4Addr::UNSPECIFIED, port).into()),
        Some(("localhost", port)) => port.parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()),
        _ => text.trim().parse().ok(),
    };
    parsed.ok_or_else(|| "it must be an address and a port, such as 127.0.0.1:9100 or [::1]:9100".into())
}
