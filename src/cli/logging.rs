//! The daemon's log, on stderr.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::config::LogFormat;
use crate::base::error::{Context, Result};

pub fn start(format: LogFormat, filter: &str) -> Result<()> {
    let targets: Targets = filter.parse().context("log-filter")?;
    // Spans pass whatever the filter says: they are how a line gets its pod's name.
    let filter = tracing_subscriber::filter::filter_fn(move |entry| {
        entry.is_span() && entry.target().starts_with("belay") || targets.would_enable(entry.target(), entry.level())
    });
    let log = tracing_subscriber::fmt().with_writer(stderr).with_target(false).with_max_level(tracing::Level::TRACE);
    // A log that cannot be written must not take the daemon with it.
    let log = log.log_internal_errors(false);
    match format {
        LogFormat::Text => log.with_ansi(stderr().is_terminal()).finish().with(filter).try_init()?,
        LogFormat::Json => log.json().flatten_event(true).with_current_span(false).finish().with(filter).try_init()?,
    }
    Ok(())
}
