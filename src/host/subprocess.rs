//! Runs a short-lived program to its end, with a bound on its time and on its output.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::Duration;

use rustix::fs::MemfdFlags;
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use super::blocking;
use super::cgroup::HelperCgroup;
use super::process::Process;
use super::program::Program;
use crate::base::error::{Error, Result};
use crate::base::lock;
use crate::base::text::excerpt;
use crate::{bail, ensure, format_err};

/// How long a cancelled program may take to finish by itself. One that does leaves less to clean up.
pub const GRACE: Duration = Duration::from_millis(250);
const STDOUT_LIMIT: usize = 1 << 20;
const STDERR_KEPT: usize = 4096;

pub struct Subprocess<'a> {
    pub program: Program,
    pub input: Vec<u8>,
    /// A timeout or a cancel kills everything in here.
    pub helper_cgroup: &'a HelperCgroup,
    pub timeout: Duration,
    pub cancel: Option<&'a CancellationToken>,
    pub status: Option<&'a SubprocessStatus>,
}

/// The program that is running, if one is, for `belay explain`.
pub type SubprocessStatus = Mutex<Option<Running>>;

#[derive(Clone, Debug, Default)]
pub struct Running {
    pub program: std::path::PathBuf,
    pub pid: i32,
    pub stderr: Vec<u8>,
}

pub struct Output {
    pub code: i32,
    pub stdout: Vec<u8>,
    /// Only its end.
    pub stderr: Vec<u8>,
}

impl Output {
    /// Stdout, if the program succeeded.
    pub fn success(self) -> Result<Vec<u8>> {
        match (self.code, excerpt(&self.stderr)) {
            (0, _) => Ok(self.stdout),
            (code, stderr) if stderr.is_empty() => bail!(Other, "exit code {code}"),
            (code, stderr) => bail!(Other, "exit code {code}: {stderr}"),
        }
    }
}

pub struct Failure {
    pub error: Error,
    /// Whether the program ran at all.
    pub started: bool,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl<'a> Subprocess<'a> {
    pub fn new(program: Program, helper_cgroup: &'a HelperCgroup, timeout: Duration) -> Self {
        Self { program, input: Vec::new(), helper_cgroup, timeout, cancel: None, status: None }
    }

    /// Must be awaited to its end, or the child is left running.
    pub async fn run(mut self) -> Result<Output, Failure> {
        let program = self.program.path.clone();
        let (child, stdout, stderr) = self.start().await.map_err(|error| Failure { error, started: false })?;
        let unwatched = SubprocessStatus::default();
        let status = self.status.unwrap_or(&unwatched);
        *lock(status) = Some(Running { program, pid: child.pid(), stderr: Vec::new() });
        let cancelled = async {
            match self.cancel {
                Some(cancel) => cancel.cancelled().await,
                None => std::future::pending().await,
            }
            tokio::time::sleep(GRACE).await;
        };
        let outcome = tokio::select! {
            outcome = collect(&child, &stdout, &stderr, status) => outcome,
            () = tokio::time::sleep(self.timeout) => Err(format_err!(TimedOut, "no answer within {:?}", self.timeout)),
            () = cancelled => Err(format_err!(Aborted, "cancelled")),
        };
        let stderr = lock(status).take().unwrap_or_default().stderr;
        match outcome {
            Ok((code, stdout)) => Ok(Output { code, stdout, stderr }),
            Err(error) => {
                let killed = self.helper_cgroup.kill().await;
                child.reap_later();
                Err(Failure { error: killed.err().map_or(error.clone(), |stuck| stuck.within(error)), started: true })
            }
        }
    }

    async fn start(&mut self) -> Result<(Process, pipe::Receiver, pipe::Receiver)> {
        let program = std::mem::take(&mut self.program);
        let input = std::mem::take(&mut self.input);
        let helper_cgroup = self.helper_cgroup.clone();
        blocking(move || {
            // A file, not a pipe: the program gets all its input even if the daemon dies now.
            let stdin = File::from(rustix::fs::memfd_create(c"stdin", MemfdFlags::CLOEXEC)?);
            stdin.write_all_at(&input, 0)?;
            let ((stdout, to_stdout), (stderr, to_stderr)) = (output_pipe()?, output_pipe()?);
            let child =
                program.spawn(&helper_cgroup, [stdin.as_fd(), to_stdout.as_fd(), to_stderr.as_fd()].map(Some))?;
            Ok((child, stdout, stderr))
        })
        .await
    }
}

/// A pipe with an async end for us and a blocking one for a child.
fn output_pipe() -> io::Result<(pipe::Receiver, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    Ok((pipe::Receiver::from_owned_fd(reader.into())?, writer.into()))
}

/// Ends with the child, not with its pipes, which a descendant may hold open for ever.
async fn collect(
    child: &Process,
    stdout: &pipe::Receiver,
    stderr: &pipe::Receiver,
    status: &SubprocessStatus,
) -> Result<(i32, Vec<u8>)> {
    let mut output = Vec::new();
    let mut keep_stdout = |bytes: &[u8]| {
        ensure!(output.len() + bytes.len() <= STDOUT_LIMIT, Other, "its output is larger than the limit of 1 MiB");
        output.extend_from_slice(bytes);
        Ok(())
    };
    let mut keep_stderr = |bytes: &[u8]| {
        if let Some(Running { stderr, .. }) = lock(status).as_mut() {
            stderr.extend_from_slice(bytes);
            stderr.drain(..stderr.len().saturating_sub(STDERR_KEPT));
        }
        Ok(())
    };
    let code = tokio::select! {
        code = child.ended() => code.ok_or_else(|| format_err!(Other, "its exit code was lost"))?,
        Err(error) = follow(stdout, &mut keep_stdout) => return Err(error),
        Err(error) = follow(stderr, &mut keep_stderr) => return Err(error),
    };
    keep_stdout(&pending_bytes(stdout)?)?;
    keep_stderr(&pending_bytes(stderr)?)?;
    Ok((code, output))
}

async fn follow(pipe: &pipe::Receiver, keep: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut buffer = vec![0; 8192];
    loop {
        pipe.readable().await?;
        match pipe.try_read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => keep(&buffer[..length])?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
        // Readiness alone never yields, and a flood must not keep the timeout from firing.
        tokio::task::yield_now().await;
    }
}

/// What a pipe holds right now.
pub fn pending_bytes(pipe: impl AsFd) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; rustix::io::ioctl_fionread(&pipe)? as usize];
    let length = if bytes.is_empty() { 0 } else { rustix::io::read(&pipe, &mut bytes)? };
    bytes.truncate(length);
    Ok(bytes)
}
