//! Which namespaces a container joins, and which it gets for itself.

use std::path::{Path, PathBuf};

use oci_spec::runtime::{LinuxIdMapping, LinuxIdMappingBuilder, LinuxNamespace, LinuxNamespaceType};

use crate::base::api::{IdMapping, NamespaceMode, UserNamespace};
use crate::base::error::{Context, Result};
use crate::container::plan::Plan;
use crate::host::cgroup::Cgroups;
use crate::host::namespace::Namespace;
use crate::node::Node;

pub fn pod_user_namespace(plan: &Plan) -> Option<&UserNamespace> {
    plan.pod
        .config
        .namespace_options()?
        .userns_options
        .as_ref()
        .filter(|namespace| namespace.mode() == NamespaceMode::Pod)
}

pub fn id_mappings(ids: &[IdMapping]) -> Result<Vec<LinuxIdMapping>> {
    let convert = |id: &IdMapping| {
        LinuxIdMappingBuilder::default().container_id(id.container_id).host_id(id.host_id).size(id.length).build()
    };
    ids.iter().map(convert).collect::<Result<_, _>>().context("userns_options")
}

/// A privileged container is expected to see the host's cgroups, and on v1 programs expect the same.
pub fn has_cgroup_namespace(plan: &Plan, cgroups: &Cgroups) -> bool {
    cgroups.is_unified() && !plan.security().privileged
}

fn entry(kind: LinuxNamespaceType, path: Option<PathBuf>) -> LinuxNamespace {
    let mut namespace = LinuxNamespace::default();
    namespace.set_typ(kind).set_path(path);
    namespace
}

pub fn choose(node: &Node, plan: &Plan, bundle: &Path) -> Vec<LinuxNamespace> {
    if !plan.pod.runtime.kernel.features().pinned_namespaces {
        return Vec::from_iter(named_pid_namespace(plan, bundle));
    }
    let pinned =
        |namespace: Namespace| plan.pod.namespaces.contains(&namespace).then(|| namespace.pin_in(&plan.pod.dir));
    let shared = [
        (Namespace::User, LinuxNamespaceType::User),
        (Namespace::Net, LinuxNamespaceType::Network),
        (Namespace::Ipc, LinuxNamespaceType::Ipc),
        (Namespace::Uts, LinuxNamespaceType::Uts),
    ];
    let mut namespaces: Vec<_> =
        shared.into_iter().filter_map(|(ours, kind)| Some(entry(kind, Some(pinned(ours)?)))).collect();
    namespaces.push(entry(LinuxNamespaceType::Mount, None));
    namespaces.extend(has_cgroup_namespace(plan, &node.cgroups).then(|| entry(LinuxNamespaceType::Cgroup, None)));

    let pod_has_hosts = plan.pod.config.namespace_options().is_some_and(|options| options.pid() == NamespaceMode::Node);
    let pid = match plan.namespace_options().map_or(NamespaceMode::Pod, |options| options.pid()) {
        NamespaceMode::Node => None,
        NamespaceMode::Pod if pod_has_hosts => None,
        // A pod that shares none leaves each container its own.
        NamespaceMode::Pod => Some(pinned(Namespace::Pid)),
        NamespaceMode::Container => Some(None),
        NamespaceMode::Target => Some(Some(Namespace::Pid.pin_in(bundle))),
    };
    namespaces.extend(pid.map(|path| entry(LinuxNamespaceType::Pid, path)));
    namespaces
}

/// gVisor's containers share all but their PID namespaces. It opens no path, and takes equal ones for one namespace.
fn named_pid_namespace(plan: &Plan, bundle: &Path) -> Option<LinuxNamespace> {
    let name = match (&plan.pid_target, plan.namespace_options()?.pid()) {
        (Some((target, _)), _) => bundle.with_file_name(&**target),
        (None, NamespaceMode::Container) => bundle.into(),
        (None, _) => return None,
    };
    Some(entry(LinuxNamespaceType::Pid, Some(name)))
}
