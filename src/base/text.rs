//! Text that people and other programs wrote.

use crate::base::error::Result;
use crate::{bail, error};

/// Decodes a file as editors save it: UTF-8 with or without a byte order mark, or UTF-16 with one.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = body.as_chunks::<2>();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| rest.is_empty()).ok_or_else(|| error!(Invalid, "not valid UTF-16; save it as UTF-8"))
    };
    let body = match bytes {
        [0xff, 0xfe, body @ ..] => return utf16(body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => return utf16(body, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, body @ ..] | body => body,
    };
    match str::from_utf8(body) {
        Ok(text) => Ok(text.to_owned()),
        Err(problem) => {
            let line = body[..problem.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count() + 1;
            bail!(Invalid, "line {line} is not UTF-8; save the file as UTF-8")
        }
    }
}

/// What to add to a parser's error about line `number`, where copying or saving the text has spoilt it.
pub fn hidden_cause(text: &str, number: usize) -> &'static str {
    let line = text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
    if line.contains(['“', '”', '„', '‘', '’']) {
        "; the line has typographic quotes, and needs straight ones"
    } else if line.contains(['\u{a0}', '\u{202f}', '\u{200b}', '\u{feff}']) {
        "; the line has an invisible character, such as a no-break space"
    } else if line.contains('\0') {
        "; the file may be UTF-16 without a byte order mark, so save it as UTF-8"
    } else if line.contains('\r') {
        "; the lines end in a bare CR, so save the file with LF or CRLF"
    } else if line.starts_with("```") {
        "; remove the Markdown fence around the file"
    } else {
        ""
    }
}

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

pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}
