//! The check that a layer stays in its directory, for the property tests and the fuzzer.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belay::testing::parsers;
use belay_lab::image::{Entry, EntryType, Layer};

/// Each entry is a kind (0 to 6), a path and a target, in which `OUT` stands for a directory outside the layer.
pub fn archive(entries: &[(u8, String, String)], outside: &Path) -> Vec<u8> {
    let entry = |(kind, path, target): &(u8, String, String)| {
        let target = target.replace("OUT", outside.to_str().unwrap());
        match kind {
            0 | 1 => Entry::file(path, "written").xattr("user.a", "b"),
            2 => Entry::dir(path).mode(0o777),
            3 => Entry::new(EntryType::Fifo, path),
            4 => Entry::hard_link(path, &target),
            _ => Entry::symlink(path, &target).owner(7, 7),
        }
    };
    Layer::of(entries.iter().map(entry)).archive().to_vec()
}

/// Unpacks an archive, and demands that nothing beside the layer has changed.
pub fn unpack_beside_a_canary(archive: impl FnOnce(&Path) -> Vec<u8>) {
    let top = tempfile::tempdir().unwrap();
    // Deeper than seven entries of three parts each can climb.
    let around = top.path().join("x/".repeat(24));
    let (layer, outside) = (around.join("layer"), around.join("outside"));
    fs::create_dir_all(&layer).and(fs::create_dir(&outside)).and(fs::write(outside.join("canary"), "")).unwrap();
    let look = || {
        let canary = outside.join("canary");
        let describe = |path: &Path| {
            let seen = path.metadata().unwrap();
            (seen.mode(), seen.uid(), seen.nlink(), seen.len(), seen.mtime(), path.read_dir().map(Iterator::count).ok())
        };
        canary.ancestors().take(27).map(describe).collect::<Vec<_>>()
    };
    let before = look();
    let _ = parsers::unpack(&archive(&outside), &layer);
    assert_eq!(look(), before);
}
