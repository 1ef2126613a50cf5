//! The tower layers around every call. They see HTTP, where a failed call has its status in the headers.

use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Code, Status};
use tower::layer::{LayerFn, layer_fn};
use tower::{Layer, Service};
use tracing::{debug, info};

use crate::base::metrics;
use crate::base::subject::Subject;

/// By number, as gRPC's own metrics spell them.
const CODES: [&str; 17] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];

/// Logs and counts each call, with its outcome and duration.
pub fn trace<S>() -> LayerFn<fn(S) -> Trace<S>> {
    layer_fn(Trace)
}

#[derive(Clone)]
pub struct Trace<S>(S);

impl<S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static>> Service<Request<Body>> for Trace<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let mut call =
            Call { uri: request.uri().clone(), began: Instant::now(), subject: Subject::default(), outcome: None };
        let response = call.subject.clone().follow(self.0.call(request));
        Box::pin(async move {
            let response = response.await?;
            call.finish(Status::from_header_map(response.headers()).unwrap_or_else(|| Status::ok("")));
            Ok(response)
        })
    }
}

/// Reports when dropped, so that a call whose client has gone is seen too.
struct Call {
    uri: tonic::codegen::http::Uri,
    began: Instant,
    subject: Subject,
    outcome: Option<Status>,
}

impl Call {
    fn finish(&mut self, outcome: Status) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (rpc, took) = (self.uri.path().rsplit('/').next().unwrap_or_default(), self.began.elapsed());
        let outcome = self.outcome.take().unwrap_or_else(|| Status::cancelled("the caller has gone"));
        metrics::record(|metrics| metrics.rpc(known_method(self.uri.path()), CODES[outcome.code() as usize], took));
        let _in_pod = self.subject.span().entered();
        // What befalls a pod is logged by its owner, under its name.
        let is_routine = matches!(outcome.code(), Code::Ok | Code::NotFound | Code::Aborted | Code::Cancelled);
        if is_routine || outcome.message().starts_with("sandbox ") {
            debug!(rpc, code = ?outcome.code(), ?took, "{}", outcome.message());
        } else {
            info!(rpc, code = ?outcome.code(), ?took, "{}", outcome.message());
        }
    }
}

/// A client chooses the path, and must not be able to make a series for each.
fn known_method(path: &str) -> &'static str {
    const PATHS: &[&str] = &include!(concat!(env!("OUT_DIR"), "/methods.rs"));
    PATHS.iter().find(|known| **known == path).and_then(|known| known.rsplit('/').next()).unwrap_or("other")
}

/// Lets in only root, and answers every call that is still open when the daemon exits: no caller sees a bare EOF.
pub fn admission(exiting: CancellationToken) -> Admission<()> {
    Admission { inner: (), exiting }
}

#[derive(Clone)]
pub struct Admission<S> {
    inner: S,
    exiting: CancellationToken,
}

impl<S> Layer<S> for Admission<()> {
    type Service = Admission<S>;

    fn layer(&self, inner: S) -> Admission<S> {
        Admission { inner, exiting: self.exiting.clone() }
    }
}

impl<S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static>> Service<Request<Body>>
    for Admission<S>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        // The socket's mode says the same, but a mode can be changed by mistake.
        let peer = request.extensions().get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred);
        if peer.is_none_or(|peer| peer.uid() != 0) {
            return Box::pin(async { Ok(Status::permission_denied("only root may use belay's socket").into_http()) });
        }
        let (response, exiting) = (self.inner.call(request), self.exiting.clone());
        Box::pin(async move {
            tokio::select! {
                biased;
                response = response => response,
                () = exiting.cancelled() => Ok(Status::unavailable("belay is shutting down").into_http()),
            }
        })
    }
}
