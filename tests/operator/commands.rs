//! What all the commands have in common.

use belay_lab::prelude::*;

use crate::{json_of, says, typed};

const OF_THE_DAEMON: [&str; 7] =
    ["pods", "explain web", "abandon web --yes", "audit", "config --running", "pulls", "import /dev/null"];

#[test]
fn without_a_daemon_or_without_rights_each_says_what_to_do() {
    on_node(async |node| {
        for command in OF_THE_DAEMON {
            says(format!("belay {command}"), 5, &["/run/belay/belay.sock", "systemctl start belay", "--socket"])
                .await?;
        }
        let mut belay = node.belay().await?;
        // By way of a descriptor, since the build may lie where only root can go.
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3 3<\"$(which belay)\"";
        for command in OF_THE_DAEMON.iter().chain(&["serve"]) {
            says(format!("{as_nobody} {command}"), 6, &["only root", "sudo"]).await?;
        }
        says(format!("chmod 666 /run/belay/belay.sock; {as_nobody} pods"), 6, &["only root", "sudo"]).await?;
        says("belay explain web", 4, &["\"web\"", "belay pods"]).await?;
        says("belay explain", 2, &["<POD>"]).await?;
        says("belay pods --socket unix:///run/belay/belay.sock", 0, &["No sandboxes"]).await?;

        belay.kill().await?;
        says("test -S /run/belay/belay.sock; belay pods", 5, &["no daemon is listening"]).await.map(drop)
    })
}

#[test]
fn a_daemon_that_dies_in_the_middle_of_a_call_is_reported_as_gone() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let id = belay.run(&pod("web")).await?;
        let mut del = node.cni.hold("DEL:before");
        let _stop = belay.stop(&id);
        del.reached().await?;
        let abandon = says("belay abandon web --yes", 5, &["was lost", "journalctl"]);
        let kill = async {
            eventually(async || belay.log().find("one last try").context("the daemon has not been asked")).await?;
            belay.kill().await
        };
        tokio::try_join!(abandon, kill).map(drop)
    })
}

#[test]
fn colour_is_for_a_terminal_and_a_plugin_cannot_drive_one() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let mut add =
            node.cni.script("ADD:before", r"printf 'a\033]0;b\007c\302\233d\342\200\256e\r\177f' >&2; sleep 1000");
        let _run = belay.run(&pod("web"));
        add.reached().await?;
        eventually(async || says("belay explain web", 0, &[r"a\u{1b}]0;b\u{7}c\u{9b}d\u{202e}e\r\u{7f}f"]).await)
            .await?;
        for command in ["pods", "explain web", "explain web -o json", "explain $'\\033[2J'"] {
            let said = typed(format!("belay {command}")).await?;
            let is_plain = |c: char| c == '\n' || (' '..='~').contains(&c);
            assert!(said.stdout.chars().chain(said.stderr.chars()).all(is_plain), "{said:?}");
        }
        let stderr = &json_of("belay explain web", 0).await?["waitingOn"]["stderr"];
        assert_eq!(stderr, "a\x1b]0;b\x07c\u{9b}d\u{202e}e\r\x7ff");

        let on_terminal = |variables: &str| format!("env -u NO_COLOR {variables} script -qec 'belay pods' /dev/null");
        says(on_terminal("TERM=xterm"), 0, &["\x1b[33mcreating\x1b[0m"]).await?;
        for variables in ["TERM=xterm NO_COLOR=1", "TERM=dumb"] {
            assert!(!says(on_terminal(variables), 0, &["creating"]).await?.contains('\x1b'));
        }
        Ok(())
    })
}

#[tokio::test]
async fn the_manual_and_the_completions_know_every_command() -> Result<()> {
    let sections = [
        "SERVE",
        "PODS",
        "EXPLAIN",
        "ABANDON",
        "AUDIT",
        "PULLS",
        "IMPORT",
        "DOCTOR",
        "CONFIG",
        "EXIT STATUS",
        r"\-\-cni\-bin\-dir",
    ];
    says("belay man", 0, &sections).await?;
    let complete = |words: &str| {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _belay belay \"${COMP_WORDS[-1]}\" \"${COMP_WORDS[-2]}\"";
        format!("source <(belay completions bash); COMP_WORDS=(belay {words}); {ask}; echo \"${{COMPREPLY[*]}}\"")
    };
    assert_eq!(says(complete("ab"), 0, &[]).await?, "abandon\n");
    assert_eq!(says(complete("audit --f"), 0, &[]).await?, "--fix\n");
    says("belay completions zsh; belay completions fish", 0, &["#compdef belay", "complete -c belay"]).await?;
    says("belay man | true", 0, &[]).await.map(drop)
}

#[test]
fn an_unimplemented_call_is_named_with_what_to_do() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let socket = belay.socket.clone();
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            async { tokio::net::UnixStream::connect(socket).await.map(hyper_util::rt::TokioIo::new) }
        });
        let channel =
            tonic::transport::Endpoint::from_static("http://localhost").connect_with_connector(connect).await?;
        let mut client = tonic::client::Grpc::new(channel);
        for (path, advice) in [
            ("/runtime.v1.RuntimeService/CheckpointContainer", "cannot checkpoint"),
            ("/runtime.v1.RuntimeService/CheckpointPod", "cannot checkpoint"),
            ("/runtime.v1.RuntimeService/RestorePod", "cannot checkpoint or restore"),
            ("/runtime.v1.ImageService/Later", "Kubernetes 1.37"),
            ("/runtime.v1alpha2.RuntimeService/Version", "CRI runtime.v1"),
            ("/containerd.services.version.v1.Version/Version", "CRI runtime.v1"),
        ] {
            client.ready().await?;
            let codec = tonic_prost::ProstCodec::<(), ()>::default();
            let answer = client.unary(tonic::Request::new(()), path.parse()?, codec).await;
            answer.refused(Code::Unimplemented, &["belay", &path[1..], advice])?;
        }
        Ok(())
    })
}
