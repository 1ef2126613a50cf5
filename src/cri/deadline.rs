//! Ends a call at its caller's deadline with `DeadlineExceeded`.
//!
//! tonic would end it too, but with `Cancelled`, and that answer can reach the caller before its own timer fires.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use tokio::time::{Instant, sleep_until};
use tonic::Status;

#[derive(Clone, Copy)]
struct Deadline(Instant);

/// Runs before tonic starts its own timer, which [`enforce`] does not, so that ours is due first.
pub fn record<Body>(mut request: Request<Body>) -> Request<Body> {
    let timeout = request.headers().get("grpc-timeout").and_then(|text| parse(text.to_str().ok()?));
    if let Some(deadline) = timeout.and_then(|timeout| Instant::now().checked_add(timeout)) {
        request.extensions_mut().insert(Deadline(deadline));
    }
    request
}

pub async fn enforce(request: Request, next: Next) -> Response {
    let Some(&Deadline(deadline)) = request.extensions().get() else { return next.run(request).await };
    // tonic's timer is due just after this one, but may be the first to wake the task.
    let has_passed = poll_fn(|_| if Instant::now() >= deadline { Poll::Ready(()) } else { Poll::Pending });
    tokio::select! {
        biased;
        response = next.run(request) => return response,
        () = sleep_until(deadline) => {}
        () = has_passed => {}
    }
    Status::deadline_exceeded("the caller's deadline has passed").into_http()
}

/// A count and a letter for its unit, such as `50m` for 50 ms.
fn parse(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
