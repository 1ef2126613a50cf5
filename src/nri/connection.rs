//! ttRPC calls in both directions over one plugin's socket. An error from here ends the connection.

use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message as _;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::FramedRead;
use tonic::Code;

use super::api::{Request, Response, Status};
use super::frames::{Decoder, LARGEST_BODY, Message, TO_PLUGIN, TO_RUNTIME};
use crate::base::error::{Context, Kind, Result};
use crate::base::lock;
use crate::{bail, format_err};

const PLUGIN_SERVICE: &str = "nri.pkg.api.v1alpha1.Plugin";
pub const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";
/// The kind of error with which a connection ends if the plugin has closed it.
pub const DISCONNECTED: Kind = Kind::Unavailable;

/// What the other side answers: a payload, or an error of its own.
pub type Answer = Result<Vec<u8>, Status>;

pub struct Connection {
    writer: tokio::sync::Mutex<OwnedWriteHalf>,
    timeout: Duration,
    next_id: AtomicU32,
    /// belay makes one call at a time.
    pending: Mutex<Option<(u32, oneshot::Sender<Bytes>)>>,
}

pub fn status(code: Code, message: impl ToString) -> Status {
    Status { code: code.into(), message: message.to_string() }
}

pub fn decode<M: prost::Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(bytes).context("it sent a malformed message")
}

impl Connection {
    pub fn new(writer: OwnedWriteHalf, timeout: Duration) -> Self {
        // A caller's ids are odd.
        Self { writer: writer.into(), timeout, next_id: AtomicU32::new(1), pending: Mutex::default() }
    }

    /// Hands each response to its call, and each of the plugin's own requests to `requests`, with its id.
    pub async fn read(&self, reader: OwnedReadHalf, requests: mpsc::Sender<(u32, Request)>) -> Result<Infallible> {
        let mut messages = FramedRead::new(reader, Decoder::default());
        loop {
            let Message { channel, id, body } = match messages.try_next().await {
                Ok(Some(message)) => message,
                Err(error) if error.kind == Kind::Invalid => return Err(error),
                Ok(None) | Err(_) => return Err(format_err!(Other, "it disconnected").with_kind(DISCONNECTED)),
            };
            if channel == TO_PLUGIN {
                lock(&self.pending).take_if(|(awaited, _)| *awaited == id).map(|(_, call)| call.send(body));
            } else if requests.try_send((id, decode(&body)?)).is_err() {
                self.reply(id, Err(status(Code::ResourceExhausted, "too many requests are waiting"))).await?;
            }
            // One read can hold thousands of messages.
            tokio::task::consume_budget().await;
        }
    }

    pub async fn call(&self, method: &str, payload: Vec<u8>) -> Result<Answer> {
        let timeout_nanos = self.timeout.as_nanos() as i64;
        let body =
            Request { service: PLUGIN_SERVICE.into(), method: method.into(), payload, timeout_nanos }.encode_to_vec();
        if body.len() > LARGEST_BODY {
            return Ok(Err(status(Code::ResourceExhausted, format!("{method} was not sent, since it is over 4 MiB"))));
        }
        let id = self.next_id.fetch_add(2, Ordering::Relaxed);
        let (call, response) = oneshot::channel();
        *lock(&self.pending) = Some((id, call));
        let exchange = async {
            self.write(Message { channel: TO_PLUGIN, id, body: body.into() }).await?;
            decode::<Response>(&response.await?)
        };
        let late = || format_err!(TimedOut, "it did not answer {method} within {:?}", self.timeout);
        let Response { status, payload } = timeout(self.timeout, exchange).await.map_err(|_| late())??;
        match status.filter(|status| status.code != Code::Ok as i32) {
            // Go's stub knows the timeout too, and may be the first to notice it.
            Some(status) if status.code == Code::DeadlineExceeded as i32 => Err(late()),
            status => Ok(status.map_or(Ok(payload), Err)),
        }
    }

    pub async fn reply(&self, id: u32, answer: Answer) -> Result<()> {
        let response = match answer {
            Ok(payload) => Response { status: Some(Status::default()), payload },
            Err(status) => Response { status: Some(status), payload: Vec::new() },
        };
        let write = self.write(Message { channel: TO_RUNTIME, id, body: response.encode_to_vec().into() });
        let Ok(written) = timeout(self.timeout, write).await else { bail!(TimedOut, "it does not read its socket") };
        written
    }

    async fn write(&self, message: Message) -> Result<()> {
        let written = self.writer.lock().await.write_all(&message.encode()).await;
        written.context("it disconnected").map_err(|error| error.with_kind(DISCONNECTED))
    }
}
