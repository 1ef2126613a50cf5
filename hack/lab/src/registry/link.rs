//! The network between a scripted registry and its clients: how fast it is, and how much has gone over it.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};

const SLICE: usize = 64 << 10;

/// In bytes a second. A change takes effect at once.
#[derive(Clone, Copy, Debug, Default)]
pub enum Speed {
    #[default]
    Unlimited,
    /// As an object store gives.
    PerConnection(u32),
    /// As a slow line gives.
    InAll(u32),
    /// Both limits, and each request waits before it is answered.
    Distant { line: u32, connection: u32, latency: Duration },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Of bodies.
    pub bytes: usize,
    /// The most bodies that were being sent at one time.
    pub most_at_once: usize,
}

#[derive(Default)]
pub(super) struct Link(Mutex<State>);

#[derive(Default)]
struct State {
    speed: Speed,
    traffic: Traffic,
    sending: usize,
    /// When a line that all share is next free.
    free_at: Option<Instant>,
}

impl Link {
    pub fn set_speed(&self, speed: Speed) {
        self.0.lock().unwrap().speed = speed;
    }

    pub fn traffic(&self) -> Traffic {
        self.0.lock().unwrap().traffic
    }

    pub async fn delay_request(&self) {
        if let Speed::Distant { latency, .. } = self.change(|state| state.speed) {
            tokio::time::sleep(latency).await;
        }
    }

    pub async fn send(&self, stream: &mut (impl AsyncWrite + Unpin), body: &[u8]) -> io::Result<()> {
        self.change(|state| {
            state.sending += 1;
            state.traffic.most_at_once = state.traffic.most_at_once.max(state.sending);
        });
        let send = async {
            let mut free_at = None;
            for slice in body.chunks(SLICE) {
                let speed = self.change(|state| state.speed);
                if let Speed::PerConnection(connection) | Speed::Distant { connection, .. } = speed {
                    sleep_until(schedule(slice.len(), connection, &mut free_at)).await;
                }
                if let Speed::InAll(line) | Speed::Distant { line, .. } = speed {
                    sleep_until(self.change(|state| schedule(slice.len(), line, &mut state.free_at))).await;
                }
                stream.write_all(slice).await?;
                self.change(|state| state.traffic.bytes += slice.len());
            }
            Ok(())
        };
        let outcome = send.await;
        self.change(|state| state.sending -= 1);
        outcome
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.0.lock().unwrap())
    }
}

/// When these bytes have been sent.
fn schedule(bytes: usize, speed: u32, free_at: &mut Option<Instant>) -> Instant {
    /// A sender that woke late may catch up by this much, so that timers do not lower the speed.
    const SLACK: Duration = Duration::from_millis(50);
    let start = free_at.map_or_else(Instant::now, |free_at| free_at.max(Instant::now() - SLACK));
    *free_at.insert(start + Duration::from_secs(bytes as u64) / speed)
}
