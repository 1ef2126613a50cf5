use belay_lab::prelude::*;
use tokio::io::AsyncWriteExt;

use crate::client::*;
use crate::fixture::*;

async fn answer(url: &str, headers: &str) -> Result<String> {
    Ok(request(url, headers, &[]).await?.1[9..12].to_owned())
}

#[test]
fn a_call_that_cannot_work_gets_no_url() {
    with_pod(async |pod| {
        pod.exec_url(&[], OUTPUT).await.refused(Code::InvalidArgument, &["cmd is empty"])?;
        pod.exec_url(&["true"], &[]).await.refused(Code::InvalidArgument, &["stdin, stdout or stderr"])?;
        pod.exec_url(&["true"], &[STDERR, RESIZE]).await.refused(Code::InvalidArgument, &["stderr"])?;
        pod.forward_url(&[65536]).await.refused(Code::InvalidArgument, &["65536"])?;
        pod.attach_url("nobody", OUTPUT).await.refused(Code::NotFound, &["nobody"])?;
        pod.belay.stop(&pod.pod.id).await?;
        pod.exec_url(&["true"], OUTPUT).await.refused(Code::FailedPrecondition, &[])?;
        pod.attach_url(&pod.container, OUTPUT).await.refused(Code::FailedPrecondition, &[])?;
        pod.forward_url(&[80]).await.refused(Code::FailedPrecondition, &[]).map(drop)
    });
}

#[test]
fn a_url_works_once_and_only_for_its_own_call() {
    with_pod(async |pod| {
        let url = pod.exec_url(&["true"], OUTPUT).await?;
        for wrong in [&url[..url.len() - 1], &url.replace("/exec/", "/attach/")] {
            assert_eq!(answer(wrong, &SPDY.headers()).await?, "404");
        }
        assert_eq!(Client::command(&url, SPDY, OUTPUT).await?.outcome().await.exit_code(), Some(0));
        assert_eq!(answer(&url, &SPDY.headers()).await?, "404");
        pod.logs("the token is unknown, used or expired").await?;
        assert!(!pod.belay.log().contains(&url[url.len() - 32..url.len() - 1]), "a token is in the log");
        Ok(())
    });
}

#[test]
fn a_request_that_cannot_be_upgraded_is_told_why() {
    with_pod(async |pod| {
        for (headers, status, cause) in [
            (String::new(), "400", "must upgrade to SPDY/3.1 or websocket"),
            (SPDY_FORWARD.headers(), "403", "must name one of: v4.channel.k8s.io"),
            (V5.headers().replace("13", "8"), "400", "version 13"),
            (format!("Padding: {}", "x".repeat(64 << 10)), "431", "too large"),
        ] {
            assert_eq!(answer(&pod.exec_url(&["true"], OUTPUT).await?, &headers).await?, status);
            pod.logs(cause).await?;
        }
        Ok(())
    });
}

#[test]
fn unused_urls_are_limited() {
    with_pod(async |pod| {
        let first = pod.exec_url(&["true"], OUTPUT).await?;
        futures_util::future::try_join_all((1..1000).map(|_| pod.forward_url(&[]))).await?;
        pod.forward_url(&[]).await.refused(Code::ResourceExhausted, &["1000"])?;
        assert_eq!(Client::command(&first, V5, OUTPUT).await?.outcome().await.exit_code(), Some(0));
        Ok(pod.forward_url(&[]).await.map(drop)?)
    });
}

#[test]
fn a_malformed_frame_closes_that_connection_alone() {
    with_pod(async |pod| {
        let mut bystander = pod.exec(SPDY, "cat", PIPES).await?;
        let resize = |text: &[u8]| [Frames::new().open_stdio(TERMINAL), Frames::data(RESIZE, text, false)].concat();
        let early = [Frames::new().open_stdio(&[STDIN]), Frames::data(STDIN, &[0; 257 << 10], false)].concat();
        for (transport, bytes, cause) in [
            (SPDY, b"\x80\x02\0\x06\0\0\0\0".to_vec(), "malformed SPDY frame: version 2 is not 3"),
            (SPDY, b"\x80\x03\0\x01\0\xff\xff\xff".to_vec(), "a control frame of 16777215 bytes is over 16384"),
            (SPDY, Frames::new().open(0, &[("streamtype", &"a".repeat(17 << 10))]), "over 16384 bytes once inflated"),
            (SPDY, Frames::new().open(0, &[("streamtype", "a\nb")]), r#"unexpected stream of type "a\nb""#),
            (SPDY, early, "over 262144 bytes came before all streams were open"),
            (SPDY, resize(b"{]"), "malformed resize message"),
            (SPDY, resize(&[&b"{"[..], &[b' '; 2000]].concat()), "a resize message is over 1024 bytes"),
            (V5, b"\x82\x01\0".to_vec(), "malformed WebSocket frame: WebSocket protocol error"),
            (V5, b"\x82\xff\0\0\0\0\x01\0\0\x01\0\0\0\0".to_vec(), "16777217 > 16777216"),
            (V5, b"\x82\x81\0\0\0\0\xff".to_vec(), "malformed half-close"),
        ] {
            let mut client = Client::connect(&pod.exec_url(&["cat"], TERMINAL).await?, transport, &[]).await?;
            // The daemon may hang up before it has read all.
            let _ = client.socket().write_all(&bytes).await;
            client.closed().await;
            pod.logs(cause).await?;
        }
        bystander.send(STDIN, "still here").await?;
        bystander.expect(STDOUT, "still here").await.map(drop)
    });
}
