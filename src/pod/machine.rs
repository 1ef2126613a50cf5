//! A pod's life cycle: one machine for its sandbox, one for each container, and the rules between them. Like a single
//! machine it is pure, and the model checker runs this same code.
//!
//! The sandbox's teardown reaches the containers through steps of its own; see [`SandboxStep::request_to_containers`].

use std::collections::BTreeMap;

pub use super::sandbox::steps::Step as SandboxStep;
pub use crate::container::steps::Step as ContainerStep;
use crate::lifecycle::{Cause, Effect, Event, Goal, Machine, Phase, Reply, Request};

/// `Key` names a container.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodMachine<Key> {
    pub sandbox: Machine<SandboxStep>,
    pub containers: BTreeMap<Key, Machine<ContainerStep>>,
}

impl<Key: Ord> PodMachine<Key> {
    pub fn phase(&self) -> Phase {
        self.sandbox.phase()
    }

    pub fn is_gone(&self) -> bool {
        self.phase() == Phase::Gone && self.containers.is_empty()
    }

    pub fn on_sandbox(&mut self, event: Event) -> Vec<Effect<SandboxStep>> {
        if self.phase() == Phase::Gone { after_removal(event) } else { self.sandbox.on(event) }
    }

    /// Begins a container's create, unless the sandbox is not ready. So once a sandbox is stopping, its teardown knows
    /// every container that it will ever have.
    pub fn add_container(&mut self, key: Key) -> bool {
        let is_ready = self.phase() == Phase::Ready;
        if is_ready {
            self.containers.insert(key, Machine::create());
        }
        is_ready
    }

    /// A container that is gone afterwards is no longer among [`Self::containers`].
    pub fn on_container(&mut self, key: &Key, event: Event) -> Vec<Effect<ContainerStep>> {
        let is_ready = self.phase() == Phase::Ready;
        let Some(container) = self.containers.get_mut(key) else { return after_removal(event) };
        let mut effects = container.take_effects();
        match event {
            Event::Requested(caller, Request::Start) if !is_ready && container.goal() == Goal::Run => {
                effects.push(Effect::Reply(caller, Reply::TooLate));
            }
            // Nobody has been told the id of a container that is being created, so it is removed rather than kept.
            Event::Requested(_, Request::Stop { .. }) => {
                effects.extend(container.on(Event::Abort(Cause::Stopped)));
                effects.extend(container.on(event));
            }
            _ => effects.extend(container.on(event)),
        }
        if container.phase() == Phase::Gone {
            self.containers.remove(key);
        }
        effects
    }
}

/// What is gone holds nothing, so a stop or a removal of it is done.
fn after_removal<S>(event: Event) -> Vec<Effect<S>> {
    match event {
        Event::Requested(caller, Request::Stop { .. } | Request::Remove | Request::Retry) => {
            vec![Effect::Reply(caller, Reply::Done)]
        }
        Event::Requested(caller, _) => vec![Effect::Reply(caller, Reply::TooLate)],
        _ => Vec::new(),
    }
}
