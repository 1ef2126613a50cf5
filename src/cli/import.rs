//! `belay import`.

use std::fs::File;
use std::io::{IsTerminal, stdin};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::io::ReaderStream;
use tonic::Response;

use super::client::call;
use super::output::{Output, Page, plain};
use super::pods::short;
use crate::base::admin::{ImportReport, ImportRequest, ImportedImage};
use crate::base::error::{Context, Error, Result};
use crate::base::text::size;
use crate::ensure;

const CHUNK_SIZE: usize = 256 << 10;
const BAR: &str = "{msg:9} [{wide_bar}] {binary_bytes} of {binary_total_bytes}, {eta} left";
const COUNTER: &str = "{msg:9} {binary_bytes} at {binary_bytes_per_sec}";

pub async fn import(socket: &Path, path: &Path, name: Option<String>, output: &Output) -> Result<()> {
    let file = open(path).context(path.display())?;
    let length = Some(file.metadata()?).filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let style = |template| ProgressStyle::with_template(template).map(|style| style.progress_chars("=> "));
    let bar_style = style(BAR)?;
    // It is drawn only if stderr is a terminal.
    let bar = ProgressBar::new(length.unwrap_or(0)).with_message("sending").with_finish(ProgressFinish::AndClear);
    bar.set_style(if length.is_some() { bar_style.clone() } else { style(COUNTER)? });

    // A request cannot carry an error. The daemon sees a short archive, and this has the real cause.
    let read_error = Arc::new(OnceLock::new());
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_SIZE).filter_map({
        let read_error = read_error.clone();
        let bar = bar.clone();
        move |chunk| {
            let chunk = chunk.map_err(|why| read_error.set(Error::from(why))).ok();
            bar.inc(chunk.as_ref().map_or(0, |chunk| chunk.len() as u64));
            std::future::ready(chunk.map(|chunk| ImportRequest { archive: chunk.into(), name: None }))
        }
    });
    let requests = stream::iter([ImportRequest { archive: Vec::new(), name }]).chain(chunks);
    let outcome = call(socket, Duration::MAX, async |mut daemon| {
        let mut reports = daemon.import(requests).await?.into_inner();
        let mut last = ImportReport::default();
        while let Some(report) = reports.message().await? {
            if report.total_bytes > 0 {
                if last.total_bytes == 0 {
                    bar.reset();
                    bar.set_style(bar_style.clone());
                    bar.set_message("unpacking");
                    bar.set_length(report.total_bytes);
                }
                bar.set_position(report.unpacked_bytes);
            }
            last = report;
        }
        Ok(Response::new(last))
    });
    let outcome = outcome.await;
    bar.finish_and_clear();
    output.show(&read_error.get().cloned().map_or(outcome, |why| Err(why.within(path.display())))?, describe)
}

fn open(path: &Path) -> Result<File> {
    let file = if path == "-" { File::from(stdin().as_fd().try_clone_to_owned()?) } else { File::open(path)? };
    ensure!(!file.is_terminal(), Invalid, "this is a terminal; pipe an archive in, or name its file");
    let advice = "for an OCI layout, run `tar -C DIRECTORY -c . | belay import -`";
    ensure!(!file.metadata()?.is_dir(), Invalid, "this is a directory; {advice}");
    Ok(file)
}

fn describe(ImportReport { images, .. }: &ImportReport) -> Page {
    let row = |image: &ImportedImage| {
        let id = short(image.id.split_once(':').unwrap_or_default().1);
        vec![plain(image.name.as_deref().unwrap_or("-")), plain(id), plain(size(image.size))]
    };
    let advice = "The archive gives an image no name, so no pod can use it. Import it again with --name.";
    let has_nameless = images.iter().any(|image| image.name.is_none());
    Page::default().table(&["IMAGE", "ID", "SIZE"], images.iter().map(row)).lines(has_nameless.then_some(advice))
}
