//! What is stored about a container. Its command and environment, which may hold secrets, stay off the disk.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::api::{ContainerMetadata, ImageSpec, LinuxContainerResources, LinuxContainerUser, Mount};
use crate::base::id::Id;
use crate::host::cgroup::ContainerCgroup;
use crate::monitor::protocol::{Runtime, Stdio};
use crate::nri;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub sandbox: Id,
    pub boot_id: String,
    pub created_at: i64,
    pub metadata: ContainerMetadata,
    /// A digest of the whole config, by which a repeated create is recognised.
    pub fingerprint: String,
    pub image: ImageSpec,
    /// What kubelet shows as the image: a tag where it has one.
    pub image_name: String,
    pub image_id: String,
    /// `NAME@DIGEST` where the image has one, else its id.
    pub image_ref: String,
    /// Those of its image volumes too.
    pub layers: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub resources: Option<Box<LinuxContainerResources>>,
    pub log_path: Option<PathBuf>,
    pub stdio: Stdio,
    pub stop_signal: i32,
    /// The daemon's settings may change while the container lives.
    pub runtime: Runtime,
    pub cgroup: ContainerCgroup,
}

/// What a record of any format says, so that an earlier release knows which sandbox it must not tear down.
#[derive(Deserialize)]
pub(super) struct Membership {
    pub sandbox: Id,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    User(LinuxContainerUser),
    Resources(Box<LinuxContainerResources>),
    Message(String),
    ByPlugins(Box<ByPlugins>),
}

/// What NRI plugins have done to a container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ByPlugins {
    pub changes: nri::Changes,
    /// The limits that CRI has no field for, in the OCI spec's form.
    pub other_limits: nri::api::LinuxResources,
}

impl Record {
    pub fn cri_stop_signal(&self) -> crate::base::api::Signal {
        super::signal::to_cri(self.stop_signal)
    }
}
