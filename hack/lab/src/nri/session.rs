//! One connection of a test plugin.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::api::*;
use super::wire::{self, CALLED, Reader};
use super::{EVENTS, Options, State};
use crate::gate::Gates;

const UNKNOWN: i32 = 2;
const UNIMPLEMENTED: i32 = 12;
/// The events that had methods of their own before NRI 0.12.
const OLD_METHODS: [&str; 5] =
    ["CreateContainer", "UpdateContainer", "StopContainer", "UpdatePodSandbox", "ValidateContainerAdjustment"];

#[derive(Clone)]
pub(super) struct Session {
    pub options: Options,
    pub gates: Gates,
    pub state: Arc<Mutex<State>>,
}

impl Session {
    /// Ends with the connection.
    pub async fn run(&self) -> Result<()> {
        let (reader, mut writer) = UnixStream::connect(super::SOCKET).await?.into_split();
        let (output, mut to_write) = mpsc::unbounded_channel::<Vec<u8>>();
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            while let Some(bytes) = to_write.recv().await {
                let _ = writer.write_all(&bytes).await;
            }
        });
        let (index, name) = self.options.name.split_once('-').expect("a plugin's name is INDEX-NAME");
        {
            let mut state = self.state.lock().unwrap();
            (state.output, state.is_busy) = (Some(output.clone()), false);
            drop(state.call("RegisterPlugin", RegisterPluginRequest { name: name.into(), index: index.into() }));
        }
        let mut reader = Reader::new(reader);
        loop {
            let (channel, id, body) = reader.next().await?;
            if channel != CALLED {
                let response = Response::decode(body)?;
                self.state.lock().unwrap().calls.remove(&id).map(|call| call.send(response));
                continue;
            }
            // Requests are answered side by side, so that a runtime which sends two at once is found out.
            let response = self.respond(Request::decode(body)?)?;
            let (state, output) = (self.state.clone(), output.clone());
            tasks.spawn(async move {
                let response = response.await;
                state.lock().unwrap().is_busy = false;
                let _ = output.send(wire::message(CALLED, id, &response));
            });
        }
    }

    fn respond(
        &self,
        Request { mut method, mut payload, .. }: Request,
    ) -> Result<impl Future<Output = Response> + use<>> {
        let mut state = self.state.lock().unwrap();
        if std::mem::replace(&mut state.is_busy, true) {
            state.beliefs.faults.push(format!("{method} came during another call"));
        }
        let is_known = !self.options.is_old || !EVENTS.contains(&&*method) || OLD_METHODS.contains(&&*method);
        if method == "StateChange" {
            let StateChangeRequest { event, pod, container } = Message::decode(&*payload)?;
            (method, payload) =
                (EVENTS[event as usize - 1].into(), EventRequest { pod, container, resources: None }.encode_to_vec());
        }
        let mut answer = state.answers.get(&method).cloned().unwrap_or_default();
        let mut subject = String::new();
        match &*method {
            _ if !is_known => {}
            "Configure" => {
                state.beliefs.forget();
                answer = ConfigureResponse { events: self.options.events }.encode_to_vec();
            }
            "Synchronize" => {
                let request = SynchronizeRequest::decode(&*payload)?;
                if request.more {
                    answer = SynchronizeResponse { more: true, updates: Vec::new() }.encode_to_vec();
                }
                state.is_synchronized = !request.more;
                state.beliefs.synchronize(request);
            }
            "UpdatePodSandbox" => subject = UpdatePodSandboxRequest::decode(&*payload)?.pod.unwrap_or_default().id,
            "ValidateContainerAdjustment" => {
                subject = ValidationRequest::decode(&*payload)?.container.unwrap_or_default().id
            }
            _ => {
                let EventRequest { pod, container, .. } = Message::decode(&*payload)?;
                subject = container.map_or(pod.unwrap_or_default().id, |container| container.id);
                state.beliefs.hear(&method, &subject);
            }
        }
        let gate = is_known.then(|| self.gates.pass(&format!("{method} {subject}")));
        state.requests.extend(is_known.then_some((method, payload)));
        Ok(async move {
            let failure = |code, message| Response { status: Some(Status { code, message }), payload: Vec::new() };
            let Some(gate) = gate else { return failure(UNIMPLEMENTED, "no such method".into()) };
            match gate.await {
                message if message.is_empty() => Response { status: Some(Status::default()), payload: answer },
                message => failure(UNKNOWN, message),
            }
        })
    }
}
