//! The pod's parent cgroup is kubelet's, unless belay had to make it.

use belay_lab::cgroup;
use belay_lab::prelude::*;

use crate::{hang, listed};

on_each_layout!(a_missing_parent_is_made_and_goes_with_the_last_sandbox);
async fn a_missing_parent_is_made_and_goes_with_the_last_sandbox(node: &Node) -> Result<()> {
    let mut belay = node.belay().await?;
    let parent = cgroup::parent("shared");
    let first = belay.run(&pod("first").host_network().cgroup_parent(&parent)).await?;
    let second = belay.run(&pod("second").host_network().cgroup_parent(&parent)).await?;
    belay.remove(&first).await?;
    assert!(!cgroup::directories(&parent).is_empty());
    belay.crash().await?;
    belay.remove(&second).await?;
    assert!(cgroup::directories(&parent).is_empty());
    belay.clean().await
}

on_each_layout!(the_callers_parent_is_left_alone);
async fn the_callers_parent_is_left_alone(node: &Node) -> Result<()> {
    cgroup::create(&cgroup::parent("web"))?;
    let belay = node.belay().await?;
    belay.run(&pod("web").host_network().shared_pid()).await?;
    belay.sweep_clean().await?;
    assert_eq!(cgroup::directories(&cgroup::parent("web")).len(), cgroup::hierarchies().len());
    Ok(())
}

on_each_layout!(a_parent_that_vanishes_aborts_the_create_and_is_not_brought_back);
async fn a_parent_that_vanishes_aborts_the_create_and_is_not_brought_back(node: &Node) -> Result<()> {
    let parent = cgroup::parent("web");
    cgroup::create(&parent)?;
    let belay = node.belay().await?;
    let hung = hang(node, &belay, &pod("web").shared_pid()).await?;
    cgroup::remove(&parent)?;
    hung.gate.open();
    hung.run.await.refused(Code::Aborted, &["shop/web", "cgroup"])?;
    assert!(listed(&belay).await?.is_empty() && cgroup::directories(&parent).is_empty());
    cgroup::create(&parent)?;
    belay.clean().await
}

#[test]
fn a_pod_needs_no_parent() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let id = belay.run(&pod("web").host_network().cgroup_parent("")).await?;
        assert!(belay.is_ready(&id).await?);
        belay.sweep_clean().await
    })
}
