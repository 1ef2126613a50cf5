//! What a tree of files takes on disk.
//!
//! A running container can move a file out of a walk's way, but only by changing a directory. So a walk during which a
//! directory has changed is repeated, and every inode that any of the walks has seen counts once.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, Dir, FileType, Statx, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use super::{enter, if_exists, open_dir};
use crate::base::error::{Context, Result};
use crate::host::now;

/// Directories down to this depth stay open while we are below them. Deeper ones are found again through `..`.
const OPEN_DEPTH: usize = 32;
/// A tree that keeps changing gets as many walks as list this many entries, within the two bounds.
const ENTRY_BUDGET: usize = 100_000;
const FEWEST_WALKS: usize = 4;
const MOST_WALKS: usize = 256;
/// Without it, walks and renames take turns at a directory's lock, and every walk can come just too late.
const PAUSE: Duration = Duration::from_micros(20);
/// A ctime is taken at the kernel's last tick, which is up to 10 ms ago. In nanoseconds.
const CTIME_LAG: i64 = 20_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

/// Of a tree that nobody is changing. Mounts below it are left out.
pub fn usage(path: &Path) -> Result<Usage> {
    let mut tally = Tally::default();
    Walk::run(path, None, &mut tally);
    let (usage, outcome) = tally.finish(path);
    outcome.map(|()| usage)
}

/// Leaves out mounts, and the directory `skipped` directly below `path`. With an error comes as much as could be counted.
pub fn usage_while_in_use(path: &Path, skipped: &str) -> (Usage, Result<()>) {
    let mut tally = Tally::default();
    for walks in 1..=MOST_WALKS {
        let is_exact = Walk::run(path, Some(skipped), &mut tally);
        if is_exact || walks >= FEWEST_WALKS && tally.entries_listed > ENTRY_BUDGET {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    tally.finish(path)
}

/// What all walks of one measurement have found.
#[derive(Default)]
struct Tally {
    total: Usage,
    counted: InodeSet,
    entries_listed: usize,
    /// One part that cannot be read must not hide the rest.
    first_error: Option<io::Error>,
}

impl Tally {
    fn count(&mut self, found: &Statx) {
        if self.counted.insert(Inode::of(found)) {
            self.total.bytes += found.stx_blocks * 512;
            self.total.inodes += 1;
        }
    }

    fn finish(self, path: &Path) -> (Usage, Result<()>) {
        (self.total, self.first_error.map_or(Ok(()), Err).with_context(|| format!("measuring {}", path.display())))
    }
}

struct Walk<'a> {
    tally: &'a mut Tally,
    skipped: Option<&'a str>,
    /// A container chooses how deep its tree is, so this takes neither a stack frame nor a descriptor for each level.
    levels: Vec<Level>,
    entered: InodeSet,
    /// The latest ctime of a directory, read when the walk left it.
    last_change: i64,
}

/// A directory on the way down.
struct Level {
    dir: Option<Dir>,
    inode: Inode,
    /// Once it has been closed, the subdirectories that are still to be entered.
    subdirs: Option<Vec<CString>>,
}

impl<'a> Walk<'a> {
    /// Says whether no directory has changed meanwhile.
    fn run(path: &Path, skipped: Option<&'a str>, tally: &'a mut Tally) -> bool {
        let began = now() - CTIME_LAG;
        let mut walk = Self { tally, skipped, levels: Vec::new(), entered: InodeSet::default(), last_change: 0 };
        if let Err(error) = open_dir(path).map_err(io::Error::from).and_then(|root| walk.descend(root)) {
            walk.tally.first_error.get_or_insert(error);
        }
        while !walk.levels.is_empty() {
            if let Err(error) = walk.step() {
                walk.tally.first_error.get_or_insert(error);
                while walk.levels.pop_if(|level| level.dir.is_none()).is_some() {}
            }
        }
        walk.last_change < began
    }

    /// Goes down into the next subdirectory, or up if there is none. It is entered as soon as it is listed: listing on
    /// would take the directory's lock again, and so give a waiting rename its turn first.
    fn step(&mut self) -> io::Result<()> {
        let is_top = self.levels.len() == 1;
        let Some(level) = self.levels.last_mut() else { return Ok(()) };
        let Some((name, dir)) = level.next_subdir(self.tally)?.zip(level.dir.as_ref()) else { return self.ascend() };
        if is_top && self.skipped.is_some_and(|skipped| skipped.as_bytes() == name.to_bytes()) {
            return Ok(());
        }
        match enter(dir.fd()?, &name) {
            // It has been renamed, removed or replaced since it was listed, or it is a mount.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => Ok(()),
            entered => self.descend(entered?),
        }
    }

    /// Counts a directory and begins to list it, unless this walk has met it under another name.
    fn descend(&mut self, dir: OwnedFd) -> io::Result<()> {
        let found = stat(&dir, c"")?;
        let inode = Inode::of(&found);
        if self.entered.insert(inode) {
            self.tally.count(&found);
            if let Some(parent) = self.levels.iter_mut().skip(OPEN_DEPTH).next_back() {
                parent.close(self.tally)?;
            }
            self.levels.push(Level { dir: Some(Dir::new(dir)?), inode, subdirs: None });
        }
        Ok(())
    }

    fn ascend(&mut self) -> io::Result<()> {
        let Some(done) = self.levels.pop().and_then(|level| level.dir) else { return Ok(()) };
        let changed = stat(done.fd()?, c"")?.stx_ctime;
        let changed = changed.tv_sec.saturating_mul(1_000_000_000).saturating_add(changed.tv_nsec.into());
        self.last_change = self.last_change.max(changed);
        if let Some(parent @ Level { dir: None, .. }) = self.levels.last_mut() {
            let dir = enter(done.fd()?, c"..")?;
            if Inode::of(&stat(&dir, c"")?) != parent.inode {
                let moved = format!("a directory more than {OPEN_DEPTH} levels deep was moved meanwhile");
                return Err(io::Error::other(moved));
            }
            parent.dir = Some(Dir::new(dir)?);
        }
        Ok(())
    }
}

impl Level {
    /// Counts the files that are listed before it.
    fn next_subdir(&mut self, tally: &mut Tally) -> io::Result<Option<CString>> {
        let (Some(dir), None) = (&mut self.dir, &self.subdirs) else {
            return Ok(self.subdirs.as_mut().and_then(Vec::pop));
        };
        while let Some(entry) = dir.read().transpose()? {
            let name = entry.file_name();
            tally.entries_listed += 1;
            match entry.file_type() {
                _ if name == c"." || name == c".." => {}
                FileType::Directory => return Ok(Some(name.to_owned())),
                FileType::RegularFile if tally.counted.contains(Inode { number: entry.ino(), ..self.inode }) => {}
                _ => match if_exists(stat(dir.fd()?, name)) {
                    Ok(None) => {}
                    Ok(Some(found)) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {}
                    Ok(Some(found)) if FileType::from_raw_mode(found.stx_mode.into()).is_dir() => {
                        return Ok(Some(name.to_owned()));
                    }
                    Ok(Some(found)) => tally.count(&found),
                    Err(error) => drop(tally.first_error.get_or_insert(error)),
                },
            }
        }
        Ok(None)
    }

    fn close(&mut self, tally: &mut Tally) -> io::Result<()> {
        if self.subdirs.is_none() {
            let rest = std::iter::from_fn(|| self.next_subdir(tally).transpose());
            self.subdirs = Some(rest.collect::<io::Result<_>>()?);
        }
        self.dir = None;
        Ok(())
    }
}

/// The empty name is the directory itself.
fn stat(dir: impl AsFd, name: &CStr) -> Result<Statx, Errno> {
    rustix::fs::statx(dir, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
}

/// Each btrfs subvolume is a device with inode numbers of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Inode {
    device: (u32, u32),
    number: u64,
}

impl Inode {
    fn of(found: &Statx) -> Self {
        Self { device: (found.stx_dev_major, found.stx_dev_minor), number: found.stx_ino }
    }
}

/// A bit for each inode, in words of 64. File systems number them densely, so a million take about a megabyte.
#[derive(Default)]
struct InodeSet(HashMap<((u32, u32), u64), u64>);

impl InodeSet {
    fn contains(&self, Inode { device, number }: Inode) -> bool {
        self.0.get(&(device, number / 64)).is_some_and(|word| word & (1 << (number % 64)) != 0)
    }

    /// Says whether it is new.
    fn insert(&mut self, Inode { device, number }: Inode) -> bool {
        let word = self.0.entry((device, number / 64)).or_default();
        let bit = 1 << (number % 64);
        std::mem::replace(word, *word | bit) & bit == 0
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    use super::*;

    const MIB: u64 = 1 << 20;

    fn write_mib(path: &Path, size: u64) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut noise = vec![0; (size * MIB) as usize];
        fastrand::fill(&mut noise);
        fs::write(path, noise).unwrap();
    }

    #[test]
    fn links_count_once_and_the_skipped_directory_not_at_all() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        ["upper/a", "upper/work/b", "work/c"].iter().for_each(|name| write_mib(&at(name), 1));
        fs::hard_link(at("upper/a"), at("upper/work/twin")).unwrap();
        std::os::unix::fs::symlink("/usr", at("upper/link")).unwrap();
        let (found, outcome) = usage_while_in_use(dir.path(), "work");
        assert_eq!((found.bytes / MIB, found.inodes, outcome), (2, 6, Ok(())));
        assert_eq!(usage(dir.path()).unwrap().bytes / MIB, 3);
        assert!(usage(&at("missing")).unwrap_err().message.contains("missing: No such file"));
    }

    #[test]
    fn every_branch_of_a_deep_tree_is_counted() {
        let dir = tempfile::tempdir().unwrap();
        let mut path = dir.path().to_owned();
        for _ in 0..300 {
            ["a", "m", "z"].iter().for_each(|name| fs::create_dir(path.join(name)).unwrap());
            path.push("m");
        }
        assert_eq!(usage(dir.path()).unwrap().inodes, 901);
    }

    /// Measures 4 MiB at `here/below` while another thread moves `here` to `there` and back.
    fn assert_counted_while_moving(here: &str, there: &str, below: &str) {
        let dir = tempfile::tempdir().unwrap();
        let here = dir.path().join(here);
        let there = dir.path().join(there);
        write_mib(&here.iter().chain(Path::new(below)).collect::<std::path::PathBuf>(), 4);
        fs::create_dir(dir.path().join("y")).unwrap();
        let is_over = AtomicBool::new(false);
        let renames = AtomicU64::new(0);
        let mut sizes = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    fs::rename(&here, &there).and_then(|()| fs::rename(&there, &here)).unwrap();
                    renames.fetch_add(1, Relaxed);
                }
            });
            while sizes.len() < 50 || renames.load(Relaxed) < 1000 {
                let (found, outcome) = usage_while_in_use(dir.path(), "work");
                sizes.push(outcome.map(|()| found.bytes / MIB));
            }
            is_over.store(true, Relaxed);
        });
        assert!(sizes.iter().all(|size| *size == Ok(4)), "{here:?} to {there:?}: {sizes:?}");
    }

    #[test]
    fn what_is_renamed_or_moved_without_pause_is_counted_once() {
        assert_counted_while_moving("x/a", "x/b", "file");
        assert_counted_while_moving("x/a", "y/a", "file");
        assert_counted_while_moving("x/a", "y/a", &("d/".repeat(2 * OPEN_DEPTH) + "file"));
        assert_counted_while_moving("x/a", "y/b", "");
    }

    #[test]
    fn what_is_moved_is_counted_when_the_scan_and_the_mover_take_turns() {
        // Batch threads on one CPU switch when one of them waits for a directory's lock. The mover inherits both settings.
        let thread = rustix::thread::gettid().as_raw_nonzero();
        let cpu = rustix::thread::sched_getcpu();
        let script = format!("taskset -pc {cpu} {thread} && chrt --batch -p 0 {thread}");
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_counted_while_moving("x/a", "y/a", "file");
    }
}
