//! The node's processes, and small shell commands.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use crate::wait::time_limit;

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub zombie: bool,
}

impl Process {
    /// `None` if there is no such process, or it is a kernel thread.
    pub fn read(pid: u32) -> Option<Self> {
        const KERNEL_THREAD: u64 = 0x0020_0000;
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let process = Self { pid, parent: fields[1].parse().ok()?, name: name.to_owned(), zombie: fields[0] == "Z" };
        (fields[6].parse::<u64>().ok()? & KERNEL_THREAD == 0).then_some(process)
    }

    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    pub fn descends_from(&self, ancestor: u32) -> bool {
        self.pid == ancestor || Self::read(self.parent).is_some_and(|parent| parent.descends_from(ancestor))
    }

    /// The text of `/proc/PID/cgroup`.
    pub fn cgroups(&self) -> String {
        fs::read_to_string(format!("/proc/{}/cgroup", self.pid)).unwrap_or_default()
    }
}

pub fn is_running(pid: u32) -> bool {
    Process::read(pid).is_some_and(|process| !process.zombie)
}

pub fn send(pid: u32, signal: Signal) -> Result<()> {
    Ok(signal::kill(Pid::from_raw(pid.try_into()?), signal)?)
}

pub fn which(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Makes one shell word of any text.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Runs a shell script that must succeed, and returns its output without the last newline.
pub async fn sh(script: impl AsRef<str>) -> Result<String> {
    sh_within(time_limit(), script.as_ref()).await
}

pub async fn sh_within(bound: Duration, script: &str) -> Result<String> {
    let mut command = tokio::process::Command::new("bash");
    let output = command.args(["-ec", script]).stdin(Stdio::null()).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(bound, output).await.with_context(|| format!("gave up waiting for {script}"))??;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "`{script}` ended with {}: {stderr}{stdout}", output.status);
    Ok(stdout.trim_end_matches('\n').to_owned())
}

pub fn write_executable(path: &std::path::Path, text: &str) -> Result<()> {
    std::fs::create_dir_all(path.parent().context("a file has a directory")?)?;
    std::fs::write(path, text)?;
    Ok(std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755))?)
}

/// Whether the node shares its processes and cgroups with a machine that exists only for the tests, and runs systemd.
pub fn on_disposable_machine() -> bool {
    std::env::var("BELAY_TEST_MACHINE").is_ok_and(|value| value == "disposable")
}
