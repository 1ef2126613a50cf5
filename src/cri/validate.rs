//! Refuses bad requests before anything is acquired. Each error names the field.

use std::net::IpAddr;

use crate::base::api::{
    ContainerConfig, MountPropagation, NamespaceMode, PodSandboxConfig, Protocol, SupplementalGroupsPolicy,
};
use crate::base::error::{Context, Result};
use crate::network::attachment::bandwidth;
use crate::{ensure, error};

const LONGEST_NAME: usize = 512;
const LONGEST_HOSTNAME: usize = 64;

pub fn sandbox(config: Option<PodSandboxConfig>, handler: &str) -> Result<PodSandboxConfig> {
    runtime_handler(handler)?;
    let config = config.ok_or_else(|| error!(Invalid, "config is missing"))?;
    let metadata = config.metadata.as_ref().ok_or_else(|| error!(Invalid, "config.metadata is missing"))?;
    name(&metadata.name).context("metadata.name")?;
    name(&metadata.namespace).context("metadata.namespace")?;
    // crictl leaves it out.
    optional(&metadata.uid, name).context("metadata.uid")?;
    optional(&config.hostname, name).context("hostname")?;
    ensure!(config.hostname.len() <= LONGEST_HOSTNAME, Invalid, "hostname is longer than {LONGEST_HOSTNAME} bytes");
    let log_directory = &config.log_directory;
    ensure!(
        log_directory.is_empty() || log_directory.starts_with('/'),
        Invalid,
        "log_directory {log_directory:?} is not absolute"
    );
    if let Some(dns) = &config.dns_config {
        for (field, words) in [("servers", &dns.servers), ("searches", &dns.searches), ("options", &dns.options)] {
            words.iter().try_for_each(|entry| word(entry)).with_context(|| format!("dns_config.{field}"))?;
        }
    }
    for mapping in &config.port_mappings {
        ensure!(
            (1..=65535).contains(&mapping.container_port),
            Invalid,
            "port_mappings.container_port {} is not from 1 to 65535",
            mapping.container_port
        );
        ensure!(
            (0..=65535).contains(&mapping.host_port),
            Invalid,
            "port_mappings.host_port {} is not from 0 to 65535",
            mapping.host_port
        );
        let host_ip = &mapping.host_ip;
        ensure!(
            host_ip.is_empty() || host_ip.parse::<IpAddr>().is_ok(),
            Invalid,
            "port_mappings.host_ip {host_ip:?} is not an address"
        );
        known::<Protocol>(mapping.protocol).context("port_mappings.protocol")?;
    }
    bandwidth(&config)?;
    Ok(config)
}

pub fn container(config: Option<ContainerConfig>) -> Result<ContainerConfig> {
    let config = config.ok_or_else(|| error!(Invalid, "config is missing"))?;
    let metadata = config.metadata.as_ref().ok_or_else(|| error!(Invalid, "config.metadata is missing"))?;
    ensure!(!metadata.name.is_empty(), Invalid, "metadata.name is empty");
    ensure!(config.image.as_ref().is_some_and(|image| !image.image.is_empty()), Invalid, "config.image is missing");
    // An unknown value would be read as the default, which may protect less.
    for mount in &config.mounts {
        known::<MountPropagation>(mount.propagation).context("mounts.propagation")?;
    }
    if let Some(security) = config.security() {
        known::<SupplementalGroupsPolicy>(security.supplemental_groups_policy).context("supplemental_groups_policy")?;
        security
            .namespace_options
            .iter()
            .try_for_each(|options| known::<NamespaceMode>(options.pid))
            .context("namespace_options.pid")?;
    }
    Ok(config)
}

pub fn runtime_handler(handler: &str) -> Result<()> {
    ensure!(handler.is_empty(), Invalid, "runtime_handler {handler:?} is unknown; belay has only the default handler");
    Ok(())
}

/// Text that stays one word on its line of a file.
fn word(text: &str) -> Result<()> {
    ensure!(!text.is_empty(), Invalid, "must not be empty");
    ensure!(text.len() <= LONGEST_NAME, Invalid, "is longer than {LONGEST_NAME} bytes");
    ensure!(
        !text.contains(|c: char| c.is_whitespace() || c.is_control()),
        Invalid,
        "{text:?} has a space or a control character"
    );
    Ok(())
}

/// A word that also stays one component of a path, and one value of CNI_ARGS. Plugins build paths from these.
fn name(text: &str) -> Result<()> {
    word(text)?;
    ensure!(
        !text.contains(['/', ';', '=']) && ![".", ".."].contains(&text),
        Invalid,
        "{text:?} must not be \"..\" or have \"/\", \";\" or \"=\""
    );
    Ok(())
}

fn optional(text: &str, check: fn(&str) -> Result<()>) -> Result<()> {
    if text.is_empty() { Ok(()) } else { check(text) }
}

fn known<Enum: TryFrom<i32>>(value: i32) -> Result<()> {
    Enum::try_from(value).map(drop).map_err(|_| error!(Invalid, "{value} is not a known value"))
}
