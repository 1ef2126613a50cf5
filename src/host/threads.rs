//! Async runtimes that outlast a time in which no thread can be started.
//!
//! When tokio cannot start a blocking thread it queues the work, but only if it has another such thread. Otherwise it
//! panics, also inside the libraries that use it.

use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::base::error::{Context, Result};

/// A blocking thread ends once it has had no work for `idle_timeout`.
pub fn start_runtime(name: &str, idle_timeout: Duration) -> Result<Runtime> {
    // The work is in system calls and child processes, which run on blocking threads. More workers would only idle.
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).thread_name(name).thread_keep_alive(idle_timeout).enable_all();
    let runtime = builder.build().context("starting threads")?;
    // A shortage at start-up shows here as an error, before the first blocking thread could make it a panic.
    let _ = std::thread::Builder::new().spawn(|| ()).context("starting threads")?.join();
    let (running, shut_down) = oneshot::channel::<()>();
    runtime.spawn_blocking(move || shut_down.blocking_recv());
    runtime.spawn(async move {
        let _running = running;
        loop {
            // This keeps a second thread for the work that comes during a shortage. And since tokio tries to start a
            // thread only for new work, it gets the queue moving afterwards.
            tokio::task::spawn_blocking(|| ());
            tokio::time::sleep(idle_timeout / 2).await;
        }
    });
    Ok(runtime)
}
