//! `belay pods`, `belay explain` and `belay abandon`.

use std::io::{IsTerminal, stdin};
use std::path::Path;

use clap::builder::styling::Style;

use super::client::{QUICK, SLOW, call};
use super::output::{BAD, BUSY, GOOD, HEADING, Output, PLAIN, Page, cell, duration, plain};
use crate::base::admin::{AbandonRequest, ExplainRequest, Explanation, ListPodsRequest, Pod, PodList, TimelineEntry};
use crate::base::error::Result;
use crate::{bail, ensure};

const STDERR_LINES: usize = 10;

pub async fn list(socket: &Path, output: &Output) -> Result<()> {
    let list = call(socket, QUICK, async |mut daemon| daemon.list_pods(ListPodsRequest {}).await).await?;
    let row = |pod: &Pod| {
        vec![
            plain(short(&pod.id)),
            plain(full_name(pod)),
            cell(colour_of(pod), &pod.phase),
            plain(pod.step.as_deref().unwrap_or("-")),
            plain(pod.step_seconds.map_or("-".into(), duration)),
            plain(age(pod)),
            plain(if pod.addresses.is_empty() { "-".into() } else { pod.addresses.join(",") }),
        ]
    };
    output.show(&list, |PodList { pods }| {
        let table =
            Page::default().table(&["ID", "POD", "PHASE", "STEP", "FOR", "AGE", "ADDRESSES"], pods.iter().map(row));
        table.lines(pods.is_empty().then_some("No sandboxes."))
    })
}

pub async fn explain(socket: &Path, pod: String, output: &Output) -> Result<()> {
    output.show(&ask_about(socket, pod).await?, |explanation| {
        let entry = |entry: &TimelineEntry| {
            let outcome = match &entry.error {
                Some(error) => cell(BAD, error),
                None if entry.running => cell(BUSY, "running"),
                None => cell(GOOD, "done"),
            };
            vec![plain(&entry.started_at), plain(duration(entry.seconds)), plain(&entry.step), outcome]
        };
        facts(explanation).table(&["STARTED", "TOOK", "STEP", "OUTCOME"], explanation.timeline.iter().map(entry))
    })
}

pub async fn abandon(socket: &Path, pod: String, is_confirmed: bool, output: &Output) -> Result<()> {
    let before = ask_about(socket, pod).await?;
    let pod = before.pod.clone().unwrap_or_default();
    if before.owes_del.is_empty() {
        let is_live = matches!(&*pod.phase, "creating" | "ready");
        let hint = if is_live { format!("; stop it first, with `crictl stopp {}`", short(&pod.id)) } else { "".into() };
        bail!(Precondition, "sandbox {} is {} and owes no CNI DEL{hint}", full_name(&pod), pod.phase)
    }
    eprintln!("{}", consequences(&pod, &before).render(false));
    ensure!(is_confirmed || confirms()?, Aborted, "nothing was changed");
    // By id, since the name may mean another sandbox by now.
    let request = AbandonRequest { pod: pod.id.clone() };
    let after = call(socket, SLOW, async |mut daemon| daemon.abandon(request).await).await?;
    output.show(&after, |after| {
        let verdict = match after.abandoned {
            Some(_) => {
                "The DEL is given up, and all else is freed. `belay audit` shows any address that is still leased."
            }
            None => "The DEL succeeded after all. Nothing was given up.",
        };
        facts(after).lines([verdict])
    })
}

async fn ask_about(socket: &Path, pod: String) -> Result<Explanation> {
    call(socket, QUICK, async |mut daemon| daemon.explain(ExplainRequest { pod }).await).await
}

fn consequences(pod: &Pod, explanation: &Explanation) -> Page {
    let addresses = match pod.addresses.join(", ") {
        none if none.is_empty() => "an address, if one was given out".into(),
        known => format!("the address {known}"),
    };
    let plugins = explanation.owes_del.join(", ");
    let lines = [
        Some(format!("Sandbox {} ({}) owes a CNI DEL to: {plugins}", full_name(pod), short(&pod.id))),
        explanation.teardown_error.as_ref().map(|error| format!("It fails with: {error}")),
        Some("Each plugin gets one last try. What belongs to one that still fails may leak:".into()),
        Some(format!("  {addresses}; firewall rules and host ports; routes; entries in the plugin's own datastore")),
    ];
    Page::default().lines(lines.into_iter().flatten())
}

fn confirms() -> Result<bool> {
    ensure!(stdin().is_terminal(), Precondition, "there is no terminal to ask on; pass --yes to go ahead");
    eprint!("Give up this DEL? [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

fn facts(explanation: &Explanation) -> Page {
    let pod = explanation.pod.clone().unwrap_or_default();
    let mut rows = Vec::new();
    let mut add = |label: &str, style, text: String| {
        rows.extend((!text.is_empty()).then(|| vec![cell(HEADING, label), cell(style, text)]));
    };
    add("Pod", PLAIN, format!("{}, attempt {}, created {} ago", full_name(&pod), pod.attempt, age(&pod)));
    add("Id", PLAIN, pod.id.clone());
    add("Phase", colour_of(&pod), pod.phase.clone());
    if let Some((step, seconds)) = pod.step.as_ref().zip(pod.step_seconds) {
        add("Step", PLAIN, format!("{step}, for {}", duration(seconds)));
    }
    if let Some(call) = &explanation.waiting_on {
        add("Waiting on", BUSY, format!("{}, pid {}", call.program, call.pid));
        let said: Vec<_> = call.stderr.lines().filter(|line| !line.trim().is_empty()).collect();
        for (position, line) in said[said.len().saturating_sub(STDERR_LINES)..].iter().enumerate() {
            add(if position == 0 { "Its stderr" } else { "" }, PLAIN, format!("| {line}"));
        }
    }
    add("Cancelled by", PLAIN, explanation.cancelled_by.clone().unwrap_or_default().message);
    add("Holds", PLAIN, if explanation.holds.is_empty() { "nothing".into() } else { explanation.holds.join(", ") });
    add("Addresses", PLAIN, pod.addresses.join(", "));
    add("Owes DEL to", BAD, explanation.owes_del.join(", "));
    add("Teardown fails", BAD, explanation.teardown_error.clone().unwrap_or_default());
    if let Some(seconds) = explanation.next_retry_seconds {
        add("Next retry", PLAIN, format!("in {}", duration(seconds)));
    }
    if let Some(given_up) = explanation.abandoned.clone() {
        add("Abandoned", BAD, format!("at {}: {}", given_up.at, given_up.error));
        add("May have leaked", PLAIN, given_up.addresses.join(", "));
        add("Recorded in", PLAIN, given_up.note.unwrap_or_default());
        add("Only in the log", BAD, given_up.note_error.unwrap_or_default());
    }
    add("Same name", PLAIN, explanation.namesakes.iter().map(|id| short(id)).collect::<Vec<_>>().join(", "));
    Page::default().table(&[], rows)
}

fn colour_of(pod: &Pod) -> Style {
    match &*pod.phase {
        "ready" => GOOD,
        "creating" | "aborting" | "stopping" => BUSY,
        "owing-del" | "retrying" => BAD,
        _ => PLAIN,
    }
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

/// As crictl abbreviates it.
pub fn short(id: &str) -> String {
    format!("{id:.13}")
}

fn age(pod: &Pod) -> String {
    let since = |created| jiff::Timestamp::now().duration_since(created).as_secs_f64().max(0.0);
    pod.created_at.parse().map_or("-".into(), |created| duration(since(created)))
}
