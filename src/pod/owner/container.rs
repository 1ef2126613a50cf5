//! What is particular to containers: admitting them, and what is published of them.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tracing::{info, warn};

use super::runner::{Owned, Parts, Runner};
use super::task::{Owner, Work};
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::base::lock;
use crate::container::{Container, ContainerResources, Exited, NewContainer, Resize, Status};
use crate::ensure;
use crate::lifecycle::{Cause, Effect, Event, Machine, Phase, Request, Verb};
use crate::monitor::progress::Progress;
use crate::pod::changes;
use crate::pod::machine::ContainerStep;
use crate::pod::mailbox::{Call, Outcome};

impl Owned for ContainerResources {
    type Step = ContainerStep;
    type Handle = Container;
    type Status = Status;
    type Size = Box<Resize>;
    type Exit = Exited;
    const NOUN: &str = "container";

    fn parts(container: &Container) -> Parts<'_> {
        let Container { id, span, token, timeline, .. } = container;
        Parts { id, name: id.short().into(), span, token, timeline }
    }

    fn work(&mut self, verb: Verb, step: ContainerStep) -> Option<BoxFuture<'_, Result<()>>> {
        let turn = self.wait_for_turn(verb, step);
        let work = self.work(verb, step)?;
        Some(Box::pin(async {
            let _turn = turn.await;
            work.await
        }))
    }

    fn size_in(call: &Call) -> Option<Self::Size> {
        if let Call::ResizeContainer(_, size) = call { Some(size.clone()) } else { None }
    }

    fn resize(&mut self, size: Self::Size) -> BoxFuture<'_, Result<()>> {
        self.resize(*size).boxed()
    }

    fn watch_exit(&mut self) -> Option<BoxFuture<'static, Exited>> {
        Some(self.watch_exit()?.boxed())
    }

    fn explain_failure(container: &Container, request: Request, error: Option<Error>) -> Error {
        error.unwrap_or_else(|| match request {
            Request::Create => container.stopped_during_create(),
            _ => container.stopped_while_starting(),
        })
    }

    fn send_stop_signal(container: &Arc<Container>) -> Option<BoxFuture<'static, ()>> {
        Some(container.clone().send_stop_signal().boxed())
    }
}

impl Owner {
    /// Gives the id of the container whose create the caller is to wait for. A repeated request joins the first.
    pub(super) fn admit_container(&mut self, new: NewContainer) -> Result<Outcome> {
        let has_name = |other: &&Container| other.record.metadata == new.record.metadata && !other.token.is_cancelled();
        let namesake = self.containers.values().map(|runner| &*runner.handle).find(has_name);
        if let Some(Container { id, record, .. }) = namesake.filter(|_| self.machine.phase() == Phase::Ready) {
            let is_same = record.fingerprint == new.record.fingerprint;
            ensure!(is_same, AlreadyExists, "container {:?} exists as {id} with another config", record.metadata.name);
            return Ok(Outcome::Done(id.clone()));
        }
        let id = new.id.clone();
        if !self.machine.add_container(id.clone()) {
            return Ok(Outcome::TooLate);
        }
        self.insert(ContainerResources::create(&self.sandbox.handle.node, new));
        Ok(Outcome::Done(id))
    }

    /// Takes over a container that an earlier daemon left. Its steps run once the owner has been spawned.
    pub fn adopt(&mut self, (state, mut machine): (ContainerResources, Machine<ContainerStep>)) {
        let id = state.container.id.clone();
        let effects = machine.take_effects();
        self.machine.containers.insert(id.clone(), machine);
        self.sandbox.handle.node.nri.recover(state.container.clone());
        self.insert(state);
        self.carry_out_for_container(&id, &effects);
    }

    fn insert(&mut self, state: ContainerResources) {
        let container = state.container.clone();
        lock(&self.index.containers).insert(container.id.clone(), container.clone());
        self.containers.insert(container.id.clone(), Box::new(Runner::new(container, state.status.clone(), state)));
        self.publish_sandbox();
    }

    pub(super) fn feed_container(&mut self, id: &Id, event: Event) {
        let effects = self.machine.on_container(id, event);
        self.carry_out_for_container(id, &effects);
    }

    fn carry_out_for_container(&mut self, id: &Id, effects: &[Effect<ContainerStep>]) {
        let Some(mut runner) = self.containers.remove(id) else {
            // It was gone before the request came.
            for effect in effects {
                if let Effect::Reply(caller, _) = effect {
                    self.callers.remove(caller).map(|(_, waiting)| waiting.send(Ok(Outcome::TooLate)));
                }
            }
            return;
        };
        let (container, sandbox) = (runner.handle.clone(), self.sandbox.handle.clone());
        if let Some(cause) = effects.iter().find_map(Effect::cancellation).filter(|cause| cause.is_pod_unwanted()) {
            explain_abort(&runner, &sandbox.name(), cause);
        }
        let machine = self.machine.containers.get(id);
        // Before the token fires, since whoever waits for that then looks at the status.
        machine.inspect(|machine| publish(&runner, machine));
        if let Some(state) = &mut runner.state {
            state.failure.clone_from(&runner.error);
        }
        let to_work = |work: BoxFuture<'static, _>| {
            let id = id.clone();
            work.map(|finished| Work::Container(id, finished)).boxed()
        };
        self.work.extend(runner.carry_out(effects, &self.callers).into_iter().map(to_work));
        let is_gone = machine.is_none();
        if is_gone {
            // This lets go of the image's layers.
            runner.state = None;
            lock(&self.index.containers).remove(id);
            self.publish_sandbox();
            info!(parent: &container.span, "removed");
        }
        // Only now, because it is `WatchExit` that shows a container as running.
        if !sandbox.read(|snapshot| snapshot.is_hidden) {
            let reached = changes::of_container((!is_gone).then(|| container.progress()));
            runner.sent.catch_up(reached, id, &sandbox, &self.index.changes);
        }
        runner.reply(effects, &mut self.callers);
        self.containers.extend((!is_gone).then(|| (id.clone(), runner)));
    }
}

fn publish(runner: &Runner<ContainerResources>, machine: &Machine<ContainerStep>) {
    // A create whose rollback has failed is listed too, like anything else that is held and being retried.
    let is_newly_listed = runner.handle.progress() == Progress::Creating
        && matches!(machine.phase(), Phase::Ready | Phase::Starting | Phase::Retrying);
    runner.status.send_modify(|status| {
        let has_exited = matches!(status.progress, Progress::Exited(_));
        status.may_have_processes = ContainerStep::may_have_processes(machine.held(), has_exited);
        if is_newly_listed {
            status.progress = Progress::Created;
        }
    });
    if is_newly_listed && machine.phase() != Phase::Retrying {
        info!(parent: &runner.handle.span, "created");
    }
}

/// Settles what the caller will be told, while the timeline still ends with the step that is running.
fn explain_abort(runner: &Runner<ContainerResources>, pod: &str, cause: Cause) {
    let Container { record, timeline, span, .. } = &*runner.handle;
    let name = &record.metadata.name;
    let message = format!("container {name:?} of {pod} aborted during {}: {cause}", timeline.latest_action());
    warn!(parent: span, "{message}");
    runner.status.send_modify(|status| status.message = message);
}
