//! A layer's archive, built in memory. Nothing is checked, so a test can build a wrong one.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use tar::{EntryType, Header};

use crate::process::which;

/// When every entry was last modified.
pub const MODIFIED: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// The quickest in a debug build.
    #[default]
    None,
    Gzip,
    Zstd,
}

#[derive(Clone, Default)]
pub struct Layer {
    tar: Vec<u8>,
    paths: BTreeSet<String>,
    pub compression: Compression,
}

#[derive(Clone, Debug)]
pub struct Entry {
    header: Header,
    path: String,
    data: Vec<u8>,
    records: Vec<(String, Vec<u8>)>,
}

impl Entry {
    pub fn new(kind: EntryType, path: &str) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mtime(MODIFIED);
        let entry = Self { header, path: path.into(), data: Vec::new(), records: Vec::new() };
        entry.owner(0, 0).mode(if kind.is_dir() { 0o755 } else { 0o644 })
    }

    pub fn file(path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..Self::new(EntryType::Regular, path) }
    }

    pub fn dir(path: &str) -> Self {
        Self::new(EntryType::Directory, path)
    }

    pub fn symlink(path: &str, target: &str) -> Self {
        Self::new(EntryType::Symlink, path).mode(0o777).target(target)
    }

    pub fn hard_link(path: &str, target: &str) -> Self {
        Self::new(EntryType::Link, path).target(target)
    }

    pub fn device(kind: EntryType, path: &str, major: u32, minor: u32) -> Self {
        let mut entry = Self::new(kind, path);
        entry.header.set_device_major(major).and(entry.header.set_device_minor(minor)).expect("ustar has devices");
        entry
    }

    fn target(mut self, target: &str) -> Self {
        if self.header.set_link_name_literal(target).is_ok() { self } else { self.record("linkpath", target) }
    }

    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(mut self, uid: u64, gid: u64) -> Self {
        self.header.set_uid(uid);
        self.header.set_gid(gid);
        self
    }

    pub fn xattr(self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.record(&format!("SCHILY.xattr.{name}"), value)
    }

    /// A PAX record.
    pub fn record(mut self, key: &str, value: impl Into<Vec<u8>>) -> Self {
        self.records.push((key.into(), value.into()));
        self
    }
}

impl Layer {
    pub fn of(entries: impl IntoIterator<Item = Entry>) -> Self {
        entries.into_iter().fold(Self::default(), Self::with)
    }

    /// Any bytes at all.
    pub fn raw(tar: Vec<u8>) -> Self {
        Self { tar, ..Self::default() }
    }

    /// The host's busybox with all its applets in /bin, and the users root, www (33, also in the group staff, 50) and
    /// nobody.
    pub fn busybox() -> Result<Self> {
        let users = "root:x:0:0::/root:/bin/sh\nwww:x:33:33::/var/www:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n";
        let groups = "root:x:0:\nwww:x:33:\nstaff:x:50:www\nnogroup:x:65534:\n";
        let directories = ["bin", "dev", "etc", "proc", "root", "run", "sys", "var", "var/www"].map(Entry::dir);
        let layer =
            Self::of(directories).with(Entry::dir("tmp").mode(0o1777)).with(Entry::symlink("var/run", "../run"));
        let layer = layer.file("etc/passwd", users).file("etc/group", groups).program("busybox", "bin/busybox")?;
        let applets = String::from_utf8(std::process::Command::new("busybox").arg("--list").output()?.stdout)?;
        let links = applets.lines().filter(|applet| *applet != "busybox");
        Ok(links.fold(layer, |layer, applet| layer.with(Entry::symlink(&format!("bin/{applet}"), "busybox"))))
    }

    /// Copies a program from the host's PATH to `path`, and the libraries that it needs to their usual places.
    pub fn program(mut self, name: &str, path: &str) -> Result<Self> {
        // An absolute name is taken as it is.
        let program = which(name).with_context(|| format!("{name} is not on PATH"))?;
        let needs = String::from_utf8(std::process::Command::new("ldd").arg(&program).output()?.stdout)?;
        for library in needs.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
            if !self.paths.contains(library) {
                self = self.copy(&Path::new("/").join(library), library)?;
            }
        }
        self.copy(&program, path)
    }

    pub fn copy(self, from: &Path, path: &str) -> Result<Self> {
        let data = std::fs::read(from).with_context(|| format!("reading {}", from.display()))?;
        Ok(self.with(Entry::file(path, data).mode(from.metadata()?.mode() & 0o7777)))
    }

    pub fn file(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        self.with(Entry::file(path, data))
    }

    pub fn with(mut self, mut entry: Entry) -> Self {
        match entry.header.as_old_mut().name.get_mut(..entry.path.len()) {
            Some(name) => name.copy_from_slice(entry.path.as_bytes()),
            None => entry.records.push(("path".into(), entry.path.clone().into())),
        }
        entry.header.set_size(entry.data.len() as u64);
        entry.header.set_cksum();
        let mut builder = tar::Builder::new(&mut self.tar);
        let records = entry.records.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        builder.append_pax_extensions(records).and(builder.append(&entry.header, &entry.data[..])).expect("memory");
        drop(builder);
        // The builder has ended the archive, which `archive` does once for all.
        self.tar.truncate(self.tar.len() - END.len());
        self.paths.insert(entry.path);
        self
    }

    pub fn gzip(self) -> Self {
        Self { compression: Compression::Gzip, ..self }
    }

    pub fn zstd(self) -> Self {
        Self { compression: Compression::Zstd, ..self }
    }

    /// Before compression.
    pub fn archive(&self) -> Bytes {
        let is_raw = self.paths.is_empty() && !self.tar.is_empty();
        [&self.tar[..], if is_raw { &[] } else { &END }].concat().into()
    }

    pub(super) fn compress(&self, archive: &Bytes) -> Bytes {
        match self.compression {
            Compression::None => archive.clone(),
            Compression::Zstd => zstd::encode_all(&archive[..], 3).expect("memory").into(),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(archive).and_then(|()| encoder.finish()).expect("memory").into()
            }
        }
    }
}

const END: [u8; 1024] = [0; 1024];

/// Bytes that do not compress, the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
