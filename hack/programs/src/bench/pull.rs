//! Pulling a large image from loopback.

use std::fs;
use std::path::Path;

use anyhow::Result;
use fastrand::Rng;

use super::rows::{Row, Samples};
use crate::runtimes::{Runtime, tuned_containerd};
use belay_lab::image::{Artifact, Blob, Image, Layer, noise};
use belay_lab::node::Node;
use belay_lab::process::sh;
use belay_lab::registry::Registry;

const LAYERS: u64 = 20;
const LAYER_SIZE: usize = 25 << 20;

/// `is_synced` is for containerd. belay always syncs, so its time goes in both rows.
pub async fn measure(node: &Node, runtime: Runtime, is_synced: bool, image: &Path) -> Result<Samples> {
    let launcher = match runtime {
        Runtime::Containerd => tuned_containerd(node, is_synced).await?,
        _ => runtime.launcher(node).await?,
    };
    let daemon = launcher.start().await?;
    let name = Registry::start(node).await?.push("large", &load(image)?);
    // What earlier runs left unwritten must not be paid for by this one.
    sh("sync --file-system \"$BELAY_NODE\"").await?;
    let mut samples = Samples::default();
    let column = runtime.into();
    let cri = daemon.with_deadline(super::LONG);
    let row = if is_synced { Row::Pull } else { Row::PullUnsynced };
    samples.time(row, column, async { cri.pull(&name).await }).await?;
    if runtime == Runtime::Belay {
        samples.0.insert(Row::PullUnsynced, samples.0[&row].clone());
    }
    Ok(samples)
}

/// Builds the image into `dir`, unless it is there. It is the same every time.
pub fn prepare(dir: &Path) -> Result<()> {
    if dir.join("manifest").exists() {
        return Ok(());
    }
    eprintln!("Building the large image, once");
    store(dir, &Image::of((0..LAYERS).map(layer)).build())
}

pub fn store(dir: &Path, image: &Artifact) -> Result<()> {
    fs::create_dir_all(dir)?;
    image.blobs().try_for_each(|blob| fs::write(dir.join(&blob.digest), &blob.bytes))?;
    Ok(fs::write(dir.join("manifest"), &image.manifest.bytes)?)
}

pub fn load(dir: &Path) -> Result<Artifact> {
    let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let blob = |descriptor: &serde_json::Value| {
        anyhow::Ok(Blob::new(&text(&descriptor["mediaType"]), fs::read(dir.join(text(&descriptor["digest"])))?))
    };
    let bytes = fs::read(dir.join("manifest"))?;
    let manifest: serde_json::Value = serde_json::from_slice(&bytes)?;
    let layers = manifest["layers"].as_array().into_iter().flatten().map(blob).collect::<Result<_>>()?;
    let config = Some(blob(&manifest["config"])?);
    let manifest = Blob::new(&text(&manifest["mediaType"]), bytes);
    Ok(Artifact { manifest, config, layers, children: Vec::new() })
}

/// Many small files and a few large ones, which gzip shrinks to about two fifths, as it does programs.
fn layer(seed: u64) -> Layer {
    let mut dice = Rng::with_seed(seed);
    let phrases = noise(seed, 12 << 10);
    let mut layer = Layer::default().gzip();
    let mut left = LAYER_SIZE;
    for index in 0.. {
        let size = left.min(if dice.u8(..100) == 0 { dice.usize(..8 << 20) } else { dice.usize(..32 << 10) });
        let mut data = Vec::with_capacity(size + 32);
        while data.len() < size {
            data.extend_from_slice(&phrases[dice.usize(..phrases.len() / 16) * 16..][..dice.usize(4..=16)]);
            data.push(dice.u8(..));
        }
        data.truncate(size);
        layer = layer.file(&format!("opt/{seed}/{}/{index}", index / 20), data);
        left -= size;
        if left == 0 {
            break;
        }
    }
    layer
}
