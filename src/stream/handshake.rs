//! Agrees on a protocol with a client's upgrade request.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, StatusCode};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::Work;

pub type Response = hyper::Response<Full<Bytes>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Spdy,
    /// SPDY's bytes, carried in WebSocket messages.
    Tunnel,
    /// WebSocket messages whose first byte is a channel. Version 4 brought the JSON status, and 5 the half-close.
    Channels {
        version: u8,
        base64: bool,
    },
}

type Offer = (&'static str, Protocol);

const SPDY_VERSION: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const V1: Protocol = Protocol::Channels { version: 1, base64: false };
const V4: Offer = ("v4.channel.k8s.io", Protocol::Channels { version: 4, base64: false });
const V4_BASE64: Offer = ("v4.base64.channel.k8s.io", Protocol::Channels { version: 4, base64: true });

const SPDY_COMMAND: &[Offer] = &[("v4.channel.k8s.io", Protocol::Spdy)];
const SPDY_FORWARD: &[Offer] = &[("portforward.k8s.io", Protocol::Spdy)];
const WEBSOCKET_COMMAND: &[Offer] = &[
    ("v5.channel.k8s.io", Protocol::Channels { version: 5, base64: false }),
    V4,
    V4_BASE64,
    ("channel.k8s.io", V1),
    ("base64.channel.k8s.io", Protocol::Channels { version: 1, base64: true }),
];
const WEBSOCKET_FORWARD: &[Offer] = &[("SPDY/3.1+portforward.k8s.io", Protocol::Tunnel), V4, V4_BASE64];

pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    pub fn response(self) -> Response {
        let mut response = Response::new(format!("{}\n", self.reason).into());
        *response.status_mut() = self.status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        response
    }
}

/// Returns the protocol, and the answer that switches to it.
pub fn negotiate(method: &Method, headers: &HeaderMap, work: &Work) -> Result<(Protocol, Response), Refusal> {
    if ![Method::GET, Method::POST].contains(method) {
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "the method must be GET or POST"));
    }
    let (spdy, websocket) = match work {
        Work::PortForward(_) => (SPDY_FORWARD, WEBSOCKET_FORWARD),
        Work::Exec(_) | Work::Attach(_) => (SPDY_COMMAND, WEBSOCKET_COMMAND),
    };
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let answer = response.headers_mut();
    answer.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));

    let wants = |upgrade: &str| listed(headers, &header::UPGRADE).any(|name| name.eq_ignore_ascii_case(upgrade));
    let protocol = if wants("SPDY/3.1") {
        answer.insert(header::UPGRADE, HeaderValue::from_static("SPDY/3.1"));
        choose(headers, SPDY_VERSION, spdy, answer)?
    } else if wants("websocket") {
        answer.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        answer.insert(header::SEC_WEBSOCKET_ACCEPT, accept_key(headers)?);
        // The oldest clients name no subprotocol.
        let named = listed(headers, &header::SEC_WEBSOCKET_PROTOCOL).next().is_some();
        if named { choose(headers, header::SEC_WEBSOCKET_PROTOCOL, websocket, answer)? } else { V1 }
    } else {
        return Err(Refusal::new(StatusCode::BAD_REQUEST, "the request must upgrade to SPDY/3.1 or websocket"));
    };
    Ok((protocol, response))
}

/// Takes the client's first choice that is on offer, and names it in the answer.
fn choose(headers: &HeaderMap, key: HeaderName, offers: &[Offer], answer: &mut HeaderMap) -> Result<Protocol, Refusal> {
    let chosen = listed(headers, &key).find_map(|wanted| offers.iter().find(|(name, _)| *name == wanted));
    let Some(&(name, protocol)) = chosen else {
        let names: Vec<_> = offers.iter().map(|(name, _)| *name).collect();
        return Err(Refusal::new(StatusCode::FORBIDDEN, format!("{key} must name one of: {}", names.join(", "))));
    };
    answer.insert(key, HeaderValue::from_static(name));
    Ok(protocol)
}

fn accept_key(headers: &HeaderMap) -> Result<HeaderValue, Refusal> {
    headers
        .get(header::SEC_WEBSOCKET_KEY)
        .filter(|_| listed(headers, &header::SEC_WEBSOCKET_VERSION).any(|version| version == "13"))
        .and_then(|key| derive_accept_key(key.as_bytes()).try_into().ok())
        .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "a WebSocket request needs a key and version 13"))
}

/// The items of a header that may be repeated, or hold a list.
fn listed<'a>(headers: &'a HeaderMap, key: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(key).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}
