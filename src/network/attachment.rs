//! Everything that the plugins are told about one pod. It is saved before ADD, so that DEL can repeat it exactly.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::config::{Network, Plugin};
use crate::base::api::{PodSandboxConfig, PodSandboxMetadata};
use crate::base::error::Result;
use crate::base::id::Id;
use crate::format_err;

/// The pod's interface, by Kubernetes convention.
pub const INTERFACE: &str = "eth0";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// Each plugin has its `runtimeConfig`.
    pub network: Network,
    /// `CNI_ARGS`.
    pub args: String,
}

impl Attachment {
    pub fn new(mut network: Network, id: &Id, pod: &PodSandboxConfig) -> Result<Self> {
        let offered = capabilities(pod)?;
        for plugin in &mut network.plugins {
            let declared = |name: &String| plugin.get("capabilities").is_some_and(|declared| declared[name] == true);
            let given: Plugin =
                offered.iter().filter(|(name, _)| declared(name)).map(|(k, v)| (k.clone(), v.clone())).collect();
            if !given.is_empty() {
                plugin.insert("runtimeConfig".into(), given.into());
            }
        }
        let PodSandboxMetadata { namespace, name, uid, .. } = pod.metadata.clone().unwrap_or_default();
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={uid}"
        );
        Ok(Self { network, args })
    }

    /// Whether both were made from the same config, whatever their pods.
    pub fn has_config_of(&self, other: &Self) -> bool {
        let config = |attachment: &Self| {
            let mut network = attachment.network.clone();
            network.plugins.iter_mut().for_each(|plugin| drop(plugin.remove("runtimeConfig")));
            network
        };
        config(self) == config(other)
    }
}

/// Those that a plugin of an attachment is told to publish, such as `8080/tcp`.
pub fn host_ports(plugin: &Plugin) -> Vec<String> {
    let mappings = plugin.get("runtimeConfig").and_then(|given| given["portMappings"].as_array()).into_iter().flatten();
    mappings.map(|one| format!("{}/{}", one["hostPort"], one["protocol"].as_str().unwrap_or_default())).collect()
}

fn capabilities(pod: &PodSandboxConfig) -> Result<Plugin> {
    let published = pod.port_mappings.iter().filter(|mapping| mapping.host_port != 0);
    let ports: Vec<_> = published
        .map(|mapping| {
            let protocol = mapping.protocol().as_str_name().to_lowercase();
            json!({"hostPort": mapping.host_port, "containerPort": mapping.container_port, "protocol": protocol, "hostIP": mapping.host_ip})
        })
        .collect();
    let dns = pod
        .dns_config
        .as_ref()
        .map(|dns| json!({"servers": dns.servers, "searches": dns.searches, "options": dns.options}));
    let cgroup = Some(pod.cgroup_parent()).filter(|parent| !parent.is_empty());
    let offered = [
        ("portMappings", (!ports.is_empty()).then(|| ports.into())),
        ("bandwidth", bandwidth(pod)?),
        ("dns", dns),
        ("cgroupPath", cgroup.map(|parent| json!(parent))),
        ("io.kubernetes.cri.pod-annotations", Some(json!(pod.annotations))),
    ];
    Ok(offered.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect())
}

/// The `bandwidth` capability, from the pod's annotations.
pub fn bandwidth(pod: &PodSandboxConfig) -> Result<Option<Value>> {
    let mut limits = Plugin::new();
    for direction in ["ingress", "egress"] {
        let key = format!("kubernetes.io/{direction}-bandwidth");
        let Some(text) = pod.annotations.get(&key) else { continue };
        let rate = quantity(text).filter(|rate| (1e3..=1e15).contains(rate));
        let rate = rate.ok_or_else(|| {
            format_err!(Invalid, "annotation {key}: {text:?} is not a rate from 1k to 1P bits a second")
        })?;
        limits.insert(format!("{direction}Rate"), (rate.ceil() as u64).into());
        // The plugin insists on a burst. Kubernetes has no word for one, so it is as large as plugins accept.
        limits.insert(format!("{direction}Burst"), i32::MAX.into());
    }
    Ok((!limits.is_empty()).then(|| limits.into()))
}

/// A Kubernetes quantity such as `10M`, `1.5Gi` or `1e6`.
fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power =
        |prefixes: [&str; 6]| prefixes.iter().position(|prefix| *prefix == &text[number.len()..]).map(|n| n as i32);
    let decimal = power(["", "k", "M", "G", "T", "P"]).map(|power| 1000f64.powi(power));
    let binary = power(["", "Ki", "Mi", "Gi", "Ti", "Pi"]).map(|power| 1024f64.powi(power));
    Some(number.parse::<f64>().ok()? * decimal.or(binary)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_as_in_kubernetes() {
        for (text, bits) in [("10M", 1e7), ("1.5Ki", 1536.0), ("2e6", 2e6), ("5000", 5e3)] {
            assert_eq!(quantity(text), Some(bits), "{text}");
        }
        for text in ["", "M", "10Mbps", "10K", "1 M", "inf"] {
            assert_eq!(quantity(text), None, "{text}");
        }
    }
}
