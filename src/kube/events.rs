//! Events on pods and on the node, for `kubectl describe`. Posting one only queues it, so no call waits on the API server.

use std::num::NonZeroUsize;
use std::time::Duration;

use jiff::Timestamp;
use lru::LruCache;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::fault_log::FaultLog;
use super::kubeconfig::Access;
use super::pod::PodRef;
use super::server::Server;
use crate::base::error::{Kind, Result};
use crate::base::text::printable;

/// Further Events are dropped while this many wait.
const QUEUE: usize = 1000;
/// As in kubelet, a pod gets a burst of 25 Events of a kind, and then one in five minutes.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// As in kubelet, the node sends 50 a second at most.
const PAUSE: Duration = Duration::from_millis(20);
const TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// How many series are remembered. One that has been forgotten starts a new Event.
const SERIES_KEPT: NonZeroUsize = NonZeroUsize::new(512).unwrap();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Waiting,
    Aborted,
    FailedCniDel,
    DeferredCniDel,
    DroppedNriPlugin,
}

impl Reason {
    /// The Event's type and reason. A wait is no warning, since a large image always takes a while.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Waiting => ("Normal", "Waiting"),
            Self::Aborted => ("Normal", "Aborted"),
            Self::FailedCniDel => ("Warning", "FailedCNIDel"),
            Self::DeferredCniDel => ("Warning", "DeferredCNIDel"),
            Self::DroppedNriPlugin => ("Warning", "DroppedNRIPlugin"),
        }
    }
}

struct Report {
    /// `None` is the node.
    pod: Option<PodRef>,
    reason: Reason,
    message: String,
    at: Timestamp,
}

impl Report {
    fn uid(&self) -> &str {
        self.pod.as_ref().map_or("", |pod| &pod.uid)
    }

    fn namespace(&self) -> &str {
        self.pod.as_ref().map_or("default", |pod| &pod.namespace)
    }

    /// A static pod's Events carry its own UID, by which kubectl finds them for the mirror pod. The node's carry its
    /// name as the UID, as kubelet's do.
    fn involved_object(&self, node: &str) -> Value {
        match &self.pod {
            Some(PodRef { namespace, name, uid, .. }) => {
                json!({"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid})
            }
            None => json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}),
        }
    }
}

/// With no access to the API server, it drops all that it is given.
#[derive(Clone)]
pub struct Events(Option<mpsc::Sender<Report>>);

impl Events {
    pub fn start(access: Option<Access>) -> Self {
        Self(access.map(|access| {
            let (queue, reports) = mpsc::channel(QUEUE);
            tokio::spawn(send_all(access, reports));
            queue
        }))
    }

    pub fn post(&self, pod: &PodRef, reason: Reason, message: &str) {
        self.enqueue(Some(pod), reason, message);
    }

    pub fn post_on_node(&self, reason: Reason, message: &str) {
        self.enqueue(None, reason, message);
    }

    fn enqueue(&self, pod: Option<&PodRef>, reason: Reason, message: &str) {
        if let Some(queue) = &self.0 {
            let message = format!("{:.1000}", printable(message));
            let _ = queue.try_send(Report { pod: pod.cloned(), reason, message, at: Timestamp::now() });
        }
    }
}

/// The reports of one reason about one pod, or the node. They share an Event, which has their count and the latest message.
struct Series {
    reason: Reason,
    first_at: Timestamp,
    count: u32,
    has_been_sent: bool,
    /// When the burst will be whole again.
    refilled_at: Instant,
}

impl Series {
    /// Counts one more report, and says whether it may be sent.
    fn admit(&mut self) -> bool {
        self.count += 1;
        let refilled_at = self.refilled_at.max(Instant::now()) + REFILL;
        let is_allowed = refilled_at <= Instant::now() + REFILL * BURST;
        if is_allowed {
            self.refilled_at = refilled_at;
        }
        is_allowed
    }

    fn name(&self, report: &Report, node: &str) -> String {
        let object = report.pod.as_ref().map_or(node, |pod| &pod.name);
        format!("{}.{:x}", format!("{object:.200}").trim_end_matches(['-', '.']), self.first_at.as_nanosecond())
    }

    fn event(&self, report: &Report, node: &str) -> Value {
        let (kind, reason) = self.reason.names();
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": report.namespace(), "name": self.name(report, node)},
            "involvedObject": report.involved_object(node),
            "type": kind,
            "reason": reason,
            "message": report.message,
            "count": self.count,
            "firstTimestamp": format!("{:.0}", self.first_at),
            "lastTimestamp": format!("{:.0}", report.at),
            "source": {"component": "belay", "host": node},
            "reportingComponent": "belay",
            "reportingInstance": node,
        })
    }
}

/// By the pod's UID and the reason.
struct AllSeries(LruCache<(String, Reason), Series>);

impl AllSeries {
    fn new() -> Self {
        Self(LruCache::sparse(SERIES_KEPT))
    }

    fn of(&mut self, report: &Report) -> &mut Series {
        self.0.get_or_insert_mut((report.uid().into(), report.reason), || Series {
            reason: report.reason,
            first_at: report.at,
            count: 0,
            has_been_sent: false,
            refilled_at: Instant::now(),
        })
    }
}

async fn send_all(access: Access, mut reports: mpsc::Receiver<Report>) {
    let fault_log = FaultLog::new("posting Events", "kubectl does not show what pods wait for");
    let mut all = AllSeries::new();
    let mut server = None;
    while let Some(report) = reports.recv().await {
        let series = all.of(&report);
        for tries_left in (0..if series.admit() { TRIES } else { 0 }).rev() {
            let Err(problem) = Box::pin(send(&access, &mut server, series, &report)).await else {
                fault_log.clear();
                break;
            };
            fault_log.report(&problem);
            server = None;
            if tries_left == 0 || !matches!(problem.kind, Kind::Unavailable | Kind::TimedOut) {
                break;
            }
            sleep(RETRY_PAUSE).await;
        }
        sleep(PAUSE).await;
        // An idle node holds no connection.
        server.take_if(|_| reports.is_empty());
    }
}

async fn send(access: &Access, server: &mut Option<Server>, series: &mut Series, report: &Report) -> Result<()> {
    let server = match server {
        Some(server) => server,
        None => server.insert(Server::connect(access).await?),
    };
    // A request that got no answer may have arrived, so it counts as sent.
    let is_new = !std::mem::replace(&mut series.has_been_sent, true);
    let event = series.event(report, server.node_name());
    server.save_event(report.namespace(), &series.name(report, server.node_name()), &event, is_new).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::pod::Source;

    fn report(uid: &str, reason: Reason) -> Report {
        let pod = Some(PodRef::example(uid, Source::ApiServer));
        Report { pod, reason, message: String::new(), at: Timestamp::now() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_gets_a_burst_and_then_one_event_in_five_minutes() {
        let mut all = AllSeries::new();
        let mut sent_of_100 = |uid, reason| (0..100).filter(|_| all.of(&report(uid, reason)).admit()).count();
        assert_eq!(sent_of_100("a", Reason::FailedCniDel), 25);
        assert_eq!(sent_of_100("a", Reason::Aborted), 25);
        assert_eq!(sent_of_100("b", Reason::FailedCniDel), 25);
        sleep(REFILL).await;
        assert_eq!(sent_of_100("a", Reason::FailedCniDel), 1);
        assert_eq!(all.of(&report("a", Reason::FailedCniDel)).count, 200);
    }
}
