//! The JSON documents of an image, in OCI's form or Docker's. Builders write `null` freely and leave out fields that
//! the specification demands, so these types hold only what belay uses and are as lenient as that allows.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::Config;
use super::digest::Digest;
use super::platform::{Platform, nullable};
use crate::base::error::{Error, Result};
use crate::base::text::excerpt;
use crate::{bail, ensure, format_err};

/// For an index, a manifest or a config.
pub const LARGEST_DOCUMENT: u64 = 4 << 20;
pub const DEEPEST_INDEX: usize = 4;
/// The kernel's limit on the lower layers of an overlay.
pub const MOST_LAYERS: usize = 500;

pub const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

const CONFIG_TYPES: [&str; 4] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
    "",
];

pub fn from_json<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(malformed)
}

fn malformed(why: serde_json::Error) -> Error {
    format_err!(Invalid, "malformed: {}", excerpt(why.to_string().as_bytes()))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a descriptor")]
pub struct Descriptor {
    #[serde(default, deserialize_with = "nullable")]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
}

impl Descriptor {
    /// Attestations pose as manifests for unknown/unknown.
    pub fn is_attestation(&self) -> bool {
        self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }

    /// As [`Platform::rank`]. One that names no platform is the last resort.
    pub fn rank(&self) -> Option<usize> {
        self.platform.as_ref().map_or(Some(usize::MAX), Platform::rank)
    }
}

pub enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Document {
    /// Goes by the contents, which a digest covers, and not by a Content-Type, which it does not.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase", expecting = "an object")]
        struct Any {
            schema_version: Option<u32>,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match from_json(bytes)? {
            Any { schema_version: Some(1), .. } => {
                bail!(Invalid, "Docker's schema 1 is not supported; push the image again with a current tool")
            }
            Any { manifests: Some(manifests), config: None, layers: None, .. } => Ok(Self::Index(manifests)),
            Any { manifests: None, config: Some(config), layers, .. } => {
                Manifest { config, layers: layers.unwrap_or_default() }.checked().map(Self::Manifest)
            }
            _ => bail!(Invalid, "malformed: it must be either an index or an image manifest"),
        }
    }
}

/// Whether a document is a signature, an SBOM or the like, and so was never meant to be run.
pub fn is_artifact(bytes: &[u8]) -> bool {
    let document: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
    let kind = |part: &serde_json::Value| part["mediaType"].as_str().unwrap_or_default().to_owned();
    let is_other = |layer| !(kind(layer).is_empty() || kind(layer).contains("tar"));
    !CONFIG_TYPES.contains(&kind(&document["config"]).as_str())
        || document["blobs"].is_array()
        || document["layers"].as_array().is_some_and(|layers| !layers.is_empty() && layers.iter().all(is_other))
}

impl Manifest {
    fn checked(self) -> Result<Self> {
        let kind = |part: &Descriptor| excerpt(part.media_type.as_bytes());
        let is_image = CONFIG_TYPES.contains(&self.config.media_type.as_str());
        ensure!(is_image, Invalid, "not a container image: its config is of type {}", kind(&self.config));
        let count = self.layers.len();
        ensure!(count <= MOST_LAYERS, Invalid, "{count} layers are more than the limit of {MOST_LAYERS}");
        for layer in &self.layers {
            let kind = kind(layer);
            let is_tar = kind.is_empty() || (kind.contains("tar") && !kind.ends_with("+encrypted"));
            ensure!(is_tar, Invalid, "layers of type {kind} are not supported");
        }
        Ok(self)
    }
}

/// The index's entry for this machine.
pub fn choose(index: &[Descriptor]) -> Result<&Descriptor> {
    let best = index.iter().filter_map(|entry| Some((entry.rank()?, entry))).min_by_key(|(rank, _)| *rank);
    best.map(|(_, entry)| entry).ok_or_else(|| {
        let platforms =
            index.iter().filter(|entry| !entry.is_attestation()).filter_map(|entry| entry.platform.as_ref());
        let offered: Vec<_> = platforms.take(20).map(Platform::to_string).collect();
        format_err!(NotFound, "no manifest for platform {}; the index has [{}]", Platform::native(), offered.join(", "))
    })
}

/// An image's config file.
pub struct ConfigFile {
    platform: Platform,
    pub config: Config,
    /// The digest of each layer once decompressed.
    pub diff_ids: Vec<Digest>,
}

impl ConfigFile {
    /// That it fits the manifest of the image `name`, which lists this many layers.
    pub fn check(&self, name: &str, listed: usize) -> Result<()> {
        let named = self.diff_ids.len();
        ensure!(listed == named, Invalid, "the manifest has {listed} layers, but the config names {named}");
        if self.platform.rank().is_none() {
            // It may be mislabelled, or meant for an emulator.
            tracing::warn!("{name} is for platform {}, and may not run here", self.platform);
        }
        Ok(())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object")]
        struct File {
            config: Option<BTreeMap<String, serde_json::Value>>,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        #[serde(expecting = "an object")]
        struct RootFs {
            diff_ids: Option<Vec<Digest>>,
        }
        #[derive(Deserialize)]
        struct Run {
            user: Option<String>,
            #[serde(rename = "workingdir")]
            working_dir: Option<String>,
            #[serde(rename = "stopsignal")]
            stop_signal: Option<String>,
            env: Option<Vec<String>>,
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
            volumes: Option<BTreeMap<String, IgnoredAny>>,
        }
        let (file, platform): (File, Platform) = (from_json(bytes)?, from_json(bytes)?);
        ensure!(platform.is_linux(), Invalid, "the image is for platform {platform}, not for Linux");
        // Go matches keys in any case, so images exist that say `user`. Missing that would run them as root.
        let folded = file.config.into_iter().flatten().map(|(key, value)| (key.to_ascii_lowercase(), value));
        let run: Run = serde_json::from_value(folded.collect()).map_err(malformed)?;
        // Every image's config stays in memory, and these two are most of it.
        let mut whole: BTreeMap<String, &RawValue> = from_json(bytes)?;
        whole.retain(|key, _| key != "history" && key != "container_config");
        let config = Config {
            file: serde_json::to_string(&whole)?,
            user: run.user.unwrap_or_default(),
            working_dir: run.working_dir.unwrap_or_default(),
            stop_signal: run.stop_signal.unwrap_or_default(),
            env: run.env.unwrap_or_default(),
            entrypoint: run.entrypoint.unwrap_or_default(),
            cmd: run.cmd.unwrap_or_default(),
            volumes: run.volumes.unwrap_or_default().into_keys().collect(),
        };
        Ok(Self { platform, config, diff_ids: file.rootfs.diff_ids.unwrap_or_default() })
    }
}
