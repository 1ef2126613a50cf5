//! A plugin that was told of a pod or a container is told of its stop and its removal, in order.

use belay_lab::inspect::processes_of;
use belay_lab::nri::api::{EventRequest, SynchronizeRequest};
use belay_lab::nri::{Plugin, plugin};
use belay_lab::prelude::*;
use belay_lab::rig::{idle, script};
use futures_util::future::try_join_all;

use crate::start;

const POD: [&str; 3] = ["RunPodSandbox", "StopPodSandbox", "RemovePodSandbox"];
const CONTAINER: [&str; 6] = [
    "CreateContainer",
    "PostCreateContainer",
    "StartContainer",
    "PostStartContainer",
    "StopContainer",
    "RemoveContainer",
];

async fn three() -> Result<Vec<Plugin>> {
    // They are called by index, and not in the order of their arrival.
    let mut all = Vec::new();
    for name in ["30-c", "20-b", "10-a"] {
        all.insert(0, plugin(name).start().await?);
    }
    Ok(all)
}

async fn all_have_heard_the_end(plugins: &[Plugin]) -> Result<()> {
    try_join_all(plugins.iter().map(Plugin::knows_of_nothing)).await.map(drop)
}

#[test]
fn new_and_old_plugins_hear_a_whole_life_each_event_at_its_instant() {
    on_node(async |node| {
        let rig = start(node).await?;
        let plugins = [plugin("10-new").start().await?, plugin("20-old").old().start().await?];
        let web = rig.pod_of(pod("web").annotation("team", "shop")).await?;
        let told = plugins[1].latest::<EventRequest>("RunPodSandbox")?.pod.context("no pod")?;
        assert_eq!((&*told.name, &*told.annotations["team"], told.ips), ("web", "shop", vec![rig.ip(&web.id).await?]));
        let namespaces = told.linux.unwrap_or_default().namespaces;
        let network = namespaces.iter().find(|namespace| namespace.r#type == "network").context("no network")?;
        assert!(sh(format!("nsenter --net={} ip -o address", network.path)).await?.contains("eth0"));

        let id = web.create(&idle("app")).await?;
        let mut starting = plugins[0].hold("StartContainer");
        let start = rig.start_container(&id);
        starting.reached().await?;
        let pid = plugins[0].latest::<EventRequest>("StartContainer")?.container.context("no container")?.pid;
        assert_ne!(std::fs::read_to_string(format!("/proc/{pid}/comm"))?, "sleep\n", "the command has begun");
        starting.open();
        start.await?;
        assert_eq!(processes_of(&id)[0].pid, pid);

        let mut stopping = plugins[1].hold("StopPodSandbox");
        let remove = rig.remove(&web.id);
        stopping.reached().await?;
        assert!(processes_of(&id).is_empty() && node.cni.events_at("DEL:before").is_empty());
        assert!(plugins[1].beliefs().stopped.contains(&id), "the container's stop comes first");
        stopping.open();
        remove.await?;
        for plugin in &plugins {
            assert_eq!(
                (plugin.heard_of(&web.id), plugin.heard_of(&id)),
                (POD.map(Into::into).into(), CONTAINER.map(Into::into).into())
            );
        }
        all_have_heard_the_end(&plugins).await?;
        drop(plugins);
        rig.belay.clean().await
    })
}

#[test]
fn a_create_that_ends_during_the_third_plugin_is_undone_in_all_three() {
    on_node(async |node| {
        let (rig, plugins) = (start(node).await?, three().await?);
        for ending in ["cancel", "remove", "error"] {
            let mut third = plugins[2].hold("RunPodSandbox");
            let run = rig.run(&pod(ending));
            let id = third.reached().await?.subject;
            let mut stop_of_first = plugins[0].hold("StopPodSandbox");
            let removal = (ending == "remove").then(|| rig.remove(&id));
            let run = (ending != "cancel").then_some(run);
            if ending == "error" {
                third.answer("no such card");
            }
            // The undo begins while the third is still silent.
            stop_of_first.reached().await?;
            drop((stop_of_first, third));
            if let Some(removal) = removal {
                removal.await?;
            }
            if let Some(run) = run {
                run.await.failed(&["30-c", if ending == "error" { "no such card" } else { "NRI RunPodSandbox" }])?;
            }
            all_have_heard_the_end(&plugins).await.context(ending)?;
            plugins.iter().for_each(|plugin| assert_eq!(plugin.heard_of(&id), POD, "{ending}"));
        }
        drop(plugins);
        rig.belay.clean().await
    })
}

#[test]
fn an_error_fails_a_create_or_a_start_and_hides_no_stop_from_another_plugin() {
    on_node(async |node| {
        let (rig, plugins) = (start(node).await?, three().await?);
        let web = rig.pod().await?;
        let _stops_fail =
            ["StopContainer", "RemoveContainer", "StopPodSandbox"].map(|event| plugins[0].script(event, "busy"));
        let mut refusal = plugins[1].script("CreateContainer", "no CPU is free");
        web.create(&idle("app")).await.failed(&["20-b", "no CPU is free"])?;
        let id = refusal.reached().await?.subject;
        for told in &plugins[..2] {
            assert_eq!(told.heard_of(&id), ["CreateContainer", "StopContainer", "RemoveContainer"]);
        }
        assert_eq!(plugins[2].heard_of(&id), [""; 0]);
        refusal.open();

        let _refusal = plugins[1].script("StartContainer", "no memory node");
        let id = web.create(&script("touch /dev/shm/ran")).await?;
        rig.start_container(&id).await.failed(&["20-b", "no memory node"])?;
        assert!(processes_of(&id).is_empty() && !rig.belay.state.join("pods").join(&web.id).join("shm/ran").exists());
        rig.remove(&web.id).await?;
        assert_eq!(plugins[2].heard_of(&web.id), POD);
        all_have_heard_the_end(&plugins).await
    })
}

#[test]
fn after_a_restart_a_plugin_is_told_what_exists_and_hears_its_end() {
    on_node(async |node| {
        let (mut rig, plugin) = (start(node).await?, plugin("10-a").reconnecting().start().await?);
        let (web, idle_pod) = (rig.pod().await?, rig.pod_of(pod("stopped")).await?);
        let (running, created) = (web.launch(&idle("running")).await?, web.create(&idle("created")).await?);
        let exited = web.finish(&script("true")).await?.id;
        rig.stop(&idle_pod.id).await?;
        let mut again = plugin.hold("Synchronize");
        rig.belay.crash().await?;
        again.reached().await?;
        again.open();
        assert_eq!(plugin.beliefs().running, [&web.id, &idle_pod.id, &running, &created].map(String::clone).into());
        let told = plugin.latest::<SynchronizeRequest>("Synchronize")?.containers;
        let pid = told.iter().find(|container| container.id == running).context("it is left out")?.pid;
        assert_eq!(pid, processes_of(&running)[0].pid);
        rig.sweep().await?;
        assert_eq!(
            (plugin.heard_of(&web.id), plugin.heard_of(&running)),
            (POD.map(Into::into).into(), CONTAINER.map(Into::into).into())
        );
        assert_eq!(plugin.heard_of(&exited).last().map(String::as_str), Some("RemoveContainer"));
        plugin.knows_of_nothing().await
    })
}

#[test]
fn more_pods_than_fit_in_one_message_are_told_in_several() {
    on_node(async |node| {
        let belay = crate::patient(node).start().await?;
        let mut ids = std::collections::BTreeSet::new();
        for index in 0..20 {
            ids.insert(
                belay.run(&pod(&format!("pod-{index}")).host_network().annotation("a", &"x".repeat(250 << 10))).await?,
            );
        }
        let plugin = plugin("10-a").start().await?;
        assert_eq!((plugin.events_at("Synchronize").len(), plugin.beliefs().running), (2, ids));
        belay.sweep().await?;
        plugin.knows_of_nothing().await
    })
}
