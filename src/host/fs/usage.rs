//! What a tree of files takes on disk.
//!
//! A running container can rename a file or a folder between our listing it and our looking at it, or move it from a
//! folder not yet listed into one already done. So the folders that have changed lately are kept open and listed again
//! several times, and each inode is counted once, under whichever name it is first caught.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, Dir, FileType, Statx, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use super::{enter, if_exists, open_dir};
use crate::base::error::{Context, Result};
use crate::host::now;

/// Folders down to this depth stay open while we are below them. Deeper ones are found again through `..`.
const OPEN_DEPTH: usize = 32;
/// A folder that has changed within this time is taken to be changing still.
const RECENT: Duration = Duration::from_secs(2);
const MOST_CHANGING_FOLDERS: usize = 64;
/// What is moved between two folders may be in neither listing, so one that finds nothing new proves little.
const QUIET_RELISTINGS: usize = 32;
/// A loop that only renames gets the folder's lock right after each listing, and wins most of the races.
const MOST_RELISTINGS: usize = 2048;
/// Listings and renames that queue for a folder's lock take turns, so each listing can come just after the entry has
/// left. After a pause outside the queue, the entry is as likely to be in one folder as in the other.
const RELISTING_PAUSE: Duration = Duration::from_micros(20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

/// Of a tree that nobody is changing. Mounts below it are left out.
pub fn usage(path: &Path) -> Result<Usage> {
    let (usage, outcome) = measure(path, None, 0);
    outcome.map(|()| usage)
}

/// Leaves out mounts, and the folder `skipped` directly below `path`. With an error comes as much as could be counted.
pub fn usage_while_in_use(path: &Path, skipped: &str) -> (Usage, Result<()>) {
    measure(path, Some(skipped), MOST_RELISTINGS)
}

fn measure(path: &Path, skipped: Option<&str>, relistings: usize) -> (Usage, Result<()>) {
    let mut scan = Scan::default();
    let outcome = scan.run(path, skipped, relistings).and_then(|()| scan.first_error.map_or(Ok(()), Err));
    (scan.total, outcome.with_context(|| format!("measuring {}", path.display())))
}

#[derive(Default)]
struct Scan {
    total: Usage,
    counted: InodeSet,
    /// The folders to list again, in order of the time since each had changed when it was first listed.
    changing: Vec<(Duration, OwnedFd, Inode)>,
    is_relisting: bool,
    entries_listed: usize,
    /// Whether something was listed, and then no longer there.
    has_missed: bool,
    /// One part that cannot be read must not hide the rest.
    first_error: Option<io::Error>,
}

/// A folder on the way down, with the subfolders that are still to be entered.
struct Level {
    dir: Option<OwnedFd>,
    inode: Inode,
    subfolders: Vec<CString>,
}

impl Scan {
    fn run(&mut self, path: &Path, skipped: Option<&str>, relistings: usize) -> io::Result<()> {
        let root = open_dir(path)?;
        if let Some(name) = skipped
            && let Some(found) = if_exists(stat(&root, &CString::new(name)?))?
        {
            self.counted.insert(Inode::of(&found));
        }
        if let Some(top) = self.count_folder(root)? {
            self.descend(top);
        }
        // A huge folder that keeps changing may only multiply the work by a few.
        let most_entries = 4 * self.entries_listed + 100_000;
        self.is_relisting = true;
        let changing = std::mem::take(&mut self.changing);
        if changing.is_empty() {
            return Ok(());
        }
        let mut quiet = 0;
        for _ in 0..relistings {
            std::thread::sleep(RELISTING_PAUSE);
            for &(_, ref dir, inode) in &changing {
                let subfolders = self.count_files(dir, inode)?;
                self.descend(Level { dir: Some(dir.try_clone()?), inode, subfolders });
            }
            quiet = if std::mem::take(&mut self.has_missed) { 0 } else { quiet + 1 };
            if quiet == QUIET_RELISTINGS || self.entries_listed > most_entries {
                break;
            }
        }
        Ok(())
    }

    /// A container chooses how deep its tree is, so this takes neither a stack frame nor a descriptor for each level.
    fn descend(&mut self, top: Level) {
        let mut levels = vec![top];
        while !levels.is_empty() {
            if let Err(error) = self.step(&mut levels) {
                self.first_error.get_or_insert(error);
                while levels.pop_if(|level| level.dir.is_none()).is_some() {}
            }
        }
    }

    /// Goes down into the next subfolder, or up if there is none.
    fn step(&mut self, levels: &mut Vec<Level>) -> io::Result<()> {
        let is_deep = levels.len() > OPEN_DEPTH;
        let Some(Level { dir: open, subfolders, .. }) = levels.last_mut() else { return Ok(()) };
        let Some((name, dir)) = subfolders.pop().zip(open.as_ref()) else { return ascend(levels) };
        let child = match enter(dir, &name) {
            // Renamed, removed or replaced since it was listed.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
                self.has_missed = true;
                return Ok(());
            }
            Err(Errno::XDEV) => return Ok(()),
            entered => entered?,
        };
        if let Some(level) = self.count_folder(child)? {
            open.take_if(|_| is_deep);
            levels.push(level);
        }
        Ok(())
    }

    /// Counts a folder and the files in it, unless that has been done under another name.
    fn count_folder(&mut self, dir: OwnedFd) -> io::Result<Option<Level>> {
        let found = stat(&dir, c"")?;
        if !self.count(&found) {
            return Ok(None);
        }
        let inode = Inode::of(&found);
        let subfolders = self.count_files(&dir, Inode::of(&found))?;
        // Read after the listing, to include a change during it.
        let changed = stat(&dir, c"")?.stx_ctime;
        let changed_at = changed.tv_sec.saturating_mul(1_000_000_000).saturating_add(changed.tv_nsec.into());
        let age = Duration::from_nanos(now().abs_diff(changed_at));
        if age < RECENT && !self.is_relisting {
            self.changing.insert(self.changing.partition_point(|other| other.0 <= age), (age, dir.try_clone()?, inode));
            self.changing.truncate(MOST_CHANGING_FOLDERS);
        }
        Ok(Some(Level { dir: Some(dir), inode, subfolders }))
    }

    /// Returns the names of the subfolders.
    fn count_files(&mut self, dir: &OwnedFd, inode: Inode) -> io::Result<Vec<CString>> {
        let mut subfolders = Vec::new();
        // A folder that has been removed cannot be opened for listing.
        for entry in if_exists(Dir::read_from(dir))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name();
            self.entries_listed += 1;
            let is_known = self.is_relisting && self.counted.contains(Inode { number: entry.ino(), ..inode });
            if name == c"." || name == c".." || is_known {
                continue;
            }
            if entry.file_type() == FileType::Directory {
                subfolders.push(name.to_owned());
                continue;
            }
            match if_exists(stat(dir, name)) {
                Ok(None) => self.has_missed = true,
                Ok(Some(found)) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {}
                Ok(Some(found)) if FileType::from_raw_mode(found.stx_mode.into()).is_dir() => {
                    subfolders.push(name.to_owned());
                }
                Ok(Some(found)) => drop(self.count(&found)),
                Err(error) => drop(self.first_error.get_or_insert(error)),
            }
        }
        Ok(subfolders)
    }

    /// Says whether the inode is new.
    fn count(&mut self, found: &Statx) -> bool {
        let is_new = self.counted.insert(Inode::of(found));
        if is_new {
            self.total.bytes += found.stx_blocks * 512;
            self.total.inodes += 1;
        }
        is_new
    }
}

fn ascend(levels: &mut Vec<Level>) -> io::Result<()> {
    let done = levels.pop().and_then(|level| level.dir);
    if let (Some(done), Some(parent @ Level { dir: None, .. })) = (done, levels.last_mut()) {
        let dir = enter(&done, c"..")?;
        if Inode::of(&stat(&dir, c"")?) != parent.inode {
            return Err(io::Error::other(format!("a folder more than {OPEN_DEPTH} levels deep was moved meanwhile")));
        }
        parent.dir = Some(dir);
    }
    Ok(())
}

/// The empty name is the folder itself.
fn stat(dir: &OwnedFd, name: &CStr) -> Result<Statx, Errno> {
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
    fn links_count_once_and_the_skipped_folder_not_at_all() {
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
        // Batch threads on one CPU switch when one of them waits for a folder's lock. The mover inherits both settings.
        let thread = rustix::thread::gettid().as_raw_nonzero();
        let cpu = rustix::thread::sched_getcpu();
        let script = format!("taskset -pc {cpu} {thread} && chrt --batch -p 0 {thread}");
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_counted_while_moving("x/a", "y/a", "file");
    }
}
