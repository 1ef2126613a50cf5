//! The system calls that neither nix nor rustix wraps safely. All of belay's `unsafe` is in this file.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::unistd::ForkResult;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Launch<'a> {
    pub program: &'a CStr,
    pub args: &'a [CString],
    pub env: &'a [CString],
    /// None of these may be descriptor 0, 1 or 2, which Rust's start-up keeps occupied.
    pub stdio: [BorrowedFd<'a>; 3],
    /// The v2 cgroup to be born in.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The `tasks` files of v1 cgroups to join before the program runs.
    pub v1_tasks: &'a [OwnedFd],
}

/// `struct clone_args`, which libc declares for some architectures only.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Runs a program in a new session and returns its pid and pidfd. An error means that it never ran.
///
/// std cannot do this: moving a process into a cgroup afterwards waits for an RCU grace period (milliseconds), and
/// leaves an instant in which the child could not be found.
pub fn launch(launch: &Launch) -> io::Result<(i32, OwnedFd)> {
    let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>();
    let argv = pointers(launch.args);
    let envp = pointers(launch.env);
    let (mut failure, report_failure) = io::pipe()?;
    rustix::io::ioctl_fionbio(&failure, true)?;
    let mut pidfd: RawFd = -1;
    // CLONE_VFORK holds this thread until the exec, so the pipe can be read without waiting for its last writer.
    let flags = (libc::CLONE_PIDFD | libc::CLONE_VFORK) as u64 | CLONE_CLEAR_SIGHAND;
    let args = CloneArgs {
        flags: flags | launch.cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: &raw mut pidfd as u64,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: launch.cgroup.map_or(0, |cgroup| cgroup.as_raw_fd() as u64),
        ..CloneArgs::default()
    };
    // SAFETY: `args` and `pidfd` outlive the call. As after a fork, the child has its own copy of this stack.
    let pid =
        Errno::result(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) })? as i32;
    if pid == 0 {
        become_program(launch, &argv, &envp, report_failure.as_raw_fd());
    }
    // SAFETY: CLONE_PIDFD made this descriptor for us, and nothing else knows its number.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    let mut errno = [0; 4];
    if failure.read_exact(&mut errno).is_ok() {
        nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid), None)?;
        return Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)));
    }
    Ok((pid, pidfd))
}

/// Runs in the child, which must not allocate: a thread that it lacks may hold the heap's lock.
fn become_program(launch: &Launch, argv: &[*const c_char], envp: &[*const c_char], report_failure: RawFd) -> ! {
    // SAFETY: these calls are async-signal-safe, on open descriptors and null-terminated arrays.
    unsafe {
        let no_signals = SigSet::empty();
        let prepared = launch.v1_tasks.iter().all(|tasks| libc::write(tasks.as_raw_fd(), c"0".as_ptr().cast(), 1) == 1)
            && (0..).zip(launch.stdio).all(|(target, fd)| libc::dup2(fd.as_raw_fd(), target) == target)
            && libc::setsid() >= 0
            && libc::signal(libc::SIGPIPE, libc::SIG_DFL) != libc::SIG_ERR
            && libc::sigprocmask(libc::SIG_SETMASK, no_signals.as_ref(), ptr::null_mut()) == 0;
        if prepared {
            libc::execve(launch.program.as_ptr(), argv.as_ptr(), envp.as_ptr());
        }
        let errno = Errno::last_raw().to_ne_bytes();
        libc::write(report_failure, errno.as_ptr().cast(), errno.len());
        libc::_exit(127)
    }
}

/// Forks a process that has never had a second thread; `is_single_threaded` is its proof.
pub fn fork(_is_single_threaded: SingleThreaded) -> io::Result<ForkResult> {
    // SAFETY: with one thread, no lock can be held by a thread that the child lacks.
    Ok(unsafe { nix::unistd::fork() }?)
}

pub fn remove_variable(_is_single_threaded: SingleThreaded, name: &str) {
    // SAFETY: no other thread exists that could be reading the environment.
    unsafe { std::env::remove_var(name) }
}

pub struct SingleThreaded(());

impl SingleThreaded {
    /// The kernel lets only a lone thread unshare its address space, which then changes nothing.
    pub fn check() -> io::Result<Self> {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_VM)?;
        Ok(Self(()))
    }
}

/// Has the kernel reap this process's children, orphans included.
pub fn reap_automatically() -> io::Result<()> {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    Ok(())
}

/// Leaves this thread no system call but read, write and exit. It fails under an inherited seccomp filter.
pub fn enter_strict_seccomp() -> io::Result<()> {
    // SAFETY: this prctl takes no pointer in strict mode.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT as libc::c_ulong) })?;
    Ok(())
}

/// `struct mount_attr`.
#[repr(C)]
#[derive(Default)]
pub struct MountAttributes {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    pub user_namespace: u64,
}

pub fn mount_setattr(mount: BorrowedFd, recursive: bool, attributes: &MountAttributes) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let size = size_of::<MountAttributes>();
    // SAFETY: the kernel only reads the empty path and `size` bytes of `attributes`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, ptr::from_ref(attributes), size)
    })?;
    Ok(())
}

/// Raises `lo` in this thread's network namespace.
pub fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_UP | libc::IFF_LOOPBACK) as libc::c_short },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, and uses only the name and the flags, which are set.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) })?;
    Ok(())
}

/// Sends any signal by number: rustix's safe type has no real-time signals, and images ask for them.
pub fn send_signal(pidfd: BorrowedFd, signal: i32) -> io::Result<()> {
    let no_info = ptr::null::<libc::siginfo_t>();
    // SAFETY: the only pointer is null, which the call allows.
    Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, no_info, 0) })?;
    Ok(())
}

/// Registers a descriptor with tokio's reactor.
pub fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and no caller swaps it through `get_mut`.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

pub async fn readable(fd: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the borrow keeps the descriptor open for as long as it is registered.
    unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?.readable().await.map(drop)
}

/// Asks the disk to begin, and does not wait. Any error shows at the sync that follows.
pub fn start_writeback(file: &std::fs::File) {
    // SAFETY: the call takes no pointer, and the descriptor is open while `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Gives the free pages of glibc's heap back to the kernel. By itself, glibc returns only those at the heap's end.
pub fn trim_heap() {
    // SAFETY: `malloc_trim` takes no pointer, locks the heap itself, and touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}
