//! Prefetches give way: while a layer that a caller waits for is being received, no other layer is read.

use std::collections::HashMap;

use tokio::sync::watch;

use super::digest::Digest;

#[derive(Default)]
pub struct Priority(watch::Sender<Blobs>);

#[derive(Default)]
struct Blobs {
    by_digest: HashMap<Digest, Users>,
    /// How many are both wanted and being received.
    urgent: usize,
}

#[derive(Default)]
struct Users {
    wanting: usize,
    receiving: usize,
}

impl Users {
    fn is_urgent(&self) -> bool {
        self.wanting > 0 && self.receiving > 0
    }
}

/// Counts until it is dropped.
pub struct Mark<'a> {
    priority: &'a Priority,
    blob: &'a Digest,
    count: fn(&mut Users) -> &mut usize,
}

impl Priority {
    /// A caller waits for this blob, whoever fetches it.
    pub fn wanting<'a>(&'a self, blob: &'a Digest) -> Mark<'a> {
        self.mark(blob, |users| &mut users.wanting)
    }

    pub fn receiving<'a>(&'a self, blob: &'a Digest) -> Mark<'a> {
        self.mark(blob, |users| &mut users.receiving)
    }

    pub async fn wait_for_turn(&self, blob: &Digest) {
        let has_turn = |blobs: &Blobs| blobs.urgent == 0 || blobs.by_digest.get(blob).is_some_and(Users::is_urgent);
        let _ = self.0.subscribe().wait_for(has_turn).await;
    }

    fn mark<'a>(&'a self, blob: &'a Digest, count: fn(&mut Users) -> &mut usize) -> Mark<'a> {
        self.change(blob, |users| *count(users) += 1);
        Mark { priority: self, blob, count }
    }

    fn change(&self, blob: &Digest, change: impl FnOnce(&mut Users)) {
        self.0.send_modify(|Blobs { by_digest, urgent }| {
            let users = by_digest.entry(blob.clone()).or_default();
            *urgent -= usize::from(users.is_urgent());
            change(users);
            *urgent += usize::from(users.is_urgent());
            if users.wanting + users.receiving == 0 {
                by_digest.remove(blob);
                by_digest.shrink_to(2 * by_digest.len());
            }
        });
    }
}

impl Drop for Mark<'_> {
    fn drop(&mut self) {
        self.priority.change(self.blob, |users| *(self.count)(users) -= 1);
    }
}
