//! A container's limits as NRI has them: laying one set over another, and converting from and to CRI's.

use super::api::{HugepageLimit, LinuxCpu, LinuxMemory, LinuxResources};
use super::owners::Field;
use crate::base::api::{self as cri, LinuxContainerResources};
use crate::base::error::Result;
use crate::ensure;

impl LinuxResources {
    /// Takes each limit that `other` sets and that `accept` agrees to. `accept` is also given an entry's key.
    pub(super) fn overlay_if(
        &mut self,
        other: Self,
        mut accept: impl FnMut(Field, &str) -> Result<bool>,
    ) -> Result<()> {
        macro_rules! take {
            ($from:ident => $into:expr, $($name:ident: $field:ident),+) => {$(
                if !is_default(&$from.$name) && accept(Field::$field, "")? {
                    $into.$name = $from.$name;
                }
            )+};
        }
        let (memory, cpu) = (other.memory.unwrap_or_default(), other.cpu.unwrap_or_default());
        take!(memory => self.memory.get_or_insert_default(), limit: MemoryLimit, reservation: MemoryReservation,
            swap: SwapLimit, kernel: KernelMemoryLimit, kernel_tcp: TcpMemoryLimit, swappiness: Swappiness,
            disable_oom_killer: OomKiller, use_hierarchy: MemoryHierarchy);
        take!(cpu => self.cpu.get_or_insert_default(), shares: CpuShares, quota: CpuQuota, period: CpuPeriod,
            realtime_runtime: RealtimeRuntime, realtime_period: RealtimePeriod, cpus: Cpus, mems: MemoryNodes);
        take!(other => self, pids: PidsLimit);
        for limit in other.hugepage_limits {
            if accept(Field::HugepageLimit, &limit.page_size)? {
                self.hugepage_limits.retain(|earlier| earlier.page_size != limit.page_size);
                self.hugepage_limits.push(limit);
            }
        }
        for (file, value) in other.unified {
            if accept(Field::CgroupFile, &file)? {
                self.unified.insert(file, value);
            }
        }
        self.devices.extend(other.devices);
        Ok(())
    }

    pub fn overlay(&mut self, other: Self) {
        let _ = self.overlay_if(other, |_, _| Ok(true));
    }

    /// The limits that it sets, in words.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        let _ = Self::default().overlay_if(self.clone(), |field, key| {
            names.push(field.describe(key));
            Ok(false)
        });
        names
    }

    pub(super) fn ensure_supported(&self) -> Result<()> {
        for (name, class) in [("a block I/O class", &self.blockio_class), ("an RDT class", &self.rdt_class)] {
            ensure!(class.as_ref().is_none_or(String::is_empty), Unsupported, "belay cannot set {name}");
        }
        Ok(())
    }

    /// Splits it into a change of the limits that CRI has, and the others.
    pub fn split(mut self) -> (LinuxContainerResources, Self) {
        let (memory, cpu) = (self.memory.get_or_insert_default(), self.cpu.get_or_insert_default());
        // In CRI a zero leaves a limit as it is, and here it lifts it.
        let limit = |limit: &mut Option<i64>| limit.take().map_or(0, |limit| if limit == 0 { -1 } else { limit });
        let amount = |amount: &mut Option<u64>| amount.take().map_or(0, |amount| amount.try_into().unwrap_or(i64::MAX));
        let pages = |HugepageLimit { page_size, limit }| cri::HugepageLimit { page_size, limit };
        let change = LinuxContainerResources {
            cpu_period: amount(&mut cpu.period),
            cpu_quota: limit(&mut cpu.quota),
            cpu_shares: amount(&mut cpu.shares),
            memory_limit_in_bytes: limit(&mut memory.limit),
            memory_swap_limit_in_bytes: limit(&mut memory.swap),
            oom_score_adj: 0,
            cpuset_cpus: std::mem::take(&mut cpu.cpus),
            cpuset_mems: std::mem::take(&mut cpu.mems),
            hugepage_limits: self.hugepage_limits.drain(..).map(pages).collect(),
            unified: std::mem::take(&mut self.unified),
        };
        self.memory.take_if(|memory| is_default(memory));
        self.cpu.take_if(|cpu| is_default(cpu));
        (change, self)
    }
}

impl From<&LinuxContainerResources> for LinuxResources {
    fn from(cri: &LinuxContainerResources) -> Self {
        let set = |value: i64| (value != 0).then_some(value);
        let positive = |value: i64| u64::try_from(value).ok().filter(|value| *value > 0);
        let pages = |cri::HugepageLimit { page_size, limit }| HugepageLimit { page_size, limit };
        let (limit, swap) = (set(cri.memory_limit_in_bytes), set(cri.memory_swap_limit_in_bytes));
        Self {
            memory: Some(LinuxMemory { limit, swap, ..Default::default() }),
            cpu: Some(LinuxCpu {
                shares: positive(cri.cpu_shares),
                quota: set(cri.cpu_quota),
                period: positive(cri.cpu_period),
                cpus: cri.cpuset_cpus.clone(),
                mems: cri.cpuset_mems.clone(),
                ..Default::default()
            }),
            hugepage_limits: cri.hugepage_limits.iter().cloned().map(pages).collect(),
            unified: cri.unified.clone(),
            ..Default::default()
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
