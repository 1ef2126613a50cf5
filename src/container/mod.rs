//! Containers.

pub mod session;
