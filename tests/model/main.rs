//! Checks every interleaving of the state machines and the admission rule that the daemon runs, within small budgets of
//! requests, cancellations, failing steps and crashes.

mod container;
mod plugin;
mod pod;
mod world;

use belay::testing::lifecycle::{Cause, Machine, Phase, SandboxStep};
use stateright::{Checker, Model, Property};

use self::container::{Container, Progress};
use self::plugin::Heard;
use self::pod::{OwnAction, Pod};
use self::world::{Action, Budget, World};

struct Promise(World);

impl Model for Promise {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![self.0.clone()]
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
        let mut properties = vec![
            // stateright's own `eventually` can miss a cycle. So each state is run on to its rest, and every schedule's
            // rest is among the states.
            Property::always("once faults end, all is released and every caller is answered", |_, world: &World| {
                world.at_rest().is_some_and(|rest| rest.calls.is_empty() && each(&rest, is_settled))
            }),
            Property::sometimes("all that the budget allows has happened", |_, world: &World| {
                world.budget == Budget::default()
            }),
        ];
        properties.extend(of_sandboxes());
        properties.extend(of_containers());
        properties.extend(of_nri_plugins());
        if self.0.budget.deferrals > 0 {
            properties.extend(of_deferred_dels());
        }
        properties.push(match self.0.pods.is_empty() {
            true => Property::sometimes("a create is ended with its ADD started", |_, world| {
                let is_cut_short = |pod: &Pod| !matches!(cause(pod), None | Some(Cause::Exited));
                any(world, |pod| is_cut_short(pod) && pod.host.contains(&SandboxStep::Network) && !pod.is_whole())
            }),
            false => Property::sometimes("a container has an exit code", |_, world| {
                !each_container(world, |_, container| container.status != Progress::Exited { by_wait: true })
            }),
        });
        properties
    }
}

fn of_sandboxes() -> Vec<Property<Promise>> {
    vec![
        Property::always("never READY after a stop has answered OK", |_, world| {
            each(world, |pod| !(pod.stop_was_answered && is_live(pod)))
        }),
        Property::always("no OK from Stop while anything is held, but for a deferred DEL", |_, world| {
            each(world, |pod| !pod.stop_was_answered || pod.host.is_empty())
        }),
        Property::always("no OK from Remove while the record is there, unless it says that", |_, world| {
            each(world, |pod| !pod.remove_was_answered || pod.record.is_none() || pod.is_removed)
        }),
        Property::always("no resource without a record, and no record that is not listed", |_, world| {
            each(world, |pod| pod.host.is_empty() && !pod.del_is_deferred || pod.record.is_some())
                && each(world, |pod| pod.record.is_none() || pod.machine.phase() != Phase::Gone)
        }),
        Property::always("one live sandbox per name", |_, world: &World| {
            let live = |attempt| world.pods.iter().filter(|pod| pod.attempt == attempt && is_live(pod)).count();
            live(0) <= 1 && live(1) <= 1
        }),
        Property::always("READY means whole, and a sandbox that was told to end never is", |_, world: &World| {
            let is_fit = |pod: &Pod| pod.is_whole() && cause(pod).is_none();
            !world.ran_unfinished && each(world, |pod| pod.machine.phase() != Phase::Ready || is_fit(pod))
        }),
        Property::always("the namespace outlasts a DEL that is not deferred", |_, world| {
            let holds = |pod: &Pod, step| pod.machine.sandbox.held().contains(&step);
            each(world, |pod| !holds(pod, SandboxStep::Network) || holds(pod, SandboxStep::Namespaces))
        }),
        Property::sometimes("a sandbox runs", |_, world| any(world, |pod| pod.machine.phase() == Phase::Ready)),
    ]
}

fn of_deferred_dels() -> Vec<Property<Promise>> {
    vec![
        Property::always("no caller waits for a deferred DEL, and nothing else is kept for it", |_, world: &World| {
            let rest = world.at_rest_without(Some(OwnAction::FinishDeferredDel));
            let keeps_only_record = |pod: &Pod| pod.host.is_empty() && pod.machine.phase() == Phase::Stopped;
            rest.is_some_and(|rest| {
                rest.calls.is_empty() && each(&rest, |pod| !pod.del_is_deferred || keeps_only_record(pod))
            })
        }),
        Property::always("a sandbox that has been removed has no containers, and does not stay", |_, world: &World| {
            let is_gone_if_removed = |pod: &Pod| !pod.is_removed || pod.record.is_none();
            each(world, |pod| !pod.is_removed || pod.containers.iter().all(|container| container.record.is_none()))
                && world.at_rest().is_some_and(|rest| each(&rest, is_gone_if_removed))
        }),
        Property::sometimes("a DEL outlives its sandbox's removal", |_, world| {
            any(world, |pod| pod.remove_was_answered && pod.del_is_deferred)
        }),
    ]
}

fn of_containers() -> Vec<Property<Promise>> {
    vec![
        Property::always("no process, cgroup or mount outlives an OK from a stop", |_, world| {
            each_container(world, |pod, container| {
                !(pod.stop_was_answered || container.stop_was_answered) || container.holds_only_what_a_stop_keeps()
            })
        }),
        Property::always("no OK from a removal while the container's record is there", |_, world| {
            each_container(world, |_, container| !container.remove_was_answered || container.record.is_none())
        }),
        Property::always("EXITED is final", |_, world| {
            each_container(world, |_, container| {
                container.first_exit.is_none_or(|exit| container.status == exit && !container.process_lives)
            })
        }),
        Property::always("a container that was started gets its exit code from wait", |_, world| {
            each_container(world, |_, container| {
                !container.start_was_answered || container.status != Progress::Exited { by_wait: false }
            })
        }),
        Property::always("a container holds nothing without its record, nor a record without its pod's", |_, world| {
            each_container(world, |pod, container| match container.record {
                Some(_) => pod.record.is_some(),
                None => container.host.is_empty() && container.holds_only_what_a_stop_keeps(),
            })
        }),
        Property::always("the network and the namespaces outlast every process", |_, world| {
            let needed = [SandboxStep::Network, SandboxStep::Namespaces];
            each_container(world, |pod, container| {
                !container.process_lives || needed.iter().all(|step| pod.host.contains(step))
            })
        }),
    ]
}

fn of_nri_plugins() -> Vec<Property<Promise>> {
    vec![
        Property::always("plugins hear of a stop after the processes end, and before DEL and any OK", |_, world| {
            let is_due = |pod: &Pod| pod.stop_was_answered || pod.is_releasing_network();
            each(world, |pod| !is_due(pod) || pod.heard != Heard::Start)
                && each_container(world, |pod, container| {
                    (!container.process_lives || [pod.heard, container.heard] == [Heard::Start; 2])
                        && !((pod.stop_was_answered || container.stop_was_answered) && container.heard == Heard::Start)
                })
        }),
        Property::always("plugins have heard of the stop and then the removal of all that is gone", |_, world| {
            each(world, |pod| pod.record.is_some() && !pod.is_removed || pod.heard.is_owed_nothing())
                && each_container(world, |_, container| container.record.is_some() || container.heard.is_owed_nothing())
        }),
        Property::sometimes("a plugin has heard of a pod's stop", |_, world| {
            any(world, |pod| pod.heard == Heard::Stop)
        }),
    ]
}

fn each(world: &World, holds: impl Fn(&Pod) -> bool) -> bool {
    world.pods.iter().all(holds)
}

fn any(world: &World, holds: impl Fn(&Pod) -> bool) -> bool {
    world.pods.iter().any(holds)
}

fn each_container(world: &World, holds: impl Fn(&Pod, &Container) -> bool) -> bool {
    each(world, |pod| pod.containers.iter().all(|container| holds(pod, container)))
}

fn cause(pod: &Pod) -> Option<Cause> {
    pod.machine.sandbox.cause()
}

fn is_live(pod: &Pod) -> bool {
    matches!(pod.machine.phase(), Phase::Creating | Phase::Ready)
}

fn is_settled(pod: &Pod) -> bool {
    let container_is_settled = |(number, container): (usize, &Container)| match pod
        .machine
        .containers
        .get(&number)
        .map_or(Phase::Gone, Machine::phase)
    {
        Phase::Ready => pod.machine.phase() == Phase::Ready && container.status == Progress::Created,
        Phase::Running => pod.machine.phase() == Phase::Ready && container.process_lives,
        Phase::Stopped => container.holds_only_what_a_stop_keeps() && container.status != Progress::Running,
        Phase::Gone => container.record.is_none(),
        Phase::Creating | Phase::Starting | Phase::Stopping | Phase::Retrying => false,
    };
    let sandbox_is_settled = match pod.machine.phase() {
        Phase::Ready => true,
        Phase::Stopped => pod.host.is_empty() && pod.record.is_some(),
        Phase::Gone => pod.host.is_empty() && pod.record.is_none(),
        Phase::Creating | Phase::Starting | Phase::Running | Phase::Stopping | Phase::Retrying => false,
    };
    sandbox_is_settled && !pod.del_is_deferred && pod.containers.iter().enumerate().all(container_is_settled)
}

fn check_from(start: World, budget: Budget) {
    let checker = Promise(World { budget, ..start }).checker().spawn_dfs().join();
    println!("{} states within {budget:?}", checker.unique_state_count());
    checker.assert_properties();
}

fn check(budget: Budget) {
    check_from(World::default(), budget);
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
fn a_deferred_del_meets_two_requests_and_a_crash() {
    check(Budget { runs: 1, requests: 2, deferrals: 1, crashes: 1, ..Budget::default() });
}

#[test]
fn a_deferred_del_meets_a_request_and_two_failures() {
    check(Budget { runs: 1, requests: 1, deferrals: 1, failures: 2, ..Budget::default() });
}

#[test]
fn a_deferred_del_meets_a_running_container_and_two_requests() {
    check_from(World::with_running(1), Budget { requests: 2, deferrals: 1, ..Budget::default() });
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
fn a_pods_stop_meets_one_running_and_one_starting_container() {
    check_from(World::with_running(1), Budget { launches: 1, requests: 1, ..Budget::default() });
}

#[test]
fn a_pods_stop_meets_a_starting_container_and_a_failure() {
    check_from(World::with_running(0), Budget { launches: 1, requests: 1, failures: 1, ..Budget::default() });
}

#[test]
fn a_pods_stop_meets_two_running_containers_and_a_failure() {
    check_from(World::with_running(2), Budget { requests: 1, failures: 1, ..Budget::default() });
}

#[test]
fn two_requests_to_a_starting_container_meet_a_cancel() {
    check_from(World::with_running(0), Budget { launches: 1, container_requests: 2, cancels: 1, ..Budget::default() });
}

#[test]
fn a_request_to_a_starting_container_meets_a_failure_and_a_crash() {
    let budget = Budget { launches: 1, container_requests: 1, failures: 1, crashes: 1, ..Budget::default() };
    check_from(World::with_running(0), budget);
}

#[test]
#[ignore = "takes minutes: cargo test --release --test model -- --ignored"]
fn a_retry_a_stop_a_cancel_a_failure_and_a_crash_all_meet() {
    check(Budget { runs: 2, requests: 1, cancels: 1, failures: 1, crashes: 1, ..Budget::default() });
}

#[test]
#[ignore = "takes minutes: cargo test --release --test model -- --ignored"]
fn two_starting_containers_a_stop_a_failure_and_a_crash_all_meet() {
    let budget = Budget { launches: 2, requests: 1, failures: 1, crashes: 1, ..Budget::default() };
    check_from(World::with_running(0), budget);
}
