//! Finding an OCI runtime, and asking what it is.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::base::error::Result;
use crate::base::text::excerpt;
use crate::host::cgroup::{Cgroups, Driver};
use crate::host::process::Process;
use crate::host::program::{find_on_path, find_program};
use crate::host::subprocess::pending_bytes;
use crate::monitor::kernel::Kernel;
use crate::monitor::protocol::Runtime;
use crate::{bail, ensure, format_err};

const VERSION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct OciRuntime {
    pub call: Runtime,
    /// The first line of its `--version`.
    pub version: String,
}

impl OciRuntime {
    /// The default runtime. `wanted` is a name on PATH or a path. Without it: crun if it works on this host, else runc.
    pub fn choose(wanted: Option<&Path>, cgroups: &Cgroups, root: &Path) -> Result<Self> {
        let candidates = wanted.map_or(vec![Path::new("crun"), Path::new("runc")], |wanted| vec![wanted]);
        let mut objections = Vec::new();
        for name in candidates {
            let objection = match Self::examine(name, cgroups, root) {
                Ok(Self { call: Runtime { kernel, .. }, .. }) if !kernel.features().default_runtime => {
                    format_err!(Other, "{kernel} can only be a runtime-handler")
                }
                Ok(runtime) => return Ok(runtime),
                Err(objection) => objection,
            };
            objections.push(format!("{}: {objection}", name.display()));
        }
        bail!(
            Precondition,
            "no usable OCI runtime ({}); install runc, or name one with --oci-runtime",
            objections.join("; ")
        )
    }

    /// Fails if the program is missing, or is known not to work with these cgroups.
    pub(super) fn examine(name: &Path, cgroups: &Cgroups, root: &Path) -> Result<Self> {
        let path = locate(name)?;
        let about = ask_version(&path)?;
        if about.starts_with("crun") {
            ensure!(!cgroups.is_split(), Other, "it refuses hybrid cgroups that have a controller on v2");
            let has_ebpf = about.contains("+EBPF");
            ensure!(!cgroups.is_unified() || has_ebpf, Other, "built without eBPF, which cgroup v2 needs");
            ensure!(cgroups.driver != Driver::Systemd || about.contains("+SYSTEMD"), Other, "built without systemd");
        }
        let mut call = Runtime { kernel: Kernel::from_version(&about), ..command_line(path, cgroups, root) };
        call.systemd &= call.kernel.features().systemd_driver;
        Ok(Self { call, version: about.lines().next().unwrap_or_default().into() })
    }
}

pub(super) fn locate(name: &Path) -> Result<PathBuf> {
    let found = if name.components().count() > 1 { find_program(name, ["."]) } else { find_on_path(name) };
    Ok(std::path::absolute(found.ok_or_else(|| format_err!(NotFound, "not installed"))?)?)
}

pub(super) fn command_line(path: PathBuf, cgroups: &Cgroups, root: &Path) -> Runtime {
    Runtime {
        path,
        root: root.into(),
        systemd: cgroups.driver == Driver::Systemd,
        args: Vec::new(),
        kernel: Kernel::Host,
    }
}

fn ask_version(program: &Path) -> Result<String> {
    let mut command = Command::new(program);
    command.arg("--version").env_remove("NOTIFY_SOCKET");
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let has_ended = Process::open(child.id() as i32)?.is_none_or(|process| process.ends_within(VERSION_TIMEOUT));
    if !has_ended {
        child.kill()?;
    }
    let status = child.wait()?;
    ensure!(has_ended, TimedOut, "--version gave no answer within {VERSION_TIMEOUT:?}");
    let complaint = child.stderr.map(pending_bytes).transpose()?.unwrap_or_default();
    ensure!(status.success(), Other, "--version failed: {}", excerpt(&complaint));
    Ok(String::from_utf8_lossy(&child.stdout.map(pending_bytes).transpose()?.unwrap_or_default()).into())
}
