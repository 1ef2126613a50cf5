//! belay as an operator meets it: its commands, its settings, its metrics and its log.

mod abandon;
mod audit;
mod commands;
mod containerd;
mod deferred;
mod doctor;
mod explain;
mod logs;
mod metrics;
mod settings;

use std::process::Stdio;

use belay_lab::daemon::belay_binary;
use belay_lab::prelude::*;

/// What a command printed, and its exit code.
#[derive(Debug)]
struct Said {
    code: i32,
    stdout: String,
    stderr: String,
}

/// Runs a shell line as a person would type it, with the `belay` under test first on PATH.
async fn typed(line: impl AsRef<str>) -> Result<Said> {
    let line = line.as_ref();
    let binary = belay_binary();
    let path = format!("{}:{}", binary.parent().context("no directory")?.display(), std::env::var("PATH")?);
    let mut shell = tokio::process::Command::new("bash");
    shell.args(["-o", "pipefail", "-ec", line]).env("PATH", path).stdin(Stdio::null()).kill_on_drop(true);
    let output = bounded(line, shell.output()).await??;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Said { code: output.status.code().context("killed")?, stdout, stderr })
}

/// Demands this exit code, and these words on stdout or stderr. Returns stdout.
async fn says(line: impl AsRef<str>, code: i32, words: &[&str]) -> Result<String> {
    let (line, said) = (line.as_ref(), typed(&line).await?);
    let missing: Vec<_> =
        words.iter().filter(|&word| !said.stdout.contains(word) && !said.stderr.contains(word)).collect();
    let Said { stdout, stderr, .. } = &said;
    ensure!(
        said.code == code && missing.is_empty(),
        "`{line}`: code {}, without {missing:?}:\n{stdout}{stderr}",
        said.code
    );
    Ok(said.stdout)
}

async fn json_of(line: impl AsRef<str>, code: i32) -> Result<Value> {
    Ok(serde_json::from_str(&says(format!("{} -o json", line.as_ref()), code, &[]).await?)?)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().expect("a list")
}

fn holds_lease(node: &Node, id: &str) -> bool {
    node.cni.leases().iter().any(|(_, owner)| owner == id)
}

/// Stops a new pod whose DEL fails for as long as the gate is kept.
async fn stop_with_failing_del(node: &Node, belay: &Daemon, name: &str) -> Result<(String, belay_lab::gate::Gate)> {
    let id = belay.run(&pod(name)).await?;
    let del = node.cni.fail("DEL:before", "the agent is away");
    belay.stop(&id).await.failed(&["the agent is away"])?;
    Ok((id, del))
}

/// Has no gates and makes no firewall rules, so a lease is all that outlives a pod's namespace.
fn plain_network() -> Network {
    Network::bridge("lab", "10.88.0.0/16")
}
