//! Resizes in place, for which kubelet first reads the containers' stats.

use belay_lab::prelude::*;
use futures_util::future::try_join_all;

use crate::stage::{Stage, main_status, same};

#[test]
fn the_memory_limit_of_containers_that_have_restarted_is_lowered() {
    on_node(async |node| {
        let stage = Stage::start(node, json!({})).await?;
        // Whether kubelet trips over the exited container depends on the order of two random ids.
        try_join_all((0..8).map(|number| lower_after_a_restart(&stage, number))).await.map(drop)
    });
}

async fn lower_after_a_restart(stage: &Stage<'_>, number: usize) -> Result<()> {
    let size = |memory| json!({"limits": {"memory": memory}, "requests": {"memory": "16Mi"}});
    let manifest = stage.pod(&format!("resize-{number}")).serving("[ -e /dev/shm/ran ] || exec touch /dev/shm/ran");
    let pod = stage.create(manifest.main(json!({"resources": size("96Mi")}))).await?;
    pod.until("restarted", |pod| main_status(pod)["restartCount"] == 1 && main_status(pod)["ready"] == true).await?;
    let change = json!({"spec": {"containers": [{"name": "main", "resources": size("64Mi")}]}});
    stage.cluster.patch(&format!("{}/resize", pod.path()), &change).await?;
    let resized = pod.until("resized", |pod| main_status(pod)["resources"] == size("64Mi")).await?;
    same(&main_status(&resized)["restartCount"], 1)?;
    same(stage.exec(&pod, "cd /sys/fs/cgroup; cat memory.max || cat memory/memory.limit_in_bytes").await?, "67108864")
}
