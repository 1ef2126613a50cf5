//! A network namespace for one try of a deferred DEL, in place of the pod's.
//!
//! `bridge` and `ptp` find their masquerade rules by the addresses of the pod's interface. With no namespace they report
//! success and leave those rules for good. The stand-in's interface has the same addresses, and leads nowhere.

use std::path::PathBuf;

use tracing::warn;

use super::PodNetwork;
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::host::namespace::{Namespace, Setup};
use crate::host::{link, mount};
use crate::network::INTERFACE;
use crate::pod::sandbox::handle::Sandbox;

/// After these, a kernel that cannot make the stand-in does not keep the DEL from being sent.
const TRIES_WITH_STAND_IN: u32 = 3;

impl PodNetwork {
    /// Returns its pin, unless there are no rules to find.
    pub(super) async fn make_stand_in(&self) -> Result<Option<PathBuf>> {
        let addresses = self.state.failed_so_far().interface_addresses;
        if addresses.is_empty() || self.sandbox.record.boot_id != self.sandbox.node.boot_id {
            return Ok(None);
        }
        let make = self.sandbox.blocking(move |sandbox| {
            let name = sandbox.stand_in_name();
            Setup { namespaces: vec![Namespace::Net], ..Default::default() }.make_and_pin(&name)?;
            Namespace::Net.visit(&name, || {
                link::add_unconnected(INTERFACE)?;
                Ok(addresses.iter().try_for_each(|&(ip, length)| link::add_address(INTERFACE, ip, length))?)
            })?;
            Ok(Some(Namespace::Net.pin_in(&name)))
        });
        let made = failpoint::around("cni.stand-in", &self.sandbox.id, make).await;
        let Err(error) = made.clone().context("making a stand-in for the pod's network namespace") else { return made };
        self.sandbox.blocking(Sandbox::unpin_stand_in).await?;
        if self.state.deferred.as_ref().is_some_and(|deferred| deferred.tries < TRIES_WITH_STAND_IN) {
            return Err(error);
        }
        warn!("the DEL goes without a namespace, and may leave masquerade rules: {error}");
        Ok(None)
    }

    /// Also removes one that an earlier daemon left.
    pub(super) async fn remove_stand_in(&self) -> Result<()> {
        if self.state.deferred.is_none() {
            return Ok(());
        }
        self.sandbox.blocking(Sandbox::unpin_stand_in).await
    }

    /// Once a plugin has deleted the interface, later tries go without. A plugin can fail for ever on an interface whose
    /// rules are gone.
    pub(super) async fn forget_addresses_if_unlinked(&mut self) -> Result<()> {
        let addresses = self
            .sandbox
            .blocking(|sandbox| Namespace::Net.visit(&sandbox.stand_in_name(), || Ok(link::addresses(INTERFACE)?)));
        if addresses.await?.is_empty() {
            self.note_failure(|failed| failed.interface_addresses.clear()).await;
        }
        Ok(())
    }
}

impl Sandbox {
    fn stand_in_name(&self) -> PathBuf {
        format!("{}-del", self.id).into()
    }

    /// Blocks.
    fn unpin_stand_in(&self) -> Result<()> {
        mount::remove_file(&Namespace::Net.pin_in(&self.stand_in_name()))
    }
}
