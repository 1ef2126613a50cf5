//! Seeded properties of what belay parses itself. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for other runs.

use std::fs;

use belay::testing::parsers;
use belay_lab::image::{Entry, Layer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::canary::{archive, unpack_beside_a_canary};

fn seeded() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

fn mutated(mut bytes: Vec<u8>, changes: &[(Index, u8)]) -> Vec<u8> {
    for (place, byte) in changes {
        *place.get_mut(&mut bytes) = *byte;
    }
    bytes
}

#[test]
fn names_are_read_as_docker_reads_them() {
    let cases = [
        ("nginx", "docker.io/library/nginx:latest"),
        ("team/app:v1.2", "docker.io/team/app:v1.2"),
        ("index.docker.io/nginx", "docker.io/library/nginx:latest"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("host:5000/a__b/c--d", "host:5000/a__b/c--d:latest"),
        ("Host/app", "Host/app:latest"),
        ("[::1]:5000/app:1", "[::1]:5000/app:1"),
    ];
    for (short, full) in cases {
        assert_eq!(parsers::reference(short).unwrap(), full);
    }
    for wrong in ["", " a", "a/", "/a", "a//b", "../a", "a/../b", "a___b", "a:-1", "a?b", "h:99999/a", "u:p@h/a", "ü"]
    {
        assert!(parsers::reference(wrong).is_err(), "{wrong:?} passed");
    }
}

const HOSTS: &str = r#"server = "https://origin.test"
ca = ["a.crt", "b.crt"]

[host."mirror.test/cache/"]
  capabilities = ["pull", "resolve"]
  client = [["c.cert", "c.key"], ["both.pem", ""]]
  dial_timeout = "1m30.5s"
  [host."mirror.test/cache/".header]
    x-team = ["a", "b"]

[host."http://10.0.0.1:5000/v2/proxy"]
  override_path = true
"#;

#[test]
fn a_hosts_file_reads_the_same_however_it_was_saved() {
    let utf16 = format!("\u{feff}{HOSTS}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [HOSTS.into(), format!("\u{feff}{HOSTS}").into_bytes(), HOSTS.replace('\n', "\r\n").into(), utf16] {
        let urls = ["https://mirror.test/cache/v2", "http://10.0.0.1:5000/v2/proxy", "https://origin.test/v2"];
        assert_eq!(parsers::hosts_toml(&saved).unwrap(), urls);
    }
}

/// Few names, so that entries meet.
fn entries() -> impl Strategy<Value = Vec<(u8, String, String)>> {
    let part = || select(&["a", "b", "a", "b", "canary", ".", "..", ".wh.a", ".wh.canary", ".wh..wh..opq"][..]);
    let path = || vec(part(), 1..4).prop_map(|parts| parts.join("/"));
    let target =
        prop_oneof![path(), select(&["OUT", "OUT/canary", "../outside", "../outside/canary"][..]).prop_map_into()];
    vec((0..7u8, path(), target), 1..8)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_well_formed_name_keeps_its_parts(
        host in "[a-z]{1,5}\\.test(:[1-9][0-9]{0,3})?",
        repository in "[a-z0-9]{1,4}(([._/]|__|-{1,3})[a-z0-9]{1,4}){0,4}",
        version in ":[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,20}|@sha256:[0-9a-f]{64}",
    ) {
        let name = format!("{host}/{repository}{version}");
        prop_assert_eq!(parsers::reference(&name).unwrap(), name);
    }

    #[test]
    fn a_name_that_passes_is_safe_in_a_url_and_stable(text in "([ab1]{1,3}[./:@_A%?# -]{0,2}){1,4}|\\PC{0,20}") {
        if let Ok(full) = parsers::reference(&text) {
            prop_assert!(!full.contains(['%', '?', '#', ' ']) && !full.contains("/.") && !full.contains("//"));
            prop_assert_eq!(parsers::reference(&full).unwrap(), full);
        }
    }

    #[test]
    fn mirrors_keep_their_order(names in proptest::collection::hash_set("[a-z]{1,6}", 0..8)) {
        let file: String = names.iter().map(|name| format!("[host.'{name}.test']\n")).collect();
        let urls = names.iter().map(String::as_str).chain(["registry"]).map(|name| format!("https://{name}.test/v2"));
        prop_assert_eq!(parsers::hosts_toml(file.as_bytes()).unwrap(), urls.collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_hosts_file_gives_urls_or_a_one_line_error(changes in vec(any::<(Index, u8)>(), 1..3)) {
        match parsers::hosts_toml(&mutated(HOSTS.into(), &changes)) {
            Ok(urls) => prop_assert!(!urls.is_empty() && urls.iter().all(|url| url.starts_with("http"))),
            Err(error) => prop_assert!(!error.message.contains(char::is_control), "{error}"),
        }
    }

    #[test]
    fn no_mix_of_entries_reaches_outside_its_layer(entries in entries()) {
        unpack_beside_a_canary(|outside| archive(&entries, outside));
    }

    #[test]
    fn no_damaged_archive_reaches_outside_its_layer(entries in entries(), changes in vec(any::<(Index, u8)>(), 1..4)) {
        unpack_beside_a_canary(|outside| mutated(archive(&entries, outside), &changes));
    }

    #[test]
    fn files_come_out_as_they_went_in(
        files in proptest::collection::btree_map("([a-c]{1,60}/){0,3}[d-z \n=é]{1,40}", vec(any::<u8>(), 0..1100), 1..5),
    ) {
        let into = tempfile::tempdir().unwrap();
        let layer = Layer::of(files.iter().map(|(path, data)| Entry::file(path, data.clone())));
        parsers::unpack(&layer.archive(), into.path()).unwrap();
        for (path, data) in &files {
            prop_assert_eq!(&fs::read(into.path().join(path)).unwrap(), data);
        }
    }
}
