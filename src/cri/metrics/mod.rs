//! ListPodSandboxMetrics: the series that cadvisor would give, under its names and labels.

mod readings;
mod table;

use std::path::Path;
use std::sync::Arc;

use self::readings::{CgroupFiles, Processes, Source};
use self::table::{Series, TABLE};
use super::stats::interfaces_of;
use crate::base::api::{ContainerMetrics, Metric, MetricDescriptor, MetricType, PodSandboxMetrics, UInt64Value};
use crate::base::error::Result;
use crate::cadvisor::{Description, NAME_LABEL};
use crate::host::quota;
use crate::pod::{Pods, Sandbox};

/// Of every series, before its own.
const LABELS: [&str; 6] = ["container", "id", "image", "name", "namespace", "pod"];
/// The interfaces that cadvisor leaves out, which a pod on the host's network would otherwise have for each other pod.
const IGNORED_INTERFACES: [&str; 3] = ["veth", "docker", "nerdctl"];

pub fn descriptors() -> Vec<MetricDescriptor> {
    let describe = |series: &Series| MetricDescriptor {
        name: series.name.into(),
        help: series.help.into(),
        label_keys: LABELS.iter().chain(series.source.labels()).map(|key| key.to_string()).collect(),
    };
    TABLE.iter().map(describe).collect()
}

/// One pod at a time, so that a scrape leaves threads for the stats that eviction needs.
pub async fn of_all(pods: &Pods) -> Result<Vec<PodSandboxMetrics>> {
    let mut all = Vec::new();
    for sandbox in pods.sandboxes("").into_iter().filter(|sandbox| sandbox.ensure_ready().is_ok()) {
        all.push(quota::STATS.run(move || Ok(of_pod(&sandbox))).await?);
    }
    Ok(all)
}

/// What cannot be read is absent. Blocks.
fn of_pod(sandbox: &Arc<Sandbox>) -> PodSandboxMetrics {
    let cgroups = &sandbox.node.cgroups;
    let mut metrics = Vec::new();
    if let Some(parent) = sandbox.own_parent() {
        let files = CgroupFiles::new(cgroups, &parent.path);
        let read = |source: &Source| source.of_cgroup(&files, sandbox.record.created_at);
        metrics.extend(collect(&labels(sandbox, &parent.path, None), read));
    }
    if let Some(parent) = sandbox.parent() {
        let mut interfaces = interfaces_of(sandbox).unwrap_or_default();
        interfaces.retain(|interface| !IGNORED_INTERFACES.iter().any(|prefix| interface.name.starts_with(prefix)));
        let labels =
            labels(sandbox, &parent.container_cgroup(&sandbox.id).path, Some(Description::of_sandbox(sandbox)));
        metrics.extend(collect(&labels, |source| source.of_network(&interfaces)));
    }
    let container_metrics = sandbox.containers().into_iter().filter_map(|container| {
        let processes = Processes::of(container.pid()?, &container.processes().unwrap_or_default());
        let cgroup = &container.record.cgroup.path;
        let files = CgroupFiles::new(cgroups, cgroup);
        let read = |source: &Source| {
            [source.of_cgroup(&files, container.record.created_at), source.of_processes(&processes)].concat()
        };
        let metrics = collect(&labels(sandbox, cgroup, Some(Description::of_container(&container))), read);
        Some(ContainerMetrics { container_id: container.id.to_string(), metrics })
    });
    PodSandboxMetrics {
        pod_sandbox_id: sandbox.id.to_string(),
        metrics,
        container_metrics: container_metrics.collect(),
    }
}

/// The values of [`LABELS`]. The pod's own cgroup has no description.
fn labels(sandbox: &Sandbox, cgroup: &Path, described: Option<Description>) -> [String; 6] {
    let (container, image, name) = described.map_or_else(Default::default, |mut described| {
        (described.labels.remove(NAME_LABEL).unwrap_or_default(), described.image, described.name)
    });
    let pod = sandbox.metadata();
    [container, format!("/{}", cgroup.display()), image, name, pod.namespace.clone(), pod.name.clone()]
}

fn collect(labels: &[String], read: impl Fn(&Source) -> Vec<readings::Sample>) -> Vec<Metric> {
    let of_series = |series: &'static Series| {
        let kind = if series.is_counter() { MetricType::Counter } else { MetricType::Gauge };
        read(&series.source).into_iter().map(move |(own_labels, value)| Metric {
            name: series.name.into(),
            timestamp: 0,
            metric_type: kind.into(),
            label_values: [labels, &own_labels].concat(),
            value: Some(UInt64Value { value }),
        })
    };
    TABLE.iter().flat_map(of_series).collect()
}
