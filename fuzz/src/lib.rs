//! The fuzzers check what the property tests check.

#[path = "../../tests/images/canary.rs"]
pub mod canary;
#[path = "../../tests/parsers/checks.rs"]
pub mod checks;
