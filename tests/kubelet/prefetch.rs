//! Images that belay fetches before kubelet asks for them.

use base64::prelude::*;
use belay_lab::cluster::{Cluster, Manifest};
use belay_lab::image::{Artifact, noise};
use belay_lab::prelude::*;
use belay_lab::registry::{PASSWORD, Reply, Scheme, USER, login};

use crate::stage::{Stage, main_status, same};

fn image(seed: u64) -> Result<Artifact> {
    Ok(Image::busybox()?.layer(Layer::default().file("own", noise(seed, 64 << 10))).build())
}

async fn until_prefetched(belay: &Daemon, name: &str) -> Result<()> {
    eventually(async || {
        let pulls = belay.pulls().await?;
        let is_it =
            |pull: &Value| pull["image"] == name && pull["state"] == "prefetched" && pull["finishedLayers"] == 2;
        ensure!(pulls.iter().any(is_it), "{name} is not prefetched: {pulls:?}");
        Ok(())
    })
    .await
}

async fn is_listed(belay: &Daemon, image: &Artifact) -> Result<bool> {
    Ok(belay.list_images().await?.iter().any(|listed| listed.id == image.id()))
}

/// The test is in kubelet's place, so that it decides when the real pull comes.
struct Lab<'a> {
    cluster: Cluster<'a>,
    belay: Daemon,
    registry: Registry,
}

impl Lab<'_> {
    async fn sandbox(&self, manifest: Manifest) -> Result<(String, api::PodSandboxConfig)> {
        let config = self.cluster.pods.create(&manifest).await?.sandbox_config().host_network();
        Ok((self.belay.run(&config).await?, config))
    }
}

#[test]
fn a_prefetch_saves_the_pull_its_downloads_and_never_costs_it_anything() {
    on_node(async |node| {
        let cluster = Cluster::start(node).await?;
        let belay = cluster.belay().flag("--pull-keep-min-free", "0").start().await?;
        let mut lab = Lab { cluster, belay, registry: Registry::start(node).await? };
        lab.registry.ask_for_login(Scheme::Basic);
        scenario!(the_pull_finds_the_layers_and_the_manifest(&lab))?;
        scenario!(only_the_same_pods_login_is_used(&lab))?;
        scenario!(a_failure_is_silent(&lab))?;
        scenario!(it_gives_way_to_a_pull(&lab))?;
        scenario!(it_can_be_turned_off(&mut lab))
    });
}

async fn the_pull_finds_the_layers_and_the_manifest(lab @ Lab { belay, registry, .. }: &Lab<'_>) -> Result<()> {
    let (wanted, present) = (image(1)?, registry.push("present", &image(2)?));
    belay.pull(&present).await?;
    let (name, asked_before) = (registry.push("wanted", &wanted), registry.requests("/present/").len());
    let never = json!({"image": registry.push("never", &image(3)?), "imagePullPolicy": "Never"});
    let manifest = Manifest::new("first", &name).add("initContainers", "never", "", never);
    let (_, pod) = lab.sandbox(manifest.add("initContainers", "present", "", json!({"image": present}))).await?;
    until_prefetched(belay, &name).await?;
    same(is_listed(belay, &wanted).await?, false)?;
    same((registry.requests("/never/").len(), registry.requests("/present/").len()), (0, asked_before))?;
    let downloads = registry.requests("GET /wanted/").len();
    belay.pull_for(&name, &pod).await?;
    same(
        (registry.requests("GET /wanted/").len(), registry.requests("HEAD /wanted/manifests/").len()),
        (downloads, 1),
    )?;
    same(belay.pulls().await?, [Value::Null; 0])
}

async fn only_the_same_pods_login_is_used(lab @ Lab { belay, registry, .. }: &Lab<'_>) -> Result<()> {
    let secret = image(5)?;
    let (init, app) = (registry.push("private/init", &image(4)?), registry.push("private/app", &secret));
    let (_, stranger) = lab.sandbox(Manifest::new("stranger", &registry.push("private/other", &image(6)?))).await?;
    let (_, owner) =
        lab.sandbox(Manifest::new("owner", &app).add("initContainers", "init", "", json!({"image": init}))).await?;
    let request = api::PullImageRequest {
        image: Some(belay_lab::request::image_spec(&init)),
        auth: Some(login()),
        sandbox_config: Some(owner),
    };
    belay.images().pull_image(request).await?;
    until_prefetched(belay, &app).await?;
    belay.pull_for(&app, &stranger).await.failed(&["access refused"])?;
    same(is_listed(belay, &secret).await?, false)?;
    let logins =
        Vec::from_iter(registry.requests("/private/other/").iter().map(|one| one.header("authorization").to_owned()));
    same(logins, [""])
}

async fn a_failure_is_silent(lab @ Lab { belay, registry, .. }: &Lab<'_>) -> Result<()> {
    let faults = [Fault::Reply(Reply::error(500, "oops")), Fault::WrongByte, Fault::Cut(99), Fault::Stall(99)];
    for (index, fault) in faults.into_iter().enumerate() {
        let (image, repository) = (image(10 + index as u64)?, format!("failing-{index}"));
        let name = registry.push(&repository, &image);
        let mut failure = registry.on_first(1, &format!("GET {}", image.layers[1].digest), fault.clone());
        let (_, pod) = lab.sandbox(Manifest::new(&repository, &name)).await?;
        failure.reached().await?;
        belay.pull_for(&name, &pod).await.with_context(|| format!("{fault:?}"))?;
    }
    same(belay.log().lines().find(|line| line.contains("WARN") && line.contains("failing-")), None)
}

async fn it_gives_way_to_a_pull(lab @ Lab { belay, registry, .. }: &Lab<'_>) -> Result<()> {
    let (urgent, later) = (image(20)?, image(21)?);
    let mut stall = registry.on(&urgent.layers[1].digest, Fault::Stall(99));
    let pull = belay.pull(&registry.push("urgent", &urgent));
    stall.reached().await?;
    let name = registry.push("later", &later);
    lab.sandbox(Manifest::new("later", &name)).await?;
    eventually(async || {
        let has_begun = |pull: &Value| pull["image"] == name && pull["layers"] == 2;
        belay.pulls().await?.iter().any(has_begun).then_some(()).context("the prefetch has no manifest")
    })
    .await?;
    same(registry.requests(&later.layers[1].digest).len(), 0)?;
    drop(stall);
    pull.await?;
    until_prefetched(belay, &name).await
}

async fn it_can_be_turned_off(lab: &mut Lab<'_>) -> Result<()> {
    lab.belay.command.extend(["--prefetch-images", "false"].map(Into::into));
    lab.belay.crash().await?;
    let name = lab.registry.push("off", &image(30)?);
    let (id, pod) = lab.sandbox(Manifest::new("off", &name)).await?;
    lab.belay.pull_for(&name, &pod).await?;
    lab.belay.remove(&id).await?;
    same(lab.cluster.requests_by("belay/")?.iter().filter(|request| request["objectRef"]["name"] == "off").count(), 0)
}

#[test]
fn under_kubelet_a_prefetched_image_stays_private_and_a_deletion_ends_its_download() {
    on_node(async |node| {
        let launcher = node.launcher().flag("--pull-keep-min-free", "0");
        let stage = &Stage::start_with(node, launcher, json!({})).await?;
        stage.registry.ask_for_login(Scheme::Basic);
        scenario!(a_pod_without_the_secret_cannot_run_it(stage))?;
        scenario!(a_deleted_pod_leaves_no_connection(stage))
    });
}

async fn a_pod_without_the_secret_cannot_run_it(stage @ Stage { registry, belay, .. }: &Stage<'_>) -> Result<()> {
    let auths = json!({"auths": {&registry.address: {"username": USER, "password": PASSWORD}}});
    let data = json!({".dockerconfigjson": BASE64_STANDARD.encode(auths.to_string())});
    let secret = json!({"metadata": {"name": "login"}, "type": "kubernetes.io/dockerconfigjson", "data": data});
    stage.cluster.post("/api/v1/namespaces/default/secrets", &secret).await?;
    let (init, app) = (registry.push("private/init", &image(1)?), registry.push("private/app", &image(2)?));
    let waiting = "until [ -e /dev/shm/go ]; do sleep 0.1; done";
    let owner = Manifest::new("owner", &app).add("initContainers", "init", waiting, json!({"image": init}));
    let owner = stage.create(owner.spec(json!({"imagePullSecrets": [{"name": "login"}]}))).await?;
    until_prefetched(belay, &app).await?;
    for (name, policy, reason) in [("asking", "IfNotPresent", "ErrImagePull"), ("taking", "Never", "ErrImageNeverPull")]
    {
        let stranger = stage.create(Manifest::new(name, &app).main(json!({"imagePullPolicy": policy}))).await?;
        let is_refused = |pod: &Value| {
            [reason, "ImagePullBackOff"].iter().any(|it| main_status(pod)["state"]["waiting"]["reason"] == *it)
        };
        stranger.until(reason, is_refused).await?;
        stranger.delete().await?;
        stranger.gone().await?;
    }
    let downloads = registry.requests("GET /private/app/blobs/").len();
    std::fs::write(belay.state.join(format!("pods/{}/shm/go", stage.sandboxes_of("owner").await?[0].id)), "")?;
    owner.ready().await?;
    same(registry.requests("GET /private/app/blobs/").len(), downloads)
}

async fn a_deleted_pod_leaves_no_connection(stage @ Stage { registry, .. }: &Stage<'_>) -> Result<()> {
    let image = image(3)?;
    let mut crawl = registry.on(&image.layers[1].digest, Fault::Crawl(1));
    let init = json!({"image": stage.busybox});
    let manifest = Manifest::new("deleted", &registry.push("slow", &image));
    let pod = stage.create(manifest.add("initContainers", "init", "trap exit TERM; sleep 86400 & wait", init)).await?;
    crawl.reached().await?;
    pod.delete().await?;
    pod.gone().await?;
    crawl.abandoned().await?;
    eventually(async || same(sh(format!("ss -Htn state established dst {}", registry.address)).await?, "")).await
}
