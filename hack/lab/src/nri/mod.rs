//! An NRI plugin for any runtime. Each method is a gate, and an answer given there is the plugin's error.

mod beliefs;
mod session;
pub mod wire;

#[allow(clippy::all)]
pub mod api {
    tonic::include_proto!("nri.pkg.api.v1alpha1");
}

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use self::api::{ContainerUpdate, ContainerUpdates, Request, Response};
pub use self::beliefs::Beliefs;
use self::session::Session;
use crate::gate::Gates;
use crate::wait::{bounded, eventually};

pub const SOCKET: &str = "/var/run/nri/nri.sock";
/// In the order of their numbers, from 1.
const EVENTS: [&str; 14] = [
    "RunPodSandbox",
    "StopPodSandbox",
    "RemovePodSandbox",
    "CreateContainer",
    "PostCreateContainer",
    "StartContainer",
    "PostStartContainer",
    "UpdateContainer",
    "PostUpdateContainer",
    "StopContainer",
    "RemoveContainer",
    "UpdatePodSandbox",
    "PostUpdatePodSandbox",
    "ValidateContainerAdjustment",
];
const VALIDATES: i32 = 1 << 13;

#[derive(Clone)]
pub struct Options {
    name: String,
    events: i32,
    is_old: bool,
    reconnects: bool,
}

/// `INDEX-NAME`. It hears every event, but does not validate.
pub fn plugin(name: &str) -> Options {
    Options { name: name.into(), events: VALIDATES - 1, is_old: false, reconnects: false }
}

impl Options {
    pub fn validating(self) -> Self {
        Self { events: VALIDATES, ..self }
    }

    /// As one from before NRI 0.12, which has `StateChange` for most events.
    pub fn old(self) -> Self {
        Self { is_old: true, ..self }
    }

    pub fn reconnecting(self) -> Self {
        Self { reconnects: true, ..self }
    }

    /// It keeps trying until the socket is there.
    pub fn spawn(self) -> Plugin {
        let session = Session { options: self, gates: Gates::new(String::new()), state: Arc::default() };
        let own = session.clone();
        let task = tokio::spawn(async move {
            loop {
                let _ = own.run().await;
                if own.state.lock().unwrap().disconnect() && !own.options.reconnects {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        });
        Plugin { session, task }
    }

    pub async fn start(self) -> Result<Plugin> {
        let plugin = self.spawn();
        plugin.synchronized().await.map(|()| plugin)
    }
}

#[derive(Default)]
struct State {
    output: Option<mpsc::UnboundedSender<Vec<u8>>>,
    is_synchronized: bool,
    is_busy: bool,
    calls: HashMap<u32, oneshot::Sender<Response>>,
    calls_made: u32,
    /// By method.
    answers: HashMap<String, Vec<u8>>,
    requests: Vec<(String, Vec<u8>)>,
    beliefs: Beliefs,
}

impl State {
    fn call(&mut self, method: &str, request: impl Message) -> oneshot::Receiver<Response> {
        let (service, id) = ("nri.pkg.api.v1alpha1.Runtime".into(), 2 * self.calls_made + 1);
        let request = Request { service, method: method.into(), payload: request.encode_to_vec(), timeout_nanos: 0 };
        let (call, response) = oneshot::channel();
        self.calls_made += 1;
        if self.output.as_ref().is_some_and(|output| output.send(wire::message(wire::CALLING, id, &request)).is_ok()) {
            self.calls.insert(id, call);
        }
        response
    }

    /// Says whether it was connected.
    fn disconnect(&mut self) -> bool {
        self.calls.clear();
        self.is_synchronized = false;
        self.output.take().is_some()
    }
}

/// It derefs to its gates, and leaves when it is dropped.
pub struct Plugin {
    session: Session,
    task: JoinHandle<()>,
}

impl Deref for Plugin {
    type Target = Gates;

    fn deref(&self) -> &Gates {
        &self.session.gates
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Plugin {
    fn state(&self) -> MutexGuard<'_, State> {
        self.session.state.lock().unwrap()
    }

    pub fn is_synchronized(&self) -> bool {
        self.state().is_synchronized
    }

    pub async fn synchronized(&self) -> Result<()> {
        eventually(async || self.is_synchronized().then_some(()).context("the plugin has had no Synchronize")).await
    }

    /// For one that does not reconnect.
    pub async fn dropped(&self) -> Result<()> {
        eventually(async || self.task.is_finished().then_some(()).context("the plugin is still connected")).await
    }

    /// Answers every later call of `method` with this.
    pub fn answer(&self, method: &str, answer: impl Message) {
        self.state().answers.insert(method.into(), answer.encode_to_vec());
    }

    /// The methods that were called for a pod or a container, in order.
    pub fn heard_of(&self, id: &str) -> Vec<String> {
        self.events().into_iter().filter(|event| event.subject == id).map(|event| event.point).collect()
    }

    pub fn latest<M: Message + Default>(&self, method: &str) -> Result<M> {
        let state = self.state();
        let (_, payload) =
            state.requests.iter().rfind(|(name, _)| name == method).with_context(|| format!("no {method}"))?;
        Ok(M::decode(&**payload)?)
    }

    pub fn beliefs(&self) -> Beliefs {
        self.state().beliefs.clone()
    }

    /// Waits until it has heard of the stop and the removal of all that it was told of, and each in its turn.
    pub async fn knows_of_nothing(&self) -> Result<()> {
        eventually(async || {
            let Beliefs { running, stopped, .. } = self.beliefs();
            ensure!(running.is_empty() && stopped.is_empty(), "the plugin still believes in {running:?} {stopped:?}");
            Ok(())
        })
        .await?;
        let faults = self.beliefs().faults;
        ensure!(faults.is_empty(), "{faults:?}");
        Ok(())
    }

    /// Asks at once. The future gives the ids of the containers whose update has failed.
    pub fn update(&self, updates: Vec<ContainerUpdate>) -> impl Future<Output = Result<Vec<String>>> + use<> {
        let response = self.state().call("UpdateContainers", ContainerUpdates { updates, evictions: Vec::new() });
        async move {
            let Response { status, payload } = bounded("UpdateContainers", response).await??;
            ensure!(status.as_ref().is_none_or(|status| status.code == 0), "{status:?}");
            Ok(ContainerUpdates::decode(&*payload)?.updates.into_iter().map(|update| update.container_id).collect())
        }
    }

    pub fn send_raw(&self, bytes: Vec<u8>) -> Result<()> {
        Ok(self.state().output.as_ref().context("the plugin is not connected")?.send(bytes)?)
    }
}
