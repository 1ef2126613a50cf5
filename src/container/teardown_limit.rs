//! How many containers release a step at once. Each release takes a thread, some descriptors and perhaps a process.

use std::sync::LazyLock;

use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::Semaphore;

use super::resources::ContainerResources;
use super::steps::Step;
use crate::lifecycle::{Step as _, Verb};

/// A call to the OCI runtime has a dozen descriptors open at its start, and most of the limit belongs to other work.
const FILES_PER_RELEASE: u64 = 32;

/// Under any usual limit on open files, there are more places than a node has containers.
static ALL: LazyLock<Semaphore> = LazyLock::new(|| {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    Semaphore::new((limit / FILES_PER_RELEASE).clamp(1, 1 << 20) as usize)
});
/// A restart can find hundreds of teardowns due at once, for which no caller waits yet.
static LEFT_OVER: Semaphore = Semaphore::const_new(8);

impl ContainerResources {
    /// The step may run while the returned value lives. Removals have a quota of their own.
    pub fn wait_for_turn(&self, verb: Verb, step: Step) -> impl Future<Output = impl Sized + use<>> + use<> {
        // A wait for NRI plugins takes nothing, and must not keep a place.
        let is_limited = verb == Verb::Release && !step.is_kept_until_removal() && step != Step::Nri;
        let limits = [(is_limited && self.is_left_over).then_some(&LEFT_OVER), is_limited.then(|| &*ALL)];
        async move {
            let mut permits = Vec::new();
            for limit in limits.into_iter().flatten() {
                permits.push(limit.acquire().await);
            }
            permits
        }
    }
}
