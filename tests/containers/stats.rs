//! What kubelet's summary and eviction read.

use belay_lab::api::*;
use belay_lab::prelude::{Code, Context, Refusal, Result, ensure, eventually, pod};

use crate::rig::{Rig, idle, script};

with_each_runtime!(
    container_stats_follow_cpu_memory_and_the_writable_layer,
    pod_stats_add_up_the_containers_and_count_the_network,
);

const MIB: u64 = 1 << 20;
const BUSY: &str = "dd if=/dev/zero of=/dev/shm/held bs=1M count=20; dd if=/dev/zero of=/written bs=1M count=5
    n=0; while [ $((n += 1)) -lt 30000 ]; do :; done";

fn value(number: Option<UInt64Value>) -> Result<u64> {
    Ok(number.context("a figure is missing")?.value)
}

async fn container_stats_follow_cpu_memory_and_the_writable_layer(rig: &mut Rig<'_>) -> Result<()> {
    let (web, other) = (rig.pod().await?, rig.pod_of(pod("other").host_network()).await?);
    let mut config = idle("app").with(|config| config.resources().memory_limit_in_bytes = 128 << 20);
    config.labels.insert("tier".into(), "front".into());
    let (id, bystander) = (web.launch(&config).await?, other.launch(&idle("app")).await?);
    let ended = web.finish(&script("true")).await?.id;
    let stats_of = async |id: &str| {
        let reply = rig.runtime().container_stats(ContainerStatsRequest { container_id: id.into() }).await;
        reply.map(|reply| reply.into_inner().stats.unwrap_or_default())
    };
    let before = stats_of(&id).await?.cpu.context("cpu")?;
    rig.shell_in(&id, BUSY).await?;

    let stats = stats_of(&id).await?;
    let (attributes, cpu, memory) =
        (stats.attributes.context("attributes")?, stats.cpu.context("cpu")?, stats.memory.context("memory")?);
    assert_eq!((&attributes.id, &attributes.metadata, &attributes.labels), (&id, &config.metadata, &config.labels));
    assert!(cpu.timestamp > before.timestamp && memory.timestamp > 0);
    assert!(value(cpu.usage_core_nano_seconds)? > value(before.usage_core_nano_seconds)? + 10_000_000);
    let working_set = value(memory.working_set_bytes)?;
    assert!((20 * MIB..=value(memory.usage_bytes)?).contains(&working_set), "{memory:?}");
    assert_eq!(value(memory.available_bytes)?, 128 * MIB - working_set);
    eventually(async || {
        let layer = stats_of(&id).await?.writable_layer.context("a writable layer")?;
        ensure!(
            value(layer.used_bytes)? / MIB == 5 && value(layer.inodes_used)? > 0 && layer.timestamp > 0,
            "{layer:?}"
        );
        ensure!(std::fs::exists(layer.fs_id.context("a file system")?.mountpoint)?);
        Ok(())
    })
    .await?;

    let any = ContainerStatsFilter::default;
    let cases = [
        (any(), vec![&id, &bystander]),
        (ContainerStatsFilter { id: bystander[..13].into(), ..any() }, vec![&bystander]),
        (ContainerStatsFilter { pod_sandbox_id: web.id.clone(), ..any() }, vec![&id]),
        (ContainerStatsFilter { label_selector: config.labels.clone(), ..any() }, vec![&id]),
    ];
    for (filter, mut expected) in cases {
        let listed = rig.runtime().list_container_stats(ListContainerStatsRequest { filter: Some(filter) }).await?;
        let mut ids: Vec<_> =
            listed.get_ref().stats.iter().filter_map(|one| Some(&one.attributes.as_ref()?.id)).collect();
        ids.retain(|id| **id != ended);
        ids.sort();
        expected.sort();
        assert_eq!(ids, expected);
    }
    stats_of(&ended).await?;
    stats_of("f00d").await.refused(Code::NotFound, &["f00d"]).map(drop)
}

async fn pod_stats_add_up_the_containers_and_count_the_network(rig: &mut Rig<'_>) -> Result<()> {
    let (web, empty) = (rig.pod_of(pod("web").label("tier", "front")).await?, rig.pod_of(pod("empty")).await?);
    let (busy, _quiet) = (web.launch(&idle("busy")).await?, web.launch(&idle("quiet")).await?);
    rig.shell_in(&busy, &format!("{BUSY}; ping -c 1 -s 50000 {}", rig.ip(&empty.id).await?)).await?;

    let reply = rig.runtime().pod_sandbox_stats(PodSandboxStatsRequest { pod_sandbox_id: web.id.clone() }).await?;
    let stats = reply.into_inner().stats.context("stats")?;
    assert_eq!(stats.attributes.context("attributes")?.metadata, web.config.metadata);
    let linux = stats.linux.context("linux")?;
    assert!(value(linux.memory.context("memory")?.working_set_bytes)? >= 20 * MIB);
    assert!(value(linux.cpu.context("cpu")?.usage_core_nano_seconds)? > 10_000_000);
    assert_eq!((linux.containers.len(), value(linux.process.context("processes")?.process_count)?), (2, 4));
    let eth0 = linux.network.and_then(|network| network.default_interface).context("an interface")?;
    assert_eq!(eth0.name, "eth0");
    assert!(value(eth0.tx_bytes)? >= 50_000 && value(eth0.rx_bytes)? >= 50_000, "{eth0:?}");

    let front = PodSandboxStatsFilter { label_selector: web.config.labels.clone(), ..Default::default() };
    for (filter, count) in [(None, 2), (Some(front), 1)] {
        let listed = rig.runtime().list_pod_sandbox_stats(ListPodSandboxStatsRequest { filter }).await?;
        assert_eq!(listed.into_inner().stats.len(), count);
    }
    Ok(())
}
