//! Requests that wait for their client, each under a random path that works once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ring::rand::{SystemRandom, generate};
use tokio_util::task::AbortOnDropHandle;

use super::limits::{PENDING_TOKENS, TOKEN_LIFE};
use super::{Request, Work};
use crate::base::error::Result;
use crate::base::text::hex;
use crate::{ensure, error};

#[derive(Clone, Default)]
pub struct Tokens(Arc<Mutex<HashMap<String, Pending>>>);

struct Pending {
    request: Request,
    _expiry: AbortOnDropHandle<()>,
}

impl Tokens {
    /// Returns the path under which the request waits.
    pub fn issue(&self, request: Request) -> Result<String> {
        let verb = match request.work {
            Work::Exec(_) => "exec",
            Work::Attach(_) => "attach",
            Work::PortForward(_) => "portforward",
        };
        let token = generate::<[u8; 16]>(&SystemRandom::new()).map_err(|_| error!(Other, "no random numbers"))?;
        let path = format!("/{verb}/{}", hex(&token.expose()));

        let mut pending = self.lock();
        ensure!(pending.len() < PENDING_TOKENS, Exhausted, "{PENDING_TOKENS} streaming URLs are waiting to be used");
        let (tokens, expiring) = (self.clone(), path.clone());
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(TOKEN_LIFE).await;
            tokens.redeem(&expiring);
        });
        pending.insert(path.clone(), Pending { request, _expiry: AbortOnDropHandle::new(expiry) });
        Ok(path)
    }

    pub fn redeem(&self, path: &str) -> Option<Request> {
        let pending = self.lock().remove(path)?;
        Some(pending.request)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Pending>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
