//! Runs an OCI hook with the container's state in a file, instead of the OCI runtime's pipe.
//!
//! Before 1.17 crun fails if a hook ends before crun has written to that pipe, and then skips the remaining hooks. That
//! is a race for any hook that does not read its stdin.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use rustix::fs::{MemfdFlags, memfd_create};

/// `words` are the hook's path, and then its `args`, of which the first is its name. Returns only if it cannot be run.
pub fn exec(mut words: impl Iterator<Item = OsString>) -> ExitCode {
    let path = words.next().unwrap_or_default();
    let name = words.next().unwrap_or_else(|| path.clone());
    let error = match read_state() {
        Ok(state) => Command::new(&path).arg0(name).args(words).stdin(state).exec(),
        Err(error) => error,
    };
    eprintln!("running {}: {error}", path.display());
    ExitCode::from(127)
}

fn read_state() -> io::Result<File> {
    let mut state = File::from(memfd_create("state", MemfdFlags::CLOEXEC)?);
    io::copy(&mut io::stdin(), &mut state)?;
    state.rewind()?;
    Ok(state)
}
