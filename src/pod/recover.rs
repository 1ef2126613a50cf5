//! Taking up the pods that an earlier daemon left. No record can make this fail.

use std::collections::HashSet;
use std::sync::Arc;

use tracing::{Span, error};

use super::mailbox::Mailbox;
use super::owner::Owner;
use super::requests::Pods;
use super::sandbox::{self, Intent, Isolation, Progress, Record, Stage, Stored};
use crate::base::api::{PodSandboxConfig, PodSandboxMetadata};
use crate::base::error::{Kind, Result};
use crate::base::id::Id;
use crate::base::lock;
use crate::container;
use crate::host::record::{self, Contents, RecordFile};

/// Reads a sandbox's record as recovery does, for fuzzers.
#[doc(hidden)]
pub fn read_record(text: &[u8]) -> Result<()> {
    record::parse(text).and_then(with_isolation).map(drop)
}

fn with_isolation(stored: Stored) -> Result<(Isolation, Stored)> {
    let record = &stored.intent.sandbox;
    Ok((Isolation::of(&record.config, record.kernel())?, stored))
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
            let (state, machine) =
                sandbox::State::recover(&self.node, id, stored, isolation, found.unread, mailbox, others.iter());
            let sandbox = state.sandbox.clone();
            let mut owner = Owner::new(&self.node, &self.index, Some((state, machine)));
            found.containers.into_iter().for_each(|one| owner.adopt(one.recover(&self.node, Some(&sandbox.span))));
            self.index.insert_sandbox(&sandbox);
            owners.push((owner, messages));
        }
        for (id, found) in containers {
            // The containers of a sandbox that a later release wrote keep running. Those with no sandbox are removed.
            let pod = unread.contains(&id).then(Span::none);
            let mut owner = Owner::new(&self.node, &self.index, None);
            found.containers.into_iter().for_each(|one| owner.adopt(one.recover(&self.node, pod.as_ref())));
            let (mailbox, messages) = Mailbox::new();
            lock(&self.orphans).insert(id, mailbox);
            owners.push((owner, messages));
        }
        // Only now, so that a teardown knows of every other sandbox that needs its parent cgroup.
        owners.into_iter().for_each(|(owner, messages)| owner.spawn(messages));
        Ok(())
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
        let metadata = PodSandboxMetadata {
            name: id.short().into(),
            uid: id.to_string(),
            namespace: "belay-damaged".into(),
            attempt: 0,
        };
        let config = Arc::new(PodSandboxConfig { metadata: Some(metadata), ..Default::default() });
        let record = Record {
            boot_id: self.node.boot_id.clone(),
            created_at: crate::host::now(),
            config,
            attachment: None,
            handler: None,
            labels: None,
        };
        let progress = Progress { stage: Stage::Stopped, started_plugins: usize::MAX, ..Progress::NEW };
        let isolation = Isolation::of(&record.config, record.kernel())?;
        let intent = Intent { sandbox: record, parent: sandbox::saved_claim(&self.node, id) };
        Ok((isolation, Contents { progress, intent, notes: Vec::new() }))
    }
}
