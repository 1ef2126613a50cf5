//! What the daemon asks of a running container's monitor: to attach, and to reopen the log.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::handle::Container;
use super::session::{Input, Output, Peer, Session};
use crate::base::error::{Context, Result};
use crate::host::channel::Channel;
use crate::monitor::protocol::{CHUNK, Reply, Request, SOCKET};
use crate::{bail, ensure, format_err};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

impl Container {
    pub async fn reopen_log(&self) -> Result<()> {
        self.ask_monitor(Request::ReopenLog).await.map(drop)
    }

    pub async fn attach(self: &Arc<Self>, stdin: bool) -> Result<Session> {
        // A client's stdin is ignored, as by other runtimes, if the container has none.
        let monitor = self.ask_monitor(Request::Attach { stdin: stdin && self.record.stdio.stdin }).await?;
        let (session, Peer { input, output }) = Session::pair();
        tokio::spawn(async move {
            tokio::select! {
                end = copy_output(&monitor, &output) => drop(output.send(Output::End(end)).await),
                never = copy_input(input, &monitor) => match never {},
                () = output.closed() => {}
            }
        });
        Ok(session)
    }

    async fn ask_monitor(&self, request: Request<'_>) -> Result<Channel> {
        self.ensure_running()?;
        let ask = async {
            let monitor = Channel::connect(&self.bundle().join(SOCKET))?;
            monitor.send(&request.encode(), &[]).await?;
            match Reply::decode(&monitor.receive().await?.bytes) {
                Some(Reply::Done) => Ok(monitor),
                Some(Reply::Failed(why)) => bail!(Other, "{}", String::from_utf8_lossy(why)),
                _ => bail!(Precondition, "the container has ended"),
            }
        };
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, ask).await;
        answer
            .unwrap_or_else(|_| Err(format_err!(TimedOut, "no answer within {ANSWER_TIMEOUT:?}")))
            .context("asking the container's monitor")
    }
}

async fn copy_output(monitor: &Channel, client: &mpsc::Sender<Output>) -> Result<i32> {
    loop {
        let packet = Bytes::from(monitor.receive().await?.bytes);
        let output = match Reply::decode(&packet) {
            Some(Reply::Stdout(data)) => Output::Stdout(packet.slice_ref(data)),
            Some(Reply::Stderr(data)) => Output::Stderr(packet.slice_ref(data)),
            Some(Reply::Exited(code)) => return Ok(code.into()),
            _ => bail!(
                Exhausted,
                "detached: the client has stopped reading the container's output, or the monitor ended"
            ),
        };
        ensure!(client.send(output).await.is_ok(), Aborted, "the client has gone");
    }
}

/// A send fails once the monitor has hung up, which the output reports.
async fn copy_input(mut client: mpsc::Receiver<Input>, monitor: &Channel) -> std::convert::Infallible {
    while let Some(input) = client.recv().await {
        let requests = match &input {
            Input::Stdin(data) => data.chunks(CHUNK).map(Request::Stdin).collect(),
            Input::CloseStdin => vec![Request::CloseStdin],
            &Input::Resize { width, height } => vec![Request::Resize { width, height }],
        };
        for request in requests {
            let _ = monitor.send(&request.encode(), &[]).await;
        }
    }
    std::future::pending().await
}
