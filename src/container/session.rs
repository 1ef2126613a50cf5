//! The stdio of an exec or an attach, as its client sees it.

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::base::error::Result;

/// Both channels are short, so a slow side slows the other. Dropping `output` ends the session, and with it an
/// exec's processes.
pub struct Session {
    pub input: mpsc::Sender<Input>,
    pub output: mpsc::Receiver<Output>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    Stdin(Bytes),
    CloseStdin,
    Resize { width: u16, height: u16 },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
    /// Always last: the exit code, or why there is none.
    End(Result<i32>),
}

/// The process's ends of a [`Session`].
pub struct Peer {
    pub input: mpsc::Receiver<Input>,
    pub output: mpsc::Sender<Output>,
}

impl Session {
    pub fn pair() -> (Self, Peer) {
        const DEPTH: usize = 2;
        let (input, from_client) = mpsc::channel(DEPTH);
        let (to_client, output) = mpsc::channel(DEPTH);
        (Self { input, output }, Peer { input: from_client, output: to_client })
    }
}
