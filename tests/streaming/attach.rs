use belay_lab::prelude::*;

use crate::client::*;
use crate::fixture::*;

const ECHO: &str = "while read word; do echo out $word; echo err $word >&2; done; echo eof; exit 5";

/// Proves that the client is attached.
async fn converse(client: &mut Client, word: &str) -> Result<()> {
    client.send(STDIN, format!("{word}\n")).await?;
    client.expect(STDOUT, format!("out {word}\n")).await?;
    client.expect(STDERR, format!("err {word}\n")).await.map(drop)
}

#[test]
fn several_clients_share_a_container_and_leave_it_running() {
    with_pod(async |pod| {
        let id = pod.launch("echo", ECHO, |container| container.stdin = true).await?;
        let (mut first, mut second) = (pod.attach(SPDY, &id, PIPES).await?, pod.attach(V5, &id, PIPES).await?);
        converse(&mut first, "one").await?;
        converse(&mut second, "two").await?;
        first.expect(STDOUT, "out two\n").await?;

        first.half_close(STDIN).await?;
        converse(&mut second, "three").await?;
        drop((first, second));
        converse(&mut pod.attach(SPDY, &id, PIPES).await?, "four").await
    });
}

#[test]
fn stdin_once_ends_with_the_first_clients_input() {
    with_pod(async |pod| {
        for (name, transport, hangs_up) in [("a", SPDY, false), ("b", V5, false), ("c", SPDY, true)] {
            let id = pod.launch(name, ECHO, |container| (container.stdin, container.stdin_once) = (true, true)).await?;
            let mut client = pod.attach(transport, &id, PIPES).await?;
            converse(&mut client, "one").await?;
            if hangs_up {
                drop(client);
            } else {
                client.half_close(STDIN).await?;
                let end = client.outcome().await;
                assert_eq!((&*end.stdout, end.exit_code()), ("eof\n", Some(0)));
            }
            assert_eq!(pod.belay.exited(&id).await?.exit_code, 5);
        }
        Ok(())
    });
}

#[test]
fn a_containers_terminal_is_resized() {
    with_pod(async |pod| {
        let script = r#"until [ "$(stty size 2>&1)" = "33 99" ]; do sleep 0.02; done; echo resized; read _"#;
        let id = pod.launch("tty", script, |container| (container.stdin, container.tty) = (true, true)).await?;
        let mut client = pod.attach(SPDY, &id, TERMINAL).await?;
        client.send(RESIZE, r#"{"Width":99,"Height":33}"#).await?;
        client.expect(STDOUT, "resized\r\n").await?;
        client.send(STDIN, "\r").await?;
        assert_eq!(client.outcome().await.exit_code(), Some(0));
        Ok(())
    });
}

#[test]
fn attach_works_again_after_a_crash() {
    on_node(async |node| {
        let mut pod = Fixture::start(node, pod("web")).await?;
        let id = pod.launch("echo", ECHO, |container| container.stdin = true).await?;
        let mut before = pod.attach(SPDY, &id, PIPES).await?;
        converse(&mut before, "one").await?;
        pod.belay.crash().await?;
        before.closed().await;
        converse(&mut pod.attach(SPDY, &id, PIPES).await?, "two").await?;
        pod.belay.sweep_clean().await
    });
}

#[test]
fn a_client_that_has_stopped_reading_is_detached_and_the_container_goes_on() {
    with_pod(async |pod| {
        let script = "read _; echo up; read _; dd if=/dev/zero bs=1M count=40; echo; echo the end";
        let id = pod.launch("loud", script, |container| container.stdin = true).await?;
        let mut stalled = pod.attach(SPDY, &id, PIPES).await?;
        stalled.send(STDIN, "\n").await?;
        stalled.expect(STDOUT, "up\n").await?;
        stalled.send(STDIN, "\n").await?;

        let status = pod.belay.exited(&id).await?;
        let log = std::fs::read_to_string(&status.log_path)?;
        assert!(status.exit_code == 0 && log.len() > 40 << 20 && log.contains("stdout F the end\n"));
        // Output that it missed is owned up to.
        assert!(stalled.count(STDOUT).await < IN_FLIGHT);
        let end = stalled.outcome().await;
        assert!(end.status.contains("Failure"), "{}", end.status);
        Ok(())
    });
}

#[test]
fn a_slow_client_gets_all_of_the_output() {
    with_pod(async |pod| {
        let script = "read _; echo up; read _; dd if=/dev/zero bs=1M count=64 2>/dev/null";
        let id = pod.launch("loud", script, |container| container.stdin = true).await?;
        let mut slow = pod.attach(SPDY, &id, PIPES).await?;
        slow.send(STDIN, "\n").await?;
        slow.expect(STDOUT, "up\n").await?;
        slow.send(STDIN, "\n").await?;
        assert!(written_until_stalled(process("dd").await?.pid).await? < IN_FLIGHT);
        assert_eq!(slow.count(STDOUT).await, 64 << 20);
        assert_eq!(slow.outcome().await.exit_code(), Some(0));
        Ok(())
    });
}

#[test]
fn stopping_the_pod_ends_an_attach() {
    with_pod(async |pod| {
        let id = pod.launch("echo", ECHO, |container| container.stdin = true).await?;
        let mut client = pod.attach(V5, &id, PIPES).await?;
        converse(&mut client, "one").await?;
        pod.belay.stop(&pod.pod.id).await?;
        assert_eq!(client.outcome().await.exit_code(), Some(0));
        Ok(())
    });
}
