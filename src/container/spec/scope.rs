//! What systemd is told of a container's scope.
//!
//! By itself crun runs a container in a child of its scope. cadvisor does not look there, and on cgroup v1 the scope does
//! not count the child's OOM kills. In the scope itself, a reload of systemd undoes each limit that systemd does not know
//! of, and crun 1.8 tells it only the CPU weight. Since 1.18 crun sets the limits on the scope itself.

use std::collections::HashMap;

use oci_spec::runtime::{LinuxResources, Spec};

use crate::host::cgroup::{Cgroups, Driver};

const SUBGROUP: &str = "run.oci.systemd.subgroup";
const DEFAULT_PERIOD: u64 = 100_000;
/// The files of `unified` that kubelet sets, with systemd's names for them.
const UNIFIED: [(&str, &str); 4] = [
    ("memory.min", "MemoryMin"),
    ("memory.low", "MemoryLow"),
    ("memory.high", "MemoryHigh"),
    ("memory.swap.max", "MemorySwapMax"),
];

/// Brings the spec's annotations in line with its limits.
pub fn annotate(spec: &mut Spec, cgroups: &Cgroups) {
    if cgroups.driver != Driver::Systemd {
        return;
    }
    let limits = spec.linux().as_ref().and_then(|linux| linux.resources().clone()).unwrap_or_default();
    let annotations = spec.annotations_mut().get_or_insert_default();
    for (name, value) in properties(&limits) {
        annotations.insert(format!("org.systemd.property.{name}"), format!("uint64 {value}"));
    }
    // crun cannot pass on a set of CPUs from an annotation, so such a container stays out of systemd's reach.
    let is_pinned = limits.cpu().as_ref().is_some_and(|cpu| cpu.cpus().is_some() || cpu.mems().is_some());
    if is_pinned && cgroups.is_unified() {
        annotations.remove(SUBGROUP);
    } else {
        annotations.insert(SUBGROUP.into(), String::new());
    }
}

/// The limits as properties of a unit.
pub fn properties(limits: &LinuxResources) -> HashMap<&'static str, u64> {
    let mut all = HashMap::new();
    // A negative limit is none, which systemd calls infinity.
    let amount = |limit: i64| u64::try_from(limit).unwrap_or(u64::MAX);
    let memory = limits.memory().unwrap_or_default();
    if let Some(limit) = memory.limit() {
        all.insert("MemoryMax", amount(limit));
        // OCI counts swap together with memory.
        all.extend(memory.swap().map(|both| ("MemorySwapMax", amount(both.saturating_sub(limit.max(0))))));
    }
    let cpu = limits.cpu().clone().unwrap_or_default();
    if let Some(quota) = cpu.quota() {
        let period = cpu.period().unwrap_or(DEFAULT_PERIOD);
        let per_second = amount(quota).checked_mul(1_000_000).map_or(u64::MAX, |scaled| scaled.div_ceil(period));
        all.extend([("CPUQuotaPerSecUSec", per_second), ("CPUQuotaPeriodUSec", period)]);
    }
    for (file, name) in UNIFIED {
        let value = limits.unified().as_ref().and_then(|unified| unified.get(file));
        // What is not a number is "max", or is left to the OCI runtime to write or refuse.
        all.extend(value.map(|value| (name, value.parse().unwrap_or(u64::MAX))));
    }
    all
}
