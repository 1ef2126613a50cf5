//! A pod that is stuck while it starts, for the tests and the benchmark of its deletion.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Cluster, Manifest, Pod};
use crate::cni::Cni;
use crate::gate::Gate;
use crate::image::{Image, Layer, noise};
use crate::node::Node;
use crate::registry::{Fault, Registry, Rule};

pub struct StuckPod {
    pub pod: Pod,
    cni: Cni,
    sandbox: String,
    cause: Cause,
}

enum Cause {
    Add(#[expect(dead_code, reason = "the plugin hangs until this is dropped")] Gate),
    Pull(Rule),
}

impl StuckPod {
    /// Returns once the gated plugin has leased an address and hangs.
    pub async fn in_add(node: &Node, cluster: &Cluster<'_>, manifest: &Manifest) -> Result<Self> {
        let mut add = node.cni.hold_add_of(manifest.0["metadata"]["name"].as_str().unwrap_or_default());
        let pod = cluster.pods.create(manifest).await?;
        let sandbox = add.reached().await?.subject;
        Self { pod, cni: node.cni.clone(), sandbox, cause: Cause::Add(add) }.checked()
    }

    /// Returns once the pod's own layer of 1 MiB has begun to arrive, at 640 bytes a second.
    pub async fn in_pull(node: &Node, cluster: &Cluster<'_>, registry: &Registry, name: &str) -> Result<Self> {
        let image = Image::of([Layer::default().file(name, noise(0, 1 << 20))]).build();
        let mut crawl = registry.on(&format!("GET /blobs/{}", image.layers[0].digest), Fault::Crawl(64));
        let mut add = node.cni.hold_add_of(name);
        let pod = cluster.pods.create(&Manifest::new(name, &registry.push(name, &image))).await?;
        let sandbox = add.reached().await?.subject;
        add.open();
        crawl.reached().await?;
        Self { pod, cni: node.cni.clone(), sandbox, cause: Cause::Pull(crawl) }.checked()
    }

    /// Deletes the pod, and returns how long it stayed in the API. Its address must be free and its download ended.
    pub async fn delete(mut self) -> Result<Duration> {
        let asked = Instant::now();
        self.pod.delete().await?;
        let stayed = self.pod.gone().await? - asked;
        ensure!(!self.has_address(), "{} is gone, but its address is still leased", self.pod.name);
        if let Cause::Pull(crawl) = &mut self.cause {
            crawl.abandoned().await?;
        }
        Ok(stayed)
    }

    fn checked(self) -> Result<Self> {
        ensure!(self.has_address(), "{} is stuck before it has an address", self.pod.name);
        Ok(self)
    }

    fn has_address(&self) -> bool {
        self.cni.leases().iter().any(|(_, owner)| *owner == self.sandbox)
    }
}
