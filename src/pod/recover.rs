//! Taking up the pods that an earlier daemon left. No record can make this fail.

use std::collections::HashSet;

use tracing::error;

use super::machine::SandboxStep;
use super::mailbox::Mailbox;
use super::owner::Owner;
use super::requests::Pods;
use super::sandbox::{self, Intent, Isolation, Record, RecordHeader, Stage, Stored};
use crate::base::error::{Kind, Result};
use crate::base::id::Id;
use crate::container;
use crate::host::record::{self, Contents, RecordFile};
use crate::lifecycle::{Goal, Machine};

/// Reads a sandbox's record as recovery does, for fuzzers.
#[doc(hidden)]
pub fn read_record(text: &[u8]) -> Result<()> {
    record::parse(text).and_then(with_isolation).map(drop)
}

fn with_isolation(stored: Stored) -> Result<(Isolation, Stored)> {
    let record = &stored.intent.sandbox;
    Ok((Isolation::of(&record.config, record.kernel(), None)?, stored))
}

impl Pods {
    /// Loads every record. What needs undoing is undone in the background. Blocks.
    pub fn recover(&self) -> Result<()> {
        let dir = self.node.layout.pod_records();
        let mut containers = container::recover::load(&self.node)?;
        let mut unread = HashSet::new();
        let mut owners = Vec::new();
        for id in record::ids_in(&dir)? {
            let Some((isolation, stored)) = self.load(&RecordFile::new(&dir, &id), &id)? else {
                unread.insert(id);
                continue;
            };
            let found = containers.remove(&id).unwrap_or_default();
            let (mailbox, messages) = Mailbox::new();
            let others = self.all_sandboxes();
            let (state, goal) = sandbox::SandboxResources::recover(
                &self.node,
                id,
                stored,
                isolation,
                found.unread,
                mailbox,
                others.iter(),
            );
            let machine = Machine::recover(SandboxStep::Commit, goal);
            owners.push((self.adopt(state, machine, found.containers, true), messages));
        }
        for (id, found) in containers {
            // The containers of a sandbox that a later release wrote keep running, and its record must not be touched.
            // Those with no sandbox are removed.
            let has_sandbox = unread.contains(&id);
            let machine = match has_sandbox {
                true => Machine::recover(SandboxStep::Record, Goal::Run),
                false => Machine::recover(SandboxStep::ContainerRecords, Goal::Remove),
            };
            let (mailbox, messages) = Mailbox::new();
            let state = sandbox::SandboxResources::stand_in(&self.node, id, mailbox);
            owners.push((self.adopt(state, machine, found.containers, has_sandbox), messages));
        }
        // Only now, so that a teardown knows of every other sandbox that needs its parent cgroup.
        owners.into_iter().for_each(|(owner, messages)| owner.spawn(messages));
        Ok(())
    }

    fn adopt(
        &self,
        state: sandbox::SandboxResources,
        machine: Machine<SandboxStep>,
        containers: Vec<container::recover::Stored>,
        keeps_containers: bool,
    ) -> Owner {
        let sandbox = state.sandbox.clone();
        let mut owner = Owner::new(&self.index, state, machine);
        if !sandbox.read(|snapshot| snapshot.is_hidden) {
            self.node.nri.recover(sandbox.clone());
        }
        let pod = keeps_containers.then_some(&sandbox.span);
        containers.into_iter().for_each(|container| owner.adopt(container.recover(&self.node, pod)));
        self.index.insert_sandbox(&sandbox);
        owner
    }

    /// `None` if the sandbox must be left alone.
    fn load(&self, file: &RecordFile, id: &Id) -> Result<Option<(Isolation, Stored)>> {
        match file.load().and_then(with_isolation) {
            Ok(loaded) => Ok(Some(loaded)),
            Err(error) if error.kind == Kind::Invalid => {
                let kept = file.set_aside(&self.node.layout.damaged());
                let kept = kept.map_or_else(|error| format!("nowhere: {error}"), |copy| copy.display().to_string());
                error!(%id, kept, "stopping a sandbox whose record is unusable: {error}");
                self.stand_in(id).map(Some)
            }
            Err(error) => {
                error!(%id, "leaving a sandbox alone: {error}");
                Ok(None)
            }
        }
    }

    /// Stands for a damaged record. It is listed under a name of its own, so that kubelet removes it, and every plugin
    /// gets a DEL.
    fn stand_in(&self, id: &Id) -> Result<(Isolation, Stored)> {
        let record = Record::stand_in(id, &self.node.boot_id);
        let progress = RecordHeader { stage: Stage::Stopped, started_plugins: usize::MAX, ..RecordHeader::NEW };
        let isolation = Isolation::of(&record.config, record.kernel(), None)?;
        let intent = Intent { sandbox: record, parent: sandbox::saved_claim(&self.node, id) };
        Ok((isolation, Contents { progress, intent, notes: Vec::new() }))
    }
}
