//! `belay config`, and the files that people write.

use std::fs;

use belay_lab::prelude::*;

use crate::{json_of, plain_network, says};

const CLEAN: &str = "# Größe\nroot = \"/data/belay\"\ncni-bin-dir = [\"/a\", \"/b\"]\ncni-del-timeout = 120\n";

/// The same text, as editors save it.
fn saved(text: &str) -> [Vec<u8>; 7] {
    let windows = text.replace('\n', "\r\n");
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{windows}").encode_utf16().flat_map(unit).collect();
    [
        format!("\u{feff}{text}").into(),
        format!("\u{feff}{windows}").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        text.trim_end().into(),
        format!("\n\n{}\n\n", text.replace('\n', " \t\n\t")).into(),
        windows.clone().into(),
    ]
}

fn write_config(contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all("/etc/belay")?;
    Ok(fs::write("/etc/belay/config.toml", contents)?)
}

#[test]
fn what_is_printed_reads_back_the_same_and_the_flag_wins() {
    on_node(async |_| {
        let odd = r#"--root "a \"b' \\ ü" --node-name $'x\ny' --metrics-address '[::1]:9' --cni-del-timeout 2m --cni-bin-dir /x"#;
        for flags in ["", odd] {
            let printed =
                says(format!("belay config {flags} | tee /run/printed.toml"), 0, &["# The CRI socket"]).await?;
            assert_eq!(says("cd /; belay config --config /run/printed.toml", 0, &[]).await?, printed);
        }
        write_config(CLEAN)?;
        let settings = json_of("belay config --cni-bin-dir /c", 0).await?;
        assert_eq!((&settings["root"], &settings["cni-bin-dir"]), (&json!("/data/belay"), &json!(["/c"])));
        assert_eq!((&settings["cni-del-timeout"], &settings["state"]), (&json!(120), &json!("/run/belay")));
        Ok(())
    })
}

#[test]
fn the_daemon_and_the_commands_share_the_default_file() {
    on_node(async |node| {
        write_config("socket = '/run/elsewhere.sock'\ncni-del-timeout = 7")?;
        let mut launcher = belay_lab::daemon::Launcher::new(node, "belay", belay_lab::daemon::belay_binary());
        (launcher.socket, launcher.root) = ("/run/elsewhere.sock".into(), "/var/lib/belay".into());
        let _belay = launcher.arg("serve").flag("--node-name", "by-flag").start().await?;
        says("belay config --running", 0, &["cni-del-timeout = 7", "node-name = \"by-flag\""]).await?;
        says("belay pods", 0, &["No sandboxes"]).await.map(drop)
    })
}

#[test]
fn our_config_reads_the_same_however_it_is_saved_or_spelt() {
    on_node(async |_| {
        write_config(CLEAN)?;
        let clean = json_of("belay config", 0).await?;
        let spelt = ["'120'", "'2m'", "'120s'", "120.0"].map(|time| CLEAN.replace("120", time));
        let one_string =
            CLEAN.replace("[\"/a\", \"/b\"]", "'/a:/b'") + "node-name = ''\nsocket = 'unix:///run/belay/belay.sock'";
        for contents in saved(CLEAN).into_iter().chain(spelt.into_iter().chain([one_string]).map(Vec::from)) {
            write_config(&contents)?;
            assert_eq!(json_of("belay config", 0).await?, clean, "{}", contents.escape_ascii());
        }
        write_config("cni-bin-dir = '/a'\ncgroup-driver = 'SystemD'\nlog-format = 'JSON'\nmetrics-address = ':9'")?;
        assert_eq!(json_of("belay config", 0).await?["cni-bin-dir"], json!(["/a"]));
        Ok(())
    })
}

#[test]
fn an_empty_kubeconfig_or_static_pod_path_stays_off() {
    on_node(async |_| {
        let settings = json_of("belay config", 0).await?;
        assert_eq!(settings["kubeconfig"], "auto");
        assert_eq!(settings["static-pod-path"], "/etc/kubernetes/manifests");
        write_config("kubeconfig = ''\nstatic-pod-path = ''")?;
        write_config(says("belay config", 0, &["\nkubeconfig = \"\"", "\nstatic-pod-path = \"\""]).await?)?;
        let doctor = crate::typed("belay doctor").await?.stdout;
        assert!(
            doctor.contains("kubeconfig is turned off") && doctor.contains("static-pod-path is turned off"),
            "{doctor}"
        );
        Ok(())
    })
}

#[test]
fn a_mistake_in_our_config_is_named_with_its_line() {
    on_node(async |_| {
        for (line, cause) in [
            ("sockt = '/a'", "nearest known one is \"socket\""),
            ("cni_bin_dirs = ['/a']", "nearest known one is \"cni-bin-dir\""),
            ("MetricsAddress = ':9'", "nearest known one is \"metrics-address\""),
            ("[belay]\nroot = '/a'", "top-level"),
            ("root = “/a”", "typographic quotes"),
            ("root\u{a0}= '/a'", "no-break space"),
            ("```toml", "Markdown fence"),
            ("root = '/a'\rstate = '/b'", "bare CR"),
            ("root = “/a”", r"\u{201c}"),
            ("root\u{a0}= '/a'", r"\u{a0}"),
            ("root: /a", "key = \"value\""),
            ("root = '~/belay'", "absolute path"),
            ("root = ''", "absolute path"),
            ("root = 'unix:///a'", "absolute path"),
            ("socket = 'unix://a'", "absolute path"),
            ("kubeconfig = 'kubelet.conf'", "absolute path"),
            ("oci-runtime = 'bin/crun'", "absolute path"),
            ("cni-bin-dir = '/a:b'", "absolute path"),
            ("root = ['/a']", "root cannot be"),
            ("cni-bin-dir = []", "cni-bin-dir cannot be"),
            ("cni-bin-dir = '/a,/b'", "takes a list"),
            ("cni-del-timeout = 0", "at least 1 second"),
            ("cni-del-timeout = -5", "whole number of seconds"),
            ("metrics-address = 9100", "127.0.0.1:9100"),
            ("log-format = 'yaml'", "text, json"),
            ("log-filter = 'verbose'", "none of off, error"),
        ] {
            write_config(format!("# settings\r\n{line}\r\n"))?;
            says("belay config", 1, &["/etc/belay/config.toml, line 2", cause]).await?;
        }
        write_config(b"\n# Gr\xf6\xdfe")?;
        says("belay serve", 1, &["line 2 is not UTF-8"]).await?;
        says("belay config --config /etc/none.toml", 1, &["/etc/none.toml", "No such file"]).await.map(drop)
    })
}

#[test]
fn a_cni_config_reads_the_same_however_it_is_saved_or_says_why_not() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let config = node.cni.render(&plain_network().gated().set("note", "Größe"));
        let text = format!("{config:#}\n");
        for contents in saved(&text) {
            fs::write(node.cni.conf_file(), contents)?;
            belay.remove(&belay.run(&pod("web")).await?).await?;
            let given = node.cni.events_at("ADD:before").pop().context("no ADD")?.config();
            assert_eq!((&given["ipam"], &given["note"]), (&config["plugins"][0]["ipam"], &json!("Größe")));
        }
        for (broken, cause) in [
            (format!("// ours\n{text}"), "comments"),
            (text.replace("\"lab\"", "“lab”"), "typographic quotes"),
            (text.replace("  \"name\"", "\u{a0} \"name\""), "no-break space"),
            (text.replace("\"lab\"", "“lab”"), r"\u{201c}"),
            (text.replace("]\n}", "],\n}"), "trailing comma"),
        ] {
            fs::write(node.cni.conf_file(), broken)?;
            belay.run(&pod("web")).await.refused(Code::Unavailable, &["10-lab.conflist", "line", cause])?;
        }
        belay.clean().await
    })
}

#[test]
fn a_hosts_file_reads_the_same_however_it_is_saved_or_says_why_not() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let mirror = Registry::start(node).await?;
        let image = Image::of([Layer::default().file("a", "b")]).build();
        mirror.push("app", &image);
        let text =
            format!("# Größe\nserver = \"http://127.0.0.1:1\"\n[host.\"{}\"]\nskip_verify = true\n", mirror.url());
        for contents in saved(&text) {
            node.configure_registry("shop.test", contents)?;
            assert_eq!(belay.pull("shop.test/app").await?, image.id());
        }
        node.configure_registry("shop.test", text.replacen('"', "“", 2))?;
        belay.pull("shop.test/app").await.failed(&["hosts.toml", "line 2", "typographic quotes"]).map(drop)
    })
}

#[test]
fn handlers_of_the_file_and_of_flags_add_up_and_read_back_the_same() {
    on_node(async |_| {
        let text =
            "[runtime-handler.a]\npath = '/a'\nargs = ['--x=1,2', 'b \"c\"']\n[runtime-handler.b]\npath = 'runsc'\n";
        for file in saved(text) {
            write_config(file)?;
            let handlers =
                &json_of("belay config --runtime-handler b=/b --runtime-handler c=/c", 0).await?["runtime-handler"];
            let plain = |path| json!({"path": path, "args": []});
            assert_eq!(
                *handlers,
                json!({"a": {"path": "/a", "args": ["--x=1,2", "b \"c\""]}, "b": plain("/b"), "c": plain("/c")})
            );
        }
        let printed = says("belay config | tee /run/printed.toml", 0, &[]).await?;
        assert_eq!(says("belay config --config /run/printed.toml", 0, &[]).await?, printed);
        for (text, cause) in [
            ("[runtime-handler.a]\npath = 'bin/a'", "must be absolute"),
            ("[runtime-handler.a]\npath = '/a'\nsocket = '/s'", "unknown field `socket`"),
            ("[runtime-handler.gVisor]\npath = '/a'", "lower-case"),
            ("runtime-handler = ['a=/a']", "[runtime-handler.NAME]"),
        ] {
            write_config(text)?;
            says("belay config", 1, &["line 1", cause]).await?;
        }
        Ok(())
    })
}
