//! A pull, from a name to a listed image.
//!
//! Knowing a digest must not be enough to obtain what someone else has pulled. So each caller resolves the name
//! with its own login, and is spared a layer only if the same registry has delivered the same blob as
//! that layer before, and now confirms that this caller may have it. Any other claim is proved by a download. The
//! same goes for a download that is resumed: it is the same registry's, and the caller itself fetches the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryFutureExt, stream};
use tokio::sync::{SemaphorePermit, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::digest::Digest;
use super::layer::Ingest;
use super::manifest::{self, ConfigFile, DEEPEST_INDEX, Document, Manifest};
use super::ranges::Fetch;
use super::reference::Reference;
use super::registry::{Endpoint, Repository, Resolved};
use super::store::{Claim, Lease, Names, Origin, PullRecord, PulledLayer, Running, Store};
use super::workers::{FILES, PREFETCHES, STREAMING, UNPACKING, layers_at_once};
use super::{Config, Image};
use crate::base::api::AuthConfig;
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::failpoint;
use crate::{bail, host};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);
/// In bytes a second. Below this, unpacking afterwards adds under a hundredth to the time of the download.
const FAST: f64 = 256.0 * 1024.0;

impl Store {
    /// Dropping the future cancels the pull, except for downloads that another pull waits for.
    pub async fn pull(self: &Arc<Self>, reference: &str, auth: Option<AuthConfig>) -> Result<Arc<Image>> {
        let reference: Reference = reference.parse()?;
        let name = reference.to_string();
        let started = Instant::now();
        let store = self.clone();
        let pull = Box::pin(async move { Pull::start(store, reference, auth, false).await?.run().await });
        let pull = AbortOnDropHandle::new(self.workers.spawn(pull));
        let image = pull.await?.with_context(|| format!("pulling {name}"))?;
        tracing::info!(image = image.id, "pulled {name} in {:.3}s", started.elapsed().as_secs_f64());
        Ok(image)
    }

    /// Gets the layers of an image that is not on the node, and keeps them as a stopped pull does. It lists nothing.
    pub async fn prefetch(self: &Arc<Self>, reference: Reference, auth: Option<AuthConfig>) -> Result<()> {
        let is_here = || self.find(&reference.to_string()).is_ok_and(|image| image.is_some());
        if is_here() {
            return Ok(());
        }
        let _turn = PREFETCHES.acquire().await?;
        if is_here() {
            return Ok(());
        }
        let store = self.clone();
        let prefetch = Box::pin(async move {
            let checked = store.clone();
            FILES.run(move || checked.ensure_room_for_prefetch()).await?;
            let mut pull = Pull::start(store, reference, auth, true).await?;
            if let (_, Resolved::New(document)) = pull.repository.resolve(false, &|_| None::<()>).await? {
                let manifest = pull.descend(document).await?;
                pull.fetch_layers(manifest).await?;
            }
            Ok(())
        });
        AbortOnDropHandle::new(self.workers.spawn(prefetch)).await?
    }
}

#[derive(Clone)]
struct Pull {
    store: Arc<Store>,
    repository: Arc<Repository>,
    name: String,
    running: Arc<Running>,
    is_prefetch: bool,
    /// How many of its layers have not had their turn yet.
    waiting_layers: watch::Sender<usize>,
}

impl Pull {
    async fn start(
        store: Arc<Store>,
        reference: Reference,
        auth: Option<AuthConfig>,
        is_prefetch: bool,
    ) -> Result<Self> {
        let name = reference.to_string();
        let record = PullRecord { name: name.clone(), registry: reference.registry.clone(), layers: Vec::new() };
        let running = Arc::new(store.list_pull(record, is_prefetch));
        let repository = Repository::open(reference, auth, &store.settings, &store.network, is_prefetch).await?;
        Ok(Self {
            store,
            repository: repository.into(),
            name,
            running,
            is_prefetch,
            waiting_layers: Default::default(),
        })
    }

    async fn run(mut self) -> Result<Arc<Image>> {
        let store = self.store.clone();
        let reference = self.repository.reference.clone();
        let was_pulled = store.find(&self.name).is_ok_and(|image| image.is_some());
        let stored = |digest: &Digest| store.lease(&reference.pinned_to(digest.clone()).to_string()).ok();
        let resolve = failpoint::around("pull.resolve", &self.name, self.repository.resolve(was_pulled, &stored));
        let (digest, resolved) = resolve.await.context("manifest")?;
        let (image, lease) = match resolved {
            Resolved::Stored(image) => image,
            Resolved::New(document) => {
                let manifest = self.descend(document).await?;
                self.fetch_image(manifest).await?
            }
        };
        let Self { name, running, .. } = self;
        let publish = FILES.run(move || {
            let _lease = lease;
            store.publish_image(&image, Names::of(Some(&reference), Some(digest))).inspect(|_| running.finish())
        });
        failpoint::around("pull.record", &name, publish).await
    }

    async fn descend(&self, mut document: Document) -> Result<Manifest> {
        for _ in 0..=DEEPEST_INDEX {
            let entry = match document {
                Document::Manifest(manifest) => return Ok(manifest),
                Document::Index(index) => manifest::choose(&index)?.clone(),
            };
            let fetched = self.repository.fetch("manifests", &entry).await.and_then(|body| Document::parse(&body));
            document = fetched.with_context(|| format!("manifest {}", entry.digest))?;
        }
        bail!(Invalid, "indexes are nested more than {DEEPEST_INDEX} deep")
    }

    async fn fetch_image(&mut self, manifest: Manifest) -> Result<(Arc<Image>, Lease)> {
        let id = manifest.config.digest.clone();
        let (config, lease) = self.fetch_layers(manifest).await?;
        let store = self.store.clone();
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        let stack = UNPACKING.run(move || store.stack(&id, config, &lease, &cancel));
        failpoint::around("pull.stack", &self.name, stack).await.map(|(image, lease)| (Arc::new(image), lease))
    }

    async fn fetch_layers(&mut self, Manifest { config, layers }: Manifest) -> Result<(Config, Lease)> {
        let config_file = self.repository.fetch("blobs", &config).await.and_then(|body| ConfigFile::parse(&body));
        let config_file = config_file.with_context(|| format!("config {}", config.digest))?;
        config_file.check(&self.name, layers.len())?;
        let pulled =
            |(blob, diff_id): (manifest::Descriptor, _)| PulledLayer { blob: blob.digest, size: blob.size, diff_id };
        let layers: Vec<_> = layers.into_iter().zip(config_file.diff_ids).map(pulled).collect();
        let record = PullRecord { name: self.name.clone(), registry: self.registry().into(), layers: layers.clone() };
        let lease = self.store.restore_lease(&record.layer_names());
        if !layers.is_empty() {
            let store = self.store.clone();
            let prefetch = self.is_prefetch.then(|| self.repository.documents());
            let begin = FILES.run(move || store.begin_pull(record, prefetch));
            self.running = Arc::new(failpoint::around("pull.begin", &self.name, begin).await?);
            self.obtain_all(layers).await?;
        }
        Ok((config_file.config, lease))
    }

    async fn obtain_all(&self, mut layers: Vec<PulledLayer>) -> Result<()> {
        // The largest first, so that none is left to run alone at the end.
        layers.sort_by_key(|layer| std::cmp::Reverse(layer.size));
        self.waiting_layers.send_replace(layers.len());
        let work: Vec<_> = layers.into_iter().map(|layer| self.clone().obtain(layer)).collect();
        let mut work = stream::iter(work).buffer_unordered(layers_at_once());
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        loop {
            tokio::select! {
                outcome = work.next() => {
                    let Some(outcome) = outcome else { return Ok(()) };
                    outcome?;
                }
                _ = ticks.tick(), if !self.is_prefetch => {
                    self.running.status().inspect(|status| tracing::info!("pulling {}: {status}", self.name));
                }
            }
        }
    }

    async fn obtain(self, layer: PulledLayer) -> Result<()> {
        self.waiting_layers.send_modify(|waiting| *waiting -= 1);
        let _wanting = (!self.is_prefetch).then(|| self.store.priority.wanting(&layer.blob));
        let obtain = async {
            loop {
                let key = (self.origin(&layer), layer.diff_id.clone());
                let download = self.clone().download_unless_known(layer.clone());
                let (download, is_ours) = self.store.downloads.join_or_start(key, download);
                match download.await {
                    Ok(true) if is_ours => return Ok(()),
                    Err(error) if is_ours || matches!(error.kind, Kind::TimedOut | Kind::Unavailable) => {
                        return Err(error);
                    }
                    // Perhaps only the other caller's login was at fault, or it was a prefetch.
                    Err(_) => continue,
                    Ok(_) if self.is_prefetch => return Ok(()),
                    Ok(_) => {}
                }
                let blob = &layer.blob;
                let confirm = self.repository.with_any_host(|endpoint| async move { endpoint.confirm(blob).await });
                // Some caches and signed URLs serve a GET, and refuse the HEAD that asks about it.
                return if confirm.await.is_ok() { Ok(()) } else { Box::pin(self.download(&layer)).await };
            }
        };
        obtain.await.with_context(|| format!("layer {}", layer.blob))
    }

    fn registry(&self) -> &str {
        &self.repository.reference.registry
    }

    fn origin(&self, layer: &PulledLayer) -> Origin {
        Origin { registry: self.registry().into(), blob: layer.blob.clone() }
    }

    /// Says whether there was a download.
    async fn download_unless_known(self, layer: PulledLayer) -> Result<bool> {
        if self.store.origins(layer.diff_id.hex()).is_some_and(|origins| origins.contains(&self.origin(&layer))) {
            return Ok(false);
        }
        let downloaded = self.download(&layer).await.map(|()| true);
        // A prefetch gives up early, which says nothing of how a pull would fare.
        downloaded.map_err(|error| if self.is_prefetch { error.with_kind(Kind::Aborted) } else { error })
    }

    async fn download(&self, layer: &PulledLayer) -> Result<()> {
        let receive = self.repository.with_any_host(|endpoint| self.receive(endpoint, layer));
        failpoint::around("pull.unpack", &self.name, receive).await
    }

    /// Gets a layer from one host into the store. What has arrived is kept, unless it fails to unpack.
    async fn receive(&self, from: Arc<Endpoint>, layer: &PulledLayer) -> Result<()> {
        let mut connections = self.store.settings.connections;
        loop {
            let download = self.running.claim(self.registry(), layer).await?;
            let is_resumed = download.arrived() > 0;
            let fetch = Fetch::new(&self.store, &from, &layer.blob, &download, &self.waiting_layers);
            let error = match self.fetch_and_unpack(fetch.run(connections), layer, &download).await {
                Ok(()) => return Ok(()),
                Err(Failed::Fetch(error)) => return Err(error),
                Err(Failed::Unpack(error)) => error,
            };
            let came_in_parts = is_resumed || fetch.has_used_ranges();
            // Claimed anew, which waits for the writes that are still under way.
            drop(download);
            let download = self.running.claim(self.registry(), layer).await?;
            FILES.run(move || download.clear()).await?;
            if !came_in_parts || error.kind != Kind::Invalid {
                return Err(error);
            }
            tracing::warn!("fetching layer {} again in one piece, since a part may be bad: {error}", layer.blob);
            connections = 1;
        }
    }

    async fn fetch_and_unpack(
        &self,
        fetch: impl Future<Output = Result<()>>,
        layer: &PulledLayer,
        download: &Arc<Claim>,
    ) -> Result<(), Failed> {
        let mut fetch = std::pin::pin!(fetch.map_err(Failed::Fetch));
        let unpack = |streaming| self.unpack(layer, download.clone(), streaming).map_err(Failed::Unpack);
        tokio::select! {
            biased;
            fetched = &mut fetch => async { fetched?; unpack(None).await }.await,
            Some(permit) = streaming_permit(download) => tokio::try_join!(fetch, unpack(Some(permit))).map(drop),
        }
    }

    /// Once the layer is verified, it is synced and published even if the pull is cancelled.
    async fn unpack(
        &self,
        layer: &PulledLayer,
        download: Arc<Claim>,
        streaming: Option<SemaphorePermit<'static>>,
    ) -> Result<()> {
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        let ingest =
            Ingest { digest: Some(layer.blob.clone()), diff_id: layer.diff_id.clone(), cancel: cancel.clone() };
        let store = self.store.clone();
        let name = layer.diff_id.hex().to_owned();
        let origin = self.origin(layer);
        let is_streaming = streaming.is_some();
        let write = move || {
            let _permit = streaming;
            store.add_layer(&name, Some(origin), |into| {
                let traits = ingest.run(download.chunks(cancel), into)?;
                // Before the layer is synced, which would write these pieces to the disk as well.
                download.remove_verified().map(|()| traits)
            })
        };
        let write = async { if is_streaming { host::blocking(write).await } else { UNPACKING.run(write).await } };
        failpoint::around("pull.write", &self.name, write).await
    }
}

enum Failed {
    Fetch(Error),
    Unpack(Error),
}

/// Waits until a download may be unpacked as it arrives. That keeps a thread, files and a decompression window for as
/// long as the registry takes, so it is only for a download that is fast, and only if a thread is free.
async fn streaming_permit(download: &Claim) -> Option<SemaphorePermit<'static>> {
    let mut updates = download.progress.subscribe();
    loop {
        updates.changed().await.ok()?;
        let is_fast = updates.borrow().rate.is_some_and(|rate| rate.has_averaged(FAST));
        if is_fast && let Ok(permit) = STREAMING.try_acquire() {
            return Some(permit);
        }
    }
}
