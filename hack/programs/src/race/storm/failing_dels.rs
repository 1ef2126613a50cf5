//! Under a real kubelet, pods are deleted whose CNI DELs fail, hang and heal at random, while the daemon is killed at
//! random. Each name is used by a few pods in turn.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Faults, Tally, dice};
use crate::race::stage::Stage;
use belay_lab::cluster::{Cluster, Manifest};
use belay_lab::cni::Cni;
use belay_lab::gate::Gate;
use belay_lab::wait::stretch;

const GONE_WITHIN: Duration = Duration::from_secs(70);
const AT_A_TIME: usize = 40;
const PODS_PER_NAME: usize = 2;

/// The name of each fault, and what the plugin does at each DEL.
const FAULTS: [(&str, &str); 5] = [
    ("no fault", ""),
    ("fails", "fail"),
    ("hangs", "sleep 3600"),
    ("fails, hangs or works", "case $((RANDOM % 3)) in 0) fail ;; 1) sleep 3600 ;; esac"),
    (FAILED_ADD, "fail"),
];
const FAILED_ADD: &str = "fails after a failed ADD";

#[derive(Clone, Copy, Debug, clap::Args, Serialize, Deserialize)]
pub struct FailingDels {
    #[arg(default_value_t = 500)]
    pub count: usize,
    /// belay's cni-del-hold. Its cni-del-timeout is three times that, as by default
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=20))]
    pub hold: u64,
}

struct Storm<'a> {
    cni: &'a Cni,
    cluster: &'a Cluster<'a>,
    image: &'a str,
    hold: Duration,
    kinds: Tally,
    /// Those that last until the end.
    gates: RefCell<Vec<Gate>>,
    times: RefCell<Vec<Duration>>,
}

pub async fn run(
    stage: &mut Stage<'_>,
    cluster: &Cluster<'_>,
    faults: &Faults,
    seed: u64,
    size: FailingDels,
) -> Result<String> {
    let Stage { node, daemon, client, .. } = stage;
    let (cni, hold) = (&node.cni, Duration::from_secs(size.hold));
    let (kinds, gates, times) = Default::default();
    let storm = &Storm { cni, cluster, image: &client.image, hold, kinds, gates, times };
    let (is_over, kills) = (Cell::new(false), Cell::new(0));
    let deleter = async {
        let numbers = Vec::from_iter(0..size.count);
        let one_name = async |numbers: &[usize]| {
            let name = format!("pod-{}", numbers[0]);
            for &number in numbers {
                faults.note(storm.delete_one(&name, dice(seed, number)).await.context(name.clone()));
            }
        };
        stream::iter(numbers.chunks(PODS_PER_NAME)).for_each_concurrent(AT_A_TIME, one_name).await;
        is_over.set(true);
        Ok(())
    };
    let killer = async {
        let mut dice = dice(seed, size.count);
        while !is_over.get() {
            sleep(Duration::from_secs(2) + hold.mul_f64(2.0 * dice.f64())).await;
            daemon.crash().await?;
            kills.set(kills.get() + 1);
        }
        anyhow::Ok(())
    };
    tokio::try_join!(deleter, killer)?;

    let deferred = daemon.deferred_dels().await?.len();
    ensure!(deferred > 0, "no DEL is deferred, so the storm has shown nothing");
    let healed = Instant::now();
    storm.gates.take();
    faults.note(daemon.no_deferred_del_is_left().await);
    let catching_up = healed.elapsed();
    hits_on_namesakes(cni).into_iter().for_each(|hit| faults.add(hit));
    let mut times = storm.times.take();
    times.sort();
    let (median, slowest) = times.get(times.len() / 2).zip(times.last()).context("no pod has gone")?;
    Ok(format!(
        "{} pods went in a median of {median:.1?} and {slowest:.1?} at most, through {} SIGKILLs; {deferred} DELs were \
         still deferred, and were made within {catching_up:.1?} of the healing; DELs: {}",
        times.len(),
        kills.get(),
        storm.kinds
    ))
}

impl Storm<'_> {
    /// Half of the faults heal at a random time, which may be after the pod has gone.
    async fn delete_one(&self, name: &str, mut dice: fastrand::Rng) -> Result<()> {
        let (kind, script) = FAULTS[dice.usize(..FAULTS.len())];
        // A name whose ADDs keep failing gets no more, so no other pod can use it.
        let name = &if kind == FAILED_ADD { format!("{name}-{}", dice.u32(..)) } else { name.to_owned() };
        let manifest = Manifest::new(name, self.image);
        let (pod, gate) = if kind == FAILED_ADD {
            let (add, mut del) = (self.cni.hold_for(name, "ADD:after"), self.cni.hold_for(name, "DEL:before"));
            add.answer("fail");
            del.answer(script);
            let pod = self.cluster.pods.create(&manifest).await?;
            del.reached().await?;
            self.gates.borrow_mut().push(add);
            (pod, del)
        } else {
            let pod = self.cluster.pods.run(&manifest).await?;
            let uid = pod.uid.clone();
            let del = self.cni.hold_if(name, move |call| call.point == "DEL:before" && call.cni_args().contains(&uid));
            del.answer(script);
            (pod, del)
        };
        if dice.bool() {
            let lasts = self.hold.mul_f64(4.0 * dice.f64());
            tokio::spawn(async move { (sleep(lasts).await, gate).0 });
        } else {
            self.gates.borrow_mut().push(gate);
        }
        self.kinds.add(kind);
        let asked = Instant::now();
        pod.delete().await?;
        let took = pod.gone().await?.saturating_duration_since(asked);
        self.times.borrow_mut().push(took);
        ensure!(took <= stretch(GONE_WITHIN), "its DEL {kind}, and it stayed for {took:.1?}");
        Ok(())
    }
}

/// Each DEL that was sent while a later sandbox of the same name had had its ADD and not yet its DEL.
fn hits_on_namesakes(cni: &Cni) -> Vec<String> {
    let mut connected = HashMap::new();
    let mut hits = Vec::new();
    for call in cni.events() {
        let name = call.pod_name().to_owned();
        match (&*call.point, connected.get(&name)) {
            ("ADD:exit", _) if call.succeeded() => drop(connected.insert(name, call.subject)),
            ("DEL:before", Some(id)) if *id == call.subject => drop(connected.remove(&name)),
            ("DEL:before", Some(id)) => {
                hits.push(format!("the DEL of {} hit {id}, a namesake of {name}", call.subject))
            }
            _ => {}
        }
    }
    hits
}
