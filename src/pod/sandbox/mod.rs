//! Sandboxes: the namespaces, the files and the network that a pod's containers share.
//!
//! [`steps`] lists all that a sandbox acquires and releases. The pod's owner task runs those steps on the sandbox's
//! [`State`]. Everyone else has the [`Sandbox`], and reads the [`Snapshot`] that the owner last published.

mod calls;
mod cgroup;
mod cni;
mod containers;
mod files;
mod gvisor;
mod handle;
mod isolation;
mod namespaces;
mod record;
mod state;
pub mod steps;
mod stored;
pub mod timeline;

pub use self::calls::Action;
pub use self::cgroup::saved_claim;
pub use self::cni::{CniState, WRITE_OFF_AFTER};
pub use self::handle::{Sandbox, Snapshot};
pub(super) use self::isolation::Isolation;
pub(super) use self::state::State;
pub(super) use self::stored::{Intent, Progress, Stored};
pub use self::stored::{Record, Stage};
