//! Settings for glibc's allocator, which only the environment of a starting program can change.
//!
//! By default each thread gets a heap and a cache of freed memory, which grow for hours, and large blocks soon stop
//! going back to the kernel. Our threads spend their time in system calls and gain nothing by that.
//!
//! `mallopt` cannot turn the caches off. What they hold is scattered over the heap, and pins pages after many pulls.

use std::os::unix::process::CommandExt;
use std::process::Command;

use super::sys::{self, SingleThreaded};
use crate::base::error::{Context, Result};

const VARIABLE: &str = "GLIBC_TUNABLES";
const TUNABLES: &str = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:glibc.malloc.mmap_threshold=1048576";

/// Runs this program again with the settings, unless the variable is set. It then takes the variable out of the
/// environment, so that no plugin inherits it. Call it before any thread is started.
pub fn restart_with_tunables() -> Result<()> {
    // A setuid program loses the variable, and would restart for ever.
    if std::env::var_os(VARIABLE).is_none()
        && nix::unistd::getuid().is_root()
        && let Ok(program) = std::env::current_exe()
    {
        let _ = Command::new(program).args(std::env::args_os().skip(1)).env(VARIABLE, TUNABLES).exec();
    }
    sys::remove_variable(SingleThreaded::check().context("checking for other threads")?, VARIABLE);
    Ok(())
}
