//! Plugins' updates of containers that exist.

use belay_lab::api::LinuxContainerResources;
use belay_lab::nri::api::*;
use belay_lab::nri::plugin;
use belay_lab::prelude::*;
use belay_lab::rig::idle;

use crate::{shares, shares_of, start, update};

fn updating(container: &str, to: u64) -> ContainerUpdates {
    ContainerUpdates { updates: vec![update(container, shares(to))], evictions: Vec::new() }
}

#[test]
fn each_way_to_update_a_container_is_a_resize_that_outlives_the_daemon() {
    on_node(async |node| {
        let mut rig = start(node).await?;
        let web = rig.pod().await?;
        let id = web.launch(&idle("app")).await?;
        let plugin = plugin("10-a").spawn();
        plugin.answer("Synchronize", SynchronizeResponse { updates: updating(&id, 10).updates, more: false });
        eventually(async || (shares_of(&rig, &id).await? == 10).then_some(()).context("Synchronize's is not applied"))
            .await?;

        assert_eq!(plugin.update(vec![update(&id, shares(20)), update("absent", shares(20))]).await?, ["absent"]);
        assert_eq!(shares_of(&rig, &id).await?, 20);

        plugin.answer(
            "CreateContainer",
            CreateContainerResponse { updates: updating(&id, 30).updates, ..Default::default() },
        );
        let other = web.launch(&idle("other")).await?;
        assert_eq!(shares_of(&rig, &id).await?, 30);

        plugin.answer("StopContainer", updating(&id, 40));
        rig.stop_container(&other, 0).await?;
        assert_eq!(shares_of(&rig, &id).await?, 40);

        plugin.answer("UpdateContainer", updating(&id, 50));
        rig.resize(&id, LinuxContainerResources { cpu_shares: 5, ..Default::default() }).await?;
        let asked = plugin.latest::<EventRequest>("UpdateContainer")?.resources.and_then(|all| all.cpu?.shares);
        assert_eq!(
            (asked, plugin.heard_of(&id)),
            (Some(5), vec!["UpdateContainer".into(), "PostUpdateContainer".into()])
        );

        let _refusal = plugin.script("UpdateContainer", "the pool is full");
        rig.resize(&id, LinuxContainerResources { cpu_shares: 6, ..Default::default() })
            .await
            .failed(&["the pool is full"])?;
        rig.belay.crash().await?;
        assert_eq!(shares_of(&rig, &id).await?, 50);
        rig.belay.sweep_clean().await
    })
}

#[test]
fn a_plugin_may_update_a_container_while_it_holds_an_event_of_another() {
    on_node(async |node| {
        let (rig, plugin) = (start(node).await?, plugin("10-a").start().await?);
        let web = rig.pod().await?;
        let id = web.launch(&idle("app")).await?;
        let mut held = plugin.hold("CreateContainer");
        let create = web.create(&idle("other"));
        held.reached().await?;
        assert_eq!(plugin.update(vec![update(&id, shares(20))]).await?, [""; 0]);
        held.open();
        create.await?;
        assert_eq!(shares_of(&rig, &id).await?, 20);
        Ok(())
    })
}
