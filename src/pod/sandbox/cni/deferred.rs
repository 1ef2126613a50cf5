//! The retries of a deferred DEL. The pod's owner runs them beside the sandbox's steps, so that no request waits for them.

use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;
use tracing::{debug, info};

use super::del::{DelError, TimeLimit};
use super::{DeferredDel, PodNetwork};
use crate::base::error::Error;
use crate::base::retry::back_off;
use crate::host::now;
use crate::host::quota::{DEFERRED_DEL_FILES, FileReservation};
use crate::lifecycle::Request;
use crate::pod::mailbox::Call;
use crate::pod::sandbox::handle::Sandbox;
use crate::pod::sandbox::stored::Note;

/// For plugins that are gone from both the config and the disk.
pub const WRITE_OFF_AFTER: Duration = Duration::from_secs(24 * 3600);
/// A try that fails or hangs keeps its slot for this long, and one that succeeds only while it runs. So a broken plugin
/// is called a few times a second at most, and one that has healed gets through its backlog at full speed.
const SLOT_TIME: Duration = Duration::from_secs(1);
/// A plugin's call takes a pidfd and three for its stdio.
const FILES_PER_TRY: u64 = 4;

impl PodNetwork {
    /// Resolves once the DEL has succeeded or has been given up. No step looks at the network after this.
    pub fn take_deferred_del(&mut self) -> impl Future<Output = ()> + use<> {
        let empty = Self::new(self.sandbox.clone(), self.snapshot.clone());
        std::mem::replace(self, empty).retry_deferred_del()
    }

    async fn retry_deferred_del(mut self) {
        let sandbox = self.sandbox.clone();
        let mut last_try = Instant::now();
        for number in 1.. {
            let retry_at = last_try + back_off(number);
            self.update_deferred(|deferred| deferred.retry_at = Some(retry_at));
            let (slot, _files) = tokio::select! {
                turn = self.wait_for_turn(retry_at) => turn.unzip(),
                () = sandbox.del_is_due.notified() => (None, None),
                () = sandbox.abandoned.cancelled() => (None, None),
            };
            last_try = Instant::now();
            self.update_deferred(|deferred| deferred.retry_at = None);
            let keep_slot = tokio::spawn(async move { (sleep(SLOT_TIME).await, slot).0 });
            let deleted = Box::pin(self.try_del(self.limit_of_try(number))).await;
            if !matches!(deleted, Err(DelError::Failed(_))) {
                keep_slot.abort();
            }
            match deleted.map_err(|why| self.reason_to_give_up(why)) {
                Ok(()) => {
                    info!("its deferred CNI DEL has succeeded");
                    break;
                }
                Err(Some(error)) if self.write_off(error.clone()).await.is_ok() => break,
                Err(_) => self.update_deferred(|deferred| deferred.tries = number),
            }
        }
        // On a full disk the note is lost, and the next daemon repeats the DEL. The state changes last, so that whoever
        // waits for that finds the owner told as well.
        let _ = sandbox.append(Note::CniDelEnded).await;
        self.update(|state| state.take_note(&Note::CniDelEnded));
    }

    async fn wait_for_turn(&self, retry_at: Instant) -> Option<(OwnedSemaphorePermit, FileReservation)> {
        tokio::time::sleep_until(retry_at.into()).await;
        let slots = self.sandbox.node.cni.retry_slots(self.sandbox.plugins_without_del(&self.state));
        let slot = slots.acquire_owned().await.ok()?;
        loop {
            match DEFERRED_DEL_FILES.reserve(FILES_PER_TRY) {
                Ok(files) => return Some((slot, files)),
                Err(_) => sleep(SLOT_TIME).await,
            }
        }
    }

    /// A call that hangs may never notice that its plugin has healed, so most tries get half of the timeout. The others
    /// are for a DEL that needs all of it.
    fn limit_of_try(&self, number: u32) -> TimeLimit {
        let timeout = self.sandbox.node.cni.del_timeout;
        let is_whole = number.is_multiple_of(4) || self.sandbox.abandoned.is_cancelled();
        TimeLimit { per_call: if is_whole { timeout } else { timeout / 2 }, deadline: None }
    }

    fn reason_to_give_up(&self, why: DelError) -> Option<Error> {
        let failed = self.state.failed_so_far();
        let is_long_gone = failed.gone_since.is_some_and(|since| now() - since >= WRITE_OFF_AFTER.as_nanos() as i64);
        let has_had_every_try = failed.sent_through_current || matches!(why, DelError::Failed(_));
        let error = why.into_inner();
        if self.sandbox.abandoned.is_cancelled() {
            Some(error)
        } else if is_long_gone && has_had_every_try {
            Some(error.within("its plugin has been gone for a day"))
        } else {
            debug!("its deferred CNI DEL is still pending: {error}");
            None
        }
    }

    fn update_deferred(&mut self, change: impl FnOnce(&mut DeferredDel)) {
        self.update(|state| state.deferred.as_deref_mut().map_or((), change));
    }
}

impl Sandbox {
    /// Resolves once a try of the pending DEL has ended, however it ended.
    pub(super) async fn try_del_now(&self) {
        match self.read(|snapshot| Some(snapshot.cni.deferred.as_ref()?.tries)) {
            Some(before) => {
                self.del_is_due.notify_one();
                self.until(|snapshot| snapshot.cni.deferred.as_ref().is_none_or(|now| now.tries > before)).await;
            }
            None => drop(self.mailbox.call(Call::Sandbox(Request::Retry)).await),
        }
    }
}
