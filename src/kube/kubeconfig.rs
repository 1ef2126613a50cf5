//! Which kubeconfig belay uses.

use std::path::{Path, PathBuf};

use crate::base::error::Result;
use crate::format_err;

const KUBELETS: [&str; 7] = [
    // kubeadm, and the installers that use it
    "/etc/kubernetes/kubelet.conf",
    // AKS, EKS, GKE and kOps
    "/var/lib/kubelet/kubeconfig",
    // Bottlerocket
    "/etc/kubernetes/kubelet/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/snap/microk8s/current/credentials/kubelet.config",
];

#[derive(Clone, Debug)]
pub enum Kubeconfig {
    /// kubelet's own, from the usual places.
    Kubelets,
    At(PathBuf),
}

/// How to reach the API server.
#[derive(Clone, Debug)]
pub struct Access {
    pub kubeconfig: Kubeconfig,
    /// If unset, the name in a node's credential, or else the host name.
    pub node_name: Option<String>,
}

impl Kubeconfig {
    /// Asked anew for each connection, because kubelet writes its file only when the node joins. Blocks.
    pub fn locate(&self) -> Result<PathBuf> {
        let Self::At(path) = self else {
            // Someone who may not look into a directory should hear that, and not that the file is missing.
            let found = KUBELETS.iter().map(Path::new).find(|path| !matches!(path.try_exists(), Ok(false)));
            return found.map(PathBuf::from).ok_or_else(|| {
                format_err!(NotFound, "kubelet has no kubeconfig at {} or the other usual places", KUBELETS[0])
            });
        };
        Ok(path.clone())
    }
}
