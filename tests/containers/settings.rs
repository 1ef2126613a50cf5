//! The settings that a container can see, at their defaults and changed.

use belay_lab::api::{Device, Int64Value};
use belay_lab::prelude::*;

use crate::rig::{Rig, idle, log_lines, script, spec_of};

const CHANGED: &str = r#"
rlimit = ["nofile=512:1024", "core=0"]
device-ownership-from-security-context = true
privileged-without-host-devices = true
enable-unprivileged-ports = false
enable-unprivileged-icmp = false
unset-seccomp-profile = "runtime/default"
max-container-log-line-size = 100
pod-annotations = ["hooks.test/*", "io.kubernetes.cri.*"]
container-annotations = ["own"]

[runtime-handler.other]
path = "runc"
rlimit = ["nofile=256"]
pod-annotations = []
privileged-without-host-devices = false
"#;

/// What containers see, a line for each setting.
async fn probe(rig: &Rig<'_>) -> Result<Vec<String>> {
    let config = pod("web").annotation("hooks.test/a", "1").annotation("hooks.test/a/b", "2");
    let config = config.annotation("io.kubernetes.cri.sandbox-name", "forged");
    let web = rig.pod_of(config.with(|pod| pod.security().privileged = true)).await?;
    let as_user = idle("user").with(|config| {
        config.devices.push(Device {
            container_path: "/dev/disk".into(),
            host_path: "/dev/null".into(),
            ..Default::default()
        });
        config.annotations.extend([("own", "3"), ("other", "4")].map(|(key, value)| (key.into(), value.into())));
        config.security().run_as_user = Some(Int64Value { value: 1000 });
        config.security().run_as_group = Some(Int64Value { value: 2000 });
    });
    let id = web.launch(&as_user).await?;
    let limits = web.output(&script("echo $(ulimit -Sn) $(ulimit -Hn)")).await?;
    assert_eq!(rig.shell_in(&id, "echo $(ulimit -Sn) $(ulimit -Hn)").await?, limits, "an exec has other limits");
    let annotations = &spec_of(&rig.belay, &id)?["annotations"];
    assert_eq!(annotations["io.kubernetes.cri.sandbox-name"], "web");
    let long_line = web.finish(&idle("loud").shell("printf '%0250d\\n' 0")).await?;
    let found = vec![
        limits,
        rig.shell_in(&id, "stat -c %u:%g /dev/disk").await?,
        web.output(&script("ls /dev | grep kmsg || echo none").with(|config| config.security().privileged = true))
            .await?,
        rig.shell_in(&id, "cd /proc/sys/net/ipv4; echo $(cat ip_unprivileged_port_start ping_group_range)").await?,
        rig.shell_in(&id, "echo $(grep Seccomp: /proc/1/status)").await?,
        log_lines(&long_line.log_path)?.len().to_string(),
        ["hooks.test/a", "hooks.test/a/b", "own", "other"].map(|key| annotations[key].as_str().unwrap_or("-")).concat(),
    ];
    std::fs::remove_file(long_line.log_path)?;
    rig.sweep().await.map(|()| found)
}

#[test]
fn each_is_as_before_unless_it_is_set_and_a_handler_has_its_own() {
    on_node(async |node| {
        let mut rig = Rig::new(node, node.belay().await?).await?;
        let most = sh("ulimit -Hn").await?;
        assert_eq!(
            probe(&rig).await?,
            [&format!("{most} {most}"), "0:0", "kmsg", "0 0 2147483647", "Seccomp: 0", "1", "----"]
        );

        sh("mkdir -p /etc/belay").await?;
        std::fs::write("/etc/belay/config.toml", CHANGED)?;
        rig.belay.crash().await?;
        assert_eq!(probe(&rig).await?, ["512 1024", "1000:2000", "none", "1024 1 0", "Seccomp: 2", "3", "1-3-"]);
        rig.belay.cri = rig.belay.with_handler("other");
        assert_eq!(probe(&rig).await?, ["256 256", "1000:2000", "kmsg", "1024 1 0", "Seccomp: 2", "3", "--3-"]);
        rig.belay.clean().await
    });
}
