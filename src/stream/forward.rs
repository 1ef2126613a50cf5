//! Port-forward: joins pairs of streams, one for data and one for errors, to connections into the pod.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::ReaderStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::handshake::Protocol;
use super::limits::{CHUNK, FORWARDS, HALF_CLOSED, SETUP_TIME};
use super::link::{Action, Event, Reader, Writer};
use super::spdy::Headers;
use super::{Connect, Forward};
use crate::base::error::{Error, Result};
use crate::base::text::printable;
use crate::host::quota::STREAM_FILES;
use crate::{bail, ensure, format_err};

pub async fn serve(
    Forward { ports, connect }: Forward,
    mut reader: Reader,
    writer: Writer,
    interrupted: impl Future<Output = Error>,
) -> Result<()> {
    let (routes, unpaired, tasks) = Default::default();
    let mut forwards = Forwards { connect, writer, routes, unpaired, tasks };
    let run = async {
        if let Protocol::Channels { .. } = reader.protocol {
            forwards.open_channels(&ports).await?;
        }
        while let Some(event) = reader.next().await? {
            forwards.handle(event, &mut reader).await;
        }
        Ok(())
    };
    tokio::select! {
        outcome = run => outcome,
        _ = interrupted => Ok(()),
    }
}

/// Dropping this closes every connection into the pod.
struct Forwards {
    connect: Connect,
    writer: Writer,
    /// By data stream.
    routes: HashMap<u32, Route>,
    /// By request id.
    unpaired: HashMap<String, Unpaired>,
    /// Each returns its data stream.
    tasks: JoinSet<u32>,
}

struct Route {
    /// Dropped to half-close.
    to_pod: Option<mpsc::Sender<Bytes>>,
    _reset: DropGuard,
}

/// The way by which a connection learns of its error stream. Each of its two streams takes one end.
struct Unpaired {
    since: Instant,
    tell: Option<oneshot::Sender<u32>>,
    learn: Option<oneshot::Receiver<u32>>,
}

impl Forwards {
    async fn handle(&mut self, event: Event, reader: &mut Reader) {
        match event {
            Event::Open(stream, headers) => {
                if let Err(error) = self.open(stream, &headers).await {
                    tracing::warn!("refused a port-forward stream: {error}");
                    self.writer.send(Action::Refuse(stream)).await;
                }
            }
            Event::Data(stream, data) => {
                if let Some(Route { to_pod: Some(to_pod), .. }) = self.routes.get(&stream) {
                    reader.deliver(to_pod, data).await;
                }
            }
            Event::Finish(stream) => drop(self.routes.get_mut(&stream).and_then(|route| route.to_pod.take())),
            Event::Reset(stream) => drop(self.routes.remove(&stream)),
        }
    }

    async fn open(&mut self, stream: u32, headers: &Headers) -> Result<()> {
        let header = |name| headers.get(name).ok_or_else(|| format_err!(Invalid, "it has no {name} header"));
        let kind = header("streamtype")?;
        let request = header("requestid")?;
        let port = header("port")?;
        let Ok(port @ 1..) = port.parse::<u16>() else { bail!(Invalid, "\"{}\" is not a port", printable(port)) };
        ensure!(kind == "data" || kind == "error", Invalid, "unexpected type \"{}\"", printable(kind));

        self.forget_the_finished();
        let mut pair = match self.unpaired.remove(request) {
            Some(pair) => pair,
            None => {
                let open = self.tasks.len() + self.unpaired.len();
                ensure!(open < FORWARDS, Exhausted, "{FORWARDS} connections are open already");
                let (tell, learn) = oneshot::channel();
                Unpaired { since: Instant::now(), tell: Some(tell), learn: Some(learn) }
            }
        };
        let repeated = || format_err!(Invalid, "request {} has its {kind} stream already", printable(request));
        // The acceptance must be queued before anything else on the stream.
        if kind == "data" {
            let errors = pair.learn.take().ok_or_else(repeated)?;
            self.writer.send(Action::Accept(stream)).await;
            let connection = self.route(port, stream, errors);
            self.tasks.spawn(connection);
        } else {
            let tell = pair.tell.take().ok_or_else(repeated)?;
            self.writer.send(Action::Accept(stream)).await;
            let _ = tell.send(stream);
        }
        if pair.tell.is_some() || pair.learn.is_some() {
            self.unpaired.insert(request.clone(), pair);
        }
        Ok(())
    }

    fn forget_the_finished(&mut self) {
        while let Some(Ok(stream)) = self.tasks.try_join_next() {
            self.routes.remove(&stream);
        }
        self.unpaired.retain(|_, pair| pair.since.elapsed() < SETUP_TIME);
    }

    /// One connection for each port, on two channels that both begin with its number. The session ends with the last.
    async fn open_channels(&mut self, ports: &[u16]) -> Result<()> {
        ensure!((1..=128).contains(&ports.len()), Invalid, "channels carry 1 to 128 ports, not {}", ports.len());
        let mut connections = JoinSet::new();
        for (data, &port) in (0..).step_by(2).zip(ports) {
            for channel in [data, data + 1] {
                self.writer.send(Action::Data(channel, port.to_le_bytes().to_vec().into())).await;
            }
            let (tell, errors) = oneshot::channel();
            let _ = tell.send(data + 1);
            connections.spawn(self.route(port, data, errors));
        }
        let writer = self.writer.clone();
        self.tasks.spawn(async move {
            connections.join_all().await;
            writer.send(Action::Close).await;
            0
        });
        Ok(())
    }

    /// Returns the life of the connection, to be spawned.
    fn route(&mut self, port: u16, data: u32, errors: oneshot::Receiver<u32>) -> impl Future<Output = u32> + use<> {
        let (to_pod, from_client) = mpsc::channel(2);
        let reset = CancellationToken::new();
        self.routes.insert(data, Route { to_pod: Some(to_pod), _reset: reset.clone().drop_guard() });
        let connecting = (self.connect)(port);
        let writer = self.writer.clone();
        let connection = async move {
            let forward = async {
                let _socket = STREAM_FILES.reserve(1)?;
                splice(connecting.await?, from_client, data, &writer).await;
                Ok::<_, Error>(())
            };
            let failure = reset.run_until_cancelled(forward).await.and_then(Result::err);
            if let Some(error) = &failure {
                tracing::info!("cannot forward port {port}: {error}");
                writer.send(Action::Finish(data)).await;
            }
            if let Ok(Ok(errors)) = timeout(SETUP_TIME, errors).await {
                if let Some(error) = failure {
                    writer.send(Action::Data(errors, error.message.into())).await;
                }
                writer.send(Action::Finish(errors)).await;
            }
            data
        };
        connection.in_current_span()
    }
}

/// A connection that breaks merely ends, since any text on the error stream makes kubectl drop all the others.
async fn splice(mut socket: TcpStream, mut from_client: mpsc::Receiver<Bytes>, stream: u32, writer: &Writer) {
    let _ = socket.set_nodelay(true);
    let (from_pod, mut to_pod) = socket.split();
    let half_closed = CancellationToken::new();
    let upload = async {
        let mut taken = true;
        while let Some(data) = from_client.recv().await {
            taken = taken && to_pod.write_all(&data).await.is_ok();
        }
        let _ = to_pod.shutdown().await;
        half_closed.cancel();
    };
    let download = async {
        let copy = async {
            let mut chunks = ReaderStream::with_capacity(from_pod, CHUNK);
            while let Some(Ok(data)) = chunks.next().await {
                writer.send(Action::Data(stream, data)).await;
            }
        };
        // Go's client never resets a stream that it has half-closed, so a connection that it has abandoned looks
        // just like one that awaits its answer.
        let abandoned = async {
            half_closed.cancelled().await;
            sleep(HALF_CLOSED).await;
        };
        tokio::select! {
            () = copy => {}
            () = abandoned => {}
        }
        writer.send(Action::Finish(stream)).await;
    };
    if writer.can_half_close() {
        tokio::join!(upload, download);
    } else {
        tokio::select! {
            () = upload => {}
            () = download => {}
        }
    }
}
