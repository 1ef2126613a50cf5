//! The CRI log format: `TIME STREAM F|P TEXT`, where `P` marks text that no newline follows.
//!
//! A line ends with LF or CR LF, as it does for containerd, and kubelet gives either back as LF.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};

use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;

/// By default. Longer lines are split, so that memory stays flat.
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
    longest_line: usize,
    /// The start of a line whose end has not come yet, by stream.
    unfinished: [Vec<u8>; 2],
    formatted: Vec<u8>,
}

impl Log {
    /// Without a path, output is discarded.
    pub fn open(path: Option<PathBuf>, longest_line: Option<usize>) -> Result<Self> {
        let longest_line = longest_line.unwrap_or(LONGEST_LINE);
        let mut log = Self { path, file: None, longest_line, unfinished: Default::default(), formatted: Vec::new() };
        log.reopen()?;
        Ok(log)
    }

    /// On failure the old file stays in use.
    pub fn reopen(&mut self) -> Result<()> {
        let open = |path: &Path| open_file(path).with_context(|| format!("opening the log {}", path.display()));
        self.file = self.path.as_deref().map(open).transpose()?;
        Ok(())
    }

    pub fn write(&mut self, stream: Stream, mut output: &[u8]) {
        if self.file.is_none() {
            return;
        }
        let prefix = prefix(stream);
        let mut line = std::mem::take(&mut self.unfinished[stream as usize]);
        while let Some(end) = memchr::memchr(b'\n', output) {
            line.extend_from_slice(&output[..end]);
            line.pop_if(|last| *last == b'\r');
            let rest = self.add_leading_parts(&prefix, &line);
            self.add_entry(&prefix, b"F ", &line[rest..]);
            line.clear();
            output = &output[end + 1..];
        }
        line.extend_from_slice(output);
        // A CR at the end may turn out to be part of the line's ending.
        let rest = self.add_leading_parts(&prefix, line.strip_suffix(b"\r").unwrap_or(&line));
        line.drain(..rest);
        self.unfinished[stream as usize] = line;
        self.flush();
    }

    /// Writes what a stream ended with, if that was not a newline.
    pub fn finish(&mut self, stream: Stream) {
        for part in std::mem::take(&mut self.unfinished[stream as usize]).chunks(self.longest_line) {
            self.add_entry(&prefix(stream), b"P ", part);
        }
        self.flush();
    }

    /// Adds all but the last part of a line that is too long, and returns where that last part begins.
    fn add_leading_parts(&mut self, prefix: &str, line: &[u8]) -> usize {
        let rest = line.len().saturating_sub(1) / self.longest_line * self.longest_line;
        line[..rest].chunks(self.longest_line).for_each(|part| self.add_entry(prefix, b"P ", part));
        rest
    }

    fn add_entry(&mut self, prefix: &str, tag: &[u8; 2], text: &[u8]) {
        self.formatted.extend_from_slice(prefix.as_bytes());
        self.formatted.extend_from_slice(tag);
        self.formatted.extend_from_slice(text);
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

/// A log collector's container may be able to write to the directory, so a link or a device at `path` is not opened.
fn open_file(path: &Path) -> Result<File> {
    fs::make_dir(path.parent().unwrap_or(path), 0o755)?;
    match File::options().append(true).create_new(true).mode(0o640).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return Ok(made?),
    }
    let found = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    let kind = FileType::from_raw_mode(rustix::fs::fstat(&found)?.st_mode);
    ensure!(kind.is_file() || kind.is_fifo(), Precondition, "not a regular file or a FIFO");
    // Opening a FIFO that has no reader would wait for one. Writes do wait, so that no line is lost.
    let file = File::options().append(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(fs::path_of(&found))?;
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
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
            ending in prop_oneof![Just("\n"), Just("\r\n"), Just("\r\r\n"), Just("\r")],
            piece in prop_oneof![LONGEST_LINE - 2..LONGEST_LINE + 4, 1..70_000usize],
        ) {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("container/0.log");
            let output: String = lengths.iter().map(|&length| "x".repeat(length) + ending).collect();
            let mut log = Log::open(Some(path.clone()), None).unwrap();
            output.as_bytes().chunks(piece).chain([&b"end"[..]]).for_each(|piece| log.write(Stream::Stderr, piece));
            log.finish(Stream::Stderr);

            let mut read = String::new();
            for line in std::fs::read_to_string(path).unwrap().split_terminator('\n') {
                let [time, "stderr", tag, text] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
                prop_assert!(time.len() == 30 && time.parse::<jiff::Timestamp>().is_ok() && text.len() <= LONGEST_LINE);
                read += text;
                read += if tag == "F" { "\n" } else { "" };
            }
            prop_assert!(read == output.replace("\r\n", "\n") + "end");
        }
    }
}
