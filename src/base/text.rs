//! Text that people and other programs wrote, and figures for people to read.

use crate::base::error::Result;
use crate::ensure;

/// Decodes a file as editors save it: UTF-8 with or without a byte order mark, or UTF-16 with one.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line = || line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
    ensure!(!is_malformed, Invalid, "line {} is not {}; save the file as UTF-8", line(), encoding.name());
    Ok(text.into_owned())
}

/// The number of the line that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// Goes with every syntax error, because these causes are hard to see in an editor.
pub const PASTED_TEXT_HINT: &str =
    "pasted text may have typographic quotes, a no-break space, a Markdown fence or a bare CR";

/// Escapes whatever could drive a terminal or forge a log line.
pub fn printable(text: &str) -> String {
    let is_bidi = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_bidi(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// The end of a program's output, fit for one line of an error.
pub fn excerpt(output: &[u8]) -> String {
    const LONGEST: usize = 1024;
    printable(String::from_utf8_lossy(&output[output.len().saturating_sub(LONGEST)..]).trim())
}

/// For a field of bytes that people read as text.
pub fn serialize<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&String::from_utf8_lossy(bytes))
}

/// To two or three figures, such as `4.2ms`, `12.5s` or `3h07m`.
pub fn duration(seconds: f64) -> String {
    match seconds as u64 {
        0 if seconds < 0.01 => format!("{:.1}ms", seconds * 1e3),
        0 => format!("{:.0}ms", seconds * 1e3),
        1..60 => format!("{seconds:.1}s"),
        whole @ 60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole @ 3600..86400 => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
        whole => format!("{}d{:02}h", whole / 86400, whole / 3600 % 24),
    }
}

/// Such as `512 B` or `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_short() {
        let shown = [0.00421, 0.25, 12.54, 61.0, 11_220.0, 90_000.0].map(duration);
        assert_eq!(shown, ["4.2ms", "250ms", "12.5s", "1m01s", "3h07m", "1d01h"]);
    }
}
