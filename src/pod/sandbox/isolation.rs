//! Which namespaces and sysctls a pod gets. Nothing here touches the host.

use std::collections::BTreeMap;

use crate::base::api::{IdMapping, NamespaceMode, PodSandboxConfig, UserNamespace};
use crate::base::error::{Context, Result};
use crate::host::fs::Owner;
use crate::host::namespace::{Namespace, Setup};
use crate::monitor::kernel::Kernel;
use crate::node::PodDefaults;
use crate::{bail, ensure};

const PING_GROUPS: &str = "net/ipv4/ping_group_range";
const FIELD: &str = "linux.security_context.namespace_options";

#[derive(Clone, Debug, Default)]
pub struct Isolation {
    pub(super) setup: Setup,
    /// Set after CNI ADD, which adds interfaces and may set the same ones.
    pub(super) network_sysctls: Vec<(String, String)>,
    pub shares_pids: bool,
    /// Users, then groups.
    pub(super) id_maps: Option<[IdMapping; 2]>,
}

impl Isolation {
    /// Recovery calls this too, without the `defaults`, and takes a refusal for damage. A new rule for requests goes in `cri::validate`.
    pub fn of(config: &PodSandboxConfig, kernel: Kernel, defaults: Option<&PodDefaults>) -> Result<Self> {
        let options = config.namespace_options().cloned().unwrap_or_default();
        let mode = |name: &str, value: i32| match NamespaceMode::try_from(value) {
            Ok(NamespaceMode::Target) | Err(_) => bail!(Invalid, "{FIELD}.{name}: {value} is not a mode for a sandbox"),
            Ok(mode) => Ok(mode),
        };
        let network = mode("network", options.network)?;
        let ipc = mode("ipc", options.ipc)?;
        let pid = mode("pid", options.pid)?;
        let id_maps = options
            .userns_options
            .as_ref()
            .map(id_maps)
            .transpose()
            .context(format!("{FIELD}.userns_options"))?
            .flatten();
        let shares_with_host = [network, ipc, pid].contains(&NamespaceMode::Node);
        ensure!(
            id_maps.is_none() || !shares_with_host,
            Invalid,
            "{FIELD}: a pod with a user namespace cannot share the host's network, IPC or PIDs"
        );

        let features = kernel.features();
        ensure!(
            id_maps.is_none() || features.user_namespaces,
            Invalid,
            "{FIELD}: a {kernel} pod cannot have a user namespace"
        );

        let own_network = network != NamespaceMode::Node;
        let own = [
            (Namespace::User, id_maps.is_some()),
            (Namespace::Net, own_network),
            // The host's addresses go with the host's name.
            (Namespace::Uts, own_network),
            (Namespace::Ipc, ipc != NamespaceMode::Node),
        ];
        let namespaces: Vec<_> =
            own.into_iter().filter_map(|(namespace, is_own)| is_own.then_some(namespace)).collect();
        let mut sysctls = BTreeMap::new();
        if own_network && defaults.is_some_and(|defaults| defaults.unprivileged_ports) {
            sysctls.insert("net/ipv4/ip_unprivileged_port_start".to_owned(), "0".to_owned());
        }
        if own_network && defaults.is_some_and(|defaults| defaults.unprivileged_icmp) {
            let last_group = id_maps.as_ref().map_or(i32::MAX as u32, |[_, groups]| groups.length - 1);
            sysctls.insert(PING_GROUPS.to_owned(), format!("0 {last_group}"));
        }
        let mut network_sysctls = Vec::new();
        for (name, value) in config.linux.iter().flat_map(|linux| &linux.sysctls) {
            let path = sysctl_path(name, &namespaces).context("linux.sysctls")?;
            // The kernel reads these group ids as the writer's, so in a user namespace the daemon cannot write them.
            if path.starts_with("net/") && (id_maps.is_none() || path != PING_GROUPS) {
                network_sysctls.push((path, value.clone()));
            } else {
                sysctls.insert(path, value.clone());
            }
        }
        let hostname = (own_network && !config.hostname.is_empty()).then(|| config.hostname.clone());
        let setup = Setup { namespaces, hostname, sysctls: sysctls.into_iter().collect() };
        Ok(Self {
            setup,
            network_sysctls,
            shares_pids: pid == NamespaceMode::Pod && features.pinned_namespaces,
            id_maps,
        })
    }

    pub fn has_own(&self, namespace: Namespace) -> bool {
        self.setup.namespaces.contains(&namespace)
    }

    pub fn pinned(&self) -> Vec<Namespace> {
        self.setup.namespaces.iter().copied().chain(self.shares_pids.then_some(Namespace::Pid)).collect()
    }

    /// The host's ids for the pod's root, if it has a user namespace.
    pub fn root(&self) -> Option<Owner> {
        self.id_maps.as_ref().map(|[users, groups]| (users.host_id, groups.host_id))
    }
}

fn id_maps(options: &UserNamespace) -> Result<Option<[IdMapping; 2]>> {
    let is_whole =
        |ids: &IdMapping| ids.container_id == 0 && ids.length > 0 && ids.host_id.checked_add(ids.length).is_some();
    match (NamespaceMode::try_from(options.mode), &options.uids[..], &options.gids[..]) {
        (Ok(NamespaceMode::Node), [], []) => Ok(None),
        (Ok(NamespaceMode::Node), ..) => bail!(Invalid, "mode NODE takes no mappings"),
        (Ok(NamespaceMode::Pod), [users], [groups]) if is_whole(users) && is_whole(groups) => {
            Ok(Some([*users, *groups]))
        }
        (Ok(NamespaceMode::Pod), ..) => {
            bail!(Invalid, "uids and gids must each be one range that starts at container id 0")
        }
        _ => bail!(Invalid, "the mode must be POD or NODE"),
    }
}

/// A sysctl's path below `/proc/sys`, provided that it belongs to one of `namespaces`.
fn sysctl_path(name: &str, namespaces: &[Namespace]) -> Result<String> {
    // The first separator tells the style. In the dotted one, a slash stands for a dot in an interface's name.
    let is_dotted = name.chars().find(|c| ['.', '/'].contains(c)) == Some('.');
    let swap = |c| {
        if c == '.' {
            '/'
        } else if c == '/' {
            '.'
        } else {
            c
        }
    };
    let path: String = if is_dotted { name.chars().map(swap).collect() } else { name.to_owned() };
    let parts: Vec<_> = path.split('/').collect();
    let is_name = |part: &&str| !["", ".", ".."].contains(part) && !part.contains(char::is_control);
    let namespace = match parts[..] {
        _ if !parts.iter().all(is_name) => bail!(Invalid, "{name:?} is not a sysctl's name"),
        ["net", _, ..] => Namespace::Net,
        ["kernel", "hostname" | "domainname"] => Namespace::Uts,
        ["fs", "mqueue", _] | ["kernel", "sem"] => Namespace::Ipc,
        ["kernel", leaf] if leaf.starts_with("shm") || leaf.starts_with("msg") => Namespace::Ipc,
        ["user", _] => Namespace::User,
        _ => bail!(Invalid, "{name:?} belongs to no namespace, and would change the whole host"),
    };
    ensure!(
        namespaces.contains(&namespace),
        Invalid,
        "{name:?} needs the pod to have its own {} namespace",
        namespace.name()
    );
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sysctl_stays_inside_the_pods_namespaces() {
        let path = |name| sysctl_path(name, &[Namespace::Net]).ok();
        assert_eq!(path("net.ipv4.conf.eth0/100.rp_filter").unwrap(), "net/ipv4/conf/eth0.100/rp_filter");
        assert_eq!(path("net/ipv4/conf/eth0.100/rp_filter").unwrap(), "net/ipv4/conf/eth0.100/rp_filter");
        for name in ["net.//.kernel.panic", "net/../kernel/panic", "kernel.panic", "kernel.shmmax", "net", ""] {
            assert_eq!(path(name), None, "{name}");
        }
    }
}
