//! A pod whose CNI DEL will not succeed, for the tests and the benchmark of its deletion.

use anyhow::{Result, ensure};

use super::{Cluster, Manifest, Pod};
use crate::cni::{Cni, Network};
use crate::gate::Gate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DelFault {
    /// A chained plugin has lost its entry and its program since the ADD.
    Uninstalled,
    /// The ADD fails once it has an address, and the DEL fails too.
    NeverAdded,
    Fails,
    Hangs,
}

/// The fault lasts until this is dropped, but a plugin that was uninstalled stays so.
pub struct PodWithDelFault {
    pub pod: Pod,
    _gates: Vec<Gate>,
}

impl DelFault {
    pub const ALL: [Self; 4] = [Self::Uninstalled, Self::NeverAdded, Self::Fails, Self::Hangs];
    pub const UNINSTALLED: &str = "mesh";

    /// Returns once the pod runs, or has an address if it never will. `network` is the node's, and must be gated. No
    /// other pod may start beside one that is `Uninstalled`, since that changes the config for a while.
    pub async fn set_up(
        self,
        cni: &Cni,
        network: &Network,
        cluster: &Cluster<'_>,
        manifest: &Manifest,
    ) -> Result<PodWithDelFault> {
        let name = manifest.name();
        let mut gates = Vec::new();
        let pod = match self {
            Self::Uninstalled => {
                cni.install(&cni.add_plugin(network.clone(), Self::UNINSTALLED)?)?;
                let pod = cluster.pods.run(manifest).await?;
                let ran = cni.subjects_where(|call| call.plugin() == Self::UNINSTALLED && call.is_for(name));
                ensure!(!ran.is_empty(), "{name} started without the plugin");
                cni.install(network)?;
                cni.remove_plugin(Self::UNINSTALLED)?;
                pod
            }
            Self::NeverAdded => {
                gates.extend(["DEL:before", "ADD:after"].map(|point| cni.hold_for(name, point)));
                gates.iter().for_each(|gate| gate.answer("fail 'the master link is missing'"));
                let pod = cluster.pods.create(manifest).await?;
                gates[0].reached().await?;
                pod
            }
            Self::Fails | Self::Hangs => {
                let pod = cluster.pods.run(manifest).await?;
                gates.push(cni.hold_for(name, "DEL:before"));
                gates.iter().filter(|_| self == Self::Fails).for_each(|gate| gate.answer("fail 'the agent is away'"));
                pod
            }
        };
        ensure!(cni.has_lease_for(name), "{name} has no address");
        Ok(PodWithDelFault { pod, _gates: gates })
    }
}
