//! A CDI spec file, read as the Go library reads it. An unknown field is refused, because a device whose edit was dropped would fail obscurely.

use std::collections::BTreeMap;
use std::path::Path;

use oci_spec::runtime::{LinuxDeviceType, LinuxIntelRdt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::base::error::{Context, Kind, Result};
use crate::base::text;
use crate::host::fs;
use crate::{ensure, format_err};

const FILE_LIMIT: u64 = 4 << 20;
const KEYS: &str = "additionalGids annotations args cdiVersion closID containerEdits containerPath deviceNodes devices \
    enableMonitoring env fileMode gid hookName hooks hostInterfaceName hostPath intelRdt kind l3CacheSchema major \
    memBwSchema minor mounts name netDevices options path permissions schemata timeout type uid";
const NOT_TEXT: [&str; 8] =
    ["additionalGids", "enableMonitoring", "fileMode", "gid", "major", "minor", "timeout", "uid"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    #[serde(rename = "cdiVersion")]
    _version: IgnoredAny,
    /// `VENDOR/CLASS`
    pub kind: String,
    #[serde(default, rename = "annotations")]
    _annotations: Option<BTreeMap<String, IgnoredAny>>,
    #[serde(default)]
    pub devices: Vec<Device>,
    /// For a container that gets any of the devices.
    #[serde(default)]
    pub container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Device {
    pub name: String,
    #[serde(default, rename = "annotations")]
    _annotations: Option<BTreeMap<String, IgnoredAny>>,
    #[serde(default)]
    pub container_edits: Edits,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub net_devices: Vec<NetDevice>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<Hook>,
    pub additional_gids: Vec<u32>,
    pub intel_rdt: Option<LinuxIntelRdt>,
}

/// What is left out is taken from the node's device.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DeviceNode {
    pub path: String,
    host_path: Option<String>,
    pub r#type: Option<LinuxDeviceType>,
    pub major: Option<i64>,
    pub minor: Option<i64>,
    pub file_mode: Option<u32>,
    pub permissions: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetDevice {
    pub host_interface_name: String,
    pub name: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    pub host_path: String,
    pub container_path: String,
    pub r#type: Option<String>,
    #[serde(default)]
    pub options: Vec<String>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hook {
    pub hook_name: HookName,
    pub path: String,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    /// In seconds.
    pub timeout: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HookName {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

/// Go matches a key in any case, takes a number or a boolean for text, and takes `null` and `""` for a missing field.
fn normalize(key: &str, value: Value) -> Value {
    let field = |(key, value): (String, Value)| {
        let key = KEYS.split_whitespace().find(|known| known.eq_ignore_ascii_case(&key)).map_or(key, Into::into);
        let value = normalize(&key, value);
        (!value.is_null() && (key != "type" || value != "")).then_some((key, value))
    };
    match value {
        Value::Object(fields) => fields.into_iter().filter_map(field).collect(),
        Value::Array(items) => items.into_iter().map(|item| normalize(key, item)).collect(),
        Value::Number(_) | Value::Bool(_) if !NOT_TEXT.contains(&key) => value.to_string().into(),
        other => other,
    }
}

impl Spec {
    /// `None` if the file's name is not a spec's. Blocks.
    pub fn read(file: &Path) -> Result<Option<Self>> {
        let parse = match file.extension().and_then(|extension| extension.to_str()) {
            Some("json") => Self::from_json,
            Some("yaml") => Self::from_yaml,
            _ => return Ok(None),
        };
        let bytes = fs::read_limited(file, FILE_LIMIT)?;
        let spec =
            text::decode(&bytes).and_then(|text| parse(&text)).and_then(Self::from_value).and_then(Self::checked);
        spec.map(Some).map_err(|error| error.within(file.display()).with_kind(Kind::Invalid))
    }

    fn from_value(spec: Value) -> Result<Self> {
        let spec = serde_path_to_error::deserialize(normalize("", spec));
        spec.map_err(|error| format_err!(Invalid, "{}, at {}", error.inner(), error.path()))
    }

    fn from_json(json: &str) -> Result<Value> {
        serde_json::from_str(json).map_err(|error| format_err!(Invalid, "{error}; {}", text::PASTED_TEXT_HINT))
    }

    fn from_yaml(yaml: &str) -> Result<Value> {
        // As for the Go programs that write and read specs, 0666 is octal.
        let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
        let spec = serde_saphyr::from_str_with_options(yaml, options);
        spec.map_err(|error| format_err!(Invalid, "{error}; {}", text::PASTED_TEXT_HINT))
    }

    fn checked(self) -> Result<Self> {
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c));
        let is_kind = self.kind.split_once('/').is_some_and(|(vendor, class)| is_name(vendor) && is_name(class));
        ensure!(is_kind, Invalid, "kind {:?} is not of the form VENDOR/CLASS", self.kind);
        self.container_edits.check()?;
        for Device { name, container_edits, .. } in &self.devices {
            ensure!(is_name(name), Invalid, "{name:?} is not a device's name");
            container_edits.check().with_context(|| format!("device {name:?}"))?;
        }
        Ok(self)
    }
}

impl Edits {
    pub fn append(&mut self, other: &Self) {
        let Self { env, device_nodes, net_devices, mounts, hooks, additional_gids, intel_rdt } = other.clone();
        self.env.extend(env);
        self.device_nodes.extend(device_nodes);
        self.net_devices.extend(net_devices);
        self.mounts.extend(mounts);
        self.hooks.extend(hooks);
        self.additional_gids.extend(additional_gids);
        self.intel_rdt = intel_rdt.or(self.intel_rdt.take());
    }

    /// The node's paths that must exist.
    pub fn host_paths(&self) -> impl Iterator<Item = &str> {
        let binds = self.mounts.iter().filter(|mount| mount.is_bind()).map(|mount| &*mount.host_path);
        binds.chain(self.device_nodes.iter().filter_map(DeviceNode::source))
    }

    fn check(&self) -> Result<()> {
        for variable in self.env.iter().chain(self.hooks.iter().flat_map(|hook| hook.env.iter().flatten())) {
            let is_whole = variable.split_once('=').is_some_and(|(name, _)| !name.is_empty());
            ensure!(is_whole && !variable.contains('\0'), Invalid, "env {variable:?} is not NAME=VALUE");
        }
        let in_container = self.device_nodes.iter().map(|node| &*node.path);
        let in_container = in_container.chain(self.mounts.iter().map(|mount| &*mount.container_path));
        for path in in_container.chain(self.host_paths()).chain(self.hooks.iter().map(|hook| &*hook.path)) {
            ensure!(path.starts_with('/') && !path.contains('\0'), Invalid, "{path:?} is not an absolute path");
        }
        for access in self.device_nodes.iter().filter_map(|node| node.permissions.as_deref()) {
            let is_known = access == "none" || access.chars().all(|c| "rwm".contains(c));
            ensure!(is_known, Invalid, "permissions {access:?} are not of \"rwm\"");
        }
        Ok(())
    }
}

impl DeviceNode {
    /// The node's device, unless the spec says all that is needed.
    pub fn source(&self) -> Option<&str> {
        let is_whole = self.r#type.is_some_and(|kind| kind == LinuxDeviceType::P || self.major > Some(0));
        (!is_whole).then(|| self.host_path())
    }

    pub fn host_path(&self) -> &str {
        self.host_path.as_deref().filter(|path| !path.is_empty()).unwrap_or(&self.path)
    }
}

impl Mount {
    /// Specs leave out the type of a bind mount, or its option, or both.
    pub fn is_bind(&self) -> bool {
        matches!(self.r#type.as_deref(), None | Some("bind" | "none"))
    }
}
