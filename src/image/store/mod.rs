//! The images and layers on this node. Readers see only memory; writers change the disk first.

mod free;
mod load;
mod publish;
mod records;
mod retention;
mod unfinished;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;

pub use self::free::{Lease, Scratch};
pub use self::publish::Names;
use self::records::{ImageRecord, LayerRecord};
pub use self::records::{Origin, PullRecord, PulledLayer};
pub use self::retention::Retention;
use self::unfinished::Pulls;
pub use self::unfinished::{Claim, PullStatus, Running};
use super::Image;
use super::digest::{Digest, is_hex};
use super::pin::Pin;
use super::priority::Priority;
use super::reference::Reference;
use super::registry::Network;
use super::single_flight::SingleFlight;
use super::workers::{REMOVALS, Workers};
use crate::base::error::{Context, Error, Result};
use crate::base::lock;
use crate::base::text::excerpt;
use crate::host::{self, fs};
use crate::{ensure, format_err};

/// Anything shorter is too likely to be meant as a name.
const SHORTEST_ID_PREFIX: usize = 3;

pub struct Settings {
    /// The daemon's root. The store uses `images` and `damaged` in it.
    pub root: PathBuf,
    pub registry_config_dirs: Vec<PathBuf>,
    pub stall_timeout: Duration,
    /// For one layer.
    pub connections: usize,
    pub retention: Retention,
    pub pins: Vec<Pin>,
}

pub struct Store {
    pub(super) settings: Settings,
    pub(super) workers: Arc<Workers>,
    pub(super) network: Arc<Network>,
    /// Layers on their way, by blob and diff id.
    pub(super) downloads: SingleFlight<(Origin, Digest), Result<bool>>,
    pub(super) priority: Priority,
    dir: PathBuf,
    pull_stopped: Notify,
    /// Never held across I/O.
    state: Mutex<StoreState>,
    /// Held, on a blocking thread, across each change to `records/` or `layers/`. Taken before `state`.
    writer: Mutex<()>,
    /// Held while layers are deleted, so that a removal returns only once its space is free. Taken before `writer`.
    collector: Mutex<()>,
}

#[derive(Default)]
struct StoreState {
    images: BTreeMap<String, ImageRecord>,
    layers: HashMap<String, Slot>,
    pulls: Pulls,
    /// Records that must not be overwritten, and why.
    unreadable: HashMap<PathBuf, Error>,
    trash: Vec<PathBuf>,
    /// Until then, a layer may be in use by a container that we have not heard of yet.
    is_recovered: bool,
    is_collecting: bool,
}

/// A layer's name. It can have users before it has files, which is how a pull keeps what it is about to find or make.
#[derive(Default)]
struct Slot {
    /// Images, unfinished pulls and leases.
    users: usize,
    is_on_disk: bool,
    /// Present while the layer is whole.
    record: Option<Arc<LayerRecord>>,
}

impl Store {
    /// Blocks. Nothing is freed before [`Store::finish_recovery`].
    pub fn open(settings: Settings) -> Result<Arc<Self>> {
        let workers = Arc::new(Workers::start()?);
        let store = Self {
            dir: settings.root.join("images"),
            settings,
            network: Arc::new(Network::new(workers.clone())),
            workers,
            downloads: SingleFlight::default(),
            priority: Priority::default(),
            pull_stopped: Notify::new(),
            state: Mutex::default(),
            writer: Mutex::default(),
            collector: Mutex::default(),
        };
        store.load().context("opening the image store")?;
        Ok(Arc::new(store))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn list(&self) -> Vec<Arc<Image>> {
        self.state().images.values().map(|record| record.image.clone()).collect()
    }

    /// By id, tag, digest or a unique prefix of the id.
    pub fn find(&self, name: &str) -> Result<Option<Arc<Image>>> {
        self.state().find(name)
    }

    /// Keeps an image's layers for as long as the lease lives, even if the image is removed.
    pub fn lease(self: &Arc<Self>, name: &str) -> Result<(Arc<Image>, Lease)> {
        let mut state = self.state();
        let absent =
            || format_err!(NotFound, "image \"{}\" is not on this node; pull it first", excerpt(name.as_bytes()));
        let image = state.find(name)?.ok_or_else(absent)?;
        let lease = Lease::new(self, &mut state, image.layers.clone());
        Ok((image, lease))
    }

    /// For a container that exists already.
    pub fn restore_lease(self: &Arc<Self>, layers: &[String]) -> Lease {
        Lease::new(self, &mut self.state(), layers.to_vec())
    }

    pub fn finish_recovery(self: &Arc<Self>) {
        let mut state = self.state();
        state.is_recovered = true;
        self.collect_soon(&mut state);
        self.workers.spawn(self.clone().enforce_retention());
    }

    pub fn is_pinned(&self, image: &Image) -> bool {
        self.settings.pins.iter().any(|pin| image.repo_tags.iter().chain(&image.repo_digests).any(|name| pin.has(name)))
    }

    /// Removes an image under all its names. An unknown one is gone already.
    pub async fn remove(self: &Arc<Self>, name: &str) -> Result<()> {
        let Some(image) = self.find(name)? else { return Ok(()) };
        let store = self.clone();
        let remove = move || {
            let writer = lock(&store.writer);
            fs::remove_file(&store.record_path(&image.id))?;
            let synced = fs::sync_dir(&store.dir.join("records"));
            if store.state().take(&image.id).is_some() {
                tracing::info!(image = image.id, "removed image");
            }
            drop(writer);
            synced.and(store.collect()).inspect_err(|_| store.collect_soon(&mut store.state()))
        };
        // A task of its own, so that the removal goes on if its caller goes while it waits for a thread.
        self.workers.spawn(REMOVALS.run(remove)).await?
    }

    /// What the layers and downloads take on disk, each counted once.
    pub fn usage(&self) -> fs::Usage {
        let state = self.state();
        let layers = || state.layers.values().filter_map(|slot| Some(slot.record.as_ref()?.usage));
        let each = || layers().chain(state.downloads().map(|download| download.usage()));
        fs::Usage { bytes: each().map(|usage| usage.bytes).sum(), inodes: each().map(|usage| usage.inodes).sum() }
    }

    /// `None` unless the layer is here.
    pub(super) fn origins(&self, layer: &str) -> Option<Vec<Origin>> {
        self.state().layer(layer).map(|record| record.origins.clone())
    }

    fn layer_files(&self, name: &str) -> PathBuf {
        self.layer_path(name).join("fs")
    }

    fn state(&self) -> MutexGuard<'_, StoreState> {
        lock(&self.state)
    }
}

/// Sorts by time.
fn unique_name() -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    format!("{}-{}", host::now(), COUNT.fetch_add(1, Relaxed))
}

impl StoreState {
    fn find(&self, name: &str) -> Result<Option<Arc<Image>>> {
        if let Some(record) = self.images.get(name) {
            return Ok(Some(record.image.clone()));
        }
        let images = || self.images.values().map(|record| &record.image);
        if let Ok(full) = name.parse::<Reference>().map(|reference| reference.to_string())
            && let Some(image) = images().find(|one| one.repo_tags.contains(&full) || one.repo_digests.contains(&full))
        {
            return Ok(Some(image.clone()));
        }
        let prefix = name.strip_prefix("sha256:").unwrap_or(name);
        if prefix.len() < SHORTEST_ID_PREFIX || !is_hex(prefix) {
            return Ok(None);
        }
        let mut matches = images().filter(|one| one.id.split_once(':').is_some_and(|(_, hex)| hex.starts_with(prefix)));
        let found = matches.next().cloned();
        ensure!(matches.next().is_none(), Invalid, "more than one image has an id that starts with {prefix}");
        Ok(found)
    }

    fn layer(&self, name: &str) -> Option<Arc<LayerRecord>> {
        self.layers.get(name)?.record.clone()
    }

    fn ensure_writable(&self, record: &Path) -> Result<()> {
        self.unreadable.get(record).cloned().map_or(Ok(()), Err)
    }

    fn put(&mut self, record: ImageRecord) {
        self.hold(&record.image.layers);
        self.take(&record.image.id);
        self.images.insert(record.image.id.clone(), record);
    }

    fn take(&mut self, id: &str) -> Option<ImageRecord> {
        self.images.remove(id).inspect(|record| self.release(&record.image.layers))
    }

    fn hold(&mut self, layers: &[String]) {
        for name in layers {
            self.layers.entry(name.clone()).or_default().users += 1;
        }
    }

    fn release(&mut self, layers: &[String]) {
        for name in layers {
            if let Some(slot) = self.layers.get_mut(name) {
                slot.users -= 1;
                if slot.users == 0 && !slot.is_on_disk {
                    self.layers.remove(name);
                }
            }
        }
    }
}
