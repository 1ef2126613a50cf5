//! What a container's steps do to the host, and what its monitor does.

use std::collections::BTreeSet;

use belay::testing::lifecycle::{ContainerStep as Step, Goal, Machine, Step as _, Verb};

use crate::plugin::Heard;

/// What the record or the status says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Progress {
    #[default]
    Creating,
    Created,
    Launched,
    Running,
    Exited {
        by_wait: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Container {
    pub host: BTreeSet<Step>,
    pub record: Option<Progress>,
    pub process_lives: bool,
    pub monitor_lives: bool,
    pub heard: Heard,

    pub status: Progress,
    pub is_watched: bool,
    pub is_in_grace_period: bool,

    /// Cleared by a reboot, after which nobody can have waited for the process.
    pub start_was_answered: bool,
    pub stop_was_answered: bool,
    pub remove_was_answered: bool,
    /// The first exit that its status has shown.
    pub first_exit: Option<Progress>,
}

impl Container {
    /// Whether the step can fail. The others do nothing, at least in a plain container.
    pub fn has_work(verb: Verb, step: Step) -> bool {
        !matches!(
            (verb, step),
            (_, Step::AppArmor | Step::Volumes)
                | (Verb::Release, Step::HostPaths | Step::Spec | Step::Commit)
                | (Verb::Acquire, Step::NriListing | Step::Cgroup | Step::OciState | Step::Monitor)
        )
    }

    pub fn take_effect(&mut self, verb: Verb, step: Step) {
        match (verb, step) {
            (Verb::Acquire, Step::Record) => self.record = Some(Progress::Creating),
            (Verb::Acquire, Step::Layer | Step::Rootfs) => drop(self.host.insert(step)),
            (Verb::Acquire, Step::Commit) => self.record = self.record.and(Some(Progress::Created)),
            (Verb::Acquire, Step::LaunchRecord) => self.record = self.record.and(Some(Progress::Launched)),
            (Verb::Acquire, Step::Process) => {
                self.host.extend([Step::Cgroup, Step::OciState]);
                self.record = self.record.and(Some(Progress::Running));
                self.process_lives = true;
                self.monitor_lives = true;
            }
            (_, Step::Nri) => self.heard.start_or_stop(verb),
            (Verb::Acquire, _) => {}
            (Verb::Release, Step::NriListing) => self.heard.removal(),
            (Verb::Release, Step::Record) => self.record = None,
            (Verb::Release, Step::Process) if self.status == Progress::Running => self.end_process(),
            (Verb::Release, Step::Process) => self.process_lives = false,
            (Verb::Release, Step::Monitor) => self.monitor_lives = false,
            (Verb::Release, Step::LaunchRecord) => {
                self.process_lives = false;
                if self.status != Progress::Creating && !matches!(self.status, Progress::Exited { .. }) {
                    self.read_exit();
                }
            }
            (Verb::Release, _) => drop(self.host.remove(&step)),
        }
    }

    /// A live monitor waits for the process, records its exit and ends.
    pub fn end_process(&mut self) {
        if self.monitor_lives {
            self.record = self.record.and(Some(Progress::Exited { by_wait: true }));
        }
        self.process_lives = false;
        self.monitor_lives = false;
    }

    pub fn read_exit(&mut self) {
        if !matches!(self.record, Some(Progress::Exited { .. })) {
            self.process_lives = false;
            self.record = self.record.and(Some(Progress::Exited { by_wait: false }));
        }
        self.status = self.record.unwrap_or(Progress::Exited { by_wait: false });
        self.first_exit.get_or_insert(self.status);
    }

    /// What the next daemon makes of the record, as `container::recover` does.
    pub fn recover(&mut self, reboot: bool) -> Option<Machine<Step>> {
        self.is_watched = false;
        self.is_in_grace_period = false;
        if reboot {
            self.host.retain(|step| step.is_kept_until_removal());
            self.start_was_answered &= matches!(self.record, Some(Progress::Exited { .. }));
            self.monitor_lives = false;
            self.process_lives = false;
            // A plugin's first Synchronize leaves it out.
            self.heard.start_or_stop(Verb::Release);
        }
        self.status = self.record?;
        Some(match self.status {
            Progress::Creating => Machine::recover(Step::Process, Goal::Remove),
            Progress::Created if self.host.contains(&Step::Rootfs) => {
                // A plugin's next Synchronize lists it, even if the last daemon had begun to undo it.
                self.heard = Heard::Start;
                Machine::recover(Step::Commit, Goal::Run)
            }
            Progress::Running if self.monitor_lives => Machine::recover(Step::Process, Goal::Run),
            Progress::Launched | Progress::Running => {
                self.monitor_lives = false;
                self.read_exit();
                Machine::recover(Step::Process, Goal::Stop)
            }
            Progress::Created | Progress::Exited { .. } if !self.host.contains(&Step::Rootfs) => {
                Machine::recover(Step::NriListing, Goal::Stop)
            }
            Progress::Created | Progress::Exited { .. } => Machine::recover(Step::Process, Goal::Stop),
        })
    }

    pub fn holds_only_what_a_stop_keeps(&self) -> bool {
        !self.process_lives && !self.monitor_lives && self.host.iter().all(|step| step.is_kept_until_removal())
    }
}
