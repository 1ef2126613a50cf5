//! Taking up the containers that an earlier daemon left. All of this blocks.

use std::collections::HashMap;
use std::sync::Arc;

use tracing::{Span, error, warn};

use super::process::MONITOR_ENDED;
use super::record::{Membership, Note, Record};
use super::resources::ContainerResources;
use super::steps::Step;
use crate::base::error::{Error, Kind, Result};
use crate::base::id::Id;
use crate::host::cgroup::kill_members;
use crate::host::record::{self, Contents, RecordFile};
use crate::image::Lease;
use crate::lifecycle::{Goal, Machine};
use crate::monitor::progress::ProgressFiles;
use crate::monitor::progress::{Ending, Progress};
use crate::node::Node;

/// What was found for one sandbox id.
#[derive(Default)]
pub struct Found {
    pub containers: Vec<Stored>,
    /// Why the record of another of its containers could not be read. Such a container is left alone.
    pub unread: Option<Error>,
}

pub struct Stored {
    id: Id,
    contents: Contents<Progress, Record, Note>,
    layers: Lease,
}

/// Loads every record, and groups them by sandbox.
pub fn load(node: &Node) -> Result<HashMap<Id, Found>> {
    let dir = node.layout.container_records();
    let mut found = HashMap::<Id, Found>::new();
    let mut all_layers_known = true;
    for id in record::ids_in(&dir)? {
        let file = RecordFile::new(&dir, &id);
        let files = ProgressFiles::new(file.clone(), &node.layout.bundles().join(&id));
        let update = |stored: Contents<_, _, _>| Ok(Contents { progress: files.update(stored.progress)?, ..stored });
        let contents = match file.load().and_then(update) {
            Ok(contents) => contents,
            Err(error) if error.kind == Kind::Invalid => {
                let kept = file.set_aside(&node.layout.damaged());
                let kept = kept.map_or_else(|error| format!("nowhere: {error}"), |copy| copy.display().to_string());
                error!(container_id = %id, kept, "removing a container whose record is unusable: {error}");
                Contents { progress: Progress::Creating, intent: stand_in(node, &id), notes: Vec::new() }
            }
            Err(error) => {
                error!(container_id = %id, "leaving a container alone, and keeping every layer for it: {error}");
                all_layers_known = false;
                if let Ok(Membership { sandbox }) = file.peek() {
                    found.entry(sandbox).or_default().unread = Some(error);
                }
                continue;
            }
        };
        let layers = node.images.restore_lease(&contents.intent.layers);
        found.entry(contents.intent.sandbox.clone()).or_default().containers.push(Stored { id, contents, layers });
    }
    if all_layers_known {
        node.images.finish_recovery();
    }
    Ok(found)
}

/// Enough of a record for the teardown.
fn stand_in(node: &Node, id: &Id) -> Record {
    Record {
        sandbox: id.clone(),
        boot_id: String::new(),
        created_at: crate::host::now(),
        metadata: Default::default(),
        fingerprint: String::new(),
        image: Default::default(),
        image_name: String::new(),
        image_id: String::new(),
        image_ref: String::new(),
        layers: Vec::new(),
        labels: Default::default(),
        annotations: Default::default(),
        mounts: Vec::new(),
        resources: None,
        log_path: None,
        stdio: Default::default(),
        stop_signal: nix::libc::SIGKILL,
        runtime: node.runtime.call.clone(),
        cgroup: node.cgroups.find_container_cgroup(id),
    }
}

impl Stored {
    /// `pod` is the span of its sandbox, if that exists.
    pub fn recover(self, node: &Arc<Node>, pod: Option<&Span>) -> (ContainerResources, Machine<Step>) {
        let Contents { mut progress, intent, notes } = self.contents;
        if pod.is_none() {
            // This keeps it from being listed while it is removed.
            progress = Progress::Creating;
        }
        let mut state =
            ContainerResources::new(node, self.id, intent, progress, vec![self.layers], pod.unwrap_or(&Span::none()));
        notes.into_iter().for_each(|note| state.publish_note(note));
        let machine = state.container.span.clone().in_scope(|| state.resume());
        state.is_left_over = machine.goal() != Goal::Run;
        (state, machine)
    }
}

impl ContainerResources {
    fn resume(&mut self) -> Machine<Step> {
        let container = &self.container;
        let bundle_survived =
            container.record.boot_id == container.node.boot_id && container.bundle().try_exists().unwrap_or(true);
        match container.progress() {
            Progress::Creating => {
                warn!("removing a container whose create never finished, or whose sandbox is gone");
                Machine::recover(Step::Process, Goal::Remove)
            }
            Progress::Created if bundle_survived => Machine::recover(Step::Commit, Goal::Run),
            Progress::Running(run) if bundle_survived && !matches!(run.monitor.open(), Ok(None)) => {
                self.unwatched = Some(run);
                Machine::recover(Step::Process, Goal::Run)
            }
            Progress::Launched | Progress::Running(_) => self.end_without_monitor(bundle_survived),
            Progress::Created | Progress::Exited(_) if self.is_torn_down() => {
                container.move_exit_to_record_later();
                Machine::recover(Step::NriListing, Goal::Stop)
            }
            Progress::Created | Progress::Exited(_) => Machine::recover(Step::Process, Goal::Stop),
        }
    }

    /// Whether it holds only what a stop keeps, so that neither the OCI runtime nor systemd need be called. The bundle is
    /// released last, but could also have gone with the state directory.
    fn is_torn_down(&self) -> bool {
        let container = &self.container;
        let held = [container.bundle(), container.cgroup_dir(), container.helper_cgroup().dir().to_owned()];
        held.iter().all(|path| matches!(path.try_exists(), Ok(false)))
    }

    /// Ends a container whose monitor is gone, or whose start was never answered. This is done before the socket opens,
    /// so that the first status is already true.
    fn end_without_monitor(&mut self, bundle_survived: bool) -> Machine<Step> {
        let container = &self.container;
        // A live monitor could still write to the record.
        for cgroup in [container.helper_cgroup().dir(), &container.cgroup_dir()] {
            if let Err(error) = kill_members(cgroup) {
                warn!("{error}");
            }
        }
        let (ending, why) = match container.run() {
            _ if !bundle_survived => (Ending::Unknown, "the node restarted"),
            Ok(_) => (Ending::Unknown, MONITOR_ENDED),
            Err(_) => (Ending::StartFailed, "belay stopped while the container was starting"),
        };
        match (container.read_exit_or_kill(ending, why.into()), container.run()) {
            (Ok(exited), _) => exited.publish(&self.status),
            // The monitor may have recorded an exit since the record was loaded. The watch reads until it knows.
            (Err(_), Ok(run)) if bundle_survived => {
                self.unwatched = Some(run);
                return Machine::recover(Step::Process, Goal::Run);
            }
            (Err(_), _) => container.record_exit(ending, why.into()).publish(&self.status),
        }
        Machine::recover(Step::Process, Goal::Stop)
    }
}
