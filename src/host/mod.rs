//! Namespaces, cgroups, mounts, files and processes. The only module that may contain `unsafe`.

pub mod flush;
pub mod fs;

use crate::base::error::Result;

/// Runs blocking work off the async threads, inside the caller's tracing span. It runs to its end even if the
/// returned future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}

/// Unix nanoseconds, as CRI counts time.
pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(1, |elapsed| elapsed.as_nanos() as i64)
}
