//! Quotas of tokio's pool of 512 blocking threads, and of the daemon's limit on open files.
//!
//! Work that a pod, an image or a client can make slow or plentiful runs in its quota, and waits for a turn without
//! holding a thread. The quotas add up to a small part of the pool. The rest is for [`blocking`], which starts and
//! stops pods and reads exits, and so never queues behind such work.

use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::blocking;
use crate::base::error::Result;
use crate::ensure;

/// Measuring the size of a container's files.
pub static SCANS: ThreadQuota = ThreadQuota::new(4);
/// Removing a container's files.
pub static REMOVALS: ThreadQuota = ThreadQuota::new(16);
/// Starting an exec.
pub static EXECS: ThreadQuota = ThreadQuota::new(16);
/// Checking on an exec at its timeout, and removing what a failed one has left. Its answer waits for that, and must
/// not queue behind other execs' starts.
pub static EXEC_CLEANUPS: ThreadQuota = ThreadQuota::new(4);
/// Making sockets in a pod's network namespace.
pub static PORT_FORWARDS: ThreadQuota = ThreadQuota::new(4);
/// Reading the counters of cgroups and network interfaces.
pub static STATS: ThreadQuota = ThreadQuota::new(4);

pub static EXEC_SYNC_FILES: FileQuota = FileQuota::new("ExecSync calls");
/// Apart from ExecSync's, so that people's sessions cannot make probes fail.
pub static STREAM_FILES: FileQuota = FileQuota::new("exec, attach and port-forward streams");
/// Waiting for the ends of containers, their monitors and pods' inits.
pub static WATCH_FILES: FileQuota = FileQuota::new("watches of processes");
pub static DEFERRED_DEL_FILES: FileQuota = FileQuota::new("tries of deferred CNI DELs");

pub struct ThreadQuota(Semaphore);

impl ThreadQuota {
    pub const fn new(threads: usize) -> Self {
        Self(Semaphore::const_new(threads))
    }

    /// Like [`blocking`], in order of arrival. If the future is dropped while it waits, the work never starts. Work
    /// that has started keeps its thread's place in the quota until it ends.
    pub async fn run<T: Send + 'static>(&'static self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let permit = self.acquire().await?;
        blocking(move || {
            let _permit = permit;
            work()
        })
        .await
    }

    /// For work in several parts. The holder may have one call of [`blocking`] under way at a time.
    pub async fn acquire(&'static self) -> Result<SemaphorePermit<'static>> {
        Ok(self.0.acquire().await?)
    }
}

/// An eighth of the limit on open files. With the third that pulls' connections may use, a sixth is left
/// for starting and stopping pods.
pub struct FileQuota {
    users: &'static str,
    reserved: AtomicU64,
}

/// Gives its descriptors back to the quota when dropped.
pub struct FileReservation {
    quota: &'static FileQuota,
    count: u64,
}

impl FileQuota {
    const fn new(users: &'static str) -> Self {
        Self { users, reserved: AtomicU64::new(0) }
    }

    /// Refuses at once if the quota is used up, since its users may last for ever.
    pub fn reserve(&'static self, count: u64) -> Result<FileReservation> {
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let before = self.reserved.fetch_add(count, Ordering::Relaxed);
        let reservation = FileReservation { quota: self, count };
        ensure!(
            before + count <= limit / 8,
            Exhausted,
            "too many {} are open: they may use an eighth of belay's limit of {limit} open files",
            self.users
        );
        Ok(reservation)
    }
}

impl Drop for FileReservation {
    fn drop(&mut self) {
        self.quota.reserved.fetch_sub(self.count, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_keeps_its_place_when_its_caller_goes() {
        static ONE: ThreadQuota = ThreadQuota::new(1);
        let (finish, finished) = std::sync::mpsc::channel::<()>();
        assert!(ONE.run(move || Ok(finished.recv())).now_or_never().is_none());
        assert!(ONE.acquire().now_or_never().is_none());
        blocking(|| Ok(())).await.unwrap();
        drop(finish);
        ONE.run(|| Ok(())).await.unwrap();
    }
}
