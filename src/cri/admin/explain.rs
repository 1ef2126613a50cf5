//! Sandboxes as a person wants to see them. Like every read, this does no I/O.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::containers;
use crate::base::admin::{
    Cancellation, DeferredDel, Explanation, PluginCall, Pod, TimelineEntry, UnfinishedCall, rfc3339, rfc3339_of_nanos,
    seconds,
};
use crate::base::api::PodSandboxMetadata;
use crate::base::error::Result;
use crate::base::lock;
use crate::host::instant_of;
use crate::lifecycle::{Entry, Phase, Timeline};
use crate::network::attachment::Attachment;
use crate::pod::sandbox::{CniState, FirstCause, Snapshot, WRITE_OFF_AFTER};
use crate::pod::{Pods, Sandbox};
use crate::{bail, ensure};

/// A sandbox's phase as commands and metrics name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShownPhase {
    Creating,
    Ready,
    Aborting,
    Stopping,
    PendingDel,
    Retrying,
    DeferredDel,
    Stopped,
    Gone,
}

impl ShownPhase {
    pub const LISTED: [Self; 8] = [
        Self::Creating,
        Self::Ready,
        Self::Aborting,
        Self::Stopping,
        Self::PendingDel,
        Self::Retrying,
        Self::DeferredDel,
        Self::Stopped,
    ];

    pub fn of(snapshot: &Snapshot) -> Self {
        match snapshot.phase {
            Phase::Creating => Self::Creating,
            Phase::Ready | Phase::Starting | Phase::Running => Self::Ready,
            Phase::Stopping | Phase::Stopped if snapshot.cni.deferred.is_some() => Self::DeferredDel,
            Phase::Stopping if snapshot.create_error.is_some() => Self::Aborting,
            Phase::Stopping => Self::Stopping,
            Phase::Retrying if snapshot.is_held_by_del() => Self::PendingDel,
            Phase::Retrying => Self::Retrying,
            Phase::Stopped => Self::Stopped,
            Phase::Gone => Self::Gone,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Ready => "ready",
            Self::Aborting => "aborting",
            Self::Stopping => "stopping",
            Self::PendingDel => "owing-del",
            Self::Retrying => "retrying",
            Self::DeferredDel => "del-deferred",
            Self::Stopped => "stopped",
            Self::Gone => "gone",
        }
    }
}

/// By namespace and name, and then oldest first.
pub fn overview(pods: &Pods) -> Vec<Pod> {
    let mut all: Vec<_> = pods.all_sandboxes().iter().map(|one| summary(one, &one.read(Snapshot::clone))).collect();
    all.extend(pods.refusals.list().iter().map(|(pod, tries)| refused(pod, tries)));
    all.sort_by(|a, b| (&a.namespace, &a.name, &a.created_at).cmp(&(&b.namespace, &b.name, &b.created_at)));
    all
}

/// Finds a sandbox, present or past, by its pod's name or UID, or failing those by the start of its id or a container's.
/// Of several with one name, one whose teardown is stuck comes first, then a live one, then one whose DEL is deferred, and then
/// the newest. The ids of the others are returned too.
pub fn find(pods: &Pods, wanted: &str) -> Result<(Arc<Sandbox>, Vec<String>)> {
    ensure!(!wanted.is_empty(), Invalid, "the pod's name is empty");
    let mut all = [pods.all_sandboxes(), pods.failed_sandboxes()].concat();
    all.sort_by_key(|sandbox| (Reverse(sandbox.record.created_at), sandbox.id.clone()));
    // One that was removed between the two reads is in both.
    all.dedup_by_key(|sandbox| sandbox.id.clone());

    let mut found: Vec<_> = all.iter().filter(|one| is_called(one.metadata(), wanted)).collect();
    let mut meanings: Vec<_> = found.iter().map(|one| one.name()).collect();
    if found.is_empty() {
        // kubectl shows a container's id with this prefix.
        let start = wanted.strip_prefix("belay://").filter(|start| !start.is_empty()).unwrap_or(wanted);
        let has_id =
            |one: &Sandbox| one.id.starts_with(start) || one.containers().iter().any(|its| its.id.starts_with(start));
        found = all.iter().filter(|one| has_id(one)).collect();
        meanings = found.iter().map(|one| format!("{} ({})", one.id.short(), one.name())).collect();
    }
    meanings.sort();
    meanings.dedup();
    ensure!(meanings.len() < 2, Invalid, "{wanted:?} could be any of {}", meanings.join(", "));
    let is_stuck = |snapshot: &Snapshot| snapshot.failing.is_some() || snapshot.is_held_by_del();
    let is_live = |snapshot: &Snapshot| snapshot.cause.is_none();
    let mut in_order = [is_stuck, is_live, Snapshot::has_pending_del, |_: &Snapshot| true].into_iter();
    let Some(&sandbox) = in_order.find_map(|is_meant| found.iter().find(|one| one.read(is_meant))) else {
        bail!(NotFound, "no sandbox has the name or UID {wanted:?}, or an id that starts so; `belay pods` lists them")
    };
    let namesakes = all.iter().filter(|other| other.id != sandbox.id && other.has_name_of(sandbox.metadata()));
    Ok((sandbox.clone(), namesakes.map(|other| other.id.to_string()).collect()))
}

fn is_called(pod: &PodSandboxMetadata, wanted: &str) -> bool {
    pod.name == wanted || pod.uid == wanted || wanted.split_once('/') == Some((&pod.namespace, &pod.name))
}

/// The latest refusal of a pod of this name or UID.
pub fn explain_refusal(pods: &Pods, wanted: &str) -> Option<Explanation> {
    let (pod, tries) =
        pods.refusals.list().into_iter().find(|(pod, _)| !wanted.is_empty() && is_called(pod, wanted))?;
    let timeline = tries.entries().iter().map(timeline_entry).collect();
    Some(Explanation { pod: Some(refused(&pod, &tries)), timeline, ..Default::default() })
}

fn refused(pod: &PodSandboxMetadata, tries: &Timeline) -> Pod {
    let PodSandboxMetadata { namespace, name, uid, .. } = pod.clone();
    let error = tries.latest_failure().and_then(|failure| failure.error).unwrap_or_default();
    Pod {
        namespace,
        name,
        uid,
        created_at: ago(tries.began().map(|began| began.elapsed()).unwrap_or_default()),
        phase: "refused".into(),
        problems: vec![format!("its create was refused {}: {error}", times(tries.failures()))],
        ..Default::default()
    }
}

fn times(count: u32) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}

fn ago(time: Duration) -> String {
    rfc3339(Timestamp::now().checked_sub(time).unwrap_or_default())
}

pub fn explain(sandbox: &Sandbox) -> Explanation {
    let snapshot = sandbox.read(Snapshot::clone);
    let first_cause = snapshot.cause.map(|cause| snapshot.first_cause(cause));
    let plugin = lock(&sandbox.plugin).clone();
    let pending = Some(&snapshot.cni).filter(|_| snapshot.has_pending_del());
    let retry_at = snapshot.retry_at.or(snapshot.cni.deferred.as_ref().and_then(|deferred| deferred.retry_at));
    Explanation {
        pod: Some(summary(sandbox, &snapshot)),
        timeline: sandbox.timeline.entries().iter().map(timeline_entry).collect(),
        waiting_on: plugin.map(|call| PluginCall {
            program: call.program.display().to_string(),
            pid: call.pid,
            stderr: String::from_utf8_lossy(&call.stderr).into(),
        }),
        cancelled_by: first_cause.map(|FirstCause { reason, message, .. }| Cancellation { reason, message }),
        holds: snapshot.holds.iter().map(ToString::to_string).collect(),
        owes_del: pending.map(|cni| sandbox.plugins_without_del(cni)).unwrap_or_default(),
        teardown_error: snapshot
            .failing
            .as_ref()
            .map(|failing| failing.why.clone())
            .or(snapshot.cni.del_error().map(Into::into)),
        next_retry_seconds: retry_at.map(|due| seconds(due.saturating_duration_since(Instant::now()))),
        abandoned: snapshot.abandoned.as_deref().cloned(),
        namesakes: Vec::new(),
        older_config: older_config(sandbox).filter(|_| snapshot.cni.started_plugins > 0),
        unfinished_calls: if snapshot.phase == Phase::Ready { sandbox.calls.list() } else { Vec::new() },
        containers: containers::summaries(sandbox),
        deferred_del: deferred_del(sandbox, &snapshot),
        may_have_leaked: pending.map(|cni| sandbox.may_have_leaked(cni)).unwrap_or_default(),
    }
}

fn summary(sandbox: &Sandbox, snapshot: &Snapshot) -> Pod {
    let step = match (snapshot.phase, &snapshot.failing) {
        (Phase::Ready, _) => sandbox.calls.oldest_pending().map(|(action, since)| (sandbox.describe(&action), since)),
        (Phase::Stopped | Phase::Gone, _) => snapshot.cni.deferred.as_ref().map(|deferred| {
            (format!("CNI DEL ({})", sandbox.plugins_without_del(&snapshot.cni).join(", ")), instant_of(deferred.at))
        }),
        (Phase::Retrying, Some(failing)) => Some((failing.action.to_string(), failing.since)),
        _ => sandbox.timeline.latest().map(|entry| (entry.action.into(), entry.began)),
    };
    let mut problems = Vec::from_iter(describe_deferred_del(sandbox, &snapshot.cni));
    // In a sandbox that is not ready, calls have failed and containers have exited because it was stopped.
    if snapshot.phase == Phase::Ready {
        problems.extend(sandbox.calls.list().into_iter().filter_map(problem));
        problems.extend(containers::summaries(sandbox).iter().filter_map(containers::crash));
    }
    let metadata = sandbox.metadata().clone();
    Pod {
        id: sandbox.id.to_string(),
        namespace: metadata.namespace,
        name: metadata.name,
        uid: metadata.uid,
        attempt: metadata.attempt,
        created_at: rfc3339_of_nanos(sandbox.record.created_at),
        phase: ShownPhase::of(snapshot).name().into(),
        step_seconds: step.as_ref().map(|(_, since)| seconds(since.elapsed())),
        step: step.map(|(action, _)| action),
        addresses: snapshot.cni.addresses.iter().map(ToString::to_string).collect(),
        problems,
    }
}

fn problem(UnfinishedCall { action, failures, error, .. }: UnfinishedCall) -> Option<String> {
    Some(format!("{action} has failed {}: {}", times(failures), error?))
}

/// How the config that its DEL uses differs from the node's.
fn older_config(sandbox: &Sandbox) -> Option<String> {
    let saved = &sandbox.record.attachment.as_ref()?.network;
    let difference = match sandbox.node.cni.latest() {
        Err(_) => "the node has no usable config now".into(),
        Ok(current) if current.name != saved.name => format!("new pods now join the network {}", current.name),
        Ok(current)
            if Attachment::new(current.clone(), &sandbox.id, &sandbox.record.config).ok()?.network == *saved =>
        {
            return None;
        }
        Ok(_) => "it has changed since, and a plugin that fails with it is tried with its current config too".into(),
    };
    Some(format!("DEL uses the older config of the network {}, as saved at ADD; {difference}", saved.name))
}

fn deferred_del(sandbox: &Sandbox, snapshot: &Snapshot) -> Option<DeferredDel> {
    let write_off_at = snapshot.cni.gone_since().map(|since| since.saturating_add(WRITE_OFF_AFTER.as_nanos() as i64));
    Some(DeferredDel {
        since: rfc3339_of_nanos(snapshot.cni.deferred.as_ref()?.at),
        removed: snapshot.is_hidden,
        waits_for: sandbox.connected_namesake().map(|namesake| namesake.id.to_string()),
        write_off_at: write_off_at.map(rfc3339_of_nanos),
    })
}

/// One sentence, if the sandbox's CNI DEL is deferred.
pub fn describe_deferred_del(sandbox: &Sandbox, cni: &CniState) -> Option<String> {
    cni.deferred.as_ref()?;
    let waits =
        sandbox.connected_namesake().map(|other| format!(" until sandbox {} of this name ends", other.id.short()));
    let failure = cni.del_error().map(|error| format!("; it failed with: {error}"));
    let leaks = sandbox.may_have_leaked(cni).join(", ");
    Some(format!(
        "its CNI DEL is deferred{}, and may keep {leaks}{}",
        waits.unwrap_or_default(),
        failure.unwrap_or_default()
    ))
}

fn timeline_entry(entry: &Entry) -> TimelineEntry {
    let elapsed = entry.began.elapsed();
    TimelineEntry {
        step: entry.action.to_string(),
        started_at: ago(elapsed),
        seconds: seconds(entry.took.unwrap_or(elapsed)),
        times: entry.times,
        running: entry.took.is_none(),
        error: entry.error.as_deref().map(Into::into),
    }
}
