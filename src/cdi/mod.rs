//! The Container Device Interface: which devices a container asks for, and what the node's specs say of them.

mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use self::spec::Spec;
pub use self::spec::{DeviceNode, Edits, Hook, HookName};
use crate::base::api::ContainerConfig;
use crate::base::error::{Error, Result};
use crate::host::fs;
use crate::{bail, format_err};

/// Older device plugins name devices in annotations whose keys start so.
const ANNOTATION: &str = "cdi.k8s.io/";
const MOST_LISTED: usize = 16;

/// Each device once, as `VENDOR/CLASS=NAME`.
pub fn requested(config: &ContainerConfig) -> Vec<String> {
    let annotations = config.annotations.iter().filter(|(key, _)| key.starts_with(ANNOTATION));
    let annotated = annotations.flat_map(|(_, list)| list.split(',')).map(str::trim).filter(|name| !name.is_empty());
    let mut seen = BTreeSet::new();
    let names = config.cdi_devices.iter().map(|device| &*device.name).chain(annotated);
    names.filter(|name| seen.insert(*name)).map(String::from).collect()
}

/// All the specs of the node, as they were at one time.
#[derive(Default)]
pub struct Registry {
    specs: Vec<Spec>,
    /// Each device's definitions in the last directory that has any. There must be only one.
    devices: BTreeMap<String, Vec<Definition>>,
    broken: Vec<Error>,
}

struct Definition {
    file: PathBuf,
    /// The spec's position among all, and the device's in it.
    spec: usize,
    device: usize,
}

impl Registry {
    /// A device in a later directory replaces one in an earlier. Blocks.
    pub fn read(dirs: &[PathBuf]) -> Self {
        let mut registry = Self::default();
        for dir in dirs {
            let names = fs::names_in(dir).map_err(|error| registry.broken.push(error)).unwrap_or_default();
            // Editors and atomic writers keep unfinished copies under hidden names.
            for file in names.iter().filter(|name| !name.starts_with('.')).map(|name| dir.join(name)) {
                match Spec::read(&file) {
                    Ok(Some(spec)) => registry.add(file, spec),
                    Err(error) if file.symlink_metadata().is_ok() => registry.broken.push(error),
                    _ => {}
                }
            }
        }
        registry
    }

    fn add(&mut self, file: PathBuf, spec: Spec) {
        for (position, device) in spec.devices.iter().enumerate() {
            let definitions = self.devices.entry(format!("{}={}", spec.kind, device.name)).or_default();
            definitions.retain(|earlier| earlier.file.parent() == file.parent());
            definitions.push(Definition { file: file.clone(), spec: self.specs.len(), device: position });
        }
        self.specs.push(spec);
    }

    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    /// Each file that could not be read, and each device that two specs claim.
    pub fn errors(&self) -> impl Iterator<Item = Error> {
        self.broken.iter().cloned().chain(self.devices.keys().filter_map(|name| self.find(name).err()))
    }

    /// For each device, the edits of its spec if those are not in yet, and then its own.
    pub fn edits_for(&self, names: &[String]) -> Result<Edits> {
        let mut edits = Edits::default();
        let mut applied = BTreeSet::new();
        for name in names {
            let definition = self.find(name)?;
            let spec = &self.specs[definition.spec];
            if applied.insert(definition.spec) {
                edits.append(&spec.container_edits);
            }
            edits.append(&spec.devices[definition.device].container_edits);
        }
        Ok(edits)
    }

    fn find(&self, name: &str) -> Result<&Definition> {
        match self.devices.get(name).map(Vec::as_slice) {
            Some([only]) => Ok(only),
            Some(all) => {
                let files = Vec::from_iter(all.iter().map(|definition| &definition.file));
                bail!(Precondition, "CDI device {name:?} is defined more than once, in {files:?}")
            }
            None => Err(self.unknown(name)),
        }
    }

    fn unknown(&self, name: &str) -> Error {
        if !name.split_once('=').is_some_and(|(kind, _)| kind.contains('/')) {
            return format_err!(Invalid, "CDI device {name:.300?} is not of the form VENDOR/CLASS=NAME");
        }
        let known = Vec::from_iter(self.devices.keys().take(MOST_LISTED));
        let broken =
            self.broken.iter().take(MOST_LISTED).map(|error| format!("; it may be in the broken spec {error}"));
        let broken: String = broken.collect();
        format_err!(Precondition, "CDI device {name:.300?} is in no .json or .yaml spec, which have {known:?}{broken}")
    }
}
