use belay_lab::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::client::*;
use crate::fixture::*;

/// A pod on the node's network, so that the test itself can be its server.
struct Served {
    pod: Fixture,
    listener: TcpListener,
    port: u16,
}

fn with_server(body: impl AsyncFnOnce(&Served) -> Result<()>) {
    on_node(async |node| {
        let pod = Fixture::start(node, pod("web").host_network()).await?;
        let listener = TcpListener::bind("127.0.0.1:0");
        let listener = listener.await?;
        let served = Served { pod, port: listener.local_addr()?.port(), listener };
        body(&served).await?;
        served.pod.belay.sweep_clean().await
    });
}

impl Served {
    async fn accept(&self) -> Result<TcpStream> {
        Ok(bounded("a forwarded connection", self.listener.accept()).await??.0)
    }
}

async fn read_all(socket: &mut TcpStream) -> Result<String> {
    let mut text = String::new();
    bounded("the connection to end", socket.read_to_string(&mut text)).await??;
    Ok(text)
}

#[test]
fn connections_reach_the_pods_own_loopback_in_either_family() {
    with_pod(async |pod| {
        let script =
            "echo hello >/tmp/index.html; httpd -h /tmp -p 127.0.0.1:80; httpd -h /tmp -p [::1]:81; sleep 9999";
        pod.launch("web", script, |_| ()).await?;
        for (transport, port) in [(SPDY_FORWARD, 80), (TUNNEL, 80), (SPDY_FORWARD, 81)] {
            eventually(async || {
                let mut client = pod.forward(transport).await?;
                let data = client.forward(0, port).await?;
                client.send(data, "GET / HTTP/1.0\r\n\r\n").await?;
                let page = client.rest(data).await;
                let error = client.half_close(data).await;
                ensure!(page.ends_with("\r\n\r\nhello\n"), "{page:?} {error:?}");
                assert_eq!(client.rest(data - 1).await, "");
                Ok(())
            })
            .await?;
        }
        Ok(())
    });
}

#[test]
fn fifty_connections_at_once_each_answer_after_a_half_close() {
    with_server(async |served| {
        for transport in [SPDY_FORWARD, TUNNEL] {
            let mut client = served.pod.forward(transport).await?;
            let mut open = Vec::new();
            for request in 0..50 {
                open.push((client.forward(request, served.port).await?, served.accept().await?));
            }
            for (data, mut socket) in open.into_iter().rev() {
                client.send(data, format!("from {data}")).await?;
                client.half_close(data).await?;
                let heard = read_all(&mut socket).await?;
                socket.write_all(heard.to_uppercase().as_bytes()).await?;
                drop(socket);
                assert_eq!((client.rest(data).await, client.rest(data - 1).await), (format!("FROM {data}"), "".into()));
            }
        }
        Ok(())
    });
}

#[test]
fn a_closed_port_is_reported_and_a_broken_connection_is_not() {
    with_server(async |served| {
        let mut client = served.pod.forward(SPDY_FORWARD).await?;
        let closed = client.forward(0, 9).await?;
        let error = client.rest(closed - 1).await;
        assert!(error.contains("refused"), "{error}");

        let broken = client.forward(1, served.port).await?;
        client.send(broken, "never read").await?;
        let socket = served.accept().await?;
        socket.peek(&mut [0]).await?;
        drop(socket);
        client.rest(broken).await;
        client.write(Frames::reset(broken)).await?;
        assert_eq!(client.rest(broken - 1).await, "");
        Ok(())
    });
}

#[test]
fn a_reset_a_hang_up_and_a_pod_stop_each_close_the_connection() {
    with_server(async |served| {
        let mut client = served.pod.forward(SPDY_FORWARD).await?;
        let data = client.forward(0, served.port).await?;
        let mut reset = served.accept().await?;
        let _ = client.forward(1, served.port).await?;
        let mut abandoned = served.accept().await?;
        client.write(Frames::reset(data)).await?;
        read_all(&mut reset).await?;
        drop(client);
        read_all(&mut abandoned).await?;

        let mut client = served.pod.forward(TUNNEL).await?;
        let _ = client.forward(0, served.port).await?;
        let mut stopped = served.accept().await?;
        served.pod.belay.stop(&served.pod.pod.id).await?;
        read_all(&mut stopped).await?;
        client.closed().await;
        Ok(())
    });
}

#[test]
fn each_side_slows_the_other() {
    with_server(async |served| {
        let before = served.pod.belay.census().await?;
        for transport in [SPDY_FORWARD, TUNNEL] {
            let mut client = served.pod.forward(transport).await?;
            let data = client.forward(0, served.port).await?;
            let mut socket = served.accept().await?;
            let chunk = vec![0; 1 << 16];
            let mut sent = 0;
            while let Ok(count) = tokio::time::timeout(Duration::from_millis(500), socket.write(&chunk)).await {
                sent += count?;
                ensure!(sent < IN_FLIGHT, "the daemon takes output that nobody reads");
            }
            socket.shutdown().await?;
            assert_eq!(client.count(data).await, sent);

            client.flood(data).await?;
            drop(client);
            eventually(async || served.pod.belay.census().await?.matches(&before)).await?;
        }
        Ok(())
    });
}

#[test]
fn websocket_channels_carry_the_ports_that_the_call_named() {
    with_server(async |served| {
        let url = served.pod.forward_url(&[9, served.port.into()]).await?;
        let mut client = Client::connect(&url, V4, &[]).await?;
        let mut socket = served.accept().await?;
        for (channel, port) in [(0, 9), (1, 9), (2, served.port), (3, served.port)] {
            client.expect(channel, port.to_le_bytes()).await?;
        }
        client.expect(1, "refused").await?;
        client.send(2, "?").await?;
        assert_eq!(socket.read_u8().await?, b'?');
        socket.write_all(b"answer").await?;
        drop(socket);
        assert_eq!(client.rest(2).await, "answer");
        Ok(())
    });
}

#[test]
fn a_stream_beyond_the_limit_or_without_a_port_is_refused_alone() {
    with_server(async |served| {
        let mut client = served.pod.forward(SPDY_FORWARD).await?;
        let data = client.forward(0, served.port).await?;
        let mut socket = served.accept().await?;
        let error_streams = [(2, "65536")].into_iter().chain((3..515).map(|channel| (channel, "80")));
        for (channel, port) in error_streams {
            let headers = [("streamtype", "error"), ("port", port), ("requestid", &channel.to_string())];
            let frame = client.frames.open(channel, &headers);
            client.write(frame).await?;
        }
        for channel in 0..515 {
            let refused = channel == 2 || channel == 514;
            assert_eq!(
                client.next().await,
                Some(if refused { Event::Refused(channel) } else { Event::Accepted(channel) })
            );
        }
        served.pod.logs("\"65536\" is not a port").await?;
        served.pod.logs("512 connections are open already").await?;
        client.send(data, "!").await?;
        assert_eq!(socket.read_u8().await?, b'!');
        Ok(())
    });
}

#[test]
fn streams_leave_descriptors_for_probes_and_stops() {
    with_server(async |served| {
        let belay = &served.pod.belay;
        sh(format!("prlimit --pid {} --nofile=128:", belay.pid())).await?;
        let mut client = served.pod.forward(SPDY_FORWARD).await?;
        let mut open = Vec::new();
        for request in 0..15 {
            client.forward(request, served.port).await?;
            open.push(served.accept().await?);
        }
        let (_, answer) = request(&served.pod.exec_url(&["true"], OUTPUT).await?, &SPDY.headers(), &[]).await?;
        assert!(answer.starts_with("HTTP/1.1 503"), "{answer}");
        let data = client.forward(15, served.port).await?;
        let refusal = client.rest(data - 1).await;
        assert!(refusal.contains("an eighth of belay's limit of 128 open files"), "{refusal}");
        assert_eq!(belay.shell_in(&served.pod.container, "echo alive").await?, "alive");
        Ok(belay.stop(&served.pod.pod.id).await?)
    });
}
