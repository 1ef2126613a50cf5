//! Pod sandboxes, from the socket down to the real CNI plugins.

mod authority;
mod bad_input;
mod cancel;
mod cgroups;
mod cni_config;
mod cni_versions;
mod containers;
mod deferred_dels;
mod hangs;
mod lifecycle;
mod manifests;
mod namesakes;
mod namespaces;
mod network;
mod pending_dels;
mod plugins;
mod recovery;
mod replies;
mod retries;
mod server;

use std::path::PathBuf;

use belay_lab::gate::Gate;
use belay_lab::prelude::*;

/// A create whose plugin has done its work and hangs. Only the first ADD hangs.
struct Hung {
    id: String,
    run: belay_lab::cri::Call<String>,
    gate: Gate,
}

async fn hang(node: &Node, cri: &Cri, pod: &api::PodSandboxConfig) -> Result<Hung> {
    let mut gate = node.cni.hold_first(1, "ADD:after");
    let run = cri.run(pod);
    let id = gate.reached().await?.subject;
    ensure!(holds_lease(node, &id), "the plugin leased nothing");
    Ok(Hung { id, run, gate })
}

fn holds_lease(node: &Node, id: &str) -> bool {
    node.cni.leases().iter().any(|(_, owner)| owner == id)
}

async fn listed(cri: &Cri) -> Result<Vec<String>> {
    Ok(cri.list().await?.into_iter().map(|sandbox| sandbox.id).collect())
}

/// Waits for belay to finish a rollback that nobody asked for.
async fn gone(cri: &Cri, id: &str) -> Result<()> {
    eventually(async || cri.status(id).await.refused(Code::NotFound, &[]).map(drop)).await
}

/// Waits for Status to report the network as ready, or as not ready with these words.
async fn network_is(cri: &Cri, ready: bool, words: &[&str]) -> Result<()> {
    eventually(async || {
        let conditions = cri.conditions().await?;
        let network = conditions.iter().find(|condition| condition.r#type == "NetworkReady").context("no condition")?;
        ensure!(network.status == ready && words.iter().all(|word| network.message.contains(word)), "{network:?}");
        Ok(())
    })
    .await
}

/// A namespace pin or file of a sandbox.
fn part(belay: &Daemon, id: &str, name: &str) -> PathBuf {
    if name == "net" { belay_lab::netns::pin_of(id) } else { belay.state.join("pods").join(id).join(name) }
}

/// Runs a script in a sandbox's network, IPC and UTS namespaces.
async fn in_pod(belay: &Daemon, id: &str, script: &str) -> Result<String> {
    let pins = ["net", "ipc", "uts"].map(|kind| format!("--{kind}={}", part(belay, id, kind).display())).join(" ");
    sh(format!("nsenter {pins} bash -ec {}", belay_lab::process::quote(script))).await
}
