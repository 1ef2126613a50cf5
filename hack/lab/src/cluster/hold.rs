//! Holding a pod's start at each of the places where kubelet waits for the runtime.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::Manifest;
use crate::dead_mount::DeadMount;
use crate::gate::{Event, Gate};
use crate::image::{Image, Layer, noise};
use crate::node::Node;
use crate::registry::{Fault, Registry, Rule};
use crate::wait::eventually;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The gated plugin hangs after it has leased an address.
    Add,
    /// The pod's own layer of 256 KiB arrives at 640 bytes a second.
    Pull,
    DeadMount,
    /// These two need a gated OCI runtime.
    OciCreate,
    OciStart,
    PostStart,
}

impl Wait {
    pub const ALL: [Self; 6] =
        [Self::Add, Self::Pull, Self::DeadMount, Self::OciCreate, Self::OciStart, Self::PostStart];

    /// Fit for a pod's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Pull => "pull",
            Self::DeadMount => "dead-mount",
            Self::OciCreate => "oci-create",
            Self::OciStart => "oci-start",
            Self::PostStart => "post-start",
        }
    }
}

/// What holds are made with.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub node: &'a Node,
    pub registry: &'a Registry,
}

/// Dropping it lets the start go on.
pub enum Hold {
    Gate(Gate),
    Crawl(Rule),
    Mount(DeadMount),
    Hook(HookDirectory),
}

pub struct HookDirectory(PathBuf);

impl Drop for HookDirectory {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("go"), "");
    }
}

impl Site<'_> {
    /// Returns the manifest with what makes its container `main` wait there. `pod_name` is the name that kubelet will
    /// give the pod.
    pub fn hold(self, wait: Wait, pod_name: &str, manifest: Manifest) -> Result<(Hold, Manifest)> {
        let directory = self.node.dir.join("holds").join(pod_name);
        Ok(match wait {
            Wait::Add => (Hold::Gate(self.node.cni.hold_add_of(pod_name)), manifest),
            Wait::Pull => {
                let image = Image::busybox()?.layer(Layer::default().file(pod_name, noise(0, 256 << 10))).build();
                let own_layer = &image.layers[image.layers.len() - 1].digest;
                let crawl = self.registry.on(&format!("GET /blobs/{own_layer}"), Fault::Crawl(64));
                (Hold::Crawl(crawl), manifest.main(json!({"image": self.registry.push(pod_name, &image)})))
            }
            Wait::DeadMount => {
                let manifest = manifest.host_path("dead", &directory.join("data"));
                (Hold::Mount(DeadMount::at(directory)?), manifest)
            }
            Wait::OciCreate => self.hold_oci_runtime("create:before", pod_name, manifest),
            Wait::OciStart => self.hold_oci_runtime("start:before", pod_name, manifest),
            Wait::PostStart => {
                fs::create_dir_all(&directory)?;
                let script = "touch /hook/began; until [ -e /hook/go ]; do sleep 1; done";
                (
                    Hold::Hook(HookDirectory(directory.clone())),
                    manifest.host_path("hook", &directory).hook("postStart", script),
                )
            }
        })
    }

    /// The container is known by a variable in its OCI spec.
    fn hold_oci_runtime(self, point: &'static str, pod_name: &str, manifest: Manifest) -> (Hold, Manifest) {
        let mark = format!("\"HELD_POD={pod_name}\"");
        let has_mark = move |event: &Event| {
            let bundle = event.details[1].split(' ').skip_while(|word| *word != "--bundle").nth(1)?;
            fs::read_to_string(Path::new(bundle).join("config.json")).ok().filter(|spec| spec.contains(&mark))
        };
        let mut ids = Vec::new();
        let gate = self.node.oci.hold_if(&format!("{point} of {pod_name}"), move |event| {
            if event.point == "create:before" && has_mark(event).is_some() {
                ids.push(event.subject.clone());
            }
            event.point == point && ids.contains(&event.subject)
        });
        (Hold::Gate(gate), manifest.main(json!({"env": [{"name": "HELD_POD", "value": pod_name}]})))
    }
}

impl Hold {
    pub async fn reached(&mut self) -> Result<()> {
        match self {
            Self::Gate(gate) => gate.reached().await.map(drop),
            Self::Crawl(crawl) => crawl.reached().await.map(drop),
            Self::Mount(mount) => mount.reached().await,
            Self::Hook(HookDirectory(directory)) => {
                eventually(async || Ok(directory.join("began").metadata().map(drop)?)).await
            }
        }
    }

    /// For a pull, waits until the runtime has closed its connection.
    pub async fn download_ended(&mut self) -> Result<()> {
        if let Self::Crawl(crawl) = self { crawl.abandoned().await } else { Ok(()) }
    }
}
