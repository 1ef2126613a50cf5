//! kubelet's garbage collection of images.

use belay_lab::cluster::Cluster;
use belay_lab::prelude::*;

#[test]
fn kubelet_removes_every_unused_image_but_the_pinned_one() {
    on_node(async |node| {
        let cluster = Cluster::start(node).await?;
        let registry = Registry::start(node).await?;
        let push = |name| registry.push(name, &Image::of([Layer::default().file(name, name)]).build());
        let [pinned, other] = ["pinned", "other"].map(push);
        let belay = cluster.belay().flag("--pinned-image", &pinned).start().await?;
        belay.pull(&pinned).await?;
        belay.pull(&other).await?;
        // It can never free this much, so it removes all the images that it may, and then turns to the pods.
        let config = json!({"evictionHard": {"imagefs.available": "99.9%"}, "imageMinimumGCAge": "1ns"});
        let _kubelet = cluster.kubelet(&belay.socket).config(config).start(&cluster).await?;
        eventually(async || {
            let log = std::fs::read_to_string(node.log_path("kubelet"))?;
            log.find("must evict pod(s) to reclaim").context("kubelet has not collected")
        })
        .await?;
        let left: Vec<_> = belay.list_images().await?.into_iter().flat_map(|image| image.repo_tags).collect();
        assert_eq!(left, [pinned]);
        Ok(())
    });
}
