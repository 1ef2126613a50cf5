//! Paths that an image or a container controls lead to nothing of the node's. docs/security.md lists them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belay_lab::image::EntryType;
use belay_lab::prelude::*;

use crate::logs::reopen;
use crate::rig::{Rig, idle, in_user_namespace, script, spec_of};

with_each_runtime!(
    a_link_in_shared_memory_leads_no_volume_to_the_node,
    an_images_links_make_the_runtime_touch_nothing_of_the_nodes,
    an_images_volumes_and_links_cannot_replace_the_kernels_filesystems,
    an_images_device_is_opened_by_nobody,
    an_images_device_or_fifo_at_a_mount_point_is_covered_unopened,
    a_user_namespaces_root_cannot_change_what_the_runtime_reads,
);

/// A directory of the node's, with the files `canary` and `ptmx`.
pub async fn canary_directory(rig: &mut Rig<'_>) -> Result<PathBuf> {
    rig.volume("echo alive | tee canary ptmx").await
}

pub async fn assert_untouched(directory: &Path) -> Result<()> {
    assert_eq!(sh(format!("cd {}; echo * $(cat canary ptmx)", directory.display())).await?, "canary ptmx alive alive");
    Ok(())
}

async fn a_link_in_shared_memory_leads_no_volume_to_the_node(rig: &mut Rig<'_>) -> Result<()> {
    let node = canary_directory(rig).await?;
    let directories = Layer::of(["dev/shm", "dev/shm/d", "dev/shm/d/x"].map(Entry::dir));
    let image = Image::busybox()?.layer(directories).set("Volumes", json!({"/dev/shm/d/x": {}}));
    let image = rig.install("app", &image).await?;
    let pod = rig.pod().await?;
    let search = container("app", &image)
        .shell("find / -xdev -name canary; find /dev/shm/d/x/ $NODE -name canary 2>&-; :")
        .env("NODE", &node.to_string_lossy())
        .with(|config| config.security().readonly_rootfs = true);
    let plant = script(&format!("rm -rf /dev/shm/d; mkdir /dev/shm/d; ln -s {} /dev/shm/d/x", node.display()));

    // The link appears between the create and the start, and is then there for a second create.
    let id = pod.create(&search).await?;
    pod.output(&plant).await?;
    rig.start_container(&id).await?;
    let status = rig.exited(&id).await?;
    assert_eq!((status.exit_code, std::fs::read_to_string(&status.log_path)?), (0, String::new()));
    rig.remove_container(&id).await?;
    assert_eq!(pod.output(&search).await?, "");
    assert_untouched(&node).await
}

async fn an_images_links_make_the_runtime_touch_nothing_of_the_nodes(rig: &mut Rig<'_>) -> Result<()> {
    let node = canary_directory(rig).await?;
    let target = node.to_string_lossy();
    let linked = |names: &[&str]| {
        Ok::<_, anyhow::Error>(
            Image::busybox()?.layer(Layer::of(names.iter().map(|name| Entry::symlink(name, &target)))),
        )
    };
    let upwards = format!("{}{target}", "/..".repeat(12));
    let images = [
        rig.install("dev", &linked(&["dev"])?).await?,
        rig.install("kernel", &linked(&["proc", "sys"])?).await?,
        rig.install("etc", &linked(&["etc"])?).await?,
        rig.install("volume", &linked(&["out"])?.set("Volumes", json!({"/out": {}}))).await?,
        rig.install("upwards", &Image::busybox()?.set("Volumes", json!({upwards: {}}))).await?,
        rig.install("cwd", &linked(&["out"])?.set("WorkingDir", &*format!("{target}/made"))).await?,
    ];
    let pod = rig.pod().await?;
    for image in images {
        let probe = format!("test -c /dev/null && test -d /proc/1 && test ! -e {target}/canary");
        let outcome = pod.output(&container("app", &image).shell(&probe)).await;
        assert_untouched(&node).await?;
        outcome.context(image)?;
    }
    Ok(())
}

async fn an_images_volumes_and_links_cannot_replace_the_kernels_filesystems(rig: &mut Rig<'_>) -> Result<()> {
    let fakes = Layer::of([
        Entry::file("proc/self/attr/exec", ""),
        Entry::symlink("dev/null", "/etc/passwd"),
        Entry::symlink("to-proc", "/proc"),
        Entry::symlink("to-dev", "../dev"),
        Entry::symlink("to-pts", "/dev/pts"),
        Entry::symlink("to-null", "/dev/null"),
        Entry::symlink("to-root", "/"),
    ]);
    let volumes = json!({"/proc": {}, "/to-proc/self": {}, "/dev": {}, "/dev/pts": {}, "/sys/fs/cgroup": {}});
    let image = rig.install("app", &Image::busybox()?.layer(fakes).set("Volumes", volumes)).await?;
    let dir = rig.volume("true").await?;
    let pod = rig.pod().await?;
    let config = container("app", &image).shell("echo $(stat -f -c %T /proc/self /dev /dev/pts) $(cat /etc/group)");
    let config = config.with(|config| {
        config.security().readonly_rootfs = true;
        config.security().masked_paths = vec!["/etc/group".into()];
    });
    assert_eq!(pod.output(&config).await?, "proc tmpfs devpts");
    for path in ["/to-proc", "/to-proc/sys", "/to-dev", "/to-pts", "/to-pts/0", "/to-null", "/to-root"] {
        pod.create(&config.clone().mount(&dir, path)).await.refused(Code::InvalidArgument, &[path, "link"])?;
    }
    Ok(())
}

async fn an_images_device_is_opened_by_nobody(rig: &mut Rig<'_>) -> Result<()> {
    // No driver has this number. So opening it gives "No such device or address", unless a rule forbids it first.
    let device = |path| Entry::device(EntryType::Char, path, 240, 0).mode(0o666);
    let with = |entries: Vec<Entry>| Ok::<_, anyhow::Error>(Image::busybox()?.layer(Layer::of(entries)));
    let passwd = rig.install("passwd", &with(vec![device("etc/passwd")])?).await?;
    let group = rig.install("group", &with(vec![device("node"), Entry::symlink("etc/group", "/node")])?).await?;
    let other = with(vec![device("node"), device("db/node")])?.set("Volumes", json!({"/db": {}, "/node": {}}));
    let other = rig.install("other", &other).await?;
    let pod = rig.pod().await?;
    for (image, file) in [(passwd, "/etc/passwd"), (group, "/etc/group")] {
        pod.create(&container("app", &image)).await.refused(Code::InvalidArgument, &[file, "not a regular file"])?;
    }
    let probe = "mknod /made c 240 0; cat /node /db/node /made 2>&1 | grep -c 'not permitted'";
    assert_eq!(pod.output(&container("app", &other).shell(probe)).await?, "3");
    Ok(())
}

async fn an_images_device_or_fifo_at_a_mount_point_is_covered_unopened(rig: &mut Rig<'_>) -> Result<()> {
    // Opening the device, which has no driver, would fail the start. Opening the FIFO would hang it.
    let special = Layer::of([
        Entry::device(EntryType::Char, "etc/hostname", 240, 0),
        Entry::device(EntryType::Block, "settings", 240, 0),
        Entry::new(EntryType::Fifo, "etc/resolv.conf"),
    ]);
    let image = rig.install("app", &Image::busybox()?.layer(special)).await?;
    let dir = rig.volume("echo set > settings").await?;
    let config = container("app", &image).shell("test -f /etc/resolv.conf && echo $(cat /etc/hostname /settings)");
    let config = config.mount(dir.join("settings"), "/settings");
    assert_eq!(rig.pod_of(pod("web")).await?.output(&config).await?, "web set");
    Ok(())
}

async fn a_user_namespaces_root_cannot_change_what_the_runtime_reads(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod_of(in_user_namespace(pod("web"))).await?;
    let as_pods_root = |command: &str| sh(format!("setpriv --reuid 100000 --regid 100000 --clear-groups {command}"));
    let mut reading = rig.node.failpoints.hold("container.spec:after");
    let create = pod.create(&idle("app").with(|config| config.security().readonly_rootfs = true));
    let id = reading.reached().await?.subject;
    let (bundle, pod_dir) = (rig.belay.state.join("containers").join(&id), rig.belay.state.join("pods").join(&pod.id));
    let bundle = bundle.display();
    let pod_dir = pod_dir.display();
    assert!(as_pods_root(&format!("touch {bundle}/rootfs/early")).await.is_err(), "the tree that belay reads changed");
    reading.open();
    create.await?;
    let attempts = [
        format!("ls {bundle}/rootfs/bin/sh"),
        // Hooks read it.
        format!("cat {bundle}/config.json"),
        format!("truncate --size 0 {bundle}/config.json"),
        format!("chmod 666 {bundle}/config.json"),
        format!("mv {bundle}/config.json {bundle}/moved"),
        format!("chmod 777 {bundle}"),
        format!("mv {pod_dir}/hosts {pod_dir}/moved"),
        format!("rm {}", std::fs::canonicalize(format!("{pod_dir}/hostname"))?.display()),
        format!("chmod 777 {pod_dir}"),
    ];
    let mut succeeded = Vec::new();
    for attempt in &attempts {
        if as_pods_root(attempt).await.is_ok() {
            succeeded.push(attempt);
        }
    }
    assert_eq!(succeeded, [&attempts[0], &attempts[1]]);
    rig.start_container(&id).await?;
    assert_eq!(rig.shell_in(&id, "cat /etc/hostname").await?, "web");
    Ok(())
}

#[test]
fn writing_to_the_pods_shared_files_cannot_fill_the_state_directory() {
    crate::rig::test("crun", false, async |rig| {
        let pod = rig.pod().await?;
        let fill = "dd if=/dev/zero of=/etc/hostname bs=1M count=8 2>&1 | grep -c 'No space'";
        assert_eq!(pod.output(&script(fill)).await?, "1");
        let file = rig.belay.state.join("pods").join(&pod.id).join("hostname");
        assert_ne!(file.metadata()?.dev(), rig.belay.state.metadata()?.dev());
        Ok(())
    });
}

#[test]
fn a_link_or_a_device_at_a_logs_path_is_not_opened() {
    crate::rig::test("crun", false, async |rig| {
        let node = canary_directory(rig).await?;
        let pod = rig.pod().await?;
        let id = pod.launch(&idle("rotated")).await?;
        let plant = format!(
            "cd /logs; ln -s {0}/canary link.log; ln -s {0}/made dangling.log; mknod device.log c 240 0
            ln -sf {0}/canary rotated.log",
            node.display()
        );
        pod.output(&script(&plant).mount(&pod.config.log_directory, "/logs")).await?;
        for name in ["link", "dangling", "device"] {
            pod.attempt(&idle(name).shell("echo written")).await.failed(&[name, "not a regular file"])?;
        }
        reopen(rig, &id).await.failed(&["rotated.log", "not a regular file"])?;
        assert_untouched(&node).await
    });
}

/// Only the initial cgroup namespace can change the options, so tests/systemd checks those. This checks their cause.
fn a_privileged_container_gets_the_nodes_own_cgroup_mount(runtime: &str) {
    on_layout(Layout::V2, async |node| {
        let mut belay = node.launcher().oci_runtime(runtime).start().await?;
        let image = belay.pull_busybox(node).await?;
        let pod = pod("admin").host_network().with(|pod| pod.security().privileged = true);
        let config = container("app", &image).with(|config| config.security().privileged = true);
        let id = belay.create_container(&belay.run(&pod).await?, &pod, &config).await?;
        let spec = spec_of(&belay, &id)?;
        let mounts = spec["mounts"].as_array().context("mounts")?;
        let cgroups = mounts.iter().find(|mount| mount["destination"] == "/sys/fs/cgroup").context("a cgroup mount")?;
        assert_eq!((&cgroups["type"], &cgroups["source"]), (&json!("bind"), &json!("/sys/fs/cgroup")));
        belay.start_container(&id).await?;
        belay.shell_in(&id, "cd /sys/fs/cgroup; test -d init; mkdir made; rmdir made").await?;
        belay.sweep_clean().await
    });
}

#[test]
fn crun_does_not_mount_cgroup2_anew_for_a_privileged_container_on_v2() {
    a_privileged_container_gets_the_nodes_own_cgroup_mount("crun");
}

#[test]
fn runc_does_not_mount_cgroup2_anew_for_a_privileged_container_on_v2() {
    a_privileged_container_gets_the_nodes_own_cgroup_mount("runc");
}
