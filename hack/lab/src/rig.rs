//! A daemon with the busybox image, and pods to put containers in.

use std::ops::Deref;
use std::path::PathBuf;

use crate::api::{ContainerConfig, ContainerState, ContainerStatus, PodSandboxConfig};
use crate::cri::Call;
use crate::prelude::*;

const IMAGE: &str = "lab.test/busybox:latest";

/// It derefs to its daemon's client.
pub struct Rig<'a> {
    pub node: &'a Node,
    pub belay: Daemon,
    /// It also answers for `lab.test`.
    pub registry: Registry,
}

impl Deref for Rig<'_> {
    type Target = Cri;

    fn deref(&self) -> &Cri {
        &self.belay
    }
}

impl<'a> Rig<'a> {
    pub async fn new(node: &'a Node, belay: Daemon) -> Result<Self> {
        let mut rig = Self { node, belay, registry: Registry::start(node).await? };
        rig.registry.stand_in_for(node, "lab.test")?;
        rig.install("busybox", &Image::busybox()?).await?;
        Ok(rig)
    }

    /// Pulls an image and returns its name. This takes the baseline afresh, so it comes before any pod.
    pub async fn install(&mut self, name: &str, image: &Image) -> Result<String> {
        self.registry.push(name, &image.build());
        let name = format!("lab.test/{name}:latest");
        self.pull(&name).await?;
        self.belay.mark_baseline().await?;
        Ok(name)
    }

    /// Runs a script in a new directory, which is returned. What it mounts becomes part of the baseline.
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
