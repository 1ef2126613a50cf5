//! Every shape that format 1 stores, and that a daemon and a monitor of different releases exchange.

use belay::testing::formats::*;
use belay_lab::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

const ID: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb114b9338";

/// Each is read, and all that it says is written again.
fn survive<T: Serialize + DeserializeOwned>(shapes: impl IntoIterator<Item = Value>) {
    fn contains(new: &Value, old: &Value) -> bool {
        match (new, old) {
            (_, Value::Object(old)) => old.iter().all(|(key, old)| new.get(key).is_some_and(|new| contains(new, old))),
            (Value::Array(new), Value::Array(old)) => {
                new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
            }
            _ => new == old,
        }
    }
    for old in shapes {
        let read: T = serde_json::from_value(old.clone()).unwrap_or_else(|error| panic!("{old}: {error}"));
        let new = json!(read);
        assert!(contains(&new, &old), "{old} became {new}");
    }
}

fn run() -> Value {
    json!({"started_at": 1, "monitor": [2, 3], "process": [4, 5]})
}

#[test]
fn a_sandbox_is_read_at_each_stage() -> Result<()> {
    let record = include_str!("format-1/pods/aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa05d43d0b.jsonl");
    let (_, rest) = record.split_once('\n').context("no progress")?;
    for stage in ["creating", "ready", "stopped", "removing"] {
        let progress = json!({"stage": stage, "owed": 2, "holds_parent": false, "init": [7, 8]});
        read_sandbox_record(format!("{progress}\n{rest}").as_bytes()).unwrap();
    }
    Ok(())
}

#[test]
fn a_pods_config_keeps_its_field_names() {
    let ids = json!([{"host_id": 65536, "container_id": 0, "length": 65536}]);
    let profile = json!({"profile_type": 2, "localhost_ref": "mine"});
    let security_context = json!({
        "namespace_options": {"userns_options": {"mode": 0, "uids": ids, "gids": ids}},
        "selinux_options": {"user": "u", "role": "r", "type": "t", "level": "l"},
        "run_as_user": {"value": 1}, "run_as_group": {"value": 2}, "supplemental_groups": [3],
        "readonly_rootfs": true, "privileged": true, "seccomp": profile, "apparmor": profile,
    });
    let limits = json!({"cpu_shares": 2});
    let linux =
        json!({"security_context": security_context, "sysctls": {"a": "b"}, "overhead": limits, "resources": limits});
    survive::<PodSandboxConfig>([json!({"linux": linux})]);
}

#[test]
fn a_containers_progress_notes_and_cgroups_keep_their_shapes() {
    let waited = json!({"waited": {"code": 137, "oom_killed": true}});
    let endings = [waited, json!("start_failed"), json!("stopped_while_starting"), json!("unknown")];
    survive::<Progress>(endings.map(|ending| json!({"exited": {"started_at": 1, "finished_at": 2, "ending": ending}})));
    survive::<Progress>([json!("creating"), json!("created"), json!("launched"), json!({"running": run()})]);
    survive::<ContainerNote>([json!({"message": "why"})]);
    survive::<ContainerCgroup>([json!({"driver": "systemd", "path": "a.slice/b.scope"})]);
    survive::<Parent>([json!({"driver": "systemd", "path": "a.slice", "foreign_depth": {"/sys/fs/cgroup": 1}})]);
}

#[test]
fn orders_and_reports_keep_their_shapes() {
    let runtime = json!({"path": "/usr/bin/crun", "root": "/run/belay/oci", "systemd": true});
    let namespaces = json!(["Net", "Ipc", "Uts", "User", "Pid"]);
    survive::<Job>([
        json!({"Container": {
            "id": ID, "runtime": runtime, "bundle": "/b", "record": "/r", "log": "/l", "cgroup": "/c", "oom_counter": "/o",
            "stdio": {"tty": true, "stdin": true, "stdin_once": true},
        }}),
        json!({"Exec": {
            "container": ID, "runtime": runtime, "dir": "/d", "tty": true, "mark": 9, "cgroups": ["/a", "/b"],
            "oom_score_adj": -5,
        }}),
        json!({"UserNamespace": {"namespaces": namespaces, "hostname": "web", "sysctls": [["net/a", "1"]]}}),
        json!({"Init": {"dir": "/d", "namespaces": namespaces}}),
    ]);
    survive::<Report>([
        json!({"Running": run()}),
        json!("Ready"),
        json!({"Forked": 1}),
        json!({"Exited": 2}),
        json!({"Failed": {"message": "why", "invalid": true}}),
    ]);
}

#[test]
fn a_running_monitor_is_found_and_understood() {
    assert_eq!((SOCKET, PROCESS_FILE), ("monitor.sock", "process.json"));
    for (bytes, request) in [
        (&b"R"[..], Request::ReopenLog),
        (b"A\x01", Request::Attach { stdin: true }),
        (b"0in", Request::Stdin(b"in")),
        (b"C", Request::CloseStdin),
        (b"W\x01\x02\x03\x04", Request::Resize { width: 0x102, height: 0x304 }),
    ] {
        assert_eq!(request.encode(), bytes);
        assert_eq!(Request::decode(bytes), Some(request));
    }
    for (bytes, reply) in [
        (&b"D"[..], Reply::Done),
        (b"Fwhy", Reply::Failed(b"why")),
        (b"1out", Reply::Stdout(b"out")),
        (b"2err", Reply::Stderr(b"err")),
        (b"X\x07", Reply::Exited(7)),
    ] {
        assert_eq!(reply.encode().concat(), bytes);
        assert_eq!(Reply::decode(bytes), Some(reply));
    }
}
