//! Which of a deleted pod's commands is given up, and which never are. The test is in kubelet's place.

use std::fs;

use belay_lab::api::ContainerState;
use belay_lab::cluster::Cluster;
use belay_lab::prelude::*;

use crate::slow::bound_pod;
use crate::stage::{same, serve_busybox};

const DELETED: &str = "pod was deleted";

pub async fn only_post_start_is_given_up(node: &Node, cluster: &Cluster<'_>) -> Result<()> {
    let mut belay = cluster.belay().start().await?;
    let (_registry, image) = serve_busybox(node).await?;
    belay.pull(&image).await?;
    belay.mark_baseline().await?;
    let pod = bound_pod(cluster, "hooked").await?;
    let config = pod.sandbox_config();
    fs::create_dir_all(&config.log_directory)?;
    let id = belay.run(&config).await?;

    let shared = node.dir.join("shared");
    let waits = ["sh", "-c", "echo >>/shared/began; until [ -e /shared/go ]; do sleep 0.1; done; echo ended"];
    let have_begun = async |count: u64| eventually(async || same(shared.join("began").metadata()?.len(), count)).await;
    let named = |name| container(name, &image).mount(&shared, "/shared");
    let handler = json!({"exec": {"command": waits}}).to_string();
    let with_pre_stop = named("pre-stop")
        .with(|one| drop(one.annotations.insert("io.kubernetes.container.preStopHandler".into(), handler)));
    let pre_stop = belay.exec_sync(&belay.launch(&id, &config, &with_pre_stop).await?, &waits, 0);
    let hooked = belay.launch(&id, &config, &named("hooked")).await?;
    let probe = belay.exec_sync(&hooked, &waits, 600);
    have_begun(2).await?;
    let post_start = belay.exec_sync(&hooked, &waits, 0);
    have_begun(3).await?;
    let by_a_person = belay.exec_sync(&hooked, &waits, 0);
    have_begun(4).await?;
    let created = belay.create_container(&id, &config, &named("created")).await?;

    pod.delete().await?;
    same(post_start.await?, api::ExecSyncResponse::default())?;
    assert_eq!(belay.container_status(&hooked).await?.state(), ContainerState::ContainerRunning);
    belay.start_container(&created).await.refused(Code::Aborted, &["start of container created", DELETED])?;
    belay.create_container(&id, &config, &named("next")).await.refused(Code::Aborted, &["container next", DELETED])?;
    let after_the_abort = belay.exec_sync(&hooked, &waits, 0);
    have_begun(5).await?;
    fs::write(shared.join("go"), "")?;
    for spared in [pre_stop, probe, by_a_person, after_the_abort] {
        assert_eq!(spared.await?.stdout, b"ended\n");
    }
    belay.sweep_clean().await?;
    belay.terminate().await
}
