//! What kubelet's summary and eviction read.

use belay_lab::api::*;
use belay_lab::prelude::{Code, Context, Refusal, Result, ensure, eventually, pod, sh};

use crate::rig::{AWAIT_RELEASE, Rig, idle, release, script};

with_each_runtime!(
    container_stats_follow_cpu_memory_and_the_writable_layer,
    pod_stats_add_up_the_containers_and_count_the_network,
    an_exited_container_is_counted_until_it_is_removed_and_at_once_after_a_restart,
);

const MIB: u64 = 1 << 20;
const BUSY: &str = "dd if=/dev/zero of=/dev/shm/held bs=1M count=20; dd if=/dev/zero of=/written bs=1M count=5
    n=0; while [ $((n += 1)) -lt 30000 ]; do :; done";

fn value(number: Option<UInt64Value>) -> Result<u64> {
    Ok(number.context("a figure is missing")?.value)
}

async fn container_stats_follow_cpu_memory_and_the_writable_layer(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    let other = rig.pod_of(pod("other").host_network()).await?;
    let mut config = idle("app").with(|config| config.resources().memory_limit_in_bytes = 128 << 20);
    config.labels.insert("tier".into(), "front".into());
    let id = web.launch(&config).await?;
    let bystander = other.launch(&idle("app")).await?;
    let ended = web.finish(&script("true")).await?.id;
    let stats_of = async |id: &str| {
        let reply = rig.runtime().container_stats(ContainerStatsRequest { container_id: id.into() }).await;
        reply.map(|reply| reply.into_inner().stats.unwrap_or_default())
    };
    let before = stats_of(&id).await?.cpu.context("cpu")?;
    rig.shell_in(&id, BUSY).await?;

    let stats = stats_of(&id).await?;
    let attributes = stats.attributes.context("attributes")?;
    let cpu = stats.cpu.context("cpu")?;
    let memory = stats.memory.context("memory")?;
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
        (any(), vec![&id, &bystander, &ended]),
        (ContainerStatsFilter { id: bystander[..13].into(), ..any() }, vec![&bystander]),
        (ContainerStatsFilter { pod_sandbox_id: web.id.clone(), ..any() }, vec![&id, &ended]),
        (ContainerStatsFilter { label_selector: config.labels.clone(), ..any() }, vec![&id]),
    ];
    for (filter, mut expected) in cases {
        let listed = rig.runtime().list_container_stats(ListContainerStatsRequest { filter: Some(filter) }).await?;
        let mut ids: Vec<_> =
            listed.get_ref().stats.iter().filter_map(|one| Some(&one.attributes.as_ref()?.id)).collect();
        ids.sort();
        expected.sort();
        assert_eq!(ids, expected);
    }
    assert_eq!(value(stats_of(&ended).await?.memory.context("memory")?.usage_bytes)?, 0);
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

/// Each container in ListContainerStats, with the MiB that its files take.
async fn listed_sizes(rig: &Rig<'_>) -> Result<Vec<(String, u64)>> {
    let listed = rig.runtime().list_container_stats(ListContainerStatsRequest::default()).await?.into_inner();
    let size = |stats: ContainerStats| {
        let bytes = value(stats.writable_layer.context("no writable layer")?.used_bytes)?;
        Ok((stats.attributes.context("no attributes")?.id, bytes / MIB))
    };
    listed.stats.into_iter().map(size).collect()
}

async fn an_exited_container_is_counted_until_it_is_removed_and_at_once_after_a_restart(
    rig: &mut Rig<'_>,
) -> Result<()> {
    let job = script(&format!("{AWAIT_RELEASE}; head -c {} /dev/urandom >/written", 10 * MIB));
    let id = rig.pod().await?.launch(&job).await?;
    assert_eq!(listed_sizes(rig).await?, [(id.clone(), 0)]);
    release(&id)?;
    rig.exited(&id).await?;
    assert_eq!(listed_sizes(rig).await?, [(id.clone(), 10)]);
    rig.belay.crash().await?;
    assert_eq!(listed_sizes(rig).await?, [(id.clone(), 10)]);
    rig.belay.crash().await?;
    let mut filesystems = rig.images().image_fs_info(ImageFsInfoRequest {}).await?.into_inner().container_filesystems;
    assert_eq!(value(filesystems.pop().context("no file system")?.used_bytes)? / MIB, 10);
    rig.remove_container(&id).await?;
    assert_eq!(listed_sizes(rig).await?, []);
    Ok(())
}

#[test]
fn a_directory_that_keeps_being_renamed_is_counted_and_mounts_are_not() {
    crate::rig::test("crun", false, async |rig| {
        let pod = rig.pod().await?;
        let fill =
            format!("mkdir -p /x/a /y /mounted; head -c {} /dev/urandom >/x/a/file; : >/bound; echo up", 10 * MIB);
        let id = pod.launch_until_ready(&script(&format!("{fill}; sleep 999"))).await?;
        let root = belay_lab::inspect::root_of(&id)?;
        let upper = rig.belay.root.join(format!("containers/{id}/diff/upper"));
        let in_upper = async |script: &str| sh(format!("cd {}; {script}", upper.display())).await;
        // Faster than a shell could, and through the container's own root. It ends when the directory is gone.
        let renamer = std::thread::spawn(move || {
            let names = ["x/a", "x/b", "y/b", "x/a"].map(|name| root.join(name));
            names
                .windows(2)
                .cycle()
                .take(5_000_000)
                .take_while(|pair| std::fs::rename(&pair[0], &pair[1]).is_ok())
                .count()
        });
        // A restart has the daemon measure again at once.
        for _ in 0..5 {
            rig.belay.crash().await?;
            assert_eq!(listed_sizes(rig).await?, [(id.clone(), 10)]);
        }
        assert!(!renamer.is_finished());
        in_upper("mount -t tmpfs none mounted; head -c 3M /dev/zero >mounted/big; mount --bind mounted/big bound")
            .await?;
        rig.belay.crash().await?;
        assert_eq!(listed_sizes(rig).await?, [(id.clone(), 10)]);
        assert!(!rig.belay.log().contains("too low"));
        in_upper("umount bound mounted").await?;
        rig.stop(&pod.id).await?;
        assert!(renamer.join().is_ok_and(|renames| renames > 0));
        Ok(())
    });
}

#[test]
fn a_failed_measurement_keeps_the_last_figure_and_is_warned_of() {
    crate::rig::test("crun", false, async |rig| {
        let fill = script(&format!("head -c {} /dev/urandom >/written; echo up; sleep 999", 10 * MIB));
        let id = rig.pod().await?.launch_until_ready(&fill).await?;
        assert_eq!(listed_sizes(rig).await?, [(id.clone(), 10)]);
        let files = rig.belay.root.join("containers").join(&id);
        let elsewhere = rig.node.dir.join("elsewhere");
        std::fs::rename(&files, &elsewhere)?;
        eventually(async || {
            let is_warned = rig.belay.log().contains("disk usage may be reported too low: measuring");
            assert_eq!(listed_sizes(rig).await?, [(id.clone(), 10)]);
            is_warned.then_some(()).context("no warning")
        })
        .await?;
        Ok(std::fs::rename(&elsewhere, &files)?)
    });
}
