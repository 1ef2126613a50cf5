//! Making layers and images part of the store. All of this blocks, and each step is durable before the next.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::records::{self, ImageRecord, LAYER_RECORD, LayerRecord, Origin};
use super::{Lease, Scratch, Store};
use crate::base::error::{Context, Result};
use crate::base::lock;
use crate::host::{flush, fs};
use crate::image::digest::Digest;
use crate::image::layer::{Traits, implied};
use crate::image::manifest::MOST_LAYERS;
use crate::image::reference::{Reference, Version};
use crate::image::{Config, Image};
use crate::{ensure, format_err};

/// Forgetting one costs only a download.
const MOST_ORIGINS: usize = 16;

/// The full names that an image is to be listed under.
pub struct Names {
    pub tag: Option<String>,
    pub digest: Option<String>,
}

impl Names {
    /// `digest` is that of the manifest or index that `name` stands for, if there is one.
    pub(in crate::image) fn of(name: Option<&Reference>, digest: Option<Digest>) -> Self {
        Self {
            tag: name.filter(|name| matches!(name.version, Version::Tag(_))).map(Reference::to_string),
            digest: name.zip(digest).map(|(name, digest)| name.pinned_to(digest).to_string()),
        }
    }
}

/// A layer that is whole and on the disk, but not yet in its place.
struct Staged {
    scratch: Scratch,
    record: LayerRecord,
}

impl Scratch {
    /// Has `write` fill a directory, and syncs that as a layer unless `write` returns `None`.
    fn stage(
        self,
        origin: Option<Origin>,
        write: impl FnOnce(&Path) -> Result<Option<Traits>>,
    ) -> Result<Option<Staged>> {
        // Opened before the first write, since a sync reports only the errors that came after.
        let handle = File::open(self.path())?;
        let files = self.path().join("fs");
        fs::make_dir(&files, 0o755)?;
        let Some(traits) = write(&files)? else { return Ok(None) };
        let record = LayerRecord { usage: fs::usage(&files)?, traits, origins: Vec::from_iter(origin) };
        std::fs::write(self.path().join(LAYER_RECORD), records::encode(&record)?).context("writing its record")?;
        flush::sync_tree(&handle, record.usage).context("syncing it")?;
        Ok(Some(Staged { scratch: self, record }))
    }
}

impl Store {
    /// Has `unpack` fill a new layer. If the layer is here already, `unpack` gets no directory, and only verifies its
    /// input. The caller holds the name.
    pub(in crate::image) fn add_layer(
        self: &Arc<Self>,
        name: &str,
        origin: Option<Origin>,
        unpack: impl FnOnce(Option<&Path>) -> Result<Traits>,
    ) -> Result<()> {
        if self.origins(name).is_some() {
            unpack(None)?;
            return origin.map_or(Ok(()), |origin| self.add_origin(name, origin));
        }
        let staged = Scratch::new(self)?.stage(origin, |into| unpack(Some(into)).map(Some))?;
        staged.map_or(Ok(()), |staged| self.publish_layer(name, staged))
    }

    fn publish_layer(&self, name: &str, Staged { mut scratch, record }: Staged) -> Result<()> {
        let writer = lock(&self.writer);
        if self.origins(name).is_some() {
            drop(writer);
            return record.origins.into_iter().try_for_each(|origin| self.add_origin(name, origin));
        }
        let path = self.layer_path(name);
        self.state().ensure_writable(&path.join(LAYER_RECORD))?;
        // What is there has lost its record, yet a container may run on it. It is kept until the name is freed.
        fs::if_exists(std::fs::rename(&path, scratch.path().join("replaced"))).context("moving a damaged copy")?;
        std::fs::rename(scratch.path(), &path).context("moving it into place")?;
        scratch.is_moved = true;
        let synced = fs::sync_dir(&self.dir.join("layers"));
        let mut state = self.state();
        let slot = state.layers.entry(name.to_owned()).or_default();
        (slot.is_on_disk, slot.record) = (true, synced.is_ok().then(|| Arc::new(record)));
        synced
    }

    fn add_origin(&self, name: &str, origin: Origin) -> Result<()> {
        let _writer = lock(&self.writer);
        let mut record = Arc::unwrap_or_clone(self.whole_layer(name)?);
        record.origins.retain(|known| *known != origin);
        record.origins.insert(0, origin);
        record.origins.truncate(MOST_ORIGINS);
        fs::write_durably(&self.layer_path(name).join(LAYER_RECORD), &records::encode(&record)?)?;
        self.state().layers.entry(name.to_owned()).or_default().record = Some(Arc::new(record));
        Ok(())
    }

    fn whole_layer(&self, name: &str) -> Result<Arc<LayerRecord>> {
        self.state().layer(name).ok_or_else(|| format_err!(Other, "layer {name} is not in the store"))
    }

    /// Arranges an image's layers, which are all in the store, as overlayfs needs them. It has no names yet.
    pub(in crate::image) fn stack(
        self: &Arc<Self>,
        id: &Digest,
        config: Config,
        all: &Lease,
        cancel: &CancellationToken,
    ) -> Result<(Image, Lease)> {
        let mut layers = Vec::new();
        let mut has_implied_folders = false;
        for (below, name) in all.layers().iter().enumerate().rev() {
            let traits = self.whole_layer(name)?.traits;
            // overlayfs refuses a layer twice, and the upper copy covers all that the lower one has.
            if !layers.contains(name) {
                layers.insert(0, name.clone());
            }
            if traits.hides_lower_layers {
                break;
            }
            has_implied_folders |= traits.has_implied_folders && below > 0;
        }
        let cover = format!("{}-top", id.hex());
        let _keep_cover = self.restore_lease(std::slice::from_ref(&cover));
        if self.origins(&cover).is_none() && (has_implied_folders || layers.is_empty()) {
            let dirs: Vec<_> = layers.iter().map(|name| self.layer_files(name)).collect();
            let write = |into: &Path| {
                let is_needed =
                    implied::restore(&dirs, into, cancel).context("merging its directories")? || dirs.is_empty();
                Ok(is_needed.then(Traits::default))
            };
            if let Some(staged) = Scratch::new(self)?.stage(None, write)? {
                self.publish_layer(&cover, staged)?;
            }
        }
        layers.extend(self.origins(&cover).map(|_| cover));
        ensure!(
            layers.len() <= MOST_LAYERS,
            Invalid,
            "its layers leave out directories that they use, which takes one more layer than the limit of {MOST_LAYERS}"
        );
        let sizes = layers.iter().map(|name| Ok(self.whole_layer(name)?.usage.bytes));
        // kubelet takes a size of zero for a broken image.
        let size = sizes.sum::<Result<u64>>()?.max(1);
        let lease = self.restore_lease(&layers);
        Ok((Image { id: id.to_string(), repo_tags: Vec::new(), repo_digests: Vec::new(), size, config, layers }, lease))
    }

    /// Lists an image whose layers the caller holds. The tag leaves any other image that has it.
    pub(in crate::image) fn publish_image(&self, image: &Image, Names { tag, digest }: Names) -> Result<Arc<Image>> {
        let _writer = lock(&self.writer);
        let state = self.state();
        state.ensure_writable(&self.record_path(&image.id))?;
        let known = state.images.get(&image.id).map(|record| record.image.clone());
        let has_tag = |record: &&ImageRecord| tag.as_ref().is_some_and(|tag| record.image.repo_tags.contains(tag));
        let former = state.images.values().filter(has_tag).find(|record| record.image.id != image.id).cloned();
        let serial = state.images.values().map(|record| record.serial.saturating_add(1)).max().unwrap_or(0);
        drop(state);

        let nameless = || Image { repo_tags: Vec::new(), repo_digests: Vec::new(), ..image.clone() };
        let mut named = known.as_deref().cloned().unwrap_or_else(nameless);
        let add =
            |names: &mut Vec<String>, name: Option<String>| names.extend(name.filter(|name| !names.contains(name)));
        add(&mut named.repo_tags, tag.clone());
        add(&mut named.repo_digests, digest);
        if let Some(unchanged) = known.as_ref().filter(|known| ***known == named) {
            return Ok(unchanged.clone());
        }

        let record = ImageRecord { serial, image: Arc::new(named) };
        if let Err(error) = self.write_record(&record) {
            if known.is_none() {
                let _ = fs::remove_file(&self.record_path(&image.id));
            }
            return Err(error);
        }
        let former = former.map(|mut former| {
            Arc::make_mut(&mut former.image).repo_tags.retain(|name| Some(name) != tag.as_ref());
            self.write_record(&former).unwrap_or_else(|error| tracing::warn!("untagging {}: {error}", former.image.id));
            former
        });
        let mut state = self.state();
        former.into_iter().chain([record.clone()]).for_each(|record| state.put(record));
        Ok(record.image)
    }
}
