//! Follows the node's pods while a call is slow: list, account for the pods that are missing, watch, and again.

use std::collections::HashSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, sleep, sleep_until};

use super::pod::PodRef;
use super::server::{Event, Lookup, Metadata, Server};
use super::watch::Watch;
use crate::base::error::{Context, Result};
use crate::base::retry::{Backoff, jittered};
use crate::{bail, ensure, format_err};

/// A watch is replaced after this long, so that a dead connection can hide a deletion only for this long.
const WATCH_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, while a missing pod is unaccounted for.
const WATCH_TIMEOUT_IN_DOUBT: Duration = Duration::from_secs(10);
/// A watch counts as working only after this long, so that one which keeps failing at once is logged only once.
const STEADY: Duration = Duration::from_secs(2);
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_millis(6400) };

pub async fn run(watch: Arc<Watch>) {
    let mut follower = Follower { watch: &watch, seen: HashSet::new(), failures: 0 };
    loop {
        let Err(problem) = follower.follow().await;
        watch.fault_log.report(&problem);
        follower.failures += 1;
        sleep(jittered(BACKOFF.pause(follower.failures))).await;
    }
}

struct Follower<'a> {
    watch: &'a Watch,
    /// The UIDs that this round has found alive, or is in doubt about. Any other pod takes a new list, since a watch may
    /// lag.
    seen: HashSet<String>,
    /// Since a watch last worked.
    failures: u32,
}

impl Follower<'_> {
    /// The kubeconfig is read anew after each fault, which is how a rotated credential arrives.
    async fn follow(&mut self) -> Result<Infallible> {
        let server = Server::connect(&self.watch.access).await?;
        loop {
            self.round(&server).await?;
        }
    }

    async fn round(&mut self, server: &Server) -> Result<()> {
        // Taken before the list is: kubelet had these pods, so a consistent list that lacks one has lost it since.
        let waiting = self.watch.waiting();
        let pods = server.list().await?;
        self.seen.clear();
        pods.items.iter().flatten().for_each(|pod| self.observe(&pod.metadata));

        let mut in_doubt = false;
        let undecided = self.watch.waiting();
        for pod in waiting.iter().filter(|pod| undecided.contains(pod)) {
            if !self.seen.contains(&pod.uid) {
                match confirm_absence(server, pod).await {
                    Ok(()) => self.watch.proven_deleted(&pod.uid),
                    Err(doubt) => {
                        self.watch.fault_log.report(&doubt);
                        self.seen.insert(pod.uid.clone());
                        in_doubt = true;
                    }
                }
            }
        }
        if self.needs_list() {
            return Ok(());
        }
        self.listen(server, &pods.metadata.resource_version, in_doubt).await
    }

    fn needs_list(&self) -> bool {
        self.watch.waiting().iter().any(|pod| !self.seen.contains(&pod.uid))
    }

    /// Returns when it is time for a new list.
    async fn listen(&mut self, server: &Server, since: &str, in_doubt: bool) -> Result<()> {
        let timeout = if in_doubt { WATCH_TIMEOUT_IN_DOUBT } else { WATCH_TIMEOUT };
        // The server's own limit is only for a client that vanished. Before it, any end of the stream is a fault.
        let mut events = pin!(server.watch(since, timeout * 2).await?);
        let opened = Instant::now();
        let mut is_unproven = !in_doubt;
        while !self.needs_list() {
            tokio::select! {
                event = events.next() => {
                    let event = event.unwrap_or_else(|| Err(format_err!(Unavailable, "the server ended it")));
                    self.apply(event).context("the watch was dropped")?;
                }
                () = self.watch.pod_added.notified() => {}
                () = sleep_until(opened + STEADY), if is_unproven => {
                    is_unproven = false;
                    self.failures = 0;
                    self.watch.fault_log.clear();
                }
                () = sleep_until(opened + timeout) => break,
            }
        }
        Ok(())
    }

    fn apply(&mut self, event: Result<Event>) -> Result<()> {
        match event? {
            Event::Added(pod) | Event::Modified(pod) => self.observe(&pod.metadata),
            Event::Deleted(pod) => self.observe_deletion(&pod.metadata),
            Event::Error(status) => bail!(Unavailable, "{}", status.message),
        }
        Ok(())
    }

    fn observe(&mut self, pod: &Metadata) {
        if pod.deletion_timestamp.is_some() {
            self.observe_deletion(pod);
        } else {
            self.seen.insert(pod.uid.clone());
        }
    }

    fn observe_deletion(&mut self, pod: &Metadata) {
        self.seen.remove(&pod.uid);
        self.watch.proven_deleted(&pod.uid);
    }
}

/// A pod is also missing from the list when we ask about the wrong node, or ask a cluster that this machine has left.
/// Succeeds only if those are ruled out.
async fn confirm_absence(server: &Server, missing: &PodRef) -> Result<()> {
    let node = server.node_name();
    match server.pod(missing).await? {
        Lookup::Found(pod) if pod.metadata.uid == missing.uid => {
            let over = pod.metadata.deletion_timestamp.is_some() || pod.has_finished();
            let actual = &pod.spec.node_name;
            ensure!(over, Precondition, "kubelet's pods are bound to node {actual:?}, but --node-name is {node:?}");
            return Ok(());
        }
        Lookup::Found(_) | Lookup::NotFound => {}
        // The Node authorizer says this of a pod that is gone, and equally of another node's pod.
        Lookup::Forbidden => ensure!(
            server.credential_is_the_nodes().await?,
            Denied,
            "cannot tell whether a missing pod was deleted: the credential is not system:node:{node} and may not get pods"
        ),
    }
    // Only a credential that was chosen for belay may not get the node.
    ensure!(
        !matches!(server.own_node().await?, Lookup::NotFound),
        Precondition,
        "cannot tell whether a missing pod was deleted: no kubelet reports to this cluster as node {node:?}"
    );
    Ok(())
}
