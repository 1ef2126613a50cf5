//! Containers: an overlay, an OCI spec, and a monitor that runs the OCI runtime.
//!
//! [`steps`] lists all that a container acquires and releases. The pod's owner task runs those steps on the container's
//! [`ContainerResources`]. Everyone else has the [`Container`], through which nothing of its life cycle can be changed.

mod attach;
mod bundle;
mod create;
mod exec;
mod gvisor;
mod handle;
mod host_paths;
mod kernel;
mod meters;
mod nri;
mod plan;
mod post_start;
mod process;
mod record;
pub mod recover;
mod relabel;
mod resize;
mod resources;
mod rootfs;
mod runtime;
pub mod session;
mod signal;
mod spec;
pub mod stats;
pub mod steps;
mod teardown_limit;
mod volumes;

pub use self::exec::Exec;
pub use self::handle::{Container, Status};
pub use self::meters::CpuMeter;
pub use self::plan::{NewContainer, Pod};
pub use self::process::Exited;
pub use self::record::{Note, Record};
pub use self::resize::Resize;
pub use self::resources::ContainerResources;
