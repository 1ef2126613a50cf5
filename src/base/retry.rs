//! The pauses between tries.

use std::time::Duration;

use super::id::random;

/// A pause that doubles with each failure.
#[derive(Clone, Copy)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// After this many failures in a row, counted from one.
    pub fn pause(self, failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(self.longest)
    }
}

/// The pause between the tries of a teardown.
pub fn back_off(failures: u32) -> Duration {
    Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) }.pause(failures)
}

/// Up to a quarter longer. The nodes of a cluster fail together, and should not come back together.
pub fn jittered(pause: Duration) -> Duration {
    let [share] = random().unwrap_or_default();
    pause + pause * u32::from(share) / 1024
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_bound_and_stays_there() {
        let backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(9) };
        assert_eq!([1, 2, 3, 4, u32::MAX].map(|failures| backoff.pause(failures).as_secs()), [2, 4, 8, 9, 9]);
    }
}
