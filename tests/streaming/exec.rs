use belay_lab::prelude::*;

use crate::client::*;
use crate::fixture::*;

#[test]
fn every_protocol_carries_stdio_and_the_exit_code() {
    with_pod(async |pod| {
        for transport in [SPDY, V5, V4, Transport::WebSocket("v4.base64.channel.k8s.io")] {
            for code in [0, 255] {
                let script = format!("read word; echo out $word; echo err >&2; exit {code}");
                let mut client = pod.exec(transport, &script, PIPES).await?;
                client.send(STDIN, "é\n").await?;
                let end = client.outcome().await;
                assert_eq!((&*end.stdout, &*end.stderr, end.exit_code()), ("out é\n", "err\n", Some(code)), "{end:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn the_oldest_protocols_report_a_failure_as_text() {
    with_pod(async |pod| {
        for transport in ["channel.k8s.io", "base64.channel.k8s.io", ""].map(Transport::WebSocket) {
            let end = pod.exec(transport, "echo hi", OUTPUT).await?.outcome().await;
            assert_eq!((&*end.stdout, &*end.status), ("hi\n", ""));
            let end = pod.exec(transport, "exit 3", OUTPUT).await?.outcome().await;
            assert_eq!(end.status, "command terminated with exit code 3");
        }
        Ok(())
    });
}

#[test]
fn output_goes_on_after_stdin_is_closed_and_pings_are_answered() {
    with_pod(async |pod| {
        for transport in [SPDY, V5] {
            let mut client = pod.exec(transport, "wc -c; echo after", PIPES).await?;
            client.ping().await?;
            while client.next().await.context("no answer to the ping")? != Event::Pong {}
            client.send(STDIN, vec![0; 3 << 20]).await?;
            client.half_close(STDIN).await?;
            let end = client.outcome().await;
            assert_eq!((&*end.stdout, end.exit_code()), ("3145728\nafter\n", Some(0)));
        }
        Ok(())
    });
}

#[test]
fn a_stream_that_was_not_asked_for_neither_shows_nor_blocks() {
    with_pod(async |pod| {
        let script = "cat; head -c 5000000 /dev/zero; echo done >&2";
        let end = pod.exec(SPDY, script, &[STDERR, STATUS]).await?.outcome().await;
        assert_eq!((&*end.stdout, &*end.stderr, end.exit_code()), ("", "done\n", Some(0)));
        Ok(())
    });
}

#[test]
fn a_terminal_follows_each_resize() {
    with_pod(async |pod| {
        for transport in [SPDY, V5] {
            let script = r#"for size in "24 80" "50 132"; do
                until [ "$(stty size 2>&1)" = "$size" ]; do sleep 0.02; done; echo "now $size" >&2
            done; read word; exit $word"#;
            let mut client = pod.exec(transport, script, TERMINAL).await?;
            client.send(RESIZE, r#"{"Width":1,"Height":1}{"Width":80,"Height":24} {"Wid"#).await?;
            client.expect(STDOUT, "now 24 80\r\n").await?;
            client.send(RESIZE, r#"th":132,"Height":50}"#).await?;
            client.expect(STDOUT, "now 50 132\r\n").await?;
            client.send(STDIN, "7\r").await?;
            assert_eq!(client.outcome().await.exit_code(), Some(7));
        }
        Ok(())
    });
}

#[test]
fn what_is_sent_before_the_upgrade_is_answered_is_not_lost() {
    with_pod(async |pod| {
        let mut frames = Frames::new();
        let (first, rest) = (frames.open_stdio(&[STDIN]), frames.open_stdio(OUTPUT));
        let spdy = [first, Frames::data(STDIN, b"early\n", true), rest].concat();
        // A binary frame with a mask of zeros.
        let websocket = b"\x82\x87\0\0\0\0\0early\n".to_vec();
        for (transport, early) in [(SPDY, spdy), (V5, websocket)] {
            let url = pod.exec_url(&["head", "-n1"], PIPES).await?;
            assert_eq!(Client::connect(&url, transport, &early).await?.outcome().await.stdout, "early\n");
        }
        Ok(())
    });
}

#[test]
fn a_command_that_cannot_start_is_named() {
    with_pod(async |pod| {
        let url = pod.exec_url(&["no-such-program"], OUTPUT).await?;
        let end = Client::command(&url, SPDY, OUTPUT).await?.outcome().await;
        assert!(end.status.contains("Failure") && format!("{end:?}").contains("no-such-program"), "{end:?}");
        Ok(())
    });
}

#[test]
fn a_slow_reader_slows_the_command_and_loses_nothing() {
    with_pod(async |pod| {
        for transport in [SPDY, V5] {
            let mut client = pod.exec(transport, "exec dd if=/dev/zero bs=64k count=1024", OUTPUT).await?;
            let written = written_until_stalled(process("dd").await?.pid).await?;
            assert!(written < IN_FLIGHT, "{written}");
            assert_eq!(client.count(STDOUT).await, 64 << 20);
            assert_eq!(client.outcome().await.exit_code(), Some(0));
        }
        Ok(())
    });
}

#[test]
fn a_client_that_goes_takes_its_processes_along() {
    with_pod(async |pod| {
        let before = pod.belay.census().await?;
        for (transport, flooded) in [(SPDY, false), (V5, false), (SPDY, true), (V5, true)] {
            let script = "(setsid sleep 9999 &); trap '' HUP TERM; echo up; sleep 9999";
            let mut client = pod.exec(transport, script, PIPES).await?;
            client.expect(STDOUT, "up\n").await?;
            if flooded {
                // Now the hang-up will be stuck behind input that nobody reads.
                client.flood(STDIN).await?;
            }
            drop(client);
            eventually(async || pod.belay.census().await?.matches(&before)).await?;
        }
        Ok(())
    });
}

#[test]
fn input_that_is_cut_short_never_reads_as_complete() {
    with_pod(async |pod| {
        let before = pod.belay.census().await?;
        for transport in [SPDY, V5].repeat(5) {
            let mut client = pod.exec(transport, "echo up; read _; exec >/tmp/complete", PIPES).await?;
            client.expect(STDOUT, "up\n").await?;
        }
        eventually(async || pod.belay.census().await?.matches(&before)).await?;
        assert_eq!(pod.exec(SPDY, "ls /tmp", OUTPUT).await?.outcome().await.stdout, "");
        Ok(())
    });
}

#[test]
fn stopping_the_pod_ends_an_exec_and_waits_for_no_client() {
    with_pod(async |pod| {
        let _stalled = pod.exec(SPDY, "exec dd if=/dev/zero", OUTPUT).await?;
        written_until_stalled(process("dd").await?.pid).await?;
        let mut reading = pod.exec(SPDY, "echo up; sleep 9999", OUTPUT).await?;
        reading.expect(STDOUT, "up\n").await?;
        pod.belay.stop(&pod.pod.id).await?;
        assert_eq!(reading.outcome().await.exit_code(), Some(137));
        // The census counts the daemon's sockets, and the stalled client is still here.
        pod.belay.sweep_clean().await
    });
}

#[test]
fn a_daemon_that_is_told_to_stop_says_so() {
    on_node(async |node| {
        let mut pod = Fixture::start(node, pod("web")).await?;
        let mut client = pod.exec(SPDY, "echo up; exec tail -f /dev/null", OUTPUT).await?;
        client.expect(STDOUT, "up\n").await?;
        let command = process("tail").await?;
        pod.belay.terminate().await?;
        let end = client.outcome().await;
        assert!(end.status.contains("the container runtime is shutting down"), "{end:?}");
        pod.belay.start().await?;
        eventually(async || {
            ensure!(!belay_lab::process::is_running(command.pid));
            Ok(())
        })
        .await?;
        pod.belay.sweep_clean().await
    });
}

#[test]
fn a_terminal_whose_client_has_gone_is_hung_up_and_what_has_detached_lives_on() {
    with_pod(async |pod| {
        // As tmux starts its server.
        let script = "trap 'echo heard >/hang-up; exit' HUP; setsid sh -c 'echo $$ >/server; exec tail -f /dev/null' &>/dev/null &
            until [ -s /server ]; do sleep 0.05; done; echo up; while :; do sleep 1; done";
        let mut client = pod.exec(SPDY, script, TERMINAL).await?;
        client.expect(STDOUT, "up").await?;
        drop(client);
        eventually(async || pod.belay.shell_in(&pod.container, "grep heard /hang-up").await).await?;
        let has_monitor = || sh("pgrep -f '^[^ ]*belay-monitor exec'");
        eventually(async || has_monitor().await.err().context("the exec's monitor is still there")).await?;
        pod.belay.shell_in(&pod.container, "grep -q '^State:.[SR]' /proc/$(cat /server)/status").await.map(drop)
    });
}
