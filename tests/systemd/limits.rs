//! Limits that bite, and that systemd does not undo.

use std::fs;

use belay_lab::api::{ContainerStatsRequest, HugepageLimit, LinuxContainerResources};
use belay_lab::cgroup;
use belay_lab::prelude::*;
use belay_lab::request::owned;
use belay_lab::rig::{Rig, idle};

in_the_vm!(belay_lab::harness::on_node:
    limits_hold_with_crun_on_v2,
    limits_hold_with_runc_on_v2,
    a_reload_keeps_limits_and_device_rules_with_crun,
    a_reload_keeps_limits_and_device_rules_with_runc,
    a_container_of_the_cpu_manager_is_in_its_scope_and_outlasts_a_reload_with_crun_on_v2,
    a_container_of_the_cpu_manager_is_in_its_scope_and_outlasts_a_reload_with_runc_on_v2,
    oom_kills_are_seen_with_crun,
    oom_kills_are_seen_with_runc,
    an_oom_kill_is_seen_though_its_scope_is_gone_before_the_start_returns,
);

const MIB: i64 = 1 << 20;
const GREEDY: [&str; 5] = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"];

async fn limits_hold_with_crun_on_v2(node: &Node) -> Result<()> {
    limits_hold(crate::start(node, "crun").await?).await
}

async fn limits_hold_with_runc_on_v2(node: &Node) -> Result<()> {
    limits_hold(crate::start(node, "runc").await?).await
}

async fn a_reload_keeps_limits_and_device_rules_with_crun(node: &Node) -> Result<()> {
    a_reload_keeps_limits_and_device_rules(crate::start(node, "crun").await?).await
}

async fn a_reload_keeps_limits_and_device_rules_with_runc(node: &Node) -> Result<()> {
    a_reload_keeps_limits_and_device_rules(crate::start(node, "runc").await?).await
}

async fn a_container_of_the_cpu_manager_is_in_its_scope_and_outlasts_a_reload_with_crun_on_v2(
    node: &Node,
) -> Result<()> {
    a_container_of_the_cpu_manager(crate::start(node, "crun").await?).await
}

async fn a_container_of_the_cpu_manager_is_in_its_scope_and_outlasts_a_reload_with_runc_on_v2(
    node: &Node,
) -> Result<()> {
    a_container_of_the_cpu_manager(crate::start(node, "runc").await?).await
}

async fn oom_kills_are_seen_with_crun(node: &Node) -> Result<()> {
    oom_kills_are_seen(crate::start(node, "crun").await?).await
}

async fn oom_kills_are_seen_with_runc(node: &Node) -> Result<()> {
    oom_kills_are_seen(crate::start(node, "runc").await?).await
}

fn resources(memory_mib: i64, swap_mib: i64, cpu_quota: i64) -> LinuxContainerResources {
    let is_unified = cgroup::hierarchies().len() == 1;
    LinuxContainerResources {
        memory_limit_in_bytes: memory_mib * MIB,
        memory_swap_limit_in_bytes: (memory_mib + swap_mib) * MIB,
        cpu_quota,
        cpu_period: 100_000,
        cpu_shares: 262_144,
        unified: is_unified.then(|| ("memory.oom.group".into(), "1".into())).into_iter().collect(),
        ..Default::default()
    }
}

/// A reload makes systemd write again what it believes of each unit, over any limit that it was not told of.
async fn expect_limits(belay: &Cri, id: &str, memory_mib: i64, swap_mib: i64, cpu_quota: i64) -> Result<()> {
    const READ: &str = "cd /sys/fs/cgroup; echo $(cat memory.max memory.swap.max cpu.max cpu.weight memory.oom.group)";
    let expected = format!("{} {} {cpu_quota} 100000 10000 1", memory_mib * MIB, swap_mib * MIB);
    assert_eq!(belay.shell_in(id, READ).await?, expected);
    sh("systemctl daemon-reload").await?;
    assert_eq!(belay.shell_in(id, READ).await?, expected, "after a reload");
    Ok(())
}

async fn limits_hold(rig: Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    let id = web.launch(&idle("app").with(|config| *config.resources() = resources(64, 32, 50_000))).await?;
    expect_limits(&rig.belay, &id, 64, 32, 50_000).await?;

    rig.belay.resize(&id, resources(128, 0, 20_000)).await?;
    expect_limits(&rig.belay, &id, 128, 0, 20_000).await?;

    rig.belay.shell_in(&id, "until grep -q 'nr_throttled [1-9]' /sys/fs/cgroup/cpu.stat; do :; done").await?;
    rig.belay.shell_in(&id, "dd if=/dev/zero of=/dev/shm/held bs=1M count=16 2>&1").await?;
    let stats = rig.belay.runtime().container_stats(ContainerStatsRequest { container_id: id }).await?;
    let stats = stats.into_inner().stats.context("stats")?;
    let memory = stats.memory.context("memory")?;
    let cpu = stats.cpu.context("cpu")?;
    let used = memory.working_set_bytes.context("working set")?.value as i64;
    assert!((16 * MIB..64 * MIB).contains(&used), "{used}");
    assert_eq!(memory.available_bytes.context("available")?.value as i64, 128 * MIB - used);
    assert!(cpu.usage_core_nano_seconds.context("CPU time")?.value >= 20_000_000);
    assert_eq!(cpu.psi.is_some(), fs::exists("/sys/fs/cgroup/cpu.pressure")?);
    crate::end(rig).await
}

async fn a_reload_keeps_limits_and_device_rules(rig: Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    // 1:11 is /dev/kmsg.
    const READ: &str = "mknod /dev/log$$ c 1 11; cd /sys/fs/cgroup
        echo $( (: >/dev/log$$) 2>&1 | grep -c 'not permitted'; nproc
            cut -d ' ' -f 1 memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us 2>/dev/null)";
    let all = std::thread::available_parallelism()?.to_string();
    for (name, cpus, count) in [("free", "", &*all), ("pinned", "0", "1")] {
        let limits = |mib, quota| LinuxContainerResources { cpuset_cpus: cpus.into(), ..resources(mib, 0, quota) };
        let id = web.launch(&idle(name).with(|config| *config.resources() = limits(64, 50_000))).await?;
        let expect = async |mib: i64, quota: i64| {
            let expected = format!("1 {count} {} {quota}", mib * MIB);
            assert_eq!(rig.belay.shell_in(&id, READ).await?, expected, "{name}");
            sh("systemctl daemon-reload").await?;
            assert_eq!(rig.belay.shell_in(&id, READ).await?, expected, "{name}, after a reload");
            Ok::<_, anyhow::Error>(())
        };
        expect(64, 50_000).await?;
        rig.belay.resize(&id, limits(128, 70_000)).await?;
        expect(128, 70_000).await?;
    }
    crate::end(rig).await
}

/// It has huge pages, and a CPU limit that is no whole percent.
async fn a_container_of_the_cpu_manager(rig: Rig<'_>) -> Result<()> {
    let limits = |cpus: &str, pages| LinuxContainerResources {
        cpuset_cpus: cpus.into(),
        hugepage_limits: vec![HugepageLimit { page_size: "2MB".into(), limit: pages }],
        ..resources(64, 0, 12_500)
    };
    let web = rig.pod().await?;
    for (name, first_cpus) in [("pinned", "0"), ("free", "")] {
        let id = web.launch(&idle(name).with(|config| *config.resources() = limits(first_cpus, 4 << 20))).await?;
        let read = |file| fs::read_to_string(format!("/sys/fs/cgroup/lab.slice/lab-web.slice/crio-{id}.scope/{file}"));
        // cadvisor counts these, and kubelet ranks pods by them under PID pressure.
        eventually(async || {
            (read("cgroup.procs")?.lines().count() == 2).then_some(()).context("the scope's processes")
        })
        .await?;
        for cpus in [first_cpus, "1"] {
            rig.belay.resize(&id, limits(cpus, 0)).await?;
            sh("systemctl daemon-reload").await?;
            assert_eq!((read("cpuset.cpus")?.trim(), read("hugetlb.2MB.max")?.trim()), (cpus, "4194304"), "{name}");
            assert!(matches!(read("cpu.max")?.trim(), "12500 100000" | "13000 100000"), "{:?}", read("cpu.max"));
        }
    }
    crate::end(rig).await
}

/// systemd removes a scope, and its count of OOM kills, as soon as it is empty.
async fn oom_kills_are_seen(rig: Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    let bystander = web.launch(&idle("bystander").with(|config| config.command = owned(&["sleep", "86400"]))).await?;
    for round in 0..8 {
        let limited = |config: &mut api::ContainerConfig| {
            (config.command, *config.resources()) = (owned(&GREEDY), resources(16, 0, 0));
        };
        let status = rig.belay.exited(&web.launch(&idle(&format!("greedy{round}")).with(limited)).await?).await?;
        assert_eq!((status.exit_code, &*status.reason), (137, "OOMKilled"));
    }

    // Without memory.oom.group only the greedy process dies. systemd's own policy would stop the whole scope.
    let alone = LinuxContainerResources { unified: Default::default(), ..resources(16, 0, 0) };
    let id = web.launch(&idle("survivor").with(|config| *config.resources() = alone)).await?;
    assert_eq!(rig.belay.shell_in(&id, &format!("{} || echo $?", GREEDY.join(" "))).await?, "137");
    sh(format!("systemctl is-active crio-{id}.scope")).await?;
    rig.belay.shell_in(&id, "true").await?;

    rig.belay.stop_container(&bystander, 0).await?;
    let status = rig.belay.exited(&bystander).await?;
    assert_eq!((status.exit_code, &*status.reason), (137, "Error"));
    crate::end(rig).await
}

async fn an_oom_kill_is_seen_though_its_scope_is_gone_before_the_start_returns(node: &Node) -> Result<()> {
    let rig = crate::start(node, &node.wrap_oci_runtime("crun")?.to_string_lossy()).await?;
    let web = rig.pod().await?;
    let config = idle("greedy").command(&GREEDY);
    let config = config.with(|config| *config.resources() = resources(16, 0, 0));
    let id = web.create(&config).await?;
    let mut started = node.oci.hold("start:after");
    let start = rig.belay.start_container(&id);
    started.reached().await?;
    let scope = format!("/sys/fs/cgroup/{{,memory/}}lab.slice/lab-web.slice/crio-{id}.scope");
    eventually(async || sh(format!("for scope in {scope}; do test ! -e $scope; done")).await).await?;
    started.open();
    start.await?;
    assert_eq!(rig.belay.exited(&id).await?.reason, "OOMKilled");
    crate::end(rig).await
}
