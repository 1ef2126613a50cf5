//! Just enough HTTP/1.1 to serve a pull, and to break the protocol on purpose.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpStream;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query. A whole URL when the registry is used as a proxy.
    pub target: String,
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub arrived: Instant,
}

impl Request {
    pub(super) async fn read(stream: &mut BufReader<TcpStream>) -> io::Result<Self> {
        // A TLS handshake gets no further than this.
        if !stream.fill_buf().await?.first().is_some_and(u8::is_ascii_uppercase) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut lines = (&mut *stream).lines();
        let first = lines.next_line().await?.unwrap_or_default();
        let mut headers = BTreeMap::new();
        while let Some((name, value)) = lines.next_line().await?.unwrap_or_default().split_once(": ") {
            headers.insert(name.to_lowercase(), value.to_owned());
        }
        let mut words = first.split(' ').map(str::to_owned);
        let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        let mut request = Self { method, target, headers, body: String::new(), arrived: Instant::now() };
        let length = request.header("content-length").parse().unwrap_or(0);
        stream.take(length).read_to_string(&mut request.body).await?;
        Ok(request)
    }

    /// Empty if absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// Whether `METHOD TARGET` contains each word of the pattern. The word `RANGE` stands for that header.
    pub fn matches(&self, pattern: &str) -> bool {
        pattern.split_whitespace().all(|word| match word {
            "RANGE" => self.headers.contains_key("range"),
            _ => self.method == word || self.target.contains(word),
        })
    }

    /// What it asks for of a blob of this size, if it asks for a part.
    pub(super) fn range(&self, size: usize) -> Option<Range<usize>> {
        let (first, last) = self.header("range").strip_prefix("bytes=")?.split_once('-')?;
        let end = last.parse().map_or(size, |last: usize| size.min(last + 1));
        Some(first.parse().ok()?..end).filter(|range| !range.is_empty())
    }

    pub(super) fn path(&self) -> &str {
        let proxied = self.target.strip_prefix("http://").and_then(|rest| Some(&rest[rest.find('/')?..]));
        proxied.unwrap_or(&self.target).split('?').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Bytes,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    pub fn error(status: u16, message: &str) -> Self {
        let body = json!({"errors": [{"code": "UNKNOWN", "message": message}]});
        Self::new(status, body.to_string()).header("Content-Type", "application/json")
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    /// Without a length, the body ends when the connection does.
    pub(super) fn head(&self, with_length: bool) -> String {
        let framing =
            if with_length { format!("Content-Length: {}", self.body.len()) } else { "Connection: close".into() };
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("HTTP/1.1 {} Scripted\r\n{headers}{framing}\r\n\r\n", self.status)
    }
}
