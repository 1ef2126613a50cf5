//! Starts, kills and restarts a CRI runtime on the node.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MntFlags, umount2};
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::process::{Child, Command};

use crate::census::{Census, Kind, mount_points};
use crate::cni::Cni;
use crate::cri::Cri;
use crate::node::Node;
use crate::process::on_disposable_machine;
use crate::process::{self, Process, sh};
use crate::wait::{bounded, eventually};

/// Runs the `runsc` on PATH, around a fault of Debian's build.
pub const RUNSC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/wrappers/runsc.sh");

/// `$BELAY_BIN`, or else the `belay` that was built along with this program.
pub fn belay_binary() -> PathBuf {
    std::env::var_os("BELAY_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let program = std::env::current_exe().expect("this program has a path");
        let beside = program.ancestors().skip(1).take(2).map(|dir| dir.join("belay")).find(|path| path.is_file());
        beside.expect("belay has been built")
    })
}

/// How to start a runtime.
pub struct Launcher<'a> {
    node: &'a Node,
    name: String,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    envs: Vec<(OsString, OsString)>,
    pub socket: PathBuf,
    /// Survives a reboot.
    pub root: PathBuf,
    /// Does not.
    pub state: PathBuf,
}

impl Node {
    /// Starts belay with the usual settings.
    pub async fn belay(&self) -> Result<Daemon> {
        self.launcher().start().await
    }

    /// Belay's usual settings, to be changed before it starts.
    pub fn launcher(&self) -> Launcher<'_> {
        Launcher::belay(self)
    }
}

impl<'a> Launcher<'a> {
    /// Any runtime. It is for the caller to tell it of `root`, `state` and `socket`.
    pub fn new(node: &'a Node, name: &str, program: impl AsRef<OsStr>) -> Self {
        let root = node.dir.join(name);
        let state = Path::new("/run").join(name);
        let socket = state.join(format!("{name}.sock"));
        let command = vec![program.as_ref().into()];
        Self { node, name: name.into(), command, envs: Vec::new(), socket, root, state }
    }

    /// `$BELAY_TEST_OCI_RUNTIME` picks the OCI runtime for tests that do not.
    fn belay(node: &'a Node) -> Self {
        let launcher = Self::new(node, "belay", belay_binary()).arg("serve");
        let root = launcher.root.clone();
        let state = launcher.state.clone();
        let socket = launcher.socket.clone();
        let launcher = launcher
            .flag("--root", root)
            .flag("--state", state)
            .flag("--socket", socket)
            .flag("--cni-conf-dir", &node.cni.conf_dir)
            .flag("--cni-bin-dir", &node.cni.bin_dir)
            .flag("--registry-config-dir", node.registry_config_dir());
        match std::env::var("BELAY_TEST_OCI_RUNTIME") {
            Ok(runtime) => launcher.oci_runtime(runtime),
            Err(_) => launcher,
        }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.push(arg.as_ref().into());
        self
    }

    /// Sets a flag, in place of any value that it had.
    pub fn flag(mut self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        if let Some(index) = self.command.iter().position(|arg| arg == flag) {
            self.command.drain(index..index + 2);
        }
        // The census looks in these directories.
        match flag {
            "--root" => self.root = value.as_ref().into(),
            "--state" => self.state = value.as_ref().into(),
            _ => {}
        }
        self.arg(flag).arg(value)
    }

    pub fn env(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        self.envs.push((key.into(), value.as_ref().into()));
        self
    }

    /// Starts the daemon through a program that ends in `exec`, such as `prlimit`.
    pub fn through(mut self, prefix: &[&str]) -> Self {
        self.command.splice(..0, prefix.iter().map(OsString::from));
        self
    }

    pub fn oci_runtime(self, runtime: impl AsRef<OsStr>) -> Self {
        self.flag("--oci-runtime", runtime)
    }

    pub fn del_hold(self, hold: &str) -> Self {
        self.flag("--cni-del-hold", hold)
    }

    /// Adds the handler `gvisor`.
    pub fn gvisor(self) -> Self {
        self.arg(format!("--runtime-handler=gvisor={RUNSC}"))
    }

    /// Puts the OCI runtime behind the gates in `node.oci`.
    pub fn gated_oci_runtime(self) -> Result<Self> {
        let usual = if process::which("crun").is_some() { "crun" } else { "runc" };
        let wrapper = self.node.wrap_oci_runtime(&std::env::var("BELAY_TEST_OCI_RUNTIME").unwrap_or(usual.into()))?;
        Ok(self.oci_runtime(wrapper))
    }

    /// Connects a debug build's failpoints to `node.failpoints`.
    pub fn failpoints(self) -> Self {
        let address = self.node.failpoints.address();
        self.env("BELAY_FAILPOINTS", address)
    }

    /// Starts the daemon, waits until it answers, and takes the baseline census.
    pub async fn start(self) -> Result<Daemon> {
        let Self { node, name, command, envs, socket, root, state } = self;
        let cri = Cri::new(&socket);
        let cni = node.cni.clone();
        let log = node.log_path(&name);
        let baseline = Census::default();
        let mut daemon = Daemon { cri, root, state, command, baseline, envs, cni, log, child: None };
        daemon.start().await?;
        daemon.mark_baseline().await?;
        Ok(daemon)
    }

    /// Runs a daemon that must refuse to start, and returns what it said.
    pub async fn refusal(self) -> Result<String> {
        let output = bounded("the daemon to refuse", command(&self.command, &self.envs).output()).await??;
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        ensure!(matches!(output.status.code(), Some(1 | 2)), "the daemon ended with {}: {said}", output.status);
        Ok(said)
    }
}

fn command(words: &[OsString], envs: &[(OsString, OsString)]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(envs.iter().cloned()).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A runtime on the node. It derefs to its client.
pub struct Daemon {
    pub cri: Cri,
    pub root: PathBuf,
    pub state: PathBuf,
    /// What the next `start` runs.
    pub command: Vec<OsString>,
    pub baseline: Census,
    envs: Vec<(OsString, OsString)>,
    cni: Cni,
    log: PathBuf,
    child: Option<Child>,
}

impl Deref for Daemon {
    type Target = Cri;

    fn deref(&self) -> &Cri {
        &self.cri
    }
}

impl Daemon {
    pub fn pid(&self) -> u32 {
        self.child.as_ref().and_then(Child::id).expect("the daemon is running")
    }

    /// All that the daemon has printed, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("the daemon has a log")).into_owned()
    }

    /// Starts the daemon without waiting for it.
    pub fn spawn(&mut self) -> Result<()> {
        ensure!(self.child.is_none(), "the daemon is already running");
        let log = File::options().create(true).append(true).open(&self.log)?;
        let child = command(&self.command, &self.envs).stdout(log.try_clone()?).stderr(log).spawn();
        self.child = Some(child.with_context(|| format!("starting {:?}", self.command[0]))?);
        Ok(())
    }

    pub async fn start(&mut self) -> Result<()> {
        self.spawn()?;
        self.ready().await
    }

    /// Waits until the daemon answers.
    pub async fn ready(&mut self) -> Result<()> {
        let child = self.child.as_mut().context("the daemon is not running")?;
        let ended = tokio::select! {
            answered = eventually(async || Ok(self.cri.version().await?)) => return answered.map(drop),
            ended = child.wait() => ended?,
        };
        self.child = None;
        bail!("the daemon ended with {ended}: {}", self.log().lines().last().unwrap_or(""))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        process::send(self.pid(), signal)
    }

    /// Waits for the daemon's end.
    pub async fn ended(&mut self) -> Result<ExitStatus> {
        let mut child = self.child.take().context("the daemon is not running")?;
        Ok(bounded("the daemon to end", child.wait()).await??)
    }

    /// SIGTERM, which must end the daemon cleanly.
    pub async fn terminate(&mut self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        let status = self.ended().await?;
        ensure!(status.success(), "after SIGTERM the daemon ended with {status}");
        Ok(())
    }

    /// SIGKILL.
    pub async fn kill(&mut self) -> Result<()> {
        self.signal(Signal::SIGKILL)?;
        self.ended().await.map(drop)
    }

    /// SIGKILL, then a new start.
    pub async fn crash(&mut self) -> Result<()> {
        self.kill().await?;
        self.start().await
    }

    /// Does to the runtime what a reboot would, short of losing writes: its processes, mounts, cgroups, NAT rules and
    /// state directory go, and its root and the leases stay. Call `start` to boot.
    pub async fn power_off(&mut self) -> Result<()> {
        if self.child.is_some() {
            self.kill().await?;
        }
        eventually(async || kill_orphans()).await?;
        let left = self.census().await?.beyond(&self.baseline);
        let is_the_runtimes = |mount: &&PathBuf| left.names(Kind::Mount).any(|name| Path::new(name) == *mount);
        for mount in mount_points()?.iter().rev().filter(is_the_runtimes) {
            let _ = umount2(mount, MntFlags::MNT_DETACH);
        }
        left.names(Kind::File).filter(|file| file.starts_with(crate::netns::PINS)).try_for_each(fs::remove_file)?;
        let cgroups: Vec<&str> = left.names(Kind::Cgroup).collect();
        let remove = |dir: &&str| if Path::new(dir).exists() { fs::remove_dir(dir) } else { Ok(()) };
        eventually(async || Ok(cgroups.iter().rev().try_for_each(remove)?)).await?;
        sh("for tables in iptables ip6tables; do $tables -t nat -F; $tables -t nat -X; done").await?;
        Ok(fs::remove_dir_all(&self.state)?)
    }

    pub async fn reboot(&mut self) -> Result<()> {
        self.power_off().await?;
        self.start().await
    }

    pub async fn census(&self) -> Result<Census> {
        Census::take(&self.cni, self.child.as_ref().and_then(Child::id), &[&self.root, &self.state]).await
    }

    /// Takes what the node holds now as the baseline: after a pull, say.
    pub async fn mark_baseline(&mut self) -> Result<()> {
        self.baseline = self.census().await?;
        Ok(())
    }

    /// Runs `belay ARGUMENTS` against this daemon, as a shell line.
    pub async fn tool(&self, arguments: &str) -> Result<String> {
        sh(format!("exec {:?} {arguments} --socket {:?}", belay_binary(), self.socket)).await
    }

    /// What `belay pulls` lists.
    pub async fn pulls(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.tool("pulls -o json").await?.parse::<Value>()?["pulls"].take())?)
    }

    /// The ids of the sandboxes whose CNI DEL is deferred, as `belay pods` lists them.
    pub async fn deferred_dels(&self) -> Result<Vec<String>> {
        let pods: Vec<Value> =
            serde_json::from_value(self.tool("pods -o json").await?.parse::<Value>()?["pods"].take())?;
        let deferred = pods.iter().filter(|pod| pod["phase"] == "del-deferred");
        Ok(deferred.filter_map(|pod| pod["id"].as_str().map(Into::into)).collect())
    }

    pub async fn no_deferred_del_is_left(&self) -> Result<()> {
        eventually(async || {
            let left = self.deferred_dels().await?;
            ensure!(left.is_empty(), "{} DELs are deferred, among them that of {}", left.len(), left[0]);
            Ok(())
        })
        .await
    }

    /// What a stopped pull keeps is listed, and so no leak. Whatever remains after this is one.
    pub async fn discard_stopped_pulls(&self) -> Result<()> {
        let has_any = fs::read_dir(self.root.join("images/pulls")).is_ok_and(|mut records| records.next().is_some());
        if has_any && self.child.is_some() { self.tool("pulls --discard").await.map(drop) } else { Ok(()) }
    }

    /// Waits for the census to be back at its baseline. It polls because the kernel frees a network namespace late.
    pub async fn clean(&self) -> Result<()> {
        eventually(async || {
            self.discard_stopped_pulls().await?;
            self.census().await?.matches(&self.baseline)
        })
        .await
    }

    /// `sweep`, then `clean`.
    pub async fn sweep_clean(&self) -> Result<()> {
        self.sweep().await?;
        self.clean().await
    }
}

/// With the daemon dead, all that it started has passed to PID 1. Succeeds once none of that is left.
fn kill_orphans() -> Result<()> {
    let me = Process::read(std::process::id()).context("this process is in /proc")?;
    let is_orphan = |process: &Process| !process.descends_from(me.pid) && !me.descends_from(process.pid);
    let is_a_pods = |process: &Process| {
        !on_disposable_machine() || ["belay", "crio-"].iter().any(|name| process.cgroups().contains(name))
    };
    let orphans: Vec<Process> = Process::all().into_iter().filter(is_orphan).filter(is_a_pods).collect();
    // Stopping all first keeps a monitor from seeing its container die, which no power cut would allow.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        orphans.iter().for_each(|orphan| drop(process::send(orphan.pid, signal)));
    }
    ensure!(orphans.is_empty(), "still running: {orphans:?}");
    Ok(())
}
