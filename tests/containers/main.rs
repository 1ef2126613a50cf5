//! Containers, each test with crun and with runc.

#[macro_use]
mod rig;

mod bad_input;
mod config;
mod exec;
mod lifecycle;
mod logs;
mod mounts;
mod namespaces;
mod races;
mod recovery;
mod resources;
mod security;
mod stats;
