//! Admitting containers, and carrying out the effects of their machines.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::{Instrument, info, warn};

use super::runner::{Finished, Runner};
use super::task::{ContainerRunner, Owner, Work};
use crate::base::error::Result;
use crate::base::id::Id;
use crate::base::{failpoint, lock};
use crate::container::{Container, Exited, NewContainer, State};
use crate::lifecycle::progress::Progress;
use crate::lifecycle::{Cause, Effect, Event, Machine, Phase, Reply, Request, Verb};
use crate::pod::changes;
use crate::pod::machine::ContainerStep;
use crate::pod::mailbox::{Call, Outcome};
use crate::{ensure, format_err};

impl Owner {
    /// Gives the id of the container whose create the caller is to wait for. A repeated request joins the first.
    pub(super) fn admit_container(&mut self, new: NewContainer) -> Result<Outcome> {
        let has_name = |other: &&Container| other.record.metadata == new.record.metadata && !other.token.is_cancelled();
        let namesake = self.containers.values().map(|(container, _)| &**container).find(has_name);
        if let Some(Container { id, record, .. }) = namesake.filter(|_| self.machine.phase() == Phase::Ready) {
            let is_same = record.fingerprint == new.record.fingerprint;
            ensure!(is_same, AlreadyExists, "container {:?} exists as {id} with another config", record.metadata.name);
            return Ok(Outcome::Done(id.clone()));
        }
        let id = new.id.clone();
        if !self.machine.add_container(id.clone()) {
            return Ok(Outcome::TooLate);
        }
        self.insert(State::create(&self.node, new));
        Ok(Outcome::Done(id))
    }

    /// Takes over a container that an earlier daemon left. Its steps run once the owner has been spawned.
    pub fn adopt(&mut self, (state, mut machine): (State, Machine<ContainerStep>)) {
        let id = state.container.id.clone();
        let effects = machine.take_effects();
        self.machine.containers.insert(id.clone(), machine);
        self.insert(state);
        self.carry_out_for_container(&id, effects);
    }

    fn insert(&mut self, state: State) {
        let container = state.container.clone();
        lock(&self.index.containers).insert(container.id.clone(), container.clone());
        self.containers.insert(container.id.clone(), (container, Box::new(Runner::new(state.status.clone(), state))));
        self.publish_container_list();
    }

    fn publish_container_list(&self) {
        let Some((_, runner)) = &self.sandbox else { return };
        let containers = self.containers.values().map(|(container, _)| container.clone()).collect();
        runner.status.send_modify(|snapshot| snapshot.containers = containers);
    }

    pub(super) fn feed_container(&mut self, id: &Id, event: Event) {
        let effects = self.machine.on_container(id, event);
        self.carry_out_for_container(id, effects);
    }

    pub(super) fn finish_for_container(&mut self, finished: Finished<State, ContainerStep>) {
        let id = finished.state.container.id.clone();
        let Some((_, runner)) = self.containers.get_mut(&id) else { return };
        let ok = runner.finish(finished);
        self.feed_container(&id, Event::Done { ok });
    }

    pub(super) fn container_exited(&mut self, id: &Id, exited: Exited) {
        let Some((container, runner)) = self.containers.get(id) else { return };
        container.span.in_scope(|| exited.publish(&runner.status));
        self.feed_container(id, Event::Exited);
    }

    fn carry_out_for_container(&mut self, id: &Id, effects: Vec<Effect<ContainerStep>>) {
        // Readers see a state before any caller is told of it.
        let mut removed = self.publish_container(id);
        let is_listed = removed.is_none();
        let Some((container, runner)) = removed.as_mut().or(self.containers.get_mut(id)) else {
            // It was gone before the request came.
            for effect in effects {
                if let Effect::Reply(caller, _) = effect {
                    self.callers.remove(&caller).map(|(_, waiting)| waiting.send(Ok(Outcome::TooLate)));
                }
            }
            return;
        };
        let _in_span = container.span.enter();
        let start = |work: BoxFuture<'static, Work>| self.work.push(work.in_current_span().boxed());
        for effect in effects {
            match effect {
                Effect::Run(verb, step) => start(run_step(runner.lend_state(), verb, step).boxed()),
                Effect::Resize(caller) => {
                    let change = match self.callers.get(&caller) {
                        Some((Call::ResizeContainer(_, change), _)) => change.clone(),
                        _ => unreachable!("the machine runs a resize only for a caller that waits for it"),
                    };
                    let mut state = runner.lend_state();
                    start(Box::pin(async move {
                        let result = state.resize(*change).await;
                        Work::Container(Finished { state, step: None, result })
                    }));
                }
                Effect::WatchExit => {
                    if let Some(exit) = runner.state.as_mut().and_then(|state| state.watch_exit()) {
                        let id = id.clone();
                        start(exit.map(|exited| Work::ContainerExited(id, exited)).boxed());
                    }
                }
                // No release of a container is ever deferred.
                Effect::RunDeferred => {}
                Effect::SendStopSignal => start(container.clone().send_stop_signal().map(|()| Work::Nothing).boxed()),
                Effect::StartGracePeriod(grace) => {
                    runner.kill_at = Instant::now().checked_add(grace).into_iter().chain(runner.kill_at).min();
                }
                Effect::RetryLater => {
                    let pause = runner.retry_later();
                    let why = runner.teardown_error().map(|error| error.message).unwrap_or_default();
                    warn!("freeing the container failed, and will be retried in {pause:?}: {why}");
                }
                Effect::Cancel(cause) => {
                    if let Some((sandbox, _)) = self.sandbox.as_ref().filter(|_| cause.is_pod_unwanted()) {
                        note_abort(container, runner, &sandbox.name(), cause);
                    }
                    container.token.cancel();
                    runner.kill_at = None;
                }
                Effect::Reply(caller, reply) => {
                    if let Some((call, waiting)) = self.callers.remove(&caller) {
                        let _ = waiting.send(outcome(container, runner, &call, reply));
                    }
                }
            }
        }
        // Last, because it is `WatchExit` that shows a container as running.
        if let Some((sandbox, _)) = &self.sandbox {
            let reached = changes::of_container(is_listed.then(|| container.progress()));
            runner.sent.catch_up(reached, id, sandbox, &self.index.changes);
        }
    }

    /// Publishes what the container's machine says. If it is gone, it is taken out of every list and returned.
    fn publish_container(&mut self, id: &Id) -> Option<(Arc<Container>, Box<ContainerRunner>)> {
        let Some(machine) = self.machine.containers.get(id) else {
            let (container, mut runner) = self.containers.remove(id)?;
            // This lets go of the image's layers.
            runner.state = None;
            lock(&self.index.containers).remove(id);
            self.publish_container_list();
            info!(parent: &container.span, "removed");
            return Some((container, runner));
        };
        let (container, runner) = self.containers.get(id)?;
        // A create whose rollback has failed is listed too, like anything else that is held and being retried.
        let is_newly_listed = container.progress() == Progress::Creating
            && matches!(machine.phase(), Phase::Ready | Phase::Starting | Phase::Retrying);
        runner.status.send_modify(|status| {
            let has_exited = matches!(status.progress, Progress::Exited(_));
            status.may_have_processes = ContainerStep::may_have_processes(machine.held(), has_exited);
            if is_newly_listed {
                status.progress = Progress::Created;
            }
        });
        if is_newly_listed && machine.phase() != Phase::Retrying {
            info!(parent: &container.span, "created");
        }
        None
    }
}

/// Settles what the caller will be told, while the status still names the step that is running.
fn note_abort(container: &Container, runner: &ContainerRunner, pod: &str, cause: Cause) {
    let name = &container.record.metadata.name;
    let message = format!("container {name:?} of {pod} aborted during {}: {cause}", container.latest_action());
    warn!("{message}");
    runner.status.send_modify(|status| status.message = message);
}

async fn run_step(mut state: Box<State>, verb: Verb, step: ContainerStep) -> Work {
    let id = state.container.id.clone();
    if verb == Verb::Acquire {
        state.begin(step.action().into());
    }
    let turn = state.wait_for_turn(verb, step);
    let result = match state.work(verb, step) {
        Some(work) => {
            let _turn = turn.await;
            failpoint::around(verb.failpoint("container", step), &id, work).await
        }
        None => Ok(()),
    };
    if verb == Verb::Acquire {
        state.failure = result.clone().err();
    }
    Work::Container(Finished { state, step: Some((verb, step)), result })
}

fn outcome(container: &Container, runner: &ContainerRunner, call: &Call, reply: Reply) -> Result<Outcome> {
    let error = runner.error.clone();
    match (reply, call) {
        (Reply::Done, _) => Ok(Outcome::Done(container.id.clone())),
        (Reply::TooLate, _) => Ok(Outcome::TooLate),
        (Reply::AlreadyStarted, _) => {
            Err(format_err!(Precondition, "container {} has been started already", container.id.short()))
        }
        (Reply::Failed, Call::Container(_, Request::Create)) => {
            Err(runner.with_teardown_error(error.unwrap_or_else(|| container.stopped_during_create())))
        }
        (Reply::Failed, _) => Err(error.unwrap_or_else(|| container.stopped_while_starting())),
        (Reply::TeardownFailed, _) => {
            Err(runner.teardown_error().unwrap_or_else(|| format_err!(Other, "not released yet")))
        }
    }
}
