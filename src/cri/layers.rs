//! The tower layers around every call. They see HTTP, where a failed call has its status in the headers.

use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::middleware::Next;
use axum::response::Response;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Code, Status};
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
pub async fn trace(request: Request, next: Next) -> Response {
    let mut call =
        RpcInFlight { uri: request.uri().clone(), began: Instant::now(), subject: Subject::default(), outcome: None };
    let response = call.subject.clone().follow(next.run(request)).await;
    call.outcome = Some(Status::from_header_map(response.headers()).unwrap_or_else(|| Status::ok("")));
    response
}

/// Reports when dropped, so that a call whose client has gone is seen too.
struct RpcInFlight {
    uri: Uri,
    began: Instant,
    subject: Subject,
    outcome: Option<Status>,
}

impl Drop for RpcInFlight {
    fn drop(&mut self) {
        let rpc = self.uri.path().rsplit('/').next().unwrap_or_default();
        let took = self.began.elapsed();
        let outcome = self.outcome.take().unwrap_or_else(|| Status::cancelled("the caller has gone"));
        let code = CODES[outcome.code() as usize];
        metrics::record(|metrics| metrics.rpc(known_method(self.uri.path()), code, took));
        let _in_pod = self.subject.span().entered();
        let is_routine = matches!(outcome.code(), Code::Ok | Code::NotFound | Code::Aborted | Code::Cancelled);
        let milliseconds = took.as_secs_f64() * 1e3;
        if is_routine || self.subject.is_logged() {
            debug!(rpc, code, took = format_args!("{milliseconds:.1}ms"), "{}", outcome.message());
        } else {
            info!(rpc, code, took = format_args!("{milliseconds:.1}ms"), "{}", outcome.message());
        }
    }
}

/// tonic answers a method that it has no route for with `Unimplemented` and no text. This adds the text.
pub async fn name_unimplemented(request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    let is_bare = Status::from_header_map(response.headers())
        .is_some_and(|status| status.code() == Code::Unimplemented && status.message().is_empty());
    if is_bare { unimplemented(uri.path()).into_http() } else { response }
}

fn unimplemented(path: &str) -> Status {
    let path = path.trim_start_matches('/');
    let advice = match path.strip_prefix("runtime.v1.RuntimeService/") {
        Some("CheckpointContainer" | "CheckpointPod" | "RestorePod") => {
            "it cannot checkpoint or restore containers or pods"
        }
        _ => "it serves CRI runtime.v1 as of Kubernetes 1.37, and no other version or runtime's API",
    };
    let version = env!("CARGO_PKG_VERSION");
    Status::unimplemented(format!("belay {version} does not implement {path:.200}; {advice}"))
}

/// A client chooses the path, and must not be able to make a series for each.
fn known_method(path: &str) -> &'static str {
    const PATHS: &[&str] = &include!(concat!(env!("OUT_DIR"), "/methods.rs"));
    PATHS.iter().find(|known| **known == path).and_then(|known| known.rsplit('/').next()).unwrap_or("other")
}

/// Lets in only root, and answers every call that is still open when the daemon exits: no caller sees a bare EOF.
pub async fn admit(State(exiting): State<CancellationToken>, request: Request, next: Next) -> Response {
    // The socket's mode says the same, but a mode can be changed by mistake.
    let peer = request.extensions().get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred);
    if peer.is_none_or(|peer| peer.uid() != 0) {
        return Status::permission_denied("only root may use belay's socket").into_http();
    }
    tokio::select! {
        biased;
        response = next.run(request) => response,
        () = exiting.cancelled() => Status::unavailable("belay is shutting down").into_http(),
    }
}
