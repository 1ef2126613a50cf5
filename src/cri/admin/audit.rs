//! Compares the host with the records, and frees what this daemon made and no pod holds. All of this blocks.
//!
//! That is safe while pods come and go, for two reasons. An id holds the id of the daemon that made it, so what belongs
//! to another runtime or another belay is never touched. And the host is read before the records. An id is in the
//! records before its first effect and is never used again, so what is on the host and then in no record has leaked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tracing::warn;

use crate::base::admin::{AuditReport, Foreign, Leak};
use crate::base::error::Result;
use crate::base::id::Id;
use crate::host::cgroup::{ContainerCgroup, members, subtree};
use crate::host::namespace::{NETWORK_PIN_PREFIX, NETWORK_PINS, Namespace};
use crate::host::process::read_proc;
use crate::host::record::RecordFile;
use crate::host::{fs, mount};
use crate::lifecycle::Phase;
use crate::network::leases;
use crate::node::Node;
use crate::pod::Pods;
use crate::{bail, format_err};

/// What can be freed as one. In the order of freeing: an address goes only after all that could still use it.
enum Resource {
    Cgroup(ContainerCgroup),
    Directory(PathBuf),
    NetworkPin(PathBuf),
    Lease(PathBuf),
}

/// The kind and name of each part of a resource.
type Parts = Vec<(&'static str, String)>;

struct Audit<'a> {
    pods: &'a Pods,
    node: &'a Node,
}

pub fn audit(pods: &Pods, fix: bool) -> Result<AuditReport> {
    Audit { pods, node: &pods.node }.run(fix)
}

impl Audit<'_> {
    fn run(&self, fix: bool) -> Result<AuditReport> {
        let seen = [self.cgroups_with_ids()?, self.directories_with_ids()?, network_pins()?, self.leases()?];
        let mut report = AuditReport::default();
        for (owner, resource) in seen.into_iter().flatten() {
            match Id::parse(&owner) {
                Some(id) if self.is_held(&id) => {}
                Some(id) if id.is_made_by(self.node.daemon_id) => {
                    // This is empty if a teardown has freed the resource since it was listed.
                    let parts = self.parts_of(&resource, &id)?;
                    let all_freed = report.leaks.iter().all(|leak| leak.freed || leak.kind == "lease");
                    let outcome = (fix && !parts.is_empty()).then(|| self.free(&resource, &id, all_freed));
                    for (kind, name) in parts {
                        let freed = outcome == Some(Ok(()));
                        let error = outcome.clone().and_then(Result::err);
                        if freed {
                            warn!(%id, "the audit freed the leaked {kind} {name}");
                        }
                        let id = id.to_string();
                        let error = error.map(|error| error.message);
                        report.leaks.push(Leak { kind: kind.into(), name, id, freed, error });
                    }
                }
                id => {
                    let (kind, name) = resource.label();
                    let made_by = if id.is_some() { "other-belay" } else { "unknown" };
                    let id = Some(owner).filter(|owner| !owner.is_empty());
                    report.foreign.push(Foreign { kind: kind.into(), name, id, owner: made_by.into() });
                }
            }
        }
        Ok(report)
    }

    /// A stopped sandbox has released everything, or given it up, unless its DEL is deferred. A record that CRI does not
    /// list may hold anything.
    fn is_held(&self, id: &Id) -> bool {
        if let Some(sandbox) = self.pods.sandboxes(id).pop() {
            return sandbox.read(|snapshot| snapshot.phase != Phase::Stopped || snapshot.has_pending_del());
        }
        let has_record = |dir: PathBuf| RecordFile::new(&dir, id).path().try_exists().unwrap_or(true);
        !self.pods.containers(id).is_empty()
            || has_record(self.node.layout.pod_records())
            || has_record(self.node.layout.container_records())
    }

    fn cgroups_with_ids(&self) -> Result<Vec<(String, Resource)>> {
        let mut found = BTreeMap::new();
        for mount in self.node.cgroups.mounts() {
            for dir in subtree(mount)? {
                let path = dir.strip_prefix(mount)?;
                // A cgroup inside a container belongs to that container, even if it runs another belay.
                let is_nested = path.ancestors().skip(1).any(is_a_containers);
                found.extend(ContainerCgroup::at(path).filter(|_| !is_nested).map(|owned| (path.to_owned(), owned)));
            }
        }
        Ok(found.into_values().map(|(id, cgroup)| (id.to_string(), Resource::Cgroup(cgroup))).collect())
    }

    fn directories_with_ids(&self) -> Result<Vec<(String, Resource)>> {
        let layout = &self.node.layout;
        let mut found = Vec::new();
        // A bundle comes before the writable layer that it has mounted.
        for dir in [layout.oci_root(), layout.bundles(), layout.container_records(), layout.pod_dirs()] {
            let ids = fs::names_in(&dir)?.into_iter().filter(|name| Id::parse(name).is_some());
            found.extend(ids.map(|id| (id.clone(), Resource::Directory(dir.join(id)))));
        }
        Ok(found)
    }

    /// Of every network in host-local's default directory, and in any that today's config or a sandbox's names.
    fn leases(&self) -> Result<Vec<(String, Resource)>> {
        let sandboxes = self.pods.all_sandboxes();
        let saved = sandboxes.iter().filter_map(|sandbox| Some(&sandbox.record.attachment.as_ref()?.network));
        let current = self.node.cni.configured().ok();
        let named = saved.chain(&current).flat_map(leases::dirs).filter_map(|dir| Some(dir.parent()?.to_owned()));
        let data_dirs = named.chain([leases::DEFAULT_DATA_DIR.into()]);
        let mut found = Vec::new();
        for data_dir in
            BTreeSet::from_iter(data_dirs.filter_map(|dir| dir.canonicalize().ok()).filter(|dir| dir.is_dir()))
        {
            for network in fs::names_in(&data_dir)?.iter().map(|name| data_dir.join(name)).filter(|dir| dir.is_dir()) {
                for lease in leases::files_in(&network)?.into_iter().filter(|lease| lease.is_file()) {
                    found.extend(leases::owner_of(&lease)?.map(|owner| (owner, Resource::Lease(lease))));
                }
            }
        }
        Ok(found)
    }

    /// Looks again, so a resource that is gone has none.
    fn parts_of(&self, resource: &Resource, id: &Id) -> Result<Parts> {
        let mut parts = Parts::new();
        let is_there = match resource {
            Resource::Cgroup(cgroup) => {
                let dirs: Vec<_> = self.node.cgroups.mounts().map(|mount| mount.join(&cgroup.path)).collect();
                let pids = dirs.iter().map(|dir| members(dir)).collect::<Result<Vec<_>>>()?;
                for pid in BTreeSet::from_iter(pids.concat()) {
                    parts.extend(read_proc(pid, "comm")?.map(|name| ("process", format!("{pid} ({})", name.trim()))));
                }
                dirs.iter().any(|dir| dir.exists())
            }
            Resource::Directory(dir) => {
                let entries = if dir.is_dir() { fs::names_in(dir)? } else { Vec::new() };
                for path in entries.iter().map(|name| dir.join(name)).filter(|path| mount::is_mount_point(path)) {
                    parts.push((
                        if Namespace::is_pin(&path) { "namespace" } else { "mount" },
                        path.display().to_string(),
                    ));
                }
                dir.exists()
            }
            Resource::NetworkPin(pin) => pin.symlink_metadata().is_ok(),
            Resource::Lease(file) => leases::owner_of(file)?.as_deref() == Some(&**id),
        };
        parts.extend(is_there.then(|| resource.label()));
        Ok(parts)
    }

    fn free(&self, resource: &Resource, id: &Id, all_else_is_freed: bool) -> Result<()> {
        match resource {
            Resource::Cgroup(cgroup) => self.node.cgroups.remove_container_cgroup(cgroup),
            Resource::Directory(dir) if dir.is_symlink() => {
                Err(format_err!(Other, "a symlink, which belay never makes"))
            }
            Resource::Directory(dir) => mount::remove_dir(dir),
            Resource::NetworkPin(pin) => mount::remove_file(pin),
            Resource::Lease(file) if all_else_is_freed => leases::release(file, id),
            Resource::Lease(_) => bail!(Precondition, "kept, since what could not be freed may still use the address"),
        }
    }
}

impl Resource {
    fn label(&self) -> (&'static str, String) {
        match self {
            Self::Cgroup(cgroup) => ("cgroup", format!("/{}", cgroup.path.display())),
            Self::Directory(dir) => ("folder", dir.display().to_string()),
            Self::NetworkPin(pin) => ("namespace", pin.display().to_string()),
            Self::Lease(file) => ("lease", file.display().to_string()),
        }
    }
}

fn network_pins() -> Result<Vec<(String, Resource)>> {
    let with_id = |name: String| {
        let id = Id::parse(name.strip_prefix(NETWORK_PIN_PREFIX)?)?;
        Some((id.to_string(), Resource::NetworkPin(Path::new(NETWORK_PINS).join(name))))
    };
    Ok(fs::names_in(NETWORK_PINS.as_ref())?.into_iter().filter_map(with_id).collect())
}

/// Every runtime puts an id of 64 hex digits in the name of a container's cgroup.
fn is_a_containers(cgroup: &Path) -> bool {
    let name = cgroup.file_name().unwrap_or_default().to_string_lossy();
    name.split(|c: char| !c.is_ascii_hexdigit()).any(|digits| digits.len() == 64)
}
