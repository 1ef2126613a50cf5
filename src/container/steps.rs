//! All that a container acquires, in order, and beside each step its release.
//!
//! A release looks at the host, can be repeated, and also undoes a half-made step. So one teardown serves a failed
//! create or start, an exit, a stop, a removal and recovery.

use std::collections::BTreeSet;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::resources::ContainerResources;
use crate::base::error::Result;
use crate::lifecycle::Verb::{self, Acquire, Release};
use crate::lifecycle::{self};
use crate::nri::Event;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    // CreateContainer
    Record,
    Layer,
    /// Being known to NRI plugins, which `Nri` begins. Its release tells them of the removal.
    NriListing,
    Cdi,
    HostPaths,
    Rootfs,
    #[strum(serialize = "apparmor")]
    AppArmor,
    Spec,
    /// Lets NRI plugins adjust the spec. Its release tells them of the stop.
    Nri,
    Volumes,
    Relabel,
    Commit,
    // StartContainer. The last step's monitor calls the OCI runtime, which makes the cgroup and its own state. Those
    // and the monitor are steps of their own so that they are released in this order.
    Cgroup,
    OciState,
    LaunchRecord,
    Monitor,
    /// Stays last, because the exit is watched once the last step has succeeded.
    Process,
}

impl ContainerResources {
    /// `None` if there is nothing to do. There is no wildcard, so a step without its release does not compile.
    pub fn work(&mut self, verb: Verb, step: Step) -> Option<BoxFuture<'_, Result<()>>> {
        Some(match (step, verb) {
            (Step::Record, Acquire) => self.write_record().boxed(),
            (Step::Record, Release) => self.remove_record().boxed(),
            (Step::Layer, Acquire) => self.make_writable_layer().boxed(),
            (Step::Layer, Release) => self.remove_writable_layer().boxed(),
            (Step::NriListing, Acquire) => return None,
            (Step::NriListing, Release) => self.container.notify_plugins(Event::RemoveContainer)?.boxed(),
            (Step::Cdi, _) if !self.wants_cdi_devices() => return None,
            (Step::Cdi, Acquire) => self.look_up_cdi_devices().boxed(),
            (Step::HostPaths, Acquire) => self.look_up_host_paths().boxed(),
            // These only read.
            (Step::Cdi | Step::HostPaths, Release) => return None,
            (Step::Rootfs, Acquire) => self.mount_rootfs().boxed(),
            (Step::Rootfs, Release) => self.remove_bundle().boxed(),
            (Step::AppArmor, _) if !self.needs_apparmor() => return None,
            (Step::AppArmor, Acquire) => self.load_apparmor().boxed(),
            (Step::AppArmor, Release) => self.kill_helpers().boxed(),
            (Step::Spec, Acquire) => self.write_spec().boxed(),
            (Step::Nri, Acquire) => self.let_plugins_adjust()?.boxed(),
            (Step::Nri, Release) => self.container.notify_plugins(Event::StopContainer)?.boxed(),
            (Step::Volumes, _) if self.volumes.is_none() => return None,
            (Step::Volumes, Acquire) => self.fill_volumes().boxed(),
            // These go with the bundle and the layer.
            (Step::Spec | Step::Volumes, Release) => return None,
            (Step::Relabel, _) if !self.has_labels() => return None,
            (Step::Relabel, Acquire) => self.relabel_volumes().boxed(),
            // Not undone: no running process has this MCS level any more.
            (Step::Relabel, Release) => return None,
            (Step::Commit, Acquire) => self.commit().boxed(),
            (Step::Commit, Release) => return None,
            // The step `Process` makes these three.
            (Step::Cgroup | Step::OciState | Step::Monitor, Acquire) => return None,
            (Step::Cgroup, Release) => self.remove_cgroup().boxed(),
            (Step::OciState, Release) => self.container.delete_in_runtime().boxed(),
            (Step::LaunchRecord, Acquire) => self.record_launch().boxed(),
            (Step::LaunchRecord, Release) => self.end_launch().boxed(),
            (Step::Monitor, Release) => self.kill_helpers().boxed(),
            (Step::Process, Acquire) => self.start_process().boxed(),
            (Step::Process, Release) => self.kill().boxed(),
        })
    }
}

impl Step {
    /// Whether a process may be left in the container, or its start may still make one.
    pub fn may_have_processes(held: &BTreeSet<Self>, has_exited: bool) -> bool {
        held.contains(&Self::Process) || held.contains(&Self::LaunchRecord) && !has_exited
    }
}

impl lifecycle::Step for Step {
    const COMMIT: Self = Self::Commit;

    /// These must come first, since a step that is kept holds back the release of all before it.
    fn is_kept_until_removal(self) -> bool {
        matches!(self, Self::Record | Self::Layer | Self::NriListing)
    }

    /// Each step builds on all that come before it.
    fn is_needed_by(self, _later: Self) -> bool {
        true
    }

    fn action(self, verb: Verb) -> &'static str {
        match (self, verb) {
            (Self::Record, Release) => "the removal of its record",
            (Self::Layer, Release) => "the removal of its writable layer",
            (Self::Rootfs, Release) => "the unmounting of its root filesystem",
            (Self::Cgroup, Release) => "the removal of its cgroup",
            (Self::OciState, Release) => "the OCI runtime's delete",
            (Self::Monitor, Release) => "the kill of its monitor",
            (Self::LaunchRecord | Self::Process, Release) => "the kill of its processes",
            (Self::Record | Self::Commit | Self::LaunchRecord, _) => "the write of its record",
            (Self::Layer | Self::Rootfs, _) => "the set-up of its root filesystem",
            (Self::NriListing | Self::Nri, _) => "the NRI plugins",
            (Self::Cdi, _) => "the look-up of its CDI devices",
            (Self::Relabel, _) => "the relabelling of its volumes",
            (Self::HostPaths, _) => "the look-up of its host paths",
            (Self::AppArmor, _) => "the load of the AppArmor profile",
            (Self::Spec, _) => "the write of its OCI spec",
            (Self::Volumes, _) => "the copy into its image's volumes",
            (Self::Cgroup | Self::OciState | Self::Monitor | Self::Process, _) => "the OCI runtime's create and start",
        }
    }
}
