//! Pods that can be stopped at any instant.
//!
//! Each pod has one `owner` task, which makes every change to its sandbox and its containers. [`machine`] decides what
//! the owner does next, and [`sandbox::steps`] and [`crate::container::steps`] list what there is to acquire and release.
//! Requests come through [`Pods`], send the owner a message, and wait.

pub mod admission;
pub mod changes;
mod index;
pub mod machine;
mod mailbox;
mod owner;
mod recover;
mod refusals;
mod requests;
pub mod sandbox;

pub use self::mailbox::PodSize;
pub use self::recover::read_record;
pub use self::requests::{Pods, Unwanted};
pub use self::sandbox::Sandbox;
