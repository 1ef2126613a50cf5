//! One plugin's task, from its connection until it is dropped.
//!
//! It keeps the promise to that plugin: of each pod and container that the plugin has been told of, it hears the stop
//! and then the removal, each once. It hears nothing of any other.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::FutureExt;
use prost::Message;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tonic::Code;
use tracing::{debug, info, warn};

use super::api::*;
use super::connection::{Answer, Connection, DISCONNECTED, RUNTIME_SERVICE, decode, status};
use super::plugin::{BACKLOG, Job, Plugin, Reply};
use super::{Description, Nri, Subject, handshake};
use crate::base::error::Result;
use crate::host::blocking;
use crate::{bail, format_err};

/// Further requests of a plugin's own are refused while this many wait.
const WAITING_REQUESTS: usize = 32;
const NO_EVICTIONS: &str = "belay evicts no container for a plugin";

/// What the plugin has last been told of a pod or a container.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    Created,
    Started,
    Stopped,
}

struct Session<'a> {
    nri: &'a Nri,
    connection: &'a Connection,
    plugin: &'a Plugin,
    told: HashMap<String, Told>,
    /// The bits of the events that it hears through `StateChange`.
    state_changes: i32,
    /// Whether it has yet to answer a call.
    is_busy: &'a mut bool,
}

pub async fn run(nri: Arc<Nri>, socket: UnixStream) {
    let (reader, writer) = socket.into_split();
    let connection = Connection::new(writer, nri.settings.request_timeout);
    let (to_requests, mut requests) = mpsc::channel(WAITING_REQUESTS);
    let (mut instance, mut is_busy) = (None, true);
    let serve = async {
        let registered = handshake::register(&connection, &mut requests, &nri.settings).await?;
        instance = Some(registered.clone());
        let (plugin, jobs) = Plugin::new(registered, handshake::configure(&connection, &nri.settings).await?);
        let (_member, subjects) = nri.join(&plugin);
        let (nri, connection, plugin, is_busy) = (&*nri, &connection, &*plugin, &mut is_busy);
        let session = Session { nri, connection, plugin, told: HashMap::new(), state_changes: 0, is_busy };
        tokio::select! {
            ended = session.deliver(subjects, jobs) => ended,
            ended = answer_requests(nri, connection, plugin, requests) => ended,
            () = plugin.is_overrun.cancelled() => bail!(Exhausted, "it has fallen {BACKLOG} events behind"),
        }
    };
    let Err(error) = tokio::select! {
        // An answer that came just before the end of the connection counts.
        biased;
        ended = serve => ended,
        ended = connection.read(reader, to_requests).then(|ended| tokio::task::yield_now().map(|()| ended)) => ended,
    };
    match instance {
        Some(instance) if error.kind == DISCONNECTED && !is_busy => info!("the NRI plugin {instance} has left"),
        Some(instance) => nri.report_dropped(&instance, &error),
        None if error.kind == DISCONNECTED => debug!("a client left the NRI socket without registering"),
        None => warn!("an NRI plugin was refused: {error}"),
    }
}

impl Session<'_> {
    async fn deliver(mut self, subjects: Vec<Arc<dyn Subject>>, mut jobs: mpsc::Receiver<Job>) -> Result<Infallible> {
        self.synchronize(subjects).await?;
        info!("the NRI plugin {} has registered", self.plugin);
        loop {
            *self.is_busy = false;
            let Some(Job { event, about, payload, is_question, reply }) = jobs.recv().await else {
                bail!(Other, "belay has closed its queue")
            };
            *self.is_busy = true;
            if !(is_question && reply.is_closed()) {
                let answer = self.tell(event, &about, payload).await?;
                if let (Err(error), false) = (&answer, is_question) {
                    warn!("{event} of {:.13}: {error}", about.subject_id());
                }
                let _ = reply.send(answer);
            }
        }
    }

    /// A container that has exited is left out, which tells of its stop. A pod has no state, so its stop is still due.
    async fn synchronize(&mut self, subjects: Vec<Arc<dyn Subject>>) -> Result<()> {
        let mut all = blocking(move || Ok(Vec::from_iter(subjects.iter().map(|one| one.describe())))).await?;
        all.retain(|description| {
            let (id, told) = match description {
                Description::Pod(pod) => (&pod.id, Told::Created),
                Description::Container(container) => match container.state() {
                    ContainerState::Stopped => (&container.id, Told::Stopped),
                    ContainerState::Running => (&container.id, Told::Started),
                    ContainerState::Created | ContainerState::Unknown => (&container.id, Told::Created),
                },
            };
            self.told.insert(id.clone(), told);
            told != Told::Stopped
        });
        let updates = handshake::synchronize(self.connection, all).await?;
        drop(self.nri.apply_or_log(self.nri.stamp(self.plugin, updates)));
        Ok(())
    }

    /// The inner error is the plugin's answer.
    async fn tell(&mut self, event: Event, about: &EventRequest, payload: Option<Vec<u8>>) -> Result<Result<Reply>> {
        use Event::*;
        let id = about.subject_id();
        let (missed, told) = match (event, self.told.get(id).copied()) {
            (RunPodSandbox | CreateContainer, _) => (None, Some(Told::Created)),
            (RemovePodSandbox | RemoveContainer, Some(Told::Stopped)) => (None, None),
            (_, None | Some(Told::Stopped)) => return Ok(Ok(Reply::default())),
            (RemovePodSandbox, _) => (Some(StopPodSandbox), None),
            (RemoveContainer, _) => (Some(StopContainer), None),
            (StopPodSandbox | StopContainer, _) => (None, Some(Told::Stopped)),
            // It has registered in the middle of the start.
            (PostStartContainer, Some(Told::Created)) => (Some(StartContainer), Some(Told::Started)),
            (StartContainer, _) => (None, Some(Told::Started)),
            (_, told) => (None, told),
        };
        match told {
            Some(told) => self.told.insert(id.into(), told),
            None => self.told.remove(id),
        };
        if let Some(missed) = missed
            && let Err(error) = self.call(missed, about, None).await?
        {
            warn!("{missed} of {id:.13}: {error}");
        }
        self.call(event, about, payload).await
    }

    async fn call(&mut self, event: Event, about: &EventRequest, payload: Option<Vec<u8>>) -> Result<Result<Reply>> {
        if !self.plugin.wants(event) {
            return Ok(Ok(Reply::default()));
        }
        let plugin = self.plugin;
        let failed = |why: &str| Ok(Err(format_err!(Other, "the NRI plugin {plugin} {why:.2000}")));
        let answer = match self.call_own_method_or_state_change(event, about, payload).await? {
            Ok(answer) => answer,
            Err(status) => return failed(&format!("failed: {}", status.message)),
        };
        let (adjustment, updates, evictions) = match event {
            Event::CreateContainer => {
                let CreateContainerResponse { adjustment, updates, evictions } = decode(&answer)?;
                (adjustment, updates, evictions)
            }
            Event::UpdateContainer | Event::StopContainer => {
                let ContainerUpdates { updates, evictions } = decode(&answer)?;
                (None, updates, evictions)
            }
            Event::ValidateContainerAdjustment => match decode(&answer)? {
                ValidationResponse { reject: true, reason } => return failed(&format!("rejected it: {reason}")),
                ValidationResponse { reject: false, .. } => Default::default(),
            },
            _ => Default::default(),
        };
        if !evictions.is_empty() {
            warn!("the NRI plugin {} asked for an eviction, but {NO_EVICTIONS}", self.plugin);
        }
        let updates = self.nri.stamp(self.plugin, updates);
        Ok(Ok(match event {
            Event::StopContainer => Reply { updating: Some(self.nri.apply_or_log(updates)), ..Reply::default() },
            _ => Reply { adjustment: adjustment.unwrap_or_default(), updates, updating: None },
        }))
    }

    async fn call_own_method_or_state_change(
        &mut self,
        event: Event,
        about: &EventRequest,
        payload: Option<Vec<u8>>,
    ) -> Result<Answer> {
        if self.state_changes & event.bit() == 0 {
            let payload = payload.unwrap_or_else(|| about.encode_to_vec());
            match self.connection.call(&event.to_string(), payload).await? {
                Err(status) if status.code == Code::Unimplemented as i32 && event.is_state_change() => {
                    self.state_changes |= event.bit();
                }
                answer => return Ok(answer),
            }
        }
        let EventRequest { pod, container, .. } = about.clone();
        self.connection
            .call("StateChange", StateChangeRequest { event: event as i32, pod, container }.encode_to_vec())
            .await
    }
}

/// One at a time, so that a flood of them has at most one resize waiting for each container.
async fn answer_requests(
    nri: &Nri,
    connection: &Connection,
    plugin: &Plugin,
    mut requests: mpsc::Receiver<(u32, Request)>,
) -> Result<Infallible> {
    while let Some((id, Request { service, method, payload, .. })) = requests.recv().await {
        let answer = match (&*service, &*method) {
            (RUNTIME_SERVICE, "UpdateContainers") => match decode(&payload)? {
                ContainerUpdates { evictions, .. } if !evictions.is_empty() => {
                    Err(status(Code::Unimplemented, NO_EVICTIONS))
                }
                ContainerUpdates { updates, .. } => {
                    let failed = nri.apply(nri.stamp(plugin, updates)).await;
                    Ok(ContainerUpdates { updates: failed, evictions: Vec::new() }.encode_to_vec())
                }
            },
            _ => Err(status(Code::Unimplemented, format!("belay does not serve {method:.100?} here"))),
        };
        connection.reply(id, answer).await?;
    }
    // The reader has ended, and its error is the one to report.
    std::future::pending().await
}
