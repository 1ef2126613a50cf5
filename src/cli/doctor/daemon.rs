//! What only a running daemon can tell: the settings that are in force, and the teardowns that fail.

use std::path::{Path, PathBuf};

use super::finding::{Finding, failed, ok, warning};
use crate::base::admin::{GetFindingsRequest, GetSettingsRequest, Pod};
use crate::base::error::{Error, Kind, Result};
use crate::base::text::duration;
use crate::cli::client::{QUICK, call};
use crate::cli::config::Config;
use crate::cli::pods::{ask_for_list, full_name};
use crate::cli::settings::Flags;

/// A healthy teardown's steps take a fraction of this.
const SLOW_STEP_SECONDS: f64 = 5.0;
const PODS_NAMED: usize = 5;

pub struct Inspection {
    /// The settings for the other checks.
    pub config: Config,
    pub monitor: Option<PathBuf>,
    pub plugin_error: Option<String>,
    /// Says whose settings those are.
    pub settings: Finding,
    pub teardowns: Option<Finding>,
}

pub async fn inspect(flags: &Flags) -> Result<Inspection> {
    let local = flags.resolve()?.config;
    let socket = local.socket.clone();
    let toml = match call(&socket, QUICK, async |mut daemon| daemon.get_settings(GetSettingsRequest {}).await).await {
        Ok(settings) => settings.toml,
        Err(error) => {
            let settings = unreachable(&socket, error);
            return Ok(Inspection { config: local, monitor: None, plugin_error: None, settings, teardowns: None });
        }
    };
    let mut config = flags.resolve_over(&toml)?.config;
    // A daemon of the first release does not have this call.
    let findings = call(&socket, QUICK, async |mut daemon| daemon.get_findings(GetFindingsRequest {}).await).await.ok();
    if let Some(findings) = &findings
        && config.oci_runtime == Flags::default().resolve_over(&toml)?.config.oci_runtime
    {
        config.oci_runtime = Some(findings.oci_runtime.clone().into());
    }
    Ok(Inspection {
        settings: settings(&socket, &flags.not_in_force(&toml)?),
        teardowns: Some(teardowns(&ask_for_list(&socket).await?.pods)),
        monitor: findings.as_ref().map(|findings| findings.monitor.clone().into()),
        plugin_error: findings.and_then(|findings| findings.plugin_error),
        config,
    })
}

fn unreachable(socket: &Path, error: Error) -> Finding {
    use std::io::ErrorKind::{ConnectionRefused, NotFound};

    let checked = "the config file's and the flags' were checked";
    let cause = std::os::unix::net::UnixStream::connect(socket).err();
    if cause.is_some_and(|cause| matches!(cause.kind(), NotFound | ConnectionRefused)) {
        ok(format!("no daemon is listening on {}, so {checked}", socket.display()))
    } else if error.kind == Kind::Denied {
        warning(format!("only root may ask the daemon for its own, so {checked}"), "run this again with sudo")
    } else {
        failed(format!("{checked}, since the daemon gave none: {error}"), "restart belay, or correct socket")
    }
}

fn settings(socket: &Path, not_in_force: &[String]) -> Finding {
    let whose = format!("those of the daemon on {}", socket.display());
    if not_in_force.is_empty() {
        return ok(whose);
    }
    warning(
        format!("{whose}, but the config file has another value for {}", not_in_force.join(", ")),
        "restart belay to apply the file, and drop any flag that overrides it; `belay config --running` shows the daemon's",
    )
}

fn teardowns(pods: &[Pod]) -> Finding {
    let in_phase = |phases: &[&str]| Vec::from_iter(pods.iter().filter(|pod| phases.contains(&&*pod.phase)));
    let under_way = in_phase(&["aborting", "stopping"]);
    let slow = Vec::from_iter(under_way.iter().copied().filter(|pod| pod.step_seconds > Some(SLOW_STEP_SECONDS)));
    let failing = [("a CNI DEL is owed, and fails,", "owing-del"), ("the teardown fails", "retrying")];
    let failing = failing.iter().filter_map(|(what, phase)| Some(format!("{what} for {}", list(&in_phase(&[phase]))?)));
    let failing: Vec<_> = failing.collect();
    if !failing.is_empty() {
        let fix = "mend the cause that `belay explain POD` gives; if a plugin is gone for good, see `belay abandon`";
        failed(failing.join("; "), fix)
    } else if let Some(slow) = list(&slow) {
        warning(format!("the teardown is slow for {slow}"), "see what it waits on with `belay explain POD`")
    } else {
        ok(format!("none fails; {} under way", under_way.len()))
    }
}

fn list(pods: &[&Pod]) -> Option<String> {
    let name = |pod: &&Pod| {
        let step = pod.step.as_deref().unwrap_or_default();
        format!("{} ({step}, {})", full_name(pod), duration(pod.step_seconds.unwrap_or_default()))
    };
    let mut names: Vec<_> = pods.iter().take(PODS_NAMED).map(name).collect();
    names.extend((pods.len() > PODS_NAMED).then(|| format!("and {} more", pods.len() - PODS_NAMED)));
    (!names.is_empty()).then(|| names.join(", "))
}
