//! belay, a container runtime for Kubernetes. This library is internal to its two binaries.
//!
//! Imports point down this list.

mod cli;

mod cri;

mod cadvisor;

mod kube;

mod stream;

mod pod;

mod container;

mod node;

mod nri;

mod image;

mod network;

mod cdi;

mod monitor;

mod lifecycle;

mod host;

mod base;

pub use self::cli::main as daemon_main;
pub use self::monitor::main as monitor_main;

/// What the tests and the fuzzers use. All else is private, so that rustc reports dead code.
#[doc(hidden)]
pub mod testing {
    /// For the model check.
    pub mod lifecycle {
        pub use crate::lifecycle::{CallerId, Cause, Effect, Event, Goal, Machine, Phase, Reply, Request, Step, Verb};
        pub use crate::pod::admission::{Sibling, Verdict, admit};
        pub use crate::pod::machine::{ContainerStep, PodMachine, SandboxStep};
        pub use crate::pod::sandbox::Stage;
    }

    /// What is stored, or passes between a daemon and a monitor.
    pub mod formats {
        pub use crate::base::api::PodSandboxConfig;
        pub use crate::base::error::Kind;
        pub use crate::container::{Note as ContainerNote, Record as ContainerRecord};
        pub use crate::host::cgroup::{ContainerCgroup, Parent};
        pub use crate::host::channel::{pair, receive, send};
        pub use crate::host::record::parse as parse_record;
        pub use crate::monitor::progress::Progress;
        pub use crate::monitor::protocol::{Job, PROCESS_FILE, Reply, Report, Request, SOCKET};
        pub use crate::pod::read_record as read_sandbox_record;
    }

    /// What reads input from outside.
    pub mod parsers {
        pub use crate::image::parsers::*;
        pub use crate::network::config::{Network, type_of};
        pub use crate::network::result::{addresses as cni_addresses, parse as cni_result};
        pub use crate::nri::frames::Decoder as NriDecoder;
        pub use crate::stream::spdy::{Decoder, Frame};
    }

    pub mod kube {
        pub use crate::kube::{Access, Kubeconfig, check};
    }
}
