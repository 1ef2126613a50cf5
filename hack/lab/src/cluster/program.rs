//! One of Kubernetes' programs, running in the background with its output in the node's logs.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::process::{Child, Command};

use crate::node::Node;
use crate::process::which;

pub struct Program {
    name: &'static str,
    launcher: Vec<OsString>,
    args: Vec<OsString>,
    log: PathBuf,
    child: Option<Child>,
}

impl Program {
    pub fn new(node: &Node, name: &'static str) -> Self {
        Self { name, launcher: Vec::new(), args: Vec::new(), log: node.log_path(name), child: None }
    }

    /// Starts the program through one that ends in `exec`.
    pub fn through(mut self, launcher: &[&str]) -> Self {
        self.launcher = launcher.iter().map(OsString::from).collect();
        self
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().into());
        self
    }

    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut flag = OsString::from(format!("--{name}="));
        flag.push(value);
        self.arg(flag)
    }

    pub fn flags(self, flags: &[&str]) -> Self {
        flags.iter().fold(self, |program, flag| program.arg(format!("--{flag}")))
    }

    pub fn start(mut self) -> Result<Self> {
        self.spawn()?;
        Ok(self)
    }

    pub fn spawn(&mut self) -> Result<()> {
        let name = self.name;
        let path = which(name).with_context(|| format!("{name} is not on PATH; hack/test installs it"))?;
        let words = [&self.launcher[..], &[path.into()], &self.args].concat();
        let log = File::options().create(true).append(true).open(&self.log)?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        self.child = Some(command.kill_on_drop(true).spawn()?);
        Ok(())
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref()?.id()
    }

    /// Fails if the program has ended.
    pub fn check(&mut self) -> Result<()> {
        match self.child.as_mut().context("not started")?.try_wait()? {
            Some(status) => bail!("{} ended with {status}", self.name),
            None => Ok(()),
        }
    }

    pub async fn kill(&mut self) -> Result<()> {
        Ok(self.child.take().context("not started")?.kill().await?)
    }
}
