//! What every sandbox and container is made with.

mod handlers;
mod oci_runtime;
mod spec_settings;

use std::path::PathBuf;
use std::sync::Arc;

pub use self::handlers::{Handler, HandlerSetting, Handlers};
pub use self::oci_runtime::OciRuntime;
pub use self::spec_settings::{KeyPattern, Rlimit, SpecSettings};
use crate::base::id;
use crate::host::cgroup::{Cgroups, Claims};
use crate::host::layout::Layout;
use crate::host::selinux::Selinux;
use crate::image::Store;
use crate::network::Cni;
use crate::nri::Nri;

pub struct Node {
    pub layout: Layout,
    pub cgroups: Cgroups,
    pub parent_claims: Claims,
    pub cni: Arc<Cni>,
    pub nri: Arc<Nri>,
    pub images: Arc<Store>,
    /// For the pods that name no handler.
    pub runtime: OciRuntime,
    pub handlers: Handlers,
    pub spec: SpecSettings,
    pub defaults: PodDefaults,
    pub cdi_spec_dirs: Vec<PathBuf>,
    pub selinux: Selinux,
    /// The path of `belay-monitor`.
    pub monitor: PathBuf,
    pub boot_id: String,
    pub daemon_id: id::DaemonId,
}

/// The other settings that a pod can see. See `cli::config` for each.
pub struct PodDefaults {
    pub unprivileged_ports: bool,
    pub unprivileged_icmp: bool,
    pub device_ownership_from_security_context: bool,
    pub unset_seccomp_profile: String,
    pub longest_log_line: usize,
}
