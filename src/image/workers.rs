//! The threads and connections of pulls and removals. They are apart from the rest of the daemon's, so that however
//! much of this work there is, no pod waits for it.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::task::JoinHandle;
use tracing::Instrument;

use crate::base::error::Result;
use crate::format_err;
use crate::host::quota::ThreadQuota;
use crate::host::{sys, threads};

const THREAD_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// Long enough for the connections and threads of a finished task to have gone.
const TRIM_DELAY: Duration = Duration::from_secs(2);

/// For all downloads together, beyond the first of each.
const MOST_EXTRA_CONNECTIONS: usize = 64;

/// Unpacking layers as they arrive, which may wait for a registry. So nothing ever queues for these threads.
pub static STREAMING: Semaphore = Semaphore::const_new(32);
/// Unpacking layers that have arrived whole, and merging the directories of an image.
pub static UNPACKING: ThreadQuota = ThreadQuota::new(32);
/// The images that are prefetched at one time.
pub static PREFETCHES: Semaphore = Semaphore::const_new(4);
/// Short reads and writes, such as of records and `hosts.toml`.
pub static FILES: ThreadQuota = ThreadQuota::new(16);
pub static REMOVALS: ThreadQuota = ThreadQuota::new(4);
/// The C library's name lookups, which cannot be interrupted.
pub static LOOKUPS: ThreadQuota = ThreadQuota::new(128);

/// For one image. Two for each core: one computes while the other waits for the network or the disk.
pub fn layers_at_once() -> usize {
    std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(3, 8))
}

/// A tokio runtime. The shares above add up to less than its 512 blocking threads, so a full one never delays another.
pub struct Workers {
    connections: Arc<Semaphore>,
    connection_limit: usize,
    extra_connections: Semaphore,
    task_ended: Arc<Notify>,
    handle: Handle,
    /// Taken only when this is dropped.
    runtime: Option<Runtime>,
}

impl Workers {
    pub fn start() -> Result<Self> {
        let runtime = threads::start_runtime("images", THREAD_IDLE_TIMEOUT)?;
        let task_ended = Arc::new(Notify::new());
        runtime.spawn(trim_heap_after(task_ended.clone()));
        let (open_files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let connection_limit = (open_files / 3).min(Semaphore::MAX_PERMITS as u64) as usize;
        Ok(Self {
            connections: Arc::new(Semaphore::new(connection_limit)),
            connection_limit,
            extra_connections: Semaphore::new(MOST_EXTRA_CONNECTIONS.min(connection_limit / 8)),
            task_ended,
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    /// Runs a pull or a removal, inside the caller's tracing span.
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        struct NotifyOnDrop(Arc<Notify>);

        impl Drop for NotifyOnDrop {
            fn drop(&mut self) {
                self.0.notify_one();
            }
        }

        let ended = NotifyOnDrop(self.task_ended.clone());
        let task = async move {
            let _ended = ended;
            task.await
        };
        self.handle.spawn(task.in_current_span())
    }

    /// Refuses rather than waits, since the connections that are open may stay so for hours.
    pub fn reserve_connection(&self) -> Result<OwnedSemaphorePermit> {
        let limit = self.connection_limit;
        let full =
            |_| format_err!(Exhausted, "pulls have {limit} connections open, a third of the limit on open files");
        self.connections.clone().try_acquire_owned().map_err(full)
    }

    /// Allows a download one more connection. These are few, so that large pulls never use up a small one's.
    /// Prefetches leave half of them.
    pub fn extra_connection(&self, is_prefetch: bool) -> Option<SemaphorePermit<'_>> {
        let permit = self.extra_connections.try_acquire().ok()?;
        (!is_prefetch || self.extra_connections.available_permits() >= MOST_EXTRA_CONNECTIONS / 2).then_some(permit)
    }
}

impl Drop for Workers {
    /// A runtime's own `drop` blocks, which tokio forbids on an async thread.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The buffers of many pulls lie between allocations that live on, so the heap does not shrink by itself.
async fn trim_heap_after(task_ended: Arc<Notify>) {
    loop {
        task_ended.notified().await;
        tokio::time::sleep(TRIM_DELAY).await;
        sys::trim_heap();
    }
}
