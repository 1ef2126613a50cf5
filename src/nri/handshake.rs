//! How a plugin joins: it registers, is configured, and is told what exists.

use prost::Message;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Code;

use super::api::*;
use super::connection::{Connection, RUNTIME_SERVICE, decode, status};
use super::frames::LARGEST_BODY;
use super::{Description, Settings};
use crate::base::error::Result;
use crate::{bail, ensure, format_err};

const NRI_VERSION: &str = "v0.12.0";
/// What the pods and containers of one Synchronize may take. The rest is for the envelope.
const LARGEST_BATCH: usize = LARGEST_BODY - 1024;
/// A field's tag and length.
const FIELD_HEADER: usize = 6;

pub async fn register(
    connection: &Connection,
    requests: &mut mpsc::Receiver<(u32, Request)>,
    settings: &Settings,
) -> Result<PluginInstance> {
    let Ok(Some((id, request))) = timeout(settings.registration_timeout, requests.recv()).await else {
        bail!(TimedOut, "it did not register within {:?}", settings.registration_timeout)
    };
    let instance = instance_in(&request);
    let refusal = |error| status(Code::InvalidArgument, error);
    connection.reply(id, instance.as_ref().map(|_| Vec::new()).map_err(refusal)).await?;
    instance
}

fn instance_in(Request { service, method, payload, .. }: &Request) -> Result<PluginInstance> {
    let is_registration = service == RUNTIME_SERVICE && method == "RegisterPlugin";
    ensure!(is_registration, Invalid, "it called {method:.100?} before RegisterPlugin");
    let RegisterPluginRequest { name, index } = decode(payload)?;
    let is_index = index.len() == 2 && index.chars().all(|c| c.is_ascii_digit());
    ensure!(is_index, Invalid, "the index {index:.100?} is not two digits");
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
    ensure!(is_name, Invalid, "the name {name:.100?} is not of letters, digits and \"_.+-\"");
    Ok(PluginInstance { name, index })
}

/// Returns the bits of the events that it subscribes to.
pub async fn configure(connection: &Connection, settings: &Settings) -> Result<i32> {
    let request = ConfigureRequest {
        runtime_name: "belay".into(),
        runtime_version: env!("CARGO_PKG_VERSION").into(),
        registration_timeout_millis: settings.registration_timeout.as_millis() as i64,
        request_timeout_millis: settings.request_timeout.as_millis() as i64,
        nri_version: NRI_VERSION.into(),
    };
    let ConfigureResponse { events } = call(connection, "Configure", request).await?;
    ensure!(events & !Event::ALL_BITS == 0, Invalid, "it subscribed to unknown events, with the mask {events:#x}");
    Ok(if events == 0 { Event::ALL_BITS } else { events })
}

/// Returns the updates that it asks for.
pub async fn synchronize(connection: &Connection, mut all: Vec<Description>) -> Result<Vec<ContainerUpdate>> {
    all.sort_by_key(|one| matches!(one, Description::Container(_)));
    let (mut batch, mut size) = (SynchronizeRequest::default(), 0);
    for description in all {
        let length = FIELD_HEADER
            + match &description {
                Description::Pod(pod) => pod.encoded_len(),
                Description::Container(container) => container.encoded_len(),
            };
        if size + length > LARGEST_BATCH {
            let full = SynchronizeRequest { more: true, ..std::mem::take(&mut batch) };
            let SynchronizeResponse { updates, more } = call(connection, "Synchronize", full).await?;
            ensure!(more && updates.is_empty(), Unsupported, "it cannot take a Synchronize in several parts");
            size = 0;
        }
        size += length;
        match description {
            Description::Pod(pod) => batch.pods.push(*pod),
            Description::Container(container) => batch.containers.push(*container),
        }
    }
    call(connection, "Synchronize", batch).await.map(|SynchronizeResponse { updates, .. }| updates)
}

async fn call<R: Message + Default>(connection: &Connection, method: &str, request: impl Message) -> Result<R> {
    let answer = connection.call(method, request.encode_to_vec()).await?;
    decode(&answer.map_err(|status| format_err!(Other, "its {method} failed: {:.1000}", status.message))?)
}
