//! The promise at every step, and on a node that has run out of something.

mod exhaustion;
mod scenario;
mod sweep;
