//! How requests reach a pod's owner task. A request only waits: dropping it cuts no step short.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::base::api::LinuxContainerResources;
use crate::base::error::Result;
use crate::base::id::Id;
use crate::container::{NewContainer, Resize};
use crate::lifecycle::{CallerId, Cause, Request};

pub enum Call {
    Sandbox(Request),
    ResizeSandbox(Box<PodSize>),
    CreateContainer(Box<NewContainer>),
    Container(Id, Request),
    ResizeContainer(Id, Box<Resize>),
}

impl Call {
    /// `None` if it is for the sandbox.
    pub fn container(&self) -> Option<Id> {
        match self {
            Self::Sandbox(_) | Self::ResizeSandbox(_) => None,
            Self::CreateContainer(new) => Some(new.id.clone()),
            Self::Container(id, _) | Self::ResizeContainer(id, _) => Some(id.clone()),
        }
    }

    /// What it asks of the machine.
    pub fn request(&self) -> Request {
        match self {
            Self::Sandbox(request) | Self::Container(_, request) => *request,
            Self::ResizeSandbox(_) | Self::ResizeContainer(..) => Request::Resize,
            Self::CreateContainer(_) => Request::Create,
        }
    }
}

/// The pod's size, as kubelet last told it. kubelet itself sets it on the pod's cgroup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodSize {
    pub overhead: Option<LinuxContainerResources>,
    pub resources: Option<LinuxContainerResources>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// With the id of the sandbox or the container.
    Done(Id),
    /// It had been stopped or removed first. For a stop or a removal, that is success.
    TooLate,
}

pub enum Message {
    Call(CallerId, Call, oneshot::Sender<Result<Outcome>>),
    CallerLeft(CallerId),
    /// Ends the create or the start that this caller waits for.
    AbortCall(CallerId, Cause),
    /// Rolls the sandbox back, if it is still being created.
    Abort(Cause),
}

#[derive(Clone)]
pub struct Mailbox(mpsc::UnboundedSender<Message>);

impl Mailbox {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Sends the call at once. Dropping the future tells the owner that the caller has left.
    pub fn call(&self, call: Call) -> impl Future<Output = Result<Outcome>> + Send + use<> {
        self.call_until(call, std::future::pending())
    }

    /// The same, but if `unwanted` resolves first, the call is aborted. Its outcome still comes after the teardown.
    pub fn call_until<F>(&self, call: Call, unwanted: F) -> impl Future<Output = Result<Outcome>> + Send + use<F>
    where
        F: Future<Output = Cause> + Send,
    {
        static CALLERS: AtomicU64 = AtomicU64::new(0);
        let caller = CallerId(CALLERS.fetch_add(1, Ordering::Relaxed));
        let (reply, mut outcome) = oneshot::channel();
        let _ = self.0.send(Message::Call(caller, call, reply));
        let waiting = Waiting { caller, mailbox: self.clone() };
        async move {
            let waiting = waiting;
            let outcome = tokio::select! {
                outcome = &mut outcome => outcome,
                cause = unwanted => {
                    let _ = waiting.mailbox.0.send(Message::AbortCall(caller, cause));
                    outcome.await
                }
            };
            // The owner ends only when its pod is gone.
            outcome.unwrap_or(Ok(Outcome::TooLate))
        }
    }

    pub fn abort(&self, cause: Cause) {
        let _ = self.0.send(Message::Abort(cause));
    }
}

struct Waiting {
    caller: CallerId,
    mailbox: Mailbox,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.mailbox.0.send(Message::CallerLeft(self.caller));
    }
}
