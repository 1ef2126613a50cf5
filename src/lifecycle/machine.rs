//! The life cycle of one sandbox or one container, as a pure function from state and event to state and effects. The
//! pod's owner task carries the effects out, and the model checker runs this same code.

use std::collections::BTreeSet;
use std::mem;

use super::{CallerId, Cause, Effect, Event, Goal, Phase, Reply, Request, Step, Verb};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine<S> {
    goal: Goal,
    activity: Activity<S>,
    /// A step is held from the moment it starts, because one that fails may be half made.
    held: BTreeSet<S>,
    /// Whether a release goes on in the background. Its step is no longer held, and it holds back only the record.
    has_deferred: bool,
    cause: Option<Cause>,
    stop_signal_sent: bool,
    teardown_failed: bool,
    /// In order of arrival.
    waiters: Vec<(CallerId, WaitsFor)>,
    /// Those that the owner has not taken yet.
    effects: Vec<Effect<S>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Activity<S> {
    Idle,
    Running(Verb, S),
    Resizing(CallerId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum WaitsFor {
    Create,
    Start,
    /// A start or a resize that has not begun.
    Queued(Request),
    /// A repeated create that came during the rollback. It may begin anew afterwards.
    Rollback,
    /// The release of all that this goal releases.
    Release(Goal),
    /// The same, for a caller that came during a pass. If that pass fails, another is tried before it is answered.
    NextRelease(Goal),
}

impl<S: Step> Machine<S> {
    /// Begins a create. [`Self::take_effects`] has its first step.
    pub fn create() -> Self {
        let mut machine = Self::idle(BTreeSet::new());
        machine.acquire(S::ALL[0]);
        machine
    }

    /// Takes up what an earlier daemon left. All steps up to `last` count as held, which is safe because a release
    /// does nothing about what is not there.
    pub fn recover(last: S, goal: Goal) -> Self {
        let mut machine = Self::idle(S::ALL.iter().copied().filter(|step| *step <= last).collect());
        if goal != Goal::Run {
            machine.end(goal, Cause::Recovered);
        } else if S::ALL.last() == Some(&last) {
            machine.effects.push(Effect::WatchExit);
        }
        machine
    }

    fn idle(held: BTreeSet<S>) -> Self {
        Self {
            goal: Goal::Run,
            activity: Activity::Idle,
            held,
            has_deferred: false,
            cause: None,
            stop_signal_sent: false,
            teardown_failed: false,
            waiters: Vec::new(),
            effects: Vec::new(),
        }
    }

    pub fn on(&mut self, event: Event) -> Vec<Effect<S>> {
        let phase = self.phase();
        match event {
            Event::Requested(caller, request) => self.requested(caller, request),
            Event::CallerLeft(caller) => {
                self.waiters.retain(|(waiter, _)| *waiter != caller);
                let is_awaited = self.waiters.iter().any(|(_, waits_for)| *waits_for == WaitsFor::Create);
                if phase == Phase::Creating && !is_awaited {
                    self.end(Goal::Remove, Cause::CallerLeft);
                }
            }
            Event::Abort(cause) if phase == Phase::Creating => self.end(Goal::Remove, cause),
            Event::Abort(cause) if phase == Phase::Starting => self.end(Goal::Stop, cause),
            Event::Exited if self.goal == Goal::Run => self.end(Goal::Stop, Cause::Exited),
            Event::GracePeriodOver if self.goal == Goal::Run => self.end(Goal::Stop, Cause::Stopped),
            Event::Done { ok } => self.done(ok),
            Event::Deferred => {
                self.has_deferred = true;
                self.effects.push(Effect::RunDeferred);
                self.done(true);
            }
            Event::DeferredDone => {
                self.has_deferred = false;
                // A pass that is under way comes to the record by itself.
                if self.activity == Activity::Idle {
                    self.release_below(None);
                }
            }
            Event::RetryDue if phase == Phase::Retrying && self.activity == Activity::Idle => self.release_below(None),
            Event::Abort(_) | Event::Exited | Event::GracePeriodOver | Event::RetryDue => {}
        }
        self.take_effects()
    }

    pub fn take_effects(&mut self) -> Vec<Effect<S>> {
        mem::take(&mut self.effects)
    }

    pub fn phase(&self) -> Phase {
        match (self.goal, self.activity) {
            (Goal::Run, Activity::Running(_, step)) if step <= S::COMMIT => Phase::Creating,
            (Goal::Run, Activity::Running(..)) => Phase::Starting,
            (Goal::Run, _) if self.held.last() == Some(&S::COMMIT) => Phase::Ready,
            (Goal::Run, _) => Phase::Running,
            _ if self.teardown_failed => Phase::Retrying,
            (Goal::Stop, Activity::Idle) => Phase::Stopped,
            (Goal::Remove, Activity::Idle) if self.has_deferred => Phase::Stopped,
            (Goal::Remove, Activity::Idle) => Phase::Gone,
            _ => Phase::Stopping,
        }
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    pub fn held(&self) -> &BTreeSet<S> {
        &self.held
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause
    }

    fn requested(&mut self, caller: CallerId, request: Request) {
        match (request, self.phase()) {
            (Request::Create | Request::Retry, Phase::Ready | Phase::Starting | Phase::Running) => {
                self.reply(caller, Reply::Done)
            }
            (Request::Create, Phase::Creating) => self.waiters.push((caller, WaitsFor::Create)),
            (Request::Create, Phase::Stopping) => self.waiters.push((caller, WaitsFor::Rollback)),
            (Request::Start | Request::Resize, _) if self.goal == Goal::Run => {
                self.waiters.push((caller, WaitsFor::Queued(request)));
                self.run_next_queued();
            }
            (Request::Create | Request::Start | Request::Resize, _) => self.reply(caller, Reply::TooLate),
            (Request::Stop { grace }, Phase::Running) if !grace.is_zero() => {
                self.wait_for_release(caller, Goal::Stop);
                // Some programs take a second signal as the order to skip their clean-up.
                if !mem::replace(&mut self.stop_signal_sent, true) {
                    self.effects.push(Effect::SendStopSignal);
                }
                self.effects.push(Effect::StartGracePeriod(grace));
            }
            (Request::Stop { .. }, _) => {
                self.wait_for_release(caller, Goal::Stop);
                self.end(Goal::Stop, Cause::Stopped);
            }
            (Request::Remove, _) => {
                self.wait_for_release(caller, Goal::Remove);
                self.end(Goal::Remove, Cause::Removed);
            }
            (Request::Retry, _) => {
                self.wait_for_release(caller, self.goal.max(Goal::Stop));
                if self.activity == Activity::Idle {
                    self.release_below(None);
                }
            }
        }
    }

    fn wait_for_release(&mut self, caller: CallerId, goal: Goal) {
        let is_in_pass = matches!(self.activity, Activity::Running(Verb::Release, _));
        self.waiters.push((caller, if is_in_pass { WaitsFor::NextRelease(goal) } else { WaitsFor::Release(goal) }));
    }

    /// Begins the start or the resize that has waited longest, unless something is running.
    fn run_next_queued(&mut self) {
        let is_queued = |(_, waits_for): &(CallerId, WaitsFor)| matches!(waits_for, WaitsFor::Queued(_));
        while self.activity == Activity::Idle
            && let Some(position) = self.waiters.iter().position(is_queued)
        {
            match (self.waiters.remove(position), Self::after(S::COMMIT).filter(|_| self.phase() == Phase::Ready)) {
                ((caller, WaitsFor::Queued(Request::Resize)), _) => {
                    self.activity = Activity::Resizing(caller);
                    self.effects.push(Effect::Resize(caller));
                }
                ((caller, _), Some(first_of_start)) => {
                    self.waiters.push((caller, WaitsFor::Start));
                    self.acquire(first_of_start);
                }
                ((caller, _), None) => self.reply(caller, Reply::AlreadyStarted),
            }
        }
    }

    /// Raises the goal. The teardown begins now, or as soon as the running step has ended.
    fn end(&mut self, goal: Goal, cause: Cause) {
        self.goal = self.goal.max(goal);
        if self.cause.is_none() {
            self.cause = Some(cause);
            self.held.extend(S::ALWAYS_RELEASED);
            self.effects.push(Effect::Cancel(cause));
            self.reply_to(|waits_for| matches!(waits_for, WaitsFor::Queued(_)), Reply::TooLate);
        }
        if self.activity == Activity::Idle {
            self.release_below(None);
        } else {
            self.reply_to_released();
        }
    }

    fn done(&mut self, ok: bool) {
        match mem::replace(&mut self.activity, Activity::Idle) {
            Activity::Running(Verb::Acquire, step) if ok => self.acquired(step),
            Activity::Running(Verb::Acquire, step) => {
                // A failed create is removed. If a stop came first it stays as stopped, unless it has no record.
                let is_rolled_back = self.goal == Goal::Run && step <= S::COMMIT || step == S::ALL[0];
                self.end(if is_rolled_back { Goal::Remove } else { Goal::Stop }, Cause::StepFailed);
            }
            Activity::Running(Verb::Release, step) => {
                if ok {
                    self.held.remove(&step);
                }
                self.release_below(Some(step));
            }
            Activity::Resizing(caller) => {
                self.reply(caller, if ok { Reply::Done } else { Reply::Failed });
                if self.goal == Goal::Run { self.run_next_queued() } else { self.release_below(None) }
            }
            Activity::Idle => {}
        }
    }

    fn acquired(&mut self, step: S) {
        let next = Self::after(step);
        if next.is_none() {
            // The process runs even if a stop has come meanwhile, and its exit code must be collected.
            self.effects.push(Effect::WatchExit);
            self.reply_to(|waits_for| waits_for == WaitsFor::Start, Reply::Done);
        }
        match next {
            _ if self.goal != Goal::Run => self.release_below(None),
            Some(next) if step != S::COMMIT => self.acquire(next),
            _ => {
                // A `Retry` that came during the create waits for a release, and has nothing to retry.
                self.reply_to(|waits_for| matches!(waits_for, WaitsFor::Create | WaitsFor::Release(_)), Reply::Done);
                self.run_next_queued();
            }
        }
    }

    fn acquire(&mut self, step: S) {
        self.held.insert(step);
        self.run(Verb::Acquire, step);
    }

    /// One pass of the teardown goes down the steps. A step that fails holds back only the steps that it needs.
    fn release_below(&mut self, previous: Option<S>) {
        self.reply_to_released();
        let is_next = |step: &S| {
            previous.is_none_or(|previous| *step < previous)
                && !self.held.iter().any(|later| step < later && step.is_needed_by(*later))
        };
        let next = self.to_release(self.goal).rev().find(is_next);
        match next {
            Some(step) => self.run(Verb::Release, step),
            None => self.finish_pass(),
        }
    }

    fn finish_pass(&mut self) {
        self.teardown_failed = !self.has_released(self.goal);
        for (caller, waits_for) in mem::take(&mut self.waiters) {
            match waits_for {
                WaitsFor::Create | WaitsFor::Start => self.reply(caller, Reply::Failed),
                WaitsFor::Rollback | WaitsFor::Queued(_) => self.reply(caller, Reply::TooLate),
                WaitsFor::Release(_) => self.reply(caller, Reply::TeardownFailed),
                WaitsFor::NextRelease(goal) => self.waiters.push((caller, WaitsFor::Release(goal))),
            }
        }
        if !self.waiters.is_empty() {
            self.release_below(None);
        } else if self.teardown_failed {
            self.effects.push(Effect::RetryLater);
        }
    }

    /// A stop is answered as soon as its own steps are released, because a removal's steps can take long.
    fn reply_to_released(&mut self) {
        for goal in [Goal::Stop, Goal::Remove] {
            if self.has_released(goal) {
                let waits = [WaitsFor::Release(goal), WaitsFor::NextRelease(goal)];
                self.reply_to(|waits_for| waits.contains(&waits_for), Reply::Done);
            }
        }
    }

    fn to_release(&self, goal: Goal) -> impl DoubleEndedIterator<Item = S> {
        let is_kept = move |step: S| {
            goal != Goal::Remove && step.is_kept_until_removal() || self.has_deferred && step == S::ALL[0]
        };
        self.held.iter().copied().filter(move |&step| !is_kept(step))
    }

    fn has_released(&self, goal: Goal) -> bool {
        self.to_release(goal).next().is_none()
    }

    fn after(step: S) -> Option<S> {
        S::ALL.iter().copied().find(|next| *next > step)
    }

    fn run(&mut self, verb: Verb, step: S) {
        self.activity = Activity::Running(verb, step);
        self.effects.push(Effect::Run(verb, step));
    }

    fn reply(&mut self, caller: CallerId, reply: Reply) {
        self.effects.push(Effect::Reply(caller, reply));
    }

    fn reply_to(&mut self, is_meant: impl Fn(WaitsFor) -> bool, reply: Reply) {
        let answered = self.waiters.extract_if(.., |(_, waits_for)| is_meant(*waits_for));
        self.effects.extend(answered.map(|(caller, _)| Effect::Reply(caller, reply)));
    }
}
