//! Work that outlives the request which asked for it.

use std::time::Duration;

use tracing::{Instrument, Span};

use crate::base::error::Result;

/// Starts `work` at once on a task of its own. Dropping the returned future only stops the waiting.
pub fn detach<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    span: &Span,
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let task = tokio::spawn(work.instrument(span.clone()));
    async { task.await? }
}

/// How long to wait before trying an undo again.
pub fn back_off(failures: u32) -> Duration {
    (Duration::from_millis(250) * (1 << failures.min(8))).min(Duration::from_secs(30))
}
