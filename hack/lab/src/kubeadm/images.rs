//! The images that kubeadm pulls, made of the programs on PATH.

use anyhow::Result;
use serde_json::json;

use crate::image::{Entry, Image, Layer};
use crate::process::sh;
use crate::registry::Registry;

/// `names` are those that `kubeadm config images list` prints.
pub async fn push_all(registry: &Registry, names: &str) -> Result<()> {
    let busybox = Image::busybox()?.set("Env", json!(["PATH=/usr/local/bin:/usr/sbin:/bin"]));
    registry.push("library/busybox:latest", &busybox.build());
    for name in names.lines().filter_map(|name| name.strip_prefix("registry.k8s.io/")) {
        let program = name.split(':').next().unwrap_or(name);
        let with_program = |layer: Layer| layer.program(program, &format!("usr/local/bin/{program}"));
        let image = match program {
            // CoreDNS is pulled, and never run.
            "pause" | "coredns/coredns" => busybox.clone().set("Cmd", json!(["sleep", "2147483647"])),
            "kube-proxy" => busybox.clone().layer(with_program(iptables().await?)?),
            _ => busybox.clone().layer(with_program(Layer::default())?),
        };
        registry.push(name, &image.build());
    }
    Ok(())
}

/// The host's own, so that kube-proxy and the CNI plugins use the same kind of tables.
async fn iptables() -> Result<Layer> {
    let mut layer = Layer::default().program("iptables", "usr/sbin/iptables")?;
    for name in ["iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"] {
        layer = layer.with(Entry::symlink(&format!("usr/sbin/{name}"), "iptables"));
    }
    let extensions = sh("find /usr/lib /usr/lib64/ -maxdepth 3 -path '*/xtables/*.so' || true").await?;
    extensions.lines().try_fold(layer, |layer, path| layer.program(path, &path[1..]))
}
