//! The owner's loop: messages, finished work and deadlines all become events for the machine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::runner::{Callers, Finished, Runner};
use crate::base::id::Id;
use crate::container;
use crate::lifecycle::{Event, Machine, Phase, Request};
use crate::pod::index::Index;
use crate::pod::machine::{PodMachine, SandboxStep};
use crate::pod::mailbox::{Call, Message, Outcome};
use crate::pod::sandbox;

/// How often the parent cgroup is looked for while a step of the create is slow.
const PARENT_CHECK: Duration = Duration::from_millis(250);

pub struct Owner {
    pub(super) index: Arc<Index>,
    pub(super) machine: PodMachine<Id>,
    pub(super) sandbox: Runner<sandbox::SandboxResources>,
    pub(super) containers: BTreeMap<Id, Box<Runner<container::ContainerResources>>>,
    pub(super) callers: Callers,
    /// Steps, resizes, stop signals, waits for an exit, and the retries of a deferred CNI DEL.
    pub(super) work: FuturesUnordered<BoxFuture<'static, Work>>,
}

pub(super) enum Work {
    Sandbox(Finished<sandbox::SandboxResources>),
    Container(Id, Finished<container::ContainerResources>),
}

impl Owner {
    pub fn new(index: &Arc<Index>, state: sandbox::SandboxResources, machine: Machine<SandboxStep>) -> Self {
        let owner = Self {
            index: index.clone(),
            machine: PodMachine { sandbox: machine, containers: BTreeMap::new() },
            sandbox: Runner::new(state.sandbox.clone(), state.snapshot.clone(), state),
            containers: BTreeMap::new(),
            callers: BTreeMap::new(),
            work: FuturesUnordered::new(),
        };
        owner.publish_sandbox();
        owner
    }

    pub fn spawn(self, messages: mpsc::UnboundedReceiver<Message>) {
        let span = self.sandbox.handle.span.clone();
        tokio::spawn(self.run(messages).instrument(span));
    }

    async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        let first = self.machine.sandbox.take_effects();
        self.carry_out_for_sandbox(&first);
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
                let (container, request) = (call.container(), call.request());
                self.callers.insert(caller, (call, reply));
                self.feed(container, Event::Requested(caller, request));
            }
            Message::CallerLeft(caller) => {
                if let Some((call, _)) = self.callers.remove(&caller) {
                    self.feed(call.container(), Event::CallerLeft(caller));
                }
            }
            Message::AbortCall(caller, cause) => {
                if let Some((call, _)) = self.callers.get(&caller) {
                    self.feed(call.container(), Event::Abort(cause));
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
        let (container, event) = match work {
            Work::Sandbox(finished) => {
                self.check_parent();
                (None, self.sandbox.finish(finished, |_, ()| {}))
            }
            Work::Container(id, finished) => {
                let Some(runner) = self.containers.get_mut(&id) else { return };
                let publish = |runner: &Runner<container::ContainerResources>, exit: container::Exited| {
                    runner.handle.span.in_scope(|| exit.publish(&runner.status));
                };
                (Some(id), runner.finish(finished, publish))
            }
        };
        if let Some(event) = event {
            self.feed(container, event);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        let parent_check = (self.machine.phase() == Phase::Creating).then(|| Instant::now() + PARENT_CHECK);
        let of_containers = self.containers.values().filter_map(|runner| runner.next_deadline());
        of_containers.chain(self.sandbox.next_deadline()).chain(parent_check).min()
    }

    fn pass_deadlines(&mut self) {
        self.check_parent();
        let mut due = Vec::from_iter(self.sandbox.take_due_events().map(|event| (None, event)));
        for (id, runner) in &mut self.containers {
            due.extend(runner.take_due_events().map(|event| (Some(id.clone()), event)));
        }
        due.into_iter().for_each(|(container, event)| self.feed(container, event));
    }
}
