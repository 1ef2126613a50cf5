//! The NRI plugins.

use std::path::Path;

use super::finding::{Finding, ok, warning};
use crate::base::admin::Findings;
use crate::cli::config::Config;
use crate::host::fs;

/// containerd and CRI-O launch the programs here.
pub const LAUNCHED_PLUGINS: &str = "/opt/nri/plugins";

/// `daemon` is absent if none runs.
pub fn plugins(config: &Config, daemon: Option<&Findings>) -> Finding {
    let Some(socket) = config.nri().socket else { return ok("off") };
    let connected = match daemon.map(|daemon| &*daemon.nri_plugins) {
        None => format!("plugins will be served on {}", socket.display()),
        Some([]) => format!("no plugin is connected to {}", socket.display()),
        Some(plugins) => format!("connected: {}", plugins.join(", ")),
    };
    let problems = daemon.map(|daemon| daemon.nri_problems.join("; ")).unwrap_or_default();
    let launched = fs::names_in(Path::new(LAUNCHED_PLUGINS)).unwrap_or_default();
    if !problems.is_empty() {
        let fix =
            "start the plugin again, or stop the program that has the socket; nri-request-timeout allows a slow plugin";
        warning(format!("{connected}; {problems}"), fix)
    } else if !launched.is_empty() && daemon.is_none_or(|daemon| daemon.nri_plugins.is_empty()) {
        let detail = format!("{connected}; belay does not launch {} from {LAUNCHED_PLUGINS}", launched.join(", "));
        warning(detail, "run each as a service or a DaemonSet")
    } else {
        ok(connected)
    }
}
