//! Running a command in a container. A monitor of its own waits for it, and kills its whole tree when told to.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Container;
use super::bundle::load_process;
use super::session::{Input, Output, Peer, Session};
use crate::base::api::ExecSyncResponse;
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::base::id::random;
use crate::host::{blocking, fs, resize_terminal, sys};
use crate::monitor::client::Monitor;
use crate::monitor::protocol::{CHUNK, END_OF_FILE_KEY, ExecOrder, Order, PROCESS_FILE, Report};
use crate::{bail, ensure, error};

/// Both streams together; the reply must stay under kubelet's 16 MiB. The rest is read and dropped.
const SYNC_OUTPUT_LIMIT: usize = (16 << 20) - 4096;
/// What a flood on one stream leaves for the other, which may well hold the reason for it.
const SYNC_RESERVE: usize = 1 << 20;
/// After the command has ended, how long and how much its background children may still write.
const LINGER: (Duration, usize) = (Duration::from_millis(250), 2 << 20);
const KILL_PATIENCE: Duration = Duration::from_secs(15);

pub struct Exec {
    pub command: Vec<String>,
    pub tty: bool,
    pub stdin: bool,
}

impl Exec {
    pub fn check(&self) -> Result<()> {
        ensure!(!self.command.is_empty(), Invalid, "cmd is empty");
        ensure!(!self.command.iter().any(|word| word.contains('\0')), Invalid, "cmd has a NUL character");
        Ok(())
    }
}

type End = AsyncFd<OwnedFd>;

/// Our ends of the command's stdio.
struct Ends {
    stdin: Option<End>,
    stdout: End,
    stderr: Option<End>,
    is_terminal: bool,
}

impl Container {
    pub async fn exec(self: &Arc<Self>, exec: Exec) -> Result<Session> {
        self.start_exec(exec, None).await
    }

    /// When this returns a timeout, the command and all its descendants are dead.
    pub async fn exec_sync(
        self: &Arc<Self>,
        command: Vec<String>,
        limit: Option<Duration>,
    ) -> Result<ExecSyncResponse> {
        let mut session = self.start_exec(Exec { command, tty: false, stdin: false }, limit).await?;
        let mut reply = ExecSyncResponse::default();
        let keep = |kept: &mut Vec<u8>, other: &[u8], data: &[u8]| {
            let room = SYNC_OUTPUT_LIMIT.saturating_sub(kept.len() + other.len().max(SYNC_RESERVE));
            kept.extend_from_slice(&data[..data.len().min(room)]);
        };
        loop {
            match session.output.recv().await.ok_or_else(|| error!(Other, "the exec was lost"))? {
                Output::Stdout(data) => keep(&mut reply.stdout, &reply.stderr, &data),
                Output::Stderr(data) => keep(&mut reply.stderr, &reply.stdout, &data),
                Output::End(code) => return Ok(ExecSyncResponse { exit_code: code?, ..reply }),
            }
        }
    }

    async fn start_exec(self: &Arc<Self>, exec: Exec, limit: Option<Duration>) -> Result<Session> {
        exec.check()?;
        self.ensure_running()?;
        let ((session, peer), (started, has_started)) = (Session::pair(), oneshot::channel());
        let this = self.clone();
        let run = async move {
            let output = peer.output.clone();
            let end = this.run_exec(exec, limit, peer, started).await;
            let _ = output.send(Output::End(end)).await;
        };
        tokio::spawn(run.instrument(self.span.clone()));
        let mut session = session;
        match has_started.await {
            Ok(()) => Ok(session),
            Err(_) => match session.output.recv().await {
                Some(Output::End(Err(error))) => Err(error),
                _ => bail!(Other, "the exec was lost"),
            },
        }
    }

    async fn run_exec(
        self: &Arc<Self>,
        exec: Exec,
        limit: Option<Duration>,
        peer: Peer,
        started: oneshot::Sender<()>,
    ) -> Result<i32> {
        let mark = (1 << 40) + u64::from_ne_bytes(random()?) % (1 << 48);
        let dir = self.bundle().join(format!("exec-{mark}"));
        let ended = async {
            let (monitor, pipes) = self.launch_exec(&exec, mark, dir.clone()).await?;
            let client = peer.output.clone();
            // Its pipes stay open until the kill is done. Closing them would let the command take a cut input for a
            // whole one, and end by itself with its descendants spared.
            let mut relay = std::pin::pin!(async {
                let ends = Ends::choose(pipes, monitor.report().await?.1, exec.stdin)?;
                let _ = started.send(());
                ends.relay(&monitor, peer).await
            });
            let ended = tokio::select! {
                ended = &mut relay => ended,
                () = client.closed() => Err(error!(Aborted, "the client has gone")),
                () = sleep(limit.unwrap_or(Duration::MAX)) => {
                    Err(error!(TimedOut, "command {:?} timed out after {:?}", exec.command[0], limit.unwrap_or_default()))
                }
            };
            if ended.is_err() {
                let _ = timeout(KILL_PATIENCE, monitor.dismiss()).await;
            }
            ended
        };
        let ended = ended.await;
        if ended.is_err() {
            blocking(move || fs::remove_tree(&dir)).await?;
        }
        ended.map_err(|error| if self.halt.is_cancelled() { error.within("the container has ended") } else { error })
    }

    async fn launch_exec(self: &Arc<Self>, exec: &Exec, mark: u64, dir: PathBuf) -> Result<(Monitor, Ends)> {
        let _launching = self.launches.read().await;
        ensure!(!self.halt.is_cancelled(), Precondition, "container {} is not running", self.id.short());
        let (command, tty, folder) = (exec.command.clone(), exec.tty, dir.clone());
        let prepare = self.effect("exec.prepare", move |this| {
            let mut process = load_process(&this.bundle())?;
            process.set_args(Some(command)).set_terminal(Some(tty));
            if let Some(env) =
                process.env_mut().as_mut().filter(|env| tty && !env.iter().any(|set| set.starts_with("TERM=")))
            {
                env.push("TERM=xterm".into());
            }
            let json = serde_json::to_vec(&process)?;
            std::fs::create_dir(&folder)
                .and_then(|()| std::fs::write(folder.join(PROCESS_FILE), json))
                .context(folder.display())?;
            Ok(process.oom_score_adj())
        });
        let oom_score_adj = prepare.await?;

        let ((their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let stdin = exec.stdin.then(|| open_end(stdin.into())).transpose()?;
        let their_stdin: OwnedFd = if exec.stdin { their_stdin.into() } else { File::open("/dev/null")?.into() };
        let pipes = Ends {
            stdin,
            stdout: open_end(stdout.into())?,
            stderr: Some(open_end(stderr.into())?),
            is_terminal: false,
        };
        let (node, tracker) = (self.node(), self.tracker());
        let cgroups = [tracker.dir().to_owned(), node.cgroups.members_dir(&self.record.cgroup)];
        let order = Order::Exec(ExecOrder {
            container: self.id.clone(),
            runtime: self.record.runtime.clone(),
            dir,
            tty,
            mark,
            cgroups,
            oom_score_adj,
        });
        let stdio = [their_stdin.as_fd(), their_stdout.as_fd(), their_stderr.as_fd()];
        let descriptors = [&stdio, self.runtime_copy().as_slice()].concat();
        let launch = Monitor::launch(&node.monitor, &self.id, &tracker, order, &descriptors);
        Ok((failpoint::around("exec.launch", &self.id, launch).await?, pipes))
    }
}

fn open_end(pipe: OwnedFd) -> io::Result<End> {
    crate::host::share_pipe(&pipe)?;
    rustix::io::ioctl_fionbio(&pipe, true)?;
    sys::watch(pipe)
}

impl Ends {
    fn choose(pipes: Self, terminal: Option<OwnedFd>, stdin: bool) -> Result<Self> {
        let Some(terminal) = terminal else { return Ok(pipes) };
        let stdin = stdin.then(|| sys::watch(terminal.try_clone()?)).transpose()?;
        Ok(Self { stdin, stdout: sys::watch(terminal)?, stderr: None, is_terminal: true })
    }

    /// Moves data until the command has ended and its output is delivered.
    async fn relay(mut self, monitor: &Monitor, peer: Peer) -> Result<i32> {
        let (stdin, ended) = (self.stdin.take(), CancellationToken::new());
        let wait = async {
            let report = monitor.report().await;
            ended.cancel();
            match report? {
                (Report::Exited(code), _) => Ok(code),
                (other, _) => bail!(Other, "the monitor reported {other:?}"),
            }
        };
        let stdout = copy_output(Some(&self.stdout), Output::Stdout, &peer.output, &ended);
        let stderr = copy_output(self.stderr.as_ref(), Output::Stderr, &peer.output, &ended);
        tokio::select! {
            (code, (), ()) = async { tokio::join!(wait, stdout, stderr) } => code,
            never = copy_input(peer.input, stdin, self.is_terminal.then_some(&self.stdout)) => match never {},
        }
    }
}

async fn copy_output(
    end: Option<&End>,
    wrap: fn(Bytes) -> Output,
    client: &mpsc::Sender<Output>,
    ended: &CancellationToken,
) {
    let Some(end) = end else { return };
    let (patience, mut allowance) = LINGER;
    let mut lingered = std::pin::pin!(async {
        ended.cancelled().await;
        sleep(patience).await;
    });
    let (mut is_late, read) = (false, |fd: &OwnedFd| {
        let mut data = Vec::with_capacity(CHUNK);
        rustix::io::read(fd, rustix::buffer::spare_capacity(&mut data))?;
        io::Result::Ok(data)
    });
    while allowance > 0 {
        // Past the deadline nothing is waited for, but what the command wrote is delivered however slow the client.
        let data = tokio::select! {
            () = std::future::ready(()), if is_late => read(end.get_ref()),
            data = end.async_io(Interest::READABLE, read), if !is_late => data,
            () = &mut lingered, if !is_late => { is_late = true; continue }
        };
        // A terminal ends with EIO.
        let Some(data) = data.ok().filter(|data| !data.is_empty()) else { return };
        allowance = allowance.saturating_sub(if ended.is_cancelled() { data.len() } else { 0 });
        if client.send(wrap(data.into())).await.is_err() {
            return;
        }
    }
}

async fn copy_input(
    mut input: mpsc::Receiver<Input>,
    mut stdin: Option<End>,
    terminal: Option<&End>,
) -> std::convert::Infallible {
    while let Some(message) = input.recv().await {
        match message {
            Input::Stdin(data) => write_all(stdin.as_ref(), &data).await,
            Input::CloseStdin => {
                write_all(stdin.take().as_ref().filter(|_| terminal.is_some()), &[END_OF_FILE_KEY]).await
            }
            Input::Resize { width, height } => {
                terminal.into_iter().for_each(|terminal| resize_terminal(terminal, width, height))
            }
        }
    }
    std::future::pending().await
}

/// A command need not read its input; what it leaves is dropped.
async fn write_all(end: Option<&End>, mut data: &[u8]) {
    while let Some(end) = end.filter(|_| !data.is_empty()) {
        let Ok(mut ready) = end.writable().await else { return };
        match rustix::io::write(end, data) {
            Ok(length) => data = &data[length..],
            Err(Errno::AGAIN) if !ready.ready().is_write_closed() => ready.clear_ready(),
            Err(_) => return,
        }
    }
}
