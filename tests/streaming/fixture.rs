//! A daemon with one pod and one idle container.

use belay_lab::prelude::*;
use belay_lab::process::Process;
use belay_lab::request::owned;
use belay_lab::rig::{Pod, Rig, idle};
use tonic::Status;

use crate::client::*;

pub const OUTPUT: &[u32] = &[STDOUT, STDERR, STATUS];
pub const PIPES: &[u32] = &[STDIN, STDOUT, STDERR, STATUS];
pub const TERMINAL: &[u32] = &[STDIN, STDOUT, STATUS, RESIZE];

pub struct Fixture {
    pub belay: Daemon,
    pub pod: Pod,
    pub container: String,
}

pub fn with_pod(body: impl AsyncFnOnce(&Fixture) -> Result<()>) {
    on_node(async |node| {
        let fixture = Fixture::start(node, pod("web")).await?;
        body(&fixture).await?;
        fixture.belay.sweep_clean().await
    });
}

impl Fixture {
    pub async fn start(node: &Node, config: api::PodSandboxConfig) -> Result<Self> {
        Self::on(node.belay().await?, node, config).await
    }

    pub async fn on(belay: Daemon, node: &Node, config: api::PodSandboxConfig) -> Result<Self> {
        let rig = Rig::new(node, belay).await?;
        let pod = rig.pod_of(config).await?;
        let container = pod.launch(&idle("idle")).await?;
        // From here on the container stands still, so a census can be trusted.
        process("sleep").await?;
        Ok(Self { belay: rig.belay, pod, container })
    }

    /// Starts another container in the pod.
    pub async fn launch(&self, name: &str, script: &str, change: fn(&mut api::ContainerConfig)) -> Result<String> {
        self.pod.launch(&idle(name).shell(script).with(change)).await
    }

    pub async fn exec_url(&self, command: &[&str], channels: &[u32]) -> Result<String, Status> {
        let [stdin, stdout, stderr, tty] = wanted(channels);
        let container_id = self.container.clone();
        let cmd = owned(command);
        let request = api::ExecRequest { container_id, cmd, stdin, stdout, stderr, tty };
        Ok(self.belay.runtime().exec(request).await?.into_inner().url)
    }

    pub async fn attach_url(&self, container: &str, channels: &[u32]) -> Result<String, Status> {
        let [stdin, stdout, stderr, tty] = wanted(channels);
        let request = api::AttachRequest { container_id: container.into(), stdin, stdout, stderr, tty };
        Ok(self.belay.runtime().attach(request).await?.into_inner().url)
    }

    pub async fn forward_url(&self, ports: &[i32]) -> Result<String, Status> {
        let request = api::PortForwardRequest { pod_sandbox_id: self.pod.id.clone(), port: ports.into() };
        Ok(self.belay.runtime().port_forward(request).await?.into_inner().url)
    }

    pub async fn exec(&self, transport: Transport, script: &str, channels: &[u32]) -> Result<Client> {
        Client::command(&self.exec_url(&["sh", "-c", script], channels).await?, transport, channels).await
    }

    pub async fn attach(&self, transport: Transport, container: &str, channels: &[u32]) -> Result<Client> {
        Client::command(&self.attach_url(container, channels).await?, transport, channels).await
    }

    pub async fn forward(&self, transport: Transport) -> Result<Client> {
        Client::connect(&self.forward_url(&[]).await?, transport, &[]).await
    }

    pub async fn logs(&self, text: &str) -> Result<()> {
        eventually(async || {
            self.belay.log().contains(text).then_some(()).with_context(|| format!("no {text:?} logged"))
        })
        .await
    }
}

fn wanted(channels: &[u32]) -> [bool; 4] {
    [STDIN, STDOUT, STDERR, RESIZE].map(|channel| channels.contains(&channel))
}

/// Waits for the node's one process of this name.
pub async fn process(name: &str) -> Result<Process> {
    eventually(async || Process::all().into_iter().find(|process| process.name == name).context("no such process"))
        .await
}

/// Waits until a process has stopped writing, and returns how much it wrote.
pub async fn written_until_stalled(pid: u32) -> Result<usize> {
    let mut last = 0;
    eventually(async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let io = std::fs::read_to_string(format!("/proc/{pid}/io"))?;
        let written = io.lines().find_map(|line| line.strip_prefix("wchar: ")).context("no wchar")?.parse()?;
        ensure!(std::mem::replace(&mut last, written) == written && written > 0, "it is still writing");
        Ok(written)
    })
    .await
}
