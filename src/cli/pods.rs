//! `belay pods` and `belay explain`.

use std::path::Path;

use clap::builder::styling::Style;

use super::client::{QUICK, call};
use super::output::{BAD, BUSY, Cell, GOOD, HEADING, Output, PLAIN, Page, cell, plain};
use crate::base::admin::{ContainerSummary, ExplainRequest, Explanation, ListPodsRequest, Pod, PodList, TimelineEntry};
use crate::base::error::Result;
use crate::base::text::duration;

const STDERR_LINES: usize = 10;
const NAMESAKES_SHOWN: usize = 3;

pub async fn list(socket: &Path, output: &Output) -> Result<()> {
    let list = ask_for_list(socket).await?;
    let row = |pod: &Pod| {
        vec![
            plain(if pod.id.is_empty() { "-".into() } else { short(&pod.id) }),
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
        let problems =
            pods.iter().flat_map(|pod| pod.problems.iter().map(|text| format!("{}: {text}", full_name(pod))));
        table.lines(problems).lines(pods.is_empty().then_some("No sandboxes."))
    })
}

pub async fn explain(socket: &Path, pod: String, output: &Output) -> Result<()> {
    output.show(&ask_about(socket, pod).await?, |explanation| {
        let entry = |entry: &TimelineEntry| {
            let outcome = match &entry.error {
                Some(error) if entry.times > 1 => cell(BAD, format!("{} times: {error}", entry.times)),
                Some(error) => cell(BAD, error),
                None if entry.running => cell(BUSY, "running"),
                None => cell(GOOD, "done"),
            };
            vec![plain(&entry.started_at), plain(duration(entry.seconds)), plain(&entry.step), outcome]
        };
        facts(explanation)
            .table(
                &["CONTAINER", "ID", "STATE", "ATTEMPT", "LAST EXIT"],
                explanation.containers.iter().map(container_row),
            )
            .table(&["CONTAINER", "NRI PLUGIN", "CHANGED"], explanation.containers.iter().flat_map(nri_rows))
            .table(&["STARTED", "TOOK", "STEP", "OUTCOME"], explanation.timeline.iter().map(entry))
    })
}

pub async fn ask_about(socket: &Path, pod: String) -> Result<Explanation> {
    call(socket, QUICK, async |mut daemon| daemon.explain(ExplainRequest { pod }).await).await
}

pub async fn ask_for_list(socket: &Path) -> Result<PodList> {
    call(socket, QUICK, async |mut daemon| daemon.list_pods(ListPodsRequest {}).await).await
}

fn container_row(container: &ContainerSummary) -> Vec<Cell> {
    let last_exit = container.last_exit.as_ref().map_or(plain("-"), |exit| {
        let text = format!("code {} ({}), {} ago", exit.code, exit.reason, since(&exit.at));
        cell(if exit.code == 0 { PLAIN } else { BAD }, text)
    });
    let ContainerSummary { name, id, attempt, state, .. } = container;
    vec![plain(name), plain(short(id)), plain(state), plain(attempt.to_string()), last_exit]
}

fn nri_rows(container: &ContainerSummary) -> impl Iterator<Item = Vec<Cell>> {
    let changes = container.nri_changes.iter();
    changes.map(|one| vec![plain(&container.name), plain(&one.plugin), plain(one.changed.join(", "))])
}

pub fn facts(explanation: &Explanation) -> Page {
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
    // A deferred DEL has lines of its own.
    for problem in pod.problems.iter().filter(|_| explanation.deferred_del.is_none()) {
        add("Problem", BAD, problem.clone());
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
    add("DEL pending for", BAD, explanation.owes_del.join(", "));
    if let Some(deferred) = explanation.deferred_del.clone() {
        let removed = if deferred.removed { "; the sandbox has been removed" } else { "" };
        add("DEL deferred", BAD, format!("at {}{removed}", deferred.since));
        add(
            "DEL waits for",
            BUSY,
            deferred.waits_for.map(|id| format!("the end of {}", short(&id))).unwrap_or_default(),
        );
        add("Write-off at", PLAIN, deferred.write_off_at.unwrap_or_default());
        add("May have leaked", PLAIN, explanation.may_have_leaked.join(", "));
    }
    add("CNI config", BUSY, explanation.older_config.clone().unwrap_or_default());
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
    add("Same name", PLAIN, namesakes(&explanation.namesakes));
    Page::default().table(&[], rows)
}

/// kubelet makes a new sandbox for each try of a pod that fails to start.
fn namesakes(ids: &[String]) -> String {
    let more = ids.len().checked_sub(NAMESAKES_SHOWN).filter(|more| *more > 0).map(|more| format!("and {more} older"));
    Vec::from_iter(ids.iter().take(NAMESAKES_SHOWN).map(|id| short(id)).chain(more)).join(", ")
}

fn colour_of(pod: &Pod) -> Style {
    match &*pod.phase {
        "ready" if pod.problems.is_empty() => GOOD,
        "ready" | "creating" | "aborting" | "stopping" => BUSY,
        "owing-del" | "retrying" | "del-deferred" | "refused" => BAD,
        _ => PLAIN,
    }
}

pub fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

/// As crictl abbreviates it.
pub fn short(id: &str) -> String {
    format!("{id:.13}")
}

fn age(pod: &Pod) -> String {
    since(&pod.created_at)
}

fn since(time: &str) -> String {
    let seconds = |time| jiff::Timestamp::now().duration_since(time).as_secs_f64().max(0.0);
    time.parse().map_or("-".into(), |time| duration(seconds(time)))
}
