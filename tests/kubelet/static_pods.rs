//! Static pods under a kubelet that has no API server. tests/sandbox/manifests.rs has what counts as proof.

use std::fs;

use belay_lab::cluster::{KubeletLauncher, Manifest, Site, StaticPod, Wait};
use belay_lab::node::STATIC_PODS;
use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::stage::{same, serve_busybox};

struct Standalone<'a> {
    site: Site<'a>,
    belay: &'a Daemon,
    busybox: String,
}

#[test]
fn a_static_pods_manifest_stands_in_for_the_api_server() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").gated())?;
        let belay = &node.launcher().gated_oci_runtime()?.start().await?;
        let (registry, busybox) = serve_busybox(node).await?;
        let _kubelet = KubeletLauncher::standalone(node, &belay.socket).spawn()?;
        side_by_side!(&Standalone { site: Site { node, registry: &registry }, belay, busybox };
            a_manifest_that_is_put_back_does_not_wait_for_the_abandoned_pull,
            a_removal_frees_the_address_wherever_the_start_is_stuck,
            edits_that_kubelet_ignores_cancel_nothing,
            a_misplaced_key_ends_no_hook,
            a_comment_after_the_last_container_went_cancels_nothing,
        )
    });
}

/// inotify tells kubelet nothing of the move, and this kubelet does not list the directory again, so it wants the pod.
#[test]
fn a_static_pod_starts_although_kubelet_never_sees_its_manifest_go() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let (_registry, busybox) = serve_busybox(node).await?;
        let pod = StaticPod::new("etcd");
        pod.write(&Manifest::new("etcd", &busybox))?;
        let mut add = node.cni.hold_add_of(&pod.name);
        let launcher = KubeletLauncher::standalone(node, &belay.socket);
        let _kubelet = launcher.config(json!({"fileCheckFrequency": "1h"})).spawn()?;
        add.reached().await?;
        fs::rename(STATIC_PODS, format!("{STATIC_PODS}.off"))?;
        add.reached().await.context("the first try was not aborted")?;
        add.reached().await.context("the second try was not aborted")?;
        add.open();
        eventually(async || pod.running(&belay).await).await?;
        same(node.cni.adds_for(&pod.name).len(), 3)
    });
}

async fn a_manifest_that_is_put_back_does_not_wait_for_the_abandoned_pull(node: &Standalone<'_>) -> Result<()> {
    let pod = StaticPod::new("etcd");
    let good = Manifest::new("etcd", &node.busybox);
    pod.write(&good)?;
    let first = eventually(async || pod.running(node.belay).await).await?;
    let (mut crawl, edited) = node.site.hold(Wait::Pull, &pod.name, good.clone())?;
    pod.write(&edited)?;
    crawl.reached().await?;
    pod.write(&good)?;
    let mended = eventually(async || pod.running(node.belay).await).await?;
    ensure!(mended.id != first.id && mended.image_ref == first.image_ref, "{mended:?}");
    crawl.download_ended().await
}

/// A hook is left to run, so that wait is not among these.
async fn a_removal_frees_the_address_wherever_the_start_is_stuck(node: &Standalone<'_>) -> Result<()> {
    let cni = &node.site.node.cni;
    let remove = async |wait: Wait| {
        let pod = StaticPod::new(wait.name());
        let (mut hold, manifest) = node.site.hold(wait, &pod.name, Manifest::new(wait.name(), &node.busybox))?;
        pod.write(&manifest)?;
        hold.reached().await?;
        same(cni.has_lease_for(&pod.name), true)?;
        pod.remove()?;
        eventually(async || same(cni.has_lease_for(&pod.name), false)).await.with_context(|| format!("{wait:?}"))
    };
    try_join_all(Wait::ALL.into_iter().filter(|wait| *wait != Wait::PostStart).map(remove)).await.map(drop)
}

/// The pod's one sandbox shows that kubelet took none of these for a new pod either.
async fn edits_that_kubelet_ignores_cancel_nothing(node: &Standalone<'_>) -> Result<()> {
    let pod = StaticPod::new("patient");
    let (mut hold, manifest) = node.site.hold(Wait::Add, &pod.name, Manifest::new("patient", &node.busybox))?;
    pod.write(&manifest)?;
    hold.reached().await?;
    sh(format!("touch {:?}", pod.file)).await?;
    fs::write(pod.file.with_file_name(".patient.json.swp"), "b0VIM")?;
    pod.write(&manifest.spec(json!({"restartPolicy": "Always", "hostPID": false, "noSuchField": 1})))?;
    control_is_aborted(node, "after-edits").await?;
    drop(hold);
    eventually(async || pod.running(node.belay).await).await?;
    same(node.site.node.cni.adds_for(&pod.name).len(), 1)
}

async fn a_misplaced_key_ends_no_hook(node: &Standalone<'_>) -> Result<()> {
    let pod = StaticPod::new("misplaced");
    let manifest = Manifest::new("misplaced", &node.busybox).spec(json!({"restartPolicy": "Never", "args": ["one"]}));
    let (mut hold, manifest) = node.site.hold(Wait::PostStart, &pod.name, manifest)?;
    pod.write(&manifest)?;
    hold.reached().await?;
    let first = pod.running(node.belay).await?;
    pod.write(&manifest.spec(json!({"args": ["two"]})))?;
    control_is_aborted(node, "after-key").await?;
    same(pod.running(node.belay).await?.id, first.id)?;
    same(node.belay.log().contains(&format!("/{} aborted", pod.name)), false)
}

/// The shorter manifest looks like the longer one, half written.
async fn a_comment_after_the_last_container_went_cancels_nothing(node: &Standalone<'_>) -> Result<()> {
    let pod = StaticPod::new("shrunk");
    let main = Manifest::new("shrunk", &node.busybox).0["spec"]["containers"][0].to_string();
    let short = format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: shrunk}}\nspec:\n  containers:\n  - {main}\n");
    pod.write_text(&format!("{short}  - {}\n", main.replace("main", "side")))?;
    eventually(async || pod.running(node.belay).await).await?;
    let mut add = node.site.node.cni.hold_add_of(&pod.name);
    pod.write_text(&short)?;
    add.reached().await?;
    pod.write_text(&format!("# Now without its helper.\n{short}"))?;
    control_is_aborted(node, "after-comment").await?;
    add.open();
    eventually(async || pod.running(node.belay).await).await?;
    same(node.site.node.cni.adds_for(&pod.name).len(), 2)
}

/// Returns once belay has had the time to act on any earlier change.
async fn control_is_aborted(node: &Standalone<'_>, name: &str) -> Result<()> {
    let control = StaticPod::new(name);
    let (mut hold, manifest) = node.site.hold(Wait::Pull, &control.name, Manifest::new(name, &node.busybox))?;
    control.write(&manifest)?;
    hold.reached().await?;
    control.remove()?;
    hold.download_ended().await
}
