//! Limits, changes to them, and the OOM killer.

use belay_lab::api::{HugepageLimit, LinuxContainerResources};
use belay_lab::cgroup;
use belay_lab::prelude::*;

use crate::rig::{Rig, idle, script};

with_each_runtime!(
    limits_are_set_and_a_partial_resize_keeps_the_rest,
    a_cpu_quota_of_minus_one_is_no_limit,
    a_resize_that_fails_changes_nothing,
    a_record_does_not_grow_with_resizes,
    the_zeros_that_kubelet_sends_in_a_resize_take_no_huge_pages_away,
    only_a_container_that_the_oom_killer_ended_is_oom_killed,
    huge_page_and_unified_limits_are_never_dropped_in_silence,
);
with_each_runtime!(gated: a_resize_that_hangs_holds_up_no_exec_and_no_stop);

const MIB: i64 = 1 << 20;

/// The first of these files that the container's cgroup has, in any hierarchy.
fn setting(id: &str, files: &[&str]) -> Result<String> {
    let is_containers =
        |dir: &std::path::PathBuf| dir.to_string_lossy().contains("/lab") && dir.to_string_lossy().contains(id);
    let dirs: Vec<_> = cgroup::all().into_iter().filter(is_containers).rev().collect();
    let mut paths = files.iter().flat_map(|file| dirs.iter().map(move |dir| dir.join(file)));
    let path = paths.find(|path| path.exists()).with_context(|| format!("none of {files:?} is in {dirs:?}"))?;
    Ok(std::fs::read_to_string(path)?.trim().to_owned())
}

/// No limit is -1, as on cgroup v1.
fn number(id: &str, files: &[&str]) -> Result<i64> {
    Ok(setting(id, files)?.replace("max", "-1").split(' ').next().context("an empty file")?.parse()?)
}

fn memory_limit(id: &str) -> Result<i64> {
    number(id, &["memory.limit_in_bytes", "memory.max"])
}

fn cpu_quota(id: &str) -> Result<i64> {
    number(id, &["cpu.cfs_quota_us", "cpu.max"])
}

/// Memory, CPU quota and cpuset.
fn limits(id: &str) -> Result<(i64, i64, String)> {
    Ok((memory_limit(id)?, cpu_quota(id)?, setting(id, &["cpuset.cpus"])?))
}

/// Whether a container's cgroup can have this controller, by what the kernel says of the node.
fn node_has(controller: &str) -> Result<bool> {
    let top = std::path::Path::new("/sys/fs/cgroup");
    if !top.join("cgroup.controllers").exists() {
        return Ok(top.join(controller).exists());
    }
    Ok(std::fs::read_to_string(top.join("cgroup.controllers"))?.split_whitespace().any(|name| name == controller))
}

fn memory(mib: i64) -> LinuxContainerResources {
    LinuxContainerResources {
        memory_limit_in_bytes: mib * MIB,
        memory_swap_limit_in_bytes: mib * MIB,
        ..Default::default()
    }
}

async fn reported(cri: &Cri, id: &str) -> Result<LinuxContainerResources> {
    cri.container_status(id).await?.resources.and_then(|resources| resources.linux).context("resources")
}

async fn limits_are_set_and_a_partial_resize_keeps_the_rest(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let asked = LinuxContainerResources {
        cpu_quota: 50_000,
        cpu_period: 100_000,
        cpu_shares: 262_144,
        oom_score_adj: 900,
        memory_swap_limit_in_bytes: 96 * MIB,
        ..memory(64)
    };
    let id = pod.create(&idle("app").with(|config| *config.resources() = asked.clone())).await?;
    rig.resize(&id, LinuxContainerResources { cpu_quota: 60_000, ..Default::default() }).await?;
    rig.start_container(&id).await?;
    assert_eq!((memory_limit(&id)?, cpu_quota(&id)?), (64 * MIB, 60_000));
    assert!(matches!(number(&id, &["cpu.shares", "cpu.weight"])?, 262_144 | 10_000));
    let swap = number(&id, &["memory.memsw.limit_in_bytes"]).map(|both| both - 64 * MIB);
    assert_eq!(swap.or_else(|_| number(&id, &["memory.swap.max"]))?, 32 * MIB);
    assert_eq!(rig.shell_in(&id, "cat /proc/1/oom_score_adj /proc/self/oom_score_adj").await?, "900\n900");

    let cpu = sh("grep Cpus_allowed_list /proc/self/status | grep -oE '[0-9]+$'").await?;
    rig.resize(&id, LinuxContainerResources { cpuset_cpus: cpu.clone(), ..Default::default() }).await?;
    for mib in [256, 48] {
        rig.resize(&id, memory(mib)).await?;
        assert_eq!(limits(&id)?, (mib * MIB, 60_000, cpu.clone()));
    }
    rig.belay.crash().await?;
    let memory_limit_in_bytes = 48 * MIB;
    let memory_swap_limit_in_bytes = 48 * MIB;
    let expected = LinuxContainerResources {
        memory_limit_in_bytes,
        memory_swap_limit_in_bytes,
        cpu_quota: 60_000,
        cpuset_cpus: cpu,
        ..asked
    };
    assert_eq!(reported(rig, &id).await?, expected);
    Ok(())
}

/// kubelet sends it for a container that has CPUs of its own.
async fn a_cpu_quota_of_minus_one_is_no_limit(rig: &mut Rig<'_>) -> Result<()> {
    let quota = |cpu_quota| LinuxContainerResources { cpu_quota, cpu_period: 100_000, ..Default::default() };
    let id = rig.pod().await?.launch(&idle("app").with(|config| *config.resources() = quota(-1))).await?;
    for (change, expected) in [(quota(-1), -1), (quota(50_000), 50_000), (quota(-1), -1), (memory(64), -1)] {
        rig.resize(&id, change).await?;
        assert_eq!(cpu_quota(&id)?, expected);
    }
    Ok(())
}

/// kubelet's CPU manager resizes every other container whenever one with CPUs of its own comes or goes.
async fn a_record_does_not_grow_with_resizes(rig: &mut Rig<'_>) -> Result<()> {
    let id = rig.pod().await?.launch(&idle("app")).await?;
    let record = rig.belay.root.join(format!("containers/{id}.jsonl"));
    let mut lengths = Vec::new();
    for mib in 60..70 {
        rig.resize(&id, memory(mib)).await?;
        lengths.push(record.metadata()?.len());
    }
    assert_eq!(lengths, [lengths[0]; 10]);
    rig.belay.crash().await?;
    assert_eq!(reported(rig, &id).await?.memory_limit_in_bytes, 69 * MIB);
    Ok(())
}

async fn a_resize_that_fails_changes_nothing(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let unlimited = idle("unlimited").with(|config| *config.resources() = Default::default());
    for config in [idle("limited").with(|config| *config.resources() = memory(64)), unlimited] {
        let id = pod.launch(&config).await?;
        let before = (limits(&id)?, reported(rig, &id).await?);
        let impossible = LinuxContainerResources { cpuset_cpus: "9999".into(), cpu_quota: 50_000, ..memory(128) };
        rig.resize(&id, impossible).await.failed(&["updating the limits"])?;
        assert_eq!((limits(&id)?, reported(rig, &id).await?), before);
    }
    rig.resize("f00d", memory(64)).await.refused(Code::NotFound, &["f00d"]).map(drop)
}

async fn the_zeros_that_kubelet_sends_in_a_resize_take_no_huge_pages_away(rig: &mut Rig<'_>) -> Result<()> {
    let with_pages = |limit, mib| LinuxContainerResources {
        hugepage_limits: vec![HugepageLimit { page_size: "2MB".into(), limit }],
        ..memory(mib)
    };
    let id = rig.pod().await?.create(&idle("app").with(|config| *config.resources() = with_pages(4 << 20, 64))).await?;
    rig.resize(&id, with_pages(0, 96)).await?;
    rig.start_container(&id).await?;
    rig.resize(&id, with_pages(0, 128)).await?;
    assert_eq!(reported(rig, &id).await?, with_pages(4 << 20, 128));
    if node_has("hugetlb")? {
        assert_eq!(number(&id, &["hugetlb.2MB.limit_in_bytes", "hugetlb.2MB.max"])?, 4 * MIB);
    }
    Ok(())
}

async fn a_resize_that_hangs_holds_up_no_exec_and_no_stop(rig: &mut Rig<'_>) -> Result<()> {
    let id = rig.pod().await?.launch(&idle("app")).await?;
    let mut update = rig.node.oci.hold("update:before");
    let resize = rig.resize(&id, memory(64));
    update.reached().await?;
    assert_eq!(rig.shell_in(&id, "echo alive").await?, "alive");
    assert!(!resize.is_finished());
    rig.stop_container(&id, 0).await?;
    resize.await.refused(Code::Aborted, &["updating the limits"]).map(drop)
}

async fn only_a_container_that_the_oom_killer_ended_is_oom_killed(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let limited = |name, text| idle(name).shell(text).with(|config| *config.resources() = memory(32));
    let status = pod.finish(&limited("greedy", "exec dd if=/dev/zero of=/dev/null bs=200M count=1")).await?;
    assert_eq!((status.exit_code, &*status.reason), (137, "OOMKilled"));
    rig.belay.crash().await?;
    assert_eq!(rig.container_status(&status.id).await?, status);
    assert_eq!(pod.finish(&limited("modest", "exit 137")).await?.reason, "Error");
    Ok(())
}

async fn huge_page_and_unified_limits_are_never_dropped_in_silence(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let huge = |name, limit| {
        idle(name)
            .with(|config| config.resources().hugepage_limits.push(HugepageLimit { page_size: "2MB".into(), limit }))
    };
    // kubelet sends a zero for each page size, whether or not the node has the controller.
    let none = pod.launch(&huge("none", 0)).await?;
    let files = ["hugetlb.2MB.limit_in_bytes", "hugetlb.2MB.max"];
    if node_has("hugetlb")? {
        assert_eq!(number(&none, &files)?, 0);
        assert_eq!(number(&pod.launch(&huge("some", 4 << 20)).await?, &files)?, 4 * MIB);
    } else {
        pod.launch(&huge("some", 4 << 20)).await?;
        assert!(rig.belay.log().contains("no hugetlb controller"));
    }
    let unified = script("cat /sys/fs/cgroup/memory.oom.group");
    let unified = unified.with(|config| drop(config.resources().unified.insert("memory.oom.group".into(), "1".into())));
    if std::fs::exists("/sys/fs/cgroup/cgroup.controllers")? {
        assert_eq!(pod.output(&unified).await?, "1");
    } else {
        pod.attempt(&unified).await.failed(&["unified"])?;
    }
    Ok(())
}
