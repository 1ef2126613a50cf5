//! containerd's runtimes: the default one gives belay's top-level settings, and each gives a handler.

use std::path::Path;

use serde_json::Value as Json;
use toml::{Table, Value};

use super::Conversion;
use super::keys::{FILE_LIMIT, Keys};
use crate::base::error::{Context, Result};
use crate::base::text;
use crate::host::fs;

/// What belay mounts too, or containerd's CRI takes out again.
const USUAL_MOUNTS: [&str; 8] =
    ["/dev", "/dev/mqueue", "/dev/pts", "/dev/shm", "/proc", "/run", "/sys", "/sys/fs/cgroup"];
const USUAL_CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP \
    SETGID SETPCAP SETUID SYS_CHROOT";
/// The parts of a base spec that reach a container. CRI sets the others afresh.
const NOT_CARRIED: [&str; 7] = [
    "/annotations",
    "/hooks",
    "/linux/devices",
    "/linux/personality",
    "/linux/seccomp",
    "/linux/sysctl",
    "/process/user/umask",
];

impl Conversion {
    pub(super) fn runtimes(&mut self, mut containerd: Keys) -> Result<()> {
        let default = containerd.text("default_runtime_name").unwrap_or("runc".into());
        let mut runtimes = containerd.section("runtimes").sections();
        runtimes.sort_by_key(|(name, _)| *name != default);
        if default != "runc" && runtimes.first().is_none_or(|(name, _)| *name != default) {
            self.refuse(&containerd, "default_runtime_name", "no runtime of that name is defined");
        }
        let mut of_node = self.spec_settings(&mut Keys::default())?;
        for (name, mut runtime) in runtimes {
            let mut options = runtime.section("options");
            let binary = options.text("BinaryName");
            let program = match runtime.text("runtime_type").as_deref() {
                None | Some("io.containerd.runc.v1" | "io.containerd.runc.v2") => {
                    binary.clone().unwrap_or("runc".into())
                }
                Some("io.containerd.runsc.v1") => binary.clone().unwrap_or("runsc".into()),
                Some(shim) => {
                    self.refuse(&runtime, "", &format!("belay runs OCI runtimes, and no shim such as {shim}"));
                    continue;
                }
            };
            let mut handler = self.spec_settings(&mut runtime)?;
            let is_systemd = options.take::<bool>("SystemdCgroup");
            if name == default {
                // containerd's own choice of runc is left to belay, which prefers crun.
                self.set("oci-runtime", Some(&*program).filter(|program| *program != "runc"));
                self.set("cgroup-driver", is_systemd.map(|is_systemd| if is_systemd { "systemd" } else { "cgroupfs" }));
                handler.iter().for_each(|(key, value)| self.set(key, Some(value.clone())));
                of_node = handler.clone();
            }
            handler.retain(|key, value| of_node.get(key) != Some(value));
            // belay has this handler by itself.
            if name != "runc" || program != "runc" || !handler.is_empty() {
                handler.insert("path".into(), program.into());
                self.set("runtime-handler", Some(Table::from_iter([(name, handler.into())])));
            }
            options.ignore("CriuImagePath CriuPath CriuWorkPath Root ShimCgroup TypeUrl");
            runtime.ignore("io_type runtime_root");
            runtime.ignore_if("snapshotter", "overlayfs");
            ["sandboxer", "sandbox_mode"].into_iter().for_each(|key| runtime.ignore_if(key, "podsandbox"));
            self.finish(options);
            self.finish(runtime);
        }
        containerd.ignore("disable_snapshot_annotations discard_unpacked_layers");
        containerd.ignore("ignore_blockio_not_enabled_errors ignore_rdt_not_enabled_errors");
        containerd.ignore_if("snapshotter", "overlayfs");
        self.finish(containerd);
        Ok(())
    }

    /// Each key is there, since for a handler a missing one would mean the node's value.
    fn spec_settings(&mut self, runtime: &mut Keys) -> Result<Table> {
        let rlimits =
            runtime.text("base_runtime_spec").map(|file| self.base_spec(file.as_ref(), runtime)).transpose()?;
        let mut list = |key| Value::from(runtime.take::<Vec<String>>(key).unwrap_or_default());
        Ok(Table::from_iter([
            ("pod-annotations".into(), list("pod_annotations")),
            ("container-annotations".into(), list("container_annotations")),
            (
                "privileged-without-host-devices".into(),
                runtime.take("privileged_without_host_devices").unwrap_or(false).into(),
            ),
            ("rlimit".into(), rlimits.unwrap_or_default().into()),
        ]))
    }

    /// Returns its rlimits.
    fn base_spec(&mut self, file: &Path, runtime: &Keys) -> Result<Vec<String>> {
        let bytes = fs::read_limited(file, FILE_LIMIT).context(runtime.name_of("base_runtime_spec"))?;
        let spec: Json =
            serde_json::from_str(&text::decode(&bytes).context(file.display())?).context(file.display())?;
        let items = |pointer| spec.pointer(pointer).and_then(Json::as_array).into_iter().flatten();
        let texts = |pointer| items(pointer).filter_map(Json::as_str);

        let is_set = |value: &Json| !["null", "{}", "[]"].contains(&&*value.to_string());
        let mut lost = Vec::from_iter(
            NOT_CARRIED
                .into_iter()
                .filter(|part| spec.pointer(part).is_some_and(is_set))
                .map(|part| part[1..].replace('/', ".")),
        );
        let mounts = items("/mounts").filter_map(|mount| mount["destination"].as_str());
        lost.extend(mounts.filter(|path| !USUAL_MOUNTS.contains(path)).map(|path| format!("the mount {path}")));
        let variables = texts("/process/env").filter_map(|variable| variable.split('=').next());
        lost.extend(variables.filter(|name| *name != "PATH").map(|name| format!("the variable {name}")));
        let mut capabilities =
            Vec::from_iter(texts("/process/capabilities/bounding").map(|name| name.trim_start_matches("CAP_")));
        capabilities.sort();
        if spec.pointer("/process/capabilities").is_some()
            && !capabilities.into_iter().eq(USUAL_CAPABILITIES.split_whitespace())
        {
            lost.push("process.capabilities".into());
        }
        if !lost.is_empty() {
            let why = format!("belay carries only the rlimits of {}, and not {}", file.display(), lost.join(", "));
            self.refuse(runtime, "base_runtime_spec", &why);
        }

        let number = |value: &Json| match value.as_u64().unwrap_or(0) {
            u64::MAX => "unlimited".into(),
            number => number.to_string(),
        };
        let limit = |limit: &Json| {
            let name = limit["type"].as_str().unwrap_or_default().trim_start_matches("RLIMIT_").to_lowercase();
            format!("{name}={}:{}", number(&limit["soft"]), number(&limit["hard"]))
        };
        Ok(items("/process/rlimits").map(limit).collect())
    }
}
