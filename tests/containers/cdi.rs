//! CDI devices.

use std::fs;

use belay_lab::api::{CdiDevice, ContainerConfig, Int64Value};
use belay_lab::prelude::*;
use belay_lab::process::{Process, write_executable};

use crate::rig::{Rig, idle, in_user_namespace, script};

with_each_runtime!(
    every_kind_of_edit_applies_and_a_specs_own_edits_once,
    a_hook_may_read_the_state_or_end_without_it,
    a_hook_in_a_user_namespace_reads_the_spec_and_cannot_change_it,
    a_hook_that_hangs_ends_with_a_stop_and_one_that_fails_is_named,
);

fn write_spec(path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    ["/etc/cdi", "/var/run/cdi"].into_iter().try_for_each(fs::create_dir_all)?;
    Ok(fs::write(path, contents)?)
}

/// With one device, `0`.
fn spec(kind: &str, edits: Value) -> String {
    json!({"cdiVersion": "0.7.0", "kind": kind, "devices": [{"name": "0", "containerEdits": edits}]}).to_string()
}

fn with_device(config: ContainerConfig, name: &str) -> ContainerConfig {
    config.with(|config| config.cdi_devices.push(CdiDevice { name: name.into() }))
}

async fn every_kind_of_edit_applies_and_a_specs_own_edits_once(rig: &mut Rig<'_>) -> Result<()> {
    // The OCI runtime allows no container this device by itself.
    let dir = rig.volume("echo driver >lib.so; mknod -m 600 fuse c 10 229").await?;
    let dir = dir.display();
    let hook = |name: &str| {
        format!(
            "{{hookName: {name}, path: /bin/sh, args: [sh, -c, 'echo $WORD {name} >>{dir}/hooks'], env: [WORD=ran]}}"
        )
    };
    let hooks = ["createRuntime", "createContainer", "poststart", "poststop"].map(hook).join(", ");
    let yaml = format!(
        "---
cdiVersion: 0.7.0
kind: vendor.test/gpu
devices:
  - name: 0
    containerEdits:
      deviceNodes:
        - {{path: /dev/gpu0, hostPath: {dir}/fuse, permissions: r}}
      additionalGids: [44, 0]
  - name: one
    containerEdits:
      env: [CHOSEN=by $the device]
      deviceNodes:
        - {{path: /dev/gpu1, type: c, major: 1, minor: 5, fileMode: 0640, uid: 7, gid: 44}}
      mounts:
containerEdits:
  mounts:
    - {{hostPath: {dir}/lib.so, containerPath: /opt/driver/lib.so, options: [ro, nosuid, bind]}}
    - {{hostPath: tmpfs, type: tmpfs, containerPath: /opt/driver, options: [size=1m]}}
  hooks: [{hooks}]
"
    );
    write_spec("/etc/cdi/gpu.yaml", yaml)?;
    let text = "echo $CHOSEN; id -G; cat /opt/driver/lib.so; stat -c '%a %u %g %t %T' /dev/gpu0 /dev/gpu1
        head -c 3 /dev/gpu1 | wc -c; true </dev/gpu0; (true >/dev/gpu0) 2>/dev/null || echo read-only";
    let config = with_device(script(text), "vendor.test/gpu=0").env("CHOSEN", "by the pod").with(|config| {
        config.annotations.insert("cdi.k8s.io/old".into(), "vendor.test/gpu=one, vendor.test/gpu=0".into());
        config.security().run_as_user = Some(Int64Value { value: 1000 });
        config.security().run_as_group = Some(Int64Value { value: 1000 });
    });
    let output = rig.pod().await?.output(&config).await?;
    assert_eq!(output, "by $the device\n1000 44\ndriver\n600 1000 1000 a e5\n640 7 44 1 5\n3\nread-only");
    let ran = fs::read_to_string(format!("{dir}/hooks"))?;
    assert_eq!(ran, "ran createRuntime\nran createContainer\nran poststart\nran poststop\n");
    Ok(())
}

async fn a_hook_may_read_the_state_or_end_without_it(rig: &mut Rig<'_>) -> Result<()> {
    const NAMES: [&str; 5] = ["prestart", "createRuntime", "createContainer", "poststart", "poststop"];
    let dir = rig.volume("chmod 777 .").await?;
    let pair = |name| {
        let reader = json!({"hookName": name, "path": "/bin/sh", "args": ["named", "-c", "cat >$OUT$0"],
            "env": [format!("OUT={}/{name}-", dir.display())]});
        [json!({"hookName": name, "path": "/bin/true"}), reader]
    };
    write_spec("/etc/cdi/hook.json", spec("vendor.test/hook", json!({"hooks": NAMES.map(pair).concat()})))?;
    // The state holds this name, and so overfills a pipe: the runtime's write cannot finish before `true` has ended.
    let image = "x".repeat(100_000);
    let config = with_device(script("true"), "vendor.test/hook=0")
        .with(|config| config.image.get_or_insert_default().user_specified_image = image.clone());
    for pod in [pod("plain").host_network(), in_user_namespace(pod("mapped"))] {
        rig.pod_of(pod).await?.output(&config).await?;
        for name in NAMES {
            let file = dir.join(format!("{name}-named"));
            let state: Value = serde_json::from_slice(&fs::read(&file).context(name)?)?;
            ensure!(state["annotations"]["io.kubernetes.cri.image-name"] == image, "{name} got another state");
            fs::remove_file(file)?;
        }
    }
    Ok(())
}

async fn a_hook_in_a_user_namespace_reads_the_spec_and_cannot_change_it(rig: &mut Rig<'_>) -> Result<()> {
    let found = rig.volume("chmod 777 .").await?.join("found");
    let text = r#"cd "$(jq -r .bundle)" && jq -r .process.args[0] config.json >$0 || exit 1
        for change in 'echo >>config.json' 'chmod 666 config.json' 'rm -f config.json' 'touch config.tmp'; do
            if sh -c "$change" 2>/dev/null; then echo "$change" >>$0; fi
        done"#;
    let hook = json!({"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", text, found],
        "env": ["PATH=/usr/bin:/bin"]});
    write_spec("/etc/cdi/hook.json", spec("vendor.test/hook", json!({"hooks": [hook]})))?;
    let pod = rig.pod_of(in_user_namespace(pod("mapped"))).await?;
    for is_rewritten in [false, true] {
        let id = pod.create(&with_device(idle("app").command(&["true"]), "vendor.test/hook=0")).await?;
        if is_rewritten {
            rig.resize(&id, api::LinuxContainerResources { cpu_shares: 512, ..Default::default() }).await?;
        }
        rig.start_container(&id).await?;
        assert_eq!(fs::read_to_string(&found)?, "true\n");
        fs::remove_file(&found)?;
        rig.remove_container(&id).await?;
    }
    Ok(())
}

async fn a_hook_that_hangs_ends_with_a_stop_and_one_that_fails_is_named(rig: &mut Rig<'_>) -> Result<()> {
    let web = rig.pod().await?;
    let program = rig.node.dir.join("hook");
    let install = |name: &str, text: &str| {
        write_executable(&program, &format!("#!/bin/sh\n{text}"))?;
        write_spec(
            "/etc/cdi/hook.json",
            spec("vendor.test/hook", json!({"hooks": [{"hookName": name, "path": program}]})),
        )
    };
    let is_hanging = || Process::all().iter().any(|one| one.name == "tail" && !one.zombie);
    for name in ["prestart", "createRuntime", "createContainer", "poststart"] {
        install(name, "exec tail -f /dev/null")?;
        let id = web.create(&with_device(idle("app"), "vendor.test/hook=0")).await?;
        let start = rig.start_container(&id);
        eventually(async || is_hanging().then_some(()).context("the hook has not begun")).await?;
        rig.remove_container(&id).await?;
        start.await.refused(Code::Aborted, &[])?;
        ensure!(!is_hanging(), "the {name} hook lives on");
    }
    install("createRuntime", "exit 9")?;
    let app = with_device(idle("app"), "vendor.test/hook=0");
    web.attempt(&app).await.failed(&["hook", " 9"])?;
    fs::remove_file(&program)?;
    web.attempt(&app).await.failed(&["hook", " 127"]).map(drop)
}

#[test]
fn a_spec_means_what_it_means_to_the_go_library() {
    crate::rig::test("crun", false, async |rig| {
        let dir = rig.volume("mknod -m 640 fuse c 10 229").await?;
        let (web, fuse) = (rig.pod().await?, dir.join("fuse"));
        let nodes = json!([
            {"PATH": "/dev/a", "hostpath": fuse, "type": "", "major": null},
            {"path": "/dev/b", "hostPath": fuse, "type": "c", "Major": 10, "minor": 229},
        ]);
        write_spec("/etc/cdi/gpu.json", spec("vendor.test/gpu", json!({"DeviceNodes": nodes})))?;
        let gpu = with_device(script("stat -c '%a %t' /dev/a /dev/b"), "vendor.test/gpu=0");
        assert_eq!(web.output(&gpu).await?, "640 a\n640 a");

        let nodes = json!([{"path": "/dev/a", "hostPath": fuse, "type": "b"}]);
        write_spec("/etc/cdi/gpu.json", spec("vendor.test/gpu", json!({"deviceNodes": nodes})))?;
        web.attempt(&gpu).await.failed(&["fuse", "another type"]).map(drop)
    });
}

#[test]
fn hooks_run_under_gvisor_too() {
    crate::rig::test_in_gvisor(async |rig| {
        let ran = rig.volume("true").await?.join("ran");
        // Debian 12's runsc leaves out `createContainer`.
        let names = ["prestart", "createRuntime", "poststart", "poststop"];
        let hook = |name| json!({"hookName": name, "path": "/bin/sh", "args": ["sh", "-c", "echo $0 >>$1", name, ran]});
        write_spec("/etc/cdi/hook.json", spec("vendor.test/hook", json!({"hooks": names.map(hook)})))?;
        rig.pod_of(pod("web")).await?.output(&with_device(script("true"), "vendor.test/hook=0")).await?;
        assert_eq!(Vec::from_iter(fs::read_to_string(ran)?.lines()), names);
        Ok(())
    });
}

#[test]
fn specs_come_and_go_and_a_broken_one_harms_only_its_own_devices() {
    crate::rig::test("crun", false, async |rig| {
        let web = rig.pod().await?;
        let asking = |name| with_device(script("echo $FROM"), name);
        let from = |place: &str| spec("vendor.test/gpu", json!({"env": [format!("FROM={place}")]}));
        let gpu = asking("vendor.test/gpu=0");
        web.attempt(&gpu)
            .await
            .refused(Code::FailedPrecondition, &["vendor.test/gpu=0", "in no .json or .yaml spec"])?;
        web.attempt(&asking("gpu0")).await.refused(Code::InvalidArgument, &["VENDOR/CLASS=NAME"])?;

        write_spec("/etc/cdi/gpu.json", from("etc"))?;
        write_spec("/etc/cdi/gpu.json.bak", from("backup"))?;
        write_spec("/etc/cdi/nic.json", spec("vendor.test/nic", json!({"envs": ["A=b"]})))?;
        assert_eq!(web.output(&gpu).await?, "etc");
        web.attempt(&asking("vendor.test/nic=0")).await.failed(&["/etc/cdi/nic.json", "unknown field `envs`"])?;
        let doctor = rig.belay.tool("doctor").await.unwrap_or_else(|error| format!("{error:#}"));
        ensure!(doctor.contains("/etc/cdi/nic.json: unknown field `envs`"), "{doctor}");

        write_spec("/etc/cdi/twin.json", from("twin"))?;
        web.attempt(&gpu).await.failed(&["more than once", "gpu.json", "twin.json"])?;
        write_spec("/var/run/cdi/gpu.json", from("run"))?;
        assert_eq!(web.output(&gpu).await?, "run");

        write_spec(
            "/var/run/cdi/gpu.json",
            spec("vendor.test/gpu", json!({"deviceNodes": [{"path": "/dev/unplugged"}]})),
        )?;
        web.attempt(&gpu).await.refused(Code::FailedPrecondition, &["/dev/unplugged", "not on the node"]).map(drop)
    });
}

#[test]
fn a_spec_as_editors_save_it_gives_the_same_device_or_names_the_cause() {
    crate::rig::test("crun", false, async |rig| {
        let web = rig.pod().await?;
        let gpu = with_device(script("echo $NAME"), "vendor.test/gpu=0");
        let yaml = "cdiVersion: \"0.6.0\"\nkind: vendor.test/gpu\ndevices:\n- name: \"0\"\n  containerEdits:\n    env: [NAME=Größe]\n";
        let json = spec("vendor.test/gpu", json!({"env": ["NAME=Größe"]})).replace(',', ",\n");
        for (file, text) in [("/etc/cdi/gpu.yaml", yaml), ("/etc/cdi/gpu.json", &json)] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for saved in [windows.into_bytes(), utf16, text.trim_end().into(), text.replace('\n', " \n\n").into()] {
                write_spec(file, saved)?;
                assert_eq!(web.output(&gpu).await?, "Größe");
            }
            let latin1 = text.chars().map(|c| c as u8).collect();
            for (broken, cause) in [(latin1, "not UTF-8"), (format!("```\n{text}\n```").into_bytes(), "Markdown fence")]
            {
                write_spec(file, broken)?;
                web.attempt(&gpu).await.failed(&[file, cause])?;
            }
            fs::remove_file(file)?;
        }
        Ok(())
    });
}
