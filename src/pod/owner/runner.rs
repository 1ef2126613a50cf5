//! Carries out the effects of one machine, whether it is the sandbox's or a container's.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, warn};

use crate::base::error::{Error, Result};
use crate::base::failpoint;
use crate::base::id::Id;
use crate::base::retry::back_off;
use crate::format_err;
use crate::lifecycle::{CallerId, Effect, Event, Reply, Request, Step, Timeline, Verb};
use crate::pod::changes::Sent;
use crate::pod::mailbox::{Call, Outcome};

/// The state of a sandbox or a container, with all in which the two differ for their [`Runner`].
pub trait Owned: Send + Sized + 'static {
    type Step: Step + Send;
    /// What everyone else has of it.
    type Handle: Send + Sync;
    /// What everyone else reads of it.
    type Status;
    /// What a resize asks for.
    type Size: Send;
    type Exit: Send;
    const NOUN: &str;

    fn parts(handle: &Self::Handle) -> Parts<'_>;

    /// `None` if there is nothing to do.
    fn work(&mut self, verb: Verb, step: Self::Step) -> Option<BoxFuture<'_, Result<()>>>;

    fn size_in(call: &Call) -> Option<Self::Size>;

    fn resize(&mut self, size: Self::Size) -> BoxFuture<'_, Result<()>>;

    fn watch_exit(&mut self) -> Option<BoxFuture<'static, Self::Exit>>;

    /// What the caller of a create, a start or a resize is told. `error` is absent if no step has failed.
    fn explain_failure(handle: &Self::Handle, request: Request, error: Option<Error>) -> Error;

    fn send_stop_signal(_handle: &Arc<Self::Handle>) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// Whether the release of this step, which has just succeeded, has left work for [`Self::run_deferred`].
    fn has_deferred(&self, _step: Self::Step) -> bool {
        false
    }

    fn run_deferred(&mut self) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// When a teardown that has failed must be tried again at the latest.
    fn retry_by(&self) -> Option<std::time::Instant> {
        None
    }
}

/// What the handles of sandboxes and containers have in common.
pub struct Parts<'a> {
    pub id: &'a Id,
    pub name: String,
    pub span: &'a Span,
    pub token: &'a CancellationToken,
    pub timeline: &'a Timeline,
}

/// What a piece of work has ended with.
pub enum Finished<S: Owned> {
    /// It gives the state back. A resize has no step.
    Step {
        state: Box<S>,
        step: Option<(Verb, S::Step)>,
        result: Result<()>,
    },
    Exited(S::Exit),
    DeferredDone,
    StopSignal,
}

/// Those who wait for an answer.
pub type Callers = BTreeMap<CallerId, (Call, oneshot::Sender<Result<Outcome>>)>;

pub struct Runner<S: Owned> {
    pub handle: Arc<S::Handle>,
    pub status: watch::Sender<S::Status>,
    /// Absent while a step or a resize has it. The machine runs only one of those at a time.
    pub state: Option<Box<S>>,
    /// Why the latest create, start or resize has failed.
    pub error: Option<Error>,
    /// Why each step that is still held could not be released.
    release_errors: BTreeMap<S::Step, Error>,
    pub failed_passes: u32,
    pub retry_at: Option<Instant>,
    /// The end of the shortest grace period.
    kill_at: Option<Instant>,
    pub sent: Sent,
}

impl<S: Owned> Runner<S> {
    pub fn new(handle: Arc<S::Handle>, status: watch::Sender<S::Status>, state: S) -> Self {
        Self {
            handle,
            status,
            state: Some(Box::new(state)),
            error: None,
            release_errors: BTreeMap::new(),
            failed_passes: 0,
            retry_at: None,
            kill_at: None,
            sent: Sent::default(),
        }
    }

    /// Carries out all effects but the replies, and returns the work that they begin.
    pub fn carry_out(
        &mut self,
        effects: &[Effect<S::Step>],
        callers: &Callers,
    ) -> Vec<BoxFuture<'static, Finished<S>>> {
        let span = S::parts(&self.handle).span.clone();
        let work = effects.iter().filter_map(|effect| span.in_scope(|| self.carry_out_one(*effect, callers)));
        work.map(|work| work.instrument(span.clone()).boxed()).collect()
    }

    fn carry_out_one(&mut self, effect: Effect<S::Step>, callers: &Callers) -> Option<BoxFuture<'static, Finished<S>>> {
        match effect {
            Effect::Run(verb, step) => {
                return Some(run_step(self.handle.clone(), self.lend_state(), verb, step).boxed());
            }
            Effect::Resize(caller) => {
                let size = callers.get(&caller).and_then(|(call, _)| S::size_in(call));
                let size = size.expect("the machine runs a resize only for a caller that waits for it");
                let mut state = self.lend_state();
                return Some(Box::pin(async move {
                    let result = state.resize(size).await;
                    Finished::Step { state, step: None, result }
                }));
            }
            Effect::WatchExit => return Some(self.state.as_mut()?.watch_exit()?.map(Finished::Exited).boxed()),
            Effect::RunDeferred => {
                return Some(self.state.as_mut()?.run_deferred()?.map(|()| Finished::DeferredDone).boxed());
            }
            Effect::SendStopSignal => {
                return Some(S::send_stop_signal(&self.handle)?.map(|()| Finished::StopSignal).boxed());
            }
            Effect::StartGracePeriod(grace) => {
                self.kill_at = Instant::now().checked_add(grace).into_iter().chain(self.kill_at).min();
            }
            Effect::RetryLater => self.retry_later(),
            Effect::Cancel(_) => {
                S::parts(&self.handle).token.cancel();
                self.kill_at = None;
            }
            Effect::Reply(..) => {}
        }
        None
    }

    fn lend_state(&mut self) -> Box<S> {
        self.retry_at = None;
        self.state.take().expect("the machine runs one step at a time")
    }

    fn retry_later(&mut self) {
        self.failed_passes += 1;
        let pause = back_off(self.failed_passes);
        let latest = self.state.as_ref().and_then(|state| state.retry_by()).map(Instant::from_std);
        self.retry_at = latest.into_iter().chain([Instant::now() + pause]).min();
        let why = self.teardown_error().map(|error| error.message).unwrap_or_default();
        warn!("the {}'s teardown failed, and will be retried within {pause:?}: {why}", S::NOUN);
    }

    /// Takes the state back, and returns the event for the machine. `on_exit` hears of an exit first.
    pub fn finish(&mut self, finished: Finished<S>, on_exit: impl FnOnce(&Self, S::Exit)) -> Option<Event> {
        let (state, step, result) = match finished {
            Finished::Step { state, step, result } => (self.state.insert(state), step, result),
            Finished::Exited(exit) => {
                on_exit(self, exit);
                return Some(Event::Exited);
            }
            Finished::DeferredDone => return Some(Event::DeferredDone),
            Finished::StopSignal => return None,
        };
        let ok = result.is_ok();
        let is_deferred = ok && step.is_some_and(|(verb, step)| verb == Verb::Release && state.has_deferred(step));
        match (step, result) {
            (Some((Verb::Release, step)), Ok(())) => drop(self.release_errors.remove(&step)),
            (Some((Verb::Release, step)), Err(error)) => drop(self.release_errors.insert(step, error)),
            (_, result) => self.error = result.err(),
        }
        Some(if is_deferred { Event::Deferred } else { Event::Done { ok } })
    }

    /// Carries out the replies. That comes last, so that readers see a state before any caller is told of it.
    pub fn reply(&self, effects: &[Effect<S::Step>], callers: &mut Callers) {
        for effect in effects {
            if let Effect::Reply(caller, reply) = effect
                && let Some((call, waiting)) = callers.remove(caller)
            {
                let _ = waiting.send(self.outcome(call.request(), *reply));
            }
        }
    }

    fn outcome(&self, request: Request, reply: Reply) -> Result<Outcome> {
        let (noun, Parts { id, name, .. }) = (S::NOUN, S::parts(&self.handle));
        match reply {
            Reply::Done => Ok(Outcome::Done(id.clone())),
            Reply::TooLate => Ok(Outcome::TooLate),
            Reply::AlreadyStarted => Err(format_err!(Precondition, "{noun} {name} has been started already")),
            Reply::Failed => {
                let error = S::explain_failure(&self.handle, request, self.error.clone());
                let Some(undo) = self.teardown_error().filter(|_| request == Request::Create) else {
                    return Err(error);
                };
                Err(Error::new(error.kind, format!("{error}; undoing it failed too, and is being retried: {undo}")))
            }
            // Never with the cause's own kind: kubelet takes `NotFound` for success.
            Reply::TeardownFailed => {
                let why = self.teardown_error().map(|error| error.message).unwrap_or_default();
                Err(format_err!(Other, "{noun} {name} is not released yet, and is being retried: {why}"))
            }
        }
    }

    /// Why the teardown is not through, if a release has failed.
    pub fn teardown_error(&self) -> Option<Error> {
        let errors = self.release_errors.values().rev().cloned();
        errors.reduce(|all, next| Error::new(all.kind, format!("{all}; {next}")))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.retry_at.into_iter().chain(self.kill_at).min()
    }

    /// Clears each deadline that has passed, and returns its event.
    pub fn take_due_events(&mut self) -> impl Iterator<Item = Event> + use<S> {
        let take = |deadline: &mut Option<Instant>, event| deadline.take_if(|at| *at <= Instant::now()).map(|_| event);
        take(&mut self.retry_at, Event::RetryDue).into_iter().chain(take(&mut self.kill_at, Event::GracePeriodOver))
    }
}

async fn run_step<S: Owned>(handle: Arc<S::Handle>, mut state: Box<S>, verb: Verb, step: S::Step) -> Finished<S> {
    let Parts { id, timeline, .. } = S::parts(&handle);
    let mut result = Ok(());
    if let Some(work) = state.work(verb, step) {
        timeline.begin(step.action(verb));
        result = failpoint::around(verb.failpoint(S::NOUN, step), id, work).await;
        timeline.end(result.as_ref().err());
    }
    Finished::Step { state, step: Some((verb, step)), result }
}
