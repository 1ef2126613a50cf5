//! CPU, memory and huge page limits.

use std::collections::HashMap;
use std::sync::LazyLock;

use oci_spec::runtime::{LinuxCpu, LinuxHugepageLimitBuilder, LinuxMemory, LinuxResources};
use rustix::thread::CapabilitySet;
use tracing::warn;

use crate::base::api::LinuxContainerResources;
use crate::base::error::Result;
use crate::ensure;
use crate::host::cgroup::{Cgroups, Driver};

pub fn limits(asked: &LinuxContainerResources, cgroups: &Cgroups) -> Result<LinuxResources> {
    let set = |value: i64| (value != 0).then_some(value);
    let positive = |value: i64| u64::try_from(value).ok().filter(|value| *value > 0);
    let listed = |list: &String| (!list.is_empty()).then(|| list.clone());
    // -1 is no limit, which crun before 1.8.4 cannot write on v1. A new cgroup has none anyway, and a resize lifts it by
    // itself.
    let quota = set(asked.cpu_quota).filter(|quota| *quota > 0 || cgroups.is_unified());
    let mut cpu = LinuxCpu::default();
    cpu.set_shares(positive(asked.cpu_shares)).set_quota(quota).set_period(positive(asked.cpu_period));
    cpu.set_cpus(listed(&asked.cpuset_cpus)).set_mems(listed(&asked.cpuset_mems));

    let mut swap = set(asked.memory_swap_limit_in_bytes);
    if swap.is_some() && !cgroups.accounts_for_swap() {
        // kubelet says "no swap" for every container, also on a host that has none to give.
        if swap != set(asked.memory_limit_in_bytes) && swap > Some(0) {
            warn!("the swap limit is not enforced, because this kernel does not account for swap");
        }
        swap = None;
    }
    let mut memory = LinuxMemory::default();
    memory.set_limit(set(asked.memory_limit_in_bytes)).set_swap(swap);

    let mut hugepages = Vec::new();
    for limit in &asked.hugepage_limits {
        // The size becomes part of a file's name.
        ensure!(
            limit.page_size.chars().all(|c| c.is_ascii_alphanumeric()),
            Invalid,
            "hugepage_limits: {:?} is not a page size",
            limit.page_size
        );
        if cgroups.has_controller("hugetlb") {
            let bytes = i64::try_from(limit.limit).unwrap_or(i64::MAX);
            hugepages.push(LinuxHugepageLimitBuilder::default().page_size(&limit.page_size).limit(bytes).build()?);
        } else if limit.limit != 0 {
            // kubelet sends a zero for every size that the hardware has.
            warn!(
                "the limit on {} pages is not enforced, because this host has no hugetlb controller",
                limit.page_size
            );
        }
    }
    ensure!(asked.unified.is_empty() || cgroups.is_unified(), Precondition, "unified: these limits need cgroup v2");
    ensure!(!asked.unified.keys().any(|file| file.contains('/')), Invalid, "unified: a key is not a file name");

    let mut unified = HashMap::from_iter(asked.unified.clone());
    if let (Some(both), Some(limit @ 1..)) = (swap, memory.limit())
        && both >= limit
        && cgroups.driver == Driver::Systemd
        && cgroups.is_unified()
    {
        // A reload sets what systemd was told. Given OCI's sum of memory and swap, crun as of 1.29 tells it that sum, and
        // runc as of 1.5 does not tell it of "no swap".
        unified.entry("memory.swap.max".into()).or_insert_with(|| (both - limit).to_string());
        memory.set_swap(None);
    }

    let mut limits = LinuxResources::default();
    limits
        .set_cpu((cpu != LinuxCpu::default()).then_some(cpu))
        .set_memory((memory != LinuxMemory::default()).then_some(memory))
        .set_hugepage_limits((!hugepages.is_empty()).then_some(hugepages))
        .set_unified((!unified.is_empty()).then_some(unified));
    Ok(limits)
}

/// Without CAP_SYS_RESOURCE, as in a nested node, the score can only be raised.
pub fn oom_score_adj(asked: i64) -> Result<i32> {
    static LOWEST: LazyLock<i32> = LazyLock::new(|| {
        let may_lower =
            rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE));
        let own = std::fs::read_to_string("/proc/self/oom_score_adj").ok().and_then(|score| score.trim().parse().ok());
        if may_lower { -1000 } else { own.unwrap_or(0) }
    });
    static WARNED: std::sync::Once = std::sync::Once::new();

    ensure!((-1000..=1000).contains(&asked), Invalid, "oom_score_adj {asked} is not from -1000 to 1000");
    if asked < (*LOWEST).into() {
        WARNED.call_once(|| warn!("without CAP_SYS_RESOURCE, no oom_score_adj can be below {}", *LOWEST));
    }
    Ok((asked as i32).max(*LOWEST))
}
