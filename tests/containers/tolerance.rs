//! Odd requests that the API server accepts and containerd runs.

use belay_lab::api::{Capability, Device, KeyValue, MountPropagation};
use belay_lab::prelude::*;
use belay_lab::request::owned;

use crate::rig::{Rig, idle, in_user_namespace, script, user_namespace_ids};

with_each_runtime!(
    a_variable_that_is_not_utf8_arrives_with_replacement_characters,
    an_unknown_capability_is_ignored_in_add_and_refused_in_drop,
    the_pods_shared_memory_survives_the_nodes_dev,
    odd_devices_signals_and_mounts_run,
    a_mount_goes_where_the_images_links_lead,
    a_pod_with_the_first_releases_directory_takes_new_containers,
);

async fn a_variable_that_is_not_utf8_arrives_with_replacement_characters(rig: &mut Rig<'_>) -> Result<()> {
    let config = script("echo $A $B").with(|config| {
        config.envs.push(KeyValue { key: "A".into(), value: b"a\xe9\xffz".into() });
        config.envs.push(KeyValue { key: "B".into(), value: b"hunter2\xe2\x82".into() });
    });
    assert_eq!(rig.pod().await?.output(&config).await?, "a\u{fffd}\u{fffd}z hunter2\u{fffd}\u{fffd}");
    let log = rig.belay.log();
    assert!(log.contains("not UTF-8") && !log.contains("hunter2"), "{log}");
    Ok(())
}

async fn an_unknown_capability_is_ignored_in_add_and_refused_in_drop(rig: &mut Rig<'_>) -> Result<()> {
    let config = |add: &[&str], drop: &[&str]| {
        let wanted = Capability { add_capabilities: owned(add), drop_capabilities: owned(drop), ..Default::default() };
        script("grep CapEff /proc/self/status").with(|config| config.security().capabilities = Some(wanted))
    };
    let pod = rig.pod().await?;
    assert_eq!(pod.output(&config(&["SYS_CHOWN", "", "KILL"], &["ALL"])).await?, "CapEff:\t0000000000000020");
    assert!(rig.belay.log().lines().any(|line| line.contains("WARN") && line.contains("SYS_CHOWN")));
    pod.create(&config(&[], &["SYS_CHOWN"])).await.refused(Code::InvalidArgument, &["SYS_CHOWN"]).map(drop)
}

async fn the_pods_shared_memory_survives_the_nodes_dev(rig: &mut Rig<'_>) -> Result<()> {
    std::fs::write("/dev/shm/nodes", "")?;
    let pod = rig.pod_of(pod("web").host_network().with(|pod| pod.security().privileged = true)).await?;
    pod.output(&script("touch /dev/shm/pods")).await?;
    let config = |path, propagation| {
        script("ls /dev/shm").mount("/dev", path).with(|config| {
            config.security().privileged = true;
            config.mounts[0].set_propagation(propagation);
        })
    };
    assert_eq!(pod.output(&config("/dev", MountPropagation::PropagationPrivate)).await?, "pods");
    assert_eq!(pod.output(&config("/dev/", MountPropagation::PropagationHostToContainer)).await?, "pods");
    // Here the pod's would propagate, and cover the node's.
    assert_eq!(pod.output(&config("/dev", MountPropagation::PropagationBidirectional)).await?, "nodes");
    assert_eq!(sh("ls /dev/shm").await?, "nodes");
    Ok(())
}

async fn odd_devices_signals_and_mounts_run(rig: &mut Rig<'_>) -> Result<()> {
    let misspelt = rig.install("misspelt", &Image::busybox()?.set("StopSignal", "SIGNOPE")).await?;
    let dir = rig.volume("mkdir empty; mknod device b 240 0").await?;
    let mapped = rig.pod_of(in_user_namespace(pod("mapped"))).await?;
    let pod = rig.pod().await?;
    let device = |name: &str, container_path: &str| Device {
        host_path: dir.join(name).display().to_string(),
        container_path: container_path.into(),
        permissions: "r".into(),
    };
    let devices = vec![device("empty", "/dev/none"), device("device", ""), device("device", "dev/relative")];
    let probe = script(&format!("test -b {}/device; test -b /dev/relative", dir.display()));
    pod.output(&probe.with(|config| config.devices = devices)).await?;

    let id = pod.launch(&container("app", &misspelt)).await?;
    assert_eq!(rig.container_status(&id).await?.stop_signal(), api::Signal::Sigterm);

    let both_ways = idle("app").shell("stat -c %u /data").mount(dir.join("empty"), "/data").with(|config| {
        config.mounts[0].set_propagation(MountPropagation::PropagationBidirectional);
        config.mounts[0].uid_mappings = user_namespace_ids();
        config.mounts[0].gid_mappings = user_namespace_ids();
    });
    assert_eq!(mapped.output(&both_ways).await?, "0");
    Ok(())
}

async fn a_mount_goes_where_the_images_links_lead(rig: &mut Rig<'_>) -> Result<()> {
    let links = Layer::of([
        Entry::symlink("etc/hostname", "../run/systemd/absent"),
        Entry::symlink("dev/shm", "/run/shm"),
        Entry::symlink("data/hidden", "/proc"),
    ]);
    let image = rig.install("app", &Image::busybox()?.layer(links)).await?;
    let dir = rig.volume("mkdir outer inner; echo inner > inner/a").await?;
    let config = container("app", &image)
        .shell("echo $(cat /etc/hostname /data/hidden/a) $(stat -c %a /dev/shm)")
        .mount(dir.join("outer"), "/data")
        .mount(dir.join("inner"), "/data/hidden");
    assert_eq!(rig.pod_of(pod("web")).await?.output(&config).await?, "web inner 1777");
    Ok(())
}

async fn a_pod_with_the_first_releases_directory_takes_new_containers(rig: &mut Rig<'_>) -> Result<()> {
    let mut pods = Vec::new();
    for (config, root) in [(pod("plain"), 0), (in_user_namespace(pod("mapped")), 100_000)] {
        let pod = rig.pod_of(config).await?;
        // That release kept the shared files in the directory itself, which belonged to the pod's root.
        let dir = rig.belay.state.join("pods").join(&pod.id);
        let files = "cp -p --remove-destination etc/* .; umount etc; rmdir etc";
        sh(format!("cd {}; {files}; chown {root}:{root} .; chmod 700 .", dir.display())).await?;
        pods.push(pod);
    }
    rig.belay.terminate().await?;
    rig.belay.start().await?;
    for pod in pods {
        let config = script("cat /etc/hostname").with(|config| config.security().readonly_rootfs = true);
        assert_eq!(pod.output(&config).await?, pod.config.hostname);
    }
    Ok(())
}

#[test]
fn a_pods_odd_dns_options_and_unused_network_settings_are_accepted() {
    crate::rig::test("crun", false, async |rig| {
        let odd = pod("odd").dns(&[], &[], &["ndots:2 timeout:1", "attempts:3\n"]);
        let odd = odd.port(0, 80).with(|pod| pod.port_mappings[0].host_ip = "localhost".into());
        let seen = rig.pod_of(odd).await?.output(&script("cat /etc/resolv.conf")).await?;
        assert_eq!(seen, "options ndots:2 timeout:1 attempts:3");
        let on_host = pod("host").host_network().annotation("kubernetes.io/ingress-bandwidth", "fast");
        rig.run(&on_host.port(80, 80).with(|pod| pod.port_mappings[0].host_ip = "localhost".into())).await?;
        Ok(())
    });
}
