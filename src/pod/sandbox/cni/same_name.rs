//! What the sandboxes of one namespace and name share, whatever their UID. Some CNI plugins key on that name, so that
//! one sandbox's DEL would undo another's ADD.

use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{MutexGuard, watch};

use crate::base::lock;
use crate::pod::sandbox::handle::{Sandbox, Snapshot};

#[derive(Default)]
pub struct SameName {
    sandboxes: Mutex<Vec<Weak<Sandbox>>>,
    /// Held by a create from before it has the older DELs tried until its ADD has ended.
    pub(super) adds: tokio::sync::Mutex<()>,
    /// Held during a chain of ADDs or DELs.
    pub(super) calls: tokio::sync::Mutex<()>,
    next_add: watch::Sender<NextAdd>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum NextAdd {
    #[default]
    None,
    /// It follows the older DELs that are being tried now.
    AfterDels,
    /// It waits no longer, and a DEL must give way.
    Now,
}

/// Tells the DELs of a name that an ADD is coming, until it is dropped.
pub(super) struct Announcement<'a>(&'a SameName);

impl SameName {
    pub fn insert(&self, sandbox: &Arc<Sandbox>) {
        let mut sandboxes = lock(&self.sandboxes);
        sandboxes.retain(|other| other.strong_count() > 0);
        sandboxes.push(Arc::downgrade(sandbox));
    }

    /// Only for the holder of `adds`.
    pub(super) fn announce_add(&self) -> Announcement<'_> {
        self.next_add.send_replace(NextAdd::AfterDels);
        Announcement(self)
    }

    pub(super) fn next_add(&self) -> NextAdd {
        *self.next_add.borrow()
    }

    pub(super) async fn until_add_is_due(&self) {
        let _ = self.next_add.subscribe().wait_for(|next| *next == NextAdd::Now).await;
    }
}

impl<'a> Announcement<'a> {
    /// Cuts short the DEL that is running, and takes `calls`.
    pub async fn lock_calls(self) -> MutexGuard<'a, ()> {
        let same_name = self.0;
        same_name.next_add.send_replace(NextAdd::Now);
        same_name.calls.lock().await
    }
}

impl Drop for Announcement<'_> {
    fn drop(&mut self) {
        self.0.next_add.send_replace(NextAdd::None);
    }
}

impl Sandbox {
    /// The other sandboxes of this name for which `is_meant` holds, oldest first.
    pub(super) fn namesakes(&self, is_meant: impl Fn(&Snapshot) -> bool) -> Vec<Arc<Sandbox>> {
        let all = Vec::from_iter(lock(&self.same_name.sandboxes).iter().filter_map(Weak::upgrade));
        let mut others = Vec::from_iter(all.into_iter().filter(|other| other.id != self.id && other.read(&is_meant)));
        others.sort_by_key(|other| other.record.created_at);
        others
    }

    /// The newest other sandbox of this name that has its network.
    pub fn connected_namesake(&self) -> Option<Arc<Sandbox>> {
        self.namesakes(|other| other.cni.is_connected).pop()
    }
}
