//! The pieces of work whose steps the sweep cuts.

use belay_lab::api::{ContainerState, LinuxContainerResources, PodSandboxConfig};
use belay_lab::nri::{Plugin, plugin};
use belay_lab::prelude::*;
use belay_lab::rig::{Rig, idle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scenario {
    /// RunPodSandbox.
    Create,
    /// CreateContainer and StartContainer.
    Launch,
    /// PullImage.
    Pull,
    /// PullImage of an image that is here already.
    Repull,
    /// ExecSync.
    Exec,
    /// UpdateContainerResources, before a container's start and after.
    Resize,
    /// StopContainer and RemoveContainer.
    Retire,
    /// RemovePodSandbox, with a container running.
    Teardown,
    /// RemovePodSandbox whose first CNI DEL fails and is deferred, until the second has succeeded.
    Defer,
    /// A start after SIGKILL, with a container running and another pod's create cut short.
    Recovery,
    /// A start after a reboot, which ended a running container.
    Reboot,
}

impl Scenario {
    pub fn pulls(self) -> bool {
        matches!(self, Self::Pull | Self::Repull)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    Plain,
    /// Every pod names the handler `gvisor`.
    Gvisor,
    /// An NRI plugin is connected, and comes back after each restart.
    Nri,
}

/// What stays the same from one trial to the next.
pub struct Stage {
    pub scenario: Scenario,
    pub plugin: Option<Plugin>,
    pub pod: PodSandboxConfig,
    /// Busybox with two layers more.
    app: String,
}

/// What a trial starts from. An id is empty if there is no such thing yet.
#[derive(Clone, Default)]
pub struct Start {
    pub sandbox: String,
    pub container: String,
    pub unstarted: String,
}

impl Stage {
    pub async fn set(node: &Node, scenario: Scenario, setup: Setup) -> Result<(Self, Daemon)> {
        let defers = scenario == Scenario::Defer;
        node.cni.install(&Network::bridge("lab", "10.88.0.0/29").gated().set("ipMasq", defers))?;
        let launcher = node.launcher().gvisor().failpoints().flag("--nri-request-timeout", "1h");
        let mut belay = if defers { launcher.del_hold("0") } else { launcher }.start().await?;
        belay.cri = belay.with_handler(if setup == Setup::Gvisor { "gvisor" } else { "" });
        let plugin = if setup == Setup::Nri { Some(plugin("10-a").reconnecting().start().await?) } else { None };
        let device = json!({"name": "0", "containerEdits": {"env": ["DEVICE=0"]}});
        std::fs::create_dir_all("/etc/cdi")?;
        std::fs::write(
            "/etc/cdi/lab.json",
            json!({"cdiVersion": "0.6.0", "kind": "lab.test/gpu", "devices": [device]}).to_string(),
        )?;
        let rig = Rig::new(node, belay).await?;
        let app = Image::busybox()?.layer(Layer::default().file("one", "1").gzip());
        rig.registry.push("app", &app.layer(Layer::default().file("two", "2")).build());
        // From busybox's registry. From another, the first pull alone would download their shared layer.
        let app = "lab.test/app:latest".to_owned();
        // A shared PID namespace brings the most steps.
        let pod = if scenario.pulls() { pod("web").host_network() } else { pod("web").shared_pid() };
        Ok((Self { scenario, plugin, pod, app }, rig.belay))
    }

    pub fn restarts(&self) -> bool {
        matches!(self.scenario, Scenario::Recovery | Scenario::Reboot)
    }

    /// Leaves the daemon down if the scenario `restarts`.
    pub async fn prepare(&self, node: &Node, belay: &mut Daemon) -> Result<Start> {
        let mut start = Start::default();
        if self.scenario != Scenario::Create {
            start.sandbox = belay.run(&self.pod).await?;
        }
        if !matches!(self.scenario, Scenario::Create | Scenario::Launch | Scenario::Defer) && !self.scenario.pulls() {
            start.container = belay.launch(&start.sandbox, &self.pod, &idle("app")).await?;
        }
        match self.scenario {
            Scenario::Repull => drop(belay.pull(&self.app).await?),
            Scenario::Resize => {
                let later = idle("later");
                start.unstarted = belay.create_container(&start.sandbox, &self.pod, &later).await?;
            }
            Scenario::Recovery => {
                let mut add = node.cni.hold("ADD:after");
                let _run = belay.run(&pod("cut"));
                add.reached().await?;
                belay.kill().await?;
            }
            Scenario::Reboot => belay.power_off().await?,
            _ => {}
        }
        Ok(start)
    }

    /// The work itself, as its caller sees it.
    pub async fn act(&self, node: &Node, cri: &Cri, start: &Start) -> Result<()> {
        match self.scenario {
            Scenario::Create => drop(cri.run(&self.pod).await?),
            Scenario::Launch => {
                // These bring the most steps. The volume is relabelled where the host has SELinux.
                let config = idle("app").mount(node.dir.join("volume"), "/volume").with(|config| {
                    config.mounts[0].selinux_relabel = true;
                    config.cdi_devices.push(api::CdiDevice { name: "lab.test/gpu=0".into() });
                });
                cri.launch(&start.sandbox, &self.pod, &config).await?;
            }
            Scenario::Pull | Scenario::Repull => drop(cri.pull(&self.app).await?),
            Scenario::Exec => drop(cri.exec_sync(&start.container, &["true"], 0).await?),
            Scenario::Resize => {
                // Lifting the quota is a step of its own.
                let unlimited = LinuxContainerResources { cpu_quota: -1, cpu_shares: 8, ..Default::default() };
                cri.resize(&start.unstarted, unlimited.clone()).await?;
                cri.resize(&start.container, unlimited).await?;
            }
            Scenario::Retire => {
                cri.stop_container(&start.container, 0).await?;
                cri.remove_container(&start.container).await?;
            }
            Scenario::Teardown => cri.remove(&start.sandbox).await?,
            Scenario::Defer => {
                let del = node.cni.hold_first(1, "DEL:before");
                del.answer("fail");
                cri.remove(&start.sandbox).await?;
                let record = node.launcher().root.join(format!("pods/{}.jsonl", start.sandbox));
                eventually(async || (!record.exists()).then_some(()).context("the DEL is still deferred")).await?;
            }
            Scenario::Recovery | Scenario::Reboot => self.recovered(node, cri, start).await?,
        }
        Ok(())
    }

    /// Waits for what recovery must do unasked.
    pub async fn recovered(&self, node: &Node, cri: &Cri, start: &Start) -> Result<()> {
        let may_stay = |id: &str| id == start.sandbox;
        eventually(async || {
            ensure!(cri.list().await?.iter().all(|sandbox| may_stay(&sandbox.id)), "the cut create is still listed");
            let leases = node.cni.leases();
            let is_due = |(_, owner): &(_, String)| self.scenario == Scenario::Recovery && may_stay(owner);
            ensure!(leases.iter().all(is_due), "still leased: {leases:?}");
            Ok(())
        })
        .await
    }

    /// Shows that a pull, however it ended, left its image whole or absent and does not spoil the next.
    pub async fn check_and_remove_image(&self, belay: &Daemon) -> Result<()> {
        if !belay.list_images().await?.iter().any(|image| image.repo_tags.iter().any(|tag| tag.contains("/app"))) {
            ensure!(self.scenario == Scenario::Pull, "an image that was here is lost");
            belay.pull(&self.app).await?;
        }
        let reader = pod("reader").host_network();
        let sandbox = belay.run(&reader).await?;
        let read = container("read", &self.app).shell("test \"$(cat /one /two)\" = 12");
        let status = belay.exited(&belay.launch(&sandbox, &reader, &read).await?).await?;
        ensure!(status.exit_code == 0, "the image is not whole");
        belay.remove(&sandbox).await?;
        Ok(belay.remove_image(&self.app).await?)
    }
}

pub async fn running_containers(cri: &Cri, sandbox: &str) -> Result<Vec<String>> {
    let containers = cri.list_containers().await?.into_iter().filter(|container| container.pod_sandbox_id == sandbox);
    Ok(containers.filter(|it| it.state() == ContainerState::ContainerRunning).map(|it| it.id).collect())
}
