//! Giving up a CNI DEL that will never succeed. A person does this, or a day without its plugin.
//!
//! There is no second teardown. The owner makes the usual try, in which each plugin now has only a short time, and a DEL
//! that still fails is dropped.

use std::time::Duration;

use serde_json::json;
use tracing::warn;

use super::{CniState, PodNetwork};
use crate::base::admin::{Abandonment, rfc3339};
use crate::base::error::{Error, Result};
use crate::base::metrics;
use crate::host::fs;
use crate::pod::sandbox::handle::Sandbox;

/// Enough for a healthy plugin in the same chain as the broken one.
pub(super) const LAST_TRY_TIMEOUT: Duration = Duration::from_secs(5);

impl PodNetwork {
    pub(super) async fn write_off(&self, error: Error) -> Result<()> {
        let state = self.state.clone();
        let abandonment = self.sandbox.blocking(move |sandbox| Ok(sandbox.record_abandonment(error, &state))).await?;
        self.snapshot.send_modify(|snapshot| snapshot.abandoned = Some(Box::new(abandonment)));
        Ok(())
    }
}

impl Sandbox {
    /// Resolves [`LAST_TRY_TIMEOUT`] from now if the DEL has been abandoned, or else that long after it is.
    pub(super) async fn last_try_timed_out(&self) {
        self.abandoned.cancelled().await;
        tokio::time::sleep(LAST_TRY_TIMEOUT).await;
    }

    /// Leaves a note with all that it takes to repeat the DEL by hand. A full disk does not keep the pod. Blocks.
    fn record_abandonment(&self, error: Error, cni: &CniState) -> Abandonment {
        let mut given_up = Abandonment {
            at: rfc3339(jiff::Timestamp::now()),
            error: error.message,
            addresses: cni.addresses.iter().map(ToString::to_string).collect(),
            ..Default::default()
        };
        let note = json!({
            "format": 1,
            "id": self.id,
            "pod": self.metadata(),
            "at": given_up.at,
            "error": given_up.error,
            "addresses": given_up.addresses,
            "cni": self.record.attachment,
            "cniResult": cni.result(),
        });
        let layout = &self.node.layout;
        let path = layout.abandoned().join(&self.id).with_extension("json");
        let written = fs::make_dir(&layout.abandoned(), 0o700)
            .and_then(|()| fs::sync_dir(&layout.root))
            .and_then(|()| fs::write_durably(&path, format!("{note:#}\n").as_bytes()));
        match written {
            Ok(()) => given_up.note = Some(path.display().to_string()),
            Err(error) => given_up.note_error = Some(error.message),
        }
        let Abandonment { addresses, note, note_error, error, .. } = &given_up;
        let addresses = addresses.join(",");
        warn!(addresses, note = note.as_deref(), note_error = note_error.as_deref(), "abandoned its CNI DEL: {error}");
        metrics::record(|metrics| metrics.abandon());
        given_up
    }
}
