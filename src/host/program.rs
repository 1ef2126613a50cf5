//! Finding a program, and starting it in a tracking cgroup.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::cgroup::HelperCgroup;
use super::process::Process;
use super::sys;
use crate::base::error::{Context, Result};

/// A program to run with the daemon's environment.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub path: PathBuf,
    /// The first is the name that the program sees as its own.
    pub args: Vec<OsString>,
    pub env: Vec<(&'static str, OsString)>,
}

impl Program {
    pub fn new<A: Into<OsString>>(path: impl Into<PathBuf>, args: impl IntoIterator<Item = A>) -> Self {
        let path = path.into();
        Self {
            args: [path.clone().into()].into_iter().chain(args.into_iter().map(A::into)).collect(),
            path,
            env: vec![],
        }
    }

    /// Starts the program inside `helper cgroup`; absent stdio is `/dev/null`. It blocks until the exec, and an error means
    /// that the program never ran.
    pub fn spawn(&self, helper_cgroup: &HelperCgroup, stdio: [Option<BorrowedFd>; 3]) -> Result<Process> {
        let spawn = || -> Result<Process> {
            let null = File::options().read(true).write(true).open("/dev/null")?;
            let cgroups = helper_cgroup.open()?;
            let launch = sys::Launch {
                program: &c_string(&self.path)?,
                args: &self.args.iter().map(c_string).collect::<io::Result<Vec<_>>>()?,
                env: &self.environment()?,
                stdio: stdio.map(|fd| fd.unwrap_or(null.as_fd())),
                cgroup: cgroups.v2.as_ref().map(AsFd::as_fd),
                v1_tasks: &cgroups.v1_tasks,
            };
            // An installer may still have the file open for writing.
            let mut tries = 0..50;
            loop {
                match sys::launch(&launch) {
                    Err(busy) if busy.kind() == io::ErrorKind::ExecutableFileBusy && tries.next().is_some() => {
                        std::thread::sleep(Duration::from_millis(20));
                    }
                    launched => return Ok(launched.map(|(pid, pidfd)| Process { pid, pidfd })?),
                }
            }
        };
        spawn().with_context(|| format!("starting {}", self.path.display()))
    }

    fn environment(&self) -> io::Result<Vec<CString>> {
        // These speak to the daemon alone; an OCI runtime would take them for its container's.
        const OURS: [&str; 4] = ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES"];
        let is_replaced = |name: &OsStr| OURS.iter().chain(self.env.iter().map(|(set, _)| set)).any(|set| name == *set);
        let inherited = std::env::vars_os().filter(|(name, _)| !is_replaced(name));
        let added = self.env.iter().map(|(name, value)| (name.into(), value.clone()));
        inherited.chain(added).map(|(name, value)| c_string([name, value].join(OsStr::new("=")))).collect()
    }
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// The first executable file called `name` in `dirs`.
pub fn find_program(name: impl AsRef<Path>, dirs: impl IntoIterator<Item = impl AsRef<Path>>) -> Option<PathBuf> {
    let is_program = |file: std::fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    dirs.into_iter().map(|dir| dir.as_ref().join(&name)).find(|path| path.metadata().is_ok_and(is_program))
}

pub fn find_on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    find_program(name, std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()))
}
