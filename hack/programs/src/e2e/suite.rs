//! Kubernetes' `e2e.test`: which of its tests are ours to run, and running one.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tokio::process::Command;

use super::journal::Outcome;
use super::policy;
use belay_lab::cluster::Cluster;

const DIRECTORIES: [&str; 2] = ["test/e2e/common/", "test/e2e/node/"];
const SELECTED: &str = r"\[NodeConformance\]|\[Conformance\]|Pods Extended|UserNamespaces|SidecarContainers|InPlace";
/// The last four are about volumes that kubelet fills by itself.
const LEFT_OUT: &str = r"\[Serial\]|\[Disruptive\]|\[Flaky\]|\[Alpha\]|\[Feature:Alpha\]|\[Feature:OffByDefault\]|\[sig-storage\] (Secrets|ConfigMap|Projected|Downward API)";

/// The full names of the tests, the slowest first so that they do not end a run alone.
pub async fn list(scratch: &Path) -> Result<Vec<String>> {
    let mut command = Command::new("e2e.test");
    command.args(["-ginkgo.dry-run", "-ginkgo.focus", SELECTED, "-ginkgo.skip", LEFT_OUT]).stdout(Stdio::null());
    let is_ours = |test: &Value| {
        let file = test["LeafNodeLocation"]["FileName"].as_str().unwrap_or_default();
        test["State"] == "passed" && DIRECTORIES.iter().any(|directory| file.contains(directory))
    };
    let reports = run_for_reports(command, &scratch.join("list.json")).await?;
    let mut names: Vec<_> = reports.iter().filter(|test| is_ours(test)).map(name_of).collect();
    ensure!(!names.is_empty(), "e2e.test has none of the node tests");
    names.sort_by_key(|name| (!name.contains("MaxContainerBackOff"), !name.contains("[Slow]"), name.clone()));
    names.dedup();
    Ok(names)
}

/// Machines have gone down while these ran.
pub fn is_only_for_the_vm(name: &str) -> bool {
    name.contains("[Slow]") || name.contains("should never report success for a pending container")
}

/// Runs one test, with its output in `log`.
pub async fn run(cluster: &Cluster<'_>, name: &str, log: &Path) -> Result<Outcome> {
    let output = File::create(log)?;
    let report = log.with_extension("json");
    let escaped: String =
        name.chars().flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c])).collect();
    let mut command = Command::new("e2e.test");
    command.args(["-ginkgo.no-color", "-ginkgo.v", "-ginkgo.timeout=2h", "-provider=skeleton", "-disable-log-dump"]);
    command.arg(format!("-ginkgo.focus={escaped}$")).arg("-kubeconfig").arg(&cluster.admin_kubeconfig);
    command.stdout(output.try_clone()?).stderr(output);
    let reports = run_for_reports(command, &report).await?;
    fs::remove_file(report)?;
    let ran = |test: &&Value| name_of(test) == name && test["NumAttempts"] != 0;
    let Some(test) = reports.iter().find(ran) else { bail!("{name} did not start: see {}", log.display()) };
    let message = test["Failure"]["Message"].as_str().unwrap_or_default().to_owned();
    Ok(match test["State"].as_str() {
        // Some tests expect a pod to be refused, and must not pass because the policy refused it.
        _ if String::from_utf8_lossy(&fs::read(log)?).contains(policy::REFUSAL) => Outcome::NeedsVm,
        Some("passed") => Outcome::Passed,
        Some("skipped") => Outcome::Skipped(message),
        _ => Outcome::Failed(message),
    })
}

async fn run_for_reports(mut command: Command, report: &Path) -> Result<Vec<Value>> {
    command.arg("-ginkgo.json-report").arg(report).stdin(Stdio::null()).kill_on_drop(true);
    let status = command.status().await.context("starting e2e.test")?;
    let report = fs::read(report).with_context(|| format!("e2e.test ended with {status}, and wrote no report"))?;
    let Value::Array(reports) = serde_json::from_slice::<Value>(&report)?[0]["SpecReports"].take() else {
        bail!("e2e.test's report lists no tests")
    };
    Ok(reports.into_iter().filter(|report| report["LeafNodeType"] == "It").collect())
}

fn name_of(test: &Value) -> String {
    let parts = test["ContainerHierarchyTexts"].as_array().into_iter().flatten().chain([&test["LeafNodeText"]]);
    parts.filter_map(Value::as_str).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}
