//! The entries of a tar stream, be it a layer or an archive of images. The tar crate decodes each header, but the
//! extension records are read here: it would take one of any size into memory, and it splits them at newlines, which a
//! file capability can contain.

use std::io::{self, BufRead, Read};

use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::attributes::Attributes;
use super::sparse::{self, Map, Pax};
use crate::base::error::{Error, Result};
use crate::base::text::excerpt;
use crate::{bail, ensure, format_err};

const BLOCK: u64 = 512;
/// For all the long names and extended attributes of one entry, and again for its sparse map.
const LARGEST_EXTENSIONS: u64 = 1 << 20;

pub struct Entry {
    pub path: Vec<u8>,
    pub content: Content,
    pub attributes: Attributes,
}

pub enum Content {
    File,
    SparseFile(Map),
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Node(rustix::fs::FileType, rustix::fs::Dev),
}

pub struct Entries<R> {
    tar: R,
    /// Of the current entry's data.
    unread: u64,
    padding: u64,
}

type Records = Vec<(Vec<u8>, Vec<u8>)>;

impl<R: BufRead> Entries<R> {
    pub fn new(tar: R) -> Self {
        Self { tar, unread: 0, padding: 0 }
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut records = Records::new();
        let mut allowance = LARGEST_EXTENSIONS;
        while let Some(header) = self.header()? {
            let kind = header.entry_type();
            let long_name = match kind {
                EntryType::GNULongName => Some("path"),
                EntryType::GNULongLink => Some("linkpath"),
                EntryType::XHeader | EntryType::XGlobalHeader => None,
                _ => return self.entry(&header, records).map(Some),
            };
            let size = header.entry_size().map_err(malformed)?;
            ensure!(size <= allowance, Invalid, "an entry's names and attributes are larger than the limit of 1 MiB");
            allowance -= size;
            self.expect_data(size);
            let mut data = Vec::new();
            self.copy_data(size, |chunk| {
                data.extend(chunk);
                Ok(())
            })?;
            if let Some(key) = long_name {
                records.push((key.into(), data.split(|&byte| byte == 0).next().unwrap_or_default().to_vec()));
            } else if kind == EntryType::XHeader {
                records.extend(pax_records(&data).ok_or_else(|| malformed("a PAX record is broken"))?);
            }
        }
        Ok(None)
    }

    /// Hands over up to `most` bytes of the current entry's data, straight from the stream's buffer.
    pub fn copy_data(&mut self, most: u64, mut to: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let left_over = self.unread.saturating_sub(most);
        while self.unread > left_over {
            let buffer = self.tar.fill_buf().map_err(malformed)?;
            ensure!(!buffer.is_empty(), Invalid, "the archive ends in the middle of a file");
            let length = (self.unread - left_over).min(buffer.len() as u64) as usize;
            to(&buffer[..length])?;
            self.tar.consume(length);
            self.unread -= length as u64;
        }
        Ok(())
    }

    fn expect_data(&mut self, size: u64) {
        (self.unread, self.padding) = (size, size.wrapping_neg() % BLOCK);
    }

    /// Some builders end the stream right after the last file, with no padding and no end marker.
    fn header(&mut self) -> Result<Option<Header>> {
        self.copy_data(u64::MAX, |_| Ok(()))?;
        io::copy(&mut (&mut self.tar).take(std::mem::take(&mut self.padding)), &mut io::sink()).map_err(malformed)?;
        let mut header = Header::new_old();
        let length =
            io::copy(&mut (&mut self.tar).take(BLOCK), &mut &mut header.as_mut_bytes()[..]).map_err(malformed)?;
        let block = &header.as_bytes()[..length as usize];
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        ensure!(length == BLOCK, Invalid, "not a tar archive, or it ends in the middle of a header");
        let bytes = || block[..148].iter().chain(b"        ").chain(&block[156..]);
        // Some old tars sum the bytes as signed.
        let sums =
            [bytes().map(|&byte| i64::from(byte)).sum::<i64>(), bytes().map(|&byte| i64::from(byte as i8)).sum()];
        let is_intact = header.cksum().is_ok_and(|sum| sums.contains(&sum.into()));
        ensure!(is_intact, Invalid, "not a tar archive: a header has a wrong checksum");
        Ok(Some(header))
    }

    fn entry(&mut self, header: &Header, records: Records) -> Result<Entry> {
        let record = |key: &str| {
            let found = records.iter().rev().find(|(name, value)| name == key.as_bytes() && !value.is_empty());
            found.map(|(_, value)| value.as_slice())
        };
        let old = header.as_old();
        let number = |key: &str, field: &[u8], decoded: io::Result<u64>| match record(key) {
            Some(text) => str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| malformed(key)),
            None if field.iter().all(|byte| matches!(byte, 0 | b' ')) => Ok(0),
            None => decoded.map_err(malformed),
        };
        // The largest id means "no change" to chown.
        let id =
            |id: u64| u32::try_from(id).ok().filter(|&id| id != u32::MAX).ok_or_else(|| malformed("an owner's id"));
        let path = record("GNU.sparse.name")
            .or(record("path"))
            .map_or_else(|| header.path_bytes().into_owned(), <[u8]>::to_vec);
        let target = || record("linkpath").map(<[u8]>::to_vec).or(header.link_name_bytes().map(Into::into));
        let device = |part: io::Result<Option<u32>>| part.ok().flatten().unwrap_or(0);
        let node = |kind| {
            Content::Node(kind, rustix::fs::makedev(device(header.device_major()), device(header.device_minor())))
        };

        let mut content = match header.entry_type() {
            EntryType::Regular if path.ends_with(b"/") => Content::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Content::File,
            EntryType::Directory => Content::Directory,
            EntryType::Symlink => Content::Symlink(target().ok_or_else(|| malformed("a link has no target"))?),
            EntryType::Link => Content::HardLink(target().ok_or_else(|| malformed("a link has no target"))?),
            EntryType::Char => node(rustix::fs::FileType::CharacterDevice),
            EntryType::Block => node(rustix::fs::FileType::BlockDevice),
            EntryType::Fifo => node(rustix::fs::FileType::Fifo),
            other => bail!(Invalid, "entries of type '{}' are not supported", other.as_byte().escape_ascii()),
        };
        // Whatever size the others claim, no data follows them.
        if matches!(content, Content::File) {
            self.expect_data(number("size", &old.size, header.entry_size())?);
            content = self.sparse_map(header, &records)?.map_or(Content::File, Content::SparseFile);
        }
        let whole_seconds = Timespec { tv_sec: header.mtime().unwrap_or(0) as i64, tv_nsec: 0 };
        let xattr =
            |(key, value): &(Vec<u8>, Vec<u8>)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()));
        let attributes = Attributes {
            uid: id(number("uid", &old.uid, header.uid())?)?,
            gid: id(number("gid", &old.gid, header.gid())?)?,
            mode: number("mode", &old.mode, header.mode().map(u64::from))? as u32 & 0o7777,
            modified: record("mtime").and_then(pax_time).unwrap_or(whole_seconds),
            xattrs: records.iter().filter_map(xattr).collect(),
        };
        Ok(Entry { path, content, attributes })
    }

    /// Leaves the stream at the file's first byte of data.
    fn sparse_map(&mut self, header: &Header, records: &Records) -> Result<Option<Map>> {
        let (numbers, size) = match Pax::find(records)? {
            _ if header.entry_type().is_gnu_sparse() => self.map_in_headers(header)?,
            Some(Pax::Inline { numbers, size }) => (numbers, size),
            Some(Pax::InData { size }) => (self.map_in_data()?, size),
            None => return Ok(None),
        };
        Map::new(&numbers, size, self.unread).map(Some)
    }

    /// GNU's format from before PAX: four extents in the header, and the rest in blocks between it and the data.
    fn map_in_headers(&mut self, header: &Header) -> Result<(Vec<u64>, u64)> {
        let header = header.as_gnu().ok_or_else(sparse::malformed)?;
        let mut numbers = Vec::new();
        let mut add = |extents: &[GnuSparseHeader]| -> Result<()> {
            for extent in extents.iter().take_while(|extent| !extent.is_empty()) {
                numbers.extend([extent.offset().map_err(malformed)?, extent.length().map_err(malformed)?]);
            }
            Ok(())
        };
        add(&header.sparse)?;
        let mut is_continued = header.is_extended();
        let mut blocks = 0..LARGEST_EXTENSIONS / BLOCK;
        while is_continued {
            blocks.next().ok_or_else(map_too_large)?;
            let mut block = GnuExtSparseHeader::new();
            self.tar.read_exact(block.as_mut_bytes()).map_err(malformed)?;
            add(block.sparse())?;
            is_continued = block.is_extended();
        }
        Ok((numbers, header.real_size().map_err(malformed)?))
    }

    /// The lines are padded to a whole block.
    fn map_in_data(&mut self) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        let mut line = Vec::new();
        let is_whole = |numbers: &[u64]| numbers.first().is_some_and(|&count| (numbers.len() as u64 - 1) / 2 >= count);
        for _ in 0..LARGEST_EXTENSIONS / BLOCK {
            if self.unread == 0 {
                return Err(sparse::malformed());
            }
            self.copy_data(BLOCK, |chunk| {
                for &byte in chunk {
                    match byte {
                        _ if is_whole(&numbers) => break,
                        b'\n' => numbers.push(sparse::number(&std::mem::take(&mut line))?),
                        _ => line.push(byte),
                    }
                }
                Ok(())
            })?;
            if is_whole(&numbers) {
                return Ok(numbers.split_off(1));
            }
        }
        Err(map_too_large())
    }
}

fn map_too_large() -> Error {
    format_err!(Invalid, "the map of a sparse file is larger than the limit of 1 MiB")
}

fn malformed(why: impl ToString) -> Error {
    format_err!(Invalid, "malformed archive: {}", excerpt(why.to_string().as_bytes()))
}

/// Each is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn pax_records(mut data: &[u8]) -> Option<Records> {
    let mut records = Records::new();
    while data.first().is_some_and(|&byte| byte != 0) {
        let space = data.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = data.split_at_checked(str::from_utf8(&data[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
        data = rest;
    }
    Some(records)
}

fn pax_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: format!("{fraction:0<9.9}").parse::<u32>().ok()?.into() })
}
