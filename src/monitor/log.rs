//! The CRI log format: `TIME STREAM F|P TEXT`, where `P` marks a line that goes on.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Result};
use crate::host::fs;

/// Longer lines are split, so that memory stays flat.
const LONGEST_LINE: usize = 16 * 1024;
/// Very short lines grow fortyfold when formatted.
const WRITE_AT: usize = 128 * 1024;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub struct Log {
    path: Option<PathBuf>,
    file: Option<File>,
    /// The start of a line whose end has not come yet, by stream.
    unfinished: [Vec<u8>; 2],
    formatted: Vec<u8>,
}

impl Log {
    /// Without a path, output is discarded.
    pub fn open(path: Option<PathBuf>) -> Result<Self> {
        let mut log = Self { path, file: None, unfinished: Default::default(), formatted: Vec::new() };
        log.reopen()?;
        Ok(log)
    }

    /// On failure the old file stays in use.
    pub fn reopen(&mut self) -> Result<()> {
        let open = |path: &Path| {
            fs::make_dir(path.parent().unwrap_or(path), 0o755)?;
            let file = File::options().append(true).create(true).mode(0o640).open(path);
            file.with_context(|| format!("opening the log {}", path.display()))
        };
        self.file = self.path.as_deref().map(open).transpose()?;
        Ok(())
    }

    pub fn write(&mut self, stream: Stream, mut output: &[u8]) {
        if self.file.is_none() {
            return;
        }
        let prefix = prefix(stream);
        loop {
            let room = LONGEST_LINE - self.unfinished[stream as usize].len();
            let (tag, text, rest) = match memchr::memchr(b'\n', &output[..output.len().min(room + 1)]) {
                Some(end) => (b"F ", &output[..end], &output[end + 1..]),
                None if output.len() > room => (b"P ", &output[..room], &output[room..]),
                None => break,
            };
            self.add_line(stream, &prefix, tag, text);
            output = rest;
        }
        self.unfinished[stream as usize].extend_from_slice(output);
        self.flush();
    }

    /// Writes what ended without a newline.
    pub fn finish(&mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            if !self.unfinished[stream as usize].is_empty() {
                self.add_line(stream, &prefix(stream), b"F ", &[]);
            }
        }
        self.flush();
    }

    fn add_line(&mut self, stream: Stream, prefix: &str, tag: &[u8; 2], end: &[u8]) {
        self.formatted.extend_from_slice(prefix.as_bytes());
        self.formatted.extend_from_slice(tag);
        self.formatted.append(&mut self.unfinished[stream as usize]);
        self.formatted.extend_from_slice(end);
        self.formatted.push(b'\n');
        if self.formatted.len() >= WRITE_AT {
            self.flush();
        }
    }

    /// A full disk costs log lines; it must not stall or end the container.
    fn flush(&mut self) {
        if let Some(file) = &mut self.file {
            let _ = file.write_all(&self.formatted);
        }
        self.formatted.clear();
    }
}

fn prefix(stream: Stream) -> String {
    format!("{:.9} {} ", jiff::Timestamp::now(), ["stdout", "stderr"][stream as usize])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_output_in_any_pieces_reads_back_whole(
            lengths in prop::collection::vec(prop_oneof![0..80usize, LONGEST_LINE - 2..LONGEST_LINE + 2, Just(40_000)], 1..8),
            piece in 1..70_000usize,
        ) {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("container/0.log");
            let output: String = lengths.iter().map(|&length| "x".repeat(length) + "\n").collect();
            let mut log = Log::open(Some(path.clone())).unwrap();
            output.as_bytes().chunks(piece).chain([&b"end"[..]]).for_each(|piece| log.write(Stream::Stderr, piece));
            log.finish();

            let mut read = String::new();
            for line in std::fs::read_to_string(path).unwrap().lines() {
                let [time, "stderr", tag, text] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
                prop_assert!(time.len() == 30 && time.parse::<jiff::Timestamp>().is_ok() && text.len() <= LONGEST_LINE);
                read += text;
                read += if tag == "F" { "\n" } else { "" };
            }
            prop_assert!(read == output + "end\n");
        }
    }
}
