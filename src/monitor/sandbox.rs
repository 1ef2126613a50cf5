//! The jobs for a sandbox that need a process: making a user namespace, and being its init.

use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read, Write, pipe};
use std::os::fd::AsFd;
use std::path::Path;

use nix::sched::{setns, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, Gid, Uid, setgroups, setresgid, setresuid};

use super::daemon::{await_daemon, report};
use super::protocol::Report;
use crate::base::error::{Context, Result};
use crate::format_err;
use crate::host::mount::enter_empty_root;
use crate::host::namespace::{Namespace, Setup};
use crate::host::selinux::Labels;
use crate::host::sys;

const NOBODY: u32 = 65534;

/// Makes the namespaces in one call, so that the new user namespace owns the others. In the pause, the daemon maps its
/// ids and pins them all.
pub fn make_user_namespace(setup: &Setup) -> Result<()> {
    setup.unshare()?;
    report(&Report::Ready, &[]);
    await_daemon()?;
    // Some sysctls can be written only by the namespace's own root.
    become_user(0)?;
    setup.apply()?;
    report(&Report::Ready, &[]);
    Ok(())
}

/// Leaves behind the pod's init. As PID 1 of a new PID namespace the pod's containers can see it, so it then keeps nothing
/// of the host.
pub fn start_init(dir: &Path, namespaces: &[Namespace], labels: Option<&Labels>, in_host_pids: bool) -> Result<()> {
    let open = |namespace: &Namespace| File::open(namespace.pin_in(dir)).context(namespace.pin_in(dir).display());
    let pins = namespaces.iter().map(open).collect::<Result<Vec<_>>>()?;
    let proc = File::open("/proc")?;
    if !in_host_pids {
        enter_empty_root(labels)?;
    }
    for (pin, namespace) in pins.into_iter().zip(namespaces) {
        setns(pin, namespace.flag()).with_context(|| format!("entering the {} namespace", namespace.name()))?;
    }
    if !in_host_pids {
        unshare(Namespace::Pid.flag()).context("making a PID namespace")?;
    }
    let (mut verdict, mut tell) = pipe()?;
    match sys::fork(sys::SingleThreaded::check()?).context("forking the init")? {
        ForkResult::Child => {
            drop(verdict);
            match drop_privileges(namespaces.contains(&Namespace::User), labels, proc) {
                Ok(idle) => {
                    drop(tell);
                    sleep_forever(idle)
                }
                Err(error) => {
                    let _ = tell.write_all(error.message.as_bytes());
                    std::process::exit(1)
                }
            }
        }
        ForkResult::Parent { child } => {
            drop(tell);
            let mut complaint = String::new();
            verdict.read_to_string(&mut complaint)?;
            if !complaint.is_empty() {
                return Err(format_err!(Other, "{complaint}"));
            }
            report(&Report::Forked(child.as_raw()), &[]);
            // As long as its parent waits here, the pid cannot come to mean another process.
            await_daemon()
        }
    }
}

/// Gives up all privilege. Returns a pipe that nobody will ever write to.
fn drop_privileges(in_user_namespace: bool, labels: Option<&Labels>, proc: File) -> Result<(PipeReader, PipeWriter)> {
    sys::reap_automatically()?;
    nix::sys::prctl::set_name(c"belay-init")?;
    // In a user namespace only root is sure to be mapped, and is nobody to the host.
    become_user(if in_user_namespace { 0 } else { NOBODY })?;
    let none = rustix::thread::CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    nix::sys::prctl::set_no_new_privs()?;
    nix::sys::prctl::set_dumpable(false)?;
    if let Some(labels) = labels {
        // A policy may forbid this. The init can do nothing under any label, and is then only hidden from `ps`.
        let _ = labels.process.give_to_this_process(proc.as_fd());
    }
    let idle = pipe()?;
    nix::unistd::dup2_stdin(&idle.0)?;
    Ok(idle)
}

/// The kernel does the reaping, and drops every signal that PID 1 has no handler for, except SIGKILL from the host.
fn sleep_forever((mut idle, _held_open): (PipeReader, PipeWriter)) -> ! {
    // Under an inherited filter, which then stays in force, this is refused.
    let _ = sys::enter_strict_seccomp();
    loop {
        let _ = idle.read(&mut [0]);
    }
}

/// PID 1 inside gVisor, where runsc has taken its privileges. gVisor would let a container's signal end it.
pub fn pause() -> ! {
    let _ = sys::reap_automatically();
    let _ = SigSet::all().thread_block();
    loop {
        nix::unistd::pause();
    }
}

fn become_user(id: u32) -> Result<()> {
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    setgroups(&[])
        .and_then(|()| setresgid(gid, gid, gid))
        .and_then(|()| setresuid(uid, uid, uid))
        .context("changing user")
}
