//! belay, a container runtime for Kubernetes. This library is internal to its two binaries.
//!
//! Imports point down this list.

pub mod kube;

pub mod stream;

pub mod container;

pub mod image;

pub mod host;

pub mod base;
