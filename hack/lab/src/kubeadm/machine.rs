//! A throwaway node inside this one, with a disk that survives its reboots.
//!
//! It runs this same program again, which then only answers requests on a socket: see [`serve_if_machine`].

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};

use crate::census::{Census, Kind};
use crate::cluster::{ADDRESS, BRIDGE};
use crate::harness::IN_NODE;
use crate::node::Node;
use crate::process::{quote, send, sh, sh_within};
use crate::wait::{bounded, eventually, time_limit};

const SOCKET: &str = "BELAY_MACHINE_SOCKET";

#[derive(Serialize, Deserialize)]
enum Request {
    Shell(String),
    TakeBaseline,
    CheckCensus,
}

pub struct Machine {
    pub name: &'static str,
    pub address: &'static str,
    pub disk: PathBuf,
    /// The start of the path of each of its logs.
    logs: PathBuf,
    running: Option<Child>,
}

impl Machine {
    pub(super) fn new(node: &Node, name: &'static str, address: &'static str) -> Self {
        Self { name, address, disk: node.dir.join(name), logs: node.log_path(name).with_extension(""), running: None }
    }

    pub(super) async fn power_on(&mut self) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.logs.with_extension("log"))?;
        let mut command = Command::new(IN_NODE);
        command.arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
        command.env(SOCKET, self.socket()).env("MACHINE_LOGS", &self.logs);
        command.env("PATH", format!("/usr/local/bin:{}", std::env::var("PATH")?));
        // The machine cannot see our processes, so it is handed our network namespace.
        command.stdin(File::open("/proc/self/ns/net")?).stdout(log.try_clone()?).stderr(log);
        // A group of its own keeps a Ctrl-C in hack/cluster's shell from it.
        self.running = Some(command.process_group(0).spawn()?);
        eventually(async || self.sh("true").await).await?;
        let (disk, name, address) = (quote(&self.disk.to_string_lossy()), self.name, self.address);
        let settings = format!("disk={disk} name={name} address={address} gateway={ADDRESS} bridge={BRIDGE}");
        self.sh(format!("{settings} outer_net=/proc/$PPID/fd/0\n{}", include_str!("boot.sh"))).await?;
        self.ask(Request::TakeBaseline).await.map(drop)
    }

    /// Kills every process at once. The mounts, cgroups, links and `/run` go with them.
    pub async fn power_off(&mut self) -> Result<()> {
        let mut node = self.running.take().context("the machine is off")?;
        send(node.id().context("the machine has ended")?, Signal::SIGTERM)?;
        bounded("the machine's end", node.wait()).await??;
        Ok(std::fs::remove_file(self.socket())?)
    }

    /// Runs a shell script that must succeed.
    pub async fn sh(&self, script: impl Into<String>) -> Result<String> {
        self.ask(Request::Shell(script.into())).await
    }

    pub async fn write(&self, path: &str, text: &str) -> Result<()> {
        self.sh(format!("mkdir -p $(dirname {path}); printf %s {} >{path}", quote(text))).await.map(drop)
    }

    /// Fails if anything that belongs to a pod is left. The services must have been stopped.
    pub async fn check_census(&self) -> Result<()> {
        self.ask(Request::CheckCensus).await.map(drop)
    }

    async fn ask(&self, request: Request) -> Result<String> {
        let mut stream = UnixStream::connect(self.socket()).await?;
        stream.write_all(&serde_json::to_vec(&request)?).await?;
        stream.shutdown().await?;
        read::<Result<String, String>>(&mut stream).await?.map_err(|error| anyhow!("on {}: {error}", self.name))
    }

    fn socket(&self) -> PathBuf {
        self.disk.with_extension("sock")
    }
}

/// Returns at once, unless this process is the one that a [`Machine`] runs.
pub(super) async fn serve_if_machine(node: &Node) -> Result<()> {
    let Some(socket) = std::env::var_os(SOCKET) else { return Ok(()) };
    let listener = UnixListener::bind(socket)?;
    let mut baseline = Census::default();
    loop {
        let (mut stream, _) = listener.accept().await?;
        let answer = match read(&mut stream).await? {
            // kubeadm waits for images, the control plane and a kubelet, one after another.
            Request::Shell(script) => sh_within(5 * time_limit(), &script).await,
            Request::TakeBaseline => census(node, &[]).await.map(|taken| baseline = taken).map(|()| String::new()),
            Request::CheckCensus => check_census(node, &baseline).await.map(|()| String::new()),
        };
        stream.write_all(&serde_json::to_vec(&answer.map_err(|error| format!("{error:#}")))?).await?;
    }
}

async fn read<T: serde::de::DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}

async fn census(node: &Node, directories: &[&Path]) -> Result<Census> {
    let mut cni = node.cni.clone();
    cni.lease_dir = "/var/lib/cni/networks".into();
    Census::take(&cni, None, directories).await
}

async fn check_census(node: &Node, baseline: &Census) -> Result<()> {
    // Leases survive a reboot, so the baseline may have one that has leaked.
    let leases = sh("find /var/lib/cni -name '[0-9]*'").await?;
    let found = census(node, &["/var/lib/belay".as_ref(), "/run/belay".as_ref()]).await?;
    let left = found.beyond(baseline).keep(|kind, name| match kind {
        Kind::File => !name.starts_with("/var/lib/belay/images/"),
        // kubeadm stops kubelet before the pods, so kubelet's own cgroups stay.
        Kind::Cgroup => name.contains("/crio-") || name.contains("/belay/"),
        Kind::Mount => name != "/run/netns",
        _ => true,
    });
    ensure!(left.is_empty() && leases.is_empty(), "the machine still holds:\n{left}{leases}");
    Ok(())
}
