//! `belay config --from-containerd`: belay's settings from containerd's, and the names of those that have no counterpart.

mod keys;
mod registries;
mod runtimes;

use std::path::Path;

use toml::Value;

use self::keys::Keys;
use super::doctor::nri::LAUNCHED_PLUGINS;
use super::settings::{Given, read_key};
use crate::base::error::Result;
use crate::host::fs;

/// They concern containerd's own processes, sockets and storage, or tune what belay does by itself.
const IGNORED: &str = "cgroup disabled_plugins grpc oom_score plugin_dir required_plugins state temp timeouts ttrpc";
const IGNORED_IN_CRI: &str = "concurrent_layer_fetch_buffer disable_hugetlb_controller disable_snapshot_annotations \
    disable_tcp_service discard_unpacked_layers drain_exec_sync_io_timeout enable_criu ignore_deprecation_warnings \
    image_pull_with_sync_fs max_concurrent_downloads netns_mounts_under_state_dir restrict_oom_score_adj sandbox_image \
    stats_collect_period stats_retention_period stream_idle_timeout tolerate_missing_hugetlb_controller use_local_image_pull";
/// The kinds of plugin that are part of containerd's own machinery.
const IGNORED_PLUGINS: [&str; 11] = [
    "differ",
    "gc",
    "internal",
    "metadata",
    "monitor",
    "mount-handler",
    "runtime",
    "server",
    "service",
    "shim",
    "snapshotter",
];
/// These have the same name and values in belay, but for the hyphens.
const SWITCHES: [&str; 3] =
    ["device_ownership_from_security_context", "enable_unprivileged_ports", "enable_unprivileged_icmp"];

/// The keys of NRI's default validator, with their values for `nri-reject`.
const REJECTED: [(&str, &str); 5] = [
    ("reject_oci_hook_adjustment", "hooks"),
    ("reject_sysctl_adjustment", "sysctls"),
    ("reject_runtime_default_seccomp_adjustment", "default-seccomp"),
    ("reject_unconfined_seccomp_adjustment", "unconfined-seccomp"),
    ("reject_custom_seccomp_adjustment", "custom-seccomp"),
];

#[derive(Default)]
pub struct Conversion {
    pub given: Vec<Given>,
    /// Each names a key, and says why.
    pub not_carried: Vec<String>,
}

/// Inline mirrors and logins are written to `hosts_dir`.
pub fn convert(file: &Path, hosts_dir: Option<&Path>) -> Result<Conversion> {
    let mut top = Keys::load(&std::path::absolute(file)?)?;
    let mut conversion = Conversion::default();
    let (mut cri, mut plugins) = (top.section("cri"), top.section("plugins"));
    conversion.runtimes(cri.section("containerd"))?;
    let mut transfer = plugins.section("io.containerd.transfer.v1.local");
    conversion.registries(cri.section("registry"), transfer.text("config_path"), hosts_dir)?;
    conversion.network(cri.section("cni"));
    conversion.images(&mut cri);
    conversion.containers(cri);
    conversion.plugins(plugins);
    conversion.daemon(top);
    Ok(conversion)
}

impl Conversion {
    fn set(&mut self, key: &str, value: Option<impl Into<Value>>) {
        match value.map(|value| read_key(key, value.into())) {
            Some(Ok(values)) => self.given.push((key.into(), values)),
            Some(Err(error)) => self.not_carried.push(error.message),
            None => {}
        }
    }

    fn refuse(&mut self, keys: &Keys, key: &str, why: &str) {
        self.not_carried.push(format!("{}: {why}", keys.name_of(key)));
    }

    fn finish(&mut self, keys: Keys) {
        self.not_carried.extend(keys.rest().into_iter().map(|name| format!("{name}: belay has no such setting")));
    }

    fn network(&mut self, mut cni: Keys) {
        let several = cni.take::<Vec<String>>("bin_dirs").filter(|dirs| !dirs.is_empty());
        self.set("cni-bin-dir", cni.text("bin_dir").map(|dir| vec![dir]).or(several));
        self.set("cni-conf-dir", cni.text("conf_dir"));
        self.set("cni-conf-template", cni.text("conf_template"));
        cni.ignore("setup_serially use_internal_loopback");
        cni.ignore_if("max_conf_num", 1);
        cni.ignore_if("ip_pref", "ipv4");
        self.finish(cni);
    }

    fn images(&mut self, cri: &mut Keys) {
        let mut pinned = cri.take::<toml::Table>("pinned_images").unwrap_or_default();
        // belay needs no pause image.
        pinned.remove("sandbox");
        self.set("pinned-image", Some(Vec::from_iter(pinned.into_iter().map(|(_, image)| image))));
        cri.ignore_if("image_pull_progress_timeout", "5m0s");
        self.set("pull-stall-timeout", cri.text("image_pull_progress_timeout"));
        cri.ignore_if("snapshotter", "overlayfs");
        let mut decryption = cri.section("image_decryption");
        decryption.ignore_if("key_model", "node");
        self.finish(decryption);
    }

    fn containers(&mut self, mut cri: Keys) {
        for key in SWITCHES {
            self.set(&key.replace('_', "-"), cri.take::<bool>(key));
        }
        self.set("unset-seccomp-profile", cri.text("unset_seccomp_profile"));
        let line_size = |size: i64| if size > 0 { size.to_string() } else { "unlimited".into() };
        self.set("max-container-log-line-size", cri.take("max_container_log_line_size").map(line_size));
        self.set("selinux", Some(if cri.take("enable_selinux") == Some(true) { "auto" } else { "off" }));
        self.set("cdi-spec-dir", cri.take::<Vec<String>>("cdi_spec_dirs").filter(|dirs| !dirs.is_empty()));
        if cri.take("enable_cdi") == Some(false) {
            self.refuse(&cri, "enable_cdi", "belay always gives a container the CDI devices that it asks for");
        }
        let (host, port) = (cri.text("stream_server_address"), cri.text("stream_server_port"));
        let host = host.map_or("127.0.0.1".into(), |host| if host.contains(':') { format!("[{host}]") } else { host });
        self.set("stream-address", Some(format!("{host}:{}", port.as_deref().unwrap_or("0"))));
        cri.ignore_if("selinux_category_range", 1024);
        cri.ignore(IGNORED_IN_CRI);
        self.finish(cri);
    }

    fn plugins(&mut self, mut plugins: Keys) {
        for (name, mut plugin) in plugins.sections() {
            match name.split('.').nth(2).unwrap_or_default() {
                kind if IGNORED_PLUGINS.contains(&kind) => {}
                // It verifies nothing until that directory has programs.
                "image-verifier" if plugin.text("bin_dir").is_none_or(|dir| !Path::new(&dir).exists()) => {}
                "image-verifier" => self.refuse(&plugin, "bin_dir", "belay does not verify images"),
                "nri" => self.nri(plugin),
                _ => self.finish(plugin),
            }
        }
    }

    fn nri(&mut self, mut nri: Keys) {
        let is_off = nri.take("disable") == Some(true);
        let (is_closed, socket) = (nri.take("disable_connections") == Some(true), nri.text("socket_path"));
        self.set("nri-socket", if is_off || is_closed { Some(String::new()) } else { socket });
        if is_off {
            return;
        }
        self.set("nri-registration-timeout", nri.text("plugin_registration_timeout"));
        self.set("nri-request-timeout", nri.text("plugin_request_timeout"));
        let launched = nri.text("plugin_path").unwrap_or(LAUNCHED_PLUGINS.into());
        if fs::names_in(launched.as_ref()).is_ok_and(|programs| !programs.is_empty()) {
            self.refuse(
                &nri,
                "plugin_path",
                &format!("belay launches no plugins; run those in {launched} as services"),
            );
        }
        nri.ignore("plugin_config_path");
        let mut validator = nri.section("default_validator");
        if validator.take("enable") == Some(true) {
            self.set("nri-required-plugin", validator.take::<Vec<String>>("required_plugins"));
            self.set("nri-tolerate-missing-annotation", validator.text("tolerate_missing_plugins_annotation"));
            let rejected = REJECTED.into_iter().filter(|(key, _)| validator.take(key) == Some(true));
            self.set("nri-reject", Some(Vec::from_iter(rejected.map(|(_, kind)| kind))));
            // belay always does.
            validator.ignore("reject_namespace_adjustment");
            self.finish(validator);
        }
        self.finish(nri);
    }

    fn daemon(&mut self, mut top: Keys) {
        if let Some(root) = top.text("root").filter(|root| Path::new(root) != "/var/lib/containerd") {
            self.refuse(
                &top,
                "root",
                &format!("belay cannot share {root}; to use that disk, set root to a new directory on it"),
            );
        }
        let mut debug = top.section("debug");
        let level =
            debug.text("level").map(|level| if matches!(&*level, "fatal" | "panic") { "error".into() } else { level });
        self.set("log-filter", level);
        self.set("log-format", debug.text("format"));
        let mut metrics = top.section("metrics");
        if metrics.text("address").is_some() {
            self.refuse(&metrics, "address", "belay's metrics have other names; metrics-address serves them");
        }
        // containerd lists these two by default, and they do nothing without their program.
        let mut processors = top.section("stream_processors");
        processors.ignore("io.containerd.ocicrypt.decoder.v1.tar io.containerd.ocicrypt.decoder.v1.tar.gzip");
        self.finish(processors);
        top.ignore(IGNORED);
        self.finish(top);
    }
}
