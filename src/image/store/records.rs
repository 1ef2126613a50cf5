//! The format of the store on disk.
//!
//! ```text
//! images/records/ID.json         an image: written after its layers, removed before them
//! images/layers/NAME/fs/         a layer's files
//! images/layers/NAME/layer.json  without it, the directory is only something to remove
//! images/pulls/NAME.json         a pull that is running, or has stopped and keeps what has arrived
//! images/downloads/NAME/         the pieces of a blob that such a pull names
//! images/scratch/                on the way in or out
//! ```

use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;
use crate::host::fs;
use crate::image::Image;
use crate::image::digest::Digest;
use crate::image::layer::Traits;
use crate::{ensure, format_err};

const FORMAT: u32 = 1;
const LARGEST_RECORD: u64 = 64 << 20;
pub const LAYER_RECORD: &str = "layer.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct ImageRecord {
    /// Rises with each pull. A crash can leave a moved tag in two records, and the higher serial has it.
    pub serial: u64,
    pub image: Arc<Image>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LayerRecord {
    pub usage: fs::Usage,
    pub traits: Traits,
    pub origins: Vec<Origin>,
}

/// A registry has delivered this blob, and it was the layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub registry: String,
    pub blob: Digest,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct PullRecord {
    pub name: String,
    pub registry: String,
    pub layers: Vec<PulledLayer>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PulledLayer {
    pub blob: Digest,
    pub size: u64,
    pub diff_id: Digest,
}

impl PullRecord {
    /// What the store calls its layers.
    pub fn layer_names(&self) -> Vec<String> {
        self.layers.iter().map(|layer| layer.diff_id.hex().to_owned()).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub fn encode(record: &impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: FORMAT, record })?)
}

/// Only an error of the kind `Invalid` proves damage.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Head {
        format: u64,
    }
    ensure!(path.try_exists()?, Invalid, "{} is missing", path.display());
    let bytes = fs::read_limited(path, LARGEST_RECORD)?;
    let damaged = |why| format_err!(Invalid, "{} is damaged: {why}", path.display());
    let Head { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
    ensure!(
        format <= FORMAT.into(),
        Precondition,
        "{} has format {format}, from a newer belay; this one reads format {FORMAT}",
        path.display()
    );
    serde_json::from_slice(&bytes).map_err(damaged)
}
