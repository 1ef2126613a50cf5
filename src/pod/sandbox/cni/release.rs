//! The release of the network step. A DEL that fails holds the pod, with its namespace alive, and is then deferred.

use std::time::Instant;

use tracing::warn;

use super::del::{DelError, TimeLimit};
use super::{CniState, DeferredDel, PodNetwork, RecordHeader};
use crate::base::error::{Context, Kind, Result};
use crate::base::failpoint;
use crate::host::namespace::Namespace;
use crate::host::{link, now};
use crate::network::INTERFACE;
use crate::pod::sandbox::handle::Sandbox;

impl PodNetwork {
    /// If this succeeds and the DEL is deferred, the owner runs [`Self::take_deferred_del`].
    pub async fn release(&mut self, progress: &mut RecordHeader) -> Result<()> {
        if self.state.started_plugins == 0 {
            return self.sandbox.cni_cgroup().kill().await;
        }
        if self.is_del_deferred() {
            return Ok(());
        }
        let abandoned = match self.try_del_in_hold(progress).await {
            Ok(()) => None,
            Err(error) if self.sandbox.abandoned.is_cancelled() => Some(error.into_inner()),
            Err(error) if self.is_hold_over(&error) => {
                return failpoint::around("cni.defer", &self.sandbox.id.clone(), self.defer_del(progress, error)).await;
            }
            Err(error) => return Err(error.into_inner()),
        };
        self.sandbox.blocking(Sandbox::disconnect).await?;
        if let Some(error) = abandoned {
            self.write_off(error).await?;
        }
        self.update(|state| *state = CniState::default());
        progress.started_plugins = 0;
        self.sandbox.try_save(*progress).await
    }

    async fn try_del_in_hold(&mut self, progress: &mut RecordHeader) -> Result<(), DelError> {
        let is_first = self.state.del_began.is_none();
        if is_first {
            self.update(|state| (state.is_connected, state.del_began) = (false, Some(Instant::now())));
            self.note_leases().await;
            // A daemon that keeps being restarted must not begin the hold anew each time.
            progress.del_began_at = Some(now());
            self.sandbox.try_save(*progress).await?;
        }
        let deleted = self.try_del(self.limit_in_hold()).await;
        if is_first {
            self.update(|state| state.awaits_first_del = false);
            // These may have waited for this sandbox to give up its network.
            let waiting = self.sandbox.namesakes(|other| other.cni.deferred.is_some());
            waiting.iter().for_each(|other| other.del_is_due.notify_one());
        }
        deleted
    }

    async fn defer_del(&mut self, progress: &mut RecordHeader, why: DelError) -> Result<()> {
        self.begin_part("the deferral of the CNI DEL".into());
        let addresses =
            self.sandbox.blocking(|sandbox| sandbox.in_pinned_network(|| link::addresses(INTERFACE))).await?;
        // An earlier try may have got as far as to take the interface away.
        if !addresses.is_empty() {
            self.note_failure(|failed| failed.interface_addresses = addresses).await;
        }
        self.sandbox.blocking(Sandbox::disconnect).await?;
        let at = now();
        progress.deferred_at = Some(at);
        self.sandbox.try_save(*progress).await?;
        self.update(|state| state.deferred = Some(Box::new(DeferredDel { at, tries: 0, retry_at: None })));
        let may_have_leaked = self.sandbox.may_have_leaked(&self.state).join(", ");
        warn!(may_have_leaked, "deferred its CNI DEL, which will be retried: {}", why.into_inner());
        Ok(())
    }

    pub fn is_del_deferred(&self) -> bool {
        self.state.deferred.is_some()
    }

    /// When a DEL that still fails will be deferred, if that is yet to come.
    pub fn del_hold_ends(&self) -> Option<Instant> {
        let end = self.state.del_began? + self.sandbox.node.cni.del_hold?;
        (end > Instant::now() && !self.is_del_deferred()).then_some(end)
    }

    /// However many plugins hang, the pod waits for one timeout, or for the hold once a try has come to nothing.
    fn limit_in_hold(&self) -> TimeLimit {
        let cni = &self.sandbox.node.cni;
        let hold = cni.del_hold.filter(|_| !self.sandbox.abandoned.is_cancelled());
        let longest = hold.map(|hold| if self.state.is_repeat { hold } else { cni.del_timeout });
        let deadline = self.state.del_began.zip(longest).map(|(began, longest)| began + longest);
        TimeLimit { per_call: cni.del_timeout, deadline }
    }

    fn is_hold_over(&self, why: &DelError) -> bool {
        let Some(hold) = self.sandbox.node.cni.del_hold else { return false };
        let DelError::Failed(error) = why else { return true };
        matches!(error.kind, Kind::TimedOut | Kind::Aborted)
            || self.state.add_failed
            || self.state.gone_since().is_some()
            || self.state.del_began.is_some_and(|began| began.elapsed() >= hold)
    }
}

impl Sandbox {
    /// Unpinning is not enough, since another program may keep the namespace open. Blocks.
    fn disconnect(&self) -> Result<()> {
        self.in_pinned_network(link::disconnect_all).context("taking the pod's links down")
    }

    /// Does nothing if the namespace is gone. Blocks.
    fn in_pinned_network<T: Default + Send>(&self, work: impl FnOnce() -> std::io::Result<T> + Send) -> Result<T> {
        if Namespace::Net.is_pinned_in(&self.dir()) { self.in_network(|| Ok(work()?)) } else { Ok(T::default()) }
    }
}
