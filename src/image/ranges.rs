//! Fetches what a download lacks from one host.
//!
//! It begins with one request for all that is missing. Each further request asks for the upper half of what a running
//! one has left, and takes that over only once the host has answered. So a range that is refused costs nothing: the
//! request below it goes on. The lowest are halved first, so that the unpacker can follow.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Notify, watch};

use super::digest::Digest;
use super::registry::{BlobBody, Endpoint, Failure, Retries};
use super::store::{Claim, Store};
use super::workers::FILES;
use crate::base::error::{Kind, Result};
use crate::base::lock;
use crate::format_err;

/// A download that gets this much further has earned a fresh set of retries.
const REAL_PROGRESS: u64 = 256 << 10;
/// A connection saves its bytes once it has this many, or more if it has delivered much. So a slow one holds little.
const SMALLEST_WRITE: u64 = 32 << 10;
const LARGEST_WRITE: u64 = 256 << 10;
/// A manifest may claim any size.
const MOST_PIECES_PLANNED: usize = 1024;

pub struct Fetch<'a> {
    store: &'a Store,
    from: &'a Endpoint,
    blob: &'a Digest,
    download: &'a Arc<Claim>,
    /// The pull's layers that wait for their turn. They come before any range, since a registry may count requests.
    waiting_layers: &'a watch::Sender<usize>,
    /// The offsets of the pieces at which a request waits for its answer.
    asked: Mutex<BTreeSet<u64>>,
    /// The offsets of the pieces that a request is filling.
    taken: Mutex<BTreeSet<u64>>,
    piece_taken: Notify,
    has_asked_for_range: AtomicBool,
    has_received_range: AtomicBool,
}

/// Leaves its set when dropped.
struct Piece<'a> {
    set: &'a Mutex<BTreeSet<u64>>,
    start: u64,
}

impl<'a> Piece<'a> {
    fn add(set: &'a Mutex<BTreeSet<u64>>, start: u64) -> Option<Self> {
        let is_new = lock(set).insert(start);
        is_new.then(|| Self { set, start })
    }
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        lock(self.set).remove(&self.start);
    }
}

impl<'a> Fetch<'a> {
    pub fn new(
        store: &'a Store,
        from: &'a Endpoint,
        blob: &'a Digest,
        download: &'a Arc<Claim>,
        waiting_layers: &'a watch::Sender<usize>,
    ) -> Self {
        let (asked, taken, piece_taken, has_asked_for_range, has_received_range) = Default::default();
        Self {
            store,
            from,
            blob,
            download,
            waiting_layers,
            asked,
            taken,
            piece_taken,
            has_asked_for_range,
            has_received_range,
        }
    }

    pub fn has_used_ranges(&self) -> bool {
        self.has_asked_for_range.load(Relaxed)
    }

    /// With one connection it asks for no range. It makes a request even if nothing is missing, since only that shows
    /// that the caller may read the blob.
    pub async fn run(&self, connections: usize) -> Result<()> {
        let _receiving = self.store.priority.receiving(self.blob);
        if self.download.arrived() == self.download.size {
            self.download.forget_from(self.download.size.saturating_sub(1));
        }
        let mut retries = self.from.http.retries();
        match self.run_requests(connections, &mut retries).await {
            Err(error) if self.has_used_ranges() && !is_local(error.kind) && !self.from.http.is_prefetch => {
                tracing::info!("asking for layer {} without ranges, after: {error}", self.blob);
                self.run_requests(1, &mut retries).await
            }
            outcome => outcome,
        }
    }

    async fn run_requests(&self, connections: usize, retries: &mut Retries) -> Result<()> {
        let mut requests = FuturesUnordered::new();
        let mut waiting_layers = self.waiting_layers.subscribe();
        let mut most = connections;
        let mut mark = self.download.arrived();
        loop {
            while requests.len() < most {
                let is_alone = requests.is_empty();
                let permit = (!is_alone && self.may_add_request()).then(|| self.extra_connection()).flatten();
                let start = (is_alone || permit.is_some()).then(|| self.choose_piece()).flatten();
                let Some(piece) = start.and_then(|start| Piece::add(&self.asked, start)) else { break };
                requests.push(async move {
                    let _permit = permit;
                    (is_alone, self.request(piece, is_alone, connections > 1).await)
                });
            }
            let (was_alone, outcome) = tokio::select! {
                ended = requests.next() => ended.unwrap_or((true, Ok(()))),
                () = self.piece_taken.notified() => continue,
                _ = waiting_layers.changed() => continue,
            };
            match outcome {
                Ok(()) if self.download.arrived() == self.download.size => return Ok(()),
                Ok(()) => {}
                Err(Failure { error, .. }) if error.kind == Kind::Other => return Err(error),
                // The host may allow only so many connections. Retries are counted once there is just one.
                Err(Failure { error, .. }) if !requests.is_empty() || !(was_alone || error.kind == Kind::TimedOut) => {
                    most = if self.has_received_range.load(Relaxed) { most.div_ceil(2) } else { 1 };
                    tracing::debug!("going on with {most} connections: {error}");
                }
                Err(failure) => {
                    let saved = self.download.arrived();
                    if saved >= mark + REAL_PROGRESS {
                        *retries = self.from.http.retries();
                        mark = saved;
                    }
                    retries.wait(failure).await?;
                }
            }
        }
    }

    /// Until the host has served a range, it is asked for one at a time: it may send the whole blob to each request.
    fn may_add_request(&self) -> bool {
        self.download.size > 2 * self.download.piece_size
            && *self.waiting_layers.borrow() == 0
            && (self.has_received_range.load(Relaxed) || (lock(&self.asked).is_empty() && !self.has_used_ranges()))
            && !self.from.http.is_rate_limited()
    }

    fn extra_connection(&self) -> Option<tokio::sync::SemaphorePermit<'a>> {
        self.store.workers.extra_connection(self.from.http.is_prefetch)
    }

    /// The lowest piece that no request is heading for, or that halves a long way which one has still to go.
    fn choose_piece(&self) -> Option<u64> {
        let download = self.download;
        let heads = &*lock(&self.asked) | &*lock(&self.taken);
        let is_wanted = |start: &u64| !download.missing(*start).is_empty() || download.size == 0;
        let rest = download.piece_starts().skip_while(|start| !is_wanted(start) && !heads.contains(start));
        let pieces = Vec::from_iter(rest.take(MOST_PIECES_PLANNED));
        // About sixteen requests for a blob, so that each is worth its new connection.
        let shortest = (download.size / download.piece_size / 16).clamp(1, 4) as usize;
        let is_untouched = |start: &u64| !heads.contains(start) && download.missing(*start).start == *start;
        pieces.chunk_by(|_, next| is_untouched(next)).find_map(|run| match heads.contains(&run[0]) {
            true => (run.len() >= 2 * shortest).then(|| run[run.len() / 2]),
            false => run.iter().copied().find(is_wanted),
        })
    }

    /// Goes on through the following pieces, until it meets one that another request has begun.
    async fn request(&self, asked: Piece<'_>, is_alone: bool, with_range: bool) -> Result<(), Failure> {
        let download = self.download;
        let missing = download.missing(asked.start);
        let next_taken = lock(&self.taken).range(asked.start + 1..).next().copied().unwrap_or(download.size);
        let wanted =
            if with_range { missing.start..download.end_of_gap(asked.start).min(next_taken) } else { 0..download.size };
        let is_range = wanted != (0..download.size);
        self.has_asked_for_range.fetch_or(is_range, Relaxed);
        self.store.priority.wait_for_turn(self.blob).await;
        let mut body = self.from.blob(self.blob, download.size, wanted).await?;
        if body.is_range {
            self.has_received_range.store(true, Relaxed);
        } else if is_alone {
            // All the rest comes anyway. Stopping at each saved piece would mean starting from zero again.
            download.forget_from(missing.start);
        } else {
            return Err(Failure::retryable(format_err!(Unavailable, "it ignored the range that was asked for")));
        }
        let mut next = (download.missing(asked.start) == missing).then_some(asked.start);
        drop(asked);
        let mut write_size = SMALLEST_WRITE;
        while let Some(piece) = next.and_then(|start| Piece::add(&self.taken, start)) {
            self.piece_taken.notify_one();
            self.fill(piece.start, &mut body, &mut write_size).await?;
            next = Some(download.piece(piece.start).end);
            next = next.filter(|&next| next < body.end && download.missing(next).start == next);
        }
        Ok(())
    }

    async fn fill(&self, start: u64, body: &mut BlobBody<'_>, write_size: &mut u64) -> Result<(), Failure> {
        let mut missing = self.download.missing(start);
        loop {
            self.store.priority.wait_for_turn(self.blob).await;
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
}

/// Whether the fault is this machine's.
fn is_local(kind: Kind) -> bool {
    matches!(kind, Kind::Other | Kind::Exhausted)
}
