//! The keys of a verbose status that runbooks and agents read from containerd.

use std::collections::BTreeMap;

use belay_lab::api::{ContainerStatusRequest, PodSandboxStatusRequest, StatusRequest};
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;

use crate::rig::{Rig, idle};

fn parse(info: BTreeMap<String, String>, key: &str) -> Result<Value> {
    Ok(serde_json::from_str(info.get(key).with_context(|| format!("there is no {key}"))?)?)
}

async fn inspect(rig: &Rig<'_>, id: &str) -> Result<Value> {
    let request = ContainerStatusRequest { container_id: id.into(), verbose: true };
    parse(rig.runtime().container_status(request).await?.into_inner().info, "info")
}

with_each_runtime!(containerds_keys_are_there_also_after_a_restart);

async fn containerds_keys_are_there_also_after_a_restart(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod_of(pod("web")).await?;
    let id = pod.launch(&idle("main").env("GREETING", "grüß \"dich\"")).await?;
    rig.belay.crash().await?;

    let container = inspect(rig, &id).await?;
    let pid = container["pid"].as_u64().context("there is no pid")?;
    assert!(processes_of(&id).iter().any(|process| u64::from(process.pid) == pid), "{container:#}");
    assert_eq!(container["sandboxID"], pod.id);
    assert_eq!(container["config"]["envs"][0], json!({"key": "GREETING", "value": "grüß \"dich\""}));
    assert_eq!(container["runtimeSpec"]["annotations"]["io.kubernetes.cri.sandbox-name"], "web");
    assert_eq!(container["runtimeSpec"]["root"]["path"], "rootfs");
    // Falco and Cilium find the id by this form.
    assert!(sh(format!("cat /proc/{pid}/cgroup")).await?.contains(&format!("/crio-{id}.scope")));

    let request = PodSandboxStatusRequest { pod_sandbox_id: pod.id.clone(), verbose: true };
    let sandbox = parse(rig.runtime().pod_sandbox_status(request).await?.into_inner().info, "info")?;
    assert_eq!(sandbox["config"]["metadata"]["name"], "web");
    assert_eq!(sh(format!("cat /proc/{}/comm", sandbox["pid"])).await?, "belay-init");
    assert_eq!(sandbox["cniResult"]["Interfaces"]["eth0"]["IPConfigs"][0]["IP"], rig.ip(&pod.id).await?);
    let mut namespaces = sandbox["runtimeSpec"]["linux"]["namespaces"].as_array().into_iter().flatten();
    let network = &namespaces.find(|namespace| namespace["type"] == "network").context("no network")?["path"];
    sh(format!("test $(stat -Lc %i {network}) = $(stat -Lc %i /proc/{pid}/ns/net)")).await?;

    let runtime = rig.runtime().status(StatusRequest { verbose: true }).await?.into_inner().info;
    assert_eq!(parse(runtime, "cniconfig")?["Networks"][0]["Config"]["Name"], "lab");

    let request = api::ImageStatusRequest { image: idle("main").image, verbose: true };
    let image = parse(rig.images().image_status(request).await?.into_inner().info, "info")?;
    assert_eq!((&image["imageSpec"]["os"], &image["imageSpec"]["config"]["Cmd"][0]), (&json!("linux"), &json!("sh")));
    assert!(image["imageSpec"]["rootfs"]["diff_ids"][0].is_string());

    rig.shell_in(&id, "echo kept >/written").await?;
    rig.stop_container(&id, 0).await?;
    let exited = inspect(rig, &id).await?;
    assert_eq!((&exited["pid"], &exited["config"]["metadata"]["name"]), (&json!(0), &json!("main")));
    assert_eq!(sh(format!("cat {}/written", exited["writableLayer"])).await?, "kept");
    Ok(())
}
