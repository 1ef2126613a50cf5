//! Says each fault of the watch once, however often it is retried and however many calls it outlasts.

use std::collections::HashSet;
use std::sync::Mutex;

use crate::base::error::Error;
use crate::base::lock;
use crate::base::text::printable;

/// A server that words each refusal differently must fill neither the log nor memory.
const MOST_CAUSES: usize = 32;

#[derive(Default)]
pub struct Trouble {
    reported: Mutex<HashSet<String>>,
}

impl Trouble {
    pub fn report(&self, problem: &Error) {
        if self.is_news(problem) {
            let cause = printable(&problem.message);
            tracing::warn!("the deletion watch is not working, so slow creates and pulls run to their end: {cause}");
        }
    }

    pub fn mended(&self) {
        if !std::mem::take(&mut *lock(&self.reported)).is_empty() {
            tracing::info!("the deletion watch works again");
        }
    }

    fn is_news(&self, problem: &Error) -> bool {
        // Times, ports and resource versions change between tries of one fault.
        let cause = problem.message.replace(|c: char| c.is_ascii_digit(), "");
        let mut reported = lock(&self.reported);
        reported.len() < MOST_CAUSES && reported.insert(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error;

    #[test]
    fn a_cause_is_news_once_until_it_is_mended() {
        let trouble = Trouble::default();
        assert!(trouble.is_news(&error!(Other, "certificate expired 9 seconds ago")));
        assert!(trouble.is_news(&error!(Other, "connection refused")));
        assert!(!trouble.is_news(&error!(Other, "certificate expired 12 seconds ago")));
        trouble.mended();
        assert!(trouble.is_news(&error!(Other, "connection refused")));
    }
}
