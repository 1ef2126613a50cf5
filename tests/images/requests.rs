//! What callers that pull at the same time cost a registry.

use belay_lab::prelude::*;
use belay_lab::registry::{Reply, Scheme, login};
use futures_util::future::{join_all, try_join_all};

use crate::{small, start};

async fn until_joined(registry: &Registry, callers: usize) -> Result<()> {
    eventually(async || {
        let asked = registry.requests("HEAD /manifests/").into_iter();
        let asked = asked.filter(|request| request.matches("/private/") != request.header("authorization").is_empty());
        (asked.count() == callers).then_some(()).context("not all callers have proved their access")
    })
    .await
}

#[test]
fn ten_callers_fetch_one_manifest_and_each_proves_its_access() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, small(&["a"]));
        registry.ask_for_login(Scheme::Basic);
        let name = registry.push("private/app", &image);
        let stall = registry.on(&image.layers[0].digest, Fault::Stall(1));
        let pulls = [(); 10].map(|()| belay.pull_as(&name, Some(login())));
        until_joined(&registry, 9).await?;
        belay.pull(&name).await.failed(&["access refused"])?;
        drop(stall);
        try_join_all(pulls).await?;
        let served =
            registry.requests("GET /manifests/").into_iter().filter(|one| !one.header("authorization").is_empty());
        assert_eq!(served.count(), 1);
        Ok(())
    })
}

#[test]
fn callers_that_share_a_stalled_layer_fail_together() {
    on_node(async |node| {
        let belay = node.launcher().flag("--pull-stall-timeout", "3").start().await?;
        let (registry, image) = (Registry::start(node).await?, small(&["a"]));
        let name = registry.push("app", &image);
        let _stall = registry.on(&image.layers[0].digest, Fault::Stall(1));
        let pulls = [(); 10].map(|()| belay.pull(&name));
        until_joined(&registry, 9).await?;
        for outcome in join_all(pulls).await {
            outcome.failed(&["stalled"])?;
        }
        assert_eq!(registry.requests(&image.layers[0].digest).len(), 1, "a caller has waited a second time");
        Ok(())
    })
}

#[test]
fn retry_after_holds_every_pull_from_that_host() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let mut limit = registry.on_first(1, "", Fault::Reply(Reply::error(429, "slow down").header("Retry-After", 3)));
        let first = belay.pull(&registry.push("first", &small(&["a"])));
        let refused = limit.reached().await?.arrived;
        eventually(async || belay.log().contains("trying again in").then_some(()).context("it has not heard")).await?;
        tokio::try_join!(first, belay.pull(&registry.push("second", &small(&["b"]))))?;
        assert!(registry.requests("")[1].arrived - refused >= Duration::from_secs(3));
        Ok(())
    })
}
