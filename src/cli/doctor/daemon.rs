//! What only a running daemon can tell: the settings that are in force, and the teardowns that fail.

use std::path::{Path, PathBuf};

use super::finding::{Finding, failed, ok, warning};
use super::nri;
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
    pub nri: Finding,
}

pub async fn inspect(flags: &Flags) -> Result<Inspection> {
    let local = flags.resolve()?.config;
    let socket = local.socket.clone();
    let toml = match call(&socket, QUICK, async |mut daemon| daemon.get_settings(GetSettingsRequest {}).await).await {
        Ok(settings) => settings.toml,
        Err(error) => {
            let settings = unreachable(&socket, error);
            let nri = nri::plugins(&local, None);
            return Ok(Inspection { config: local, monitor: None, plugin_error: None, settings, teardowns: None, nri });
        }
    };
    let mut config = flags.resolve_over(&toml)?.config;
    let findings = call(&socket, QUICK, async |mut daemon| daemon.get_findings(GetFindingsRequest {}).await).await?;
    if config.oci_runtime == Flags::default().resolve_over(&toml)?.config.oci_runtime {
        config.oci_runtime = Some(findings.oci_runtime.clone().into());
    }
    Ok(Inspection {
        settings: settings(&socket, &flags.not_in_force(&toml)?),
        teardowns: Some(teardowns(&ask_for_list(&socket).await?.pods, &findings.pods_without_plugin)),
        nri: nri::plugins(&config, Some(&findings)),
        monitor: Some(findings.monitor.into()),
        plugin_error: findings.plugin_error,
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

/// `without_plugin` are the running pods whose DEL would find a plugin missing.
fn teardowns(pods: &[Pod], without_plugin: &[String]) -> Finding {
    let name = |pod: &Pod| {
        let step = pod.step.as_deref().unwrap_or_default();
        let addresses = pod.addresses.iter().map(|address| format!(", keeps {address}")).collect::<String>();
        format!("{} ({step}, {}{addresses})", full_name(pod), duration(pod.step_seconds.unwrap_or_default()))
    };
    let in_phase = |phase: &str| Vec::from_iter(pods.iter().filter(|pod| pod.phase == phase).map(name));
    let under_way = Vec::from_iter(pods.iter().filter(|pod| matches!(&*pod.phase, "aborting" | "stopping")));
    let slow = under_way.iter().filter(|pod| pod.step_seconds > Some(SLOW_STEP_SECONDS)).map(|pod| name(pod));
    let failures = [
        list("a CNI DEL is owed, and fails, for", in_phase("owing-del")),
        list("the teardown fails for", in_phase("retrying")),
    ];
    let warnings = [
        list("the CNI DEL is deferred for", in_phase("del-deferred")),
        list("a CNI plugin is gone, so that the DEL will be deferred, for the running", without_plugin.to_vec()),
        list("the teardown is slow for", slow.collect()),
    ];
    let detail = Vec::from_iter(failures.iter().chain(&warnings).flatten().cloned()).join("; ");
    let fix = "mend the cause that `belay explain POD` gives; if a plugin is gone for good, see `belay abandon`";
    if failures.iter().any(Option::is_some) {
        failed(detail, fix)
    } else if !detail.is_empty() {
        warning(detail, fix)
    } else {
        ok(format!("none fails; {} under way", under_way.len()))
    }
}

fn list(what: &str, mut pods: Vec<String>) -> Option<String> {
    let more = pods.len().saturating_sub(PODS_NAMED);
    pods.truncate(PODS_NAMED);
    pods.extend((more > 0).then(|| format!("and {more} more")));
    (!pods.is_empty()).then(|| format!("{what} {}", pods.join(", ")))
}
