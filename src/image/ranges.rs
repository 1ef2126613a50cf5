//! Fetches what a download lacks from one host, over as many connections as make it faster.
//!
//! It begins with one request for all that is missing. While twice the connections give a clearly higher rate, it
//! doubles them, and each then asks for the lowest piece that no other has, so that the unpacker can follow.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::digest::Digest;
use super::registry::{BlobBody, Endpoint, Failure, MOST_CONNECTIONS, Retries};
use super::store::Claim;
use super::workers::{FILES, Workers};
use crate::base::error::{Kind, Result};
use crate::base::lock;
use crate::base::retry::Backoff;
use crate::format_err;

/// A download that gets this much further has earned a fresh set of retries.
const REAL_PROGRESS: u64 = 256 << 10;
/// A connection saves its bytes once it has this many, or more if it has delivered much. So a slow one holds little.
const SMALLEST_WRITE: u64 = 32 << 10;
const LARGEST_WRITE: u64 = 256 << 10;
const SHORTEST_MEASUREMENT: Duration = Duration::from_millis(200);
/// Twice the connections must give this much more, or they are given up.
const LEAST_GAIN: f64 = 1.2;
/// With this many pieces waiting for it, the unpacker is the limit and the network is not.
const LARGE_BACKLOG: u64 = 8;
/// Between tries to add connections.
const BACKOFF: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(60) };

/// Makes at least one request even if nothing is missing, since only that shows that the caller may read the blob.
pub async fn fetch(from: &Endpoint, blob: &Digest, download: &Arc<Claim>, workers: &Workers) -> Result<()> {
    if download.arrived() == download.size {
        download.forget_from(download.size.saturating_sub(1));
    }
    let fetch = Fetch { from, blob, download, workers, taken: Mutex::default(), width: watch::Sender::new(1) };
    let mut run = std::pin::pin!(fetch.run());
    tokio::select! {
        outcome = &mut run => outcome,
        // Boxed, so that the many small downloads do not carry its state.
        () = async { Box::pin(fetch.add_connections()).await }, if download.size > 2 * download.piece_size => run.await,
    }
}

struct Fetch<'a> {
    from: &'a Endpoint,
    blob: &'a Digest,
    download: &'a Arc<Claim>,
    workers: &'a Workers,
    /// The offsets of the pieces that a request is filling.
    taken: Mutex<BTreeSet<u64>>,
    /// How many requests may run.
    width: watch::Sender<usize>,
}

/// Frees the piece for another request when dropped.
struct Piece<'a> {
    taken: &'a Mutex<BTreeSet<u64>>,
    start: u64,
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        lock(self.taken).remove(&self.start);
    }
}

impl Fetch<'_> {
    async fn run(&self) -> Result<()> {
        let mut requests = FuturesUnordered::new();
        let mut widths = self.width.subscribe();
        let mut retries = Retries::default();
        let mut mark = self.download.arrived();
        loop {
            let width = *widths.borrow_and_update();
            while requests.len() < width
                && let Some(piece) = self.take_lowest()
            {
                let permit = if requests.is_empty() { None } else { self.workers.extra_connection() };
                if permit.is_none() && !requests.is_empty() {
                    break;
                }
                requests.push(async move {
                    let _permit = permit;
                    self.request(piece, width == 1).await
                });
            }
            let outcome = tokio::select! {
                Some(outcome) = requests.next() => outcome,
                _ = widths.changed() => continue,
            };
            match outcome {
                Ok(()) if self.download.arrived() == self.download.size => return Ok(()),
                Ok(()) => {}
                Err(Failure { error, .. }) if matches!(error.kind, Kind::Invalid | Kind::Other) => return Err(error),
                // The host may allow only so many connections. Retries are counted once there is just one.
                Err(Failure { error, .. }) if width > 1 || !requests.is_empty() => {
                    self.width.send_replace(requests.len().clamp(1, width));
                    tracing::debug!("going on with {} connections: {error}", *self.width.borrow());
                }
                Err(failure) => {
                    let saved = self.download.arrived();
                    if saved >= mark + REAL_PROGRESS {
                        retries = Retries::default();
                        mark = saved;
                    }
                    retries.wait(failure).await?;
                }
            }
        }
    }

    fn take_lowest(&self) -> Option<Piece<'_>> {
        let is_wanted = |start: &u64| !self.download.missing(*start).is_empty() || self.download.size == 0;
        self.download.piece_starts().filter(is_wanted).find_map(|start| self.take(start))
    }

    fn take(&self, start: u64) -> Option<Piece<'_>> {
        let is_free = lock(&self.taken).insert(start);
        is_free.then(|| Piece { taken: &self.taken, start })
    }

    /// A request that `is_alone` goes on through the following pieces, until it meets one that another has taken.
    async fn request(&self, mut piece: Piece<'_>, is_alone: bool) -> Result<(), Failure> {
        let download = self.download;
        let missing = download.missing(piece.start);
        let wanted = missing.start..if is_alone { download.end_of_gap(piece.start) } else { missing.end };
        let mut body = match self.from.blob(self.blob, download.size, wanted.clone()).await {
            // A host that refuses ranges would otherwise fail every pull for as long as the pieces are kept.
            Err(Failure { error, .. }) if error.kind == Kind::Precondition && is_alone && download.arrived() > 0 => {
                download.forget_from(0);
                return Err(Failure::retryable(error));
            }
            answer => answer?,
        };
        if body.end != wanted.end {
            if !is_alone {
                return Err(Failure::retryable(format_err!(Unavailable, "it ignored the range that was asked for")));
            }
            // All the rest comes anyway. Stopping at each saved piece would mean starting from zero again.
            download.forget_from(missing.start);
        }
        let mut write_size = SMALLEST_WRITE;
        loop {
            self.fill(piece.start, &mut body, &mut write_size).await?;
            let next = download.piece(piece.start).end;
            let is_ours = next < body.end && download.missing(next).start == next;
            match is_ours.then(|| self.take(next)).flatten() {
                Some(next) => piece = next,
                None => return Ok(()),
            }
        }
    }

    async fn fill(&self, start: u64, body: &mut BlobBody<'_>, write_size: &mut u64) -> Result<(), Failure> {
        let mut missing = self.download.missing(start);
        loop {
            let mut buffer = Vec::new();
            let offset = missing.start;
            let receive = async {
                while !missing.is_empty() && (buffer.len() as u64) < *write_size {
                    let bytes = body.read(missing.clone()).await?;
                    let length = bytes.len() as u64;
                    self.download.update_quietly(|progress| progress.rate.iter_mut().for_each(|rate| rate.add(length)));
                    missing.start += length;
                    buffer.extend_from_slice(&bytes);
                }
                Ok::<_, Failure>(())
            };
            let received = receive.await;
            // Before the last bytes are saved, since with them the unpacker finishes.
            if missing.start == body.end {
                body.finish().await?;
            }
            if !buffer.is_empty() {
                *write_size = LARGEST_WRITE.min(*write_size + *write_size / 8);
                let download = self.download.clone();
                FILES.run(move || download.write(offset, &buffer)).await?;
            }
            if received.is_err() || missing.is_empty() {
                return received;
            }
        }
    }

    /// Ends only if the host does not serve ranges.
    async fn add_connections(&self) {
        let mut failures = 0;
        // What a new connection takes to deliver its first byte, once that is known.
        let mut delay = None;
        let mut rate = self.measure(Duration::ZERO).await;
        loop {
            let width = *self.width.borrow();
            let could_help = rate > 0.0 && self.download.backlog() < LARGE_BACKLOG * self.download.piece_size;
            if width < MOST_CONNECTIONS && could_help {
                if delay.is_none()
                    && let Some(_permit) = self.workers.extra_connection()
                {
                    // Asked first, so that the running request is never given up for ranges that do not come.
                    let asked = Instant::now();
                    match self.from.serves_ranges(self.blob, self.download.size).await {
                        Ok(true) => delay = Some(asked.elapsed()),
                        Ok(false) => return,
                        Err(Failure { error, .. }) => tracing::debug!("a second connection failed: {error}"),
                    }
                }
                if let Some(delay) = delay
                    && let Some(higher) = self.try_twice_the_width(rate, delay).await
                {
                    rate = higher;
                    continue;
                }
                failures += 1;
                sleep(BACKOFF.pause(failures)).await;
            }
            rate = self.measure(delay.unwrap_or_default()).await;
        }
    }

    /// Returns the new rate if the width is kept.
    async fn try_twice_the_width(&self, rate: f64, delay: Duration) -> Option<f64> {
        let before = *self.width.borrow();
        let wider = MOST_CONNECTIONS.min(2 * before);
        self.width.send_replace(wider);
        sleep(delay).await;
        let new_rate = self.measure(delay).await;
        let has_gained = new_rate >= LEAST_GAIN * rate;
        if !has_gained {
            self.width.send_modify(|width| *width = before.min(*width));
        }
        tracing::debug!("{wider} connections gave {new_rate:.0} bytes a second, and {before} gave {rate:.0}");
        (has_gained && *self.width.borrow() == wider).then_some(new_rate)
    }

    /// In bytes a second. A distant host gets longer, since TCP takes several round trips to reach its speed.
    async fn measure(&self, delay: Duration) -> f64 {
        let total = || self.download.progress.borrow().rate.map_or(0, |rate| rate.total);
        let before = total();
        let began = Instant::now();
        sleep(SHORTEST_MEASUREMENT.max(2 * delay)).await;
        (total() - before) as f64 / began.elapsed().as_secs_f64()
    }
}
