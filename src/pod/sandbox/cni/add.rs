//! CNI ADD, after the pending DELs of the same name have had their try.

use futures_util::future::join_all;
use tokio::sync::MutexGuard;
use tokio::time::timeout;

use super::{PodNetwork, RecordHeader, SHORT_TRY, Snapshot};
use crate::base::error::Result;
use crate::base::failpoint;
use crate::host::namespace::{Namespace, set_sysctls};
use crate::host::subprocess::Failure;
use crate::lifecycle::Request;
use crate::network::attachment::Attachment;
use crate::network::config::type_of;
use crate::network::plugin::PluginRunner;
use crate::network::result;
use crate::pod::mailbox::Call;
use crate::pod::sandbox::handle::Sandbox;
use crate::pod::sandbox::stored::Note;
use crate::{bail, ensure};

/// kubelet repeats a failed create for ever. Without a limit, each try could keep one more address.
const FAILED_ADDS_PER_NAME: usize = 3;

impl PodNetwork {
    pub async fn add(&mut self, progress: &mut RecordHeader) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let Some(attachment) = &sandbox.record.attachment else { return Ok(()) };
        let locks = tokio::select! {
            locks = self.lock_name_for_add(&sandbox, attachment) => locks?,
            () = sandbox.token.cancelled() => bail!(Aborted, "cancelled"),
        };
        let added = self.add_each(&sandbox, attachment, progress).await;
        // Before the locks are let go, so that the next call of this name is sure to see it.
        self.update(|state| {
            (state.is_connected, state.add_failed) = (added.is_ok(), added.is_err());
            state.awaits_first_del = state.started_plugins > 0;
        });
        drop(locks);
        added?;
        if sandbox.isolation.network_sysctls.is_empty() {
            return Ok(());
        }
        self.begin_part("the set-up of its sysctls".into());
        sandbox.blocking(|sandbox| sandbox.in_network(|| set_sysctls(&sandbox.isolation.network_sysctls))).await
    }

    async fn add_each(
        &mut self,
        sandbox: &Sandbox,
        attachment: &Attachment,
        progress: &mut RecordHeader,
    ) -> Result<()> {
        let helper_cgroup = sandbox.cni_cgroup();
        let netns = Namespace::Net.pin_in(&sandbox.dir());
        let runner = PluginRunner {
            id: &sandbox.id,
            attachment,
            netns: Some(&netns),
            helper_cgroup: &helper_cgroup,
            status: &sandbox.plugin,
        };
        let mut previous = None;
        for (position, plugin) in attachment.network.plugins.iter().enumerate() {
            ensure!(!sandbox.token.is_cancelled(), Aborted, "cancelled");
            self.begin_part(format!("CNI ADD ({})", type_of(plugin)));
            self.set_started_plugins(progress, position + 1).await?;
            let add = async {
                match runner.add(plugin, previous.as_ref(), &sandbox.token).await {
                    Err(Failure { error, started: false }) => {
                        self.set_started_plugins(progress, position).await.and(Err(error))
                    }
                    added => Ok(added?),
                }
            };
            let result = failpoint::around("cni.add", &sandbox.id, add).await?;
            self.append(Note::CniResult(result.clone())).await?;
            previous = Some(result);
        }
        previous.as_ref().map_or(Ok(()), result::require_address)
    }

    async fn set_started_plugins(&mut self, progress: &mut RecordHeader, count: usize) -> Result<()> {
        self.update(|state| state.started_plugins = count);
        progress.started_plugins = count;
        self.sandbox.save(*progress).await
    }

    /// No older DEL may be sent once this sandbox has its network, so each is tried first, though not for long.
    async fn lock_name_for_add<'a>(
        &self,
        sandbox: &'a Sandbox,
        attachment: &Attachment,
    ) -> Result<[MutexGuard<'a, ()>; 2]> {
        let adds = self.lock_name(&sandbox.same_name.adds).await;
        let announcement = sandbox.same_name.announce_add();
        if sandbox.node.cni.del_hold.is_none() {
            self.finish_held_dels().await?;
        }
        let earlier = sandbox.namesakes(Snapshot::has_pending_del);
        if let Some(latest) = earlier.last() {
            self.begin_part(format!("the wait for the CNI DEL of {}", latest.id.short()));
            let _ = timeout(SHORT_TRY, join_all(earlier.iter().map(|other| other.try_del_now()))).await;
        }
        // No DEL is cut short for an ADD that is not sent.
        ensure_few_failed_adds(sandbox, attachment)?;
        let calls = announcement.lock_calls().await;
        for other in earlier {
            // An earlier daemon may have left one of its plugins running.
            other.cni_cgroup().kill().await?;
        }
        Ok([adds, calls])
    }

    /// A DEL that is never deferred would have to be sent after the ADD, so it must succeed before.
    async fn finish_held_dels(&self) -> Result<()> {
        for earlier in self.sandbox.namesakes(Snapshot::is_held_by_del) {
            self.begin_part(format!("the wait for the CNI DEL of {}", earlier.id.short()));
            if let Err(error) = earlier.mailbox.call(Call::Sandbox(Request::Retry)).await
                && earlier.read(Snapshot::is_held_by_del)
            {
                bail!(Unavailable, "an earlier sandbox of this name still owes its DEL: {error}");
            }
        }
        Ok(())
    }

    pub(super) async fn lock_name<'a>(&self, name_lock: &'a tokio::sync::Mutex<()>) -> MutexGuard<'a, ()> {
        match name_lock.try_lock() {
            Ok(guard) => guard,
            Err(_) => {
                self.begin_part("the wait for another CNI call of this name".into());
                name_lock.lock().await
            }
        }
    }
}

/// A create that failed after its ADD counts too. One of another config does not, since the change may be the cure.
fn ensure_few_failed_adds(sandbox: &Sandbox, attachment: &Attachment) -> Result<()> {
    let mut failed =
        sandbox.namesakes(|other| other.has_pending_del() && (other.cni.add_failed || !other.has_been_ready()));
    failed.retain(|other| other.record.attachment.as_ref().is_some_and(|saved| saved.has_config_of(attachment)));
    let Some(latest) = failed.last().filter(|_| failed.len() >= FAILED_ADDS_PER_NAME) else { return Ok(()) };
    let (add, del) = latest.read(|other| (other.create_error.clone(), other.cni.del_error().map(str::to_owned)));
    let causes =
        [add.map(|error| format!("; the last create: {error}")), del.map(|error| format!("; its DEL: {error}"))];
    bail!(
        Unavailable,
        "no further CNI ADD is tried, because {} creates of this name have failed with this config and their DELs are \
         deferred (see `belay explain {}`){}",
        failed.len(),
        sandbox.name(),
        String::from_iter(causes.into_iter().flatten())
    )
}
