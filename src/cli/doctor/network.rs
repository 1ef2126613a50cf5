//! The CNI config, and the plugins that it names.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use super::finding::{Finding, failed, ok, warning};
use crate::base::error::{Context, Result};
use crate::cli::config::Config;
use crate::network::config::Network;
use crate::network::template;

const TIMEOUT: Duration = Duration::from_secs(20);

pub fn config(config: &Config) -> Finding {
    if let Some(Err(error)) = config.cni_conf_template.as_ref().map(|file| template::render(file, "192.0.2.0/24")) {
        return failed(error, "mend the template, or unset cni-conf-template");
    }
    match Network::read(&config.cni_conf_dir, &config.cni_bin_dir) {
        Ok((file, network)) => ok(format!("{}: network {}, CNI {}", file.display(), network.name, network.version)),
        Err(error) => failed(
            error,
            "install the cluster's network add-on, or mend or remove the file; only the first by name is read",
        ),
    }
}

/// `status_error` is what a running daemon has heard from the plugins.
pub async fn plugins(config: &Config, status_error: Option<String>) -> Finding {
    let Ok((_, network)) = Network::read(&config.cni_conf_dir, &config.cni_bin_dir) else {
        return warning("not checked, since there is no usable CNI config", "mend that first");
    };
    let names: Vec<_> = network.program_names().collect();
    let missing: Vec<_> = names.iter().filter_map(|name| Some(network.program(name).err()?.message)).collect();
    if !missing.is_empty() {
        let fix = "install the plugins (Debian: apt install containernetworking-plugins), or add their directory to cni-bin-dir";
        return failed(missing.join("; "), fix);
    }
    for program in names.iter().filter_map(|name| network.program(name).ok()) {
        let path = program.display();
        let wanted = &network.version;
        match versions_of(&program, wanted).await {
            Ok(versions) if versions.contains(wanted) => {}
            Ok(versions) => {
                let detail = format!("{path} speaks CNI {}, and the config asks for {wanted}", versions.join(", "));
                return failed(detail, "upgrade the plugin, or lower \"cniVersion\" in the config");
            }
            Err(error) => {
                let fix = "check that it is a CNI plugin, built for this machine";
                return warning(format!("{path} does not say which CNI versions it speaks: {error}"), fix);
            }
        }
    }
    match status_error {
        Some(error) => failed(error, "see the log of the network add-on's agent on this node"),
        None => ok(names.join(", ")),
    }
}

/// Not through the daemon's way of calling plugins, which makes cgroups and needs root.
async fn versions_of(program: &Path, version: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        supported_versions: Vec<String>,
    }

    let mut command = tokio::process::Command::new(program);
    command.env("CNI_COMMAND", "VERSION").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut plugin = command.kill_on_drop(true).spawn()?;
    if let Some(mut stdin) = plugin.stdin.take() {
        // A plugin may answer without reading.
        let _ = stdin.write_all(format!("{{\"cniVersion\":\"{version}\"}}").as_bytes()).await;
    }
    let output = tokio::time::timeout(TIMEOUT, plugin.wait_with_output()).await.context("no answer")??;
    Ok(serde_json::from_slice::<Answer>(&output.stdout).context("its answer is unreadable")?.supported_versions)
}
