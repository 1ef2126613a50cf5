//! Everything around the production state machine: callers, mailboxes, the host and the disk.

use std::collections::{BTreeSet, VecDeque};

use belay::pod::admission::{Sibling, Verdict, admit};
use belay::pod::machine::{Answer, Caller, Cause, Effect, Event, Machine, Phase, Stage, Step, Want};

/// How much may still happen from outside. Everything else runs until there is nothing left to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budget {
    pub runs: u8,
    /// Runs with a higher attempt.
    pub new_attempts: u8,
    /// Stops, Removes and settlements.
    pub requests: u8,
    /// Callers that go away, deleted pods and inits that die.
    pub cancels: u8,
    pub failures: u8,
    pub crashes: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Run {
        attempt: u32,
    },
    Ask(usize, Want),
    Leave(Caller),
    Tell(usize, Event),
    Deliver(usize),
    Succeed(usize),
    /// A failing step may or may not have had its effect.
    Fail {
        sandbox: usize,
        took_effect: bool,
    },
    Retry(usize),
    Crash {
        took_effect: bool,
        reboot: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sandbox {
    pub attempt: u32,
    pub machine: Machine,
    mailbox: VecDeque<Event>,
    /// The `Acquire` or `Release` under way.
    work: Option<Effect>,
    retry_is_set: bool,
    /// What the host holds. `Network` is the debt: it lasts from the start of an ADD to a successful DEL.
    pub host: BTreeSet<Step>,
    pub record: Option<Stage>,
    /// Lost in a crash before its record was written, or removed.
    pub is_forgotten: bool,
    pub stop_was_answered: bool,
    pub remove_was_answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    caller: Caller,
    sandbox: usize,
    want: Want,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub budget: Budget,
    pub sandboxes: Vec<Sandbox>,
    pub calls: Vec<Call>,
    /// Set if a Run is ever answered with a sandbox that is not whole.
    pub ran_unfinished: bool,
}

impl Sandbox {
    pub fn phase(&self) -> Phase {
        if self.is_forgotten { Phase::Gone } else { self.machine.phase() }
    }

    pub fn is_whole(&self) -> bool {
        self.record == Some(Stage::Ready) && self.host.len() == Step::ALL.len() - 2
    }

    fn take_effect(&mut self, work: Effect) {
        match work {
            Effect::Acquire(Step::Record) => self.record = Some(Stage::Creating),
            Effect::Acquire(Step::Commit) => self.record = self.record.and(Some(Stage::Ready)),
            Effect::Acquire(step) => drop(self.host.insert(step)),
            Effect::Release(Step::Record) => self.record = None,
            Effect::Release(Step::Commit) => {
                self.record = self.record.and(Some(Stage::heading_for(self.machine.goal())))
            }
            Effect::Release(step) => drop(self.host.remove(&step)),
            _ => {}
        }
    }
}

impl World {
    /// What the daemon does by itself when nothing fails.
    pub fn own_actions(&self) -> impl Iterator<Item = Action> {
        self.known()
            .flat_map(|(index, sandbox)| {
                let deliver = (!sandbox.mailbox.is_empty()).then_some(Action::Deliver(index));
                [
                    deliver,
                    sandbox.work.map(|_| Action::Succeed(index)),
                    sandbox.retry_is_set.then_some(Action::Retry(index)),
                ]
            })
            .flatten()
    }

    pub fn outside_actions(&self) -> Vec<Action> {
        let Budget { runs, new_attempts, requests, cancels, failures, crashes } = self.budget;
        let mut actions = Vec::new();
        let mut allow = |budget: u8, allowed: &[Action]| actions.extend(allowed.iter().filter(|_| budget > 0));
        allow(runs, &[Action::Run { attempt: 0 }]);
        allow(new_attempts, &[Action::Run { attempt: 1 }]);
        allow(cancels, &self.calls.iter().map(|call| Action::Leave(call.caller)).collect::<Vec<_>>());
        for (index, sandbox) in self.known() {
            allow(requests, &[Want::Stop, Want::Remove, Want::Settle].map(|want| Action::Ask(index, want)));
            allow(cancels, &[Event::Abort(Cause::PodDeleted), Event::InitDied].map(|event| Action::Tell(index, event)));
            if sandbox.work.is_some() {
                allow(failures, &[false, true].map(|took_effect| Action::Fail { sandbox: index, took_effect }));
            }
        }
        for reboot in [false, true].into_iter().filter(|_| self.known().next().is_some()) {
            allow(crashes, &[false, true].map(|took_effect| Action::Crash { took_effect, reboot }));
        }
        actions
    }

    pub fn apply(&mut self, action: Action) {
        match action {
            Action::Run { attempt } => {
                *(if attempt == 0 { &mut self.budget.runs } else { &mut self.budget.new_attempts }) -= 1;
                self.run(attempt);
            }
            Action::Ask(index, want) => {
                self.budget.requests -= 1;
                self.ask(index, want);
            }
            Action::Leave(caller) => {
                self.budget.cancels -= 1;
                let call = self.take_call(caller).expect("only an open call can be left");
                self.sandboxes[call.sandbox].mailbox.push_back(Event::Left(caller));
            }
            Action::Tell(index, event) => {
                self.budget.cancels -= 1;
                self.sandboxes[index].mailbox.push_back(event);
            }
            Action::Deliver(index) => {
                let event = self.sandboxes[index].mailbox.pop_front().expect("the mailbox has a message");
                self.feed(index, event);
            }
            Action::Succeed(index) => self.finish(index, true, true),
            Action::Fail { sandbox, took_effect } => {
                self.budget.failures -= 1;
                self.finish(sandbox, false, took_effect);
            }
            Action::Retry(index) => {
                self.sandboxes[index].retry_is_set = false;
                self.feed(index, Event::RetryDue);
            }
            Action::Crash { took_effect, reboot } => {
                self.budget.crashes -= 1;
                self.crash(took_effect, reboot);
            }
        }
    }

    fn known(&self) -> impl Iterator<Item = (usize, &Sandbox)> {
        self.sandboxes.iter().enumerate().filter(|(_, sandbox)| !sandbox.is_forgotten)
    }

    fn run(&mut self, attempt: u32) {
        let sibling = |(key, other): (usize, &Sandbox)| Sibling {
            key,
            attempt: other.attempt,
            phase: other.phase(),
            has_same_config: true,
        };
        match admit(attempt, &self.known().map(sibling).collect::<Vec<_>>()) {
            Verdict::Join(index) => self.ask(index, Want::Run),
            Verdict::Conflict(_) => unreachable!("every request has the same config"),
            Verdict::Create { supersedes } => {
                for index in supersedes {
                    self.sandboxes[index].mailbox.push_back(Event::Abort(Cause::Superseded));
                }
                let (machine, effects) = Machine::create();
                self.sandboxes.push(Sandbox {
                    attempt,
                    machine,
                    mailbox: VecDeque::new(),
                    work: None,
                    retry_is_set: false,
                    host: BTreeSet::new(),
                    record: None,
                    is_forgotten: false,
                    stop_was_answered: false,
                    remove_was_answered: false,
                });
                self.ask(self.sandboxes.len() - 1, Want::Run);
                self.carry_out(self.sandboxes.len() - 1, effects);
            }
        }
    }

    fn ask(&mut self, sandbox: usize, want: Want) {
        // Any number will do that no message or call still uses; the lowest keeps equal states equal.
        let is_in_use = |caller: &Caller| {
            self.calls.iter().any(|call| call.caller == *caller)
                || self.known().any(|(_, sandbox)| sandbox.mailbox.contains(&Event::Left(*caller)))
        };
        let caller = (0..).map(Caller).find(|caller| !is_in_use(caller)).expect("there are enough numbers");
        self.calls.push(Call { caller, sandbox, want });
        self.sandboxes[sandbox].mailbox.push_back(Event::Asked(caller, want));
    }

    fn take_call(&mut self, caller: Caller) -> Option<Call> {
        self.calls.iter().position(|call| call.caller == caller).map(|position| self.calls.remove(position))
    }

    fn finish(&mut self, index: usize, ok: bool, took_effect: bool) {
        let sandbox = &mut self.sandboxes[index];
        let work = sandbox.work.take().expect("a step is under way");
        if took_effect {
            sandbox.take_effect(work);
        }
        self.feed(index, Event::Done { ok });
    }

    fn feed(&mut self, index: usize, event: Event) {
        let effects = self.sandboxes[index].machine.on(event);
        self.carry_out(index, effects);
    }

    /// As the owner task does.
    fn carry_out(&mut self, index: usize, effects: Vec<Effect>) {
        self.sandboxes[index].is_forgotten = self.sandboxes[index].machine.phase() == Phase::Gone;
        for effect in effects {
            let sandbox = &mut self.sandboxes[index];
            match effect {
                Effect::Acquire(_) | Effect::Release(_) => {
                    assert_eq!(sandbox.work.replace(effect), None, "two steps at once");
                    sandbox.retry_is_set = false;
                }
                Effect::RetryLater => sandbox.retry_is_set = true,
                Effect::FireToken(_) => {}
                Effect::Answer(caller, answer) => self.answer(caller, answer),
            }
        }
        // Whoever writes to an owner that has left finds its sandbox gone.
        if self.sandboxes[index].is_forgotten {
            for event in std::mem::take(&mut self.sandboxes[index].mailbox) {
                if let Event::Asked(caller, want) = event {
                    self.answer(caller, if want == Want::Run { Answer::StartAfresh } else { Answer::Done });
                }
            }
        }
    }

    fn answer(&mut self, caller: Caller, answer: Answer) {
        let Some(call) = self.take_call(caller) else { return };
        let sandbox = &mut self.sandboxes[call.sandbox];
        match (call.want, answer) {
            (Want::Run, Answer::Done) => self.ran_unfinished |= !sandbox.is_whole(),
            (Want::Run, Answer::StartAfresh) => {
                let attempt = sandbox.attempt;
                self.run(attempt);
            }
            (Want::Stop, Answer::Done) => sandbox.stop_was_answered = true,
            (Want::Remove, Answer::Done) => (sandbox.stop_was_answered, sandbox.remove_was_answered) = (true, true),
            _ => {}
        }
    }

    /// Memory is lost. The next daemon has the records and the host, of which a reboot leaves only the debt.
    fn crash(&mut self, took_effect: bool, reboot: bool) {
        self.calls.clear();
        for index in 0..self.sandboxes.len() {
            let sandbox = &mut self.sandboxes[index];
            if let Some(work) = sandbox.work.take().filter(|_| took_effect) {
                sandbox.take_effect(work);
            }
            sandbox.host.retain(|step| !reboot || *step == Step::Network);
            (sandbox.mailbox, sandbox.retry_is_set, sandbox.is_forgotten) = (VecDeque::new(), false, true);
            if let Some(stage) = sandbox.record {
                let (machine, effects) = Machine::recover(stage, sandbox.is_whole());
                sandbox.machine = machine;
                self.carry_out(index, effects);
            }
        }
    }
}
