//! Each fault gets an error that names its cause, and leaves nothing.

use belay_lab::api::{CdiDevice, ContainerConfig, Device, Int64Value, NamespaceMode, NamespaceOption};
use belay_lab::prelude::*;

use crate::rig::{Rig, idle};

with_each_runtime!(
    a_config_that_cannot_work_is_refused_with_its_cause,
    a_command_that_cannot_start_is_a_start_error_that_names_it,
    an_images_user_files_cannot_lead_to_the_host_or_hang_a_create,
);

async fn a_config_that_cannot_work_is_refused_with_its_cause(rig: &mut Rig<'_>) -> Result<()> {
    let bare = rig.install("bare", &Image::of([])).await?;
    let stranger = rig.install("stranger", &Image::busybox()?.set("User", "root:ghosts")).await?;
    let pod = rig.pod().await?;
    let before = rig.belay.census().await?;
    let with = |change: fn(&mut ContainerConfig)| idle("app").with(change);
    let device = |path: &str| {
        let device = Device { host_path: path.into(), container_path: "/dev/x".into(), permissions: "r".into() };
        idle("app").with(|config| config.devices.push(device))
    };
    let absent_target =
        NamespaceOption { pid: NamespaceMode::Target.into(), target_id: "f00d".into(), ..Default::default() };
    let cases = [
        (container("app", "lab.test/absent"), "lab.test/absent"),
        (container("app", &bare), "command"),
        (container("app", &stranger), "ghosts"),
        (with(|config| config.metadata = None), "metadata"),
        (with(|config| config.image = None), "image"),
        (with(|config| config.security().run_as_username = "ghost".into()), "ghost"),
        (with(|config| config.security().run_as_user = Some(Int64Value { value: -1 })), "-1"),
        (with(|config| config.security().run_as_user = Some(Int64Value { value: 1 << 32 })), "4294967296"),
        (with(|config| config.security().run_as_group = Some(Int64Value { value: 5 })), "group"),
        (with(|config| config.cdi_devices.push(CdiDevice { name: "vendor.test/gpu=0".into() })), "CDI"),
        (idle("app").with(|config| config.security().namespace_options = Some(absent_target)), "f00d"),
        (idle("app").env("A", "nul\0byte"), "NUL"),
        (idle("app").command(&["echo", "nul\0byte"]), "NUL"),
        (device("/dev/absent"), "/dev/absent"),
        (device("/etc/passwd"), "/etc/passwd"),
    ];
    for (config, cause) in cases {
        pod.create(&config).await.failed(&[cause])?;
    }
    rig.create_container("f00d", &pod.config, &idle("app")).await.refused(Code::NotFound, &["f00d"])?;
    assert_eq!(rig.list_containers().await?, []);
    eventually(async || rig.belay.census().await?.matches(&before)).await
}

async fn a_command_that_cannot_start_is_a_start_error_that_names_it(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    for command in ["no-such-program", "/etc/group"] {
        let id = pod.create(&idle("app").command(&[command])).await?;
        rig.start_container(&id).await.failed(&[command])?;
        let status = rig.container_status(&id).await?;
        assert_eq!(
            (status.state(), status.exit_code, &*status.reason),
            (api::ContainerState::ContainerExited, 128, "StartError")
        );
        assert!(status.message.contains(command), "{}", status.message);
        assert!([1, status.created_at, status.started_at, status.finished_at].is_sorted(), "{status:?}");
        rig.belay.crash().await?;
        assert_eq!(rig.container_status(&id).await?, status);
        rig.remove_container(&id).await?;
    }
    Ok(())
}

async fn an_images_user_files_cannot_lead_to_the_host_or_hang_a_create(rig: &mut Rig<'_>) -> Result<()> {
    let host = rig.volume("echo 'hostuser:x:77:77::/:/bin/sh' > passwd").await?;
    let busybox = Image::busybox()?.set("User", "hostuser");
    let passwd = |entry| busybox.clone().layer(Layer::of([entry]));
    let linked =
        rig.install("linked", &passwd(Entry::symlink("etc/passwd", &format!("{}/passwd", host.display())))).await?;
    let fifo = rig.install("fifo", &passwd(Entry::new(belay_lab::image::EntryType::Fifo, "etc/passwd"))).await?;
    let store = Layer::default().file("store/passwd", "# comment\n\nbroken\nhostuser:x:78:79::/:/bin/sh");
    let inside = rig.install("inside", &passwd(Entry::symlink("etc/passwd", "/store/passwd")).layer(store)).await?;
    let pod = rig.pod().await?;
    pod.create(&container("app", &linked)).await.failed(&["hostuser"])?;
    pod.create(&container("app", &fifo)).await.failed(&["passwd"])?;
    let config = container("app", &inside).shell("id -u; id -g");
    assert_eq!(pod.output(&config).await?, "78\n79");
    Ok(())
}
