//! kubelet lists every sandbox and container each second, and of each only the state ever changes.

use std::sync::Mutex;

use bytes::Bytes;

use crate::base::lock;

/// One item of such a list, as it was last encoded.
#[derive(Default)]
pub struct Listing(Mutex<Option<(i32, Bytes)>>);

impl Listing {
    pub fn in_state<M: prost::Message>(&self, state: i32, describe: impl FnOnce() -> M) -> Bytes {
        let mut latest = lock(&self.0);
        latest.take_if(|(known, _)| *known != state);
        latest.get_or_insert_with(|| (state, describe().encode_to_vec().into())).1.clone()
    }
}
