//! Pulls of large layers: from loopback, over slow connections, and with a break in the middle.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;

use super::LONG;
use super::pull::{load, store};
use super::rows::{Column, Row, Samples};
use crate::runtimes::{containerd, containerd_with_ranges};
use belay_lab::daemon::Daemon;
use belay_lab::image::{Artifact, Entry, Image, Layer, noise};
use belay_lab::node::Node;
use belay_lab::process::sh;
use belay_lab::registry::{Registry, Speed};

const MIB: usize = 1 << 20;
const OBJECT_STORE: Speed = Speed::PerConnection(10 << 20);
const LINE: Speed = Speed::InAll(40 << 20);
const REAL_FILES: &str = "real-files";

pub async fn measure(node: &Node, row: Row, column: Column, cache: &Path) -> Result<Samples> {
    let registry = Registry::start(node).await?;
    let (image, speed) = match row {
        Row::PullLayer => (load(&cache.join(REAL_FILES))?, Speed::Unlimited),
        Row::PullFiles => (of_small_files(), Speed::Unlimited),
        Row::PullRanges => (of_noise(&[256]), OBJECT_STORE),
        Row::PullConnections => (of_noise(&[256]), LINE),
        _ => (of_noise(&[256, 40, 20]), LINE),
    };
    let name = registry.push("large", &image);
    registry.set_speed(speed);
    let mut samples = Samples::default();
    let launcher = match column {
        Column::Floor => {
            let url = format!("{}/v2/large/blobs/{}", registry.url(), image.layers[0].digest);
            let unpack = if row <= Row::PullFiles { "tar -xz && sync --file-system ." } else { "cat >/dev/null" };
            let script = format!("cd {:?}; mkdir floor; cd floor; curl -sSf --noproxy '*' {url} | {unpack}", node.dir);
            samples.time(row, column, sh(script)).await?;
            return Ok(samples);
        }
        Column::Belay => node.launcher().flag("--pull-keep-min-free", "0"),
        Column::Containerd => containerd(node).await?,
        Column::ContainerdWithRanges => containerd_with_ranges(node).await?,
        _ => bail!("{column} is not measured here"),
    };
    let mut daemon = launcher.start().await?;
    // What earlier runs left unwritten must not be paid for by this one.
    sh("sync --file-system \"$BELAY_NODE\"").await?;
    match row {
        Row::PullCancelled | Row::PullKilled => {
            let size: usize = image.layers.iter().map(|layer| layer.bytes.len()).sum();
            interrupt(&mut daemon, &registry, &name, size * 6 / 10, row == Row::PullKilled).await?;
            daemon.with_deadline(LONG).pull(&name).await?;
            samples.add(row, column, registry.traffic().bytes as f64 / size as f64);
        }
        Row::PullConnections => {
            daemon.with_deadline(LONG).pull(&name).await?;
            samples.add(row, column, registry.traffic().most_at_once as f64);
        }
        _ => drop(samples.time(row, column, async { daemon.with_deadline(LONG).pull(&name).await }).await?),
    }
    Ok(samples)
}

async fn interrupt(daemon: &mut Daemon, registry: &Registry, name: &str, after: usize, is_killed: bool) -> Result<()> {
    let pull = daemon.with_deadline(LONG).pull(name);
    while registry.traffic().bytes < after {
        ensure!(!pull.is_finished(), "the pull ended early: {:?}", pull.await);
        sleep(Duration::from_millis(5)).await;
    }
    if is_killed {
        daemon.crash().await?;
    }
    pull.cancel();
    sleep(Duration::from_secs(2)).await;
    Ok(())
}

/// Plain layers of so many MiB.
fn of_noise(sizes: &[usize]) -> Artifact {
    Image::of(sizes.iter().map(|&size| Layer::default().file(&format!("{size}"), noise(size as u64, size * MIB))))
        .build()
}

/// As a large tree of packages has them: 200 in a directory, of up to 2 KiB.
fn of_small_files() -> Artifact {
    let file = |index: u64| Entry::file(&format!("{}/{index}", index / 200), noise(index, index as usize % 2048));
    Image::of([Layer::of((0..200_000).map(file)).gzip()]).build()
}

/// Packs the first 750 MiB of this machine's programs and libraries into one layer, unless that has been done.
pub fn prepare(cache: &Path) -> Result<()> {
    let dir = cache.join(REAL_FILES);
    if dir.join("manifest").exists() {
        return Ok(());
    }
    eprintln!("Building the layer of real files, once");
    let script = r"find /usr/bin /usr/include /usr/lib /usr/share -type f -readable -printf '%s %p\n' | sort -k 2 |
        awk '(sum += $1) <= 750 * 2^20' | cut -d ' ' -f 2- | tar -c --hard-dereference --verbatim-files-from -T - 2>/dev/null";
    let tar = Command::new("sh").args(["-c", script]).output()?.stdout;
    ensure!(tar.len() > 500 * MIB, "/usr has only {} MiB of files", tar.len() / MIB);
    store(&dir, &Image::of([Layer::raw(tar).gzip()]).build())
}
