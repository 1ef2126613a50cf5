//! Under a real kubelet, pods are deleted at random instants of starts that are held in every phase. Beside them, pods
//! that are as slow and that nobody deletes must start at their first attempt.

use std::cell::RefCell;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use super::{Faults, Tally, dice};
use crate::race::stage::Stage;
use crate::runtimes::Runtime;
use belay_lab::api::ContainerState;
use belay_lab::cluster::{Cluster, Hold, Kubelet, Manifest, Pod, Site, StaticPod, Wait};
use belay_lab::cni::Network;
use belay_lab::node::Node;
use belay_lab::registry::Registry;
use belay_lab::wait::{eventually, stretch};

const GRACE: Duration = Duration::from_secs(4);
/// How long a pod may outlast its grace period.
const MARGIN: Duration = Duration::from_secs(5);
const DELETED_AT_A_TIME: usize = 10;
const SLOW_AT_A_TIME: usize = 3;

#[derive(Clone, Copy, Debug, clap::Args, Serialize, Deserialize)]
pub struct Deletions {
    #[arg(default_value_t = 500)]
    pub count: usize,
    /// Slow pods that nobody deletes while they start
    #[arg(long, default_value_t = 100)]
    pub slow: usize,
    /// Turns on kubelet's feature gate EventedPLEG
    #[arg(long)]
    pub evented: bool,
}

pub async fn set_stage<'a>(node: &'a Node, runtime: Runtime, network: &Network) -> Result<Stage<'a>> {
    ensure!(runtime == Runtime::Belay, "this storm is for belay; hack/bench-delete compares it with containerd");
    Stage::set_with(node, runtime, node.launcher().gated_oci_runtime()?, network).await
}

pub async fn start_cluster<'a>(stage: &mut Stage<'a>, is_evented: bool) -> Result<(Cluster<'a>, Kubelet)> {
    let cluster = Cluster::start(stage.node).await?;
    cluster.install_kubeconfig()?;
    let gates = json!({"featureGates": {"EventedPLEG": is_evented}});
    let kubelet = cluster.kubelet(&stage.daemon.socket).config(gates).start(&cluster).await?;
    stage.daemon.mark_baseline().await?;
    Ok((cluster, kubelet))
}

struct Storm<'a> {
    stage: &'a Stage<'a>,
    cluster: &'a Cluster<'a>,
    site: Site<'a>,
    holds: Tally,
    /// How long each pod outlasted its deletion.
    times: RefCell<Vec<Duration>>,
}

/// `late` counts the pods that outlast their grace period by more than the margin.
pub async fn run(
    stage: &Stage<'_>,
    cluster: &Cluster<'_>,
    faults: &Faults,
    late: &mut usize,
    seed: u64,
    size: Deletions,
) -> Result<String> {
    let site = Site { node: stage.node, registry: &Registry::start(stage.node).await? };
    let images_before = stage.daemon.list_images().await?;
    let storm = &Storm { stage, cluster, site, holds: Tally::default(), times: RefCell::default() };
    let deleted = stream::iter(0..size.count).for_each_concurrent(DELETED_AT_A_TIME, async |number| {
        let name = format!("deleted-{number}");
        faults.note(storm.delete_one(&name, dice(seed, number)).await.context(name));
    });
    let slow = stream::iter(0..size.slow).for_each_concurrent(SLOW_AT_A_TIME, async |number| {
        let name = format!("slow-{number}");
        faults.note(storm.start_slowly(&name, dice(seed, size.count + number)).await.context(name));
    });
    tokio::join!(deleted, slow);

    for image in stage.daemon.list_images().await?.iter().filter(|image| !images_before.contains(image)) {
        stage.daemon.remove_image(&image.id).await?;
    }
    let mut pre_stops = 0;
    for directory in fs::read_dir(storm.notes(""))? {
        let directory = directory?.path();
        pre_stops += usize::from(directory.join("began").exists());
        if directory.join("began").exists() != directory.join("finished").exists() {
            faults.add(format!("a preStop hook was cut short: {}", directory.display()));
        }
    }
    if pre_stops < size.slow {
        faults.add(format!("{} pods were deleted while they ran, and only {pre_stops} preStop hooks began", size.slow));
    }
    let mut times = storm.times.take();
    times.sort();
    *late = times.iter().filter(|time| **time > stretch(GRACE + MARGIN)).count();
    let (median, slowest) = times.get(times.len() / 2).zip(times.last()).context("no pod has gone")?;
    Ok(format!(
        "{} pods with a grace period of {GRACE:?} went in a median of {median:.1?} and {slowest:.1?} at most, beside {} slow \
         ones; {pre_stops} preStop hooks ran; deleted while held in: {}",
        times.len(),
        size.slow,
        storm.holds
    ))
}

enum Placed {
    Ordinary(Pod),
    Static(StaticPod),
}

impl Storm<'_> {
    fn notes(&self, name: &str) -> PathBuf {
        self.stage.node.dir.join("notes").join(name)
    }

    /// A third of the pods are static, and a third have a second container. Returns kubelet's name for the pod too.
    async fn place(
        &self,
        name: &str,
        wait: Option<Wait>,
        dice: &mut fastrand::Rng,
    ) -> Result<(Placed, String, Option<Hold>)> {
        let static_pod = (dice.u8(..3) == 0).then(|| StaticPod::new(name));
        let pod_name = static_pod.as_ref().map_or(name, |pod| &pod.name).to_owned();
        fs::create_dir_all(self.notes(name))?;
        let mut manifest = Manifest::new(name, &self.stage.client.image)
            .spec(json!({"terminationGracePeriodSeconds": GRACE.as_secs()}))
            .host_path("notes", &self.notes(name))
            .hook("preStop", "touch /notes/began; sleep 1.5; touch /notes/finished");
        if dice.u8(..3) == 0 {
            manifest = manifest.add("containers", "next", "trap 'exit 0' TERM; sleep 86400 & wait", json!({}));
        }
        let mut hold = None;
        if let Some(wait) = wait {
            let (held, changed) = self.site.hold(wait, &pod_name, manifest)?;
            hold = Some(held);
            manifest = changed;
        }
        let placed = match static_pod {
            Some(pod) => pod.write(&manifest).map(|()| Placed::Static(pod))?,
            None => Placed::Ordinary(self.cluster.pods.create(&manifest).await?),
        };
        Ok((placed, pod_name, hold))
    }

    /// Half of the deletions count from the pod's creation, and the others from its arrival at the hold.
    async fn delete_one(&self, name: &str, mut dice: fastrand::Rng) -> Result<()> {
        let wait = Wait::ALL.get(dice.usize(..=Wait::ALL.len())).copied();
        let (placed, _, mut hold) = self.place(name, wait, &mut dice).await?;
        if let Some((hold, wait)) = hold.as_mut().zip(wait).filter(|_| dice.bool()) {
            hold.reached().await?;
            self.holds.add(wait.name());
        }
        sleep(Duration::from_millis(dice.u64(..2000))).await;
        // A manifest never ends a hook, and ends a start only after kubelet's next look at the directory.
        if matches!((&placed, wait), (Placed::Static(_), Some(Wait::OciStart | Wait::PostStart))) {
            drop(hold);
        }
        let took = self.delete(placed).await?;
        self.times.borrow_mut().push(took);
        Ok(())
    }

    async fn delete(&self, placed: Placed) -> Result<Duration> {
        let asked = Instant::now();
        match placed {
            Placed::Ordinary(pod) => {
                pod.delete().await?;
                Ok(pod.gone().await?.saturating_duration_since(asked))
            }
            // The address is the first thing that a pod gets and the last that it loses. kubelet may still begin a start
            // that it had queued, so having none counts only once the time is up.
            Placed::Static(pod) => {
                pod.remove()?;
                let mut took = Duration::ZERO;
                loop {
                    if self.stage.node.cni.has_lease_for(&pod.name) {
                        took = asked.elapsed();
                        ensure!(took < belay_lab::wait::time_limit(), "it still has its address");
                    } else if asked.elapsed() > GRACE + MARGIN {
                        return Ok(took);
                    }
                    sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }

    async fn start_slowly(&self, name: &str, mut dice: fastrand::Rng) -> Result<()> {
        // A dead mount cannot come back.
        let wait = dice.choice(Vec::from_iter(Wait::ALL.into_iter().filter(|wait| *wait != Wait::DeadMount)));
        let (placed, pod_name, hold) = self.place(name, wait, &mut dice).await?;
        let mut hold = hold.context("it has a hold")?;
        hold.reached().await?;
        if let Placed::Static(pod) = &placed {
            fs::File::open(&pod.file)?.set_modified(std::time::SystemTime::now())?;
        }
        sleep(Duration::from_millis(dice.u64(1500..6000))).await;
        drop(hold);
        let daemon = &self.stage.daemon;
        let main = eventually(async || {
            let mut all = daemon
                .list_containers()
                .await?
                .into_iter()
                .filter(|one| one.state() == ContainerState::ContainerRunning);
            all.find(|one| one.labels["io.kubernetes.pod.name"] == pod_name).context("it is not running")
        })
        .await?;
        // The mirror pod is Ready only once the postStart hook is over.
        let is_ready = |pod: &Pod| pod.name == pod_name && Pod::is_ready(&pod.latest());
        eventually(async || self.cluster.pods.existing().into_iter().find(is_ready).context("it is not Ready")).await?;
        ensure!(!daemon.log().contains(&format!("/{pod_name} aborted")), "a call was aborted");
        ensure!(self.stage.node.cni.adds_for(&pod_name).len() == 1, "it had a second sandbox");
        ensure!(main.metadata.unwrap_or_default().attempt == 0, "its container was restarted");
        self.delete(placed).await.map(drop)
    }
}
