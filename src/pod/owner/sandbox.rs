//! Carrying out the effects of the sandbox's machine.

use futures_util::FutureExt;
use tokio::time::Instant;
use tracing::{info, warn};

use super::runner::Finished;
use super::task::{Owner, SandboxRunner, Work};
use crate::base::error::{Error, Result};
use crate::base::{failpoint, metrics};
use crate::format_err;
use crate::lifecycle::{Cause, Effect, Event, Goal, Phase, Reply, Step, Verb};
use crate::pod::changes;
use crate::pod::machine::SandboxStep;
use crate::pod::mailbox::{Call, Outcome};
use crate::pod::sandbox::{Sandbox, State};

impl Owner {
    pub(super) fn feed_sandbox(&mut self, event: Event) {
        let effects = self.machine.on_sandbox(event);
        self.carry_out_for_sandbox(effects);
    }

    pub(super) fn carry_out_for_sandbox(&mut self, effects: Vec<Effect<SandboxStep>>) {
        // Readers see a state before any caller is told of it.
        let before = self.publish_sandbox();
        let Some((sandbox, runner)) = &mut self.sandbox else { return };
        if self.machine.phase() == Phase::Gone && before != Phase::Gone {
            self.index.remove_sandbox(sandbox);
        } else if before != Phase::Gone && sandbox.read(|snapshot| snapshot.is_removed) {
            self.index.insert_sandbox(sandbox);
        }
        for effect in effects {
            match effect {
                Effect::Run(verb, step) => self.work.push(run_step(runner.lend_state(), verb, step).boxed()),
                Effect::Resize(caller) => {
                    let resources = match self.callers.get(&caller) {
                        Some((Call::ResizeSandbox(resources), _)) => resources.clone(),
                        _ => unreachable!("the machine runs a resize only for a caller that waits for it"),
                    };
                    let mut state = runner.lend_state();
                    self.work.push(Box::pin(async move {
                        let result = state.resize(resources).await;
                        Work::Sandbox(Finished { state, step: None, result })
                    }));
                }
                Effect::WatchExit => {
                    let exit = runner.state.as_mut().and_then(|state| state.watch_init());
                    self.work.extend(exit.map(|exit| exit.map(|()| Work::InitExited).boxed()));
                }
                Effect::RunDeferred => {
                    let del = runner.state.as_mut().map(|state| state.take_deferred_del());
                    self.work.extend(del.map(|del| del.map(|()| Work::DeferredDel).boxed()));
                    let _ = self.index.failing_teardowns.send(sandbox.id.clone());
                }
                // A sandbox is never in the phase `Running`, so it has no grace period.
                Effect::SendStopSignal | Effect::StartGracePeriod(_) => {}
                Effect::RetryLater => {
                    let pause = runner.retry_later();
                    let hold_ends = runner.state.as_ref().and_then(|state| state.del_hold_ends());
                    runner.retry_at = runner.retry_at.into_iter().chain(hold_ends.map(Instant::from_std)).min();
                    let why = runner.teardown_error().map(|error| error.message).unwrap_or_default();
                    warn!("teardown failed, and will be retried within {pause:?}: {why}");
                    let retry_at = runner.retry_at.map(Instant::into_std);
                    runner.status.send_modify(|snapshot| snapshot.timeline.retry_at = retry_at);
                    if runner.keeps_failing() {
                        let _ = self.index.failing_teardowns.send(sandbox.id.clone());
                    }
                }
                Effect::Cancel(cause) => {
                    sandbox.token.cancel();
                    if before == Phase::Creating {
                        abort_create(sandbox, runner, cause)
                    } else {
                        info!("stopping: {cause}")
                    }
                }
                Effect::Reply(caller, reply) => {
                    if let Some((_, waiting)) = self.callers.remove(&caller) {
                        let _ = waiting.send(outcome(sandbox, runner, reply));
                    }
                }
            }
        }
        runner.sent.catch_up(sandbox.read(changes::of_sandbox), &sandbox.id, sandbox, &self.index.changes);
        match self.machine.phase() {
            phase if phase == before => {}
            Phase::Ready => info!(addresses = sandbox.addresses_as_text().join(","), "ready"),
            Phase::Stopped if self.machine.sandbox.as_ref().is_some_and(|machine| machine.goal() == Goal::Remove) => {
                info!("removed, but for its deferred CNI DEL")
            }
            Phase::Stopped => info!("stopped"),
            Phase::Gone => info!("removed"),
            _ => {}
        }
    }

    /// Returns the phase that was published before.
    pub(super) fn publish_sandbox(&self) -> Phase {
        let (Some((sandbox, runner)), Some(machine)) = (&self.sandbox, &self.machine.sandbox) else {
            return Phase::Gone;
        };
        let before = sandbox.phase();
        let may_be_unlisted = matches!(
            (machine.phase(), machine.goal()),
            (Phase::Creating, _) | (Phase::Stopping | Phase::Gone, Goal::Remove)
        );
        runner.status.send_modify(|snapshot| {
            snapshot.phase = machine.phase();
            snapshot.goal = machine.goal();
            snapshot.cause = machine.cause();
            snapshot.held.clone_from(machine.held());
            snapshot.unlisted_until = snapshot.unlisted_until.filter(|_| may_be_unlisted);
        });
        before
    }

    pub(super) fn finish_for_sandbox(&mut self, finished: Finished<State, SandboxStep>) {
        let Some((_, runner)) = &mut self.sandbox else { return };
        let step = finished.step;
        let is_deferred = step == Some((Verb::Release, SandboxStep::Network)) && finished.state.is_del_deferred();
        if step.is_some() {
            runner.status.send_modify(|snapshot| snapshot.timeline.end(finished.result.as_ref().err()));
        }
        let ok = runner.finish(finished);
        if let Some((Verb::Release, _)) = step {
            let error = runner.teardown_error();
            runner.status.send_modify(|snapshot| snapshot.timeline.note_teardown_error(error));
        }
        self.feed_sandbox(if ok && is_deferred { Event::Deferred } else { Event::Done { ok } });
    }

    pub(super) fn check_parent(&mut self) {
        let is_creating = self.machine.phase() == Phase::Creating;
        if is_creating && self.sandbox.as_ref().is_some_and(|(sandbox, _)| sandbox.parent_has_vanished()) {
            self.feed_sandbox(Event::Abort(Cause::ParentVanished));
        }
    }
}

async fn run_step(mut state: Box<State>, verb: Verb, step: SandboxStep) -> Work {
    let id = state.sandbox.id.clone();
    let snapshot = state.snapshot.clone();
    let mut ran = None;
    if let Some(work) = state.work(verb, step) {
        let began = Instant::now();
        snapshot.send_modify(|snapshot| snapshot.timeline.begin(verb, step));
        ran = Some(failpoint::around(verb.failpoint("sandbox", step), &id, work).await);
        metrics::record(|metrics| metrics.step(verb.name(), step.name(), began.elapsed()));
    }
    let step = Some((verb, step));
    match ran {
        Some(result) => Work::Sandbox(Finished { state, step, result }),
        None => Work::EmptySandboxStep(Finished { state, step, result: Ok(()) }),
    }
}

/// Settles what the create's callers will be told, while the timeline still ends with the step that was running.
fn abort_create(sandbox: &Sandbox, runner: &mut SandboxRunner, cause: Cause) {
    let pod = sandbox.name();
    let during = sandbox.read(|snapshot| snapshot.timeline.latest_action());
    let error = match (cause, runner.error.take()) {
        (Cause::StepFailed, Some(error)) => error.within(format!("sandbox {pod} failed during {during}")),
        (Cause::Shutdown, _) => format_err!(Unavailable, "sandbox {pod} aborted during {during}: {cause}"),
        _ => format_err!(Aborted, "sandbox {pod} aborted during {during}: {cause}"),
    };
    warn!("{error}");
    metrics::record(|metrics| metrics.abort(cause.name()));
    runner.status.send_modify(|snapshot| snapshot.timeline.create_error = Some(error));
}

fn outcome(sandbox: &Sandbox, runner: &SandboxRunner, reply: Reply) -> Result<Outcome> {
    match reply {
        Reply::Done => Ok(Outcome::Done(sandbox.id.clone())),
        Reply::TooLate | Reply::AlreadyStarted => Ok(Outcome::TooLate),
        Reply::Failed => match sandbox.read(|snapshot| snapshot.timeline.create_error.clone()) {
            Some(error) => Err(runner.with_teardown_error(with_deferred_del(sandbox, error))),
            None => Err(runner.error.clone().unwrap_or_else(|| sandbox.not_ready())),
        },
        Reply::TeardownFailed => {
            let why = runner.teardown_error().map(|error| error.message).unwrap_or_default();
            Err(format_err!(Other, "sandbox {} is not released yet, and is being retried: {why}", sandbox.name()))
        }
    }
}

fn with_deferred_del(sandbox: &Sandbox, error: Error) -> Error {
    sandbox.read(|snapshot| match snapshot.cni.del_error().filter(|_| snapshot.cni.deferred.is_some()) {
        Some(del) => Error::new(error.kind, format!("{error}; undoing it failed too, and its DEL is deferred: {del}")),
        None => error,
    })
}
