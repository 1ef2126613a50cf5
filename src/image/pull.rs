//! A pull, from a name to a listed image.
//!
//! Knowing a digest must not be enough to obtain what someone else has pulled. So each caller asks for the manifest
//! and the config with its own login, and is spared a layer only if the same registry has delivered the same blob as
//! that layer before, and now confirms that this caller may have it. Any other claim is proved by a download.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Shared, WeakShared};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Image;
use super::digest::Digest;
use super::layer::{Intake, Traits};
use super::manifest::{self, Descriptor, Document, Manifest, Recipe};
use super::reference::Reference;
use super::registry::{Endpoint, Repository, Resolved};
use super::store::{Lease, Origin, Scratch, Store};
use crate::base::api::AuthConfig;
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::base::lock;
use crate::{bail, ensure, host};

const DEEPEST_INDEX: usize = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);
/// Chunks between the network and the unpacker.
const READ_AHEAD: usize = 2;

type Download = BoxFuture<'static, Result<()>>;

/// Layers on their way. Each is driven by whoever waits for it, and so ends with the last of them.
#[derive(Default)]
pub(super) struct Downloads(Mutex<HashMap<(Origin, Digest), WeakShared<Download>>>);

impl Store {
    /// Dropping the future cancels the pull, except for downloads that another pull waits for.
    pub async fn pull(self: &Arc<Self>, reference: &str, auth: Option<AuthConfig>) -> Result<Arc<Image>> {
        let reference: Reference = reference.parse()?;
        let (name, started) = (reference.to_string(), Instant::now());
        let pull = async {
            let repository = Arc::new(Repository::open(reference, auth, &self.settings).await?);
            Pull { store: self.clone(), repository, name: name.clone() }.run().await
        };
        // Boxed, since a large future would make every call of the image service large.
        let image = Box::pin(pull).await.with_context(|| format!("pulling {name}"))?;
        tracing::info!(image = image.id, "pulled {name} in {:.1?}", started.elapsed());
        Ok(image)
    }
}

#[derive(Clone)]
struct Pull {
    store: Arc<Store>,
    repository: Arc<Repository>,
    name: String,
}

#[derive(Clone)]
struct Layer {
    blob: Descriptor,
    diff_id: Digest,
}

impl Pull {
    async fn run(self) -> Result<Arc<Image>> {
        let (store, reference) = (self.store.clone(), self.repository.reference.clone());
        let was_pulled = store.find(&self.name).is_ok_and(|image| image.is_some());
        let stored = |digest: &Digest| store.lease(&reference.pinned_to(digest.clone()).to_string()).ok();
        let resolve = failpoint::around("pull.resolve", &self.name, self.repository.resolve(was_pulled, &stored));
        let (digest, resolved) = resolve.await.context("manifest")?;
        let (image, lease) = match resolved {
            Resolved::Stored(image) => image,
            Resolved::New(document) => self.fetch_image(self.descend(document).await?).await?,
        };
        let publish = host::blocking(move || {
            let _lease = lease;
            store.publish_image(&image, &reference, digest)
        });
        failpoint::around("pull.record", &self.name, publish).await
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

    async fn fetch_image(&self, Manifest { config, layers }: Manifest) -> Result<(Arc<Image>, Lease)> {
        let recipe = self.repository.fetch("blobs", &config).await.and_then(|body| Recipe::parse(&body));
        let Recipe { platform, config: run, diff_ids } = recipe.with_context(|| format!("config {}", config.digest))?;
        let (listed, named) = (layers.len(), diff_ids.len());
        ensure!(listed == named, Invalid, "the manifest has {listed} layers, but the config names {named}");
        if platform.rank().is_none() {
            // It may be mislabelled, or meant for an emulator.
            tracing::warn!("{} is for platform {platform}, and may not run here", self.name);
        }

        let names: Vec<_> = diff_ids.iter().map(|diff_id| diff_id.hex().to_owned()).collect();
        let lease = self.store.restore_lease(&names);
        self.obtain_all(layers.into_iter().zip(diff_ids).map(|(blob, diff_id)| Layer { blob, diff_id }).collect())
            .await?;
        let store = self.store.clone();
        let stack = host::blocking(move || store.stack(&config.digest, run, &lease));
        failpoint::around("pull.stack", &self.name, stack).await.map(|(image, lease)| (Arc::new(image), lease))
    }

    async fn obtain_all(&self, mut layers: Vec<Layer>) -> Result<()> {
        // The largest first, so that none is left to run alone at the end.
        layers.sort_by_key(|layer| std::cmp::Reverse(layer.blob.size));
        let (count, bytes) = (layers.len(), layers.iter().fold(0, |sum, layer| layer.blob.size.saturating_add(sum)));
        // Two for each core: one computes while the other waits for the network or the disk.
        let width = std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(3, 8));
        let work: Vec<_> = layers.into_iter().map(|layer| self.clone().obtain(layer)).collect();
        let mut work = stream::iter(work).buffer_unordered(width);
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        let mut done = 0;
        while done < count {
            tokio::select! {
                Some(outcome) = work.next() => done += outcome.map(|()| 1)?,
                _ = ticks.tick() => {
                    let [got, all] = [self.repository.received(), bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
                    tracing::info!("pulling {}: {done} of {count} layers ready, {got:.1} of {all:.1} MiB fetched", self.name);
                }
            }
        }
        Ok(())
    }

    async fn obtain(self, layer: Layer) -> Result<()> {
        let obtain = async {
            loop {
                if let Some((download, is_ours)) = self.download_unless_known(&layer) {
                    match download.await {
                        outcome if is_ours => return outcome,
                        // Perhaps only the other caller's login was at fault.
                        Err(_) => continue,
                        Ok(()) => {}
                    }
                }
                let blob = &layer.blob;
                let confirm = self.repository.with_any_host(|endpoint| async move { endpoint.confirm(blob).await });
                // Some caches and signed URLs serve a GET, and refuse the HEAD that asks about it.
                return if confirm.await.is_ok() { Ok(()) } else { self.clone().download(layer.clone()).await };
            }
        };
        obtain.await.with_context(|| format!("layer {}", layer.blob.digest))
    }

    fn origin(&self, layer: &Layer) -> Origin {
        Origin { registry: self.repository.reference.registry.clone(), blob: layer.blob.digest.clone() }
    }

    /// Joins the download in flight, or starts one and says so.
    fn download_unless_known(&self, layer: &Layer) -> Option<(Shared<Download>, bool)> {
        let key = (self.origin(layer), layer.diff_id.clone());
        let mut downloads = lock(&self.store.downloads.0);
        if self.store.origins(layer.diff_id.hex()).is_some_and(|origins| origins.contains(&key.0)) {
            return None;
        }
        downloads.retain(|_, download| download.upgrade().is_some_and(|download| download.peek().is_none()));
        if let Some(download) = downloads.get(&key).and_then(WeakShared::upgrade) {
            return Some((download, false));
        }
        let download = self.clone().download(layer.clone()).boxed().shared();
        downloads.extend(download.downgrade().map(|weak| (key, weak)));
        Some((download, true))
    }

    async fn download(self, layer: Layer) -> Result<()> {
        let (store, name, origin) = (self.store.clone(), layer.diff_id.hex().to_owned(), self.origin(&layer));
        // Publishing goes on after a cancel, and this lease then frees what it made.
        let lease = store.restore_lease(std::slice::from_ref(&name));
        let is_new = store.origins(&name).is_none();
        let receive = self.repository.with_any_host(|endpoint| self.receive(endpoint, &layer, is_new));
        let (scratch, traits) = failpoint::around("pull.unpack", &self.name, receive).await?;
        let publish = host::blocking(move || {
            let _lease = lease;
            match scratch {
                Some(scratch) => store.publish_layer(&name, scratch, traits, Some(origin)),
                None => store.add_origin(&name, origin),
            }
        });
        failpoint::around("pull.publish", &self.name, publish).await
    }

    /// Streams a blob from one host through the verifiers and, if the layer is new, into a scratch folder.
    async fn receive(&self, from: Arc<Endpoint>, layer: &Layer, is_new: bool) -> Result<(Option<Scratch>, Traits)> {
        let (sink, chunks) = mpsc::channel(READ_AHEAD);
        let (store, cancel) = (self.store.clone(), CancellationToken::new());
        let _cancel_on_drop = cancel.clone().drop_guard();
        let intake = Intake { chunks, digest: layer.blob.digest.clone(), diff_id: layer.diff_id.clone(), cancel };
        let mut unpack = std::pin::pin!(host::blocking(move || {
            let scratch = is_new.then(|| Scratch::new(&store)).transpose()?;
            let traits = intake.run(scratch.as_ref().map(Scratch::files).as_deref())?;
            Ok((scratch, traits))
        }));
        tokio::select! {
            // A failed download is the cause of whatever the unpacker then makes of its short input.
            biased;
            streamed = from.stream(&layer.blob, sink) => streamed?,
            unpacked = &mut unpack => return unpacked,
        }
        unpack.await
    }
}
