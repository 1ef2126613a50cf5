//! Labels, on a machine that enforces SELinux: `BELAY_VM_SELINUX=1 hack/vm-test`.

use std::path::Path;

use belay_lab::api::{ContainerConfig, SeLinuxOption};
use belay_lab::prelude::*;
use belay_lab::rig::{Rig, idle};

in_the_vm!(belay_lab::harness::on_node:
    one_pod_cannot_read_anothers_files_also_after_a_restart,
    images_and_pods_from_before_the_labels_go_on_working,
    options_override_the_labels_or_are_refused,
    system_directories_and_what_a_link_leads_to_are_never_relabelled,
    a_stop_ends_the_relabelling_of_a_large_volume,
);

const OWN_LABEL: &str = "tr -d '\\0' </proc/self/attr/current";

async fn start<'a>(node: &'a Node, oci_runtime: &str) -> Result<Rig<'a>> {
    ensure!(std::fs::read("/sys/fs/selinux/enforce")? == b"1", "SELinux is not enforcing");
    crate::start(node, oci_runtime).await
}

fn relabelling(name: &str, volume: impl AsRef<Path>) -> ContainerConfig {
    idle(name).mount(volume, "/volume").with(|config| config.mounts[0].selinux_relabel = true)
}

async fn label_of(path: impl AsRef<Path>) -> Result<String> {
    sh(format!("stat -c %C {:?}", path.as_ref())).await
}

async fn one_pod_cannot_read_anothers_files_also_after_a_restart(node: &Node) -> Result<()> {
    for runtime in ["crun", "runc"] {
        let mut rig = start(node, runtime).await?;
        let volume = node.dir.join(runtime);
        let (owner, stranger) =
            (rig.pod_of(pod("owner").host_network()).await?, rig.pod_of(pod("stranger").host_network()).await?);
        let writer = owner.launch(&relabelling("writer", &volume)).await?;
        rig.belay.shell_in(&writer, "echo secret | tee /volume/file /dev/shm/file /file; cat /etc/hostname").await?;
        let label = rig.belay.shell_in(&writer, OWN_LABEL).await?;
        let level = label.strip_prefix("system_u:system_r:container_t:s0:c").context(label.clone())?;
        assert_eq!(label_of(volume.join("file")).await?, format!("system_u:object_r:container_file_t:s0:c{level}"));

        rig.belay.crash().await?;
        let reader = idle("reader").mount(&volume, "/volume");
        let sibling = owner.launch(&reader).await?;
        assert_eq!(rig.belay.shell_in(&sibling, "cat /volume/file /dev/shm/file").await?, "secret\nsecret");
        let other = stranger.launch(&reader).await?;
        assert_ne!(rig.belay.shell_in(&other, OWN_LABEL).await?, label);
        let said = rig.belay.shell_in(&other, "id -u; cat /volume/file 2>&1 || true").await?;
        assert_eq!(said, "0\ncat: can't open '/volume/file': Permission denied");
        rig.belay.sweep_clean().await?;
        rig.belay.terminate().await?;
    }
    Ok(())
}

async fn images_and_pods_from_before_the_labels_go_on_working(node: &Node) -> Result<()> {
    let mut rig = Rig::new(node, node.launcher().oci_runtime("crun").flag("--selinux", "off").start().await?).await?;
    let old = rig.pod_of(pod("old").host_network()).await?;
    rig.belay.terminate().await?;
    rig.belay = node.launcher().oci_runtime("crun").start().await?;
    let new = rig.pod_of(pod("new").host_network()).await?;
    for (pod, is_confined) in [(&old, false), (&new, true)] {
        let id = pod.launch(&idle("app")).await?;
        assert_eq!(rig.belay.shell_in(&id, OWN_LABEL).await?.contains(":container_t:"), is_confined);
    }
    rig.belay.sweep().await
}

async fn options_override_the_labels_or_are_refused(node: &Node) -> Result<()> {
    let rig = start(node, "crun").await?;
    let level = |level: &str| Some(SeLinuxOption { level: level.into(), ..Default::default() });
    let web = rig
        .pod_of(pod("web").host_network().shared_pid().with(|pod| pod.security().selinux_options = level("s0:c4,c5")))
        .await?;
    let with = |name, options| idle(name).with(|config| config.security().selinux_options = options);
    let spc = Some(SeLinuxOption { r#type: "spc_t".into(), ..Default::default() });
    for (config, expected) in [
        (with("plain", None), "container_t:s0:c4,c5"),
        (with("own", level("s0:c6,c7")), "container_t:s0:c6,c7"),
        (with("super", spc), "spc_t:s0:c4,c5"),
    ] {
        let id = web.launch(&config).await?;
        assert_eq!(rig.belay.shell_in(&id, OWN_LABEL).await?, format!("system_u:system_r:{expected}"));
    }
    let init = sh("cat /proc/$(pgrep -x belay-init)/attr/current").await?;
    assert_eq!(init.trim_end_matches('\0'), "system_u:system_r:container_t:s0:c4,c5");
    for (bad, cause) in [("s0,c4,c5", "does not allow"), ("s0\",upperdir=/etc", "cannot be part of a label")] {
        let create = web.create(&with("bad", level(bad)));
        create.await.refused(Code::InvalidArgument, &["selinux_options", cause])?;
    }
    rig.belay.sweep_clean().await
}

async fn system_directories_and_what_a_link_leads_to_are_never_relabelled(node: &Node) -> Result<()> {
    let mut rig = start(node, "crun").await?;
    let (volume, alias) = (node.dir.join("volume"), node.dir.join("alias"));
    sh(format!("mkdir -p {volume:?}/sub {alias:?}; ln -s /usr {volume:?}/link")).await?;
    sh(format!("mount --bind /usr {volume:?}/sub; mount --bind /usr {alias:?}")).await?;
    rig.belay.mark_baseline().await?;
    let before = (label_of("/usr").await?, label_of("/usr/bin").await?);
    let web = rig.pod_of(pod("web").host_network()).await?;
    for directory in [Path::new("/"), "/usr/bin".as_ref(), "/var/lib".as_ref(), &volume.join("link"), &alias] {
        let create = web.create(&relabelling("bad", directory));
        create.await.refused(Code::InvalidArgument, &["system directory"])?;
    }
    web.launch(&relabelling("good", &volume)).await?;
    assert!(label_of(&volume).await?.contains("container_file_t"));
    assert_eq!((label_of("/usr").await?, label_of("/usr/bin").await?), before);
    rig.belay.sweep_clean().await
}

async fn a_stop_ends_the_relabelling_of_a_large_volume(node: &Node) -> Result<()> {
    let rig = start(node, "crun").await?;
    let volume = node.dir.join("volume");
    // A directory's files are labelled before its subdirectories.
    sh(format!("mkdir -p {volume:?}/last; cd {volume:?}; seq 50000 | xargs touch")).await?;
    let web = rig.pod_of(pod("web").host_network()).await?;
    let create = web.create(&relabelling("app", &volume));
    eventually(async || label_of(&volume).await?.contains("container_file_t").then_some(()).context("not begun"))
        .await?;
    rig.belay.stop(&web.id).await?;
    create.await.refused(Code::Aborted, &[])?;
    eventually(async || sh(format!("! grep -q host-path /proc/{}/task/*/comm", rig.belay.pid())).await).await?;
    assert!(!label_of(volume.join("last")).await?.contains("container_file_t"));
    rig.belay.sweep_clean().await
}
