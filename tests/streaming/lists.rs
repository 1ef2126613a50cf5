//! The calls that CRI 1.36 added.

use belay_lab::prelude::*;
use belay_lab::rig::{Pod, idle};
use futures_util::TryStreamExt;

use crate::fixture::*;

/// `streamed!(client.call(Request) => items)`: the items of all its messages.
macro_rules! streamed {
    ($client:expr, $call:ident($request:expr) => $items:ident) => {{
        let messages: Vec<_> = $client.$call($request).await?.into_inner().try_collect().await?;
        messages.into_iter().flat_map(|message| message.$items).collect::<Vec<_>>()
    }};
}

#[test]
fn a_node_with_more_records_than_one_reply_holds_can_be_cleaned_up() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let ballast = "x".repeat(1 << 20);
        let (mut pods, mut containers) = (Vec::new(), Vec::new());
        for index in 0..17 {
            let plain = pod(&format!("web-{index}")).host_network();
            let id = belay.run(&plain.clone().annotation("ballast", &ballast)).await?;
            let main =
                container("main", &image).with(|main| drop(main.annotations.insert("b".into(), ballast.clone())));
            containers.push(belay.create_container(&id, &plain, &main).await?);
            pods.push(id);
        }
        belay.list().await.map(drop).failed(&["16777216"])?;
        belay.list_containers().await.map(drop).failed(&["16777216"])?;

        let sorted = |ids: Vec<String>| std::collections::BinaryHeap::from(ids).into_sorted_vec();
        let listed =
            streamed!(belay.runtime(), stream_containers(api::StreamContainersRequest::default()) => containers);
        assert_eq!(sorted(listed.into_iter().map(|container| container.id).collect()), sorted(containers));
        let listed = streamed!(belay.runtime(), stream_pod_sandboxes(api::StreamPodSandboxesRequest::default()) => pod_sandboxes);
        assert!(listed.iter().all(|sandbox| sandbox.annotations["ballast"] == ballast));
        assert_eq!(sorted(listed.iter().map(|sandbox| sandbox.id.clone()).collect()), sorted(pods));
        for sandbox in listed {
            belay.remove(&sandbox.id).await?;
        }
        belay.clean().await
    });
}

#[test]
fn each_streamed_list_honours_its_filter() {
    with_pod(async |fixture| {
        let Fixture { belay, container: id, pod: Pod { id: pod_id, .. } } = fixture;
        let other = belay.run(&pod("db")).await?;
        belay.launch(&other, &pod("db"), &idle("main")).await?;

        let filter = Some(api::PodSandboxFilter { id: pod_id.clone(), ..Default::default() });
        let pods = streamed!(belay.runtime(), stream_pod_sandboxes(api::StreamPodSandboxesRequest { filter }) => pod_sandboxes);
        assert!(matches!(&pods[..], [only] if only.id == *pod_id), "{pods:?}");

        let filter = Some(api::ContainerFilter { pod_sandbox_id: pod_id.clone(), ..Default::default() });
        let containers =
            streamed!(belay.runtime(), stream_containers(api::StreamContainersRequest { filter }) => containers);
        assert!(matches!(&containers[..], [only] if only.id == *id), "{containers:?}");

        let filter = Some(api::ContainerStatsFilter { id: id.clone(), ..Default::default() });
        let stats = streamed!(belay.runtime(), stream_container_stats(api::StreamContainerStatsRequest { filter }) => container_stats);
        assert!(matches!(&stats[..], [only] if only.attributes.as_ref().unwrap().id == *id), "{stats:?}");

        let filter = Some(api::PodSandboxStatsFilter { id: other.clone(), ..Default::default() });
        let stats = streamed!(belay.runtime(), stream_pod_sandbox_stats(api::StreamPodSandboxStatsRequest { filter }) => pod_sandbox_stats);
        assert!(matches!(&stats[..], [only] if only.attributes.as_ref().unwrap().id == other), "{stats:?}");

        let images = streamed!(belay.images(), stream_images(api::StreamImagesRequest::default()) => images);
        assert!(images.len() == 1 && images == belay.list_images().await?);
        let filter = Some(api::ImageFilter { image: Some(belay_lab::request::image_spec("absent")) });
        assert_eq!(streamed!(belay.images(), stream_images(api::StreamImagesRequest { filter }) => images), []);
        Ok(())
    });
}

#[test]
fn a_pods_new_resources_are_acknowledged() {
    with_pod(async |pod| {
        let update = async |id: &str| {
            let resources = Some(api::LinuxContainerResources { memory_limit_in_bytes: 1 << 30, ..Default::default() });
            let request =
                api::UpdatePodSandboxResourcesRequest { pod_sandbox_id: id.into(), resources, overhead: None };
            pod.belay.runtime().update_pod_sandbox_resources(request).await
        };
        update(&pod.pod.id).await?;
        update("nobody").await.refused(Code::NotFound, &["nobody"]).map(drop)
    });
}
