//! The bare work that any runtime must do or ask for, done with no runtime.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::pass::TRIES;
use super::rows::Column::Floor;
use super::rows::{Row, Samples};
use super::workload::{self, MASKED, READ_ONLY, SCRIPT};
use crate::runtimes::program;
use belay_lab::cgroup;
use belay_lab::image::Layer;
use belay_lab::node::Node;

const NETNS: &str = "/run/floor.netns";
const BUNDLE: &str = "/run/floor";
const PARENT: &str = "/lab/floor";

pub async fn measure(node: &Node) -> Result<Samples> {
    let floor = Bare::new(node)?;
    let mut samples = Samples::default();
    // As for a runtime, the first pod is not timed. It makes the bridge.
    floor.pod(&mut Samples::default()).await?;
    for _ in 0..TRIES {
        floor.pod(&mut samples).await?;
    }
    for _ in 0..TRIES {
        samples.time(Row::RunHost, Floor, async { floor.record() }).await?;
        fs::remove_file(&floor.record)?;
    }
    Ok(samples)
}

struct Bare {
    record: PathBuf,
    plugins: PathBuf,
    network: String,
    crun: PathBuf,
}

impl Bare {
    fn new(node: &Node) -> Result<Self> {
        let list = node.cni.render(&workload::network());
        let mut bridge = list["plugins"][0].clone();
        (bridge["name"], bridge["cniVersion"]) = (list["name"].clone(), list["cniVersion"].clone());
        let record = node.dir.join("record");
        let plugins = node.cni.bin_dir.clone();
        let floor = Self { record, plugins, network: bridge.to_string(), crun: program("crun")? };
        floor.write_bundle(&node.dir.join("rootfs"))?;
        Ok(floor)
    }

    /// crun's own example, with the pod's network and cgroup, on a plain directory.
    fn write_bundle(&self, rootfs: &Path) -> Result<()> {
        tar::Archive::new(&Layer::busybox()?.archive()[..]).unpack(rootfs)?;
        fs::create_dir_all(BUNDLE)?;
        self.crun(&["spec"])?;
        let path = Path::new(BUNDLE).join("config.json");
        let mut spec: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let namespaces = json!([{"type": "network", "path": NETNS}, {"type": "pid"}, {"type": "mount"}]);
        let linux = json!({
            "namespaces": namespaces,
            "cgroupsPath": format!("{PARENT}/main"),
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        });
        let process = json!({"terminal": false, "args": ["sh", "-c", SCRIPT]});
        let root = json!({"path": rootfs, "readonly": false});
        belay_lab::cluster::merge(&mut spec, json!({"root": root, "process": process, "linux": linux}));
        spec.as_object_mut().context("a spec is an object")?.remove("hostname");
        Ok(fs::write(path, spec.to_string())?)
    }

    async fn pod(&self, samples: &mut Samples) -> Result<()> {
        cgroup::create(PARENT)?;
        let run = async { self.record().and_then(|()| pin_network()).and_then(|()| self.bridge("ADD")) };
        samples.time(Row::RunBridge, Floor, run).await?;
        let start = async { self.crun(&["create", "main"]).and_then(|()| self.crun(&["start", "main"])) };
        samples.time(Row::StartContainer, Floor, start).await?;
        samples.time(Row::Exec, Floor, async { self.crun(&["exec", "main", "true"]) }).await?;
        self.crun(&["delete", "--force", "main"])?;
        let stop = async {
            self.bridge("DEL")?;
            umount2(NETNS, MntFlags::MNT_DETACH)?;
            anyhow::Ok(fs::remove_file(NETNS)?)
        };
        samples.time(Row::StopRemove, Floor, stop).await?;
        fs::remove_file(&self.record)?;
        belay_lab::wait::eventually(async || cgroup::remove(PARENT)).await
    }

    fn record(&self) -> Result<()> {
        let mut file = File::create(&self.record)?;
        file.write_all(self.network.as_bytes())?;
        Ok(file.sync_data()?)
    }

    fn bridge(&self, verb: &str) -> Result<()> {
        let mut plugin = Command::new(self.plugins.join("bridge"));
        plugin.envs([
            ("CNI_COMMAND", verb),
            ("CNI_CONTAINERID", "floor"),
            ("CNI_NETNS", NETNS),
            ("CNI_IFNAME", "eth0"),
        ]);
        let mut child = plugin.env("CNI_PATH", &self.plugins).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdin.take().context("the input is piped")?.write_all(self.network.as_bytes())?;
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "{verb} failed: {}", String::from_utf8_lossy(&output.stdout));
        Ok(())
    }

    fn crun(&self, args: &[&str]) -> Result<()> {
        let status = Command::new(&self.crun).args(args).current_dir(BUNDLE).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "crun {args:?} ended with {status}");
        Ok(())
    }
}

fn pin_network() -> Result<()> {
    File::create(NETNS)?;
    let pin = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        mount(Some("/proc/thread-self/ns/net"), NETNS, None::<&str>, MsFlags::MS_BIND, None::<&str>)
    };
    Ok(std::thread::spawn(pin).join().expect("pinning does not panic")?)
}
