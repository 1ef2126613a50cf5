#![no_main]

use belay_fuzz::canary::{archive, unpack_beside_a_canary};

/// The unpacker writes to the disk, so names come from a set that cannot leave the scratch directory even if it errs.
const PARTS: [&str; 8] = ["a", "b", "canary", ".", "..", ".wh.a", ".wh.canary", ".wh..wh..opq"];
const OUTSIDE: [&str; 4] = ["OUT", "OUT/canary", "../outside", "../outside/canary"];

/// One to three parts.
fn path([first, second]: [u8; 2]) -> String {
    let parts = [first, first >> 3, second].map(|bits| PARTS[usize::from(bits) % PARTS.len()]);
    parts[..=usize::from(second >> 3) % 3].join("/")
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (entries, rest) = input.as_chunks();
    let entry = |&[kind, a, b, c, d]: &[u8; 5]| {
        let target = OUTSIDE.get(usize::from(kind >> 5)).map_or_else(|| path([c, d]), |&outside| outside.to_owned());
        (kind % 7, path([a, b]), target)
    };
    let entries: Vec<_> = entries.iter().take(7).map(entry).collect();
    unpack_beside_a_canary(|outside| {
        let mut archive = archive(&entries, outside);
        if let &[high, low] = rest {
            archive.truncate(u16::from_be_bytes([high, low]).into());
        }
        archive
    });
});
