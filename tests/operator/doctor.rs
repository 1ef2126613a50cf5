//! `belay doctor`. Each fault is planted for one run, and must fail its own check and no other.

use std::fs;

use belay_lab::nri::{plugin, wire};
use belay_lab::prelude::*;
use belay_lab::process::write_executable;

use crate::{items, json_of, plain_network, says, stop_with_failing_del};

fn doctor(node: &Node) -> Result<&'static str> {
    let root = node.dir.join("belay");
    let conf = &node.cni.conf_dir;
    let bin = &node.cni.bin_dir;
    fs::create_dir_all("/etc/belay")?;
    fs::write("/etc/belay/config.toml", format!("root = {root:?}\ncni-conf-dir = {conf:?}\ncni-bin-dir = {bin:?}"))?;
    Ok("belay doctor --pods 10")
}

async fn fails_only(line: impl AsRef<str>, check: &str, words: &[&str]) -> Result<()> {
    let report = json_of(&line, 3).await?;
    let failed: Vec<_> = items(&report["checks"]).iter().filter(|check| check["status"] == "failed").collect();
    let [only] = failed[..] else { bail!("`{}`: {failed:#?}", line.as_ref()) };
    let text = format!("{} fix: {}", only["detail"], only["fix"].as_str().context("a failure without a fix")?);
    ensure!(only["name"] == check && words.iter().all(|word| text.contains(word)), "wanted {words:?}: {only}");
    Ok(())
}

#[test]
fn a_sound_node_passes_without_a_daemon_and_nothing_is_left_behind() {
    on_node(async |node| {
        let doctor = doctor(node)?;
        let look = format!("ls -A {:?}; cat /proc/self/mountinfo", node.dir);
        let before = sh(&look).await?;
        let table = says(doctor, 0, &["kernel", "overlayfs    ok", "gated-bridge, portmap"]).await?;
        assert!(!table.contains("FAILED"), "{table}");
        assert_eq!(sh(&look).await?, before);
        Ok(())
    })
}

#[test]
fn each_fault_of_the_host_is_named_with_its_fix() {
    on_node(async |node| {
        let doctor = doctor(node)?;
        fails_only(format!("{doctor} --oci-runtime krun"), "oci-runtime", &["krun: not installed", "apt install"])
            .await?;
        fails_only(format!("prlimit --nofile=200 {doctor}"), "open-files", &["is 200", "LimitNOFILE"]).await?;
        fails_only(format!("prlimit --locks=10 {doctor}"), "file-locks", &["is 10", "LimitLOCKS"]).await?;
        let with = |setup: &str| format!("unshare --mount sh -ec '{setup}; exec \"$@\"' - {doctor}");
        fails_only(with("mount -t tmpfs none /sys/fs/cgroup"), "cgroups", &["/sys/fs/cgroup", "mount -t cgroup2"])
            .await?;
        for (sysctl, check) in [("fs/inotify/max_user_instances", "inotify"), ("kernel/pid_max", "pids")] {
            let planted = with(&format!("echo 8 > /run/low; mount --bind /run/low /proc/sys/{sysctl}"));
            fails_only(planted, check, &["is 8", &format!("sysctl -w {}=", sysctl.replace('/', "."))]).await?;
        }
        let layers = "cd /run; mkdir -p l u w m; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none m";
        fails_only(with(layers) + " --root /run/m/belay", "overlayfs", &["/run/m", "ext4"]).await?;
        fails_only(format!("{doctor} --kubeconfig /etc/none.conf"), "kubeconfig", &["/etc/none.conf", "kubelet.conf"])
            .await?;
        says("belay doctor --pods 1000000", 3, &["1000000 pods want", "fix: run `sysctl -w kernel.pid_max="])
            .await
            .map(drop)
    })
}

#[test]
fn each_fault_of_the_network_is_named_with_its_fix() {
    on_node(async |node| {
        let doctor = doctor(node)?;
        node.cni.install(&plain_network().then(json!({"type": "calico"})))?;
        fails_only(doctor, "cni-plugins", &["calico", "not installed", "cni-bin-dir"]).await?;
        write_executable(&node.cni.bin_dir.join("calico"), "#!/bin/sh\necho '{\"supportedVersions\":[\"0.3.1\"]}'")?;
        fails_only(doctor, "cni-plugins", &["speaks CNI 0.3.1", "asks for 1.0.0", "cniVersion"]).await?;
        fs::write(node.cni.conf_file(), "{\n\"name\": \"lab\",\n}")?;
        fails_only(doctor, "cni-config", &["10-lab.conflist", "line 3"]).await?;
        fs::remove_file(node.cni.conf_file())?;
        fails_only(doctor, "cni-config", &["no .conf", "network add-on"]).await
    })
}

#[test]
fn the_limits_that_count_are_the_running_daemons() {
    on_node(async |node| {
        let _belay = node.launcher().through(&["prlimit", "--nofile=300"]).start().await?;
        fails_only(doctor(node)?, "open-files", &["the daemon's hard limit is 300"]).await
    })
}

async fn check(line: &str, code: i32, name: &str) -> Result<Value> {
    let report = json_of(line, code).await?;
    items(&report["checks"]).iter().find(|check| check["name"] == name).cloned().with_context(|| format!("no {name}"))
}

#[test]
fn beside_a_daemon_the_settings_that_count_are_its_own() {
    on_node(async |node| {
        const DOCTOR: &str = "belay doctor --pods 10";
        let wrapper = node.wrap_oci_runtime("runc")?;
        let path = format!("{}:{}", wrapper.parent().context("no directory")?.display(), std::env::var("PATH")?);
        let _belay = node.launcher().env("PATH", path).oci_runtime("runc").start().await?;
        let conf_file = node.cni.conf_file().display().to_string();
        let runtime = wrapper.display().to_string();
        says(DOCTOR, 0, &["those of the daemon on /run/belay/belay.sock", &conf_file, &runtime]).await?;
        fails_only(format!("{DOCTOR} --cni-conf-dir /etc/none"), "cni-config", &["/etc/none"]).await?;
        fails_only(format!("{DOCTOR} --oci-runtime krun"), "oci-runtime", &["krun"]).await?;

        fs::create_dir_all("/etc/belay")?;
        fs::write("/etc/belay/config.toml", "cni-conf-dir = '/etc/none'\ncni-del-timeout = '1m'")?;
        let settings = check(DOCTOR, 0, "settings").await?;
        assert_eq!(settings["status"], "warning");
        assert!(settings["detail"].as_str().is_some_and(|text| text.ends_with("value for cni-conf-dir")), "{settings}");
        fails_only(format!("{DOCTOR} --config /etc/belay/config.toml"), "cni-config", &["/etc/none"]).await?;

        fs::remove_file(&wrapper)?;
        fails_only(DOCTOR, "oci-runtime", &[&runtime, "not installed"]).await
    })
}

#[test]
fn a_failing_del_or_status_is_not_all_well() {
    on_node(async |node| {
        let doctor = doctor(node)?;
        let belay = node.launcher().del_hold("1h").start().await?;
        let (id, del) = stop_with_failing_del(node, &belay, "web").await?;
        fails_only(doctor, "teardowns", &["CNI DEL is owed", "shop/web", "gated-bridge", "belay explain"]).await?;
        del.open();
        belay.stop(&id).await?;
        assert_eq!(check(doctor, 0, "teardowns").await?["status"], "ok");

        // The installed plugins may predate 1.1.0.
        let plugin = r#"#!/bin/sh
            [ "$CNI_COMMAND" = VERSION ] && exec echo '{"supportedVersions":["1.1.0"]}'
            echo '{"code":50,"msg":"the pool is dry"}'; exit 1"#;
        write_executable(&node.cni.bin_dir.join("dry"), plugin)?;
        node.cni.install(&Network(json!({"cniVersion": "1.1.0", "name": "lab", "plugins": [{"type": "dry"}]})))?;
        eventually(async || fails_only(doctor, "cni-plugins", &["the pool is dry"]).await).await
    })
}

#[test]
fn a_credential_plugin_that_fails_is_quoted_without_what_it_printed_as_its_answer() {
    on_node(async |node| {
        let script = "echo hunter2; echo 'the session has expired' >&2; exit 7";
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script],
            "interactiveMode": "Never"});
        let kubeconfig = json!({
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": "https://127.0.0.1:1", "insecure-skip-tls-verify": true}}],
            "users": [{"name": "lab", "user": {"exec": exec}}],
        });
        fs::write("/run/exec.conf", kubeconfig.to_string())?;
        let finding = check(&format!("{} --kubeconfig /run/exec.conf", doctor(node)?), 3, "kubeconfig").await?;
        let cause = "the credential plugin sh ended with exit status: 7: the session has expired";
        assert_eq!(finding["detail"], format!("load kubeconfig /run/exec.conf: {cause}"));
        Ok(())
    })
}

#[test]
fn kubelets_settings_that_hide_a_deletion_are_warned_of() {
    on_node(async |node| {
        let doctor = doctor(node)?;
        let cases = [
            ("kind: KubeletConfiguration", "image-pulls", "warning"),
            ("serializeImagePulls: true", "image-pulls", "warning"),
            ("serializeImagePulls: [", "image-pulls", "warning"),
            ("\u{feff}serializeImagePulls: false\r\n", "image-pulls", "ok"),
            ("maxParallelImagePulls: 5", "image-pulls", "ok"),
            ("staticPodPath: /etc/kubernetes/manifests/", "static-pods", "ok"),
            ("staticPodPath: /var/lib/rancher/rke2/agent/pod-manifests", "static-pods", "warning"),
        ];
        for (config, name, status) in cases {
            fs::write("/var/lib/kubelet/config.yaml", config)?;
            assert_eq!(check(doctor, 0, name).await?["status"], status, "{config}");
        }
        let log = node.belay().await?.log();
        let warnings: Vec<_> = log.lines().filter(|line| line.contains("WARN")).collect();
        for words in ["set serializeImagePulls: false", "set static-pod-path"] {
            assert!(warnings.iter().any(|line| line.contains(words)), "{log}");
        }
        Ok(())
    })
}

#[test]
fn a_runtime_that_cannot_run_a_container_here_fails_although_it_gives_its_version() {
    const GVISOR: &str = "\n[runtime-handler.gvisor]\npath = 'runsc'\nargs = ['--network=host']";
    on_node(async |node| {
        let doctor = doctor(node)?;
        let wrapper = node.wrap_oci_runtime("runc")?;
        let wrapper = wrapper.display();
        let _run = node.oci.fail("run:before", "cannot attach the device filter");
        let words = ["cannot run a container on this host", "cannot attach the device filter"];
        fails_only(format!("{doctor} --oci-runtime {wrapper}"), "oci-runtime", &words).await?;
        fails_only(format!("{doctor} --runtime-handler vendor={wrapper}"), "handlers", &words).await?;
        fails_only(format!("{doctor} --runtime-handler vendor=/absent"), "handlers", &["vendor", "not installed"])
            .await?;
        std::fs::write("/run/gvisor.toml", std::fs::read_to_string("/etc/belay/config.toml")? + GVISOR)?;
        says(format!("{doctor} --config /run/gvisor.toml"), 0, &["crun, gvisor, runc"]).await.map(drop)
    })
}

/// Whether Debian's crun works on v2 depends on the host's privileges.
#[test]
fn doctor_and_a_real_start_agree_about_crun_on_v2() {
    on_layout(Layout::V2, async |node| {
        let mut belay = node.launcher().oci_runtime("crun").start().await?;
        let (image, config) = (belay.pull_busybox(node).await?, pod("web").host_network());
        let started = belay.launch(&belay.run(&config).await?, &config, &container("app", &image)).await;
        let found = check("belay doctor --pods 10", if started.is_ok() { 0 } else { 3 }, "oci-runtime").await?;
        assert_eq!(found["status"], if started.is_ok() { "ok" } else { "failed" }, "{found}");
        println!("{found}");
        belay.sweep_clean().await
    })
}

#[test]
fn nri_plugins_are_listed_and_one_that_was_dropped_is_a_warning() {
    on_node(async |node| {
        let (doctor, _belay) = (doctor(node)?, node.belay().await?);
        let plugins = [plugin("20-gpus").start().await?, plugin("10-cpus").start().await?];
        says(doctor, 0, &["connected: 10-cpus, 20-gpus"]).await?;
        plugins[0].send_raw(wire::frame(7, b"a"))?;
        eventually(async || says(doctor, 0, &["connected: 10-cpus;", "20-gpus was dropped", "channel 7"]).await)
            .await
            .map(drop)
    })
}
