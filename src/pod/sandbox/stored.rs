//! What a sandbox's record holds. It is on the disk before the first effect, and is removed after the last.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::api::{PodSandboxConfig, PodSandboxMetadata};
use crate::base::id::Id;
use crate::host::cgroup::Parent;
use crate::host::process::Identity;
use crate::host::record::Contents;
use crate::host::selinux::Labels;
use crate::lifecycle::Goal;
use crate::monitor::kernel::Kernel;
use crate::network::attachment::Attachment;
use crate::node::Handler;
use crate::pod::mailbox::PodSize;

pub type Stored = Contents<RecordHeader, Intent<Record, Option<Parent>>, Note>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub boot_id: String,
    pub created_at: i64,
    pub config: Arc<PodSandboxConfig>,
    /// Absent on the host's network.
    pub attachment: Option<Attachment>,
    /// Absent for the default runtime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handler: Option<Box<Handler>>,
    /// Its MCS pair is in use for as long as this record exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Box<Labels>>,
}

#[derive(Serialize, Deserialize)]
pub struct Intent<R, P> {
    pub sandbox: R,
    pub parent: P,
}

/// None of this is synced. After a power cut it may be older than the truth, which only makes the teardown do more.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RecordHeader {
    pub stage: Stage,
    /// How many plugins, from the first, have been started for an ADD. It goes back to 0 once each has had its DEL.
    #[serde(rename = "owed")]
    pub started_plugins: usize,
    pub holds_parent: bool,
    /// The process with which the pod ends: the init of its PID namespace, or gVisor.
    pub init: Option<Identity>,
    /// When the CNI DEL was first tried, and when it was deferred.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub del_began_at: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deferred_at: Option<i64>,
    /// Whether the record stays only for its deferred DEL.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_removed: bool,
}

/// What the next daemon is to do with the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Creating,
    Ready,
    Stopped,
    Removing,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// The latest plugin's answer to ADD.
    CniResult(serde_json::Value),
    /// The position of a plugin whose DEL has succeeded while another's has failed.
    CniDeleted(usize),
    CniDelFailed(Box<FailedDel>),
    /// A deferred DEL has succeeded, or has been given up.
    CniDelEnded,
    Resources(Box<PodSize>),
    FirstCause(Box<FirstCause>),
}

/// What is known once a try of the DEL has left it pending.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FailedDel {
    /// Absent if the DEL has only waited for a namesake.
    pub error: Option<String>,
    /// The positions of the plugins that have been sent a DEL which did not succeed.
    #[serde(default)]
    pub failed_plugins: BTreeSet<usize>,
    /// Those that a plugin may still hold.
    pub addresses: Vec<IpAddr>,
    /// Those of them for which host-local has a lease.
    pub leased: Vec<IpAddr>,
    /// Since when every plugin whose DEL is pending has been gone from the config and the disk.
    pub gone_since: Option<i64>,
    /// Whether the DEL of a plugin that is gone has also gone through today's config.
    pub sent_through_current: bool,
    /// What the pod's interface had when the DEL was deferred, each with the length of its prefix.
    pub interface_addresses: Vec<(IpAddr, u8)>,
}

/// What ended a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FirstCause {
    pub reason: String,
    pub message: String,
    pub during_create: bool,
}

impl Record {
    /// For a sandbox of which only the id is known. It has a name of its own.
    pub fn stand_in(id: &Id, boot_id: &str) -> Self {
        let (name, uid) = (id.short().into(), id.to_string());
        let metadata = PodSandboxMetadata { name, uid, namespace: "belay-damaged".into(), attempt: 0 };
        let config = Arc::new(PodSandboxConfig { metadata: Some(metadata), ..Default::default() });
        let created_at = crate::host::now();
        Self { boot_id: boot_id.into(), created_at, config, attachment: None, handler: None, labels: None }
    }

    pub fn kernel(&self) -> Kernel {
        self.handler.as_ref().map_or(Kernel::Host, |handler| handler.runtime.kernel)
    }

    /// Empty for the default runtime.
    pub fn handler_name(&self) -> &str {
        self.handler.as_ref().map_or("", |handler| &handler.name)
    }
}

impl RecordHeader {
    pub const NEW: Self = Self {
        stage: Stage::Creating,
        started_plugins: 0,
        holds_parent: true,
        init: None,
        del_began_at: None,
        deferred_at: None,
        is_removed: false,
    };
}

impl Stage {
    /// What acquiring or releasing the commit step writes.
    pub fn heading_for(goal: Goal) -> Self {
        match goal {
            Goal::Run => Self::Ready,
            Goal::Stop => Self::Stopped,
            Goal::Remove => Self::Removing,
        }
    }

    /// `is_intact` says whether all that made the sandbox ready is still on the host.
    pub fn goal_after_restart(self, is_intact: bool) -> Goal {
        match self {
            Self::Ready if is_intact => Goal::Run,
            Self::Ready | Self::Stopped => Goal::Stop,
            Self::Creating | Self::Removing => Goal::Remove,
        }
    }
}
