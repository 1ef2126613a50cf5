//! What kubelet reports of a pod under a known load. `series.txt` lists what kubelet 1.34 reports on containerd.

use std::collections::{BTreeMap, BTreeSet};

use belay_lab::cluster::{ADDRESS, Cluster, Manifest, NODE_NAME, Pod};
use belay_lab::prelude::*;
use belay_lab::wait::{stretch, within};
use belay_programs::runtimes;
use tokio::net::TcpListener;

use crate::stage::{Stage, main_status, same, serve_busybox};

const MIB: f64 = 1_048_576.0;
const PORT: u16 = 7000;
/// CRI has no place for these, or belay does not read them.
const NOT_FROM_CRI: &[&str] = &["container_cpu_load_", "container_tasks_state"];
/// kubelet 1.36 has these too.
const NEWER_THAN_LIST: &[&str] = &["container_cpu_cfs_burst_", "container_health_state"];

#[test]
fn the_series_are_containerds_and_outlive_each_restart() {
    on_node(async |node| {
        let mut stage = Stage::start(node, json!({"readOnlyPort": 10255})).await?;
        let pod = run_load(&stage.cluster, &stage.busybox).await?;
        let first = reported(&stage.cluster, &pod).await.context("at first")?;
        same_series(&without(NEWER_THAN_LIST, first.series()), &listed())?;
        scenario!(prometheus_answers_the_usual_queries(node))?;

        stage.belay.crash().await?;
        restart_container(&stage, &pod).await?;
        reported(&stage.cluster, &pod).await.context("after belay's restart, then the container's")?;

        stage.belay.terminate().await?;
        stage.kubelet.restart(json!({})).await?;
        stage.belay.start().await?;
        let last = reported(&stage.cluster, &pod).await.context("after kubelet's restart, then belay's")?;
        same_series(&last.series(), &first.series())?;

        stage.kubelet.restart(json!({"featureGates": {"PodAndContainerStatsFromCRI": true}})).await?;
        let from_cri = reported(&stage.cluster, &pod).await.context("from CRI's metrics")?;
        let of_container = |all: BTreeSet<String>| {
            let is_wanted = |line: &String| line.starts_with("cadvisor container ") || line.contains("_network_");
            BTreeSet::from_iter(all.into_iter().filter(is_wanted))
        };
        let expected = of_container(without(NOT_FROM_CRI, listed()));
        same_series(&expected.intersection(&of_container(from_cri.series())).cloned().collect(), &expected)
    });
}

#[test]
#[ignore = "needs containerd on PATH"]
fn the_list_and_the_values_are_those_of_containerd() {
    on_node(async |node| {
        let cluster = Cluster::start(node).await?;
        let containerd = runtimes::containerd(node).await?.start().await?;
        let (_registry, busybox) = serve_busybox(node).await?;
        let _kubelet = cluster.kubelet(&containerd.socket).start(&cluster).await?;
        let pod = run_load(&cluster, &busybox).await?;
        same_series(&without(NEWER_THAN_LIST, reported(&cluster, &pod).await?.series()), &listed())
    });
}

/// The container sends 4 MiB, touches 32 MiB, and wants ten times the CPU that it may have.
async fn run_load(cluster: &Cluster<'_>, image: &str) -> Result<Pod> {
    let sink = TcpListener::bind((ADDRESS, PORT)).await?;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = sink.accept().await {
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        }
    });
    let script = format!(
        "head -c 4194304 /dev/zero | nc {ADDRESS} {PORT}
         rm -f /dev/shm/touched; head -c 33554432 /dev/zero >/dev/shm/touched
         while :; do :; done &"
    );
    let settings = json!({"resources": {"limits": {"cpu": "100m", "memory": "128Mi"}}});
    cluster.pods.run(&Manifest::new("load", image).serving(&script).main(settings)).await
}

async fn restart_container(stage: &Stage<'_>, pod: &Pod) -> Result<()> {
    stage.belay.stop_container(&container_id(pod)?, 0).await?;
    let is_back = |pod: &Value| main_status(pod)["restartCount"] == 1 && main_status(pod)["ready"] == true;
    pod.until("restarted", is_back).await.map(drop)
}

fn container_id(pod: &Pod) -> Result<String> {
    let latest = pod.latest();
    let id = main_status(&latest)["containerID"].as_str().and_then(|id| id.split_once("://"));
    Ok(id.context("the container has no id")?.1.into())
}

/// Waits until kubelet's figures show the load of the pod's present container. cadvisor reads them every 10 to 15 s.
async fn reported(cluster: &Cluster<'_>, pod: &Pod) -> Result<Report> {
    let id = container_id(pod)?;
    let sent = 4.0 * MIB * (main_status(&pod.latest())["restartCount"].as_f64().unwrap_or(0.0) + 1.0);
    within(stretch(Duration::from_secs(90)), async || {
        let outcome = Report::ask(cluster, &id).await.and_then(|report| report.shows_load(sent).map(|()| report));
        if outcome.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        outcome
    })
    .await
}

#[derive(Debug)]
struct Sample {
    endpoint: &'static str,
    name: String,
    labels: BTreeMap<String, String>,
    value: f64,
}

impl Sample {
    /// No label of these pods has a comma or a space in its value.
    fn parse(endpoint: &'static str, line: &str) -> Option<Self> {
        let (name, rest) = line.split_once('{')?;
        let (labels, rest) = rest.split_once("} ")?;
        let pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
        let labels = pairs.map(|(key, value)| (key.into(), value.trim_matches('"').into())).collect();
        Some(Self { endpoint, name: name.into(), labels, value: rest.split(' ').next()?.parse().ok()? })
    }

    fn label(&self, key: &str) -> &str {
        self.labels.get(key).map_or("", String::as_str)
    }

    fn subject(&self) -> &'static str {
        match (self.label("container"), self.label("name")) {
            ("main", _) => "container",
            (_, "") => "pod",
            _ => "sandbox",
        }
    }
}

/// What kubelet says of the pod `load` and of one of its containers.
struct Report {
    samples: Vec<Sample>,
    summary: Value,
}

impl Report {
    async fn ask(cluster: &Cluster<'_>, container: &str) -> Result<Self> {
        let ask = async |path: &str| cluster.text(&format!("/api/v1/nodes/{NODE_NAME}/proxy/{path}")).await;
        let mut samples = Vec::new();
        for endpoint in ["cadvisor", "resource"] {
            let text = ask(&format!("metrics/{endpoint}")).await?;
            samples.extend(text.lines().filter_map(|line| Sample::parse(endpoint, line)));
        }
        let is_earlier =
            |sample: &Sample| sample.subject() == "container" && !["", container].contains(&sample.label("name"));
        samples.retain(|sample| {
            sample.label("pod") == "load" && sample.label("namespace") == "default" && !is_earlier(sample)
        });
        let summary: Value = serde_json::from_str(&ask("stats/summary").await?)?;
        let summary = summary["pods"].as_array().into_iter().flatten().find(|pod| pod["podRef"]["name"] == "load");
        Ok(Self { samples, summary: summary.context("the summary lacks the pod")?.clone() })
    }

    fn shows_load(&self, sent: f64) -> Result<()> {
        let touched = 32.0 * MIB..=40.0 * MIB;
        let sent = sent..=1.1 * sent;
        let exactly = |value: f64| value..=value;
        let periods = self.value("cadvisor container container_cpu_cfs_periods_total")?;
        // Each period gives 10 ms.
        let cpu = 0.005 * periods..=0.012 * periods + 0.5;
        // With `PodAndContainerStatsFromCRI`, kubelet 1.34 leaves this out.
        if let Ok(value) = self.value("resource container container_memory_working_set_bytes") {
            ensure!(touched.contains(&value), "/metrics/resource gives the container {value} bytes");
        }
        for (key, range) in [
            ("cadvisor container container_cpu_cfs_periods_total", 50.0..=f64::MAX),
            ("cadvisor container container_cpu_cfs_throttled_periods_total", 0.5 * periods..=periods),
            ("cadvisor container container_cpu_usage_seconds_total", cpu),
            ("cadvisor container container_spec_cpu_quota", exactly(10_000.0)),
            ("cadvisor container container_spec_memory_limit_bytes", exactly(128.0 * MIB)),
            ("cadvisor container container_memory_working_set_bytes", touched.clone()),
            ("cadvisor pod container_memory_working_set_bytes", touched.clone()),
            ("cadvisor sandbox container_network_transmit_bytes_total", sent.clone()),
            ("resource pod pod_memory_working_set_bytes", touched.clone()),
            ("/containers/0/memory/workingSetBytes", touched),
            ("/containers/0/cpu/usageNanoCores", 4e7..=1.5e8),
            ("/network/txBytes", sent),
            ("/process_stats/process_count", 3.0..=4.0),
        ] {
            let value = self.value(key)?;
            ensure!(range.contains(&value), "{key} is {value}, not in {range:?}");
        }
        Ok(())
    }

    /// Of a path in the summary, or of `ENDPOINT SUBJECT NAME`.
    fn value(&self, key: &str) -> Result<f64> {
        let is_it = |sample: &&Sample| [sample.endpoint, sample.subject(), &sample.name].join(" ") == key;
        let of_samples = self.samples.iter().filter(is_it).map(|sample| sample.value).reduce(|sum, value| sum + value);
        of_samples.or_else(|| self.summary.pointer(key)?.as_f64()).with_context(|| format!("there is no {key}"))
    }

    /// Each series with its label names, and each path in the summary. Those of a disk exist only once it has been used.
    fn series(&self) -> BTreeSet<String> {
        let describe = |sample: &Sample| {
            let labels = Vec::from_iter(sample.labels.keys().map(String::as_str)).join(",");
            [sample.endpoint, sample.subject(), &sample.name, &labels].join(" ")
        };
        let mut all = self.samples.iter().filter(|sample| sample.label("device").is_empty()).map(describe).collect();
        add_paths("summary ", &self.summary, &mut all);
        without(&["pressure", "/psi/", "/io/"], all)
    }
}

fn add_paths(prefix: &str, value: &Value, paths: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| add_paths(&format!("{prefix}/{key}"), value, paths))
        }
        Value::Array(items) => items.iter().for_each(|item| add_paths(prefix, item, paths)),
        _ => drop(paths.insert(prefix.into())),
    }
}

fn listed() -> BTreeSet<String> {
    include_str!("series.txt").lines().map(String::from).collect()
}

fn without(names: &[&str], mut series: BTreeSet<String>) -> BTreeSet<String> {
    series.retain(|line| !names.iter().any(|name| line.contains(name)));
    series
}

fn same_series(found: &BTreeSet<String>, expected: &BTreeSet<String>) -> Result<()> {
    let missing = expected.difference(found).map(|line| format!("- {line}"));
    let differences: Vec<_> = missing.chain(found.difference(expected).map(|line| format!("+ {line}"))).collect();
    ensure!(differences.is_empty(), "not as in tests/kubelet/series.txt:\n{}", differences.join("\n"));
    Ok(())
}

async fn prometheus_answers_the_usual_queries(node: &Node) -> Result<()> {
    let job = json!({"job_name": "kubelet", "metrics_path": "/metrics/cadvisor", "static_configs": [{"targets": ["127.0.0.1:10255"]}]});
    let config = node.dir.join("prometheus.json");
    std::fs::write(&config, json!({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}).to_string())?;
    let _prometheus = tokio::process::Command::new("prometheus")
        .arg(format!("--config.file={}", config.display()))
        .arg(format!("--storage.tsdb.path={}", node.dir.join("prometheus").display()))
        .arg("--web.listen-address=127.0.0.1:9090")
        .stderr(std::fs::File::create(node.log_path("prometheus"))?)
        .kill_on_drop(true)
        .spawn()
        .context("starting prometheus")?;
    for query in [
        r#"sum by (pod) (rate(container_cpu_usage_seconds_total{container!="",image!=""}[5m])) > 0"#,
        r#"sum by (pod) (container_memory_working_set_bytes{container!="",image!=""}) > 32 * 2^20 < 40 * 2^20"#,
        r#"sum by (pod) (rate(container_network_transmit_bytes_total{namespace="default"}[5m]))"#,
        r#"sum by (pod) (increase(container_cpu_cfs_throttled_periods_total{container!=""}[5m])) > 0"#,
    ] {
        within(stretch(Duration::from_secs(90)), async || {
            let ask = format!("curl -sS --noproxy '*' --data-urlencode 'query={query}' 127.0.0.1:9090/api/v1/query");
            let answer: Value = serde_json::from_str(&sh(ask).await?)?;
            same(&answer["data"]["result"][0]["metric"]["pod"], "load").context(query)
        })
        .await?;
    }
    Ok(())
}
