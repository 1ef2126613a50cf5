//! A sandbox's decisions, as a pure function from state and event to state and effects. The owner task carries the
//! effects out, and the model checker runs this same code.

/// What a create acquires, in order. Teardown releases in reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Step {
    Record,
    Cgroup,
    Namespaces,
    Files,
    Init,
    Network,
    /// Acquired by later calls, not by the create.
    Containers,
    /// The record's word that the sandbox is meant to run.
    Commit,
}

impl Step {
    pub const ALL: [Self; 8] = [
        Self::Record,
        Self::Cgroup,
        Self::Namespaces,
        Self::Files,
        Self::Init,
        Self::Network,
        Self::Containers,
        Self::Commit,
    ];

    /// Whether this step must stay for as long as `other` is held.
    fn is_needed_by(self, other: Self) -> bool {
        matches!((self, other), (Self::Namespaces, Self::Network) | (Self::Cgroup, Self::Containers))
            || self == Self::Record && other != self
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Steps(u8);

impl Steps {
    const ALL: Self = Self(u8::MAX);

    pub fn contains(self, step: Step) -> bool {
        self.0 & 1 << step as u8 != 0
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = Step> {
        Step::ALL.into_iter().filter(move |step| self.contains(*step))
    }

    fn set(&mut self, step: Step, is_held: bool) {
        self.0 = self.0 & !(1 << step as u8) | u8::from(is_held) << step as u8;
    }
}

/// It only ever rises: stopping is one-way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Goal {
    Run,
    Stop,
    Remove,
}

/// What a record says of its sandbox, for the next daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Creating,
    Ready,
    Stopped,
    Removing,
}

impl Stage {
    /// What acquiring or releasing [`Step::Commit`] writes.
    pub fn heading_for(goal: Goal) -> Self {
        match goal {
            Goal::Run => Self::Ready,
            Goal::Stop => Self::Stopped,
            Goal::Remove => Self::Removing,
        }
    }
}

/// Why a sandbox's token fired. The first cause is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Stopped,
    Removed,
    CallerLeft,
    PodDeleted,
    ParentVanished,
    Superseded,
    Shutdown,
    StepFailed,
    InitDied,
    /// An earlier daemon left it unfinished, or the node restarted.
    Recovered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Creating,
    Ready,
    /// The first try at teardown, or waiting for the running step to give way to it.
    Undoing,
    /// A teardown has failed, and is being retried.
    Owing,
    Stopped,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Caller(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Want {
    Run,
    Stop,
    Remove,
    /// Try any outstanding undo now. Stops nothing.
    Settle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Asked(Caller, Want),
    Left(Caller),
    /// Ends a create, and means nothing once it is over.
    Abort(Cause),
    InitDied,
    /// The step that was last started has ended.
    Done {
        ok: bool,
    },
    RetryDue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    Acquire(Step),
    Release(Step),
    FireToken(Cause),
    Answer(Caller, Answer),
    RetryLater,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    Done,
    /// The create that the caller waited for was aborted or has failed.
    CreateEnded,
    UndoFailed,
    /// The caller came too late to join this sandbox, and may now make another.
    StartAfresh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Activity {
    Acquiring(Step),
    Releasing(Step),
    Resting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum WaitsFor {
    Create,
    Name,
    Undo,
    /// Came during a pass of the teardown. Should that fail, it is owed one that began after it asked.
    NextUndo,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    goal: Goal,
    activity: Activity,
    /// A step counts from the moment it starts, since one that fails may be half made.
    held: Steps,
    cause: Option<Cause>,
    undo_has_failed: bool,
    waiters: Vec<(Caller, WaitsFor)>,
}

impl Machine {
    pub fn create() -> (Self, Vec<Effect>) {
        let mut machine = Self::resting(Steps::default());
        let effects = machine.acquire(Step::Record);
        (machine, effects)
    }

    /// A sandbox that an earlier daemon left. It may hold anything, since a release looks at the host.
    pub fn recover(stage: Stage, is_intact: bool) -> (Self, Vec<Effect>) {
        let mut machine = Self::resting(Steps::ALL);
        let effects = match stage {
            Stage::Ready if is_intact => Vec::new(),
            Stage::Ready | Stage::Stopped => machine.end(Goal::Stop, Cause::Recovered),
            Stage::Creating | Stage::Removing => machine.end(Goal::Remove, Cause::Recovered),
        };
        (machine, effects)
    }

    fn resting(held: Steps) -> Self {
        Self {
            goal: Goal::Run,
            activity: Activity::Resting,
            held,
            cause: None,
            undo_has_failed: false,
            waiters: Vec::new(),
        }
    }

    pub fn on(&mut self, event: Event) -> Vec<Effect> {
        let is_creating = self.phase() == Phase::Creating;
        match event {
            Event::Asked(caller, want) => self.asked(caller, want),
            Event::Left(caller) => {
                self.waiters.retain(|(waiter, _)| *waiter != caller);
                let is_wanted = self.waiters.iter().any(|(_, waits_for)| *waits_for == WaitsFor::Create);
                if is_creating && !is_wanted { self.end(Goal::Remove, Cause::CallerLeft) } else { Vec::new() }
            }
            Event::Abort(cause) if is_creating => self.end(Goal::Remove, cause),
            Event::InitDied if self.phase() == Phase::Ready => self.end(Goal::Stop, Cause::InitDied),
            Event::Done { ok } => self.done(ok),
            Event::RetryDue if self.activity == Activity::Resting && self.phase() == Phase::Owing => {
                self.release_below(None)
            }
            Event::Abort(_) | Event::InitDied | Event::RetryDue => Vec::new(),
        }
    }

    pub fn phase(&self) -> Phase {
        match (self.goal, self.activity) {
            (Goal::Run, Activity::Resting) => Phase::Ready,
            (Goal::Run, _) => Phase::Creating,
            _ if self.undo_has_failed => Phase::Owing,
            (Goal::Stop, Activity::Resting) => Phase::Stopped,
            (Goal::Remove, Activity::Resting) => Phase::Gone,
            _ => Phase::Undoing,
        }
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    pub fn held(&self) -> Steps {
        self.held
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause
    }

    fn asked(&mut self, caller: Caller, want: Want) -> Vec<Effect> {
        let waits_for = match (want, self.phase(), self.activity) {
            (Want::Run | Want::Settle, Phase::Ready, _) => return vec![Effect::Answer(caller, Answer::Done)],
            (Want::Run, Phase::Creating, _) => WaitsFor::Create,
            (Want::Run, Phase::Undoing, _) => WaitsFor::Name,
            (Want::Run, ..) => return vec![Effect::Answer(caller, Answer::StartAfresh)],
            (_, _, Activity::Releasing(_)) => WaitsFor::NextUndo,
            _ => WaitsFor::Undo,
        };
        self.waiters.push((caller, waits_for));
        match want {
            Want::Stop => self.end(Goal::Stop, Cause::Stopped),
            Want::Remove => self.end(Goal::Remove, Cause::Removed),
            Want::Settle if self.activity == Activity::Resting => self.release_below(None),
            Want::Run | Want::Settle => Vec::new(),
        }
    }

    /// Raises the goal. The teardown starts now, or as soon as the running step has ended.
    fn end(&mut self, goal: Goal, cause: Cause) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.goal = self.goal.max(goal);
        if self.cause.is_none() {
            self.cause = Some(cause);
            // Even a create that never got so far must leave word in its record of what is to become of it.
            self.held.set(Step::Commit, true);
            effects.push(Effect::FireToken(cause));
        }
        if self.activity == Activity::Resting {
            effects.extend(self.release_below(None));
        }
        effects
    }

    fn done(&mut self, ok: bool) -> Vec<Effect> {
        match self.activity {
            Activity::Acquiring(step) if ok && self.goal == Goal::Run => {
                match Step::ALL.into_iter().find(|next| *next > step) {
                    Some(next) => self.acquire(next),
                    None => {
                        self.activity = Activity::Resting;
                        self.waiters.drain(..).map(|(caller, _)| Effect::Answer(caller, Answer::Done)).collect()
                    }
                }
            }
            Activity::Acquiring(step) => {
                self.activity = Activity::Resting;
                // Without a record, a stopped sandbox could not be kept.
                let must_go = self.goal == Goal::Run || step == Step::Record && !ok;
                self.end(if must_go { Goal::Remove } else { self.goal }, Cause::StepFailed)
            }
            Activity::Releasing(step) => {
                self.held.set(step, !ok);
                self.release_below(Some(step))
            }
            Activity::Resting => Vec::new(),
        }
    }

    fn acquire(&mut self, step: Step) -> Vec<Effect> {
        self.held.set(step, true);
        self.activity = Activity::Acquiring(step);
        vec![Effect::Acquire(step)]
    }

    /// One pass of the teardown goes down the steps. A failure holds back only what the failed step needs.
    fn release_below(&mut self, previous: Option<Step>) -> Vec<Effect> {
        let is_free = |step: &Step| !self.held.iter().any(|other| step.is_needed_by(other));
        let next =
            self.outstanding().rev().filter(|step| previous.is_none_or(|previous| *step < previous)).find(is_free);
        if let Some(step) = next {
            self.activity = Activity::Releasing(step);
            return vec![Effect::Release(step)];
        }
        self.activity = Activity::Resting;
        self.undo_has_failed = self.outstanding().count() > 0;
        let mut effects = self.answer_waiters();
        match (self.undo_has_failed, self.waiters.is_empty()) {
            (true, true) => effects.push(Effect::RetryLater),
            (true, false) => effects.extend(self.release_below(None)),
            (false, _) => {}
        }
        effects
    }

    fn outstanding(&self) -> impl DoubleEndedIterator<Item = Step> {
        self.held.iter().filter(|step| *step != Step::Record || self.goal == Goal::Remove)
    }

    fn answer_waiters(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (caller, waits_for) in std::mem::take(&mut self.waiters) {
            let answer = match waits_for {
                WaitsFor::Create => Answer::CreateEnded,
                WaitsFor::Name => Answer::StartAfresh,
                _ if !self.undo_has_failed => Answer::Done,
                WaitsFor::Undo => Answer::UndoFailed,
                WaitsFor::NextUndo => {
                    self.waiters.push((caller, WaitsFor::Undo));
                    continue;
                }
            };
            effects.push(Effect::Answer(caller, answer));
        }
        effects
    }
}
