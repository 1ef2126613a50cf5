//! What has come of a sandbox's CNI calls, as plain data.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use super::stored::{FailedDel, Note, RecordHeader};
use crate::network::config::{Network, Plugin};
use crate::network::result;

#[derive(Clone, Debug, Default)]
pub struct CniState {
    /// Those that have not been given back.
    pub addresses: Vec<IpAddr>,
    /// The latest plugin's answer to ADD. As JSON text it takes a tenth of the memory.
    result: Option<Arc<str>>,
    /// How many plugins, from the first, have been started for an ADD. It is 0 again once no DEL is pending.
    pub started_plugins: usize,
    /// How many of those have succeeded.
    added_plugins: usize,
    /// The position of the first that gave an address.
    pub(super) address_plugin: Option<usize>,
    /// The positions of those whose DEL has succeeded.
    pub(super) deleted_plugins: BTreeSet<usize>,
    pub add_failed: bool,
    /// From the success of the ADD until the release begins.
    pub is_connected: bool,
    /// From the end of the ADD until the DEL has had its first try.
    pub(super) awaits_first_del: bool,
    /// Those of its addresses that host-local had leased before that try.
    pub(super) leased_at_first: Vec<IpAddr>,
    /// When the DEL was first tried.
    pub(super) del_began: Option<Instant>,
    /// Whether a try has come to nothing, by failing or by the daemon's death.
    pub(super) is_repeat: bool,
    pub failed: Option<Box<FailedDel>>,
    pub deferred: Option<Box<DeferredDel>>,
}

#[derive(Clone, Debug)]
pub struct DeferredDel {
    pub at: i64,
    /// By this daemon, since it was deferred.
    pub tries: u32,
    /// Absent during a try.
    pub retry_at: Option<Instant>,
}

impl CniState {
    /// Takes up what an earlier daemon recorded. `saved` is absent if the record was damaged.
    pub fn recover(&mut self, progress: &RecordHeader, notes: &[Note], saved: Option<&Network>) {
        if progress.started_plugins == 0 {
            return;
        }
        self.started_plugins = progress.started_plugins;
        self.del_began = progress.del_began_at.map(crate::host::instant_of);
        self.is_repeat = progress.del_began_at.is_some();
        self.deferred = progress.deferred_at.map(|at| Box::new(DeferredDel { at, tries: 0, retry_at: None }));
        notes.iter().for_each(|note| self.take_note(note));
        if self.deferred.is_some() && self.failed.is_none() {
            // The disk was too full for the note. The interface most likely had what the ADD gave it.
            let added = self.result().and_then(|added| result::prefixed_addresses(&added).ok()).unwrap_or_default();
            self.failed = Some(Box::new(FailedDel { interface_addresses: added, ..self.failed_so_far() }));
        }
        let has_succeeded =
            |saved: &Network| self.added_plugins == saved.plugins.len() && self.address_plugin.is_some();
        self.add_failed = self.started_plugins > 0 && saved.is_some_and(|saved| !has_succeeded(saved));
    }

    pub(super) fn take_note(&mut self, note: &Note) {
        match note {
            Note::CniResult(result) => {
                self.result = Some(result.to_string().into());
                self.addresses = result::addresses(result).unwrap_or_default();
                self.address_plugin =
                    self.address_plugin.or((!self.addresses.is_empty()).then_some(self.added_plugins));
                self.added_plugins += 1;
            }
            Note::CniDeleted(position) => drop(self.deleted_plugins.insert(*position)),
            Note::CniDelFailed(failed) => {
                self.addresses.clone_from(&failed.addresses);
                self.failed = Some(failed.clone());
            }
            Note::CniDelEnded => *self = Self::default(),
            Note::Resources(_) | Note::FirstCause(_) => {}
        }
    }

    pub fn result(&self) -> Option<Value> {
        serde_json::from_str(self.result.as_ref()?).ok()
    }

    /// Those that were started for an ADD and have had no successful DEL, with their positions.
    pub fn pending_plugins<'a>(&self, saved: &'a Network) -> Vec<(usize, &'a Plugin)> {
        let started = saved.plugins.iter().enumerate().take(self.started_plugins);
        started.filter(|(position, _)| !self.deleted_plugins.contains(position)).collect()
    }

    /// How the latest DEL that was sent has failed.
    pub fn del_error(&self) -> Option<&str> {
        self.failed.as_ref()?.error.as_deref()
    }

    pub fn gone_since(&self) -> Option<i64> {
        self.failed.as_ref()?.gone_since
    }

    pub(super) fn failed_so_far(&self) -> FailedDel {
        let first = || FailedDel {
            addresses: self.addresses.clone(),
            leased: self.leased_at_first.clone(),
            ..Default::default()
        };
        self.failed.as_deref().map_or_else(first, Clone::clone)
    }
}
