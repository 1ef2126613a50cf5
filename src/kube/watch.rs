//! The deletion watch. While a call is slow, and only then, belay asks the API server whether its pod still exists.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::fault_log::FaultLog;
use super::follow;
use super::kubeconfig::Access;
use super::pod::PodRef;
use super::server::{Lookup, Server};
use crate::base::error::Result;
use crate::base::lock;

pub struct Watch {
    pub access: Access,
    state: Mutex<WatchState>,
    /// Tells the follower of a pod that it may not have seen yet.
    pub pod_added: Notify,
    pub fault_log: FaultLog,
}

#[derive(Default)]
struct WatchState {
    /// The pods that have a slow call, by UID.
    waiting: HashMap<String, Waiting>,
    /// Never outlives the last entry of `waiting`.
    follower: Option<AbortHandle>,
}

struct Waiting {
    pod: PodRef,
    calls: usize,
    deleted: CancellationToken,
}

impl Watch {
    pub fn new(access: Access) -> Arc<Self> {
        let fault_log = FaultLog::new("the deletion watch", "slow starts run to their end");
        Arc::new(Self { access, state: Mutex::default(), pod_added: Notify::new(), fault_log })
    }

    /// Resolves on proof that the pod is deleted, replaced or finished, and otherwise never.
    pub async fn wait_for_deletion(self: &Arc<Self>, pod: &PodRef) {
        Interest::register(self, pod.clone()).deleted.cancelled().await;
    }

    pub fn waiting(&self) -> Vec<PodRef> {
        let state = lock(&self.state);
        let undecided = state.waiting.values().filter(|waiting| !waiting.deleted.is_cancelled());
        undecided.map(|waiting| waiting.pod.clone()).collect()
    }

    /// Tells only the calls that wait now. A later one asks the server again.
    pub fn proven_deleted(&self, uid: &str) {
        if let Some(waiting) = lock(&self.state).waiting.get(uid) {
            waiting.deleted.cancel();
        }
    }
}

/// Checks that the watch would work: the kubeconfig parses, the server answers, and the node's name and rights fit.
/// Returns the node's name.
pub async fn check(access: &Access) -> Result<String> {
    let server = Server::connect(access).await?;
    let node_name = server.node_name();
    let pods = server.list().await?;
    drop(server.watch(&pods.metadata.resource_version, Duration::from_secs(1)).await?);
    let registered = matches!(server.own_node().await?, Lookup::Found(()));
    // A kubelet that has not registered yet is no fault, if the credential bears the name out.
    if !registered && !server.credential_is_the_nodes().await? {
        crate::bail!(
            NotFound,
            "the cluster has no node {node_name:?} with a live kubelet; set --node-name to kubelet's node name"
        );
    }
    Ok(node_name.into())
}

/// One slow call's share in the follower: the first starts it and the last ends it.
struct Interest<'a> {
    watch: &'a Watch,
    uid: String,
    deleted: CancellationToken,
}

impl<'a> Interest<'a> {
    fn register(watch: &'a Arc<Watch>, pod: PodRef) -> Self {
        let uid = pod.uid.clone();
        let mut state = lock(&watch.state);
        let first = || Waiting { pod, calls: 0, deleted: CancellationToken::new() };
        let waiting = state.waiting.entry(uid.clone()).or_insert_with(first);
        waiting.calls += 1;
        let deleted = waiting.deleted.clone();
        state.follower.get_or_insert_with(|| tokio::spawn(follow::run(watch.clone())).abort_handle());
        watch.pod_added.notify_one();
        Self { watch, uid, deleted }
    }
}

impl Drop for Interest<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.watch.state);
        if let Some(waiting) = state.waiting.get_mut(&self.uid) {
            waiting.calls -= 1;
        }
        state.waiting.retain(|_, waiting| waiting.calls > 0);
        if state.waiting.is_empty()
            && let Some(follower) = state.follower.take()
        {
            follower.abort();
        }
    }
}
