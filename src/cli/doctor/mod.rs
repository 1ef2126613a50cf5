//! `belay doctor`: whether this host can run pods with these settings, and what to do where it cannot.

mod daemon;
mod finding;
mod host;
pub mod kubelet;
mod limits;
mod network;
pub mod nri;
mod registries;
mod runtimes;

use serde::Serialize;

use self::finding::{Finding, Status};
use super::output::{BAD, BUSY, GOOD, Output, Page, cell, plain};
use super::settings::Flags;
use crate::base::error::Result;
use crate::kube::KubeletSettings;

#[derive(Serialize)]
struct Report {
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

/// Says whether no check failed.
pub async fn doctor(flags: &Flags, pods: u32, output: &Output) -> Result<bool> {
    let daemon::Inspection { config, monitor, plugin_error, settings, teardowns, nri } = daemon::inspect(flags).await?;
    let config = &config;
    let process = limits::Limits::of_daemon_or_self(&config.socket);
    let kubelet = KubeletSettings::find();
    let findings = [
        ("settings", settings),
        ("kernel", host::kernel(crate::host::kernel_version())),
        ("cgroups", host::cgroups(config)),
        ("overlayfs", host::overlayfs(&config.root)),
        ("oci-runtime", runtimes::oci_runtime(config).await),
        ("handlers", runtimes::handlers(config).await),
        ("cdi", runtimes::cdi(config)),
        ("selinux", runtimes::selinux(config)),
        ("monitor", host::monitor(monitor)),
        ("cni-config", network::config(config)),
        ("cni-plugins", network::plugins(config, plugin_error).await),
        ("nri", nri),
        ("registries", registries::hosts(config)),
        ("kubeconfig", kubelet::kubeconfig(config).await),
        ("static-pods", kubelet::static_pods(config, &kubelet)),
        ("image-pulls", kubelet::image_pulls(&kubelet)),
        ("open-files", process.open_files(pods.into())),
        ("file-locks", process.file_locks()),
        ("pids", limits::pids(pods.into())),
        ("inotify", limits::inotify(pods.into())),
    ];
    let findings = findings.into_iter().chain(teardowns.map(|finding| ("teardowns", finding)));
    let report = Report { checks: findings.map(|(name, finding)| Check { name, finding }).collect() };
    output.show(&report, describe)?;
    Ok(report.checks.iter().all(|check| check.finding.status != Status::Failed))
}

fn describe(report: &Report) -> Page {
    let mut rows = Vec::new();
    for Check { name, finding } in &report.checks {
        let status = match finding.status {
            Status::Ok => cell(GOOD, "ok"),
            Status::Warning => cell(BUSY, "warning"),
            Status::Failed => cell(BAD, "FAILED"),
        };
        rows.push(vec![plain(name), status, plain(&finding.detail)]);
        rows.extend(finding.fix.iter().map(|fix| vec![plain(""), plain(""), plain(format!("fix: {fix}"))]));
    }
    Page::default().table(&["CHECK", "STATUS", "DETAIL"], rows)
}
