//! What a DEL that has not succeeded leaves behind, and whether its plugins are still there.

use std::net::IpAddr;

use super::{CniState, FailedDel, PodNetwork};
use crate::base::error::Error;
use crate::host::now;
use crate::network::attachment::host_ports;
use crate::network::config::type_of;
use crate::network::leases;
use crate::pod::sandbox::handle::Sandbox;
use crate::pod::sandbox::stored::Note;

impl PodNetwork {
    /// Before the first try. A plugin whose config does not show that it uses host-local can free a lease and still fail.
    pub(super) async fn note_leases(&mut self) {
        let addresses = self.state.addresses.clone();
        let leased = self.sandbox.blocking(move |sandbox| leases::in_default_dir(&sandbox.id, addresses)).await;
        self.state.leased_at_first = leased.unwrap_or_default();
    }

    /// Looks at the host after a try. `error` is absent if no DEL has failed in it.
    pub(super) async fn survey(&mut self, error: Option<&Error>) {
        let are_gone = self.are_pending_plugins_gone().await;
        let are_all_gone = !are_gone.is_empty() && !are_gone.contains(&false);
        let leases = self.sandbox.blocking(|sandbox| {
            let saved = sandbox.record.attachment.as_ref().map(|saved| &saved.network);
            let current = sandbox.node.cni.configured().ok();
            let uses_host_local = saved.is_some_and(|saved| leases::dirs(saved).iter().any(|dir| dir.is_dir()));
            Ok((leases::addresses_of(&sandbox.id, saved.into_iter().chain(&current))?, uses_host_local))
        });
        let leases = leases.await;
        let is_given_back =
            self.state.address_plugin.is_some_and(|plugin| self.state.deleted_plugins.contains(&plugin));
        self.note_failure(|failed| {
            failed.error = error.map(|error| error.message.clone()).or(failed.error.take());
            failed.gone_since = are_all_gone.then(|| failed.gone_since.unwrap_or_else(now));
            if let Ok((leased, uses_host_local)) = leases {
                failed.take_leases(leased, uses_host_local || is_given_back);
            }
        })
        .await;
    }

    /// For each plugin whose DEL is pending, whether it is gone from both the config and the disk.
    pub(super) async fn are_pending_plugins_gone(&self) -> Vec<bool> {
        let state = self.state.clone();
        let look = self.sandbox.blocking(move |sandbox| {
            let Some(saved) = &sandbox.record.attachment else { return Ok(Vec::new()) };
            let pending = state.pending_plugins(&saved.network).into_iter();
            Ok(pending.map(|(_, plugin)| sandbox.node.cni.is_gone(&saved.network, plugin)).collect())
        });
        look.await.unwrap_or_default()
    }

    /// The record is told of every change but that from one error's text to another's, which could be endless.
    pub(super) async fn note_failure(&mut self, change: impl FnOnce(&mut FailedDel)) {
        let without_text =
            |failed: &FailedDel| FailedDel { error: failed.error.as_ref().map(|_| String::new()), ..failed.clone() };
        let mut failed = Box::new(self.state.failed_so_far());
        change(&mut failed);
        if self.state.failed.as_deref().map(without_text) == Some(without_text(&failed)) {
            self.update(|state| state.failed = Some(failed));
        } else {
            // A teardown on a full disk goes on without it.
            let _ = self.append(Note::CniDelFailed(failed)).await;
        }
    }
}

impl FailedDel {
    /// `leased` are host-local's leases for the sandbox now. Of another IPAM plugin's store nothing can be seen, so an
    /// address that never had such a lease counts as held, unless `nothing_else_is_held`.
    fn take_leases(&mut self, leased: Vec<IpAddr>, nothing_else_is_held: bool) {
        self.addresses.retain(|ip| !nothing_else_is_held && !self.leased.contains(ip) && !leased.contains(ip));
        self.addresses.extend(&leased);
        self.addresses.sort();
        self.leased = leased;
    }
}

impl Sandbox {
    /// The types of the plugins whose DEL is pending.
    pub fn plugins_without_del(&self, cni: &CniState) -> Vec<String> {
        let Some(saved) = &self.record.attachment else { return vec!["(unknown)".into()] };
        cni.pending_plugins(&saved.network).into_iter().map(|(_, plugin)| type_of(plugin).into()).collect()
    }

    /// What leaks if the pending DEL is never made, in words.
    pub fn may_have_leaked(&self, cni: &CniState) -> Vec<String> {
        let pending = self.record.attachment.iter().flat_map(|saved| cni.pending_plugins(&saved.network));
        let ports = pending.flat_map(|(_, plugin)| host_ports(plugin)).map(|port| format!("host port {port}"));
        let rest = format!("any rules, routes or records of {}", self.plugins_without_del(cni).join(" and "));
        cni.addresses.iter().map(|ip| format!("address {ip}")).chain(ports).chain([rest]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_counts_as_held_until_there_is_proof_that_it_is_free() {
        let [first, second]: [IpAddr; 2] = ["10.0.0.1", "10.0.0.2"].map(|ip| ip.parse().unwrap());
        let mut failed = FailedDel { addresses: vec![first], ..Default::default() };
        failed.take_leases(vec![second], false);
        assert_eq!(failed.addresses, [first, second]);
        failed.take_leases(Vec::new(), false);
        assert_eq!(failed.addresses, [first]);
        failed.take_leases(Vec::new(), true);
        assert!(failed.addresses.is_empty());
    }
}
