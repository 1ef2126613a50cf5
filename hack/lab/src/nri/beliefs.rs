//! What a plugin must believe from what it has heard, and each breach of the order that it relies on.

use std::collections::BTreeSet;

use super::api::SynchronizeRequest;

#[derive(Clone, Debug, Default)]
pub struct Beliefs {
    /// The ids of pods and containers.
    pub running: BTreeSet<String>,
    pub stopped: BTreeSet<String>,
    pub faults: Vec<String>,
}

impl Beliefs {
    pub(super) fn forget(&mut self) {
        self.running.clear();
        self.stopped.clear();
    }

    pub(super) fn synchronize(&mut self, SynchronizeRequest { pods, containers, .. }: SynchronizeRequest) {
        self.running.extend(pods.into_iter().map(|pod| pod.id).chain(containers.into_iter().map(|one| one.id)));
    }

    pub(super) fn hear(&mut self, event: &str, id: &str) {
        let is_in_order = match event {
            "RunPodSandbox" | "CreateContainer" => self.running.insert(id.into()),
            "StopPodSandbox" | "StopContainer" => {
                self.running.remove(id);
                self.stopped.insert(id.into())
            }
            "RemovePodSandbox" | "RemoveContainer" => {
                self.stopped.remove(id);
                !self.running.remove(id)
            }
            _ => !self.stopped.contains(id),
        };
        self.faults.extend((!is_in_order).then(|| format!("{event} of {id:.13} came out of order")));
    }
}
