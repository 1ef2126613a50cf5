//! A kubelet whose endpoint is CRI-O's socket, as kubeadm sets it when told of none. It reads disk usage from cadvisor.

use belay_lab::prelude::*;
use belay_lab::wait::{stretch, within};

use crate::stage::{Stage, same};

/// cadvisor measures a container's files once a minute.
const TWO_MEASUREMENTS: Duration = Duration::from_secs(150);

#[test]
fn disk_figures_and_evictions_are_right() {
    on_node(async |node| {
        let stage = Stage::start(node, json!({"containerRuntimeEndpoint": "unix:///var/run/crio/crio.sock"})).await?;
        let writer = |name, mib| {
            let limit = json!({"resources": {"limits": {"ephemeral-storage": "15Mi"}}});
            stage.run(stage.pod(name).serving(&format!("head -c {mib}m /dev/urandom >/written")).main(limit))
        };
        let (modest, mut greedy) = (writer("modest", 10).await?, writer("greedy", 20).await?);
        greedy.time_limit = stretch(TWO_MEASUREMENTS);
        same(&greedy.finished().await?["status"]["reason"], "Evicted")?;
        within(stretch(TWO_MEASUREMENTS), async || {
            let summary: Value = serde_json::from_str(&stage.ask_kubelet("/stats/summary").await?)?;
            let pod = summary["pods"].as_array().into_iter().flatten().find(|pod| pod["podRef"]["name"] == "modest");
            let pod = pod.context("the summary lacks the pod")?;
            let mib = |bytes: &Value| bytes.as_u64().map(|bytes| bytes >> 20);
            same(
                [&pod["containers"][0]["rootfs"]["usedBytes"], &pod["ephemeral-storage"]["usedBytes"]].map(mib),
                [Some(10); 2],
            )?;
            let images =
                stage.belay.images().image_fs_info(api::ImageFsInfoRequest {}).await?.into_inner().image_filesystems;
            let image_fs = &summary["node"]["runtime"]["imageFs"];
            same(image_fs["usedBytes"].as_u64(), images[0].used_bytes.map(|used| used.value))?;
            let capacity = sh(format!("df -B1 --output=size {:?} | tail -1", stage.belay.root)).await?;
            same(image_fs["capacityBytes"].to_string(), capacity.trim())
        })
        .await?;
        same(&modest.latest()["status"]["phase"], "Running")?;
        // Only this path has the series.
        let series = stage.ask_kubelet("/metrics/cadvisor").await?;
        ensure!(series.contains("container_fs_usage_bytes{container=\"main\""), "cadvisor has not measured the files");
        Ok(())
    });
}
