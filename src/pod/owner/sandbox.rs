//! What is particular to the sandbox: what its steps are told, and what is published of it.

use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tracing::{info, warn};

use super::runner::{Owned, Parts};
use super::task::{Owner, Work};
use crate::base::error::{Error, Result};
use crate::base::metrics;
use crate::format_err;
use crate::lifecycle::{Cause, Effect, Event, Goal, Phase, Request, Step as _, Verb};
use crate::pod::changes;
use crate::pod::machine::SandboxStep;
use crate::pod::mailbox::{Call, PodSize};
use crate::pod::sandbox::{Failing, Sandbox, SandboxResources, Snapshot, Teardown};

/// Fewer failed passes of a teardown may be a passing fault, and are not worth an Event.
const PASSES_BEFORE_REPORT: u32 = 3;

impl Owned for SandboxResources {
    type Step = SandboxStep;
    type Handle = Sandbox;
    type Status = Snapshot;
    type Size = Box<PodSize>;
    type Exit = ();
    const NOUN: &str = "sandbox";

    fn parts(sandbox: &Sandbox) -> Parts<'_> {
        let Sandbox { id, span, token, timeline, .. } = sandbox;
        Parts { id, name: sandbox.name(), span, token, timeline }
    }

    fn work(&mut self, verb: Verb, step: SandboxStep) -> Option<BoxFuture<'_, Result<()>>> {
        let began = Instant::now();
        let count = move |_: &Result<()>| metrics::record(|all| all.step(verb.name(), step.name(), began.elapsed()));
        Some(self.work(verb, step)?.inspect(count).boxed())
    }

    fn size_in(call: &Call) -> Option<Box<PodSize>> {
        if let Call::ResizeSandbox(size) = call { Some(size.clone()) } else { None }
    }

    fn resize(&mut self, size: Box<PodSize>) -> BoxFuture<'_, Result<()>> {
        self.resize(size).boxed()
    }

    fn watch_exit(&mut self) -> Option<BoxFuture<'static, ()>> {
        Some(self.watch_init()?.boxed())
    }

    fn explain_failure(sandbox: &Sandbox, _: Request, error: Option<Error>) -> Error {
        let (of_create, cni) = sandbox.read(|snapshot| (snapshot.create_error.clone(), snapshot.cni.clone()));
        let error = of_create.or(error).unwrap_or_else(|| sandbox.not_ready());
        let Some(del) = cni.del_error().filter(|_| cni.deferred.is_some()) else { return error };
        Error::new(error.kind, format!("{error}; undoing it failed too, and its DEL is deferred: {del}"))
    }

    fn has_deferred(&self, step: SandboxStep) -> bool {
        step == SandboxStep::Network && self.network.is_del_deferred()
    }

    fn run_deferred(&mut self) -> Option<BoxFuture<'static, ()>> {
        Some(self.network.take_deferred_del().boxed())
    }

    fn retry_by(&self) -> Option<Instant> {
        self.network.del_hold_ends()
    }
}

impl Owner {
    pub(super) fn feed_sandbox(&mut self, event: Event) {
        let effects = self.machine.on_sandbox(event);
        self.carry_out_for_sandbox(&effects);
    }

    pub(super) fn carry_out_for_sandbox(&mut self, effects: &[Effect<SandboxStep>]) {
        let before = self.sandbox.handle.phase();
        match effects.iter().find_map(Effect::cancellation) {
            Some(cause) if before == Phase::Creating => self.explain_abort(cause),
            Some(cause) => info!("stopping: {cause}"),
            None => {}
        }
        // Before the next step takes the state.
        self.publish_sandbox();
        self.tell_teardown();
        let work = self.sandbox.carry_out(effects, &self.callers);
        self.work.extend(work.into_iter().map(|work| work.map(Work::Sandbox).boxed()));
        let retry_at = self.sandbox.retry_at.map(tokio::time::Instant::into_std);
        self.sandbox.status.send_modify(|snapshot| snapshot.retry_at = retry_at);
        self.announce(before, effects);
        self.sandbox.reply(effects, &mut self.callers);
    }

    /// Settles what the create's callers will be told, while the timeline still ends with the step that was running.
    fn explain_abort(&mut self, cause: Cause) {
        let (pod, during) = (self.sandbox.handle.name(), self.sandbox.handle.timeline.latest_action());
        let error = match (cause, self.sandbox.error.take()) {
            (Cause::StepFailed, Some(error)) => error.within(format!("sandbox {pod} failed during {during}")),
            (Cause::Shutdown, _) => format_err!(Unavailable, "sandbox {pod} aborted during {during}: {cause}"),
            _ => format_err!(Aborted, "sandbox {pod} aborted during {during}: {cause}"),
        };
        warn!("{error}");
        metrics::record(|metrics| metrics.abort(cause.name()));
        self.sandbox.status.send_modify(|snapshot| snapshot.create_error = Some(error));
    }

    /// Makes the snapshot a view of the machine, the runner and the state.
    pub(super) fn publish_sandbox(&self) {
        let (runner, machine) = (&self.sandbox, &self.machine.sandbox);
        let may_be_unlisted = matches!(
            (machine.phase(), machine.goal()),
            (Phase::Creating, _) | (Phase::Stopping | Phase::Gone, Goal::Remove)
        );
        let has_containers = !self.containers.is_empty();
        let is_resource = |step: &&SandboxStep| step.is_resource_of(&runner.handle, has_containers);
        let holds = machine.held().iter().filter(is_resource).map(|step| step.name()).collect();
        let failed = runner.handle.timeline.latest_failure().or(runner.handle.timeline.latest());
        runner.status.send_modify(|snapshot| {
            snapshot.phase = machine.phase();
            snapshot.cause = machine.cause();
            snapshot.holds = holds;
            snapshot.unlisted_until = snapshot.unlisted_until.filter(|_| may_be_unlisted);
            snapshot.containers = self.containers.values().map(|container| container.handle.clone()).collect();
            let since = snapshot.failing.take().map_or_else(Instant::now, |failing| failing.since);
            let failing = runner.teardown_error().zip(failed);
            snapshot.failing =
                failing.map(|(error, failed)| Box::new(Failing { action: failed.action, since, why: error.message }));
            runner.state.iter().for_each(|state| state.describe(snapshot));
        });
    }

    fn tell_teardown(&mut self) {
        let machine = &self.machine.sandbox;
        let (Some(state), Some(cause)) = (&mut self.sandbox.state, machine.cause()) else { return };
        let first_cause =
            (cause != Cause::Recovered).then(|| state.sandbox.read(|snapshot| snapshot.first_cause(cause)));
        let containers = self.containers.values().map(|container| container.handle.clone()).collect();
        state.teardown = Teardown { goal: machine.goal(), first_cause, containers };
    }

    /// Tells the index, the readers of changes and the log.
    fn announce(&mut self, before: Phase, effects: &[Effect<SandboxStep>]) {
        let (sandbox, machine) = (&self.sandbox.handle, &self.machine.sandbox);
        let is_hidden = sandbox.read(|snapshot| snapshot.is_hidden);
        match machine.phase() {
            Phase::Gone if before != Phase::Gone => self.index.remove_sandbox(sandbox),
            Phase::Gone => {}
            _ if is_hidden => self.index.insert_sandbox(sandbox),
            _ => {}
        }
        let keeps_failing = effects.contains(&Effect::RetryLater) && self.sandbox.failed_passes >= PASSES_BEFORE_REPORT;
        if keeps_failing || effects.contains(&Effect::RunDeferred) {
            let _ = self.index.failing_teardowns.send(sandbox.id.clone());
        }
        self.sandbox.sent.catch_up(sandbox.read(changes::of_sandbox), &sandbox.id, sandbox, &self.index.changes);
        match machine.phase() {
            phase if phase == before => {}
            Phase::Ready => info!(addresses = sandbox.addresses_as_text().join(","), "ready"),
            Phase::Stopped if is_hidden => info!("removed, but for its deferred CNI DEL"),
            Phase::Stopped => info!("stopped"),
            Phase::Gone => info!("removed"),
            _ => {}
        }
    }

    pub(super) fn check_parent(&mut self) {
        if self.machine.phase() == Phase::Creating && self.sandbox.handle.parent_has_vanished() {
            self.feed_sandbox(Event::Abort(Cause::ParentVanished));
        }
    }
}
