//! Running a command in a container. A monitor of its own waits for it, and kills its whole tree when told to.

mod stdio;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{SetOnce, oneshot};
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use self::stdio::Ends;
use super::bundle::load_process;
use super::handle::Container;
use super::session::{Output, Peer, Session};
use crate::base::api::ExecSyncResponse;
use crate::base::error::{Context, Error, Result};
use crate::base::failpoint;
use crate::base::id::random;
use crate::host::fs;
use crate::host::process::Process;
use crate::host::quota::{EXEC_CLEANUPS, EXEC_SYNC_FILES, EXECS, FileQuota, STREAM_FILES};
use crate::monitor::client::Monitor;
use crate::monitor::protocol::{ExecJob, Job, PID_FILE, PROCESS_FILE};
use crate::{bail, ensure, format_err};

/// Both streams together; the reply must stay under kubelet's 16 MiB. The rest is read and dropped.
const SYNC_OUTPUT_LIMIT: usize = (16 << 20) - 4096;
/// What a flood on one stream leaves for the other, which may well hold the reason for it.
const SYNC_RESERVE: usize = 1 << 20;
/// The pipes of stdout and stderr, and the monitor's socket and pidfd.
const FILES: u64 = 4;
/// An exec that takes longer to start gives up its place in the quota, so that a frozen or throttled container cannot
/// hold up the probes of others.
const START_IN_SHARE: Duration = Duration::from_millis(250);
/// For a command with a timeout, how long the OCI runtime may take to start it.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the monitor may take to report the exit of a command that has ended in time.
const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an answer waits for the killed processes to be gone. The monitor goes on if that takes longer.
const KILL_WAIT: Duration = Duration::from_millis(500);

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

impl Container {
    pub async fn exec(self: &Arc<Self>, exec: Exec) -> Result<Session> {
        self.start_exec(exec, None, &STREAM_FILES).await
    }

    /// `limit` counts from the command's start, so a probe does not fail because many others are being started. At the
    /// limit the command is killed with all its descendants.
    pub async fn exec_sync(
        self: &Arc<Self>,
        command: Vec<String>,
        limit: Option<Duration>,
    ) -> Result<ExecSyncResponse> {
        let exec = Exec { command, tty: false, stdin: false };
        let mut session = self.start_exec(exec, limit, &EXEC_SYNC_FILES).await?;
        let mut reply = ExecSyncResponse::default();
        let keep = |kept: &mut Vec<u8>, other: &[u8], data: &[u8]| {
            let room = SYNC_OUTPUT_LIMIT.saturating_sub(kept.len() + other.len().max(SYNC_RESERVE));
            kept.extend_from_slice(&data[..data.len().min(room)]);
        };
        loop {
            match session.output.recv().await.ok_or_else(|| format_err!(Other, "the exec was lost"))? {
                Output::Stdout(data) => keep(&mut reply.stdout, &reply.stderr, &data),
                Output::Stderr(data) => keep(&mut reply.stderr, &reply.stdout, &data),
                Output::End(code) => return Ok(ExecSyncResponse { exit_code: code?, ..reply }),
            }
        }
    }

    async fn start_exec(
        self: &Arc<Self>,
        exec: Exec,
        limit: Option<Duration>,
        files: &'static FileQuota,
    ) -> Result<Session> {
        exec.check()?;
        self.ensure_running()?;
        let ((mut session, peer), (started, has_started)) = (Session::pair(), oneshot::channel());
        let this = self.clone();
        let run = async move {
            let output = peer.output.clone();
            let end = this.run_exec(exec, limit, files, peer, started).await;
            let _ = output.send(Output::End(end)).await;
        };
        tokio::spawn(run.instrument(self.span.clone()));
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
        files: &'static FileQuota,
        peer: Peer,
        started: oneshot::Sender<()>,
    ) -> Result<i32> {
        let mark = (1 << 40) + u64::from_ne_bytes(random()?) % (1 << 48);
        let dir = self.bundle().join(format!("exec-{mark}"));
        let ended = async {
            let client = peer.output.clone();
            let places = async { Ok::<_, Error>((self.exec_starts.acquire().await?, EXECS.acquire().await?)) };
            let (in_container, in_share) = tokio::select! {
                places = places => places?,
                () = client.closed() => bail!(Aborted, "the client has gone"),
            };
            let _files = files.reserve(FILES + u64::from(exec.stdin))?;
            let (monitor, pipes) = self.launch_exec(&exec, mark, dir.clone()).await?;
            let is_running = SetOnce::new();
            let timed_out = async {
                let _ = timeout(START_IN_SHARE, is_running.wait()).await;
                drop(in_share);
                let command = &exec.command[0];
                let limit = limit.unwrap_or(Duration::MAX);
                if timeout(START_TIMEOUT.max(limit), is_running.wait()).await.is_err() {
                    return format_err!(
                        TimedOut,
                        "command {command:?} timed out before the OCI runtime had started it"
                    );
                }
                drop(in_container);
                sleep(limit).await;
                // On a busy node the monitor's report can come long after the exit, which is not the command's fault.
                let pid_file = dir.join(PID_FILE);
                if EXEC_CLEANUPS.run(move || has_ended(&pid_file)).await == Ok(true) {
                    sleep(REPORT_TIMEOUT).await;
                }
                format_err!(TimedOut, "command {command:?} timed out after {limit:?}")
            };
            // Its pipes stay open until the kill is done. Closing them would let the command take a cut input for a
            // whole one, and end by itself with its descendants spared.
            let mut relay = std::pin::pin!(async {
                let ends = Ends::choose(pipes, monitor.report().await?.1, exec.stdin)?;
                let _ = is_running.set(());
                let _ = started.send(());
                ends.relay(&monitor, peer).await
            });
            let ended = tokio::select! {
                ended = &mut relay => ended,
                () = client.closed() => Err(format_err!(Aborted, "the client has gone")),
                error = timed_out => Err(error),
            };
            if ended.is_err() {
                let _ = timeout(KILL_WAIT, monitor.dismiss()).await;
            }
            ended
        };
        let ended = ended.await;
        if ended.is_err() {
            EXEC_CLEANUPS.run(move || fs::remove_tree(&dir)).await?;
        }
        ended.map_err(|error| if self.token.is_cancelled() { error.within("the container has ended") } else { error })
    }

    async fn launch_exec(self: &Arc<Self>, exec: &Exec, mark: u64, dir: PathBuf) -> Result<(Monitor, Ends)> {
        let _launching = self.launches.token();
        ensure!(!self.token.is_cancelled(), Precondition, "container {} is not running", self.id.short());
        let command = exec.command.clone();
        let tty = exec.tty;
        let directory = dir.clone();
        let prepare = self.at_failpoint("exec.prepare", move |this| {
            let mut process = load_process(&this.bundle())?;
            process.set_args(Some(command)).set_terminal(Some(tty));
            if let Some(env) =
                process.env_mut().as_mut().filter(|env| tty && !env.iter().any(|set| set.starts_with("TERM=")))
            {
                env.push("TERM=xterm".into());
            }
            let json = serde_json::to_vec(&process)?;
            std::fs::create_dir(&directory)
                .and_then(|()| std::fs::write(directory.join(PROCESS_FILE), json))
                .context(directory.display())?;
            Ok(process.oom_score_adj())
        });
        let oom_score_adj = prepare.await?;

        let (pipes, stdio) = Ends::pipes(exec.stdin)?;
        let helper_cgroup = self.helper_cgroup();
        let cgroups = [helper_cgroup.dir().to_owned(), self.cgroup_dir()];
        let job = Job::Exec(ExecJob {
            container: self.id.clone(),
            runtime: self.record.runtime.clone(),
            dir,
            tty,
            mark,
            cgroups,
            oom_score_adj,
        });
        let descriptors = stdio.each_ref().map(AsFd::as_fd);
        let launch = Monitor::launch(&self.node.monitor, &self.id, &helper_cgroup, job, &descriptors);
        Ok((failpoint::around("exec.launch", &self.id, launch).await?, pipes))
    }
}

/// Whether a command that was started has ended. Its monitor removes the file once it has reaped it.
fn has_ended(pid_file: &Path) -> Result<bool> {
    let Some(pid) = fs::if_exists(std::fs::read_to_string(pid_file))? else { return Ok(true) };
    Ok(Process::open(pid.trim().parse()?)?.is_none_or(|process| process.ends_within(Duration::ZERO)))
}
