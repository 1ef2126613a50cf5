//! What a cgroup has consumed. cgroups-rs reports a failed read as zero, which would mislead kubelet's eviction, so the
//! files are read here, and what cannot be read is absent.

use std::path::{Path, PathBuf};

use super::Cgroups;
use crate::base::api::{CpuUsage, IoUsage, MemoryUsage, PsiData, PsiStats, SwapUsage, UInt64Value};
use crate::host::now;

#[derive(Default)]
pub struct Usage {
    pub cpu: Option<CpuUsage>,
    pub memory: Option<MemoryUsage>,
    pub swap: Option<SwapUsage>,
    pub io: Option<IoUsage>,
}

impl Usage {
    /// That of a container with no process.
    pub fn idle() -> Self {
        let zero = value(Some(0));
        let memory = MemoryUsage { timestamp: now(), usage_bytes: zero, working_set_bytes: zero, ..Default::default() };
        Self { memory: Some(memory), ..Self::default() }
    }
}

impl Cgroups {
    /// `path` is below the hierarchies' roots.
    pub fn usage(&self, path: &Path) -> Usage {
        let dir = |controller| Files(self.v1(controller).unwrap_or(self.primary()).join(path));
        if self.is_unified() { dir("").v2_usage() } else { v1_usage(&dir("cpuacct"), &dir("memory")) }
    }

    /// Any control file of the cgroup at `path`. On v1 its name says which hierarchy it is in.
    pub fn read(&self, path: &Path, file: &str) -> Option<String> {
        let hierarchy = if self.is_unified() { self.primary() } else { self.v1(file.split('.').next()?)? };
        Files(hierarchy.join(path)).text(file)
    }
}

struct Files(PathBuf);

impl Files {
    fn text(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(self.0.join(name)).ok()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.trim().parse().ok()
    }

    /// v2 writes "max" for no limit, and v1 a number near 2^63. A container of format 1 may have its limits on a child.
    fn limit(&self, name: &str) -> Option<u64> {
        self.number(name).or_else(|| self.number(&format!("container/{name}"))).filter(|limit| *limit < 1 << 62)
    }

    fn pressure(&self, name: &str) -> Option<PsiStats> {
        let text = self.text(name)?;
        let line = |kind: &str| {
            let line = text.lines().find_map(|line| line.strip_prefix(kind))?;
            let value = |key: &str| line.split(' ').find_map(|pair| pair.strip_prefix(key));
            let average = |key| value(key)?.parse().ok();
            let total = value("total=")?.parse::<u64>().ok()? * 1000;
            Some(PsiData { total, avg10: average("avg10=")?, avg60: average("avg60=")?, avg300: average("avg300=")? })
        };
        Some(PsiStats { full: line("full"), some: line("some") })
    }

    fn memory(&self, usage: &str, limit: &str, [inactive, rss, faults, major]: [&str; 4]) -> Option<MemoryUsage> {
        let usage = self.number(usage)?;
        let stat = self.text("memory.stat")?;
        let working_set = usage.saturating_sub(field(&stat, inactive)?);
        Some(MemoryUsage {
            timestamp: now(),
            working_set_bytes: value(Some(working_set)),
            available_bytes: value(self.limit(limit).map(|limit| limit.saturating_sub(working_set))),
            usage_bytes: value(Some(usage)),
            rss_bytes: value(field(&stat, rss)),
            page_faults: value(field(&stat, faults)),
            major_page_faults: value(field(&stat, major)),
            psi: None,
        })
    }

    fn v2_usage(&self) -> Usage {
        let microseconds = self.text("cpu.stat").and_then(|stat| field(&stat, "usage_usec"));
        let memory = self.memory("memory.current", "memory.max", ["inactive_file", "anon", "pgfault", "pgmajfault"]);
        Usage {
            cpu: microseconds.map(|used| CpuUsage { psi: self.pressure("cpu.pressure"), ..cpu(used * 1000) }),
            memory: memory.map(|memory| MemoryUsage { psi: self.pressure("memory.pressure"), ..memory }),
            swap: self.number("memory.swap.current").map(|used| swap(used, self.limit("memory.swap.max"))),
            io: self.pressure("io.pressure").map(|psi| IoUsage { timestamp: now(), psi: Some(psi) }),
        }
    }
}

fn v1_usage(cpuacct: &Files, memory: &Files) -> Usage {
    let fields = ["total_inactive_file", "total_rss", "total_pgfault", "total_pgmajfault"];
    let swap_limit =
        || Some(memory.limit("memory.memsw.limit_in_bytes")?.saturating_sub(memory.limit("memory.limit_in_bytes")?));
    Usage {
        cpu: cpuacct.number("cpuacct.usage").map(cpu),
        memory: memory.memory("memory.usage_in_bytes", "memory.limit_in_bytes", fields),
        swap: memory
            .text("memory.stat")
            .and_then(|stat| field(&stat, "total_swap"))
            .map(|used| swap(used, swap_limit())),
        io: None,
    }
}

fn cpu(nanoseconds: u64) -> CpuUsage {
    CpuUsage { timestamp: now(), usage_core_nano_seconds: value(Some(nanoseconds)), ..CpuUsage::default() }
}

fn swap(used: u64, limit: Option<u64>) -> SwapUsage {
    let available = limit.map(|limit| limit.saturating_sub(used));
    SwapUsage { timestamp: now(), swap_usage_bytes: value(Some(used)), swap_available_bytes: value(available) }
}

fn value(number: Option<u64>) -> Option<UInt64Value> {
    number.map(|value| UInt64Value { value })
}

/// A number from a file that has a key and a value on each line.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
