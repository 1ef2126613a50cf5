//! What a pod has consumed.

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::base::api::{
    LinuxPodSandboxStats, NetworkInterfaceUsage, NetworkUsage, PodSandboxAttributes, PodSandboxStats, ProcessUsage,
    UInt64Value,
};
use crate::base::error::Result;
use crate::ensure;
use crate::host::cgroup::Usage;
use crate::host::{now, quota};
use crate::monitor::progress::Progress;
use crate::network::INTERFACE;
use crate::pod::Sandbox;

/// What cannot be read is absent.
pub async fn of_sandbox(sandbox: &Arc<Sandbox>) -> Result<PodSandboxStats> {
    let mut created = sandbox.containers();
    created.retain(|container| !matches!(container.progress(), Progress::Creating));
    let containers = try_join_all(created.iter().map(|container| container.stats())).await?;
    let this = sandbox.clone();
    let linux = quota::STATS.run(move || {
        let cgroups = &this.node.cgroups;
        let usage = this.own_parent().map(|parent| cgroups.usage(&parent.path));
        let Usage { cpu, memory, io, .. } = usage.unwrap_or_default();
        let process_count = this.count_processes().ok().map(|count| UInt64Value { value: count as u64 });
        let cpu = cpu.map(|cpu| this.cpu.rate(cpu));
        let process = Some(ProcessUsage { timestamp: now(), process_count });
        Ok(LinuxPodSandboxStats { cpu, memory, io, process, containers, network: network_usage(&this).ok() })
    });
    let config = &sandbox.record.config;
    let attributes = PodSandboxAttributes {
        id: sandbox.id.to_string(),
        metadata: config.metadata.clone(),
        labels: config.labels.clone(),
        annotations: config.annotations.clone(),
    };
    Ok(PodSandboxStats { attributes: Some(attributes), linux: Some(linux.await?) })
}

/// A line of `/proc/net/dev`.
pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

/// All but loopback. Blocks.
pub fn interfaces_of(sandbox: &Sandbox) -> Result<Vec<Interface>> {
    let table = sandbox.in_network(|| Ok(std::fs::read_to_string("/proc/thread-self/net/dev")?))?;
    let interface = |line: &str| {
        let (name, counters) = line.split_once(':')?;
        let counters: Vec<u64> = counters.split_whitespace().map_while(|counter| counter.parse().ok()).collect();
        let traffic = |column: usize| {
            let &[bytes, packets, errors, dropped] = counters.get(column..)?.first_chunk()?;
            Some(Traffic { bytes, packets, errors, dropped })
        };
        Some(Interface { name: name.trim().into(), received: traffic(0)?, sent: traffic(8)? })
    };
    Ok(table.lines().filter_map(interface).filter(|interface| interface.name != "lo").collect())
}

fn network_usage(sandbox: &Sandbox) -> Result<NetworkUsage> {
    let value = |value| Some(UInt64Value { value });
    let usage = |Interface { name, received, sent }| NetworkInterfaceUsage {
        name,
        rx_bytes: value(received.bytes),
        rx_errors: value(received.errors),
        tx_bytes: value(sent.bytes),
        tx_errors: value(sent.errors),
    };
    let mut interfaces: Vec<_> = interfaces_of(sandbox)?.into_iter().map(usage).collect();
    // kubelet panics on network stats that have no default interface, and a host may have no eth0.
    ensure!(!interfaces.is_empty(), NotFound, "there is only a loopback interface");
    let default = interfaces.iter().position(|interface| interface.name == INTERFACE).unwrap_or(0);
    Ok(NetworkUsage { timestamp: now(), default_interface: Some(interfaces.remove(default)), interfaces })
}
