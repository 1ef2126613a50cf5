//! How fast a download is going.

use tokio::time::Instant;

/// A byte's weight falls to 1/e in this many seconds.
const MEMORY: f64 = 3.0;

/// An exponentially weighted average, which needs no timer.
#[derive(Clone, Copy)]
pub struct Rate {
    pub total: u64,
    began: Instant,
    first_byte: Option<Instant>,
    /// The weighted sum of all bytes, as of `updated`.
    recent: f64,
    updated: Instant,
}

impl Rate {
    pub fn begin() -> Self {
        Self { total: 0, began: Instant::now(), first_byte: None, recent: 0.0, updated: Instant::now() }
    }

    pub fn add(&mut self, bytes: u64) {
        self.first_byte.get_or_insert_with(Instant::now);
        self.total += bytes;
        self.recent = self.recent * weight(self.updated) + bytes as f64;
        self.updated = Instant::now();
    }

    /// Since the first byte, so that the time to connect and log in does not count.
    pub fn has_averaged(&self, bytes_per_second: f64) -> bool {
        self.first_byte.is_some_and(|first| self.total as f64 >= bytes_per_second * first.elapsed().as_secs_f64())
    }

    pub fn bytes_per_second(&self) -> f64 {
        // The weighted length of the time since it began.
        let seconds = MEMORY * (1.0 - weight(self.began));
        self.recent * weight(self.updated) / seconds.max(1e-3)
    }
}

fn weight(of: Instant) -> f64 {
    (-of.elapsed().as_secs_f64() / MEMORY).exp()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_is_right_from_the_start_and_falls_in_a_stall() {
        let mut rate = Rate::begin();
        for _ in 0..300 {
            tokio::time::sleep(Duration::from_millis(100)).await;
            rate.add(1000);
            assert!((9_800.0..10_200.0).contains(&rate.bytes_per_second()), "{}", rate.bytes_per_second());
        }
        tokio::time::sleep(Duration::from_secs(30)).await;
        assert!(rate.bytes_per_second() < 1.0);
    }
}
