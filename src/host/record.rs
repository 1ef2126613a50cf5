//! The file format of sandbox and container records: JSON, one value to a line.
//!
//! 1. The *progress*, padded to a fixed width. It is overwritten in place, which needs no free disk space and, being
//!    within one sector, is atomic on the disk. A reader can see a part of each value, and then reads again.
//! 2. The *intent*, with the format version. It is on disk before the first effect, and never changes.
//! 3. Any number of *notes*, appended. A torn one is ignored.

use std::fs::File;
use std::io::Write;
use std::mem::discriminant;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::fs;
use crate::base::error::{Context, Kind, Result};
use crate::base::id::Id;
use crate::ensure;

const FORMAT: u32 = 1;
const PROGRESS_WIDTH: usize = 256;
const SUFFIX: &str = "jsonl";
/// How long a failed read is repeated. A writer can lose its CPU in the middle of the progress.
const REREAD_TIMEOUT: Duration = Duration::from_secs(2);
const REREAD_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordFile(PathBuf);

#[derive(Debug, PartialEq)]
pub struct Contents<P, I, N> {
    pub progress: P,
    pub intent: I,
    pub notes: Vec<N>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<I> {
    format: u32,
    intent: I,
}

impl RecordFile {
    pub fn new(dir: &Path, id: &Id) -> Self {
        Self(dir.join(id).with_extension(SUFFIX))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// False only if it is known to be missing.
    pub fn may_exist(&self) -> bool {
        self.0.try_exists().unwrap_or(true)
    }

    fn staged(&self) -> PathBuf {
        self.0.with_extension("tmp")
    }

    pub fn create(&self, progress: &impl Serialize, intent: &impl Serialize) -> Result<()> {
        let create = || {
            let mut text = progress_line(progress)?;
            serde_json::to_writer(&mut text, &Versioned { format: FORMAT, intent })?;
            text.push(b'\n');
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(self.staged())?;
            file.write_all(&text)?;
            // Renaming first lets one journal commit cover both. No effect follows until both are synced.
            std::fs::rename(self.staged(), &self.0)?;
            file.sync_all()?;
            self.0.parent().map_or(Ok(()), fs::sync_dir)
        };
        create().with_context(|| self.writing())
    }

    /// Survives the death of the writer. Sync the returned file if it must survive a power cut too.
    pub fn set_progress(&self, progress: &impl Serialize) -> Result<File> {
        let line = progress_line(progress)?;
        let overwrite = |file: File| file.write_all_at(&line, 0).map(|()| file);
        File::options().write(true).open(&self.0).and_then(overwrite).with_context(|| self.writing())
    }

    pub fn append(&self, note: &impl Serialize) -> Result<()> {
        let line = note_line(note)?;
        let file = File::options().append(true).open(&self.0);
        file.and_then(|mut file| file.write_all(line.as_bytes())).with_context(|| self.writing())
    }

    /// Adds notes in place of those of the same variants at the record's end, so that endless resizes take no more room.
    /// Nobody else may be adding a note.
    pub fn replace_last<N: Serialize + DeserializeOwned>(&self, notes: &[N]) -> Result<()> {
        let has_variant_of = |old: N| notes.iter().any(|new| discriminant(new) == discriminant(&old));
        let is_replaced = |line: &&[u8]| line.trim_ascii().is_empty() || from_line(line).is_ok_and(has_variant_of);
        let lines = notes.iter().map(note_line).collect::<Result<String>>()?;
        let replace = || {
            let old = std::fs::read(&self.0)?;
            let last = old.split_inclusive(|&byte| byte == b'\n').rev();
            let replaced: usize = last.take_while(is_replaced).map(<[u8]>::len).sum();
            let file = File::options().write(true).open(&self.0)?;
            // The copy at the end counts until the other is whole, so the writer may die at any instant.
            file.write_all_at(lines.as_bytes(), old.len() as u64)?;
            if replaced >= lines.len() {
                file.write_all_at(lines.as_bytes(), (old.len() - replaced) as u64)?;
                file.set_len((old.len() - replaced + lines.len()) as u64)?;
            }
            std::io::Result::Ok(())
        };
        replace().with_context(|| self.writing())
    }

    fn writing(&self) -> String {
        format!("writing {}", self.0.display())
    }

    /// An error of kind `Invalid` means damage.
    pub fn progress<P: DeserializeOwned>(&self) -> Result<P> {
        self.read(|text| from_line(text.split(|&byte| byte == b'\n').next().unwrap_or_default()))
    }

    /// An error of kind `Invalid` means damage; `Unsupported` means that a later release wrote the record.
    pub fn load<P: DeserializeOwned, I: DeserializeOwned, N: DeserializeOwned>(&self) -> Result<Contents<P, I, N>> {
        self.read(parse)
    }

    /// Reads again after an error of the disk, and while the progress may be half written.
    fn read<T>(&self, parse: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + REREAD_TIMEOUT;
        loop {
            let (parsed, is_retryable) = match std::fs::read(&self.0) {
                Ok(text) => (parse(&text), may_be_torn(&text)),
                Err(error) => (Err(error.into()), self.may_exist()),
            };
            if parsed.is_ok() || !is_retryable || Instant::now() > deadline {
                return parsed.context(self.0.display());
            }
            std::thread::sleep(REREAD_PAUSE);
        }
    }

    /// Reads the part of the intent that is the same in every format.
    pub fn peek<I: DeserializeOwned>(&self) -> Result<I> {
        let text = std::fs::read(&self.0).context(self.0.display())?;
        Ok(from_line::<Versioned<I>>(text.split(|&byte| byte == b'\n').nth(1).unwrap_or_default())?.intent)
    }

    /// Keeps a damaged record for a person to look at. The original still stands for whatever it had acquired, and
    /// its teardown will write to it.
    pub fn set_aside(&self, damaged_dir: &Path) -> Result<PathBuf> {
        let copy = damaged_dir.join(self.0.file_name().unwrap_or_default());
        fs::make_dir(damaged_dir, 0o700)?;
        if !copy.exists() && std::fs::copy(&self.0, &copy).is_err() {
            // On a full disk a link will have to do.
            fs::remove_file(&copy)?;
            std::fs::hard_link(&self.0, &copy).context(copy.display())?;
        }
        Ok(copy)
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.staged()).and_then(|()| fs::remove_file(&self.0))
    }
}

/// The ids that have a record in `dir`. Records that were never published are removed: nothing followed them.
pub fn ids_in(dir: &Path) -> Result<Vec<Id>> {
    let mut ids = Vec::new();
    for name in fs::names_in(dir)? {
        match name.split_once('.').and_then(|(stem, suffix)| Some((Id::parse(stem)?, suffix))) {
            Some((id, SUFFIX)) => ids.push(id),
            Some((_, "tmp")) => drop(fs::remove_file(&dir.join(&name))),
            _ => {}
        }
    }
    Ok(ids)
}

pub fn parse<P: DeserializeOwned, I: DeserializeOwned, N: DeserializeOwned>(text: &[u8]) -> Result<Contents<P, I, N>> {
    let mut lines = text.split(|&byte| byte == b'\n');
    let progress = lines.next().unwrap_or_default();
    let intent = lines.next().unwrap_or_default();
    let Versioned { format, intent: IgnoredAny } = from_line(intent)?;
    ensure!(format <= FORMAT, Unsupported, "format {format} needs a later release of belay");
    Ok(Contents {
        progress: from_line(progress)?,
        intent: from_line::<Versioned<I>>(intent)?.intent,
        notes: lines.filter_map(|line| from_line(line).ok()).collect(),
    })
}

/// Whether the intent is whole and in its place, which no overwrite of the progress changes.
fn may_be_torn(text: &[u8]) -> bool {
    let intent = text.get(PROGRESS_WIDTH..).and_then(|rest| rest.split(|&byte| byte == b'\n').next());
    from_line::<Versioned<IgnoredAny>>(intent.unwrap_or_default()).is_ok_and(|intent| intent.format <= FORMAT)
}

fn from_line<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).context("damaged").map_err(|error| error.with_kind(Kind::Invalid))
}

/// The leading newline ends whatever a full disk cut short.
fn note_line(note: &impl Serialize) -> Result<String> {
    Ok(format!("\n{}\n", serde_json::to_string(note)?))
}

fn progress_line(progress: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(progress)?;
    ensure!(line.len() < PROGRESS_WIDTH, Other, "a record's progress outgrew its line");
    line.resize(PROGRESS_WIDTH - 1, b' ');
    line.push(b'\n');
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_and_notes_change_around_a_fixed_intent() {
        let dir = tempfile::tempdir().unwrap();
        let id = Id::random(Default::default()).unwrap();
        let file = RecordFile::new(dir.path(), &id);
        file.create(&"a long first progress", &"line\nbreak").unwrap();
        file.append(&[1]).unwrap();
        File::options().append(true).open(file.path()).unwrap().write_all(b"\n[2").unwrap();
        file.append(&[3]).unwrap();
        file.set_progress(&"short").unwrap();
        let expected =
            Contents { progress: "short".to_owned(), intent: "line\nbreak".to_owned(), notes: vec![[1], [3]] };
        assert_eq!(file.load().unwrap(), expected);
        assert_eq!(ids_in(dir.path()).unwrap(), [id]);
    }

    #[test]
    fn a_note_replaces_only_the_last_ones_of_its_variant() {
        let dir = tempfile::tempdir().unwrap();
        let file = RecordFile::new(dir.path(), &Id::random(Default::default()).unwrap());
        file.create(&0, &0).unwrap();
        let notes = || file.load::<u8, u8, std::result::Result<u32, u32>>().unwrap().notes;
        for note in [Ok(1000), Err(2), Ok(3), Ok(4000), Ok(5000), Ok(6_u32)] {
            file.replace_last(&[note]).unwrap();
        }
        assert_eq!(notes(), [Ok(1000), Err(2_u32), Ok(6)]);
        file.replace_last(&[Ok(7_u32), Err(8_u32)]).unwrap();
        assert_eq!(notes(), [Ok(7), Err(8)]);
    }

    #[test]
    fn a_later_format_is_not_mistaken_for_damage() {
        let kind = |text: &str| parse::<u8, u8, u8>(text.as_bytes()).unwrap_err().kind;
        assert_eq!(kind("{}\n{\"format\":2,\"intent\":[]}"), Kind::Unsupported);
        assert_eq!(kind("1\n{\"format\":1,\"int"), Kind::Invalid);
        assert_eq!(kind(""), Kind::Invalid);
    }
}
