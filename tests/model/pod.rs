//! One pod: the production machine, with its owner task, its part of the host and its records around it.

use std::collections::{BTreeSet, VecDeque};

use belay::testing::lifecycle::{
    CallerId, ContainerStep, Effect, Event, Goal, Machine, Phase, PodMachine, Reply, Request, SandboxStep, Stage,
    Step as _, Verb,
};

use crate::container::{Container, Progress};
use crate::plugin::Heard;

/// The id under which the sandbox's teardown asks things of the containers.
const TEARDOWN: CallerId = CallerId(u64::MAX);
/// The steps that leave something of the sandbox's own on the host.
const ON_HOST: [SandboxStep; 6] = {
    use SandboxStep::*;
    [Cgroup, Namespaces, Files, Init, Network, Sentry]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Sandbox,
    Container(usize),
}

/// What the daemon does for a pod by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OwnAction {
    Deliver,
    AskContainers,
    Kill(usize),
    RecordExit(usize),
    HearExit(usize),
    Finish(Target),
    EndGracePeriod(usize),
    Retry(Target),
    FinishDeferredDel,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Runner<S> {
    /// An `Effect::Run` or an `Effect::Resize`.
    work: Option<Effect<S>>,
    retry_is_set: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub attempt: u32,
    pub machine: PodMachine<usize>,
    /// Events for the sandbox. Those for a container are fed at once, since a late one equals one that was sent late.
    pub mailbox: VecDeque<Event>,
    runner: Runner<SandboxStep>,
    /// While a step waits for the containers: how many have yet to answer, and whether all so far have succeeded.
    asked: Option<(usize, bool)>,
    /// `Network` lasts from the start of an ADD until its DEL has succeeded or is deferred.
    pub host: BTreeSet<SandboxStep>,
    /// From the deferral until the DEL succeeds. The record says so.
    pub del_is_deferred: bool,
    is_retrying_del: bool,
    pub heard: Heard,
    pub record: Option<Stage>,
    /// Whether the record says that it stays only for the DEL.
    pub is_removed: bool,
    pub containers: Vec<Container>,
    container_runners: Vec<Runner<ContainerStep>>,
    pub stop_was_answered: bool,
    pub remove_was_answered: bool,
    /// Replies that the callers have yet to be given.
    pub replies: Vec<(CallerId, Reply)>,
}

impl<S: Copy> Runner<S> {
    const IDLE: Self = Self { work: None, retry_is_set: false };

    fn carry_out(&mut self, effect: Effect<S>) {
        match effect {
            Effect::Run(..) | Effect::Resize(_) => {
                assert!(self.work.replace(effect).is_none(), "two steps at once");
                self.retry_is_set = false;
            }
            Effect::RetryLater => self.retry_is_set = true,
            _ => {}
        }
    }

    fn step(&self) -> Option<(Verb, S)> {
        if let Some(Effect::Run(verb, step)) = self.work { Some((verb, step)) } else { None }
    }
}

impl Pod {
    pub fn new(attempt: u32) -> Self {
        let mut machine = Machine::create();
        let effects = machine.take_effects();
        let mut pod = Self {
            attempt,
            machine: PodMachine { sandbox: machine, containers: Default::default() },
            mailbox: VecDeque::new(),
            runner: Runner::IDLE,
            asked: None,
            host: BTreeSet::new(),
            del_is_deferred: false,
            is_retrying_del: false,
            heard: Heard::Nothing,
            record: None,
            is_removed: false,
            containers: Vec::new(),
            container_runners: Vec::new(),
            stop_was_answered: false,
            remove_was_answered: false,
            replies: Vec::new(),
        };
        pod.carry_out(effects);
        pod
    }

    pub fn is_whole(&self) -> bool {
        self.record == Some(Stage::Ready) && self.host.len() == ON_HOST.len()
    }

    pub fn still_refers_to(&self, caller: CallerId) -> bool {
        self.mailbox.contains(&Event::CallerLeft(caller))
            || self.container_runners.iter().any(|runner| runner.work == Some(Effect::Resize(caller)))
    }

    /// Returns the new container's number, unless the machine refuses it.
    pub fn add_container(&mut self) -> Option<usize> {
        let number = self.containers.len();
        self.machine.add_container(number).then(|| {
            self.containers.push(Container::default());
            self.container_runners.push(Runner::IDLE);
            number
        })
    }

    pub fn own_actions(&self) -> Vec<OwnAction> {
        let mut actions = Vec::new();
        let mut allow = |is_possible: bool, action| actions.extend(is_possible.then_some(action));
        let asks = self.request_of_step().is_some();
        allow(!self.mailbox.is_empty(), OwnAction::Deliver);
        allow(asks && self.asked.is_none(), OwnAction::AskContainers);
        let are_dead = self.is_killing() && self.asked.is_some() && !self.may_have_processes();
        let is_answered = !asks || matches!(self.asked, Some((0, _))) || are_dead;
        allow(self.runner.work.is_some() && is_answered, OwnAction::Finish(Target::Sandbox));
        for (number, (container, runner)) in self.containers.iter().zip(&self.container_runners).enumerate() {
            let awaits_exit =
                runner.step() == Some((Verb::Release, ContainerStep::Process)) && container.status == Progress::Running;
            allow(awaits_exit && container.process_lives, OwnAction::Kill(number));
            allow(container.monitor_lives && !container.process_lives, OwnAction::RecordExit(number));
            allow(container.is_watched && !container.monitor_lives, OwnAction::HearExit(number));
            allow(runner.work.is_some() && !awaits_exit, OwnAction::Finish(Target::Container(number)));
            allow(container.is_in_grace_period, OwnAction::EndGracePeriod(number));
            allow(runner.retry_is_set, OwnAction::Retry(Target::Container(number)));
        }
        allow(self.runner.retry_is_set, OwnAction::Retry(Target::Sandbox));
        allow(self.is_retrying_del, OwnAction::FinishDeferredDel);
        actions
    }

    pub fn is_releasing_network(&self) -> bool {
        self.runner.step() == Some((Verb::Release, SandboxStep::Network))
    }

    /// Ends the running release of the network with its DEL not made.
    pub fn defer_del(&mut self) {
        self.del_is_deferred |= self.host.contains(&SandboxStep::Network);
        self.finish(Target::Sandbox, true, true);
    }

    /// Whose running work could fail now.
    pub fn fallible(&self) -> impl Iterator<Item = Target> {
        // The sandbox's other steps fail only if a container does.
        let others = [SandboxStep::Record, SandboxStep::NriListing, SandboxStep::Nri, SandboxStep::Commit];
        let has_work = |step| ON_HOST.contains(&step) || others.contains(&step);
        let sandbox = self.runner.step().filter(|(_, step)| has_work(*step)).map(|_| Target::Sandbox);
        let can_fail = |&number: &usize| {
            let runner = &self.container_runners[number];
            runner.work.is_some() && runner.step().is_none_or(|(verb, step)| Container::has_work(verb, step))
        };
        sandbox.into_iter().chain((0..self.containers.len()).filter(can_fail).map(Target::Container))
    }

    pub fn act(&mut self, action: OwnAction) {
        match action {
            OwnAction::Deliver => {
                let event = self.mailbox.pop_front().expect("the mailbox has a message");
                self.feed(Target::Sandbox, event);
            }
            OwnAction::AskContainers => {
                let request = self.request_of_step().expect("the step asks something");
                let numbers = Vec::from_iter(self.machine.containers.keys().copied());
                self.asked = Some((numbers.len(), true));
                for number in numbers {
                    self.feed(Target::Container(number), Event::Requested(TEARDOWN, request));
                }
            }
            OwnAction::Kill(number) | OwnAction::RecordExit(number) => self.containers[number].end_process(),
            OwnAction::HearExit(number) => {
                self.containers[number].is_watched = false;
                self.containers[number].read_exit();
                self.feed(Target::Container(number), Event::Exited);
            }
            OwnAction::FinishDeferredDel => {
                (self.del_is_deferred, self.is_retrying_del) = (false, false);
                self.feed(Target::Sandbox, Event::DeferredDone);
            }
            OwnAction::Finish(target) => self.finish(target, true, true),
            OwnAction::EndGracePeriod(number) => {
                self.containers[number].is_in_grace_period = false;
                self.feed(Target::Container(number), Event::GracePeriodOver);
            }
            OwnAction::Retry(target) => {
                match target {
                    Target::Sandbox => self.runner.retry_is_set = false,
                    Target::Container(number) => self.container_runners[number].retry_is_set = false,
                }
                self.feed(target, Event::RetryDue);
            }
        }
    }

    /// Work that fails may or may not have had its effect.
    pub fn finish(&mut self, target: Target, mut ok: bool, took_effect: bool) {
        if target == Target::Sandbox && self.is_killing() {
            // The answers are left for the step `Containers`.
            ok &= !self.may_have_processes();
        } else if target == Target::Sandbox && self.request_of_step().is_some() {
            ok &= self.asked.take().is_none_or(|(_, all_ok)| all_ok);
        }
        let is_deferred = ok && target == Target::Sandbox && self.is_releasing_network() && self.del_is_deferred;
        self.end_work(target, took_effect);
        self.feed(target, if is_deferred { Event::Deferred } else { Event::Done { ok } });
    }

    fn is_killing(&self) -> bool {
        self.runner.step() == Some((Verb::Release, SandboxStep::ContainerProcesses))
    }

    fn may_have_processes(&self) -> bool {
        self.machine.containers.iter().any(|(number, one)| {
            let has_exited = matches!(self.containers[*number].status, Progress::Exited { .. });
            ContainerStep::may_have_processes(one.held(), has_exited)
        })
    }

    fn end_work(&mut self, target: Target, took_effect: bool) {
        match target {
            Target::Sandbox => {
                if let Some((verb, step)) = self.runner.step().filter(|_| took_effect) {
                    self.take_effect(verb, step);
                }
                self.runner.work = None;
            }
            Target::Container(number) => {
                if let Some((verb, step)) = self.container_runners[number].step().filter(|_| took_effect) {
                    self.containers[number].take_effect(verb, step);
                }
                self.container_runners[number].work = None;
            }
        }
    }

    fn take_effect(&mut self, verb: Verb, step: SandboxStep) {
        let goal = self.machine.sandbox.goal();
        match (verb, step) {
            (Verb::Acquire, SandboxStep::Record) => self.record = Some(Stage::Creating),
            (Verb::Release, SandboxStep::Record) => self.record = None,
            (Verb::Release, SandboxStep::Listing) if self.del_is_deferred => {
                (self.record, self.is_removed) = (self.record.and(Some(Stage::Removing)), true);
            }
            (Verb::Acquire, SandboxStep::Commit) => self.record = self.record.and(Some(Stage::Ready)),
            (Verb::Release, SandboxStep::Commit) => self.record = self.record.and(Some(Stage::heading_for(goal))),
            (_, SandboxStep::Nri) => self.heard.start_or_stop(verb),
            (Verb::Release, SandboxStep::NriListing) => self.heard.removal(),
            (Verb::Acquire, _) => self.host.extend(ON_HOST.contains(&step).then_some(step)),
            (Verb::Release, _) => drop(self.host.remove(&step)),
        }
    }

    fn request_of_step(&self) -> Option<Request> {
        self.runner.step().filter(|(verb, _)| *verb == Verb::Release)?.1.request_to_containers()
    }

    pub fn feed(&mut self, target: Target, event: Event) {
        match target {
            Target::Sandbox => {
                let effects = self.machine.on_sandbox(event);
                self.carry_out(effects);
            }
            Target::Container(number) => {
                let effects = self.machine.on_container(&number, event);
                self.carry_out_for_container(number, effects);
            }
        }
    }

    fn carry_out(&mut self, effects: Vec<Effect<SandboxStep>>) {
        for effect in effects {
            match effect {
                Effect::Reply(caller, reply) => self.replies.push((caller, reply)),
                Effect::RunDeferred => assert!(!std::mem::replace(&mut self.is_retrying_del, true), "two DELs at once"),
                effect => self.runner.carry_out(effect),
            }
        }
    }

    fn carry_out_for_container(&mut self, number: usize, effects: Vec<Effect<ContainerStep>>) {
        let container = &mut self.containers[number];
        let phase = self.machine.containers.get(&number).map(Machine::phase);
        if container.status == Progress::Creating && phase == Some(Phase::Ready) {
            container.status = Progress::Created;
        }
        for effect in effects {
            match effect {
                Effect::Reply(TEARDOWN, reply) => {
                    self.asked = self.asked.map(|(left, all_ok)| (left - 1, all_ok && reply == Reply::Done));
                }
                Effect::Reply(caller, reply) => self.replies.push((caller, reply)),
                Effect::WatchExit => {
                    container.is_watched = true;
                    container.status = Progress::Running;
                }
                Effect::StartGracePeriod(_) => container.is_in_grace_period = true,
                Effect::Cancel(_) => container.is_in_grace_period = false,
                effect => self.container_runners[number].carry_out(effect),
            }
        }
    }

    /// Memory is lost. The next daemon has the records and the host, of which a reboot leaves only the pending DEL.
    pub fn crash(&mut self, took_effect: bool, reboot: bool) {
        let targets = (0..self.containers.len()).map(Target::Container).chain([Target::Sandbox]);
        targets.for_each(|target| self.end_work(target, took_effect));
        self.host.retain(|step| !reboot || *step == SandboxStep::Network);
        self.mailbox.clear();
        self.is_retrying_del = false;
        self.runner = Runner::IDLE;
        self.container_runners.fill(Runner::IDLE);
        self.asked = None;
        self.machine.containers.clear();
        let goal = self.record.map(|stage| stage.goal_after_restart(self.is_whole()));
        self.machine.sandbox = goal.map_or_else(gone, |goal| Machine::recover(SandboxStep::COMMIT, goal));
        let effects = self.machine.sandbox.take_effects();
        self.carry_out(effects);
        for number in 0..self.containers.len() {
            if let Some(mut machine) = self.containers[number].recover(reboot) {
                let effects = machine.take_effects();
                self.machine.containers.insert(number, machine);
                self.carry_out_for_container(number, effects);
            }
        }
    }
}

/// What the next daemon knows of a sandbox that has no record.
fn gone() -> Machine<SandboxStep> {
    let mut machine = Machine::recover(SandboxStep::Record, Goal::Remove);
    while machine.phase() != Phase::Gone {
        machine.on(Event::Done { ok: true });
    }
    machine
}
