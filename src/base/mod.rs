//! What every other module may use: it knows nothing of pods or of the host.

pub mod api;
pub mod error;
pub mod failpoint;
pub mod text;
