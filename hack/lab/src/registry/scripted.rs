//! A plain-HTTP registry that logs every request, and makes the faults that a real one will not.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::*;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::mpsc;

use super::link::{Link, Speed, Traffic};
use super::wire::{Reply, Request};
use super::{PASSWORD, USER, split_tag};
use crate::image::{Artifact, Blob};
use crate::node::Node;
use crate::wait::bounded;

pub const IDENTITY_TOKEN: &str = "refresh-token-of-ada";

#[derive(Clone, Debug)]
pub enum Fault {
    /// None. It lets requests by before a later rule.
    Pass,
    /// Changes the last byte of the body.
    WrongByte,
    /// In place of the real answer.
    Reply(Reply),
    /// Closes the connection without a word.
    Hangup,
    /// Says nothing until the rule is dropped.
    Silence,
    /// Sends this much of the body, and the rest once the rule is dropped.
    Stall(usize),
    /// Sends this much of the body, and closes the connection.
    Cut(usize),
    /// Sends this many bytes every tenth of a second, until the rule is dropped.
    Crawl(usize),
    /// The same every second, which thousands of connections can do at once.
    Trickle(usize),
    /// Announces a body of this length, and hangs up.
    Announce(u64),
    /// Sends the client to the same path under this URL.
    Redirect(String),
    /// The same, once the rule is dropped.
    RedirectLater(String),
    /// Sends the whole blob, whatever range is asked for.
    IgnoreRange,
    /// Sends zeros after the body, with no length, until the client goes or 1 GiB is out.
    Endless,
}

/// How a registry asks for a login. Only the repositories under `private/` need one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Basic,
    /// Others need a token too, which anyone gets.
    Bearer,
}

enum Event {
    Reached(Request),
    Abandoned,
}

struct Script {
    pattern: String,
    remaining: usize,
    fault: Fault,
    events: mpsc::UnboundedSender<Event>,
}

/// A fault that lasts until this is dropped.
#[must_use = "a fault ends when its rule is dropped"]
pub struct Rule(mpsc::UnboundedReceiver<Event>);

impl Rule {
    /// The next request that met the fault.
    pub async fn reached(&mut self) -> Result<Request> {
        loop {
            if let Event::Reached(request) = self.next("a request to meet the fault").await? {
                return Ok(request);
            }
        }
    }

    /// Waits until a client closes a connection that was being held up.
    pub async fn abandoned(&mut self) -> Result<()> {
        while !matches!(self.next("the client to close its connection").await?, Event::Abandoned) {}
        Ok(())
    }

    async fn next(&mut self, what: &str) -> Result<Event> {
        bounded(what, self.0.recv()).await?.context("the registry is gone")
    }
}

#[derive(Default)]
struct State {
    /// By path.
    content: HashMap<String, Blob>,
    scripts: Vec<Script>,
    requests: Vec<Request>,
    scheme: Option<Scheme>,
    token_epoch: u32,
}

/// It serves for as long as the process lives.
#[derive(Clone)]
pub struct Registry {
    /// `127.0.0.1:PORT`
    pub address: String,
    state: Arc<Mutex<State>>,
    link: Arc<Link>,
}

impl Registry {
    /// Also writes the `hosts.toml` that tells a runtime to use plain HTTP.
    pub async fn start(node: &Node) -> Result<Self> {
        Self::start_at(node, "127.0.0.1:0").await
    }

    pub async fn start_at(node: &Node, address: &str) -> Result<Self> {
        // A thousand pulls connect at once.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        let address: SocketAddr = address.parse()?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(4096)?;
        let registry =
            Self { address: listener.local_addr()?.to_string(), state: Arc::default(), link: Arc::default() };
        registry.stand_in_for(node, &registry.address)?;
        let server = registry.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                tokio::spawn(server.clone().serve(BufReader::new(stream)));
            }
        });
        Ok(registry)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Sends all pulls from a registry, such as `docker.io`, here. Push that one's short names under `library/`.
    pub fn stand_in_for(&self, node: &Node, registry: &str) -> Result<()> {
        node.configure_registry(registry, format!("server = \"{}\"\n", self.url())).map(drop)
    }

    /// Takes `REPOSITORY[:TAG]`, and returns the full name.
    pub fn push(&self, name: &str, artifact: &Artifact) -> String {
        let (repository, tag) = split_tag(name);
        self.store(repository, artifact);
        self.put(&format!("/v2/{repository}/manifests/{tag}"), &artifact.manifest);
        format!("{}/{repository}:{tag}", self.address)
    }

    fn store(&self, repository: &str, artifact: &Artifact) {
        artifact.children.iter().for_each(|child| self.store(repository, child));
        artifact.blobs().for_each(|blob| self.put(&format!("/v2/{repository}/blobs/{}", blob.digest), blob));
        self.put(&format!("/v2/{repository}/manifests/{}", artifact.manifest.digest), &artifact.manifest);
    }

    pub fn put(&self, path: &str, blob: &Blob) {
        self.state.lock().unwrap().content.insert(path.into(), blob.clone());
    }

    pub fn ask_for_login(&self, scheme: Scheme) {
        self.state.lock().unwrap().scheme = Some(scheme);
    }

    pub fn expire_tokens(&self) {
        self.state.lock().unwrap().token_epoch += 1;
    }

    /// For every body but those that a fault sends in parts.
    pub fn set_speed(&self, speed: Speed) {
        self.link.set_speed(speed);
    }

    /// Of the same bodies.
    pub fn traffic(&self) -> Traffic {
        self.link.traffic()
    }

    /// Every request that [matches](Request::matches) meets the fault. The oldest rule wins.
    pub fn on(&self, pattern: &str, fault: Fault) -> Rule {
        self.on_first(usize::MAX, pattern, fault)
    }

    pub fn on_first(&self, count: usize, pattern: &str, fault: Fault) -> Rule {
        let (events, rule) = mpsc::unbounded_channel();
        self.state.lock().unwrap().scripts.push(Script { pattern: pattern.into(), remaining: count, fault, events });
        Rule(rule)
    }

    /// The requests so far that [match](Request::matches).
    pub fn requests(&self, pattern: &str) -> Vec<Request> {
        self.state.lock().unwrap().requests.iter().filter(|request| request.matches(pattern)).cloned().collect()
    }

    async fn serve(self, mut stream: BufReader<TcpStream>) -> io::Result<()> {
        loop {
            let mut request = Request::read(&mut stream).await?;
            self.link.delay_request().await;
            let Some((fault, events)) = self.arrive(&request) else {
                send(&self.link, &mut stream, &request, &self.answer(&request)).await?;
                continue;
            };
            let _ = events.send(Event::Reached(request.clone()));
            if matches!(fault, Fault::IgnoreRange) {
                request.headers.remove("range");
            }
            let outcome = misbehave(&self.link, &mut stream, &request, self.answer(&request), fault, &events).await;
            outcome.inspect_err(|_| drop(events.send(Event::Abandoned)))?;
        }
    }

    fn arrive(&self, request: &Request) -> Option<(Fault, mpsc::UnboundedSender<Event>)> {
        let mut state = self.state.lock().unwrap();
        state.requests.push(request.clone());
        state.scripts.retain(|script| !script.events.is_closed());
        let script =
            state.scripts.iter_mut().find(|script| script.remaining > 0 && request.matches(&script.pattern))?;
        script.remaining -= 1;
        Some((script.fault.clone(), script.events.clone()))
    }

    fn answer(&self, request: &Request) -> Reply {
        let state = self.state.lock().unwrap();
        if let Some(reply) = state.scheme.and_then(|scheme| self.guard(request, scheme, state.token_epoch)) {
            return reply;
        }
        let Some(blob) = state.content.get(request.path()) else {
            return if request.path() == "/v2/" {
                Reply::new(200, "{}")
            } else {
                Reply::error(404, "unknown to registry")
            };
        };
        let size = blob.bytes.len();
        let reply = match request.range(size) {
            Some(range) => Reply::new(206, blob.bytes.slice(range.clone()))
                .header("Content-Range", format!("bytes {}-{}/{size}", range.start, range.end - 1)),
            None => Reply::new(200, blob.bytes.clone()),
        };
        reply.header("Content-Type", &blob.media_type).header("Docker-Content-Digest", &blob.digest)
    }

    /// The token service's answer, or a challenge, or nothing for a request that may pass.
    fn guard(&self, request: &Request, scheme: Scheme, epoch: u32) -> Option<Reply> {
        let given = request.header("authorization");
        let has_password = given == format!("Basic {}", BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
        let is_public = !request.path().starts_with("/v2/private/");
        let challenge = |value: String| Reply::error(401, "authentication required").header("WWW-Authenticate", value);
        if scheme == Scheme::Basic {
            return (!has_password && !is_public).then(|| challenge("Basic realm=\"lab\"".into()));
        }
        if request.path() == "/token" {
            let has_token = request.body.split('&').any(|field| field == format!("refresh_token={IDENTITY_TOKEN}"));
            return Some(match (request.method.as_str(), given) {
                ("POST", _) if has_token => {
                    Reply::new(200, json!({"access_token": format!("member-{epoch}")}).to_string())
                }
                ("POST", _) => Reply::error(400, "invalid_grant"),
                _ if has_password => Reply::new(200, json!({"token": format!("member-{epoch}")}).to_string()),
                (_, "") => Reply::new(200, json!({"token": format!("guest-{epoch}")}).to_string()),
                _ => Reply::error(401, "wrong password"),
            });
        }
        let passes =
            given == format!("Bearer member-{epoch}") || (is_public && given == format!("Bearer guest-{epoch}"));
        (!passes).then(|| challenge(format!("Bearer realm=\"{}/token\",service=\"lab, scripted\"", self.url())))
    }
}

async fn send(link: &Link, stream: &mut BufReader<TcpStream>, request: &Request, reply: &Reply) -> io::Result<()> {
    stream.write_all(reply.head(true).as_bytes()).await?;
    link.send(stream, if request.method == "HEAD" { &[] } else { &reply.body }).await
}

/// An error closes the connection.
async fn misbehave(
    link: &Link,
    stream: &mut BufReader<TcpStream>,
    request: &Request,
    reply: Reply,
    fault: Fault,
    rule: &mpsc::UnboundedSender<Event>,
) -> io::Result<()> {
    let closed = || io::Error::from(io::ErrorKind::ConnectionAborted);
    let hold = async |stream: &mut BufReader<TcpStream>, longest| {
        tokio::select! {
            _ = tokio::time::timeout(longest, rule.closed()) => Ok(()),
            _ = stream.fill_buf() => Err(closed()),
        }
    };
    let mut body = if request.method == "HEAD" { Default::default() } else { reply.body.clone() };
    match fault {
        Fault::Pass | Fault::IgnoreRange => return send(link, stream, request, &reply).await,
        Fault::Reply(other) => return send(link, stream, request, &other).await,
        Fault::WrongByte => {
            let mut wrong = reply.body.to_vec();
            wrong.last_mut().into_iter().for_each(|byte| *byte ^= 1);
            return send(link, stream, request, &Reply { body: wrong.into(), ..reply }).await;
        }
        Fault::Redirect(ref url) | Fault::RedirectLater(ref url) => {
            if matches!(fault, Fault::RedirectLater(_)) {
                hold(stream, Duration::MAX).await?;
            }
            let redirect = Reply::new(307, "").header("Location", format!("{url}{}", request.target));
            return send(link, stream, request, &redirect).await;
        }
        Fault::Announce(length) => {
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
            return stream.write_all(head.as_bytes()).await.and(Err(closed()));
        }
        Fault::Hangup => return Err(closed()),
        Fault::Silence => hold(stream, Duration::MAX).await?,
        _ => {}
    }
    stream.write_all(reply.head(!matches!(fault, Fault::Endless)).as_bytes()).await?;
    let mut take = |length: usize| body.split_to(length.min(body.len()));
    match fault {
        Fault::Cut(length) => return stream.write_all(&take(length)).await.and(Err(closed())),
        Fault::Stall(length) => {
            stream.write_all(&take(length)).await?;
            if !body.is_empty() {
                hold(stream, Duration::MAX).await?;
            }
        }
        Fault::Crawl(length) | Fault::Trickle(length) => {
            let pause = Duration::from_millis(if matches!(fault, Fault::Crawl(_)) { 100 } else { 1000 });
            while !rule.is_closed()
                && let piece = take(length)
                && !piece.is_empty()
            {
                hold(stream, pause).await?;
                stream.write_all(&piece).await?;
            }
        }
        Fault::Endless => {
            stream.write_all(&body).await?;
            let zeros = vec![0; 1 << 20];
            for _ in 0..1024 {
                stream.write_all(&zeros).await?;
            }
            return stream.shutdown().await;
        }
        _ => {}
    }
    stream.write_all(&body).await
}
