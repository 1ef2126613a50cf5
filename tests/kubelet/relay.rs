//! A TCP relay between belay and the API server, which a test can keep shut, cut and count.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use belay_lab::cluster::SERVER;
use belay_lab::prelude::*;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;

pub struct Relay {
    pub address: String,
    unopened: Mutex<Option<TcpSocket>>,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Traffic {
    accepted: AtomicUsize,
    open: AtomicUsize,
    cut: Notify,
}

impl Relay {
    /// Connections are refused until `open`.
    pub fn shut() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind("127.0.0.1:0".parse()?)?;
        let address = socket.local_addr()?.to_string();
        Ok(Self { address, unopened: Mutex::new(Some(socket)), traffic: Arc::default() })
    }

    pub fn opened() -> Result<Self> {
        let relay = Self::shut()?;
        relay.open()?;
        Ok(relay)
    }

    pub fn open(&self) -> Result<()> {
        let listener = self.unopened.lock().unwrap().take().context("already open")?.listen(64)?;
        let traffic = self.traffic.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, traffic.clone()));
            }
        });
        Ok(())
    }

    /// Ends the connections that are open now.
    pub fn cut(&self) {
        self.traffic.cut.notify_waiters();
    }

    pub fn accepted(&self) -> usize {
        self.traffic.accepted.load(SeqCst)
    }

    pub async fn settles_at(&self, connections: usize) -> Result<()> {
        eventually(async || {
            let open = self.traffic.open.load(SeqCst);
            ensure!(open == connections, "{open} connections are open, not {connections}");
            Ok(())
        })
        .await
    }
}

async fn carry(mut client: TcpStream, traffic: Arc<Traffic>) {
    let cut = traffic.cut.notified();
    traffic.accepted.fetch_add(1, SeqCst);
    traffic.open.fetch_add(1, SeqCst);
    tokio::select! {
        _ = async { copy_bidirectional(&mut client, &mut TcpStream::connect(SERVER).await?).await } => {}
        () = cut => {}
    }
    traffic.open.fetch_sub(1, SeqCst);
}
