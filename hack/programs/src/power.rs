//! One boot of `hack/vm-test power-cuts`: checks what the last cut left, then keeps busy until the next.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tokio::sync::watch;

use belay_lab::image::noise;
use belay_lab::inspect::root_of;
use belay_lab::prelude::*;
use belay_lab::registry::Speed;

const IMAGES: u64 = 3;
/// The size of a layer that is fetched over several connections.
const IN_RANGES: usize = 9 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// The disk that loses power
    disk: PathBuf,
    /// A directory on the host, which does not. The file `cut` there asks for the cut
    witness: PathBuf,
    /// Only check
    #[arg(long)]
    last: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    let node = Node::at(options.disk.join("node")).await?;
    boot(&node, options).await.inspect_err(|_| eprintln!("{}", node.report()))
}

async fn boot(node: &Node, options: &Options) -> Result<()> {
    node.cni.install(&Network::bridge("lab", "10.88.0.0/16"))?;
    let registry = Registry::start_at(node, "127.0.0.1:5000").await?;
    let busybox = Image::busybox()?;
    let image = |seed: u64| {
        let add = |layer: Layer, file| layer.file(&format!("data/{file}"), noise(seed << 8 | file, 40_000));
        let mut image = busybox.clone().layer((0..8).fold(Layer::default(), add));
        if seed == IMAGES - 1 {
            image = image.layer(Layer::default().file("large", noise(seed, IN_RANGES)));
        }
        (registry.push(&format!("app:{seed}"), &image.build()), image)
    };
    let images: Vec<_> = (0..IMAGES).map(image).collect();

    let leases = node.cni.leases();
    let belay = node.belay().await?;
    let found = check(node, &belay, &images).await?;
    let (canary, copy) = (options.disk.join("canary"), options.witness.join("canary"));
    if let Ok(busy) = fs::read_to_string(options.witness.join("busy")) {
        let size = |file: &Path| file.metadata().map_or(0, |file| file.len());
        let writes = if size(&canary) < size(&copy) { "lost" } else { "kept" };
        let empty = leases.iter().filter(|lease| lease.1.is_empty()).count();
        let busy = busy.lines().last().unwrap_or_default();
        println!("during {busy}; unsynced writes {writes}; {} leases ({empty} empty) freed; {found}", leases.len());
    }
    if options.last {
        return Ok(());
    }

    registry.set_speed(Speed::PerConnection(1 << 20));
    let busy = Busy { log: File::create(options.witness.join("busy"))?, now: watch::Sender::default() };
    tokio::try_join!(
        churn_pods(&belay, &busy, &images[0].0),
        churn_sandboxes(&belay, &busy),
        churn_images(&belay, &busy, &images),
        write_back_some_pieces(&belay.root),
        write_without_sync([File::create(canary)?, File::create(copy)?]),
        ask_for_the_cut(&busy, &options.witness),
    )
    .map(drop)
}

/// Leaves the node empty, so that the next round has every layer to fetch.
async fn check(node: &Node, belay: &Daemon, images: &[(String, Image)]) -> Result<String> {
    let sandboxes = belay.list().await?;
    let containers = belay.list_containers().await?;
    let is_ready = |sandbox: &api::PodSandbox| sandbox.state() == api::PodSandboxState::SandboxReady;
    ensure!(!sandboxes.iter().any(is_ready), "a sandbox outlived the cut: {sandboxes:?}");
    let is_running = |container: &api::Container| container.state() == api::ContainerState::ContainerRunning;
    ensure!(!containers.iter().any(is_running), "a container outlived the cut: {containers:?}");
    for sandbox in &sandboxes {
        belay.remove(&sandbox.id).await?;
    }
    belay.sweep().await?;
    let entries = |directory| fs::read_dir(belay.root.join(directory)).context(directory);
    // Recovery undoes unfinished creates by itself, without listing them.
    eventually(async || {
        let left: Vec<_> = entries("pods")?.chain(entries("containers")?).collect();
        ensure!(left.is_empty(), "still stored: {left:?}");
        Ok(())
    })
    .await?;
    ensure!(node.cni.leases().is_empty(), "still leased: {:?}", node.cni.leases());

    let stopped = belay.pulls().await?;
    for pull in &stopped {
        belay.pull(pull["image"].as_str().context("a pull has a name")?).await?;
    }
    let listed = belay.list_images().await?;
    let config = pod("check").host_network();
    for found in &listed {
        let (_, image) = images.iter().find(|image| found.repo_tags.contains(&image.0)).context("an unknown image")?;
        let id = belay.launch(&belay.run(&config).await?, &config, &container(&found.id[7..19], &found.id)).await?;
        compare(image, &root_of(&id)?).with_context(|| format!("image {:?}", found.repo_tags))?;
    }
    belay.sweep().await?;
    for found in &listed {
        belay.remove_image(&found.id).await?;
    }
    eventually(async || {
        for directory in ["images/layers", "images/pulls", "images/downloads", "images/scratch"] {
            ensure!(entries(directory)?.next().is_none(), "{directory} is not empty");
        }
        Ok(())
    })
    .await?;
    let resumed: u64 = stopped.iter().filter_map(|pull| pull["arrivedBytes"].as_u64()).sum();
    let sandboxes = sandboxes.len();
    let containers = containers.len();
    let damaged = entries("damaged").map_or(0, Iterator::count);
    Ok(format!(
        "{sandboxes} sandboxes and {containers} containers removed; {resumed} bytes resumed; {} images correct; {damaged} damaged",
        listed.len()
    ))
}

fn compare(image: &Image, root: &Path) -> Result<()> {
    for archive in image.layers.iter().map(Layer::archive) {
        for entry in tar::Archive::new(&archive[..]).entries()? {
            let mut entry = entry?;
            let path = root.join(entry.path()?);
            let is_same = match entry.header().entry_type() {
                tar::EntryType::Symlink => Some(fs::read_link(&path)?) == entry.link_name()?.map(Into::into),
                tar::EntryType::Regular => {
                    let mut expected = Vec::new();
                    entry.read_to_end(&mut expected)?;
                    fs::read(&path)? == expected
                }
                _ => path.exists(),
            };
            ensure!(is_same, "{} differs from the layer", path.display());
        }
    }
    Ok(())
}

/// What each of the three clients is doing, told to the host as it changes.
struct Busy {
    log: File,
    /// With the number of changes so far.
    now: watch::Sender<([&'static str; 3], u32)>,
}

impl Busy {
    fn with(&self, client: usize, work: &'static str) -> Result<()> {
        self.now.send_modify(|(all, changes)| (all[client], *changes) = (work, *changes + 1));
        Ok((&self.log).write_all(format!("{}\n", self.now.borrow().0.join(", ")).as_bytes())?)
    }
}

async fn churn_pods(belay: &Cri, busy: &Busy, image: &str) -> Result<()> {
    loop {
        let config = pod("app");
        busy.with(0, "create")?;
        let (id, _) = tokio::try_join!(belay.run(&config), belay.pull(image))?;
        busy.with(0, "container start")?;
        belay.launch(&id, &config, &container("app", image)).await?;
        busy.with(0, "teardown")?;
        belay.remove(&id).await?;
    }
}

async fn churn_sandboxes(belay: &Cri, busy: &Busy) -> Result<()> {
    loop {
        busy.with(1, "create")?;
        let id = belay.run(&pod("bare")).await?;
        busy.with(1, "teardown")?;
        belay.remove(&id).await?;
    }
}

async fn churn_images(belay: &Cri, busy: &Busy, images: &[(String, Image)]) -> Result<()> {
    for turn in 0.. {
        busy.with(2, "pull")?;
        belay.pull(&images[2 - turn % 2].0).await?;
        busy.with(2, "image removal")?;
        belay.remove_image(&images[1 + turn % 2].0).await?;
    }
    Ok(())
}

/// As the kernel's writeback would, so that a cut leaves a download with some of its bytes.
async fn write_back_some_pieces(root: &Path) -> Result<()> {
    loop {
        // A file may be gone by the time that it is synced.
        sh(format!("cd {root:?}/images; sync -d pulls/* $(find downloads -type f | shuf -n 1) || true")).await?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The host's copy is written last, so it can be the longer only if the cut lost writes.
async fn write_without_sync(mut files: [File; 2]) -> Result<()> {
    loop {
        files.iter_mut().try_for_each(|file| file.write_all(b"."))?;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Counts steps rather than seconds, so that the instants are spread alike on a fast machine and a slow one.
async fn ask_for_the_cut(busy: &Busy, witness: &Path) -> Result<()> {
    let start = Instant::now();
    let steps = fastrand::u32(4..30);
    busy.now.subscribe().wait_for(|(_, changes)| *changes >= steps).await?;
    tokio::time::sleep((start.elapsed() / steps).mul_f64(fastrand::f64())).await;
    Ok(fs::write(witness.join("cut"), "")?)
}
