//! What must hold of each parser, whatever its input. Each function says whether the input was accepted.

use belay::testing::formats::*;
use belay::testing::parsers::{self, Decoder, Frame, Network, NriDecoder, cni_addresses, type_of};
use bytes::BytesMut;
use tokio_util::codec::Decoder as _;

/// A config that passes names no path, and comes back the same from a sandbox's record.
pub fn cni_config(input: &[u8]) -> bool {
    let Ok(network) = Network::parse(input) else { return false };
    assert!(!network.plugins.is_empty());
    for name in network.plugins.iter().map(type_of).chain([&*network.name]) {
        assert!(!name.is_empty() && !name.contains(['/', '\0']), "{name:?}");
    }
    let saved: Network = serde_json::from_str(&serde_json::to_string(&network).unwrap()).unwrap();
    assert!(saved.name == network.name && saved.plugins.iter().map(type_of).eq(network.plugins.iter().map(type_of)));
    true
}

/// A result that passes has addresses to give, IPv4 first, and passes again when handed on.
pub fn cni_result(input: &[u8]) -> bool {
    let Ok(parsed) = parsers::cni_result(input, "1.0.0") else { return false };
    let addresses = cni_addresses(&parsed).unwrap();
    assert!(addresses.is_sorted_by_key(|address| address.is_ipv6()));
    let handed_on = parsers::cni_result(parsed.to_string().as_bytes(), "1.0.0").unwrap();
    assert_eq!(cni_addresses(&handed_on).unwrap(), addresses);
    true
}

/// A record is read, found damaged, or found to be from a later release. Recovery knows no fourth case.
pub fn records(input: &[u8]) -> bool {
    let container = parse_record::<Progress, ContainerRecord, ContainerNote>(input).map(drop);
    let outcomes = [read_sandbox_record(input), container];
    for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert!(matches!(error.kind, Kind::Invalid | Kind::Unsupported), "{error:?}");
    }
    outcomes.iter().any(Result::is_ok)
}

/// Whatever is decoded is encoded to something that means the same.
pub fn monitor_messages(input: &[u8]) -> bool {
    let request = Request::decode(input);
    let reply = Reply::decode(input);
    let report = serde_json::from_slice::<Report>(input);
    if let Some(request) = &request {
        assert_eq!(Request::decode(&request.encode()).as_ref(), Some(request));
    }
    if let Some(reply) = &reply {
        assert_eq!(reply.encode().concat(), input);
    }
    if let Ok(report) = &report {
        let again: Report = serde_json::from_slice(&serde_json::to_vec(report).unwrap()).unwrap();
        assert_eq!(format!("{again:?}"), format!("{report:?}"));
    }
    request.is_some() || reply.is_some() || report.is_ok()
}

/// There is always somewhere to pull from, over HTTP or HTTPS.
pub fn hosts_toml(input: &[u8]) -> bool {
    let Ok(urls) = parsers::hosts_toml(input) else { return false };
    assert!(!urls.is_empty() && urls.iter().all(|url| url.starts_with("http")), "{urls:?}");
    true
}

/// A name's full form is its own full form, and cannot change the shape of a URL.
pub fn image_reference(input: &[u8]) -> bool {
    let Ok(full) = parsers::reference(&String::from_utf8_lossy(input)) else { return false };
    assert!(!full.contains(['%', '?', '#', ' ']) && !full.contains("/.") && !full.contains("//"), "{full}");
    assert_eq!(parsers::reference(&full).as_ref(), Ok(&full));
    true
}

/// Bytes mean the same whether they come at once or one by one, and few are ever held.
pub fn spdy(input: &[u8]) -> bool {
    let decode = |step: usize| {
        let mut decoder = Decoder::default();
        let mut held = BytesMut::new();
        let mut controls = vec![];
        let mut data = vec![];
        for piece in input.chunks(step) {
            held.extend_from_slice(piece);
            while let Some(frame) = decoder.decode(&mut held).ok()? {
                match frame {
                    Frame::Data(stream, bytes) => data.extend(bytes.iter().map(|&byte| (stream, byte))),
                    control => controls.push((data.len(), control)),
                }
            }
            assert!(held.len() < 8 + (16 << 10));
        }
        Some((controls, data))
    };
    let at_once = decode(usize::MAX);
    assert_eq!(decode(1), at_once);
    at_once.is_some()
}

/// Bytes mean the same whether they come at once or one by one, and no message is larger than its input.
pub fn nri_frames(input: &[u8]) -> bool {
    let decode = |step: usize| {
        let (mut decoder, mut held, mut messages) = (NriDecoder::default(), BytesMut::new(), vec![]);
        for piece in input.chunks(step) {
            held.extend_from_slice(piece);
            while let Some(message) = decoder.decode(&mut held).ok()? {
                messages.push(message);
            }
        }
        Some(messages)
    };
    let at_once = decode(usize::MAX);
    assert_eq!(decode(1), at_once);
    assert!(at_once.iter().flatten().map(|message| message.body.len() + 10).sum::<usize>() <= input.len());
    at_once.is_some()
}
