//! Pulling, keeping and removing images.

mod advisories;
mod bad_input;
mod canary;
mod formats;
mod hosts;
mod import;
mod load;
mod logins;
mod network;
mod parsers;
mod ranges;
mod requests;
mod resume;
mod sharing;
mod sparse;
mod store;
mod tls;
mod unpacking;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use belay_lab::image::{Artifact, noise};
use belay_lab::prelude::*;
use belay_lab::request::image_spec;

async fn start(node: &Node) -> Result<(Daemon, Registry)> {
    Ok((node.belay().await?, Registry::start(node).await?))
}

/// A layer with the one file `/NAME`, of 64 KiB that depend on the name.
fn data_layer(name: &str) -> Layer {
    Layer::default().file(name, data(name))
}

fn data(name: &str) -> Vec<u8> {
    noise(name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into())), 64 << 10)
}

/// An image that cannot run, with a `data_layer` for each name.
fn small(names: &[&str]) -> Artifact {
    Image::of(names.iter().map(|name| data_layer(name))).build()
}

async fn status(belay: &Cri, name: &str) -> Result<Option<api::Image>> {
    let request = api::ImageStatusRequest { image: Some(image_spec(name)), verbose: false };
    Ok(belay.images().image_status(request).await?.into_inner().image)
}

/// Starts a container of an image, in a pod of its own.
async fn run(belay: &Cri, image: &str) -> Result<String> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let pod = pod(&format!("viewer-{}", COUNT.fetch_add(1, Relaxed))).host_network();
    belay.launch(&belay.run(&pod).await?, &pod, &container("viewer", image)).await
}

/// The names in one of the store's directories.
fn stored(belay: &Daemon, directory: &str) -> Result<Vec<String>> {
    let entries = belay.root.join("images").join(directory).read_dir()?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// A file of an image's layer, which is not compressed, as the store has it.
fn layer_file(belay: &Daemon, image: &Artifact, layer: usize, file: &str) -> Result<Vec<u8>> {
    Ok(std::fs::read(belay.root.join(format!("images/layers/{}/fs/{file}", &image.layers[layer].digest[7..])))?)
}

/// According to ImageFsInfo.
async fn used_bytes(belay: &Cri) -> Result<u64> {
    let reply = belay.images().image_fs_info(api::ImageFsInfoRequest {}).await?.into_inner();
    Ok(reply.image_filesystems.first().and_then(|usage| usage.used_bytes).context("no usage")?.value)
}

/// No image, and no file or connection beyond the baseline once stopped pulls are discarded.
async fn nothing_left(belay: &Daemon) -> Result<()> {
    assert_eq!(belay.list_images().await?, []);
    belay.clean().await
}

async fn remove_all(belay: &Daemon) -> Result<()> {
    belay.sweep().await?;
    for image in belay.list_images().await? {
        belay.remove_image(&image.id).await?;
    }
    nothing_left(belay).await
}
