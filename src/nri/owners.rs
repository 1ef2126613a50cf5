//! Which plugin has changed what during one event. Two plugins may not set the same thing.

use std::collections::BTreeMap;

use super::api::OwningPlugins;
use crate::base::error::Result;
use crate::ensure;

/// The numbers are NRI's, for validators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Field {
    Annotation = 1,
    Mount,
    Hooks,
    Device,
    CdiDevice,
    Variable,
    Arguments,
    MemoryLimit,
    MemoryReservation,
    SwapLimit,
    KernelMemoryLimit,
    TcpMemoryLimit,
    Swappiness,
    OomKiller,
    MemoryHierarchy,
    CpuShares,
    CpuQuota,
    CpuPeriod,
    RealtimeRuntime,
    RealtimePeriod,
    Cpus,
    MemoryNodes,
    PidsLimit,
    HugepageLimit,
    CgroupFile = 27,
    OomScoreAdj = 29,
    Rlimit,
    Seccomp = 32,
    Sysctl = 34,
}

impl Field {
    /// Such as `variable PATH`. Values are left out, since they may be secrets.
    pub fn describe(self, key: &str) -> String {
        if key.is_empty() { self.to_string() } else { format!("{self} {key:.200}") }
    }
}

/// By container, field and key. A scalar's key is empty, and a plugin that has removed an entry has a `-` in front.
#[derive(Default)]
pub struct Owners(BTreeMap<(String, Field, String), String>);

impl Owners {
    pub fn claim(&mut self, container: &str, field: Field, key: &str, plugin: &str) -> Result<()> {
        let owner = self.0.entry((container.into(), field, key.into())).or_default();
        if field == Field::Hooks && !owner.is_empty() {
            *owner = format!("{owner},{plugin}");
            return Ok(());
        }
        let is_free = owner.is_empty() || owner.starts_with('-') || owner == plugin;
        ensure!(is_free, Other, "it sets {}, which the plugin {owner} has set too", field.describe(key));
        *owner = plugin.into();
        Ok(())
    }

    pub fn release(&mut self, container: &str, field: Field, key: &str, plugin: &str) {
        self.0.insert((container.into(), field, key.into()), format!("-{plugin}"));
    }

    /// The field, the key and the owner of each change to this container.
    pub fn of(&self, container: &str) -> impl Iterator<Item = (Field, &str, &str)> {
        let its = self.0.iter().filter(move |((id, ..), _)| id == container);
        its.map(|((_, field, key), owner)| (*field, &**key, &**owner))
    }

    pub fn to_message(&self) -> OwningPlugins {
        let mut all = OwningPlugins::default();
        for ((container, field, key), owner) in self.0.clone() {
            let fields = all.by_container.entry(container).or_default();
            match key.is_empty() {
                true => fields.scalars.insert(field as i32, owner),
                false => fields.entries.entry(field as i32).or_default().by_key.insert(key, owner),
            };
        }
        all
    }
}
