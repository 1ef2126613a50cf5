//! The pod that is measured, and what a runtime's own processes cost.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::race::stage::Client;
use belay_lab::api::{ContainerConfig, PodSandboxConfig};
use belay_lab::cni::Network;
use belay_lab::node::Node;
use belay_lab::process::{Process, sh};
use belay_lab::request::{container, owned};

/// Idles until SIGTERM.
pub const SCRIPT: &str = "trap 'exit 0' TERM; sleep 86400 & wait";
const AT_A_TIME: usize = 16;

pub fn network() -> Network {
    Network::bridge("lab", "10.88.0.0/16")
}

/// What kubelet sends for a best-effort container.
pub fn main_container(pod: &PodSandboxConfig, image: &str) -> Result<ContainerConfig> {
    let file = |name| {
        let path = format!("{}/{name}", pod.log_directory);
        fs::write(&path, "").map(|()| path)
    };
    let mut main = container("main", image)
        .shell(SCRIPT)
        .env("KUBERNETES_SERVICE_HOST", "10.96.0.1")
        .env("KUBERNETES_SERVICE_PORT", "443")
        .mount(file("hosts")?, "/etc/hosts")
        .mount(file("termination-log")?, "/dev/termination-log");
    main.labels = pod.labels.clone();
    main.labels.insert("io.kubernetes.container.name".into(), "main".into());
    for (key, value) in [
        ("container.hash", "6a7f3c1e"),
        ("container.restartCount", "0"),
        ("container.terminationMessagePath", "/dev/termination-log"),
        ("container.terminationMessagePolicy", "File"),
        ("pod.terminationGracePeriod", "30"),
    ] {
        main.annotations.insert(format!("io.kubernetes.{key}"), value.into());
    }
    (main.resources().cpu_shares, main.resources().cpu_period, main.resources().oom_score_adj) = (2, 100_000, 1000);
    main.security().masked_paths = owned(&MASKED);
    main.security().readonly_paths = owned(&READ_ONLY);
    Ok(main)
}

pub const MASKED: [&str; 10] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
];
pub const READ_ONLY: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// A pod for which kubelet's own part is done, so that only the runtime's is timed.
pub struct Admitted {
    pub pod: PodSandboxConfig,
    pub main: ContainerConfig,
}

impl Admitted {
    pub fn new(client: &Client, name: &str, is_on_host: bool) -> Result<Self> {
        let pod = client.admit(name)?;
        let main = main_container(&pod, &client.image)?;
        Ok(Self { pod: if is_on_host { pod.host_network() } else { pod }, main })
    }
}

/// The ids of each sandbox and its container.
pub async fn start_all(client: &Client, pods: &[Admitted]) -> Result<Vec<(String, String)>> {
    let start = async |Admitted { pod, main }: &Admitted| {
        let id = client.cri.run(pod).await?;
        let main = client.cri.launch(&id, pod, main).await?;
        Ok((id, main))
    };
    stream::iter(pods).map(start).buffer_unordered(AT_A_TIME).try_collect().await
}

/// In kubelet's order.
pub async fn delete_all(client: &Client, pods: &[(String, String)]) -> Result<()> {
    let delete = async |(id, main): &(String, String)| {
        client.cri.stop_container(main, 30).await?;
        client.cri.stop(id).await?;
        client.cri.remove_container(main).await?;
        Ok(client.cri.remove(id).await?)
    };
    stream::iter(pods).map(delete).buffer_unordered(AT_A_TIME).try_collect().await
}

/// What kubelet does each second. Fails unless it finds `count` pods.
pub async fn relist(client: &Client, count: usize) -> Result<()> {
    let found = (client.cri.list().await?.len(), client.cri.list_containers().await?.len());
    anyhow::ensure!(found == (count, count), "{found:?} sandboxes and containers are listed, not {count}");
    Ok(())
}

/// Counts every process that started after it did, except the workload: the daemon, and its shims, monitors and pause
/// containers.
#[derive(Clone)]
pub struct Meter {
    others: BTreeSet<u32>,
}

impl Meter {
    pub fn start() -> Self {
        Self { others: Process::all().iter().map(|process| process.pid).collect() }
    }

    pub fn ignore(&mut self, pid: u32) {
        self.others.insert(pid);
    }

    fn sum(&self, file: &str, parse: impl Fn(&str) -> Option<f64>) -> f64 {
        let read = |pid: u32, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let pids = Process::all().into_iter().map(|process| process.pid);
        let is_workload = |pid| read(pid, "cmdline").replace('\0', " ").contains("sleep 86400");
        let counted = pids.filter(|pid| !self.others.contains(pid) && !is_workload(*pid));
        counted.filter_map(|pid| parse(&read(pid, file))).sum()
    }

    pub fn pss_kib(&self) -> f64 {
        self.sum("smaps_rollup", |text| text.split_once("\nPss:")?.1.split_whitespace().next()?.parse().ok())
    }

    /// With that of the children that have been waited for.
    pub fn cpu_ms(&self) -> f64 {
        const MS_PER_TICK: f64 = 10.0;
        let ticks =
            |stat: &str| stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4).map(|n| n.parse::<f64>().ok()).sum();
        self.sum("stat", ticks) * MS_PER_TICK
    }
}

pub async fn prepare_for_kubelet(node: &Node) -> Result<()> {
    node.cni.install(&network())?;
    // kubelet sets a limit for each size of huge page, which fails under CRI-O where cgroup v1 has no such controller.
    sh("[ ! -d /sys/kernel/mm/hugepages ] || mount -t tmpfs tmpfs /sys/kernel/mm/hugepages").await.map(drop)
}
