//! An import, from an archive's bytes to listed images. No image is listed until all of them are verified.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::archive::{Archive, ArchivedImage, ArchivedLayer};
use super::digest::Digest;
use super::layer::Ingest;
use super::reference::{Reference, Version};
use super::store::{Lease, Names, Scratch, Store};
use super::workers::{FILES, UNPACKING, layers_at_once};
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::{ensure, host};

const READ_SIZE: u64 = 256 << 10;

/// In bytes of layers, as the archive holds them. Both are zero until the whole archive has arrived.
#[derive(Default)]
pub struct ImportProgress {
    pub unpacked: AtomicU64,
    pub total: AtomicU64,
}

pub struct Imported {
    pub id: String,
    pub name: Option<String>,
    pub size: u64,
}

impl Store {
    /// `name` replaces the names in an archive of one image. Dropping the future cancels the import.
    pub async fn import(
        self: &Arc<Self>,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        name: Option<&str>,
        progress: Arc<ImportProgress>,
    ) -> Result<Vec<Imported>> {
        let name = name.map(str::parse::<Reference>).transpose()?;
        let is_tag = |name: &Reference| matches!(name.version, Version::Tag(_));
        ensure!(name.as_ref().is_none_or(is_tag), Invalid, "the name to give an image cannot have a digest");
        let import = Import { store: self.clone(), progress, cancel: CancellationToken::new() };
        let _cancel_on_drop = import.cancel.clone().drop_guard();
        AbortOnDropHandle::new(self.workers.spawn(import.run(archive, name))).await?
    }
}

#[derive(Clone)]
struct Import {
    store: Arc<Store>,
    progress: Arc<ImportProgress>,
    cancel: CancellationToken,
}

impl Import {
    async fn run(
        self,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        name: Option<Reference>,
    ) -> Result<Vec<Imported>> {
        let store = self.store.clone();
        let input = SyncIoBridge::new(StreamReader::new(archive));
        let cancel = self.cancel.clone();
        let save = host::blocking(move || {
            let scratch = Scratch::new(&store)?;
            let images = Archive::save(input, scratch.path(), &cancel)?.images()?;
            Ok((scratch, images))
        });
        let (scratch, mut images) = failpoint::around("import.save", "-", save).await?;
        if let Some(name) = name {
            let count = images.iter().map(|image| &image.id).collect::<HashSet<_>>().len();
            ensure!(count == 1, Invalid, "the archive has {count} images, and one name cannot serve them all");
            images.truncate(1);
            images[0].name = Some(name);
        }
        for image in &images {
            image.config.check(&image.id.to_string(), image.layers.len())?;
        }
        let leases: Vec<_> = images.iter().map(|image| self.store.restore_lease(&layer_names(image))).collect();
        failpoint::around("import.unpack", "-", self.unpack_all(&images)).await?;
        let store = self.store.clone();
        let publish = UNPACKING.run(move || self.publish_all(images, leases));
        let imported = failpoint::around("import.record", "-", publish).await;
        // So that the archive's copy is gone when the command ends. The collector's thread retries a failure.
        drop(scratch);
        let _ = store.collect_now().await;
        imported
    }

    async fn unpack_all(&self, images: &[ArchivedImage]) -> Result<()> {
        let of_image = |image: &ArchivedImage| image.layers.clone().into_iter().zip(image.config.diff_ids.clone());
        let layers: HashSet<_> = images.iter().flat_map(of_image).collect();
        let files: Vec<_> = layers.iter().map(|(layer, _)| layer.file.clone()).collect();
        let store = self.store.clone();
        let total = FILES.run(move || {
            let total = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<Result<u64>>()?;
            store.make_room(total);
            Ok(total)
        });
        self.progress.total.store(total.await?, Relaxed);
        let unpack = |(layer, diff_id): (ArchivedLayer, Digest)| {
            let import = self.clone();
            UNPACKING.run(move || import.unpack(layer, diff_id))
        };
        let work: Vec<_> = layers.into_iter().map(unpack).collect();
        stream::iter(work).buffer_unordered(layers_at_once()).try_collect().await
    }

    /// Blocks.
    fn unpack(&self, layer: ArchivedLayer, diff_id: Digest) -> Result<()> {
        let name = diff_id.hex().to_owned();
        let doing = format!("layer {}", layer.digest.as_ref().unwrap_or(&diff_id));
        // Publishing goes on after a cancel, and this lease then frees what it made.
        let _lease = self.store.restore_lease(std::slice::from_ref(&name));
        let file = File::open(&layer.file).context(&doing)?;
        let chunks = std::iter::from_fn(|| {
            let mut chunk = Vec::with_capacity(READ_SIZE as usize);
            let length = (&file).take(READ_SIZE).read_to_end(&mut chunk);
            self.progress.unpacked.fetch_add(chunk.len() as u64, Relaxed);
            length.map(|length| (length > 0).then(|| chunk.into())).transpose()
        });
        let ingest = Ingest { digest: layer.digest, diff_id, cancel: self.cancel.clone() };
        self.store.add_layer(&name, None, |into| ingest.run(chunks, into)).context(doing)
    }

    /// Blocks.
    fn publish_all(&self, images: Vec<ArchivedImage>, leases: Vec<Lease>) -> Result<Vec<Imported>> {
        let stack = |(image, lease): (&ArchivedImage, _)| {
            self.store.stack(&image.id, image.config.config.clone(), lease, &self.cancel)
        };
        let stacked = images.iter().zip(&leases).map(stack).collect::<Result<Vec<_>>>()?;
        let mut imported = Vec::new();
        for (ArchivedImage { name, digest, .. }, (image, _lease)) in images.into_iter().zip(&stacked) {
            // A name's own digest is only a claim. The one that was verified stands in its place.
            let names = Names::of(name.as_ref(), digest);
            let name = names.tag.clone().or(names.digest.clone());
            self.store.publish_image(image, names)?;
            tracing::info!(image = image.id, "imported {}", name.as_deref().unwrap_or("an image without a name"));
            imported.push(Imported { id: image.id.clone(), name, size: image.size });
        }
        Ok(imported)
    }
}

fn layer_names(image: &ArchivedImage) -> Vec<String> {
    image.config.diff_ids.iter().map(|diff_id| diff_id.hex().to_owned()).collect()
}
