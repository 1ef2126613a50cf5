//! The archives that tools save images in: an OCI image layout, or the older form of `docker save`.
//!
//! The list of images may come last, so every member is saved first. It is saved under a number, never its own name.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::digest::Digest;
use super::layer::decompress;
use super::layer::entries::{Content, Entries, Entry};
use super::manifest::{
    self, ConfigFile, DEEPEST_INDEX, Descriptor, Document, LARGEST_DOCUMENT, MOST_LAYERS, from_json,
};
use super::reference::Reference;
use super::room::ensure_room;
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::text::excerpt;
use crate::host::fs;
use crate::{bail, ensure, format_err};

const MOST_MEMBERS: usize = 100_000;
const MOST_LINKS: usize = 8;
/// For the documents of all images together, each as often as it is used. This bounds the memory of their list.
const MOST_METADATA: u64 = 16 << 20;
/// About what a layer takes in that list.
const METADATA_OF_LAYER: u64 = 256;
const BUFFER: usize = 256 << 10;

pub struct Archive {
    dir: PathBuf,
    members: HashMap<Key, Member>,
    metadata: Cell<u64>,
}

/// The hash of a member's name, which may be long.
type Key = [u8; 16];

enum Member {
    Saved(usize),
    /// `docker save` writes a layer that comes twice as a link.
    Link(Key),
}

/// An image under one of its names.
pub struct ArchivedImage {
    pub name: Option<Reference>,
    /// Of its manifest or index. The older form has none.
    pub digest: Option<Digest>,
    pub id: Digest,
    pub config: ConfigFile,
    pub layers: Vec<ArchivedLayer>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ArchivedLayer {
    pub file: PathBuf,
    pub digest: Option<Digest>,
}

#[derive(Deserialize)]
struct IndexEntry {
    #[serde(flatten)]
    descriptor: Descriptor,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", expecting = "an image")]
struct DockerEntry {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

impl Archive {
    /// Reads `input` to its end. Blocks.
    pub fn save(input: impl BufRead, into: &Path, cancel: &CancellationToken) -> Result<Self> {
        let input = decompress(input, cancel).context("decompress the archive first")?;
        let mut input = BufReader::with_capacity(BUFFER, input);
        let mut entries = Entries::new(&mut input);
        let mut members = HashMap::new();
        for index in 0.. {
            let entry = entries.next().map_err(|error| match index {
                0 => error.within("this is not a tar file"),
                _ => damaged(error),
            });
            let Some(Entry { path, content, .. }) = entry? else { break };
            ensure!(index < MOST_MEMBERS, Invalid, "the archive has more than {MOST_MEMBERS} files");
            let name = normalize(as_path(&path));
            let member = match content {
                Content::Symlink(target) => Member::Link(key(&name.join("..").join(as_path(&target)))),
                Content::HardLink(target) => Member::Link(key(as_path(&target))),
                Content::File => {
                    let file = File::create(into.join(index.to_string())).context("saving the archive")?;
                    ensure_room(&file)?;
                    let save = |chunk: &[u8]| {
                        ensure_room(&file)?;
                        (&file).write_all(chunk).context("saving the archive")
                    };
                    entries.copy_data(u64::MAX, save).with_context(|| shown(&name)).map_err(damaged)?;
                    Member::Saved(index)
                }
                _ => continue,
            };
            members.insert(key(&name), member);
        }
        // The entries end at the first of two blocks of zeros, but also where the input does.
        let rest = io::copy(&mut input, &mut io::sink()).map_err(|why| damaged(format_err!(Invalid, "{why}")))?;
        ensure!(rest > 0, Invalid, "the archive is {}", if members.is_empty() { "empty" } else { "cut off" });
        Ok(Self { dir: into.into(), members, metadata: Cell::new(0) })
    }

    /// Verifies every document. The layers are left to the unpacker. Blocks.
    pub fn images(&self) -> Result<Vec<ArchivedImage>> {
        let has = |name: &str| self.members.contains_key(&key(Path::new(name)));
        let mut images = if has("index.json") { self.oci_images().context("index.json")? } else { Vec::new() };
        // Docker writes both forms, and leaves an image that has no name out of the index.
        if images.is_empty() && has("manifest.json") {
            images = self.docker_images().context("manifest.json")?;
        }
        ensure!(!images.is_empty(), Invalid, "the archive lists no image in index.json or manifest.json");
        Ok(images)
    }

    fn oci_images(&self) -> Result<Vec<ArchivedImage>> {
        #[derive(Deserialize)]
        #[serde(expecting = "an index")]
        struct Index {
            manifests: Option<Vec<IndexEntry>>,
        }
        let mut entries = from_json::<Index>(&self.read(Path::new("index.json"))?)?.manifests.unwrap_or_default();
        // Such an entry is a signature or an attestation.
        entries.retain(|entry| entry.annotation("io.containerd.manifest.subject").is_none());
        entries.retain(|entry| !entry.descriptor.is_attestation());
        if !entries.is_empty() {
            manifest::choose(&entries.iter().map(|entry| entry.descriptor.clone()).collect::<Vec<_>>())?;
        }
        entries.retain(|entry| entry.descriptor.rank().is_some());
        // The best for this machine comes last, and so keeps a name that several have.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.descriptor.rank()));
        entries.iter().filter_map(|entry| self.oci_image(entry).transpose()).collect()
    }

    /// `None` for a signature, an SBOM or the like.
    fn oci_image(&self, entry: &IndexEntry) -> Result<Option<ArchivedImage>> {
        let mut descriptor = entry.descriptor.clone();
        for _ in 0..=DEEPEST_INDEX {
            let doing = format!("manifest {}", descriptor.digest);
            let body = self.read_blob(&descriptor).context(&doing)?;
            if manifest::is_artifact(&body) {
                return Ok(None);
            }
            let manifest = match Document::parse(&body).context(doing)? {
                Document::Manifest(manifest) => manifest,
                Document::Index(mut index) => {
                    // An index lists all of an image's platforms, though most archives hold only one.
                    index.retain(|one| self.members.contains_key(&key(&blob_name(&one.digest))));
                    if !index.is_empty() && index.iter().all(Descriptor::is_attestation) {
                        return Ok(None);
                    }
                    descriptor = manifest::choose(&index)?.clone();
                    continue;
                }
            };
            let config = self.read_blob(&manifest.config).and_then(|body| ConfigFile::parse(&body));
            let layer = |blob: Descriptor| {
                Ok(ArchivedLayer { file: self.find(&blob_name(&blob.digest))?, digest: Some(blob.digest) })
            };
            return Ok(Some(ArchivedImage {
                name: entry.name()?,
                digest: Some(entry.descriptor.digest.clone()),
                config: config.with_context(|| format!("config {}", manifest.config.digest))?,
                id: manifest.config.digest,
                layers: manifest.layers.into_iter().map(layer).collect::<Result<_>>()?,
            }));
        }
        bail!(Invalid, "indexes are nested more than {DEEPEST_INDEX} deep")
    }

    fn docker_images(&self) -> Result<Vec<ArchivedImage>> {
        let mut images = Vec::new();
        for entry in from_json::<Vec<DockerEntry>>(&self.read(Path::new("manifest.json"))?)? {
            let body = self.read(&entry.config)?;
            // The config's digest is written nowhere but in its file's name.
            let stem = entry.config.file_stem().unwrap_or_default().to_string_lossy();
            if let Ok(digest) = format!("sha256:{}", stem.trim_start_matches("sha256:")).parse::<Digest>() {
                digest.verify(&body).context("its config")?;
            }
            let count = entry.layers.as_ref().map_or(0, Vec::len);
            ensure!(count <= MOST_LAYERS, Invalid, "{count} layers are more than the limit of {MOST_LAYERS}");
            let names = entry.repo_tags.as_ref().map_or(0, Vec::len).max(1) as u64;
            self.count_metadata(names * (body.len() as u64 + (count as u64 + 1) * METADATA_OF_LAYER))?;
            let layer = |name: &PathBuf| Ok(ArchivedLayer { file: self.find(name)?, digest: None });
            let layers = entry.layers.iter().flatten().map(layer).collect::<Result<Vec<_>>>()?;
            let tags = entry.repo_tags.iter().flatten().map(|tag| tag.parse().map(Some));
            let names = tags.collect::<Result<Vec<_>>>()?;
            for name in if names.is_empty() { vec![None] } else { names } {
                let config = ConfigFile::parse(&body).context("its config")?;
                images.push(ArchivedImage {
                    name,
                    digest: None,
                    id: Digest::of(&body),
                    config,
                    layers: layers.clone(),
                });
            }
        }
        Ok(images)
    }

    /// Where a member is saved.
    fn find(&self, name: &Path) -> Result<PathBuf> {
        let mut member = self.members.get(&key(name));
        for _ in 0..MOST_LINKS {
            match member {
                Some(Member::Saved(index)) => return Ok(self.dir.join(index.to_string())),
                Some(Member::Link(target)) => member = self.members.get(target),
                None => break,
            }
        }
        bail!(Invalid, "the archive lacks {}", shown(name))
    }

    fn read(&self, name: &Path) -> Result<Vec<u8>> {
        let body = fs::read_limited(&self.find(name)?, LARGEST_DOCUMENT)?;
        self.count_metadata(body.len() as u64).map(|()| body)
    }

    fn count_metadata(&self, bytes: u64) -> Result<()> {
        self.metadata.update(|so_far| so_far + bytes);
        let limit = MOST_METADATA >> 20;
        let advice = "split it into several archives";
        ensure!(
            self.metadata.get() <= MOST_METADATA,
            Invalid,
            "its manifests and configs exceed {limit} MiB; {advice}"
        );
        Ok(())
    }

    fn read_blob(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let body = self.read(&blob_name(&blob.digest))?;
        blob.digest.verify(&body).map(|()| body)
    }
}

impl IndexEntry {
    fn annotation(&self, key: &str) -> Option<&String> {
        self.annotations.as_ref()?.get(key)
    }

    /// As `ctr images import` names it. OCI's own annotation often holds only a tag.
    fn name(&self) -> Result<Option<Reference>> {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        let name = keys.iter().find_map(|key| self.annotation(key).filter(|name| !name.is_empty()));
        // containerd's CRI also lists each image under its id.
        let Some(name) = name.filter(|name| name.parse::<Digest>().is_err()) else { return Ok(None) };
        let today = jiff::Timestamp::now().strftime("%F");
        if name.contains(['/', ':', '@']) { name.parse() } else { format!("import-{today}:{name}").parse() }.map(Some)
    }
}

fn blob_name(digest: &Digest) -> PathBuf {
    Path::new("blobs").join(digest.to_string().replace(':', "/"))
}

fn key(name: &Path) -> Key {
    let hash = ring::digest::digest(&ring::digest::SHA256, normalize(name).as_os_str().as_bytes());
    std::array::from_fn(|index| hash.as_ref()[index])
}

/// Only for looking a member up, never for opening a file.
fn normalize(name: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in name.components() {
        match part {
            Component::Normal(part) => normal.push(part),
            Component::ParentDir => _ = normal.pop(),
            _ => {}
        }
    }
    normal
}

fn shown(name: &Path) -> String {
    excerpt(name.as_os_str().as_encoded_bytes())
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Leaves a failure to write as it is.
fn damaged(error: Error) -> Error {
    if error.kind == Kind::Invalid { error.within("the archive is cut off or damaged") } else { error }
}
