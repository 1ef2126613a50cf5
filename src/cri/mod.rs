//! The gRPC server: it validates, converts and delegates.

pub mod admin;
mod authority;
mod changes;
mod containers;
mod crio_socket;
mod deadline;
mod events;
mod images;
mod info;
mod layers;
mod metrics;
mod nri;
mod prefetch;
mod runtime;
mod sandboxes;
mod starting;
mod stats;
mod streaming;
mod validate;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::middleware::{from_fn, from_fn_with_state};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::net::UnixListener;
use tokio::sync::mpsc::Receiver;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::service::Routes;
use tonic::{Code, Response, Status};
use tower::util::MapRequestLayer;
use tracing::Span;

pub use self::crio_socket::CrioSocket;
pub use self::prefetch::Prefetches;
use crate::base::admin::admin_server::AdminServer;
use crate::base::api::PodSandboxConfig;
use crate::base::api::image_service_server::ImageServiceServer;
use crate::base::api::runtime_service_server::RuntimeServiceServer;
use crate::base::error::{Error, Kind, Result};
use crate::kube::{Deletions, Events};
use crate::pod::Pods;

/// As much as kubelet accepts.
const MESSAGE_LIMIT: usize = 16 << 20;

#[derive(Clone)]
pub struct Service {
    pub pods: Arc<Pods>,
    pub streams: Arc<crate::stream::Server>,
    pub deletions: Arc<Deletions>,
    pub events: Events,
    pub prefetches: Arc<Prefetches>,
    pub crio_socket: Arc<CrioSocket>,
}

impl Service {
    /// Serves until the daemon is exiting and the last answers are out.
    pub async fn serve(
        self,
        listener: UnixListener,
        others: Receiver<crio_socket::Client>,
        settings: String,
    ) -> Result<()> {
        tokio::spawn(self.clone().report_failing_dels());
        let exiting = self.pods.exiting.clone();
        let layers = tower::ServiceBuilder::new()
            .layer(from_fn(layers::trace))
            .layer(from_fn(layers::name_unimplemented))
            .layer(from_fn(deadline::enforce))
            .layer(from_fn_with_state(exiting.clone(), layers::admit));
        let routes = Routes::new(AdminServer::new(admin::Service { pods: self.pods.clone(), settings }))
            .add_service(RuntimeServiceServer::new(self.clone()).max_decoding_message_size(MESSAGE_LIMIT))
            .add_service(ImageServiceServer::new(self).max_decoding_message_size(MESSAGE_LIMIT));
        let server = tonic::transport::Server::builder()
            .layer(MapRequestLayer::new(deadline::record))
            .add_routes(routes.into_axum_router().layer(layers).into());
        let connections = UnixListenerStream::new(listener).then(|accepted| async {
            // Out of descriptors, accepting fails at once, again and again.
            if accepted.is_err() {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            accepted.map(|connection| (connection, None))
        });
        let connections = stream::select(connections, ReceiverStream::new(others).map(Ok));
        let connections = connections.map_ok(|(connection, token)| authority::Connection::new(connection, token));
        Ok(server.serve_with_incoming_shutdown(connections, exiting.cancelled()).await?)
    }
}

/// Names in the log a pod that may have no sandbox yet, and so no id.
fn about_pod(config: Option<&PodSandboxConfig>) -> Span {
    let span = config.and_then(|config| config.metadata.as_ref()).map_or_else(Span::none, |pod| {
        tracing::error_span!("pod", namespace = pod.namespace, name = pod.name, uid = pod.uid)
    });
    crate::base::subject::note(&span);
    span
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        // The message travels in a header, and clients cut off a connection whose headers are too long.
        const LONGEST: usize = 4000;
        let code = match error.kind {
            Kind::Invalid => Code::InvalidArgument,
            Kind::NotFound => Code::NotFound,
            Kind::AlreadyExists => Code::AlreadyExists,
            Kind::Precondition => Code::FailedPrecondition,
            Kind::Denied => Code::PermissionDenied,
            Kind::Aborted => Code::Aborted,
            Kind::Unavailable => Code::Unavailable,
            Kind::TimedOut => Code::DeadlineExceeded,
            Kind::Exhausted => Code::ResourceExhausted,
            Kind::Unsupported => Code::Unimplemented,
            Kind::Other => Code::Unknown,
        };
        let text = &error.message;
        if text.len() <= LONGEST {
            return Self::new(code, error.message);
        }
        let head = text.floor_char_boundary(LONGEST / 2);
        let tail = text.ceil_char_boundary(text.len() - LONGEST / 2);
        Self::new(code, format!("{} ... {}", &text[..head], &text[tail..]))
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Batches<T> = futures_util::stream::Iter<std::vec::IntoIter<Result<T, Status>>>;

/// The pid of the process that sent the request.
fn client_of<T>(request: &tonic::Request<T>) -> Option<i32> {
    request.extensions().get::<tonic::transport::server::UdsConnectInfo>()?.peer_cred?.pid()
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

/// Answers a `Stream*` call in messages that are each well under the size limit.
fn reply_in_batches<Item: prost::Message, T>(items: Vec<Item>, wrap: impl Fn(Vec<Item>) -> T) -> Reply<Batches<T>> {
    const BATCH_SIZE: usize = 1 << 20;
    let mut batches = Vec::<Vec<Item>>::new();
    let mut size = 0;
    for item in items {
        let length = item.encoded_len();
        size += length;
        match batches.last_mut().filter(|_| size <= BATCH_SIZE) {
            Some(batch) => batch.push(item),
            None => {
                size = length;
                batches.push(vec![item]);
            }
        }
    }
    reply(futures_util::stream::iter(batches.into_iter().map(|batch| Ok(wrap(batch))).collect::<Vec<_>>()))
}

fn has_labels(labels: &BTreeMap<String, String>, selector: &BTreeMap<String, String>) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}
