//! belay, a container runtime for Kubernetes. This library is internal to its two binaries.
//!
//! Imports point down this list.

pub mod cli;

pub mod cri;

pub mod cadvisor;

pub mod kube;

pub mod stream;

pub mod pod;

pub mod container;

pub mod node;

pub mod image;

pub mod network;

pub mod cdi;

pub mod monitor;

pub mod lifecycle;

pub mod host;

pub mod base;
