//! A daemon with the busybox image, and pods to put containers in.

use std::ops::Deref;
use std::path::PathBuf;

use belay_lab::api::{
    ContainerConfig, ContainerState, ContainerStatus, IdMapping, NamespaceMode, PodSandboxConfig, UserNamespace,
};
use belay_lab::cri::Call;
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;
use belay_lab::process::Process;

const IMAGE: &str = "lab.test/busybox:latest";

/// Makes two tests of each `async fn NAME(rig: &mut Rig<'_>) -> Result<()>`. After `gated:`, the OCI runtime stops at
/// the gates in `node.oci`. Each test ends with a sweep, and must leave the node clean.
macro_rules! with_each_runtime {
    (gated: $($body:ident),+ $(,)?) => { $(with_each_runtime!(@one $body, true);)+ };
    ($($body:ident),+ $(,)?) => { $(with_each_runtime!(@one $body, false);)+ };
    (@one $body:ident, $gated:literal) => {
        mod $body {
            #[test]
            fn crun() {
                crate::rig::test("crun", $gated, super::$body);
            }

            #[test]
            fn runc() {
                crate::rig::test("runc", $gated, super::$body);
            }
        }
    };
}

pub fn test(runtime: &str, gated: bool, body: impl AsyncFnOnce(&mut Rig) -> Result<()>) {
    on_node(async |node| {
        let runtime = if gated { node.wrap_oci_runtime(runtime)? } else { runtime.into() };
        run(node, node.launcher().oci_runtime(runtime).failpoints().start().await?, body).await
    })
}

/// Every pod runs in gVisor, and runsc stops at the gates in `node.oci`.
pub fn test_in_gvisor(body: impl AsyncFnOnce(&mut Rig) -> Result<()>) {
    on_node(async |node| {
        let handler = format!("gvisor={}", node.wrap_oci_runtime(belay_lab::daemon::RUNSC)?.display());
        let mut belay = node.launcher().flag("--runtime-handler", handler).failpoints().start().await?;
        belay.cri = belay.with_handler("gvisor");
        run(node, belay, body).await
    })
}

async fn run(node: &Node, belay: Daemon, body: impl AsyncFnOnce(&mut Rig) -> Result<()>) -> Result<()> {
    node.cni.install(&Network::bridge("lab", "10.88.0.0/16"))?;
    let mut rig = Rig { node, belay, registry: Registry::start(node).await? };
    rig.registry.stand_in_for(node, "lab.test")?;
    rig.install("busybox", &Image::busybox()?).await?;
    body(&mut rig).await?;
    rig.belay.sweep_clean().await
}

/// It derefs to its daemon's client.
pub struct Rig<'a> {
    pub node: &'a Node,
    pub belay: Daemon,
    registry: Registry,
}

impl Deref for Rig<'_> {
    type Target = Cri;

    fn deref(&self) -> &Cri {
        &self.belay
    }
}

impl Rig<'_> {
    /// Pulls an image and returns its name. This takes the baseline afresh, so it comes before any pod.
    pub async fn install(&mut self, name: &str, image: &Image) -> Result<String> {
        self.registry.push(name, &image.build());
        let name = format!("lab.test/{name}:latest");
        self.pull(&name).await?;
        self.belay.mark_baseline().await?;
        Ok(name)
    }

    /// Runs a script in a new folder, which is returned. What it mounts becomes part of the baseline.
    pub async fn volume(&mut self, script: &str) -> Result<PathBuf> {
        let dir = self.node.dir.join("volume");
        sh(format!("mkdir {0}; cd {0}; {script}", dir.display())).await?;
        self.belay.mark_baseline().await?;
        Ok(dir)
    }

    /// On the host's network, which is the quickest.
    pub async fn pod(&self) -> Result<Pod> {
        self.pod_of(pod("web").host_network()).await
    }

    pub async fn pod_of(&self, config: PodSandboxConfig) -> Result<Pod> {
        Ok(Pod { id: self.run(&config).await?, cri: self.belay.cri.clone(), config })
    }

    pub async fn state(&self, id: &str) -> Result<ContainerState> {
        Ok(self.container_status(id).await?.state())
    }
}

#[derive(Clone)]
pub struct Pod {
    pub id: String,
    pub config: PodSandboxConfig,
    cri: Cri,
}

impl Pod {
    pub fn create(&self, config: &ContainerConfig) -> Call<String> {
        self.cri.create_container(&self.id, &self.config, config)
    }

    pub async fn launch(&self, config: &ContainerConfig) -> Result<String> {
        self.cri.launch(&self.id, &self.config, config).await
    }

    /// Launches a container, and waits for its first line of output.
    pub async fn launch_until_ready(&self, config: &ContainerConfig) -> Result<String> {
        let id = self.launch(config).await?;
        let log = self.cri.container_status(&id).await?.log_path;
        eventually(async || log_lines(&log)?.pop().context("no output yet")).await?;
        Ok(id)
    }

    pub async fn finish(&self, config: &ContainerConfig) -> Result<ContainerStatus> {
        self.cri.exited(&self.launch(config).await?).await
    }

    /// Runs a container that must succeed, removes it, and returns what it printed, less the last newline.
    pub async fn output(&self, config: &ContainerConfig) -> Result<String> {
        let status = self.finish(config).await?;
        let output = log_lines(&status.log_path)?.into_iter().map(|line| line.text).collect::<Vec<_>>().join("\n");
        ensure!(status.exit_code == 0, "{:?} ended with {}: {output}", config.command, status.exit_code);
        self.cri.remove_container(&status.id).await?;
        std::fs::remove_file(status.log_path)?;
        Ok(output)
    }

    /// Creates and starts a container, for a test that expects either to fail.
    pub async fn attempt(&self, config: &ContainerConfig) -> Result<(), tonic::Status> {
        let id = self.create(config).await?;
        let started = self.cri.start_container(&id).await;
        self.cri.remove_container(&id).await?;
        started
    }
}

/// A busybox that waits until it is stopped.
pub fn idle(name: &str) -> ContainerConfig {
    container(name, IMAGE)
}

/// A busybox that runs a script, which ends at the first command that fails.
pub fn script(text: &str) -> ContainerConfig {
    idle("script").command(&["sh", "-ec", text])
}

pub fn user_namespace_ids() -> Vec<IdMapping> {
    vec![IdMapping { host_id: 100_000, container_id: 0, length: 65_536 }]
}

pub fn in_user_namespace(pod: PodSandboxConfig) -> PodSandboxConfig {
    let users =
        UserNamespace { mode: NamespaceMode::Pod.into(), uids: user_namespace_ids(), gids: user_namespace_ids() };
    pod.with(|pod| pod.namespaces().userns_options = Some(users))
}

/// What the OCI runtime is told about a container that has not ended.
pub fn spec_of(belay: &Daemon, id: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(belay.state.join("containers").join(id).join("config.json"))?)?)
}

/// For a script: waits until `release` is called.
pub const AWAIT_RELEASE: &str = "until [ -e /tmp/go ]; do sleep 0.05; done";

/// Works without the daemon.
pub fn release(id: &str) -> Result<()> {
    Ok(std::fs::write(belay_lab::inspect::root_of(id)?.join("tmp/go"), "")?)
}

pub fn monitor_of(id: &str) -> Result<u32> {
    let is_monitor = |one: &Process| one.name == "belay-monitor" && one.cgroups().contains(id);
    Ok(Process::all().into_iter().find(is_monitor).context("the container has no monitor")?.pid)
}

pub async fn until_empty(id: &str) -> Result<()> {
    eventually(async || {
        let left = processes_of(id);
        ensure!(left.is_empty(), "still running: {left:?}");
        Ok(())
    })
    .await
}

#[derive(Debug)]
pub struct LogLine {
    pub stream: String,
    pub is_partial: bool,
    pub text: String,
}

/// Fails unless each whole line is in the CRI format.
pub fn log_lines(path: &str) -> Result<Vec<LogLine>> {
    let parse = |line: &str| {
        let [time, stream @ ("stdout" | "stderr"), tag @ ("F" | "P"), text] =
            line.splitn(4, ' ').collect::<Vec<_>>()[..]
        else {
            bail!("not a CRI log line: {line}")
        };
        let shape = time.replace(|c: char| c.is_ascii_digit(), "0");
        ensure!(shape == "0000-00-00T00:00:00.000000000Z", "not a time in nanoseconds: {time}");
        Ok(LogLine { stream: stream.into(), is_partial: tag == "P", text: text.into() })
    };
    let log = std::fs::read(path)?;
    String::from_utf8_lossy(&log).split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(parse).collect()
}

/// The size of a long test: `BELAY_TEST_ROUNDS=full` asks for the second.
pub fn rounds(usual: u64, full: u64) -> u64 {
    if std::env::var("BELAY_TEST_ROUNDS").is_ok_and(|value| value == "full") { full } else { usual }
}
