//! The hosts that have asked this node to slow down. What one request is told holds for all pulls.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use hyper::header::{HeaderMap, RETRY_AFTER};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};
use url::{Origin, Url};

use crate::base::lock;

/// A pull that is told to wait for longer fails, and kubelet tries it again. Such a limit is often one login's.
pub const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// For this long after a refusal, a host gets only the requests that a pull cannot do without.
const MEMORY: Duration = Duration::from_secs(600);

/// When each host may be asked again.
#[derive(Default)]
pub struct RateLimits(Mutex<HashMap<Origin, Instant>>);

impl RateLimits {
    pub fn hold(&self, url: &Url, pause: Duration) {
        let mut hosts = lock(&self.0);
        hosts.retain(|_, until| until.elapsed() < MEMORY);
        let asked = Instant::now() + pause;
        hosts.entry(url.origin()).and_modify(|until| *until = asked.max(*until)).or_insert(asked);
    }

    pub async fn wait(&self, url: &Url) {
        while let Some(until) = self.held_until(url).filter(|until| *until > Instant::now()) {
            sleep_until(until).await;
        }
    }

    pub fn has_refused_lately(&self, url: &Url) -> bool {
        self.held_until(url).is_some_and(|until| until.elapsed() < MEMORY)
    }

    fn held_until(&self, url: &Url) -> Option<Instant> {
        lock(&self.0).get(&url.origin()).copied()
    }
}

/// The header has seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    value.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}
