//! Reading the store from the disk at start. All of this blocks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::records::{ImageRecord, LAYER_RECORD, encode, read};
use super::{Store, StoreState};
use crate::base::error::{Context, Kind, Result};
use crate::ensure;
use crate::host::{self, fs};

impl Store {
    pub(super) fn record_path(&self, id: &str) -> PathBuf {
        self.dir.join("records").join(format!("{}.json", id.rsplit(':').next().unwrap_or(id)))
    }

    pub(super) fn layer_path(&self, name: &str) -> PathBuf {
        self.dir.join("layers").join(name)
    }

    pub(super) fn write_record(&self, record: &ImageRecord) -> Result<()> {
        fs::write_durably(&self.record_path(&record.image.id), &encode(record)?)
    }

    pub(super) fn load(&self) -> Result<()> {
        for part in ["records", "layers", "pulls", "downloads", "scratch"] {
            fs::make_dir(&self.dir.join(part), 0o700)?;
        }
        fs::sync_dir(&self.dir).and_then(|()| fs::sync_dir(&self.settings.root))?;
        let scratch = self.dir.join("scratch");
        let trash = fs::names_in(&scratch)?.iter().map(|name| scratch.join(name)).collect();
        let mut state = StoreState { trash, ..StoreState::default() };
        for name in fs::names_in(&self.dir.join("layers"))? {
            let path = self.layer_path(&name).join(LAYER_RECORD);
            let record = self.salvage(&mut state, &path, read(&path));
            let slot = state.layers.entry(name).or_default();
            (slot.record, slot.is_on_disk) = (record.map(Arc::new), true);
        }
        let mut records = Vec::new();
        for name in fs::names_in(&self.dir.join("records"))? {
            let path = self.dir.join("records").join(name);
            if path.extension().is_some_and(|extension| extension == "tmp") {
                let _ = fs::remove_file(&path);
                continue;
            }
            let record = read(&path).and_then(|record| self.check(record, &path, &state).context(path.display()));
            records.extend(self.salvage(&mut state, &path, record));
        }
        self.admit(records, &mut state);
        self.load_pulls(&mut state)?;
        if !state.unreadable.is_empty() {
            // There is no telling which layers such a record needs.
            state.layers.values_mut().for_each(|slot| slot.users += 1);
        }
        *self.state() = state;
        Ok(())
    }

    fn check(&self, record: ImageRecord, path: &Path, state: &StoreState) -> Result<ImageRecord> {
        ensure!(self.record_path(&record.image.id) == path, Invalid, "it describes another image");
        ensure!(!record.image.layers.is_empty(), Invalid, "it lists no layer");
        for name in &record.image.layers {
            state.ensure_writable(&self.layer_path(name).join(LAYER_RECORD))?;
            let is_whole = state.layer(name).is_some() && self.layer_files(name).is_dir();
            ensure!(is_whole, Invalid, "its layer {name} is missing or damaged");
        }
        Ok(record)
    }

    fn admit(&self, mut records: Vec<ImageRecord>, state: &mut StoreState) {
        records.sort_by_key(|record| std::cmp::Reverse(record.serial));
        let mut taken = BTreeSet::new();
        for mut record in records {
            let tags = record.image.repo_tags.len();
            Arc::make_mut(&mut record.image).repo_tags.retain(|tag| taken.insert(tag.clone()));
            if record.image.repo_tags.len() < tags {
                let _ = self.write_record(&record);
            }
            state.put(record);
        }
    }

    /// A damaged record is set aside. One that is newer than we are, or could not be read just now, stays as it is.
    fn salvage<T>(&self, state: &mut StoreState, path: &Path, record: Result<T>) -> Option<T> {
        let error = match record {
            Ok(record) => return Some(record),
            Err(error) => error,
        };
        if error.kind != Kind::Invalid {
            tracing::error!("leaving an image record untouched: {error}");
            state.unreadable.insert(path.to_owned(), error);
            return None;
        }
        let name = path.strip_prefix(&self.settings.root).unwrap_or(path).to_string_lossy().replace('/', "-");
        let damaged = self.settings.root.join("damaged");
        let aside = damaged.join(format!("{}-{name}", host::now()));
        match fs::make_dir(&damaged, 0o700).and_then(|()| Ok(fs::if_exists(std::fs::rename(path, &aside))?)) {
            Ok(Some(())) => tracing::error!("{error}; set aside as {}", aside.display()),
            Ok(None) => tracing::warn!("{error}"),
            Err(why) => tracing::error!("{error}; it could not be set aside: {why}"),
        }
        None
    }
}
