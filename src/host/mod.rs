//! Namespaces, cgroups, mounts, files and processes. The only module that may contain `unsafe`.

pub mod allocator;
pub mod cgroup;
pub mod channel;
pub mod flush;
pub mod fs;
pub mod layout;
pub mod link;
pub mod mount;
pub mod namespace;
pub mod process;
pub mod program;
pub mod propagation;
pub mod quota;
pub mod record;
pub mod selinux;
pub mod socket;
pub mod stderr;
pub mod subprocess;
pub mod sys;
pub mod threads;

use crate::base::error::{Context, Result};

/// The first kernel whose overlayfs takes id-mapped layers.
pub const USER_NAMESPACES_SINCE: (u32, u32) = (5, 19);

/// Runs blocking work off the async threads, inside the caller's tracing span. It runs to its end even if the
/// returned future is dropped. Work that can be slow or plentiful belongs in a [`quota::ThreadQuota`].
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}

/// Unix nanoseconds, as CRI counts time.
pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(1, |elapsed| elapsed.as_nanos() as i64)
}

/// When a time that [`now`] gave was. One that lies ahead, because the clock has stepped back, counts as now.
pub fn instant_of(time: i64) -> std::time::Instant {
    let ago = std::time::Duration::from_nanos(now().saturating_sub(time).try_into().unwrap_or(0));
    std::time::Instant::now() - ago
}

/// Differs after every reboot.
pub fn boot_id() -> Result<String> {
    const FILE: &str = "/proc/sys/kernel/random/boot_id";
    Ok(std::fs::read_to_string(FILE).context(FILE)?.trim().to_owned())
}

/// Empty where there is none, as in most containers.
pub fn machine_id() -> Vec<u8> {
    std::fs::read("/etc/machine-id").unwrap_or_default().trim_ascii().into()
}

pub fn hostname() -> Result<String> {
    Ok(nix::unistd::gethostname().context("reading the host name")?.to_string_lossy().into_owned())
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// A terminal that has just closed cannot be resized, and need not be.
pub fn resize_terminal(terminal: impl std::os::fd::AsFd, width: u16, height: u16) {
    let size = rustix::termios::Winsize { ws_col: width, ws_row: height, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = rustix::termios::tcsetwinsize(terminal, size);
}

/// Opening `/dev/stdout` checks the pipe's permissions, and a container's user may be anyone.
pub fn share_pipe(pipe: impl std::os::fd::AsFd) -> std::io::Result<()> {
    Ok(rustix::fs::fchmod(pipe, rustix::fs::Mode::from_raw_mode(0o666))?)
}
