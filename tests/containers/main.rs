//! Containers, each test with crun and with runc.

#[macro_use]
mod rig;

mod advisories;
mod bad_input;
mod boundary;
mod cadvisor;
mod cdi;
mod config;
mod events;
mod exec;
mod gvisor;
mod handlers;
mod init;
mod inspection;
mod lifecycle;
mod logs;
mod mounts;
mod namespaces;
mod races;
mod recovery;
mod resources;
mod seccomp;
mod security;
mod settings;
mod stats;
mod system_bus;
mod teardown;
mod tolerance;
mod unwanted;
mod volumes;
