//! A program on a terminal, driven as a person would.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::pty::{Winsize, openpty};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::process::sh;
use crate::wait::bounded;

/// Dropping it kills the program.
pub struct Terminal {
    program: Child,
    device: PathBuf,
    keyboard: File,
    screen: mpsc::UnboundedReceiver<String>,
    unread: String,
}

impl Terminal {
    /// Runs one shell command on a terminal of 24 rows and 80 columns.
    pub fn start(command: &str) -> Result<Self> {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
        let device = nix::unistd::ttyname(&pty.slave)?;
        let program = Command::new("setsid")
            .args(["--ctty", "bash", "-c", &format!("exec {command}")])
            .stdin(pty.slave.try_clone()?)
            .stdout(pty.slave.try_clone()?)
            .stderr(pty.slave)
            .kill_on_drop(true)
            .spawn()?;
        let keyboard = File::from(pty.master);
        let (mut output, (show, screen)) = (keyboard.try_clone()?, mpsc::unbounded_channel());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                let _ = show.send(String::from_utf8_lossy(&buffer[..length]).into_owned());
            }
        });
        Ok(Self { program, device, keyboard, screen, unread: String::new() })
    }

    pub fn enter(&mut self, line: &str) -> Result<()> {
        Ok(write!(self.keyboard, "{line}\r")?)
    }

    /// Waits until `text` is shown, after whatever was last waited for.
    pub async fn shows(&mut self, text: &str) -> Result<()> {
        loop {
            if let Some(start) = self.unread.find(text) {
                self.unread.drain(..start + text.len());
                return Ok(());
            }
            let more = bounded("output", self.screen.recv()).await.ok().flatten();
            self.unread += &more.with_context(|| format!("expected {text:?}, saw {:?}", self.unread))?;
        }
    }

    pub async fn exit_code(mut self) -> Result<Option<i32>> {
        Ok(bounded("the program to end", self.program.wait()).await??.code())
    }

    /// Given a remote shell, checks that it learns the terminal's size and follows a change of it.
    pub async fn check_resizing(&mut self) -> Result<()> {
        for (rows, columns) in [(24, 80), (50, 132)] {
            sh(format!("stty --file {} rows {rows} cols {columns}", self.device.display())).await?;
            let wait = format!(r#"until [ "$(stty size)" = "{rows} {columns}" ]; do sleep 0.05; done"#);
            self.enter(&format!("{wait}; echo got-$(stty size)"))?;
            self.shows(&format!("got-{rows} {columns}")).await?;
        }
        Ok(())
    }
}
