//! A registered plugin, as the steps see it: a queue of events, which its session delivers one at a time.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::api::{ContainerAdjustment, Event, EventRequest, PluginInstance};
use super::updates::Update;
use crate::base::error::Result;

/// A plugin that has this many events waiting is dropped.
pub const BACKLOG: usize = 4096;

pub struct Plugin {
    pub instance: PluginInstance,
    subscriptions: i32,
    queue: mpsc::Sender<Job>,
    /// Ends its session.
    pub is_overrun: CancellationToken,
}

pub struct Job {
    pub event: Event,
    pub about: Arc<EventRequest>,
    /// If the event's request is not `about` itself.
    pub payload: Option<Vec<u8>>,
    /// Such an event is not sent once its asker has gone.
    pub is_question: bool,
    pub reply: oneshot::Sender<Result<Reply>>,
}

#[derive(Default)]
pub struct Reply {
    pub adjustment: ContainerAdjustment,
    pub updates: Vec<Update>,
    /// The updates in an answer to StopContainer are begun at once, since nobody may be waiting for that.
    pub updating: Option<BoxFuture<'static, ()>>,
}

impl Plugin {
    pub fn new(instance: PluginInstance, subscriptions: i32) -> (Arc<Self>, mpsc::Receiver<Job>) {
        let (queue, jobs) = mpsc::channel(BACKLOG);
        (Arc::new(Self { instance, subscriptions, queue, is_overrun: CancellationToken::new() }), jobs)
    }

    pub fn wants(&self, event: Event) -> bool {
        self.subscriptions & event.bit() != 0
    }

    /// Queues the event at once. The future gives the plugin's answer, or `None` if the plugin was dropped first.
    pub fn send(
        &self,
        event: Event,
        about: &Arc<EventRequest>,
        payload: Option<Vec<u8>>,
        is_question: bool,
    ) -> impl Future<Output = Option<Result<Reply>>> + use<> {
        let (reply, answer) = oneshot::channel();
        // The session sees every event, so that it knows which pods and containers exist.
        let is_wanted = self.wants(event);
        let job = Job { event, about: about.clone(), payload, is_question: is_question && is_wanted, reply };
        let is_queued = self.queue.try_send(job).inspect_err(|_| self.is_overrun.cancel()).is_ok();
        async move { if is_wanted || !is_queued { answer.await.ok() } else { Some(Ok(Reply::default())) } }
    }
}

impl PluginInstance {
    /// With its index or without.
    pub fn is_called(&self, name: &str) -> bool {
        name == self.name || name == self.to_string()
    }
}

impl fmt::Display for PluginInstance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.index, self.name)
    }
}

impl fmt::Display for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instance.fmt(f)
    }
}
