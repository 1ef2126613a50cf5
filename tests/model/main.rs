//! Checks every interleaving of the state machine and the admission rule that the daemon runs, within small budgets of
//! requests, cancellations, failing steps and crashes.

mod world;

use belay::pod::machine::{Cause, Phase, Step};
use stateright::{Checker, Model, Property};

use self::world::{Action, Budget, Sandbox, World};

/// Far more than a create and a teardown for each possible sandbox.
const LONGEST_CALM: usize = 500;

struct Promise(Budget);

impl Model for Promise {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![World { budget: self.0, ..World::default() }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        actions.extend(world.own_actions().chain(world.outside_actions()));
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut next = world.clone();
        next.apply(action);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("never READY after a stop has answered OK", |_, world| {
                each(world, |sandbox| !(sandbox.stop_was_answered && is_live(sandbox)))
            }),
            Property::always("no OK from Stop while a debt is open or anything else is held", |_, world| {
                each(world, |sandbox| !sandbox.stop_was_answered || sandbox.host.is_empty())
            }),
            Property::always("no OK from Remove while the record is there", |_, world| {
                each(world, |sandbox| !sandbox.remove_was_answered || sandbox.record.is_none())
            }),
            Property::always("no resource without a record, and no record that is not listed", |_, world| {
                each(world, |sandbox| sandbox.host.is_empty() || sandbox.record.is_some())
                    && each(world, |sandbox| sandbox.record.is_none() || !sandbox.is_forgotten)
            }),
            Property::always("one live sandbox per name", |_, world: &World| {
                let live =
                    |attempt| world.sandboxes.iter().filter(|one| one.attempt == attempt && is_live(one)).count();
                live(0) <= 1 && live(1) <= 1
            }),
            Property::always("READY means whole, and a sandbox that was told to end never is", |_, world: &World| {
                let is_fit = |sandbox: &Sandbox| sandbox.is_whole() && sandbox.machine.cause().is_none();
                !world.ran_unfinished && each(world, |sandbox| sandbox.phase() != Phase::Ready || is_fit(sandbox))
            }),
            Property::always("the namespace outlasts the debt", |_, world| {
                let holds = |sandbox: &Sandbox, step| sandbox.machine.held().contains(step);
                each(world, |sandbox| !holds(sandbox, Step::Network) || holds(sandbox, Step::Namespaces))
            }),
            // stateright's own `eventually` can miss a cycle. So each state is run on to its rest, and every schedule's
            // rest is among the states.
            Property::always("once faults end, all is released and every caller is answered", |_, world| {
                calm(world).is_some_and(|rest| rest.calls.is_empty() && each(&rest, is_settled))
            }),
            Property::sometimes("a sandbox runs", |_, world| any(world, |sandbox| sandbox.phase() == Phase::Ready)),
            Property::sometimes("all that the budget allows has happened", |_, world: &World| {
                world.budget == Budget::default()
            }),
            Property::sometimes("a create is ended with its ADD started", |_, world| {
                let is_cut_short = |sandbox: &Sandbox| !matches!(sandbox.machine.cause(), None | Some(Cause::InitDied));
                any(world, |sandbox| {
                    is_cut_short(sandbox) && sandbox.host.contains(&Step::Network) && !sandbox.is_whole()
                })
            }),
        ]
    }
}

fn each(world: &World, holds: impl Fn(&Sandbox) -> bool) -> bool {
    world.sandboxes.iter().all(holds)
}

fn any(world: &World, holds: impl Fn(&Sandbox) -> bool) -> bool {
    world.sandboxes.iter().any(holds)
}

fn is_live(sandbox: &Sandbox) -> bool {
    matches!(sandbox.phase(), Phase::Creating | Phase::Ready)
}

fn is_settled(sandbox: &Sandbox) -> bool {
    match sandbox.phase() {
        Phase::Ready => true,
        Phase::Stopped => sandbox.host.is_empty() && sandbox.record.is_some(),
        Phase::Gone => sandbox.host.is_empty() && sandbox.record.is_none(),
        Phase::Creating | Phase::Undoing | Phase::Owing => false,
    }
}

/// Where the daemon comes to rest if nothing more happens to it; `None` if it never does.
fn calm(world: &World) -> Option<World> {
    let mut world = world.clone();
    for _ in 0..LONGEST_CALM {
        let next = world.own_actions().next();
        let Some(action) = next else { return Some(world) };
        world.apply(action);
    }
    None
}

fn check(budget: Budget) {
    let checker = Promise(budget).checker().spawn_dfs().join();
    println!("{} states within {budget:?}", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn a_stop_meets_a_failing_step_and_a_failing_undo() {
    check(Budget { runs: 1, requests: 1, failures: 2, ..Budget::default() });
}

#[test]
fn two_requests_meet_a_failure() {
    check(Budget { runs: 1, requests: 2, failures: 1, ..Budget::default() });
}

#[test]
fn a_stop_meets_a_cancel_and_a_crash() {
    check(Budget { runs: 1, requests: 1, cancels: 1, crashes: 1, ..Budget::default() });
}

#[test]
fn a_stop_meets_a_failure_and_a_crash() {
    check(Budget { runs: 1, requests: 1, failures: 1, crashes: 1, ..Budget::default() });
}

#[test]
fn a_retry_meets_a_stop_and_a_failure() {
    check(Budget { runs: 2, requests: 1, failures: 1, ..Budget::default() });
}

#[test]
fn a_retry_meets_a_cancel_and_a_crash() {
    check(Budget { runs: 2, cancels: 1, crashes: 1, ..Budget::default() });
}

#[test]
fn a_higher_attempt_meets_a_failure() {
    check(Budget { runs: 1, new_attempts: 1, failures: 1, ..Budget::default() });
}

#[test]
#[ignore = "takes minutes in a debug build: cargo test --release --test model -- --ignored"]
fn a_retry_a_stop_a_cancel_a_failure_and_a_crash_all_meet() {
    check(Budget { runs: 2, new_attempts: 0, requests: 1, cancels: 1, failures: 1, crashes: 1 });
}
