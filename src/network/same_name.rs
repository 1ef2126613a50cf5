//! What the sandboxes of one namespace and name share, whatever their UID. Some CNI plugins key on that name, so that
//! one sandbox's DEL would undo another's ADD.

use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{MutexGuard, watch};

use crate::base::lock;

pub struct SameName<Sandbox> {
    sandboxes: Mutex<Vec<Weak<Sandbox>>>,
    /// Held by a create from before it has the older DELs tried until its ADD has ended.
    pub adds: tokio::sync::Mutex<()>,
    /// Held during a chain of ADDs or DELs.
    pub calls: tokio::sync::Mutex<()>,
    next_add: watch::Sender<NextAdd>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum NextAdd {
    #[default]
    None,
    /// It follows the older DELs that are being tried now.
    AfterDels,
    /// It waits no longer, and a DEL must give way.
    Now,
}

/// Tells the DELs of a name that an ADD is coming, until it is dropped.
pub struct Announcement<'a, Sandbox>(&'a SameName<Sandbox>);

impl<Sandbox> Default for SameName<Sandbox> {
    fn default() -> Self {
        let (sandboxes, adds, calls, next_add) = Default::default();
        Self { sandboxes, adds, calls, next_add }
    }
}

impl<Sandbox> SameName<Sandbox> {
    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.sandboxes).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn insert(&self, sandbox: &Arc<Sandbox>) {
        let mut sandboxes = lock(&self.sandboxes);
        sandboxes.retain(|other| other.strong_count() > 0);
        sandboxes.push(Arc::downgrade(sandbox));
    }

    /// Only for the holder of `adds`.
    pub fn announce_add(&self) -> Announcement<'_, Sandbox> {
        self.next_add.send_replace(NextAdd::AfterDels);
        Announcement(self)
    }

    pub fn next_add(&self) -> NextAdd {
        *self.next_add.borrow()
    }

    pub async fn until_add_is_due(&self) {
        let _ = self.next_add.subscribe().wait_for(|next| *next == NextAdd::Now).await;
    }
}

impl<'a, Sandbox> Announcement<'a, Sandbox> {
    /// Cuts short the DEL that is running, and takes `calls`.
    pub async fn lock_calls(self) -> MutexGuard<'a, ()> {
        let same_name = self.0;
        same_name.next_add.send_replace(NextAdd::Now);
        same_name.calls.lock().await
    }
}

impl<Sandbox> Drop for Announcement<'_, Sandbox> {
    fn drop(&mut self) {
        self.0.next_add.send_replace(NextAdd::None);
    }
}
