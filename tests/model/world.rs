//! All that happens to pods from outside: requests, cancellations, failures and crashes.

use std::time::Duration;

use belay::testing::lifecycle::{CallerId, Cause, Event, Phase, Reply, Request, Sibling, Verdict, admit};

use crate::container::Progress;
use crate::pod::{OwnAction, Pod, Target};

/// How much may still happen from outside. Everything else runs until there is nothing left to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budget {
    pub runs: u8,
    /// Runs with a higher attempt.
    pub new_attempts: u8,
    /// Containers that are created, and then started if that has succeeded.
    pub launches: u8,
    /// Stops, removals and retries of a sandbox.
    pub requests: u8,
    /// Stops with and without a grace period, removals, resizes and second starts of a container.
    pub container_requests: u8,
    /// Callers that go away, pods that are deleted, and inits and containers that exit.
    pub cancels: u8,
    pub failures: u8,
    /// DELs that are not made in time. Each succeeds later.
    pub deferrals: u8,
    pub crashes: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Own(usize, OwnAction),
    Run { attempt: u32 },
    Launch(usize),
    Ask(usize, Target, Request),
    Leave(CallerId),
    Tell(usize, Target, Event),
    Exit { pod: usize, container: usize },
    Fail { pod: usize, target: Target, took_effect: bool },
    Defer(usize),
    Crash { took_effect: bool, reboot: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    caller: CallerId,
    pod: usize,
    target: Target,
    request: Request,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub budget: Budget,
    pub pods: Vec<Pod>,
    pub calls: Vec<Call>,
    /// Set if a run is ever answered with a sandbox that is not whole.
    pub ran_unfinished: bool,
}

impl World {
    /// What the daemon does by itself when nothing fails.
    pub fn own_actions(&self) -> impl Iterator<Item = Action> {
        let of_pod =
            |(index, pod): (usize, &Pod)| pod.own_actions().into_iter().map(move |own| Action::Own(index, own));
        self.pods.iter().enumerate().flat_map(of_pod)
    }

    pub fn outside_actions(&self) -> Vec<Action> {
        let budget = self.budget;
        let mut actions = Vec::new();
        let mut allow = |budget: u8, allowed: &[Action]| actions.extend(allowed.iter().filter(|_| budget > 0));
        allow(budget.runs, &[Action::Run { attempt: 0 }]);
        allow(budget.new_attempts, &[Action::Run { attempt: 1 }]);
        allow(budget.cancels, &Vec::from_iter(self.calls.iter().map(|call| Action::Leave(call.caller))));
        for (index, pod) in self.listed() {
            let ask = |target| move |request| Action::Ask(index, target, request);
            allow(budget.launches, &[Action::Launch(index)]);
            allow(budget.requests, &[Request::KILL, Request::Remove, Request::Retry].map(ask(Target::Sandbox)));
            allow(budget.cancels, &[Action::Tell(index, Target::Sandbox, Event::Abort(Cause::PodDeleted))]);
            if pod.machine.phase() == Phase::Ready {
                allow(budget.cancels, &[Action::Tell(index, Target::Sandbox, Event::Exited)]);
            }
            for &number in pod.machine.containers.keys() {
                let graceful = Request::Stop { grace: Duration::from_secs(1) };
                let requests = [graceful, Request::KILL, Request::Remove, Request::Resize, Request::Start];
                allow(budget.container_requests, &requests.map(ask(Target::Container(number))));
                allow(
                    budget.cancels,
                    &[Action::Tell(index, Target::Container(number), Event::Abort(Cause::PodDeleted))],
                );
                if pod.containers[number].process_lives {
                    allow(budget.cancels, &[Action::Exit { pod: index, container: number }]);
                }
            }
            if pod.is_releasing_network() {
                allow(budget.deferrals, &[Action::Defer(index)]);
            }
            for target in pod.fallible() {
                allow(
                    budget.failures,
                    &[false, true].map(|took_effect| Action::Fail { pod: index, target, took_effect }),
                );
            }
        }
        for reboot in [false, true].into_iter().filter(|_| self.listed().next().is_some()) {
            allow(budget.crashes, &[false, true].map(|took_effect| Action::Crash { took_effect, reboot }));
        }
        actions
    }

    pub fn apply(&mut self, action: Action) {
        match action {
            Action::Own(pod, action) => self.pods[pod].act(action),
            Action::Run { attempt } => {
                *(if attempt == 0 { &mut self.budget.runs } else { &mut self.budget.new_attempts }) -= 1;
                self.run(attempt);
            }
            Action::Launch(pod) => {
                self.budget.launches -= 1;
                if let Some(number) = self.pods[pod].add_container() {
                    self.ask(pod, Target::Container(number), Request::Create);
                }
            }
            Action::Ask(pod, target, request) => {
                let Budget { requests, container_requests, .. } = &mut self.budget;
                *(if target == Target::Sandbox { requests } else { container_requests }) -= 1;
                self.ask(pod, target, request);
            }
            Action::Leave(caller) => {
                self.budget.cancels -= 1;
                let call = self.take_call(caller).expect("only an open call can be left");
                self.send(call.pod, call.target, Event::CallerLeft(caller));
            }
            Action::Tell(pod, target, event) => {
                self.budget.cancels -= 1;
                self.send(pod, target, event);
            }
            Action::Exit { pod, container } => {
                self.budget.cancels -= 1;
                self.pods[pod].containers[container].end_process();
            }
            Action::Fail { pod, target, took_effect } => {
                self.budget.failures -= 1;
                self.pods[pod].finish(target, false, took_effect);
            }
            Action::Defer(pod) => {
                self.budget.deferrals -= 1;
                self.pods[pod].defer_del();
            }
            Action::Crash { took_effect, reboot } => {
                self.budget.crashes -= 1;
                self.calls.clear();
                self.pods.iter_mut().for_each(|pod| pod.crash(took_effect, reboot));
            }
        }
        while let Some((caller, reply)) = self.pods.iter_mut().find_map(|pod| pod.replies.pop()) {
            self.answer(caller, reply);
        }
    }

    fn listed(&self) -> impl Iterator<Item = (usize, &Pod)> {
        self.pods.iter().enumerate().filter(|(_, pod)| !pod.machine.is_gone())
    }

    fn run(&mut self, attempt: u32) {
        let sibling = |(key, other): (usize, &Pod)| Sibling {
            key,
            attempt: other.attempt,
            phase: other.machine.phase(),
            has_same_config: true,
        };
        match admit(attempt, &self.listed().map(sibling).collect::<Vec<_>>()) {
            Verdict::Join(pod) => self.ask(pod, Target::Sandbox, Request::Create),
            Verdict::Conflict(_) => unreachable!("every request has the same config"),
            Verdict::Create { supersedes } => {
                for pod in supersedes {
                    self.send(pod, Target::Sandbox, Event::Abort(Cause::Superseded));
                }
                self.pods.push(Pod::new(attempt));
                self.ask(self.pods.len() - 1, Target::Sandbox, Request::Create);
            }
        }
    }

    fn ask(&mut self, pod: usize, target: Target, request: Request) {
        // Any number will do that no message, call or resize still uses. The lowest keeps equal states equal.
        let is_in_use = |caller: &CallerId| {
            self.calls.iter().any(|call| call.caller == *caller)
                || self.pods.iter().any(|pod| pod.still_refers_to(*caller))
        };
        let caller = (0..).map(CallerId).find(|caller| !is_in_use(caller)).expect("there are enough numbers");
        self.calls.push(Call { caller, pod, target, request });
        self.send(pod, target, Event::Requested(caller, request));
    }

    fn send(&mut self, pod: usize, target: Target, event: Event) {
        match target {
            Target::Sandbox => self.pods[pod].mailbox.push_back(event),
            Target::Container(_) => self.pods[pod].feed(target, event),
        }
    }

    fn take_call(&mut self, caller: CallerId) -> Option<Call> {
        self.calls.iter().position(|call| call.caller == caller).map(|position| self.calls.remove(position))
    }

    fn answer(&mut self, caller: CallerId, reply: Reply) {
        let Some(call) = self.take_call(caller) else { return };
        let pod = &mut self.pods[call.pod];
        let is_stop = reply == Reply::Done && matches!(call.request, Request::Stop { .. } | Request::Remove);
        let is_removal = is_stop && call.request == Request::Remove;
        match (call.target, call.request, reply) {
            (Target::Sandbox, Request::Create, Reply::Done) => self.ran_unfinished |= !pod.is_whole(),
            (Target::Sandbox, Request::Create, Reply::TooLate) => {
                let attempt = pod.attempt;
                self.run(attempt);
            }
            (Target::Sandbox, ..) => {
                pod.stop_was_answered |= is_stop;
                pod.remove_was_answered |= is_removal;
            }
            (Target::Container(_), Request::Create, Reply::Done) => self.ask(call.pod, call.target, Request::Start),
            (Target::Container(number), request, _) => {
                let container = &mut pod.containers[number];
                container.start_was_answered |= (request, reply) == (Request::Start, Reply::Done);
                container.stop_was_answered |= is_stop;
                container.remove_was_answered |= is_removal;
            }
        }
    }

    /// A sandbox that is ready, with this many containers running in it.
    pub fn with_running(containers: u8) -> Self {
        let mut world =
            Self { budget: Budget { runs: 1, launches: containers, ..Budget::default() }, ..Self::default() };
        for action in std::iter::once(Action::Run { attempt: 0 }).chain((0..containers).map(|_| Action::Launch(0))) {
            world.apply(action);
            world = world.at_rest().expect("an undisturbed start ends");
        }
        assert!(world.pods[0].containers.iter().all(|container| container.status == Progress::Running));
        world
    }

    /// Where the daemon comes to rest if nothing more happens to it; `None` if it never does.
    pub fn at_rest(&self) -> Option<Self> {
        self.at_rest_without(None)
    }

    /// The same, if `withheld` never happens.
    pub fn at_rest_without(&self, withheld: Option<OwnAction>) -> Option<Self> {
        let may_happen = |action: &Action| !matches!(action, Action::Own(_, own) if Some(*own) == withheld);
        // Far more than a create and a teardown of every possible sandbox and container.
        const LONGEST: usize = 500;
        let mut world = self.clone();
        for _ in 0..LONGEST {
            let Some(action) = world.own_actions().find(may_happen) else { return Some(world) };
            world.apply(action);
        }
        None
    }
}
