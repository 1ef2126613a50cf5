//! `/metrics`, for Prometheus.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::base::error::{Context, Result};
use crate::base::metrics::{self, Labels};
use crate::cri::admin::ShownPhase;
use crate::lifecycle::{Cause, Phase};
use crate::pod::Pods;
use crate::pod::sandbox::Snapshot;

/// The port is open to more than root, and must not cost the daemon its descriptors.
const CONNECTIONS: usize = 16;
const SCRAPE_TIME: Duration = Duration::from_secs(10);

/// Also starts the counting.
pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    metrics::start(Cause::OF_ABORTS.map(Cause::name));
    let listener = TcpListener::bind(address).await.with_context(|| format!("metrics-address {address}"))?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

pub async fn serve(listener: TcpListener, pods: Arc<Pods>) {
    let turns = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(turn) = turns.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        let pods = pods.clone();
        let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &pods)))
        });
        let http = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move {
            let _ = timeout(SCRAPE_TIME, http).await;
            drop(turn);
        });
    }
}

fn answer(path: &str, pods: &Pods) -> Response<String> {
    let (status, body) = match path {
        "/metrics" => (StatusCode::OK, scrape(pods)),
        _ => (StatusCode::NOT_FOUND, "belay serves only /metrics here\n".into()),
    };
    let response = Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    response.body(body).unwrap_or_default()
}

fn scrape(pods: &Pods) -> String {
    let sandboxes = pods.all_sandboxes();
    let shown: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.read(ShownPhase::of)).collect();
    let phases = Family::<Labels<1>, Gauge>::default();
    let build = Family::<Labels<1>, Gauge>::default();
    for phase in ShownPhase::LISTED {
        phases.get_or_create(&[("phase", phase.name())]).set(shown.iter().filter(|one| **one == phase).count() as i64);
    }
    build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    let creates = sandboxes.iter().filter(|sandbox| sandbox.phase() == Phase::Creating);
    let oldest = creates.filter_map(|sandbox| Some(sandbox.timeline.began()?.elapsed())).max();
    let oldest = ConstGauge::new(oldest.unwrap_or_default().as_secs_f64());
    let count = |count: usize| ConstGauge::new(count as i64);
    let pending_dels = count(sandboxes.iter().filter(|sandbox| sandbox.read(Snapshot::has_pending_del)).count());
    let deferred_dels =
        count(sandboxes.iter().filter(|one| one.read(|snapshot| snapshot.cni.deferred.is_some())).count());
    let tasks = count(tokio::runtime::Handle::current().metrics().num_alive_tasks());

    let mut registry = Registry::with_prefix("belay");
    registry.register("build_info", "Always 1", build);
    registry.register("sandboxes", "Sandboxes by phase", phases);
    registry.register("oldest_create_age_seconds", "How long the oldest create has been in flight, or 0", oldest);
    registry.register("cni_debts", "Sandboxes that are ending and whose CNI DEL has not succeeded yet", pending_dels);
    registry.register(
        "cni_dels_deferred",
        "CNI DELs that are still retried and no longer hold their pod",
        deferred_dels,
    );
    registry.register("network_ready", "1 if the CNI config is usable", count(pods.node.cni.health().is_ok().into()));
    registry.register("tasks", "Async tasks in the daemon", tasks);
    metrics::register(&mut registry);
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode_registry(&mut text, &registry);
    in_prometheus_format(&text)
}

/// The crate writes OpenMetrics, which `promtool` and older scrapers misread: it describes a counter under its name
/// without `_total`.
fn in_prometheus_format(text: &str) -> String {
    let counters = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(text.to_owned(), |text, name| text.replace(&format!(" {name} "), &format!(" {name}_total ")))
}
