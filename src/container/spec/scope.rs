//! What systemd is told of a container's scope.
//!
//! By itself crun runs a container in a child of its scope. cadvisor does not look there, and on cgroup v1 the scope does
//! not count the child's OOM kills. In the scope itself, a reload of systemd undoes each limit that systemd does not know
//! of, and before 1.18 crun tells it only the CPU weight.

use std::collections::HashMap;

use oci_spec::runtime::{LinuxResources, Spec};
use zbus::zvariant::Value;

use crate::base::api::LinuxContainerResources;
use crate::base::error::Result;
use crate::format_err;
use crate::host::cgroup::{Cgroups, Driver};

const SUBGROUP: &str = "run.oci.systemd.subgroup";
const PROPERTY: &str = "org.systemd.property.";
const DEFAULT_PERIOD: u64 = 100_000;
/// One percent of a CPU, in microseconds a second.
const PERCENT: u64 = 10_000;
/// The files of `unified` that kubelet sets, with systemd's names for them.
const UNIFIED: [(&str, &str); 4] = [
    ("memory.min", "MemoryMin"),
    ("memory.low", "MemoryLow"),
    ("memory.high", "MemoryHigh"),
    ("memory.swap.max", "MemorySwapMax"),
];

/// Brings the spec's annotations in line with its limits.
pub fn annotate(spec: &mut Spec, cgroups: &Cgroups) -> Result<()> {
    if cgroups.driver != Driver::Systemd {
        return Ok(());
    }
    let limits = spec.linux().as_ref().and_then(|linux| linux.resources().clone()).unwrap_or_default();
    let annotations = spec.annotations_mut().get_or_insert_default();
    annotations.insert(SUBGROUP.into(), String::new());
    for (name, value) in properties(&limits)? {
        if let Value::U64(number) = value {
            annotations.insert(format!("{PROPERTY}{name}"), format!("uint64 {number}"));
        }
    }
    Ok(())
}

/// systemd derives `memory.oom.group` from the scope's OOM policy. That policy also has it kill the scope for an OOM kill
/// in any cgroup below, so a privileged container, which may run containers of its own, does not get it.
pub fn keep_oom_group(spec: &mut Spec, cgroups: &Cgroups, asked: &LinuxContainerResources, is_privileged: bool) {
    let is_asked = asked.unified.get("memory.oom.group").is_some_and(|value| value == "1");
    if is_asked && !is_privileged && cgroups.scopes_have_oom_policy() {
        spec.annotations_mut().get_or_insert_default().insert(format!("{PROPERTY}OOMPolicy"), "'kill'".into());
    }
}

/// The limits as properties of a unit.
pub fn properties(limits: &LinuxResources) -> Result<HashMap<&'static str, Value<'static>>> {
    let mut numbers = HashMap::new();
    // A negative limit is none, which systemd calls infinity.
    let amount = |limit: i64| u64::try_from(limit).unwrap_or(u64::MAX);
    let memory = limits.memory().unwrap_or_default();
    if let Some(limit) = memory.limit() {
        numbers.insert("MemoryMax", amount(limit));
        // OCI counts swap together with memory.
        numbers.extend(memory.swap().map(|both| ("MemorySwapMax", amount(both.saturating_sub(limit.max(0))))));
    }
    let cpu = limits.cpu().clone().unwrap_or_default();
    if let Some(quota) = cpu.quota() {
        let period = cpu.period().unwrap_or(DEFAULT_PERIOD);
        let per_second = amount(quota).checked_mul(1_000_000).map(|scaled| scaled.div_ceil(period));
        // Across a reload systemd keeps whole percents, and would round down.
        let per_second = per_second.and_then(|time| time.checked_next_multiple_of(PERCENT)).unwrap_or(u64::MAX);
        numbers.extend([("CPUQuotaPerSecUSec", per_second), ("CPUQuotaPeriodUSec", period)]);
    }
    numbers
        .extend(limits.pids().as_ref().map(|pids| ("TasksMax", amount(pids.limit()))).filter(|(_, most)| *most != 0));
    for (file, name) in UNIFIED {
        let value = limits.unified().as_ref().and_then(|unified| unified.get(file));
        // What is not a number is "max", or is left to the OCI runtime to write or refuse.
        numbers.extend(value.map(|value| (name, value.parse().unwrap_or(u64::MAX))));
    }
    let mut all: HashMap<_, _> = numbers.into_iter().map(|(name, number)| (name, Value::U64(number))).collect();
    for (name, list) in [("AllowedCPUs", cpu.cpus()), ("AllowedMemoryNodes", cpu.mems())] {
        if let Some(list) = list {
            let mask = bit_mask(list).ok_or_else(|| format_err!(Invalid, "{list:?} is not a list such as 0-3,8"))?;
            all.insert(name, mask.into());
        }
    }
    Ok(all)
}

fn bit_mask(list: &str) -> Option<Vec<u8>> {
    let mut mask = Vec::new();
    for range in list.split(',').map(str::trim).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for bit in (first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from) {
            mask.resize(mask.len().max(bit / 8 + 1), 0);
            mask[bit / 8] |= 1 << (bit % 8);
        }
    }
    Some(mask)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_is_a_little_endian_mask() {
        assert_eq!(bit_mask("0-2,9"), Some(vec![0b111, 0b10]));
        assert_eq!(bit_mask("0-x"), None);
    }
}
