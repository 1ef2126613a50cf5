//! What belay learns from Kubernetes beside the CRI, and what it tells it.
//!
//! kubelet does not cancel a call when its pod is deleted: it waits for the answer. So while a call of a pod's start is
//! slow, belay looks for proof that the pod is no longer wanted. Any doubt leaves the call alone.

mod client;
mod deletions;
mod events;
mod fault_log;
mod follow;
mod images;
mod kubeconfig;
mod kubelet;
mod manifests;
mod pod;
mod server;
mod watch;

pub use self::deletions::Deletions;
pub use self::events::{Events, Reason};
pub use self::images::PodImages;
pub use self::kubeconfig::{Access, Kubeconfig};
pub use self::kubelet::KubeletSettings;
pub use self::manifests::Manifests;
pub use self::pod::PodRef;
pub use self::watch::check;
