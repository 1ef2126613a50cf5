//! What is counted as it happens. Until [`start`] is called, nothing is. Every label is a `&'static str`, which is
//! what keeps the number of series bounded.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

pub type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    rpcs: Family<Labels<2>, Counter>,
    rpc_seconds: Family<Labels<1>, Histogram>,
    step_seconds: Family<Labels<2>, Histogram>,
    aborts: Family<Labels<1>, Counter>,
    abandoned: Counter,
    pulls: Gauge,
    pull_seconds: Family<Labels<1>, Histogram>,
}

static METRICS: OnceLock<Metrics> = OnceLock::new();

/// The reasons are known from the start, since `increase()` misses the first count of a series that is born with it.
pub fn start(abort_reasons: impl IntoIterator<Item = &'static str>) {
    fn calls() -> Histogram {
        Histogram::new([0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0])
    }
    fn pulls() -> Histogram {
        Histogram::new([0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 180.0, 600.0, 1800.0])
    }
    let metrics = METRICS.get_or_init(|| Metrics {
        rpcs: Family::default(),
        rpc_seconds: Family::new_with_constructor(calls as fn() -> Histogram),
        step_seconds: Family::new_with_constructor(calls as fn() -> Histogram),
        aborts: Family::default(),
        abandoned: Counter::default(),
        pulls: Gauge::default(),
        pull_seconds: Family::new_with_constructor(pulls as fn() -> Histogram),
    });
    for reason in abort_reasons {
        metrics.aborts.get_or_create(&[("reason", reason)]).inc_by(0);
    }
}

/// Adds what has been counted to a scrape.
pub fn register(registry: &mut Registry) {
    let Some(all) = METRICS.get() else { return };
    registry.register("rpcs", "Calls that have ended, by method and gRPC code", all.rpcs.clone());
    registry.register("rpc_duration_seconds", "How long calls took", all.rpc_seconds.clone());
    registry.register("sandbox_step_duration_seconds", "How long a sandbox's steps took", all.step_seconds.clone());
    registry.register("sandbox_aborts", "Creates that were aborted or failed", all.aborts.clone());
    registry.register("cni_debts_abandoned", "CNI DELs that were given up", all.abandoned.clone());
    registry.register("image_pulls_in_flight", "Pulls under way", all.pulls.clone());
    registry.register("image_pull_duration_seconds", "How long pulls took", all.pull_seconds.clone());
}

pub fn record(count: impl FnOnce(&Metrics)) {
    if let Some(metrics) = METRICS.get() {
        count(metrics);
    }
}

impl Metrics {
    pub fn rpc(&self, method: &'static str, code: &'static str, took: Duration) {
        self.rpcs.get_or_create(&[("method", method), ("code", code)]).inc();
        self.rpc_seconds.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    }

    pub fn step(&self, action: &'static str, step: &'static str, took: Duration) {
        self.step_seconds.get_or_create(&[("action", action), ("step", step)]).observe(took.as_secs_f64());
    }

    pub fn abort(&self, reason: &'static str) {
        self.aborts.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn abandon(&self) {
        self.abandoned.inc();
    }
}

/// Counts a pull, also one that is dropped half-way.
pub async fn pull<T, E>(pull: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    struct InFlight(Instant, &'static str);

    impl Drop for InFlight {
        fn drop(&mut self) {
            record(|metrics| {
                metrics.pulls.dec();
                metrics.pull_seconds.get_or_create(&[("outcome", self.1)]).observe(self.0.elapsed().as_secs_f64());
            });
        }
    }

    record(|metrics| _ = metrics.pulls.inc());
    let mut in_flight = InFlight(Instant::now(), "cancelled");
    pull.await.inspect(|_| in_flight.1 = "ok").inspect_err(|_| in_flight.1 = "failed")
}
