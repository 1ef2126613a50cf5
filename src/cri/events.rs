//! When belay posts an Event about a slow call or a DEL that fails or is deferred.

use std::time::Duration;

use tokio::sync::broadcast::error::RecvError;
use tokio::time::{Instant, interval_at, sleep};

use super::Service;
use super::admin::describe_deferred_del;
use crate::base::id::Id;
use crate::kube::{PodRef, Reason};

const SLOW: Duration = Duration::from_secs(10);
/// The pause between the reports of one call doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The API server keeps an Event for an hour, and a deferred DEL can last longer.
const REMINDER: Duration = Duration::from_secs(600);

impl Service {
    pub(super) async fn reporting_if_slow<T>(
        &self,
        pod: &PodRef,
        waits_for: impl Fn() -> String,
        call: impl Future<Output = T>,
    ) -> T {
        let began = Instant::now();
        let mut call = std::pin::pin!(call);
        loop {
            tokio::select! {
                biased;
                outcome = &mut call => return outcome,
                () = sleep(began.elapsed().clamp(SLOW, LONGEST_PAUSE)) => {}
            }
            self.events.post(
                pod,
                Reason::Waiting,
                &format!("waiting {}s for {}", began.elapsed().as_secs(), waits_for()),
            );
        }
    }

    pub(super) async fn report_failing_dels(self) {
        let mut failing = self.pods.failing_teardowns();
        let mut reminder = interval_at(Instant::now() + REMINDER, REMINDER);
        loop {
            tokio::select! {
                id = failing.recv() => match id {
                    Ok(id) => drop(self.report_failing_del(&id).or_else(|| self.report_deferred_del(Some(&id)))),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return,
                },
                _ = reminder.tick() => drop(self.report_deferred_del(None)),
            }
        }
    }

    fn report_failing_del(&self, id: &str) -> Option<()> {
        let sandbox = self.pods.sandbox(id).ok()?;
        let failing = sandbox.read(|snapshot| snapshot.failing.clone().filter(|_| snapshot.is_held_by_del()))?;
        let seconds = failing.since.elapsed().as_secs();
        let message =
            format!("{} has been failing for {seconds}s, and is being retried: {}", failing.action, failing.why);
        self.events.post(&PodRef::of(&sandbox.record.config)?, Reason::FailedCniDel, &message);
        Some(())
    }

    /// On the Node, since the pod is about to go. With no id, it tells of the newest sandbox.
    fn report_deferred_del(&self, id: Option<&Id>) -> Option<()> {
        let mut all = self.pods.all_sandboxes();
        all.retain(|sandbox| sandbox.read(|snapshot| snapshot.cni.deferred.is_some()));
        let meant = all.iter().filter(|sandbox| id.is_none_or(|id| sandbox.id == *id));
        let sandbox = meant.max_by_key(|sandbox| sandbox.record.created_at)?;
        let del = describe_deferred_del(sandbox, &sandbox.read(|snapshot| snapshot.cni.clone()))?;
        let message = format!("{} on this node, listed by `belay pods`; sandbox {}: {del}", all.len(), sandbox.name());
        self.events.post_on_node(Reason::DeferredCniDel, &message);
        Some(())
    }
}
