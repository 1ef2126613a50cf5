//! What every other module may use: it knows nothing of pods or of the host.

pub mod admin;
pub mod api;
pub mod connect;
pub mod error;
pub mod failpoint;
pub mod id;
pub mod metrics;
pub mod retry;
pub mod subject;
pub mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends a release build, so poisoning tells nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
