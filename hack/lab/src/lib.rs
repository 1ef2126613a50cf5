//! The fixture of belay's black-box tests: a throwaway node with a daemon, plugins, registries and a cluster on it.
//! docs/development/testing.md shows how the parts fit.

pub mod census;
pub mod certificates;
pub mod cgroup;
pub mod cluster;
pub mod cni;
pub mod cri;
pub mod daemon;
pub mod dead_mount;
pub mod gate;
pub mod harness;
pub mod image;
pub mod inspect;
pub mod kubeadm;
pub mod netns;
pub mod node;
pub mod nri;
pub mod process;
pub mod registry;
pub mod request;
pub mod rig;
pub mod terminal;
pub mod wait;

/// CRI v1 types and clients.
#[allow(clippy::all)]
pub mod api {
    tonic::include_proto!("runtime.v1");
}

/// What nearly every test needs.
pub mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context, Result, bail, ensure};
    pub use serde_json::{Value, json};
    pub use tonic::Code;

    pub use crate::cni::Network;
    pub use crate::cri::{Cri, Refusal};
    pub use crate::daemon::Daemon;
    pub use crate::harness::{Layout, on_layout, on_node, on_node_alone};
    pub use crate::image::{Entry, Image, Layer};
    pub use crate::node::Node;
    pub use crate::process::sh;
    pub use crate::registry::{Fault, Registry};
    pub use crate::request::{container, pod};
    pub use crate::wait::{bounded, eventually};
    pub use crate::{api, on_each_layout};
}
