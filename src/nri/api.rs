//! The types generated from `proto/nri`, and their conversion from and to the OCI spec's.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::generated::*;
use crate::base::error::{Error, Kind, Result};

#[allow(clippy::all)]
mod generated {
    tonic::include_proto!("nri.pkg.api.v1alpha1");
}

/// A subscription has bit `n - 1` for the event numbered `n`. The names are those of the methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Event {
    RunPodSandbox = 1,
    StopPodSandbox,
    RemovePodSandbox,
    CreateContainer,
    PostCreateContainer,
    StartContainer,
    PostStartContainer,
    UpdateContainer,
    PostUpdateContainer,
    StopContainer,
    RemoveContainer,
    UpdatePodSandbox,
    PostUpdatePodSandbox,
    ValidateContainerAdjustment,
}

impl Event {
    pub const ALL_BITS: i32 = 0x3fff;

    pub fn bit(self) -> i32 {
        1 << (self as i32 - 1)
    }

    /// Whether a plugin from before NRI 0.12 hears it through `StateChange`.
    pub fn is_state_change(self) -> bool {
        use Event::*;
        !matches!(
            self,
            CreateContainer | UpdateContainer | StopContainer | UpdatePodSandbox | ValidateContainerAdjustment
        )
    }
}

impl EventRequest {
    /// Of the container, or else of the pod.
    pub fn subject_id(&self) -> &str {
        self.container
            .as_ref()
            .map(|container| &container.id)
            .or(self.pod.as_ref().map(|pod| &pod.id))
            .map_or("", |id| id)
    }
}

/// Converts a part of the OCI spec to NRI's message for it, or back. Both have the same JSON.
pub fn convert<T: DeserializeOwned>(from: &impl Serialize) -> Result<T> {
    let json = without_empty_fields(serde_json::to_value(from)?);
    serde_json::from_value(json).map_err(|error| Error::from(error).with_kind(Kind::Invalid))
}

/// In protobuf, a field that is absent is empty.
fn without_empty_fields(value: Value) -> Value {
    let is_empty = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
    match value {
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, value)| !is_empty(value));
            set.map(|(key, value)| (key, without_empty_fields(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_empty_fields).collect(),
        other => other,
    }
}
