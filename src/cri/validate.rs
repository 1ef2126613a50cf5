//! Refuses bad requests before anything is acquired. Each error names the field.

use std::net::IpAddr;

use crate::base::api::{
    ContainerConfig, MountPropagation, NamespaceMode, PodSandboxConfig, PortMapping, Protocol, SupplementalGroupsPolicy,
};
use crate::base::error::{Context, Result};
use crate::network::attachment::bandwidth;
use crate::{ensure, format_err};

const LONGEST_NAME: usize = 512;
const LONGEST_HOSTNAME: usize = 64;

pub fn sandbox(config: Option<PodSandboxConfig>) -> Result<PodSandboxConfig> {
    let config = config.ok_or_else(|| format_err!(Invalid, "config is missing"))?;
    let metadata = config.metadata.as_ref().ok_or_else(|| format_err!(Invalid, "config.metadata is missing"))?;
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
        for (field, words) in [("servers", &dns.servers), ("searches", &dns.searches)] {
            words.iter().try_for_each(|entry| word(entry)).with_context(|| format!("dns_config.{field}"))?;
        }
        dns.options.iter().try_for_each(|option| line(option.trim())).context("dns_config.options")?;
    }
    // Ports and bandwidth are only for the CNI plugins, which a pod on the host's network does not have.
    if config.namespace_options().is_none_or(|options| options.network() != NamespaceMode::Node) {
        config.port_mappings.iter().filter(|mapping| mapping.host_port != 0).try_for_each(published_port)?;
        bandwidth(&config)?;
    }
    Ok(config)
}

fn published_port(mapping: &PortMapping) -> Result<()> {
    for (field, port) in [("container_port", mapping.container_port), ("host_port", mapping.host_port)] {
        ensure!((1..=65535).contains(&port), Invalid, "port_mappings.{field} {port} is not from 1 to 65535");
    }
    // A plugin could take an address that it cannot read for none, and publish the port on all.
    let host_ip = &mapping.host_ip;
    ensure!(
        host_ip.is_empty() || host_ip.parse::<IpAddr>().is_ok(),
        Invalid,
        "port_mappings.host_ip {host_ip:?} is not an address"
    );
    known::<Protocol>(mapping.protocol).context("port_mappings.protocol")
}

pub fn container(config: Option<ContainerConfig>) -> Result<ContainerConfig> {
    let config = config.ok_or_else(|| format_err!(Invalid, "config is missing"))?;
    let metadata = config.metadata.as_ref().ok_or_else(|| format_err!(Invalid, "config.metadata is missing"))?;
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

/// Text that stays on its line of a file.
fn line(text: &str) -> Result<()> {
    let breaks_line = |c: char| c.is_control() && c != '\t';
    ensure!(!text.contains(breaks_line), Invalid, "{text:?} has a line break or a control character");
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
    Enum::try_from(value).map(drop).map_err(|_| format_err!(Invalid, "{value} is not a known value"))
}
