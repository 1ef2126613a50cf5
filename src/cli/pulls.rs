//! `belay pulls`.

use std::path::Path;

use super::client::{QUICK, SLOW, call};
use super::output::{BUSY, Cell, Output, PLAIN, Page, cell, plain};
use crate::base::admin::{DiscardPullsRequest, ListPullsRequest, Pull, PullList};
use crate::base::error::Result;
use crate::base::text::{duration, size};

pub async fn list(socket: &Path, output: &Output) -> Result<()> {
    let list = call(socket, QUICK, async |mut daemon| daemon.list_pulls(ListPullsRequest {}).await).await?;
    output.show(&list, |PullList { pulls }| {
        Page::default()
            .table(&["IMAGE", "STATE", "FOR", "LAYERS", "ARRIVED", "RATE", "LEFT", "ON DISK"], pulls.iter().map(row))
            .lines(pulls.is_empty().then_some("No pulls."))
    })
}

pub async fn discard(socket: &Path, output: &Output) -> Result<()> {
    let list = call(socket, SLOW, async |mut daemon| daemon.discard_pulls(DiscardPullsRequest {}).await).await?;
    output.show(&list, |PullList { pulls }| {
        let lines = pulls.iter().map(|pull| format!("Discarded {} of {}.", size(pull.disk_bytes), pull.image));
        Page::default().lines(lines).lines(pulls.is_empty().then_some("No stopped pulls."))
    })
}

fn row(pull: &Pull) -> Vec<Cell> {
    let is_running = matches!(&*pull.state, "running" | "prefetching");
    let has_manifest = pull.layers > 0;
    let only_if = |is_known: bool, text: String| plain(if is_known { &text } else { "-" });
    vec![
        plain(&pull.image),
        cell(if is_running { BUSY } else { PLAIN }, &pull.state),
        plain(duration(pull.seconds)),
        only_if(has_manifest, format!("{}/{}", pull.finished_layers, pull.layers)),
        only_if(has_manifest, format!("{} of {}", size(pull.arrived_bytes), size(pull.total_bytes))),
        only_if(has_manifest && is_running, format!("{}/s", size(pull.bytes_per_second))),
        plain(pull.seconds_left.map_or("-".into(), duration)),
        plain(size(pull.disk_bytes)),
    ]
}
