//! Labels, on a machine that enforces SELinux: `BELAY_VM_SELINUX=1 hack/vm-test`.

use std::path::Path;

use belay_lab::api::{ContainerConfig, PodSandboxConfig, SeLinuxOption};
use belay_lab::prelude::*;

in_the_vm!(belay_lab::harness::on_node:
    one_pod_cannot_read_anothers_files_also_after_a_restart,
    images_and_pods_from_before_the_labels_go_on_working,
    options_override_the_labels_or_are_refused,
    system_folders_and_what_a_link_leads_to_are_never_relabelled,
    a_stop_ends_the_relabelling_of_a_large_volume,
);

const OWN_LABEL: &str = "tr -d '\\0' </proc/self/attr/current";

struct Host {
    belay: Daemon,
    image: String,
}

impl Host {
    async fn start(node: &Node, oci_runtime: &str) -> Result<Self> {
        ensure!(std::fs::read("/sys/fs/selinux/enforce")? == b"1", "SELinux is not enforcing");
        let mut belay = node.launcher().oci_runtime(oci_runtime).start().await?;
        Ok(Self { image: belay.pull_busybox(node).await?, belay })
    }

    async fn pod(&self, config: PodSandboxConfig) -> Result<(String, PodSandboxConfig)> {
        let config = config.host_network();
        Ok((self.belay.run(&config).await?, config))
    }

    async fn launch(&self, (id, pod): &(String, PodSandboxConfig), config: ContainerConfig) -> Result<String> {
        self.belay.launch(id, pod, &config).await
    }

    fn relabelling(&self, name: &str, volume: impl AsRef<Path>) -> ContainerConfig {
        container(name, &self.image).mount(volume, "/volume").with(|config| config.mounts[0].selinux_relabel = true)
    }
}

async fn label_of(path: impl AsRef<Path>) -> Result<String> {
    sh(format!("stat -c %C {:?}", path.as_ref())).await
}

async fn one_pod_cannot_read_anothers_files_also_after_a_restart(node: &Node) -> Result<()> {
    for runtime in ["crun", "runc"] {
        let mut host = Host::start(node, runtime).await?;
        let volume = node.dir.join(runtime);
        let (owner, stranger) = (host.pod(pod("owner")).await?, host.pod(pod("stranger")).await?);
        let writer = host.launch(&owner, host.relabelling("writer", &volume)).await?;
        host.belay.shell_in(&writer, "echo secret | tee /volume/file /dev/shm/file /file; cat /etc/hostname").await?;
        let label = host.belay.shell_in(&writer, OWN_LABEL).await?;
        let level = label.strip_prefix("system_u:system_r:container_t:s0:c").context(label.clone())?;
        assert_eq!(label_of(volume.join("file")).await?, format!("system_u:object_r:container_file_t:s0:c{level}"));

        host.belay.crash().await?;
        let reader = container("reader", &host.image).mount(&volume, "/volume");
        let sibling = host.launch(&owner, reader.clone()).await?;
        assert_eq!(host.belay.shell_in(&sibling, "cat /volume/file /dev/shm/file").await?, "secret\nsecret");
        let other = host.launch(&stranger, reader).await?;
        assert_ne!(host.belay.shell_in(&other, OWN_LABEL).await?, label);
        let said = host.belay.shell_in(&other, "id -u; cat /volume/file 2>&1 || true").await?;
        assert_eq!(said, "0\ncat: can't open '/volume/file': Permission denied");
        host.belay.sweep_clean().await?;
        host.belay.terminate().await?;
    }
    Ok(())
}

async fn images_and_pods_from_before_the_labels_go_on_working(node: &Node) -> Result<()> {
    let mut belay = node.launcher().oci_runtime("crun").flag("--selinux", "off").start().await?;
    let image = belay.pull_busybox(node).await?;
    let old = pod("old").host_network();
    let old = (belay.run(&old).await?, old);
    belay.terminate().await?;
    let host = Host { belay: node.launcher().oci_runtime("crun").start().await?, image };
    let new = host.pod(pod("new")).await?;
    for (pod, is_confined) in [(&old, false), (&new, true)] {
        let id = host.launch(pod, container("app", &host.image)).await?;
        assert_eq!(host.belay.shell_in(&id, OWN_LABEL).await?.contains(":container_t:"), is_confined);
    }
    host.belay.sweep().await
}

async fn options_override_the_labels_or_are_refused(node: &Node) -> Result<()> {
    let host = Host::start(node, "crun").await?;
    let level = |level: &str| Some(SeLinuxOption { level: level.into(), ..Default::default() });
    let web = host.pod(pod("web").shared_pid().with(|pod| pod.security().selinux_options = level("s0:c4,c5"))).await?;
    let with = |name, options| container(name, &host.image).with(|config| config.security().selinux_options = options);
    let spc = Some(SeLinuxOption { r#type: "spc_t".into(), ..Default::default() });
    for (config, expected) in [
        (with("plain", None), "container_t:s0:c4,c5"),
        (with("own", level("s0:c6,c7")), "container_t:s0:c6,c7"),
        (with("super", spc), "spc_t:s0:c4,c5"),
    ] {
        let id = host.launch(&web, config).await?;
        assert_eq!(host.belay.shell_in(&id, OWN_LABEL).await?, format!("system_u:system_r:{expected}"));
    }
    let init = sh("cat /proc/$(pgrep -x belay-init)/attr/current").await?;
    assert_eq!(init.trim_end_matches('\0'), "system_u:system_r:container_t:s0:c4,c5");
    for (bad, cause) in [("s0,c4,c5", "does not allow"), ("s0\",upperdir=/etc", "cannot be part of a label")] {
        let create = host.belay.create_container(&web.0, &web.1, &with("bad", level(bad)));
        create.await.refused(Code::InvalidArgument, &["selinux_options", cause])?;
    }
    host.belay.sweep_clean().await
}

async fn system_folders_and_what_a_link_leads_to_are_never_relabelled(node: &Node) -> Result<()> {
    let mut host = Host::start(node, "crun").await?;
    let (volume, alias) = (node.dir.join("volume"), node.dir.join("alias"));
    sh(format!("mkdir -p {volume:?}/sub {alias:?}; ln -s /usr {volume:?}/link")).await?;
    sh(format!("mount --bind /usr {volume:?}/sub; mount --bind /usr {alias:?}")).await?;
    host.belay.mark_baseline().await?;
    let before = (label_of("/usr").await?, label_of("/usr/bin").await?);
    let web = host.pod(pod("web")).await?;
    for folder in [Path::new("/"), "/usr/bin".as_ref(), "/var/lib".as_ref(), &volume.join("link"), &alias] {
        let create = host.belay.create_container(&web.0, &web.1, &host.relabelling("bad", folder));
        create.await.refused(Code::InvalidArgument, &["system folder"])?;
    }
    host.launch(&web, host.relabelling("good", &volume)).await?;
    assert!(label_of(&volume).await?.contains("container_file_t"));
    assert_eq!((label_of("/usr").await?, label_of("/usr/bin").await?), before);
    host.belay.sweep_clean().await
}

async fn a_stop_ends_the_relabelling_of_a_large_volume(node: &Node) -> Result<()> {
    let host = Host::start(node, "crun").await?;
    let volume = node.dir.join("volume");
    // A folder's files are labelled before its subfolders.
    sh(format!("mkdir -p {volume:?}/last; cd {volume:?}; seq 50000 | xargs touch")).await?;
    let web = host.pod(pod("web")).await?;
    let create = host.belay.create_container(&web.0, &web.1, &host.relabelling("app", &volume));
    eventually(async || label_of(&volume).await?.contains("container_file_t").then_some(()).context("not begun"))
        .await?;
    host.belay.stop(&web.0).await?;
    create.await.refused(Code::Aborted, &[])?;
    eventually(async || sh(format!("! grep -q host-path /proc/{}/task/*/comm", host.belay.pid())).await).await?;
    assert!(!label_of(volume.join("last")).await?.contains("container_file_t"));
    host.belay.sweep_clean().await
}
