//! The owner's loop: messages, finished work and deadlines all become events for the machine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, Span};

use super::runner::{Finished, Runner, has_passed};
use crate::base::error::Result;
use crate::base::id::Id;
use crate::container::{self, Container};
use crate::lifecycle::{CallerId, Event, Machine, Phase, Request};
use crate::node::Node;
use crate::pod::index::Index;
use crate::pod::machine::{ContainerStep, PodMachine, SandboxStep};
use crate::pod::mailbox::{Call, Message, Outcome};
use crate::pod::sandbox::{self, Sandbox};

/// How often the parent cgroup is looked for while a step of the create is slow.
const PARENT_CHECK: Duration = Duration::from_millis(250);

pub(super) type SandboxRunner = Runner<sandbox::State, SandboxStep, sandbox::Snapshot>;
pub(super) type ContainerRunner = Runner<container::State, ContainerStep, container::Status>;

pub struct Owner {
    pub(super) node: Arc<Node>,
    pub(super) index: Arc<Index>,
    pub(super) machine: PodMachine<Id>,
    pub(super) sandbox: Option<(Arc<Sandbox>, SandboxRunner)>,
    pub(super) containers: BTreeMap<Id, (Arc<Container>, Box<ContainerRunner>)>,
    pub(super) callers: BTreeMap<CallerId, (Call, oneshot::Sender<Result<Outcome>>)>,
    /// Steps, resizes, stop signals, waits for an exit, and the retries of a deferred CNI DEL.
    pub(super) work: FuturesUnordered<BoxFuture<'static, Work>>,
}

/// What a piece of work has ended with.
pub(super) enum Work {
    Sandbox(Finished<sandbox::State, SandboxStep>),
    /// A step with nothing to do. No time has passed, so the parent cgroup need not be looked for again.
    EmptySandboxStep(Finished<sandbox::State, SandboxStep>),
    Container(Finished<container::State, ContainerStep>),
    InitExited,
    DeferredDel,
    ContainerExited(Id, container::Exited),
    Nothing,
}

impl Owner {
    pub fn new(node: &Arc<Node>, index: &Arc<Index>, sandbox: Option<(sandbox::State, Machine<SandboxStep>)>) -> Self {
        let (state, machine) = sandbox.unzip();
        let owner = Self {
            node: node.clone(),
            index: index.clone(),
            machine: PodMachine { sandbox: machine, containers: BTreeMap::new() },
            sandbox: state.map(|state| (state.sandbox.clone(), Runner::new(state.snapshot.clone(), state))),
            containers: BTreeMap::new(),
            callers: BTreeMap::new(),
            work: FuturesUnordered::new(),
        };
        owner.publish_sandbox();
        owner
    }

    pub fn spawn(self, messages: mpsc::UnboundedReceiver<Message>) {
        let span = self.sandbox.as_ref().map_or_else(Span::none, |(sandbox, _)| sandbox.span.clone());
        tokio::spawn(self.run(messages).instrument(span));
    }

    async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        let first = self.machine.sandbox.as_mut().map(Machine::take_effects).unwrap_or_default();
        self.carry_out_for_sandbox(first);
        while !self.machine.is_gone() {
            let deadline = OptionFuture::from(self.next_deadline().map(sleep_until));
            tokio::select! {
                // A stop that has arrived counts before a result that arrived with it.
                biased;
                Some(message) = messages.recv() => self.receive(message),
                Some(work) = self.work.next() => self.finish(work),
                Some(()) = deadline => self.pass_deadlines(),
                else => break,
            }
        }
        // Dropping the receiver can miss a message that is being sent, and its caller would wait for ever.
        messages.close();
        while messages.recv().await.is_some() {}
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Call(caller, call, reply) => {
                let call = match call {
                    Call::CreateContainer(new) => match self.admit_container(*new) {
                        Ok(Outcome::Done(id)) => Call::Container(id, Request::Create),
                        refusal => return drop(reply.send(refusal)),
                    },
                    call => call,
                };
                let (container, request) = addressee(&call);
                self.callers.insert(caller, (call, reply));
                self.feed(container, Event::Requested(caller, request));
            }
            Message::CallerLeft(caller) => {
                if let Some((call, _)) = self.callers.remove(&caller) {
                    self.feed(addressee(&call).0, Event::CallerLeft(caller));
                }
            }
            Message::AbortCall(caller, cause) => {
                if let Some((call, _)) = self.callers.get(&caller) {
                    self.feed(addressee(call).0, Event::Abort(cause));
                }
            }
            Message::Abort(cause) => self.feed_sandbox(Event::Abort(cause)),
        }
    }

    fn feed(&mut self, container: Option<Id>, event: Event) {
        match container {
            Some(id) => self.feed_container(&id, event),
            None => self.feed_sandbox(event),
        }
    }

    fn finish(&mut self, work: Work) {
        match work {
            Work::Sandbox(finished) => {
                self.check_parent();
                self.finish_for_sandbox(finished);
            }
            Work::EmptySandboxStep(finished) => self.finish_for_sandbox(finished),
            Work::Container(finished) => self.finish_for_container(finished),
            Work::DeferredDel => self.feed_sandbox(Event::DeferredDone),
            Work::InitExited => self.feed_sandbox(Event::Exited),
            Work::ContainerExited(id, exited) => self.container_exited(&id, exited),
            Work::Nothing => {}
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        let parent_check = (self.machine.phase() == Phase::Creating).then(|| Instant::now() + PARENT_CHECK);
        let of_sandbox = self.sandbox.iter().filter_map(|(_, runner)| runner.next_deadline());
        let of_containers = self.containers.values().filter_map(|(_, runner)| runner.next_deadline());
        of_sandbox.chain(of_containers).chain(parent_check).min()
    }

    fn pass_deadlines(&mut self) {
        self.check_parent();
        let mut due = Vec::new();
        if self.sandbox.as_mut().is_some_and(|(_, runner)| has_passed(&mut runner.retry_at)) {
            due.push((None, Event::RetryDue));
        }
        for (id, (_, runner)) in &mut self.containers {
            due.extend(has_passed(&mut runner.retry_at).then(|| (Some(id.clone()), Event::RetryDue)));
            due.extend(has_passed(&mut runner.kill_at).then(|| (Some(id.clone()), Event::GracePeriodOver)));
        }
        due.into_iter().for_each(|(container, event)| self.feed(container, event));
    }
}

/// The container that a call is for, if it is not for the sandbox, and what it asks of the machine.
fn addressee(call: &Call) -> (Option<Id>, Request) {
    match call {
        Call::Sandbox(request) => (None, *request),
        Call::ResizeSandbox(_) => (None, Request::Resize),
        Call::CreateContainer(new) => (Some(new.id.clone()), Request::Create),
        Call::Container(id, request) => (Some(id.clone()), *request),
        Call::ResizeContainer(id, _) => (Some(id.clone()), Request::Resize),
    }
}
