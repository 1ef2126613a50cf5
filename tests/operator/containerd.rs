//! `belay config --from-containerd`, on configs of the shapes that installers write.

use std::fs;

use belay_lab::prelude::*;
use belay_lab::registry::{PASSWORD, Scheme, USER};

use crate::{json_of, says, typed};

const CONVERT: &str = "belay config --from-containerd /etc/containerd/config.toml";

fn write(name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = std::path::Path::new("/etc/containerd").join(name);
    fs::create_dir_all(path.parent().context("no directory")?)?;
    Ok(fs::write(path, contents)?)
}

#[test]
fn version_3_with_a_base_spec_and_a_drop_in_is_carried_whole() {
    on_node(async |_| {
        let rlimits = json!([{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 1_048_576}]);
        write("base.json", json!({"process": {"rlimits": rlimits}, "mounts": [{"destination": "/proc"}]}).to_string())?;
        let config = r#"version = 3
            root = "/var/lib/containerd"
            imports = ["conf.d/*.toml", "config.toml"]
            [plugins.'io.containerd.cri.v1.images']
            discard_unpacked_layers = true
            pinned_images = {sandbox = "localhost/pause", agent = "example.test/agent:1"}
            registry.config_path = "/etc/containerd/certs.d:/etc/docker/certs.d"
            [plugins.'io.containerd.cri.v1.runtime']
            enable_cdi = true
            enable_unprivileged_ports = false
            device_ownership_from_security_context = true
            max_container_log_line_size = -1
            cni = {bin_dir = "/home/cni/bin", conf_template = "/home/cni.template"}
            [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "/etc/containerd/base.json"
            options = {SystemdCgroup = true}
            "#;
        write("config.toml", format!("\u{feff}{}", config.replace('\n', "\r\n")))?;
        let gpu = r#"[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
            container_annotations = ["nvidia.cdi.k8s.io/*"]
            options = {binaryname = "/usr/bin/nvidia-container-runtime", SystemdCgroup = true}"#;
        write("conf.d/99-gpu.toml", format!("version = 2\n{gpu}"))?;
        let settings = json_of(CONVERT, 0).await?;
        let nvidia = json!({"path": "/usr/bin/nvidia-container-runtime", "args": [], "rlimit": [],
            "container-annotations": ["nvidia.cdi.k8s.io/*"]});
        let expected = json!({
            "rlimit": ["nofile=65536:1048576"], "cgroup-driver": "systemd", "oci-runtime": null, "selinux": "off",
            "registry-config-dir": ["/etc/containerd/certs.d", "/etc/docker/certs.d"],
            "enable-unprivileged-ports": false, "device-ownership-from-security-context": true,
            "pull-connections": 16, "max-container-log-line-size": "unlimited", "pinned-image": ["example.test/agent:1"],
            "cni-bin-dir": ["/home/cni/bin"], "cni-conf-template": "/home/cni.template",
            "runtime-handler": {"nvidia": nvidia},
        });
        expected.as_object().into_iter().flatten().for_each(|(key, value)| assert_eq!(&settings[key], value, "{key}"));
        says(format!("{CONVERT} >/run/belay.toml"), 0, &[]).await?;
        assert_eq!(json_of("belay config --config /run/belay.toml", 0).await?, settings);
        Ok(())
    })
}

#[test]
fn each_setting_that_is_lost_is_named_and_no_password_is() {
    on_node(async |_| {
        write("base.json", json!({"hooks": {"createContainer": [{"path": "/kind/bin/hook"}]}}).to_string())?;
        let config = r#"version = 2
            root = "/data/containerd"
            [plugins."io.containerd.grpc.v1.cri"]
            ignore_image_defined_volumes = true
            enable_unprivileged_icmp = "yes"
            cni = {max_conf_num = 2, conf_dir = "net.d"}
            registry.configs."shop.test".auth = {username = "ada", password = "secret"}
            [plugins."io.containerd.grpc.v1.cri".containerd]
            snapshotter = "zfs"
            runtimes.kata.runtime_type = "io.containerd.kata.v2"
            runtimes.runc = {base_runtime_spec = "/etc/containerd/base.json", cgroup_writable = true}
            "#;
        write("config.toml", config)?;
        let lost = [
            "root: belay cannot share /data/containerd",
            "cri.ignore_image_defined_volumes",
            "cri.enable_unprivileged_icmp",
            "cri.cni.max_conf_num",
            "cni-conf-dir must be an absolute path",
            "cri.registry: its inline",
            "cri.containerd.snapshotter",
            "runtimes.kata: belay runs OCI runtimes",
            "base.json, and not hooks",
            "runtimes.runc.cgroup_writable",
        ];
        says(CONVERT, 3, &lost).await?;
        let said = typed(CONVERT).await?;
        assert_eq!(said.stderr.lines().count(), lost.len(), "{}", said.stderr);
        assert!(said.stdout.contains("socket = ") && !format!("{said:?}").contains("secret"));

        for (config, cause) in [
            ("version = 9", "has version 9"),
            ("version = 2\npassword = secret", "config.toml, line 2"),
            ("version = 2\nimports = ['absent.toml']", "/etc/containerd/absent.toml"),
        ] {
            write("config.toml", config)?;
            assert_eq!(says(CONVERT, 1, &[cause]).await?, "");
        }
        Ok(())
    })
}

#[test]
fn inline_mirrors_and_logins_become_files_for_root_that_pulls_use() {
    on_node(async |node| {
        let mirror = Registry::start(node).await?;
        mirror.push("app", &Image::busybox()?.build());
        mirror.ask_for_login(Scheme::Bearer);
        let (url, address) = (mirror.url(), &mirror.address);
        let login = format!("configs.'{address}'.auth = {{username = '{USER}', password = '{PASSWORD}'}}");
        write("certs.d/shop.test/hosts.toml", format!("[host.'{url}']"))?;
        let inline = format!("mirrors.'shop.test'.endpoint = ['{url}']");
        for (dir, mirrors) in [("/run/inline", &*inline), ("/run/merged", "config_path = '/etc/containerd/certs.d'")] {
            write(
                "config.toml",
                format!("version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\n{mirrors}\n{login}"),
            )?;
            let settings = json_of(format!("{CONVERT} --write-hosts {dir}"), 0).await?;
            assert!(settings["registry-config-dir"].to_string().contains(dir));
            assert_eq!(sh(format!("find {dir} -perm /077")).await?, "");
            let mut belay = node.launcher().flag("--registry-config-dir", dir).start().await?;
            belay.remove_image(&belay.pull("shop.test/app").await?).await?;
            belay.terminate().await?;
        }
        says(format!("{CONVERT} --write-hosts /etc/containerd/certs.d"), 1, &["exists and differs"]).await?;
        assert_eq!(sh("ls /etc/containerd/certs.d").await?, "shop.test");
        Ok(())
    })
}

#[test]
fn doctor_reads_every_hosts_toml() {
    on_node(async |_| {
        let doctor = "belay doctor --registry-config-dir /run/absent:/etc/containerd | grep ^registries";
        write("a.test/hosts.toml", "server = 'https://a.test'")?;
        says(format!("set +o pipefail; {doctor}"), 0, &["ok", "1 configured"]).await?;
        write("b.test_5000_/hosts.toml", "server = ")?;
        write("_default/hosts.toml", "ca = 'absent.crt'")?;
        says(doctor, 3, &["FAILED", "b.test_5000_/hosts.toml: line 1", "absent.crt"]).await.map(drop)
    })
}

#[test]
fn the_settings_of_nri_and_of_its_validator_are_carried() {
    on_node(async |_| {
        let config = r#"version = 3
            [plugins.'io.containerd.nri.v1.nri']
            socket_path = "/run/plugins/nri.sock"
            plugin_request_timeout = "10s"
            default_validator = {enable = true, reject_oci_hook_adjustment = true, required_plugins = ["cpus"]}"#;
        write("config.toml", config)?;
        let settings = json_of(CONVERT, 0).await?;
        let found = ["socket", "reject", "required-plugin"].map(|key| &settings[format!("nri-{key}")]);
        assert_eq!(found, [&json!("/run/plugins/nri.sock"), &json!(["hooks"]), &json!(["cpus"])]);
        assert_eq!(settings["nri-request-timeout"], 10);
        write("config.toml", "version = 3\nplugins.'io.containerd.nri.v1.nri'.disable = true")?;
        assert_eq!(json_of(CONVERT, 0).await?["nri-socket"], "");
        Ok(())
    })
}

#[test]
fn a_default_runtime_that_is_not_defined_is_named() {
    on_node(async |_| {
        write(
            "config.toml",
            "version = 2\nplugins.'io.containerd.grpc.v1.cri'.containerd.default_runtime_name = 'gpu'",
        )?;
        says(CONVERT, 3, &["default_runtime_name: no runtime of that name"]).await.map(drop)
    })
}
