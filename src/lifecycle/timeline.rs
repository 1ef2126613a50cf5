//! What was done when, how long it took, and how it ended. A sandbox, a container and a repeated call each have a
//! timeline, and its latest entry is what they are waiting for. It lives in memory, and is bounded.

use std::borrow::Cow;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::base::error::{Error, Result};
use crate::base::lock;

/// The create's entries are kept; of endless retries, only the latest.
const KEPT_FIRST: usize = 16;
const KEPT: usize = 48;

#[derive(Default)]
pub struct Timeline(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    kept: Vec<Entry>,
    began: Option<Instant>,
    failures: u32,
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// In words that follow "waiting for" or "aborted during".
    pub action: Cow<'static, str>,
    pub began: Instant,
    /// `None` while it runs.
    pub took: Option<Duration>,
    pub error: Option<Box<str>>,
    /// How often the action has failed with this error. Only the latest such entry is kept.
    pub times: u32,
    is_part: bool,
}

impl Timeline {
    pub fn begin(&self, action: impl Into<Cow<'static, str>>) {
        lock(&self.0).push(action.into(), false);
    }

    /// Names the part of the running action that begins now, such as one plugin's call. The first takes its place.
    pub fn begin_part(&self, part: impl Into<Cow<'static, str>>) {
        let mut entries = lock(&self.0);
        match entries.kept.last_mut() {
            Some(whole @ Entry { is_part: false, took: None, .. }) => {
                (whole.action, whole.is_part) = (part.into(), true)
            }
            _ => {
                entries.end(None);
                entries.push(part.into(), true);
            }
        }
    }

    /// Ends the entry that began last of those that are running.
    pub fn end(&self, error: Option<&Error>) {
        lock(&self.0).end(error);
    }

    /// For optional work outside any step, which names its parts.
    pub async fn end_after<T: Default>(&self, work: impl Future<Output = Option<Result<T>>>) -> Result<T> {
        let outcome = work.await.unwrap_or_else(|| Ok(T::default()));
        let mut entries = lock(&self.0);
        if entries.kept.last().is_some_and(|entry| entry.is_part && entry.took.is_none()) {
            entries.end(outcome.as_ref().err());
        }
        outcome
    }

    pub fn entries(&self) -> Vec<Entry> {
        lock(&self.0).kept.clone()
    }

    pub fn began(&self) -> Option<Instant> {
        lock(&self.0).began
    }

    pub fn latest(&self) -> Option<Entry> {
        lock(&self.0).kept.last().cloned()
    }

    pub fn latest_action(&self) -> String {
        self.latest().map_or("start".into(), |entry| entry.action.into())
    }

    pub fn latest_failure(&self) -> Option<Entry> {
        lock(&self.0).kept.iter().rfind(|entry| entry.error.is_some()).cloned()
    }

    /// Also of the entries that are no longer kept.
    pub fn failures(&self) -> u32 {
        lock(&self.0).failures
    }

    pub fn is_running(&self) -> bool {
        lock(&self.0).kept.iter().any(|entry| entry.took.is_none())
    }
}

impl Entries {
    fn push(&mut self, action: Cow<'static, str>, is_part: bool) {
        if self.kept.len() == KEPT {
            self.kept.remove(KEPT_FIRST);
        }
        let began = Instant::now();
        self.began.get_or_insert(began);
        self.kept.push(Entry { action, began, took: None, error: None, times: 1, is_part });
    }

    fn end(&mut self, error: Option<&Error>) {
        let Some(position) = self.kept.iter().rposition(|entry| entry.took.is_none()) else { return };
        let (earlier, [entry, ..]) = self.kept.split_at_mut(position) else { return };
        entry.took = Some(entry.began.elapsed());
        entry.error = error.map(|error| format!("{:.2000}", error.message).into());
        self.failures += u32::from(error.is_some());
        let is_same = |other: &Entry| error.is_some() && (&other.action, &other.error) == (&entry.action, &entry.error);
        if let Some(same) = earlier.iter().position(is_same) {
            entry.times += earlier[same].times;
            self.kept.remove(same);
        }
    }
}

impl Entry {
    /// Zero while it runs.
    pub fn since_end(&self) -> Duration {
        self.took.map_or(Duration::ZERO, |took| (self.began + took).elapsed())
    }
}
