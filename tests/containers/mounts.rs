//! Host paths, image volumes and devices.

use belay_lab::api::{ContainerConfig, Device, Mount, MountPropagation};
use belay_lab::census::mount_points;
use belay_lab::prelude::*;
use belay_lab::request::{image_spec, owned};

use crate::rig::{Rig, idle, in_user_namespace, script};

with_each_runtime!(
    directories_files_and_links_are_mounted_parents_first,
    read_only_stops_at_a_submount_unless_it_is_recursive,
    mount_options_restrict_a_mount_and_unknown_ones_are_refused,
    mounts_propagate_only_in_the_directions_asked_for,
    mounts_inside_a_bidirectional_one_never_reach_the_node,
    nor_do_the_pods_files_a_terminal_or_a_masked_path,
    an_image_volume_is_read_only_and_outlives_its_image,
    an_images_declared_volume_is_writable_under_a_read_only_root,
    a_device_can_be_used_only_as_permitted,
    a_busy_mount_is_neither_leaked_nor_deleted_through,
);

fn last_mount(config: ContainerConfig, change: impl FnOnce(&mut Mount)) -> ContainerConfig {
    config.with(|config| change(config.mounts.last_mut().expect("a mount")))
}

async fn directories_files_and_links_are_mounted_parents_first(rig: &mut Rig<'_>) -> Result<()> {
    let dir =
        rig.volume("mkdir outer 'in, ner:'; echo inner > 'in, ner:/a'; echo file > file; ln -s file link").await?;
    let config = script("cat /data/sub/a /etc/resolv.conf /var/run/linked; echo back > /data/written; touch /fresh/x")
        .mount(dir.join("in, ner:"), "/data/sub")
        .mount(dir.join("outer"), "/data/")
        .mount(dir.join("file"), "/etc/resolv.conf")
        .mount(dir.join("link"), "/var/run/linked")
        .mount(dir.join("absent"), "/fresh");
    assert_eq!(rig.pod().await?.output(&config).await?, "inner\nfile\nfile");
    assert_eq!(std::fs::read_to_string(dir.join("outer/written"))?, "back\n");
    assert!(dir.join("absent/x").exists());
    Ok(())
}

async fn read_only_stops_at_a_submount_unless_it_is_recursive(rig: &mut Rig<'_>) -> Result<()> {
    let dir = rig.volume("mkdir sub; mount -t tmpfs none sub").await?;
    let pod = rig.pod().await?;
    let probe = script("for dir in /data /data/sub; do touch $dir/x 2>/dev/null && echo rw || echo ro; done")
        .mount(&dir, "/data");
    let read_only = last_mount(probe.clone(), |mount| mount.readonly = true);
    let recursive = last_mount(read_only.clone(), |mount| mount.recursive_read_only = true);
    for (config, expected) in [(&probe, "rw\nrw"), (&read_only, "ro\nrw"), (&recursive, "ro\nro")] {
        assert_eq!(pod.output(config).await?, expected);
    }
    pod.create(&last_mount(recursive.clone(), |mount| mount.readonly = false))
        .await
        .refused(Code::InvalidArgument, &["recursive"])?;
    let propagating =
        last_mount(recursive, |mount| mount.set_propagation(MountPropagation::PropagationHostToContainer));
    pod.create(&propagating).await.refused(Code::InvalidArgument, &["recursive"]).map(drop)
}

async fn mount_options_restrict_a_mount_and_unknown_ones_are_refused(rig: &mut Rig<'_>) -> Result<()> {
    let features = rig.runtime().status(api::StatusRequest::default()).await?.into_inner().features;
    assert!(features.is_some_and(|features| features.mount_options));
    let dir = rig.volume("printf '#!/bin/sh\\necho ran' >program; chmod 755 program").await?;
    let probe =
        "/data/program 2>/dev/null || echo refused; grep ' /data ' /proc/mounts | grep -oE 'no(dev|exec|suid)' | xargs";
    let with =
        |options: &[&str]| last_mount(script(probe).mount(&dir, "/data"), |mount| mount.mount_options = owned(options));
    for pod in [rig.pod().await?, rig.pod_of(in_user_namespace(pod("mapped"))).await?] {
        assert!(pod.output(&with(&[])).await?.starts_with("ran"));
        assert_eq!(pod.output(&with(&["noexec", "nodev", "nosuid"])).await?, "refused\nnosuid nodev noexec");
        for option in ["rw", "noexec,rshared", ""] {
            pod.create(&with(&[option])).await.refused(Code::InvalidArgument, &["/data", "mount_options"])?;
        }
    }
    Ok(())
}

async fn mounts_propagate_only_in_the_directions_asked_for(rig: &mut Rig<'_>) -> Result<()> {
    use MountPropagation::*;
    let dir = rig.volume("mkdir down up private; mount -t tmpfs none private; mount --make-private private").await?;
    let pod = rig.pod_of(pod("web").host_network().with(|pod| pod.security().privileged = true)).await?;
    let config = |path: &std::path::Path, propagation| {
        let privileged = idle("app").with(|config| config.security().privileged = true);
        last_mount(privileged.mount(path, "/data"), |mount| mount.set_propagation(propagation))
    };
    let cases = [
        (PropagationPrivate, false, false),
        (PropagationHostToContainer, true, false),
        (PropagationBidirectional, true, true),
    ];
    for (propagation, comes_down, goes_up) in cases {
        let id = pod.launch(&config(&dir, propagation)).await?;
        sh(format!("cd {}; mount -t tmpfs none down; touch down/x", dir.display())).await?;
        let seen = rig.shell_in(&id, "mount -t tmpfs none /data/up; touch /data/up/x; ls /data/down").await?;
        assert_eq!((seen == "x", dir.join("up/x").exists()), (comes_down, goes_up), "{propagation:?}");
        rig.remove_container(&id).await?;
        sh(format!("cd {}; umount down; {}", dir.display(), if goes_up { "umount up" } else { "" })).await?;
    }
    pod.attempt(&config(&dir.join("private"), PropagationBidirectional)).await.failed(&["shared"]).map(drop)
}

fn bidirectional(config: ContainerConfig, host_path: impl AsRef<std::path::Path>, at: &str) -> ContainerConfig {
    last_mount(config.mount(host_path, at), |mount| mount.set_propagation(MountPropagation::PropagationBidirectional))
}

/// The node's mounts, less those in belay's own directory.
fn node_mounts(rig: &Rig<'_>) -> Result<Vec<std::path::PathBuf>> {
    Ok(mount_points()?.into_iter().filter(|mount| !mount.starts_with(&rig.belay.state)).collect())
}

async fn mounts_inside_a_bidirectional_one_never_reach_the_node(rig: &mut Rig<'_>) -> Result<()> {
    let linked = Image::busybox()?.layer(Layer::of([Entry::dir("run"), Entry::symlink("var/run", "/run")]));
    let image = rig.install("linked", &linked).await?;
    let dir = rig
        .volume(
            "mkdir account links; echo secret >account/token; ln -s /run/linked links/out
             mkdir -p /run/linked /run/disk /run/up /run/down /run/plugins/up; mount -t tmpfs none /run/disk; mkdir /run/disk/up",
        )
        .await?;
    let pod = rig.pod_of(pod("web").host_network().with(|pod| pod.security().privileged = true)).await?;
    let config = container("csi", &image).with(|config| config.security().privileged = true);
    let config = bidirectional(bidirectional(config, "/run", "/run"), "/run/plugins", "/run/plugins")
        .mount(dir.join("account"), "/var/run/secrets/kubernetes.io/serviceaccount")
        .mount(dir.join("account/token"), "/run/disk/token")
        .mount(dir.join("links"), "/links")
        .mount(dir.join("account"), "/links/out/account");
    let before = node_mounts(rig)?;
    for _ in 0..4 {
        let id = pod.launch(&config).await?;
        let tokens = "cd /run; cat secrets/kubernetes.io/serviceaccount/token disk/token linked/account/token";
        assert_eq!(rig.shell_in(&id, tokens).await?, "secret\nsecret\nsecret");
        assert_eq!(node_mounts(rig)?, before);
        rig.remove_container(&id).await?;
    }

    let id = pod.launch(&config).await?;
    sh("mount -t tmpfs none /run/down; touch /run/down/x").await?;
    let own = "/run/up /run/disk/up /run/plugins/up";
    rig.shell_in(&id, &format!("ls /run/down/x; for at in {own}; do mount -t tmpfs none $at; touch $at/x; done"))
        .await?;
    rig.remove(&pod.id).await?;
    sh(format!("set -e; for at in {own} /run/down; do ls $at/x; umount $at; done")).await?;
    assert_eq!(node_mounts(rig)?, before);
    Ok(())
}

async fn nor_do_the_pods_files_a_terminal_or_a_masked_path(rig: &mut Rig<'_>) -> Result<()> {
    let dir = rig.volume("mkdir -p etc/masked etc/kept; touch etc/masked/x etc/hostname /dev/console").await?;
    let pod = rig.pod_of(pod("web").with(|pod| pod.security().privileged = true)).await?;
    let before = node_mounts(rig)?;
    let etc =
        bidirectional(script("cat /etc/hostname; ls /etc/masked; ! touch /etc/kept/x 2>&-"), dir.join("etc"), "/etc");
    let etc = etc.with(|config| {
        config.security().masked_paths = vec!["/etc/masked".into(), "/etc/absent".into()];
        config.security().readonly_paths = vec!["/etc/kept".into()];
    });
    assert_eq!(pod.output(&etc).await?, "web");
    let dev = bidirectional(script("echo ended >/dev/termination-log"), "/dev", "/dev");
    let dev = dev.mount(dir.join("etc/hostname"), "/dev/termination-log");
    pod.output(&dev.with(|config| (config.tty, config.security().privileged) = (true, true))).await?;
    assert_eq!(std::fs::read_to_string(dir.join("etc/hostname"))?, "ended\n");
    assert_eq!(node_mounts(rig)?, before);
    Ok(())
}

async fn an_image_volume_is_read_only_and_outlives_its_image(rig: &mut Rig<'_>) -> Result<()> {
    let lower = Layer::default().file("models/a", "a\n").with(Entry::symlink("out", "/etc"));
    let one = rig.install("one", &Image::of([lower.clone()])).await?;
    let data = Image::of([lower, Layer::default().file("models/b", "b\n")]);
    let two = rig.install("two", &data).await?;
    let pod = rig.pod().await?;
    let with_volume = |config: ContainerConfig, image: &str, sub_path: &str| {
        last_mount(config.mount("", "/data"), |mount| {
            (mount.image, mount.image_sub_path, mount.readonly) = (Some(image_spec(image)), sub_path.into(), true);
        })
    };
    assert_eq!(pod.output(&with_volume(script("cat /data/models/*"), &one, "")).await?, "a");
    assert_eq!(
        pod.output(&with_volume(script("cat /data/*; ! touch /data/x 2>/dev/null"), &two, "models")).await?,
        "a\nb"
    );
    for (image, sub_path) in [("lab.test/absent", ""), (&two, "absent"), (&two, "../.."), (&two, "out")] {
        let refusal = pod.create(&with_volume(idle("app"), image, sub_path)).await.failed(&[sub_path])?;
        assert!(refusal.message().starts_with("ImageVolumeMountFailed"), "{refusal}");
    }

    let id = pod.launch(&with_volume(idle("app"), &two, "")).await?;
    rig.remove_image(&two).await?;
    rig.belay.crash().await?;
    rig.remove_image(&one).await?;
    assert_eq!(rig.shell_in(&id, "cat /data/models/*").await?, "a\nb");
    for image in [one, two] {
        rig.pull(&image).await?;
    }
    Ok(())
}

async fn an_images_declared_volume_is_writable_under_a_read_only_root(rig: &mut Rig<'_>) -> Result<()> {
    let seeded = Layer::of([Entry::dir("db").owner(33, 33).mode(0o700), Entry::file("db/seed", "seed\n")]);
    let image = Image::busybox()?.layer(seeded).set("Volumes", json!({"/db": {}})).set("User", "www");
    let config = container("app", &rig.install("app", &image).await?).shell("touch /db/new && cat /db/seed");
    assert_eq!(rig.pod().await?.output(&config.with(|config| config.security().readonly_rootfs = true)).await?, "seed");
    Ok(())
}

async fn a_device_can_be_used_only_as_permitted(rig: &mut Rig<'_>) -> Result<()> {
    // No driver has this number, so an open that is permitted fails too, but not with EPERM.
    let disk = rig.volume("mknod disk b 240 0").await?.join("disk").display().to_string();
    let pod = rig.pod().await?;
    let probe = "for way in '<' '>>'; do sh -c \": $way /dev/disk\" 2>&1 | grep -q 'not permitted' && echo no || echo yes; done; test -b /dev/disk";
    for (permissions, expected) in [("rw", "yes\nyes"), ("r", "yes\nno")] {
        let device =
            Device { host_path: disk.clone(), container_path: "/dev/disk".into(), permissions: permissions.into() };
        assert_eq!(pod.output(&script(probe).with(|config| config.devices.push(device))).await?, expected);
    }
    let smuggled = script(probe).mount(&disk, "/dev/disk");
    assert_eq!(pod.output(&smuggled).await?, "no\nno", "a mount alone grants no device");
    Ok(())
}

async fn a_busy_mount_is_neither_leaked_nor_deleted_through(rig: &mut Rig<'_>) -> Result<()> {
    let dir = rig.volume("echo alive > canary").await?;
    let busy = rig.pod().await?;
    let before = mount_points()?;
    let id = busy.launch(&idle("app").mount(&dir, "/data")).await?;
    let root = belay_lab::inspect::root_of(&id)?;
    let is_new = |mount: &std::path::PathBuf| !before.contains(mount) || mount.ends_with("shm");
    let mounts = mount_points()?.into_iter().filter(is_new);
    let held: Vec<_> =
        mounts.chain([root.join("bin"), root.join("data")]).map(std::fs::File::open).collect::<Result<_, _>>()?;
    rig.remove(&busy.id).await?;
    drop(held);

    let churn = (0..crate::rig::rounds(8, 50)).map(async |index| {
        let pod = rig.pod_of(pod(&format!("churn-{index}")).host_network()).await?;
        let id = pod.launch(&idle("app").mount(&dir, "/data")).await?;
        assert_eq!(rig.shell_in(&id, "cat /data/canary").await?, "alive");
        rig.remove(&pod.id).await.context("removing")
    });
    futures_util::future::try_join_all(churn).await?;
    assert_eq!(std::fs::read_to_string(dir.join("canary"))?, "alive\n");
    Ok(())
}
