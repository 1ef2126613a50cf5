//! The plugins' updates of containers that exist. Each becomes a resize, which the container's owner carries out.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::oneshot;
use tracing::warn;

use super::api::{ContainerUpdate, LinuxContainerUpdate, LinuxResources};
use super::owners::Owners;
use super::plugin::Plugin;
use super::{Nri, Output};
use crate::base::error::{Context, Result};
use crate::base::lock;
use crate::{ensure, format_err};

/// What one message of a plugin asks for one container.
#[derive(Clone)]
pub struct Update {
    pub plugin: String,
    pub container: String,
    pub resources: LinuxResources,
    ignore_failure: bool,
    /// Rises with each message. Events of several pods run side by side, so an update can be overtaken by a later one.
    serial: u64,
}

impl Update {
    /// `None` if it conflicts with another plugin's, and asks for a failure to be ignored.
    pub(super) fn claim(self, owners: &mut Owners) -> Result<Option<Self>> {
        let claim = |field, key: &str| owners.claim(&self.container, field, key, &self.plugin).map(|()| false);
        match LinuxResources::default().overlay_if(self.resources.clone(), claim) {
            Ok(()) => Ok(Some(self)),
            Err(_) if self.ignore_failure => Ok(None),
            Err(error) => Err(error).context(format_args!("its update of container {:.13}", self.container)),
        }
    }

    pub fn ensure_supported(&self) -> Result<()> {
        ensure!(self.resources.devices.is_empty(), Unsupported, "belay cannot update the rules for devices");
        self.resources.ensure_supported()
    }

    pub(super) fn to_message(&self) -> ContainerUpdate {
        let linux = Some(LinuxContainerUpdate { resources: Some(self.resources.clone()) });
        ContainerUpdate { container_id: self.container.clone(), linux, ignore_failure: self.ignore_failure }
    }
}

impl Nri {
    /// Makes one update for each container that the message names.
    pub(super) fn stamp(&self, plugin: &Plugin, message: Vec<ContainerUpdate>) -> Vec<Update> {
        let serial = self.messages.fetch_add(1, Ordering::Relaxed);
        let mut updates = BTreeMap::<String, Update>::new();
        for ContainerUpdate { container_id: container, linux, ignore_failure } in message {
            let resources = linux.and_then(|linux| linux.resources).unwrap_or_default();
            match updates.get_mut(&container) {
                Some(earlier) => {
                    let LinuxResources { blockio_class, rdt_class, .. } = &mut earlier.resources;
                    *blockio_class = resources.blockio_class.clone().or(blockio_class.take());
                    *rdt_class = resources.rdt_class.clone().or(rdt_class.take());
                    earlier.resources.overlay(resources);
                    earlier.ignore_failure &= ignore_failure;
                }
                None => {
                    let update = Update { plugin: plugin.to_string(), container, resources, ignore_failure, serial };
                    updates.insert(update.container.clone(), update);
                }
            }
        }
        updates.into_values().collect()
    }

    /// Begins the updates at once. The future gives those that have failed.
    pub(super) fn apply(&self, updates: Vec<Update>) -> impl Future<Output = Vec<ContainerUpdate>> + use<> {
        let outcomes = Vec::from_iter(updates.into_iter().map(|update| {
            let begun = self.begin(&update);
            async move {
                let error = async { begun?.await? }.await.err()?;
                warn!("the NRI plugin {} could not update container {:.13}: {error}", update.plugin, update.container);
                (!update.ignore_failure).then(|| update.to_message())
            }
        }));
        join_all(outcomes).map(|failed| failed.into_iter().flatten().collect())
    }

    /// The same, for updates whose failure cannot be answered. They go on if the future is dropped.
    pub(super) fn apply_or_log(&self, updates: Vec<Update>) -> BoxFuture<'static, ()> {
        tokio::spawn(self.apply(updates)).map(drop).boxed()
    }

    /// Leaves out each limit that a later update has set already.
    fn begin(&self, update: &Update) -> Result<oneshot::Receiver<Result<()>>> {
        update.ensure_supported()?;
        let mut registry = lock(&self.registry);
        let unknown = || format_err!(NotFound, "there is no such container");
        let serials = &mut registry.subjects.get_mut(&*update.container).ok_or_else(unknown)?.serials;
        let mut resources = LinuxResources::default();
        resources.overlay_if(update.resources.clone(), |field, key| {
            let latest = serials.entry((field, key.into())).or_default();
            *latest = update.serial.max(*latest);
            Ok(*latest == update.serial)
        })?;
        let (reply, outcome) = oneshot::channel();
        // While the lock is held, so that the owner gets them in this order.
        let _ = self.outputs.send(Output::Update(Box::new(Update { resources, ..update.clone() }), reply));
        Ok(outcome)
    }
}
