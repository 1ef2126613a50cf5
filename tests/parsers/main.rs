//! Damages the fuzzers' seeds in a repeatable way, and runs the fuzzers' checks. `PROPTEST_CASES` asks for more.

mod checks;

use std::cell::Cell;
use std::fs;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

/// Pieces that keep text well formed often enough to reach what lies behind its syntax.
const PIECES: &[&str] =
    &["", "0", "-1", "99999999999999999999", "a", "/", "..", "\\u0000", "\"", "null", "[]", "{}", "\n"];

fn damage_the_seeds(target: &str, check: fn(&[u8]) -> bool) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(target);
    let seeds: Vec<_> = directory.read_dir().unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect();
    let seeds = std::collections::BinaryHeap::from(seeds).into_sorted_vec();
    assert!(seeds.iter().all(|seed| check(seed)), "a seed of {target} is no longer accepted");

    let piece = prop_oneof![select(PIECES).prop_map(|piece| piece.as_bytes().to_vec()), vec(any::<u8>(), 0..3)];
    let inputs = (select(seeds), vec((any::<Index>(), 0..4usize, piece), 1..3)).prop_map(|(mut input, edits)| {
        for (place, length, piece) in edits {
            let start = place.index(input.len() + 1);
            input.splice(start..input.len().min(start + length), piece);
        }
        input
    });
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let cases = config.cases;
    let accepted = Cell::new(0);
    let count = |input: Vec<u8>| {
        accepted.update(|accepted| accepted + u32::from(check(&input)));
        Ok(())
    };
    TestRunner::new(config).run(&inputs, count).unwrap();
    assert!((1..cases).contains(&accepted.get()), "{} of {cases} inputs were accepted", accepted.get());
}

macro_rules! targets {
    ($($target:ident),+) => {$(
        #[test]
        fn $target() {
            damage_the_seeds(stringify!($target), checks::$target);
        }
    )+};
}

targets!(cni_config, cni_result, hosts_toml, image_reference, monitor_messages, nri_frames, records, spdy);
