//! Other runtimes, taken from PATH and set up on the node as belay is, to compare with.

use anyhow::Result;

use crate::daemon::Launcher;
use crate::image::Image;
use crate::node::Node;
use crate::registry::Registry;

/// containerd 2 with runc and its own defaults. Busybox stands in for the pause image.
pub async fn containerd(node: &Node) -> Result<Launcher<'_>> {
    let pause = Registry::start(node).await?.push("pause", &Image::busybox()?.set("User", "65535").build());
    let launcher = Launcher::new(node, "containerd", "containerd");
    let Launcher { root, state, socket, .. } = &launcher;
    let (registries, conf_dir, bin_dir) = (node.registry_config_dir(), &node.cni.conf_dir, &node.cni.bin_dir);
    let config = format!(
        "version = 3
         root = {root:?}
         state = {state:?}
         grpc.address = {socket:?}
         [plugins.'io.containerd.cri.v1.images']
         pinned_images.sandbox = {pause:?}
         registry.config_path = {registries:?}
         [plugins.'io.containerd.cri.v1.runtime']
         restrict_oom_score_adj = true
         cni.conf_dir = {conf_dir:?}
         cni.bin_dirs = [{bin_dir:?}]"
    );
    let path = node.dir.join("containerd.toml");
    std::fs::write(&path, config)?;
    Ok(launcher.flag("--config", path))
}
