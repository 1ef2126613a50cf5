//! The calls behind `belay pulls` and `belay import`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tonic::{Status, Streaming};

use crate::base::admin::{ImportReport, ImportRequest, ImportedImage, Pull, PullList, seconds};
use crate::base::error::Kind;
use crate::image::{ImportProgress, Imported, PullStatus, Store};

const REPORT_INTERVAL: Duration = Duration::from_millis(200);

pub fn pull_list(pulls: Vec<PullStatus>) -> PullList {
    let pull = |status: PullStatus| Pull {
        state: match (status.is_prefetch, status.is_running) {
            (true, true) => "prefetching",
            (true, false) if status.finished_layers == status.layers => "prefetched",
            (false, true) => "running",
            (_, false) => "stopped",
        }
        .into(),
        seconds: seconds(status.age),
        layers: status.layers as u32,
        finished_layers: status.finished_layers as u32,
        total_bytes: status.total_bytes,
        arrived_bytes: status.arrived_bytes,
        bytes_per_second: status.bytes_per_second,
        seconds_left: status.time_left().map(seconds),
        disk_bytes: status.disk_bytes,
        image: status.name,
    };
    PullList { pulls: pulls.into_iter().map(pull).collect() }
}

pub type Reports = BoxStream<'static, Result<ImportReport, Status>>;

/// The import runs for as long as its reports are read.
pub fn import(store: Arc<Store>, mut requests: Streaming<ImportRequest>) -> Reports {
    let progress = Arc::new(ImportProgress::default());
    let counters = progress.clone();
    let import = async move {
        let ImportRequest { archive, name } = requests.message().await?.unwrap_or_default();
        let rest = requests.map(|request| Ok(Bytes::from(request.map_err(io::Error::other)?.archive)));
        let archive = stream::iter([Ok(archive.into())]).chain(rest);
        store.import(archive, name.as_deref(), counters).await.map_err(|error| {
            tracing::warn!("an import failed: {error}");
            // What an archive lacks is the archive's fault.
            Status::from(if error.kind == Kind::NotFound { error.with_kind(Kind::Invalid) } else { error })
        })
    };
    let report = move |images: Vec<Imported>| ImportReport {
        unpacked_bytes: progress.unpacked.load(Relaxed),
        total_bytes: progress.total.load(Relaxed),
        images: images.into_iter().map(|Imported { id, name, size }| ImportedImage { id, name, size }).collect(),
    };
    let outcomes = stream::unfold(Some(import.boxed()), async |import| {
        let mut import = import?;
        Some(match tokio::time::timeout(REPORT_INTERVAL, &mut import).await {
            Ok(outcome) => (outcome, None),
            Err(_) => (Ok(Vec::new()), Some(import)),
        })
    });
    outcomes.map(move |outcome| outcome.map(&report)).boxed()
}
