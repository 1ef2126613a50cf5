//! One try of a sandbox's CNI DEL, whether it holds the pod or is deferred.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use tracing::info;

use super::abandon::LAST_TRY_TIMEOUT;
use super::{PodNetwork, SHORT_TRY, Snapshot};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::failpoint;
use crate::host::blocking;
use crate::host::namespace::Namespace;
use crate::network::attachment::{Attachment, host_ports};
use crate::network::config::{Network, Plugin, type_of};
use crate::network::leases;
use crate::network::plugin::PluginRunner;
use crate::network::same_name::NextAdd;
use crate::pod::sandbox::stored::Note;
use crate::{bail, ensure, format_err};

const GAVE_WAY: &str = "it gave way to the ADD of a new sandbox of this name";

/// Why a DEL is still pending.
pub(super) enum DelError {
    /// It was not sent, because of another sandbox of this name.
    Namesake(Error),
    /// The kind is `TimedOut` or `Aborted` if a plugin was killed, or does not die of that.
    Failed(Error),
}

impl From<Error> for DelError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl DelError {
    pub fn into_inner(self) -> Error {
        let (Self::Namesake(error) | Self::Failed(error)) = self;
        error
    }
}

#[derive(Clone, Copy)]
pub(super) struct TimeLimit {
    pub per_call: Duration,
    /// Each plugin that is called after this has only a short try.
    pub deadline: Option<Instant>,
}

impl TimeLimit {
    fn for_next_call(self) -> Duration {
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now()).as_secs_f64().ceil();
        let left = self.deadline.map(|deadline| Duration::from_secs_f64(left(deadline)).max(SHORT_TRY));
        left.map_or(self.per_call, |left| left.min(self.per_call))
    }
}

/// What the calls of one try share.
struct Calls {
    limit: TimeLimit,
    netns: Option<PathBuf>,
}

impl PodNetwork {
    pub(super) async fn try_del(&mut self, limit: TimeLimit) -> Result<(), DelError> {
        let deleted = self.del_under_name_lock(limit).await;
        if let Err(why) = &deleted {
            let error = if let DelError::Failed(error) = why { Some(error) } else { None };
            self.update(|state| state.is_repeat |= error.is_some());
            self.survey(error).await;
        }
        deleted
    }

    async fn del_under_name_lock(&mut self, limit: TimeLimit) -> Result<(), DelError> {
        let sandbox = self.sandbox.clone();
        // A descendant of the ADD could otherwise allocate after the DEL.
        sandbox.cni_cgroup().kill().await?;
        self.remove_stand_in().await?;
        let busy = || DelError::Namesake(format_err!(Other, "another CNI call of this name is running"));
        let _name_lock = tokio::select! {
            name_lock = self.lock_name(&sandbox.same_name.calls) => name_lock,
            () = sandbox.last_try_timed_out() => return Err(busy()),
            () = tokio::time::sleep(limit.for_next_call()), if limit.deadline.is_some() => return Err(busy()),
        };
        // A deferred DEL may hang, and must not take the turn of one that a pod waits for.
        let is_due = |other: &Snapshot| other.cni.awaits_first_del && !other.cni.is_connected;
        if sandbox.same_name.next_add() == NextAdd::Now
            || self.state.deferred.is_some() && !sandbox.namesakes(is_due).is_empty()
        {
            return Err(busy());
        }
        let attachment = match &sandbox.record.attachment {
            Some(saved) => saved,
            // The record was damaged, and today's config is the best guess at what it said.
            None => &Attachment::new(sandbox.node.cni.load().await?, &sandbox.id, &sandbox.record.config)?,
        };
        let mut plugins = self.state.pending_plugins(&attachment.network);
        let pending = plugins.len();
        let namesake = self.namesake_in_the_way();
        if namesake.is_some() {
            // The rules of a host port would take the namesake's traffic for as long as it runs.
            let failed = self.state.failed_so_far().failed_plugins;
            plugins.retain(|(position, plugin)| !failed.contains(position) && !host_ports(plugin).is_empty());
        }
        let withheld = namesake.filter(|_| plugins.len() < pending);
        if withheld.is_none() || !plugins.is_empty() {
            self.del_chain(attachment, plugins, limit, withheld.is_none()).await?;
        }
        withheld.map_or(Ok(()), |error| Err(DelError::Namesake(error)))
    }

    /// Says so if a DEL that was sent now could take another sandbox's network away.
    fn namesake_in_the_way(&self) -> Option<Error> {
        let sandbox = &self.sandbox;
        let may_wait = sandbox.node.cni.del_hold.is_some() || self.state.deferred.is_some();
        let namesake = sandbox.connected_namesake().filter(|_| may_wait)?;
        // A later ADD takes the name from the namesake in any case. Pods that replace each other with no gap between
        // them would otherwise pile up DELs that are never sent.
        let is_replaced = namesake.record.created_at < sandbox.record.created_at
            || sandbox.same_name.next_add() == NextAdd::AfterDels;
        (!self.state.failed_so_far().failed_plugins.is_empty() || !is_replaced)
            .then(|| format_err!(Other, "sandbox {} of the same name has its network", namesake.id.short()))
    }

    /// Each of `plugins` gets its DEL, even after one has failed. One that has succeeded gets no second.
    async fn del_chain(
        &mut self,
        attachment: &Attachment,
        plugins: Vec<(usize, &Plugin)>,
        limit: TimeLimit,
        is_whole_chain: bool,
    ) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let calls = &Calls { limit, netns: self.namespace_for_del(&attachment.network, &plugins).await? };
        let mut deleted_now = Vec::new();
        let mut failures = Vec::new();
        let mut failed_now = Vec::new();
        for (position, plugin) in plugins.into_iter().rev() {
            if sandbox.same_name.next_add() == NextAdd::Now {
                failures.push(format_err!(Aborted, "CNI DEL ({}): {GAVE_WAY}", type_of(plugin)));
                continue;
            }
            let deleted = match self.call(calls, attachment, plugin, "").await {
                Err(error) => self.del_with_current_config(calls, &attachment.network, position, error).await,
                deleted => deleted,
            };
            match deleted.context(format!("CNI DEL ({})", type_of(plugin))) {
                Ok(()) => deleted_now.push(position),
                Err(error) => {
                    failed_now.push(position);
                    failures.push(error);
                }
            }
        }
        if !failed_now.is_empty() {
            self.note_failure(|failed| failed.failed_plugins.extend(failed_now)).await;
        }
        // Without a saved config, a position may mean another plugin at the next try.
        if (!failures.is_empty() || !is_whole_chain) && sandbox.record.attachment.is_some() {
            for position in deleted_now {
                // On a full disk the note is lost, and the next daemon repeats that DEL, which CNI allows.
                let _ = self.append(Note::CniDeleted(position)).await;
            }
        }
        if !failures.is_empty() && is_whole_chain {
            failures.extend(self.del_through_current_chain(calls, &attachment.network).await.err());
        }
        if !failures.is_empty() && self.state.deferred.is_some() && calls.netns.is_some() {
            failures.extend(self.forget_addresses_if_unlinked().await.err());
        }
        // Each retry of a DEL that fails would leave one more child.
        let children = sandbox.cni_cgroup();
        if failures.is_empty() {
            children.remove_without_killing().await?
        } else {
            children.kill().await?
        }
        self.remove_stand_in().await?;
        let network = attachment.network.clone();
        let sweep = blocking(move || leases::sweep_empty(&network));
        failures.extend(failpoint::around("cni.sweep", &sandbox.id, sweep).await.err());
        join(failures)
    }

    async fn namespace_for_del(&self, saved: &Network, plugins: &[(usize, &Plugin)]) -> Result<Option<PathBuf>> {
        if self.state.deferred.is_some() {
            let masquerades = plugins.iter().any(|(_, plugin)| saved.masquerades(plugin));
            return if masquerades { self.make_stand_in().await } else { Ok(None) };
        }
        let dir = self.sandbox.dir();
        Ok(Namespace::Net.is_pinned_in(&dir).then(|| Namespace::Net.pin_in(&dir)))
    }

    /// Follows a DEL that has failed with `error`. A saved config that was wrong would fail every DEL, so the plugin is
    /// called again if the same network now gives it another. No other network or plugin knows what this one holds.
    async fn del_with_current_config(&self, calls: &Calls, old: &Network, position: usize, error: Error) -> Result<()> {
        const WAY_OUT: &str = "so restore it, or see `belay abandon`";
        let name = &old.name;
        let amended = |remark: String| Err(Error::new(error.kind, format!("{error}; the network {name} {remark}")));
        let network = match self.sandbox.node.cni.named(name).await {
            Ok(Some(network)) => network,
            Ok(None) => return amended(format!("is no longer in the CNI config, {WAY_OUT}")),
            // Status and the log already report a broken config.
            Err(_) => return Err(error),
        };
        let attachment = Attachment::new(network, &self.sandbox.id, &self.sandbox.record.config)?;
        let new = &attachment.network;
        let Some(plugin) = new.same_plugin(old, position) else {
            return amended(format!("no longer has this plugin, {WAY_OUT}"));
        };
        if (plugin, &new.version, &new.bin_dirs) == (&old.plugins[position], &old.version, &old.bin_dirs) {
            return Err(error);
        }
        let deleted = self.call(calls, &attachment, plugin, " with the current config").await;
        deleted.with_context(|| format!("{error}; and with the current config"))?;
        let kind = type_of(plugin);
        info!("CNI DEL ({kind}) succeeded with the current config, after failing with the saved one: {error}");
        Ok(())
    }

    /// A plugin that is gone may have left the work to others, as Multus does, and those may be today's network. So
    /// today's plugins get one DEL too. That does not count as the DEL of the one that is gone.
    async fn del_through_current_chain(&mut self, calls: &Calls, saved: &Network) -> Result<()> {
        if self.state.failed_so_far().sent_through_current || !self.are_pending_plugins_gone().await.contains(&true) {
            return Ok(());
        }
        let Ok(current) = self.sandbox.node.cni.load().await else { return Ok(()) };
        // A lease that is seen now and missed afterwards is known to be free.
        self.survey(None).await;
        let attachment = Attachment::new(current, &self.sandbox.id, &self.sandbox.record.config)?;
        let current = &attachment.network;
        let has_its_own_del = |plugin: &Plugin| current.name == saved.name && saved.has_plugin(type_of(plugin));
        let mut failures = Vec::new();
        for plugin in current.plugins.iter().rev().filter(|plugin| !has_its_own_del(plugin)) {
            let deleted = self.call(calls, &attachment, plugin, " of today's network").await;
            failures.extend(deleted.context(format!("CNI DEL ({}) of today's network", type_of(plugin))).err());
        }
        join(failures)?;
        self.note_failure(|failed| failed.sent_through_current = true).await;
        Ok(())
    }

    /// `remark` tells the call apart in the timeline.
    async fn call(&self, calls: &Calls, attachment: &Attachment, plugin: &Plugin, remark: &str) -> Result<()> {
        self.begin_part(format!("CNI DEL ({}){remark}", type_of(plugin)));
        let deleted = failpoint::around("cni.del", &self.sandbox.id, self.run_plugin(calls, attachment, plugin)).await;
        self.end_part(&deleted);
        deleted
    }

    async fn run_plugin(&self, calls: &Calls, attachment: &Attachment, plugin: &Plugin) -> Result<()> {
        let sandbox = &self.sandbox;
        ensure!(sandbox.same_name.next_add() != NextAdd::Now, Aborted, "{GAVE_WAY}");
        let added = self.state.result();
        let helper_cgroup = &sandbox.cni_cgroup();
        let netns = calls.netns.as_deref();
        let runner = PluginRunner { id: &sandbox.id, attachment, netns, helper_cgroup, status: &sandbox.plugin };
        let cut_short = CancellationToken::new();
        let mut del = std::pin::pin!(runner.del(plugin, added.as_ref(), calls.limit.for_next_call(), &cut_short));
        let reason = tokio::select! {
            deleted = &mut del => return deleted,
            () = sandbox.last_try_timed_out() => format!("no answer within its last {LAST_TRY_TIMEOUT:?}"),
            () = sandbox.same_name.until_add_is_due() => GAVE_WAY.into(),
        };
        cut_short.cancel();
        match del.await {
            Err(error) if error.kind == Kind::Aborted => bail!(Aborted, "{reason}"),
            deleted => deleted,
        }
    }
}

/// One error for all, with the kind of a plugin that was killed if there is one.
fn join(failures: Vec<Error>) -> Result<()> {
    let kind = failures.iter().map(|error| error.kind).find(|kind| matches!(kind, Kind::TimedOut | Kind::Aborted));
    let messages = Vec::from_iter(failures.into_iter().map(|error| error.message));
    if messages.is_empty() { Ok(()) } else { Err(Error::new(kind.unwrap_or(Kind::Other), messages.join("; "))) }
}
