//! Points at which a test can hold or fail a CNI plugin, an OCI runtime or the daemon.
//!
//! All three speak one protocol. At each point the program connects, sends `POINT SUBJECT`, perhaps followed by
//! details after tabs, and waits for an answer. The wrappers run that answer as shell; the daemon knows only `fail`.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{mpsc, watch};

use crate::process::{is_running, quote, write_executable};
use crate::wait::bounded;

/// One arrival at a point.
#[derive(Clone, Debug)]
pub struct Event {
    /// Such as `ADD:before`.
    pub point: String,
    /// The id of the sandbox or container.
    pub subject: String,
    /// From a wrapper: its pid, then what `wrappers/` lists.
    pub details: Vec<String>,
    /// Since the gates were set up.
    pub at: Duration,
    /// Whether another wrapper was still running for the same subject.
    pub overlapped: bool,
}

impl Event {
    pub fn pid(&self) -> Option<u32> {
        self.details.first()?.parse().ok()
    }
}

impl Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let detail = self.details.get(1).map_or("", String::as_str);
        write!(f, "{:8.3}s {} {:.13} {detail:.80}", self.at.as_secs_f64(), self.point, self.subject)
    }
}

struct Rule {
    matches: Box<dyn FnMut(&Event) -> bool + Send>,
    arrivals: mpsc::UnboundedSender<Event>,
    answer: watch::Receiver<Option<String>>,
}

#[derive(Default)]
struct State {
    rules: Vec<Rule>,
    events: Vec<Event>,
    /// The pid and subject of each wrapper that may still be running.
    wrappers: Vec<(u32, String)>,
}

/// Logs every point that is reached, and lets it pass unless a `Gate` matches. The oldest match wins.
#[derive(Clone)]
pub struct Gates {
    address: String,
    start: Instant,
    state: Arc<Mutex<State>>,
}

impl Gates {
    /// Bash reaches TCP by itself, which spares the wrappers a process per point.
    pub(crate) async fn on_loopback() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let gates = Self::new(format!("/dev/tcp/127.0.0.1/{}", listener.local_addr()?.port()));
        let server = gates.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve(stream));
            }
        });
        Ok(gates)
    }

    pub(crate) fn on_socket(path: &Path) -> Result<Self> {
        let _ = std::fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        let gates = Self::new(path.to_string_lossy().into_owned());
        let server = gates.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve(stream));
            }
        });
        Ok(gates)
    }

    pub(crate) fn new(address: String) -> Self {
        Self { address, start: Instant::now(), state: Arc::default() }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Holds every arrival at `point`.
    pub fn hold(&self, point: &str) -> Gate {
        self.hold_first(usize::MAX, point)
    }

    /// Holds the first `count` arrivals at `point`, and lets later ones pass.
    pub fn hold_first(&self, mut count: usize, point: &str) -> Gate {
        let wanted = point.to_owned();
        self.hold_if(point, move |event| {
            let held = count > 0 && event.point == wanted;
            count -= usize::from(held);
            held
        })
    }

    pub fn hold_if(&self, name: &str, matches: impl FnMut(&Event) -> bool + Send + 'static) -> Gate {
        let (sender, arrivals) = mpsc::unbounded_channel();
        let (answer, receiver) = watch::channel(None);
        self.state.lock().unwrap().rules.push(Rule { matches: Box::new(matches), arrivals: sender, answer: receiver });
        Gate { name: name.to_owned(), arrivals, answer }
    }

    /// Makes a wrapper fail at `point`, until the gate is opened.
    pub fn fail(&self, point: &str, message: &str) -> Gate {
        self.script(point, &format!("fail {}", quote(message)))
    }

    /// Makes a wrapper run `script` at `point`, until the gate is opened.
    pub fn script(&self, point: &str, script: &str) -> Gate {
        let gate = self.hold(point);
        gate.answer(script);
        gate
    }

    /// Every arrival so far, in order.
    pub fn events(&self) -> Vec<Event> {
        self.state.lock().unwrap().events.clone()
    }

    pub fn events_at(&self, point: &str) -> Vec<Event> {
        self.state.lock().unwrap().events.iter().filter(|event| event.point == point).cloned().collect()
    }

    pub fn subjects_where(&self, matches: impl Fn(&Event) -> bool) -> std::collections::BTreeSet<String> {
        self.state
            .lock()
            .unwrap()
            .events
            .iter()
            .filter(|event| matches(event))
            .map(|event| event.subject.clone())
            .collect()
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let mut stream = BufReader::new(stream);
        let mut line = String::new();
        if stream.read_line(&mut line).await.is_err() || !line.ends_with('\n') {
            return;
        }
        let answer = self.pass(line.trim_end_matches('\n')).await;
        let _ = stream.write_all(format!("{answer}\n").as_bytes()).await;
    }

    /// Arrives at once. The future gives the answer, which is empty if no gate has matched or it was opened.
    pub(crate) fn pass(&self, line: &str) -> impl Future<Output = String> + use<> {
        let gate = self.arrive(line);
        async move {
            let Some(mut answer) = gate else { return String::new() };
            answer.wait_for(Option::is_some).await.ok().and_then(|answer| answer.clone()).unwrap_or_default()
        }
    }

    fn arrive(&self, line: &str) -> Option<watch::Receiver<Option<String>>> {
        let (point, rest) = line.split_once(' ').unwrap_or((line, ""));
        let mut fields = rest.split('\t').map(str::to_owned);
        let point = point.to_owned();
        let subject = fields.next()?;
        let details = fields.collect();
        let mut event = Event { point, subject, details, at: self.start.elapsed(), overlapped: false };
        let mut state = self.state.lock().unwrap();
        if let Some(pid) = event.pid() {
            state.wrappers.retain(|&(other, _)| other != pid && is_running(other));
            event.overlapped = state.wrappers.iter().any(|(_, subject)| *subject == event.subject);
            state.wrappers.push((pid, event.subject.clone()));
        }
        state.events.push(event.clone());
        state.rules.retain(|rule| !rule.arrivals.is_closed());
        state.rules.iter_mut().find_map(|rule| {
            ((rule.matches)(&event) && rule.arrivals.send(event.clone()).is_ok()).then(|| rule.answer.clone())
        })
    }
}

/// Holds what it matches until it is answered or opened. Dropping it opens it.
#[must_use = "a gate opens when it is dropped"]
pub struct Gate {
    name: String,
    arrivals: mpsc::UnboundedReceiver<Event>,
    answer: watch::Sender<Option<String>>,
}

impl Gate {
    /// The next arrival: the proof that a fault was reached.
    pub async fn reached(&mut self) -> Result<Event> {
        bounded(&self.name, self.arrivals.recv()).await?.context("the gates are gone")
    }

    /// The next arrival, if there has been one.
    pub fn try_reached(&mut self) -> Option<Event> {
        self.arrivals.try_recv().ok()
    }

    /// Gives this answer to all that are held, and to later arrivals.
    pub fn answer(&self, script: &str) {
        self.answer.send_replace(Some(script.to_owned()));
    }

    pub fn fail(&self) {
        self.answer("fail");
    }

    pub fn open(self) {}
}

pub(crate) fn write_wrapper(path: &Path, real: &Path, gates: &Gates, body: &str) -> Result<()> {
    let real = quote(&real.to_string_lossy());
    let address = gates.address();
    write_executable(
        path,
        &format!("#!/bin/bash\nreal={real} gates={address}\n{}{body}", include_str!("wrappers/gate.sh")),
    )
}
