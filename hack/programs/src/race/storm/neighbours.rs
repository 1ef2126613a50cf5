//! Pods that start, exit and stop beside neighbours that fill all they can of what pods share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tonic::Code;

use super::Faults;
use crate::race::stage::{Client, Stage};
use belay_lab::api::{ContainerState, ListContainerStatsRequest};
use belay_lab::cri::{Call, Refusal};
use belay_lab::image::{Artifact, Image, Layer, noise};
use belay_lab::inspect::processes_of;
use belay_lab::registry::{Fault, Registry, Rule};
use belay_lab::request::container;
use belay_lab::wait::{eventually, stretch, time_limit};

/// How many pods are timed before there is any neighbour.
const QUIET_PODS: usize = 5;
/// How many probes are on their way to a timeout at any time.
const HUNG_PROBES: usize = 4;
const RENAMED_BYTES: u64 = 100 << 20;
/// The last words of a script that has set itself up, and the script that waits for them.
const READY: &str = ": >/tmp/ready";
const AWAIT_READY: &str = "until [ -e /tmp/ready ]; do sleep 0.01; done";

#[derive(Clone, Copy, Debug, clap::Args, Serialize, Deserialize)]
pub struct Neighbours {
    #[arg(default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=3600))]
    pub seconds: u64,
    /// Pulls of four layers each, from a registry that sends a byte a second
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=2000))]
    pub pulls: u16,
    /// Probes that are sent at once, again and again, and must all pass
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..=500))]
    pub probes: u16,
    /// The seconds that each of those has
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=3600))]
    pub probe_timeout: u64,
    /// Processes in the container that keeps forking, and whose probes time out
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=4000))]
    pub processes: u16,
}

/// Returns the summary, and the longest that any timed call took beside the neighbours.
pub async fn run(stage: &Stage<'_>, faults: &Faults, size: Neighbours) -> Result<(String, Duration)> {
    let client = &stage.client;
    let registry = Registry::start(stage.node).await?;
    let pods = TimedPods { client, registry: &registry, count: Cell::new(0) };
    let (quiet, busy) = (Timings::default(), Timings::default());
    for _ in 0..QUIET_PODS {
        pods.live(&quiet).await?;
    }

    let forks = "for i in 1 2 3 4; do (while :; do /bin/true; done) & done";
    let crowd = format!("for i in $(seq {}); do sleep 99999 & done; {forks}; {READY}; wait", size.processes);
    let renames = "while :; do mv /x/a /x/b; mv /x/b /y/b; mv /y/b /x/a; done";
    let renamer = format!("mkdir -p /x/a /y; head -c {RENAMED_BYTES} /dev/urandom >/x/a/file; {READY}; {renames}");
    let renamer = start_neighbour(client, "renamer", &renamer).await?;
    let probed = start_neighbour(client, "probed", &format!("{READY}; sleep 99999")).await?;
    let crowd = start_neighbour(client, "crowd", &crowd).await?;
    let span = Duration::from_secs(size.seconds);
    let pulls = CrawlingPulls::start(client, &registry, size.pulls, span).await?;

    let end = Instant::now() + span;
    let has_ended = || Instant::now() >= end;
    // The hung probes go on until all else is answered, or a call that they hold up would pass once they are gone.
    let is_answered = Cell::new(false);
    let hung_probes =
        (0..HUNG_PROBES).map(|_| repeat(|| is_answered.get(), faults, async || time_out(client, &crowd, &busy).await));
    let checks = async {
        let counts = tokio::join!(
            repeat(has_ended, faults, async || pods.live(&busy).await),
            repeat(has_ended, faults, async || probe_at_once(client, &probed, size).await),
            repeat(has_ended, faults, async || check_usage(client, &renamer, &busy).await),
        );
        is_answered.set(true);
        counts
    };
    let ((lives, bursts, measurements), timeouts) = tokio::join!(checks, join_all(hung_probes));
    faults.note(eventually(async || check_survivors(&crowd, size.processes)).await);
    faults.note(pulls.finish(client).await);
    for name in ["crowd", "probed", "renamer"] {
        faults.note(client.evict(&client.admit(name)?).await);
    }

    let (timeouts, Neighbours { pulls, probes, processes, .. }) = (timeouts.iter().sum::<usize>(), size);
    let summary = format!(
        "{lives} pods lived in {span:?} beside {pulls} crawling pulls, {bursts} bursts of {probes} probes, {timeouts} \
         probes that timed out among {processes} processes, and {measurements} measurements of a renamed directory\n{}",
        busy.table_beside(&quiet)
    );
    Ok((summary, busy.slowest()))
}

/// Runs `check` until `is_over`, and at least once. Returns how often it passed.
async fn repeat(is_over: impl Fn() -> bool, faults: &Faults, check: impl AsyncFn() -> Result<()>) -> usize {
    let mut passes = 0;
    loop {
        match faults.note(check().await) {
            Some(()) => passes += 1,
            None => sleep(Duration::from_secs(1)).await,
        }
        if is_over() {
            return passes;
        }
    }
}

/// Returns the container's id, once its script has got to [`READY`].
async fn start_neighbour(client: &Client, name: &str, script: &str) -> Result<String> {
    let cri = &client.cri;
    let pod = client.admit(name)?;
    let id = cri.launch(&cri.run(&pod).await?, &pod, &container("main", &client.image).shell(script)).await?;
    cri.shell_in(&id, AWAIT_READY).await?;
    Ok(id)
}

async fn time_out(client: &Client, id: &str, timings: &Timings) -> Result<()> {
    let probe = async {
        let answer = client.cri.exec_sync(id, &["sh", "-c", "(setsid sleep 777 &); sleep 777"], 1).await;
        answer.refused(Code::DeadlineExceeded, &[]).map(drop)
    };
    timings.time("ExecSync that times out after 1 s", probe).await
}

async fn probe_at_once(client: &Client, id: &str, size: Neighbours) -> Result<()> {
    let count = size.probes;
    let timeout = stretch(Duration::from_secs(size.probe_timeout)).as_secs_f64().ceil() as i64;
    let answers = join_all((0..count).map(|_| client.cri.exec_sync(id, &["true"], timeout))).await;
    let failed: Vec<_> = answers.iter().filter(|answer| !answer.as_ref().is_ok_and(|it| it.exit_code == 0)).collect();
    ensure!(failed.is_empty(), "{} of {count} probes of `true` failed, the first with {:?}", failed.len(), failed[0]);
    Ok(())
}

async fn check_usage(client: &Client, id: &str, timings: &Timings) -> Result<()> {
    let mut runtime = client.cri.runtime();
    let list = tokio::time::timeout(time_limit(), runtime.list_container_stats(ListContainerStatsRequest::default()));
    let listed = timings.time("ListContainerStats", list).await??.into_inner().stats;
    let stats = listed.into_iter().find(|stats| stats.attributes.as_ref().is_some_and(|it| it.id == id));
    let bytes = stats.and_then(|stats| stats.writable_layer?.used_bytes).map(|bytes| bytes.value);
    let is_right = bytes.is_some_and(|bytes| bytes.abs_diff(RENAMED_BYTES) < RENAMED_BYTES / 10);
    ensure!(is_right, "a container that holds {RENAMED_BYTES} bytes is said to hold {bytes:?}");
    sleep(Duration::from_secs(1)).await;
    Ok(())
}

/// The timeouts must have killed all that the probes started, and nothing else.
fn check_survivors(id: &str, processes: u16) -> Result<()> {
    let commands =
        processes_of(id).into_iter().filter_map(|it| std::fs::read(format!("/proc/{}/cmdline", it.pid)).ok());
    let commands: Vec<_> = commands.collect();
    let sleeping = |seconds| commands.iter().filter(|it| **it == format!("sleep\0{seconds}\0").as_bytes()).count();
    let (of_probes, own) = (sleeping(777), sleeping(99999));
    ensure!(of_probes == 0, "{of_probes} processes of probes that timed out are still running");
    ensure!(own == usize::from(processes), "the container has {own} of its own {processes} processes left");
    Ok(())
}

struct CrawlingPulls {
    pulls: Vec<Call<String>>,
    rules: [Rule; 2],
}

impl CrawlingPulls {
    async fn start(client: &Client, registry: &Registry, count: u16, span: Duration) -> Result<Self> {
        let names: Vec<_> = (0..count).map(|it| registry.push(&format!("crawl-{it}"), &Self::image(it))).collect();
        let configs = registry.on("/crawl- /blobs/sha256:0", Fault::IgnoreRange);
        let mut layers = registry.on("GET /crawl- /blobs/", Fault::Trickle(1));
        let cri = client.cri.with_deadline(span + 10 * time_limit());
        let pulls = names.iter().map(|name| cri.pull(name)).collect();
        // A runtime may bound how many layers it downloads at once, so one is proof enough.
        layers.reached().await?;
        Ok(Self { pulls, rules: [configs, layers] })
    }

    /// A request tells a config from a layer only by its digest. So the config's begins with 0, and no layer's does.
    fn image(index: u16) -> Artifact {
        let layers = (u64::from(index) << 32..).map(|seed| Layer::of([]).file("noise", noise(seed, 4096)));
        let layers = layers.filter(|layer| !belay_lab::image::digest(&layer.archive()).starts_with("sha256:0"));
        let mut image = Image::of(layers.take(4)).build();
        for nonce in 0.. {
            if image.id().starts_with("sha256:0") {
                break;
            }
            image = image.edit_config(|config| config["author"] = nonce.to_string().into());
        }
        image
    }

    /// Cancels every other pull, and lets the registry complete the rest.
    async fn finish(self, client: &Client) -> Result<()> {
        let (ended, going): (Vec<_>, Vec<_>) = self.pulls.into_iter().partition(Call::is_finished);
        let ended = join_all(ended).await;
        ensure!(ended.is_empty(), "{} pulls ended while they crawled, the first with {:?}", ended.len(), ended[0]);
        let kept: Vec<_> = going.into_iter().step_by(2).collect();
        drop(self.rules);
        try_join_all(kept).await.context("a pull that had crawled")?;
        // A cancelled pull may have got to its end first.
        for image in client.cri.list_images().await? {
            if image.repo_tags.iter().any(|tag| tag.contains("/crawl-")) {
                client.cri.remove_image(&image.id).await?;
            }
        }
        Ok(())
    }
}

/// The pods that the neighbours must not hold up.
struct TimedPods<'a> {
    client: &'a Client,
    registry: &'a Registry,
    count: Cell<u64>,
}

impl TimedPods<'_> {
    async fn live(&self, timings: &Timings) -> Result<()> {
        let cri = &self.client.cri;
        let image = &self.client.image;
        let number = self.count.replace(self.count.get() + 1);
        let healthy = Image::of([Layer::of([]).file("number", number.to_string())]).build();
        let healthy = self.registry.push(&format!("healthy-{number}"), &healthy);
        cri.remove_image(&timings.time("PullImage, from a healthy registry", cri.pull(&healthy)).await?).await?;

        let pod = self.client.admit(&format!("timed-{number}"))?;
        let id = timings.time("RunPodSandbox", cri.run(&pod)).await?;
        let launch = async |name, script: &str| {
            let config = container(name, image).shell(script);
            timings.time("CreateContainer and StartContainer", cri.launch(&id, &pod, &config)).await
        };
        let server = launch("server", &format!("trap 'exit 3' TERM; sleep 99999 & {READY}; wait")).await?;
        let sidecar = launch("sidecar", "sleep 99999").await?;
        timings.time("ExecSync", cri.shell_in(&server, AWAIT_READY)).await?;
        let job = launch("job", "exit 7").await?;
        timings.time("From the start of `exit 7` to its status", self.await_exit(&job)).await?;
        timings.time("StopContainer", cri.stop_container(&server, 60)).await?;
        timings.time("StopPodSandbox", cri.stop(&id)).await?;
        for (id, code) in [(job, 7), (server, 3), (sidecar, 137)] {
            let status = cri.container_status(&id).await?;
            let got = (status.state(), status.exit_code);
            ensure!(got == (ContainerState::ContainerExited, code), "{id} ended with {code}, and is shown as {got:?}");
        }
        timings.time("RemovePodSandbox", cri.remove(&id)).await?;
        self.client.release(&pod);
        Ok(())
    }

    /// Polls at an even pace, since `eventually` would back off and blur the timing.
    async fn await_exit(&self, id: &str) -> Result<()> {
        let deadline = Instant::now() + time_limit();
        while self.client.cri.container_status(id).await?.state() != ContainerState::ContainerExited {
            ensure!(Instant::now() < deadline, "the exit of {id} is not reported");
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}

/// How long the calls that succeeded took, by name.
#[derive(Default)]
struct Timings(RefCell<BTreeMap<&'static str, Vec<Duration>>>);

impl Timings {
    async fn time<T, E: Into<anyhow::Error>>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        let start = Instant::now();
        let answer = call.await.map_err(Into::into).context(name)?;
        self.0.borrow_mut().entry(name).or_default().push(start.elapsed());
        Ok(answer)
    }

    fn slowest(&self) -> Duration {
        self.0.borrow().values().flatten().max().copied().unwrap_or_default()
    }

    fn table_beside(&self, quiet: &Self) -> String {
        let median = |times: &Vec<Duration>| {
            let mut times = times.clone();
            times.sort();
            format!("{} ms", times[times.len() / 2].as_millis())
        };
        let mut table =
            "| Call | Median alone | Median beside them | Slowest beside them |\n|---|---|---|---|".to_owned();
        for (name, times) in self.0.borrow().iter() {
            let alone = quiet.0.borrow().get(name).map(median).unwrap_or_default();
            let slowest = times.iter().max().map_or(0, Duration::as_millis);
            table += &format!("\n| {name} | {alone} | {} | {slowest} ms |", median(times));
        }
        table
    }
}
