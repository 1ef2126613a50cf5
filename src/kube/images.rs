//! The images that a pod will need, from the API server.

use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use super::kubeconfig::Access;
use super::pod::{PodRef, Source};
use super::server::{Lookup, Server};
use crate::base::error::Result;

pub struct PodImages {
    access: Access,
    /// Pods that start together share a client, since making one may run a credential plugin.
    server: Mutex<Weak<Server>>,
}

impl PodImages {
    pub fn new(access: Access) -> Self {
        Self { access, server: Mutex::default() }
    }

    /// None for a static pod, or for one that is gone.
    pub async fn of(&self, pod: &PodRef) -> Result<Vec<String>> {
        if pod.source != Source::ApiServer {
            return Ok(Vec::new());
        }
        Ok(match self.server().await?.pod(pod).await? {
            Lookup::Found(found) if found.metadata.uid == pod.uid && found.metadata.deletion_timestamp.is_none() => {
                found.images()
            }
            _ => Vec::new(),
        })
    }

    async fn server(&self) -> Result<Arc<Server>> {
        let mut shared = self.server.lock().await;
        if let Some(server) = shared.upgrade() {
            return Ok(server);
        }
        let server = Arc::new(Server::open(&self.access).await?);
        *shared = Arc::downgrade(&server);
        Ok(server)
    }
}
