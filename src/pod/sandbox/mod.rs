//! Sandboxes: the namespaces, the files and the network that a pod's containers share.
//!
//! [`steps`] lists all that a sandbox acquires and releases. The pod's owner task runs those steps on the sandbox's
//! [`SandboxResources`]. Everyone else has the [`Sandbox`], and reads the [`Snapshot`] that the owner last published.

mod calls;
mod cgroup;
mod cni;
mod cni_state;
mod containers;
mod files;
mod gvisor;
mod handle;
mod init;
mod isolation;
mod namespaces;
mod nri;
mod record;
mod resources;
mod snapshot;
pub mod steps;
mod stored;

pub use self::calls::Action;
pub use self::cgroup::saved_claim;
pub use self::cni::WRITE_OFF_AFTER;
pub use self::cni_state::CniState;
pub use self::handle::Sandbox;
pub(super) use self::isolation::Isolation;
pub(super) use self::resources::{SandboxResources, Teardown};
pub use self::snapshot::{Failing, Snapshot};
pub use self::stored::{FirstCause, Record, Stage};
pub(super) use self::stored::{Intent, RecordHeader, Stored};
