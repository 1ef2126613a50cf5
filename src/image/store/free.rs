//! Keeping layers while they are used, and freeing them afterwards. Freeing needs no disk space.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::records::LAYER_RECORD;
use super::{Store, StoreState, unique_name};
use crate::base::error::Result;
use crate::base::lock;
use crate::base::retry::Backoff;
use crate::host::fs;
use crate::image::workers::REMOVALS;

const BACKOFF: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

/// Layers that stay on disk until this is dropped.
pub struct Lease {
    store: Arc<Store>,
    layers: Vec<String>,
}

impl Lease {
    pub(super) fn new(store: &Arc<Store>, state: &mut StoreState, layers: Vec<String>) -> Self {
        state.hold(&layers);
        Self { store: store.clone(), layers }
    }

    /// What [`Store::restore_lease`] takes.
    pub fn layers(&self) -> &[String] {
        &self.layers
    }

    /// The lower directories of an overlay, bottom first.
    pub fn dirs(&self) -> Vec<PathBuf> {
        self.layers.iter().map(|name| self.store.layer_files(name)).collect()
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Lease").field(&self.layers).finish()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.store.state();
        state.release(&self.layers);
        if self.layers.iter().any(|name| state.layers.get(name).is_some_and(|slot| slot.users == 0)) {
            self.store.collect_soon(&mut state);
        }
    }
}

/// A directory for a layer in the making, or for an archive. Unless it has been moved into place, it is removed once
/// dropped.
pub struct Scratch {
    store: Arc<Store>,
    path: PathBuf,
    pub(super) is_moved: bool,
}

impl Scratch {
    /// Blocks.
    pub fn new(store: &Arc<Store>) -> Result<Self> {
        let scratch = Self { store: store.clone(), path: store.scratch_path(), is_moved: false };
        fs::make_dir(&scratch.path, 0o755).map(|()| scratch)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.is_moved {
            let mut state = self.store.state();
            state.trash.push(self.path.clone());
            self.store.collect_soon(&mut state);
        }
    }
}

impl StoreState {
    fn unused(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().filter(|(_, slot)| self.is_recovered && slot.users == 0).map(|(name, _)| name)
    }

    fn has_garbage(&self) -> bool {
        !self.trash.is_empty() || self.unused().next().is_some()
    }
}

impl Store {
    fn scratch_path(&self) -> PathBuf {
        self.dir.join("scratch").join(unique_name())
    }

    /// Starts a thread that lives until all garbage is gone, unless there is one.
    pub(super) fn collect_soon(self: &Arc<Self>, state: &mut StoreState) {
        if !state.is_collecting && state.has_garbage() {
            let store = self.clone();
            let thread =
                std::thread::Builder::new().name("free-layers".into()).spawn(move || store.collect_until_done());
            state.is_collecting = thread.inspect_err(|why| tracing::warn!("freeing layers is put off: {why}")).is_ok();
        }
    }

    /// Returns once all that is garbage now is gone.
    pub(in crate::image) async fn collect_now(self: &Arc<Self>) -> Result<()> {
        let store = self.clone();
        self.workers.spawn(REMOVALS.run(move || store.collect())).await?
    }

    fn collect_until_done(&self) {
        let mut failures = 0;
        loop {
            if let Err(error) = self.collect() {
                failures += 1;
                let pause = BACKOFF.pause(failures);
                tracing::warn!("freeing layers failed, and is tried again in {}s: {error}", pause.as_secs());
                std::thread::sleep(pause);
            }
            let mut state = self.state();
            if !state.has_garbage() {
                state.is_collecting = false;
                return;
            }
        }
    }

    /// Blocks. What fails does not keep the rest from being freed.
    pub(super) fn collect(&self) -> Result<()> {
        let _collector = lock(&self.collector);
        let unused: Vec<String> = self.state().unused().cloned().collect();
        let mut outcome = Ok(());
        for name in unused {
            outcome = outcome.and(self.retire(&name));
        }
        let trash = std::mem::take(&mut self.state().trash);
        for path in trash {
            outcome = outcome.and(fs::remove_tree(&path).inspect_err(|_| self.state().trash.push(path.clone())));
        }
        outcome
    }

    /// Clears a layer's name, if it is still unused. A pull that wants it from now on fetches it again.
    fn retire(&self, name: &str) -> Result<()> {
        let _writer = lock(&self.writer);
        match self.state().layers.get_mut(name) {
            Some(slot) if slot.users == 0 => slot.record = None,
            _ => return Ok(()),
        }
        // The record must be gone for good before the first file goes.
        let path = self.layer_path(name);
        let aside = self.scratch_path();
        if path.is_dir() {
            fs::remove_tree(&path.join(LAYER_RECORD))?;
            fs::sync_dir(&path)?;
        }
        // Moving it lets other writers go on during the deletion, but can fail on a full disk.
        match std::fs::rename(&path, &aside) {
            Ok(()) => self.state().trash.push(aside),
            Err(_) => fs::remove_tree(&path)?,
        }
        let mut state = self.state();
        match state.layers.get_mut(name) {
            Some(slot) if slot.users > 0 => slot.is_on_disk = false,
            _ => drop(state.layers.remove(name)),
        }
        Ok(())
    }
}
