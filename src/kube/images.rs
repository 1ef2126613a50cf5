//! The images that a pod will need, from the API server.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::kubeconfig::Access;
use super::pod::{PodRef, Source};
use super::server::{Lookup, Server};
use crate::base::error::Result;

pub struct PodImages {
    access: Access,
    /// It is kept, with no connection, since making one has OpenSSL read the system's authorities. That would slow every
    /// pod's start by half.
    server: Mutex<Option<Arc<Server>>>,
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
        let server = self.server_other_than(None).await?;
        let lookup = match server.pod(pod).await {
            Ok(found @ Lookup::Found(_)) => found,
            // The credential may have been rotated, or the node may have joined another cluster.
            _ => self.server_other_than(Some(&server)).await?.pod(pod).await?,
        };
        Ok(match lookup {
            Lookup::Found(found) if found.metadata.uid == pod.uid && found.metadata.deletion_timestamp.is_none() => {
                found.images()
            }
            _ => Vec::new(),
        })
    }

    async fn server_other_than(&self, stale: Option<&Arc<Server>>) -> Result<Arc<Server>> {
        let mut kept = self.server.lock().await;
        kept.take_if(|kept| stale.is_some_and(|stale| Arc::ptr_eq(kept, stale)));
        match &*kept {
            Some(server) => Ok(server.clone()),
            None => Ok(kept.insert(Arc::new(Server::open(&self.access, 0).await?)).clone()),
        }
    }
}
