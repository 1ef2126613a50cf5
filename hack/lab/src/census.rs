//! A count of everything that a pod can leave behind on the node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cni::Cni;
use crate::process::Process;
use crate::process::on_disposable_machine;
use crate::{cgroup, netns};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Lease,
    Link,
    NatRule,
    Namespace,
    Mount,
    Cgroup,
    Process,
    File,
    Descriptor,
    /// See `Cni::debts`.
    PendingDel,
}

/// Things by kind and name, and how many there are of each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census(BTreeMap<(Kind, String), usize>);

impl Census {
    /// The daemon's descriptors are counted in place of its process, so a restart changes nothing. Of `directories`, the
    /// entries at the top are left out: those are the locks and the layout, which stay for good.
    pub async fn take(cni: &Cni, daemon: Option<u32>, directories: &[&Path]) -> Result<Self> {
        let mut census = Self::default();
        let processes = Process::all();
        let mounts = mount_points()?;
        census.add(Kind::Lease, cni.leases().iter().map(|(address, owner)| format!("{address} of {owner:?}")));
        census.add(Kind::Link, links());
        census.add(Kind::Namespace, namespaces(&processes));
        census.add(Kind::Cgroup, cgroup::all().iter().filter(|dir| is_pod_cgroup(dir)).map(|dir| dir.display()));
        // The machine's own services come and go.
        let is_the_nodes = |process: &Process| !on_disposable_machine() || !process.cgroups().contains(".service");
        let others = processes.iter().filter(|process| Some(process.pid) != daemon && is_the_nodes(process));
        census.add(Kind::Process, others.map(|process| format!("{} {}", process.pid, process.name)));
        for directory in directories {
            ensure!(directory.is_dir(), "{directory:?} is missing, so a leak in it would go unseen");
        }
        for top in directories.iter().flat_map(|directory| entries(directory)) {
            census.add(Kind::File, files_below(&top, &mounts).iter().map(|file| file.display()));
        }
        census.add(Kind::File, entries(netns::PINS.as_ref()).map(|pin| pin.display().to_string()));
        census.add(Kind::Mount, mounts.iter().map(|mount| mount.display()));
        census.add(Kind::Descriptor, daemon.into_iter().flat_map(descriptors).map(without_inode));
        census.add(Kind::PendingDel, cni.pending_dels());
        census.add(Kind::NatRule, nat_rules().await?);
        Ok(census)
    }

    fn add(&mut self, kind: Kind, names: impl IntoIterator<Item = impl Display>) {
        for name in names {
            *self.0.entry((kind, name.to_string())).or_default() += 1;
        }
    }

    /// What is here and not in `other`.
    pub fn beyond(&self, other: &Self) -> Self {
        let extra = |(key, count): (&(Kind, String), &usize)| {
            let extra = count.saturating_sub(other.0.get(key).copied().unwrap_or(0));
            (extra > 0).then(|| (key.clone(), extra))
        };
        // A process changes its name at each exec, which a container's may not have reached when `other` was taken.
        let pid = |process: &str| process.split(' ').next().map(str::to_owned);
        let known: BTreeSet<_> = other.names(Kind::Process).map(pid).collect();
        Self(self.0.iter().filter_map(extra).collect())
            .keep(|kind, name| kind != Kind::Process || !known.contains(&pid(name)))
    }

    pub fn keep(mut self, wanted: impl Fn(Kind, &str) -> bool) -> Self {
        self.0.retain(|(kind, name), _| wanted(*kind, name));
        self
    }

    pub fn names(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.0.keys().filter(move |key| key.0 == kind).map(|key| key.1.as_str())
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.0.iter().filter(|(key, _)| key.0 == kind).map(|(_, count)| count).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails with the difference. A process, its namespaces or a descriptor may go; nothing else may.
    pub fn matches(&self, baseline: &Self) -> Result<()> {
        let may_go = [Kind::Process, Kind::Namespace, Kind::Descriptor, Kind::PendingDel];
        let leaked = self.beyond(baseline);
        let lost = baseline.beyond(self).keep(|kind, _| !may_go.contains(&kind));
        ensure!(leaked.is_empty(), "the node holds more than at its baseline:\n{leaked}");
        ensure!(lost.is_empty(), "the node has lost what it held at its baseline:\n{lost}");
        Ok(())
    }
}

impl Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|((kind, name), count)| match count {
            1 => writeln!(f, "  {kind:?} {name}"),
            _ => writeln!(f, "  {kind:?} {name} ({count} times)"),
        })
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn files_below(dir: &Path, mounts: &[PathBuf]) -> Vec<PathBuf> {
    // No recursion, since an image may nest directories more deeply than the stack allows.
    let mut found = Vec::new();
    let mut pending = vec![dir.to_owned()];
    while let Some(path) = pending.pop() {
        if !path.is_symlink() && !mounts.contains(&path) {
            let inside: Vec<_> = entries(&path).collect();
            pending.extend_from_slice(&inside);
            found.extend(inside);
        }
    }
    // Contents come before their directory.
    found.reverse();
    found
}

/// In the order in which they were mounted.
pub fn mount_points() -> Result<Vec<PathBuf>> {
    let table = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
    Ok(table.lines().filter_map(|line| line.split(' ').nth(4)).map(|path| path.replace(r"\040", " ").into()).collect())
}

/// A bridge is shared by all pods and stays.
fn links() -> Vec<String> {
    let links = entries(Path::new("/sys/class/net")).filter(|link| !link.join("bridge").exists());
    links.filter_map(|link| Some(link.file_name()?.to_str()?.to_owned())).collect()
}

/// The rules and chains of single pods. portmap's `CNI-HOSTPORT-*` chains are shared and stay.
async fn nat_rules() -> Result<Vec<String>> {
    let is_pod_chain = |word: &str| word.trim_start_matches(':').starts_with("CNI-") && !word.contains("HOSTPORT");
    let mut rules = Vec::new();
    for program in ["iptables-save", "ip6tables-save"] {
        let output = tokio::process::Command::new(program).output().await.context(program)?;
        ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8_lossy(&output.stdout);
        rules.extend(text.lines().filter(|line| line.split(' ').any(is_pod_chain)).map(str::to_owned));
    }
    Ok(rules)
}

/// Namespaces that a thread is in or a descriptor holds. Those pinned by a mount are counted as mounts.
fn namespaces(processes: &[Process]) -> BTreeSet<String> {
    const KINDS: [&str; 6] = ["net", "ipc", "uts", "pid", "user", "mnt"];
    let threads = processes.iter().flat_map(|process| entries(Path::new(&format!("/proc/{}/task", process.pid))));
    let joined = threads.flat_map(|thread| KINDS.map(|kind| link_text(&thread.join("ns").join(kind)))).flatten();
    let held = processes.iter().flat_map(|process| descriptors(process.pid));
    joined.chain(held.filter(|name| name.split_once(":[").is_some_and(|(kind, _)| KINDS.contains(&kind)))).collect()
}

fn descriptors(pid: u32) -> Vec<String> {
    entries(Path::new(&format!("/proc/{pid}/fd"))).filter_map(|link| link_text(&link)).collect()
}

fn link_text(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.to_string_lossy().into_owned())
}

fn without_inode(name: String) -> String {
    ["socket", "pipe"].into_iter().find(|kind| name.starts_with(&format!("{kind}:["))).map_or(name, str::to_owned)
}

/// `/belay` stays for good. systemd keeps empty slices, and starts and stops units of its own.
fn is_pod_cgroup(dir: &Path) -> bool {
    let path = dir.to_string_lossy();
    let is_systemds = path.ends_with(".slice") || !(path.contains("belay") || path.contains("/lab"));
    !(dir.ends_with("belay") || on_disposable_machine() && is_systemds)
}
