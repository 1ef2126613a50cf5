//! Every sandbox and container on the node, by id. Its locks are held only to look up or change an entry.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::sync::broadcast;

use super::changes::{BACKLOG, Change};
use super::sandbox::Sandbox;
use crate::base::id::{self, Id};
use crate::base::lock;
use crate::container::Container;

const FAILED_KEPT: usize = 64;

pub struct Index {
    pub sandboxes: Mutex<id::Index<Sandbox>>,
    /// The sandboxes that CRI does not know.
    pub hidden: Mutex<id::Index<Sandbox>>,
    pub containers: Mutex<id::Index<Container>>,
    /// For `belay explain`, newest first: removed sandboxes whose create had failed, or whose DEL was abandoned.
    pub failed: Mutex<VecDeque<Arc<Sandbox>>>,
    /// Each sandbox whose teardown has failed once more, or whose CNI DEL has just been deferred.
    pub failing_teardowns: broadcast::Sender<Id>,
    pub changes: broadcast::Sender<Arc<Change>>,
}

impl Index {
    pub fn new() -> Self {
        Self {
            sandboxes: Mutex::default(),
            hidden: Mutex::default(),
            containers: Mutex::default(),
            failed: Mutex::default(),
            failing_teardowns: broadcast::Sender::new(128),
            changes: broadcast::Sender::new(BACKLOG),
        }
    }

    /// Files the sandbox by its snapshot. One that moves is in both maps meanwhile, and never in neither.
    pub fn insert_sandbox(&self, sandbox: &Arc<Sandbox>) {
        if sandbox.read(|snapshot| snapshot.is_hidden) {
            lock(&self.hidden).insert(sandbox.id.clone(), sandbox.clone());
            lock(&self.sandboxes).remove(&sandbox.id);
        } else {
            lock(&self.sandboxes).insert(sandbox.id.clone(), sandbox.clone());
        }
    }

    pub fn remove_sandbox(&self, sandbox: &Arc<Sandbox>) {
        if sandbox.read(|snapshot| snapshot.create_error.is_some() || snapshot.abandoned.is_some()) {
            let mut failed = lock(&self.failed);
            failed.truncate(FAILED_KEPT - 1);
            failed.push_front(sandbox.clone());
        }
        lock(&self.sandboxes).remove(&sandbox.id);
        lock(&self.hidden).remove(&sandbox.id);
    }
}
