//! Which kernel a runtime's containers run on, and what follows from that.
//!
//! Other code reads a [`Features`] field, or asks for an operation. Those that differ are matched on [`Kernel`] in one
//! file for each of the three that act: `monitor/process.rs`, `container/kernel.rs` and `pod/sandbox/gvisor.rs`.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredKernel", into = "StoredKernel")]
pub enum Kernel {
    /// crun, runc and their like.
    #[default]
    Host,
    /// runsc. Each pod has a kernel of its own, the sentry, and its containers' processes are not the host's.
    Gvisor,
}

pub struct Features {
    /// A node's own pods need the host's kernel.
    pub default_runtime: bool,
    /// runsc's is missing in older versions, and needs cgroup v2 in newer ones.
    pub systemd_driver: bool,
    pub user_namespaces: bool,
    pub selinux_labels: bool,
    /// Containers join namespaces that are pinned on the host. Otherwise their kernel makes its own.
    pub pinned_namespaces: bool,
    /// A container listens on the loopback interface of the pod's network namespace.
    pub reachable_loopback: bool,
    /// A container's mounts can propagate to the host.
    pub mount_propagation: bool,
    /// Each container has a cgroup with its limits. Otherwise only the pod's limits hold, and kubelet sets those.
    pub container_cgroups: bool,
    /// A container's first process is left to its monitor as a child, and the pid file names it. runsc names the sentry.
    pub child_processes: bool,
    /// A container gets the stdio of the runtime's `create`. Otherwise it gets that of its `start`.
    pub stdio_from_create: bool,
    /// The runtime's `exec` can be killed half-way. The pid of runsc's command is known only once it has finished.
    pub interruptible_exec: bool,
}

impl Kernel {
    /// `version` is what the runtime prints for `--version`.
    pub fn from_version(version: &str) -> Self {
        if version.starts_with("runsc") { Self::Gvisor } else { Self::Host }
    }

    pub const fn features(self) -> Features {
        match self {
            Self::Host => Features {
                default_runtime: true,
                systemd_driver: true,
                user_namespaces: true,
                selinux_labels: true,
                pinned_namespaces: true,
                reachable_loopback: true,
                mount_propagation: true,
                container_cgroups: true,
                child_processes: true,
                stdio_from_create: true,
                interruptible_exec: true,
            },
            Self::Gvisor => Features {
                default_runtime: false,
                systemd_driver: false,
                user_namespaces: false,
                selinux_labels: false,
                pinned_namespaces: false,
                reachable_loopback: false,
                mount_propagation: false,
                container_cgroups: false,
                child_processes: false,
                stdio_from_create: false,
                interruptible_exec: false,
            },
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "Linux",
            Self::Gvisor => "gVisor",
        })
    }
}

/// As records and monitors have it.
#[derive(Serialize, Deserialize)]
struct StoredKernel {
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_gvisor: bool,
}

impl From<StoredKernel> for Kernel {
    fn from(stored: StoredKernel) -> Self {
        if stored.is_gvisor { Self::Gvisor } else { Self::Host }
    }
}

impl From<Kernel> for StoredKernel {
    fn from(kernel: Kernel) -> Self {
        match kernel {
            Kernel::Host => Self { is_gvisor: false },
            Kernel::Gvisor => Self { is_gvisor: true },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::protocol::Runtime;

    #[test]
    fn a_runtime_is_read_and_written_as_earlier_releases_have_it() {
        for (json, kernel) in [
            (r#"{"path":"/crun","root":"/oci","systemd":true}"#, Kernel::Host),
            (r#"{"path":"/runsc","root":"/oci","systemd":false,"args":["-a"],"is_gvisor":true}"#, Kernel::Gvisor),
        ] {
            let runtime: Runtime = serde_json::from_str(json).unwrap();
            assert_eq!(runtime.kernel, kernel);
            assert_eq!(serde_json::to_string(&runtime).unwrap(), json);
        }
    }
}
