//! A claim is a sandbox's duty to remove those directories of its parent cgroup that belay has made. Each directory is
//! removed with the last sandbox that uses it. All of this blocks.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::Cgroups;
use super::parent::Parent;
use crate::base::error::Result;
use crate::base::id::Id;
use crate::base::lock;

#[derive(Default)]
pub struct Claims {
    /// Never held across I/O, because a removal can wait for systemd.
    state: Mutex<ClaimTable>,
    removal_ended: Condvar,
}

#[derive(Default)]
struct ClaimTable {
    by_sandbox: HashMap<Id, Parent>,
    /// Only a sandbox whose parent is one of these, or is below one, waits for them.
    being_removed: HashSet<PathBuf>,
}

impl Claims {
    /// Notes how much of `path` the sandbox may have to remove: what is missing, and what belay has made for others.
    pub fn claim(&self, cgroups: &Cgroups, sandbox: &Id, path: PathBuf) -> Parent {
        // The entry comes first, so that no removal begins while the host is being looked at.
        self.lock_after_removals_of(&path)
            .by_sandbox
            .insert(sandbox.clone(), Parent::new(cgroups.driver, path.clone()));
        let mut parent = cgroups.inspect_parent(path);
        let mut state = lock(&self.state);
        // This includes our own entry, to which a release may have handed its claims meanwhile.
        state.by_sandbox.values().for_each(|other| parent.share_claims_of(other));
        state.by_sandbox.remove(sandbox);
        state.by_sandbox.extend(parent.is_claimed().then(|| (sandbox.clone(), parent.clone())));
        parent
    }

    /// Takes up the claim that an earlier daemon had.
    pub fn restore(&self, sandbox: &Id, parent: &Parent) {
        lock(&self.state).by_sandbox.extend(parent.is_claimed().then(|| (sandbox.clone(), parent.clone())));
    }

    /// Removes, deepest first, what the sandbox has claimed and no other uses.
    pub fn release(&self, cgroups: &Cgroups, sandbox: &Id) -> Result<()> {
        let Some(parent) = lock(&self.state).by_sandbox.get(sandbox).cloned() else { return Ok(()) };
        for part in parent.path.ancestors() {
            let mut state = self.lock_after_removals_of(part);
            let is_used = state.by_sandbox.iter().any(|(id, other)| id != sandbox && other.path.starts_with(part));
            if is_used || parent.hierarchies_claiming(part).next().is_none() {
                // Under the same lock as the check, or two sandboxes could each leave the rest to the other.
                state.by_sandbox.remove(sandbox);
                state.by_sandbox.values_mut().for_each(|other| other.share_claims_of(&parent));
                break;
            }
            state.being_removed.insert(part.to_owned());
            drop(state);
            let removed = cgroups.remove_parent(&parent, part);
            lock(&self.state).being_removed.remove(part);
            self.removal_ended.notify_all();
            removed?;
        }
        Ok(())
    }

    fn lock_after_removals_of(&self, path: &Path) -> MutexGuard<'_, ClaimTable> {
        let is_being_removed = |state: &mut ClaimTable| state.being_removed.iter().any(|part| path.starts_with(part));
        self.removal_ended.wait_while(lock(&self.state), is_being_removed).unwrap_or_else(PoisonError::into_inner)
    }
}
