//! Faults that other runtimes have had. docs/development/advisories.md names those behind each test.

use std::os::unix::fs::MetadataExt;

use belay_lab::api::NamespaceMode;
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;

use crate::boundary::{assert_untouched, canary_directory};
use crate::rig::{Rig, idle, in_user_namespace, monitor_of, script, spec_of};

with_each_runtime!(
    no_descriptor_of_the_nodes_reaches_a_container,
    a_link_in_a_shared_volume_leads_no_mount_to_the_node,
    a_container_is_confined_whatever_its_pod_and_image_say,
);
with_each_runtime!(gated: no_program_of_the_nodes_can_be_written_through_proc);

async fn no_descriptor_of_the_nodes_reaches_a_container(rig: &mut Rig<'_>) -> Result<()> {
    let node = canary_directory(rig).await?;
    let pod = rig.pod().await?;
    // The last is the directory that `ls` is reading.
    let list = ["ls", "/proc/self/fd"];
    assert_eq!(pod.output(&idle("app").command(&list)).await?, "0\n1\n2\n3");
    assert_eq!(rig.exec_sync(&pod.launch(&idle("app")).await?, &list, 0).await?.stdout, b"0\n1\n2\n3\n");

    let climb = format!("test ! -e {}{}/canary", "../".repeat(12), node.display());
    for descriptor in 3..12 {
        let config = script(&climb).with(|config| config.working_dir = format!("/proc/self/fd/{descriptor}"));
        let id = pod.create(&config).await?;
        if rig.start_container(&id).await.is_ok() {
            assert_eq!(rig.exited(&id).await?.exit_code, 0, "descriptor {descriptor} leads to the node");
        }
        rig.remove_container(&id).await?;
    }
    Ok(())
}

async fn a_link_in_a_shared_volume_leads_no_mount_to_the_node(rig: &mut Rig<'_>) -> Result<()> {
    let node = canary_directory(rig).await?;
    let image = rig.install("app", &Image::busybox()?.set("Volumes", json!({"/shared/link/made": {}}))).await?;
    let shared = rig.node.dir.join("shared");
    let pod = rig.pod().await?;
    let probe = "touch /shared/link/made/x; test ! -e /shared/link/canary";
    let nested = idle("nested").shell(probe).mount(rig.node.dir.join("inner"), "/shared/link/made");
    let declared = container("declared", &image).shell(probe).mount(&shared, "/shared");
    let ids = [pod.create(&nested.mount(&shared, "/shared")).await?, pod.create(&declared).await?];
    pod.output(&script(&format!("ln -s {} /shared/link", node.display())).mount(&shared, "/shared")).await?;
    for id in ids {
        match rig.start_container(&id).await {
            Ok(()) => assert_eq!(rig.exited(&id).await?.exit_code, 0),
            // crun makes no mount point behind a link that leads nowhere in the container.
            refusal => drop(refusal.failed(&["crun", "shared/link"])?),
        }
    }
    // Where belay sees the link, it leaves the image's volume out.
    pod.output(&container("later", &image).shell(probe).mount(&shared, "/shared")).await?;
    assert_untouched(&node).await
}

async fn a_container_is_confined_whatever_its_pod_and_image_say(rig: &mut Rig<'_>) -> Result<()> {
    let marker = "org.systemd.property.Marker";
    let image = Image::busybox()?.set("Labels", json!({marker: "x"})).set("Env", json!(["FROM_IMAGE=1", "NO_VALUE"]));
    let image = rig.install("app", &image).await?;
    for config in [pod("plain"), in_user_namespace(pod("mapped"))] {
        let pod = rig.pod_of(config.annotation(marker, "x")).await?;
        let first = container("first", &image).env("SECRET", "x").env("HOME", "/\nintruder:x:0:0::/:/bin/sh");
        let first = first.with(|config| drop(config.annotations.insert(marker.into(), "x".into())));
        let (first, second) = (pod.launch(&first).await?, pod.launch(&container("second", &image)).await?);
        assert!(!spec_of(&rig.belay, &first)?.to_string().contains(marker));
        assert_eq!(rig.shell_in(&first, "wc -l < /etc/passwd").await?, "3");
        let probe = "echo $FROM_IMAGE ${SECRET-unset} $(grep CapInh /proc/self/status)
            awk '$3 ~ /^cgroup/ { print substr($4, 1, 2) }' /proc/mounts | sort -u";
        assert_eq!(rig.shell_in(&second, probe).await?, "1 unset CapInh: 0000000000000000\nro");

        let parent = &pod.config.linux.as_ref().context("a cgroup parent")?.cgroup_parent;
        let monitor = belay_lab::process::Process::read(monitor_of(&first)?).context("a monitor")?;
        assert!(processes_of(&first)[0].cgroups().contains(&format!("{parent}/")));
        assert!(!monitor.cgroups().contains(parent), "the pod's memory limit could kill its monitor");
    }
    Ok(())
}

async fn no_program_of_the_nodes_can_be_written_through_proc(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod_of(pod("web").host_network().with(|pod| pod.namespaces().set_pid(NamespaceMode::Pod))).await?;
    let id = pod.create(&idle("app")).await?;
    let mut gate = rig.node.oci.hold("start:before");
    let start = rig.start_container(&id);
    gate.reached().await?;
    // Until the start, the container's first process still runs the OCI runtime's code.
    let init = belay_lab::process::Process::all().into_iter().find(|process| process.name == "belay-init");
    for process in [processes_of(&id).first().context("the runtime's process")?, &init.context("the pod's init")?] {
        let program = std::fs::File::open(format!("/proc/{}/exe", process.pid))?;
        let is_read_only = rustix::fs::fstatvfs(&program)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
        let is_sealed =
            rustix::fs::fcntl_get_seals(&program).is_ok_and(|seals| seals.contains(rustix::fs::SealFlags::WRITE));
        assert!(is_read_only || is_sealed, "{process:?} runs from inode {}", program.metadata()?.ino());
    }
    gate.open();
    Ok(start.await?)
}

#[test]
fn an_images_user_never_becomes_root_by_overflow_and_its_groups_are_bounded() {
    crate::rig::test("crun", false, async |rig| {
        let mut cases = Vec::new();
        for user in ["4294967296", "4294967295", "99999999999999999999", "wide"] {
            let passwd = format!("{user}:x:{}:0::/:/bin/sh\n", if user == "wide" { "4294967296" } else { "0" });
            let image = Image::busybox()?.layer(Layer::default().file("etc/passwd", passwd)).set("User", user);
            cases.push((rig.install(user, &image).await?, "valid user"));
        }
        let groups: String = (1..70_000).map(|id| format!("g:x:{id}:root\n")).collect();
        for (name, contents, cause) in [("many", groups, "65536"), ("large", "#".repeat(17 << 20), "limit")] {
            let image = Image::busybox()?.layer(Layer::default().file("etc/group", contents));
            cases.push((rig.install(name, &image).await?, cause));
        }
        let pod = rig.pod().await?;
        for (image, cause) in cases {
            pod.create(&container("app", &image)).await.refused(Code::InvalidArgument, &[cause]).context(image)?;
        }
        Ok(())
    });
}

#[test]
fn a_requests_text_is_never_read_as_a_path_or_a_second_setting() {
    crate::rig::test("runc", false, async |rig| {
        let packed = pod("packed").sysctl("kernel.shm_rmid_forced", "1+kernel.domainname=set");
        rig.run(&packed).await.refused(Code::InvalidArgument, &["shm_rmid_forced"])?;
        let pod = rig.pod().await?;
        let cases = [
            (idle("app").with(|config| config.log_path = "../../escaped.log".into()), "log_path"),
            (idle("app").mount(&rig.node.dir, "/a\0b"), "NUL"),
            (idle("app").mount(&rig.node.dir, &"/a".repeat(40_000)), "longer"),
        ];
        for (config, cause) in cases {
            pod.create(&config).await.refused(Code::InvalidArgument, &[cause])?;
        }
        Ok(())
    });
}

#[test]
fn another_user_or_a_host_network_pod_reaches_nothing_of_belays() {
    crate::rig::test("crun", false, async |rig| {
        let image = rig.install("app", &Image::busybox()?.set("Volumes", json!({"/etc": {}}))).await?;
        let pod = rig.pod().await?;
        let id = pod.launch(&container("app", &image)).await?;
        // Any process in the node's network namespace can connect to an abstract socket.
        let sockets = rig.shell_in(&id, "cat /proc/net/unix").await?;
        assert!(sockets.contains("belay.sock") && !sockets.contains('@'), "{sockets}");

        // Ids are no secret, so each file is tried by its name.
        let root = rig.belay.root.display();
        let state = rig.belay.state.display();
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups find -files0-from - -maxdepth 0";
        let reachable = |test: &str| {
            sh(format!("find {root} {state} /etc/passwd ! -type l -print0 | {as_nobody} {test} 2>/dev/null || true"))
        };
        assert_eq!(reachable("-writable -o -readable ! -type d").await?, "/etc/passwd");
        Ok(())
    });
}
