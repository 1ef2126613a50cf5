//! Create, Start, Stop, Remove, List and Status.

use std::time::Instant;

use belay_lab::api::ContainerState::*;
use belay_lab::api::{ContainerFilter, ContainerStateValue, ListContainersRequest, Signal};
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;

use crate::rig::{Rig, idle, log_lines, script};

with_each_runtime!(
    the_status_tells_kubelet_all_it_needs_at_each_stage,
    the_list_honours_every_filter,
    a_stop_sends_the_chosen_signal_and_kills_after_the_grace_period,
    a_running_or_unstarted_container_can_be_removed_and_twice,
    a_stopped_pod_has_ended_its_containers_and_takes_no_more,
);

async fn the_status_tells_kubelet_all_it_needs_at_each_stage(rig: &mut Rig<'_>) -> Result<()> {
    let volume = rig.volume("true").await?;
    let pod = rig.pod().await?;
    let mut config = idle("app").shell("trap 'exit 3' TERM; echo up; sleep 999 & wait").mount(&volume, "/data");
    config.metadata.get_or_insert_default().attempt = 4;
    config.labels.insert("tier".into(), "web".into());
    config.annotations.insert("hash".into(), "\"x\"\nü".into());
    config.resources().cpu_shares = 64;
    let id = pod.create(&config).await?;

    let created = rig.container_status(&id[..13]).await?;
    let image = rig.list_images().await?.remove(0);
    assert_eq!((created.state(), created.started_at, created.finished_at), (ContainerCreated, 0, 0));
    assert_eq!((&created.metadata, &created.labels), (&config.metadata, &config.labels));
    assert_eq!((&created.annotations, &created.mounts), (&config.annotations, &config.mounts));
    assert_eq!((&created.image_id, &created.image_ref), (&image.id, &image.repo_digests[0]));
    assert_eq!(created.image.as_ref().context("an image")?.image, image.repo_tags[0]);
    assert_eq!(created.log_path, format!("{}/app.log", pod.config.log_directory));
    assert_eq!(created.resources.as_ref().and_then(|all| all.linux.as_ref()).context("resources")?.cpu_shares, 64);

    rig.start_container(&id).await?;
    log_lines(&created.log_path).context("the log is there when Start returns")?;
    eventually(async || log_lines(&created.log_path)?.pop().context("not up")).await?;
    let running = rig.container_status(&id).await?;
    assert_eq!((running.state(), running.finished_at), (ContainerRunning, 0));
    rig.belay.crash().await?;
    assert_eq!(rig.container_status(&id).await?, running);

    rig.stop_container(&id, 600).await?;
    let exited = rig.container_status(&id).await?;
    assert_eq!((exited.state(), exited.exit_code, &*exited.reason), (ContainerExited, 3, "Error"));
    assert!([1, created.created_at, running.started_at, exited.finished_at].is_sorted());
    rig.start_container(&id).await.refused(Code::FailedPrecondition, &[])?;
    rig.stop_container(&id, 0).await?;
    rig.belay.crash().await?;
    assert_eq!(rig.container_status(&id).await?, exited);
    assert_eq!(pod.finish(&script("true")).await?.reason, "Completed");
    Ok(())
}

async fn the_list_honours_every_filter(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    let db = rig.pod_of(pod("db").host_network()).await?;
    let labelled = |name| idle(name).with(|config| drop(config.labels.insert("tier".into(), "front".into())));
    let a = web.launch(&labelled("a")).await?;
    let b = web.create(&idle("b")).await?;
    let c = db.create(&labelled("c")).await?;
    let any = ContainerFilter::default;
    let front = || ContainerFilter { label_selector: [("tier".into(), "front".into())].into(), ..any() };
    let state = Some(ContainerStateValue { state: ContainerCreated.into() });
    let cases = [
        (any(), vec![&a, &b, &c]),
        (ContainerFilter { id: b[..13].into(), ..any() }, vec![&b]),
        (ContainerFilter { pod_sandbox_id: web.id[..13].into(), ..any() }, vec![&a, &b]),
        (ContainerFilter { pod_sandbox_id: "absent".into(), ..any() }, vec![]),
        (ContainerFilter { state, ..any() }, vec![&b, &c]),
        (front(), vec![&a, &c]),
        (ContainerFilter { state, ..front() }, vec![&c]),
    ];
    for (filter, expected) in cases {
        let request = ListContainersRequest { filter: Some(filter.clone()) };
        let mut listed = rig.runtime().list_containers(request).await?.into_inner().containers;
        listed.sort_by_key(|container| container.created_at);
        assert_eq!(listed.iter().map(|container| &container.id).collect::<Vec<_>>(), expected, "{filter:?}");
    }
    Ok(())
}

async fn a_stop_sends_the_chosen_signal_and_kills_after_the_grace_period(rig: &mut Rig<'_>) -> Result<()> {
    let image = rig.install("app", &Image::busybox()?.set("StopSignal", "SIGUSR1")).await?;
    let pod = rig.pod().await?;
    let traps = "trap 'exit 10' USR1; trap 'exit 12' USR2; trap 'exit 15' TERM; echo up; sleep 999 & wait";
    let chosen = container("chosen", &image).with(|config| config.set_stop_signal(Signal::Sigusr2));
    for (config, code) in [(idle("usual"), 15), (container("images", &image), 10), (chosen, 12)] {
        let id = pod.launch_until_ready(&config.shell(traps)).await?;
        rig.stop_container(&id, 600).await?;
        assert_eq!(rig.container_status(&id).await?.exit_code, code);
    }

    let deaf = |name| idle(name).shell("trap 'echo heard' TERM; echo up; while :; do sleep 999 & wait; done");
    let id = pod.launch_until_ready(&deaf("deaf")).await?;
    let asked = Instant::now();
    rig.stop_container(&id, 1).await?;
    assert!(asked.elapsed() >= Duration::from_secs(1));
    assert_eq!(rig.container_status(&id).await?.exit_code, 137);

    // A caller's going does not cut the grace period short, but a second stop may.
    let id = pod.launch_until_ready(&deaf("patient")).await?;
    let stop = rig.stop_container(&id, 600);
    let log = rig.container_status(&id).await?.log_path;
    eventually(async || log_lines(&log)?.into_iter().find(|line| line.text == "heard").context("no signal")).await?;
    stop.cancel();
    assert_eq!(rig.shell_in(&id, "echo alive").await?, "alive");
    rig.stop_container(&id, 0).await?;
    assert_eq!(rig.container_status(&id).await?.exit_code, 137);
    Ok(())
}

async fn a_running_or_unstarted_container_can_be_removed_and_twice(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    for id in [pod.launch(&idle("running")).await?, pod.create(&idle("created")).await?] {
        for _ in 0..2 {
            rig.remove_container(&id).await?;
            assert!(processes_of(&id).is_empty());
            rig.container_status(&id).await.refused(Code::NotFound, &[&id[..12]])?;
            rig.start_container(&id).await.refused(Code::NotFound, &[])?;
            rig.stop_container(&id, 0).await?;
        }
    }
    pod.launch(&idle("running")).await.map(drop).context("the name is free again")
}

async fn a_stopped_pod_has_ended_its_containers_and_takes_no_more(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let running = pod.launch(&idle("running")).await?;
    let created = pod.create(&idle("created")).await?;
    rig.stop(&pod.id).await?;
    assert!(processes_of(&running).is_empty());
    assert_eq!(rig.state(&running).await?, ContainerExited);
    rig.start_container(&created).await.refused(Code::FailedPrecondition, &[])?;
    pod.create(&idle("late")).await.refused(Code::FailedPrecondition, &["shop/web"])?;
    rig.remove(&pod.id).await?;
    assert_eq!(rig.list_containers().await?, []);
    Ok(())
}
