//! `belay abandon`.

use std::io::{IsTerminal, stdin};
use std::path::Path;

use futures_util::{StreamExt, stream};

use super::client::{SLOW, call};
use super::output::{Output, Page, complain};
use super::pods::{ask_about, ask_for_list, facts, full_name, short};
use crate::base::admin::{AbandonRequest, Explanation, Pod};
use crate::base::error::{Error, Kind, Result, if_found};
use crate::{ensure, format_err};

/// Each can take several seconds for a plugin that hangs, and runs one plugin at a time.
const AT_ONCE: usize = 16;

pub enum Selection {
    Named(Vec<String>),
    /// Every sandbox whose DEL has failed. One that is on its first try, or only waits for a namesake, may be healthy.
    All,
}

/// A pod that cannot be abandoned does not hold up the others. Each error is printed, and the last is returned.
pub async fn abandon(socket: &Path, selection: Selection, is_confirmed: bool, output: &Output) -> Result<()> {
    let mut errors = Vec::new();
    let pending = select(socket, selection, &mut errors).await?;
    if pending.is_empty() && errors.is_empty() {
        eprintln!("No sandbox has a CNI DEL that fails.");
    } else if !pending.is_empty() {
        eprintln!("{}", consequences(&pending).render(false));
        match if is_confirmed { Ok(()) } else { confirm(pending.len()) } {
            Ok(()) => give_up(socket, &pending, output, &mut errors).await?,
            Err(declined) => errors.push(declined),
        }
    }
    let last = errors.pop();
    errors.iter().for_each(complain);
    last.map_or(Ok(()), Err)
}

/// The selected sandboxes that have a pending DEL, each once.
async fn select(socket: &Path, selection: Selection, errors: &mut Vec<Error>) -> Result<Vec<Explanation>> {
    let mut pending = Vec::new();
    match selection {
        Selection::All => {
            let may_fail = |pod: &Pod| matches!(&*pod.phase, "owing-del" | "del-deferred");
            for pod in ask_for_list(socket).await?.pods.into_iter().filter(may_fail) {
                let fails = |one: &Explanation| !one.owes_del.is_empty() && one.teardown_error.is_some();
                pending.extend(if_found(ask_about(socket, pod.id).await)?.filter(fails));
            }
        }
        Selection::Named(names) => {
            for name in names {
                match find(socket, name).await {
                    Ok(found) => pending.extend(found),
                    Err(error) if matches!(error.kind, Kind::Unavailable | Kind::Denied) => return Err(error),
                    Err(error) => errors.push(error),
                }
            }
        }
    }
    pending.sort_by_key(|one| (full_name(&pod_of(one)), pod_of(one).id));
    pending.dedup_by_key(|one| pod_of(one).id);
    Ok(pending)
}

/// An id means that sandbox. A name means each sandbox of that name that has a pending DEL.
async fn find(socket: &Path, wanted: String) -> Result<Vec<Explanation>> {
    let first = ask_about(socket, wanted.clone()).await?;
    let pod = pod_of(&first);
    let mut found = Vec::new();
    if wanted == pod.name || wanted == full_name(&pod) {
        for id in &first.namesakes {
            found.extend(if_found(ask_about(socket, id.clone()).await)?);
        }
    }
    found.push(first);
    found.retain(|one| !one.owes_del.is_empty());
    // No advice to stop it: a live sandbox is most often the healthy replacement of the one that was meant.
    let sandbox = format!("sandbox {} ({}) is {}", full_name(&pod), short(&pod.id), pod.phase);
    ensure!(!found.is_empty(), Precondition, "{sandbox} and owes no CNI DEL, so there is nothing to give up");
    Ok(found)
}

fn consequences(pending: &[Explanation]) -> Page {
    let describe = |explanation: &Explanation| {
        let pod = pod_of(explanation);
        let plugins = explanation.owes_del.join(", ");
        let waits_for = explanation.deferred_del.as_ref().and_then(|deferred| deferred.waits_for.as_ref());
        let lines = [
            Some(format!("Sandbox {} ({}) owes a CNI DEL to: {plugins}", full_name(&pod), short(&pod.id))),
            Some(format!("  It may leak: {}", explanation.may_have_leaked.join(", "))),
            waits_for
                .map(|id| format!("  It gets no last try, since sandbox {} of this name has its network", short(id))),
            explanation.teardown_error.as_ref().map(|error| format!("  It fails with: {error}")),
            explanation.older_config.as_ref().map(|older| format!("  {older}")),
        ];
        lines.into_iter().flatten()
    };
    Page::default()
        .lines(pending.iter().flat_map(describe))
        .lines(["Each plugin gets one last try, and only what belongs to one that still fails may leak."])
}

fn confirm(count: usize) -> Result<()> {
    ensure!(stdin().is_terminal(), Precondition, "there is no terminal to ask on; pass --yes to go ahead");
    eprint!("Give up {}? [y/N] ", if count == 1 { "this DEL".into() } else { format!("these {count} DELs") });
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    matches!(&*answer.trim().to_lowercase(), "y" | "yes")
        .then_some(())
        .ok_or(format_err!(Aborted, "nothing was changed"))
}

async fn give_up(socket: &Path, pending: &[Explanation], output: &Output, errors: &mut Vec<Error>) -> Result<()> {
    let abandon_one = async |before: &Explanation| {
        // By id, since the name may mean another sandbox by now.
        let id = pod_of(before).id;
        let request = AbandonRequest { pod: id.clone() };
        (id, call(socket, SLOW, async |mut daemon| daemon.abandon(request).await).await)
    };
    let mut outcomes = stream::iter(pending).map(abandon_one).buffered(AT_ONCE);
    while let Some((id, outcome)) = outcomes.next().await {
        match outcome {
            Ok(after) => output.show(&after, verdict)?,
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::Precondition) => {
                eprintln!("The DEL of {} has ended meanwhile, so there was nothing to give up.", short(&id));
            }
            Err(error) => errors.push(error),
        }
    }
    Ok(())
}

fn verdict(after: &Explanation) -> Page {
    let verdict = match after.abandoned {
        Some(_) => "The DEL is given up, and all else is freed. `belay audit` shows any address that is still leased.",
        None => "The DEL succeeded after all. Nothing was given up.",
    };
    facts(after).lines([verdict, ""])
}

fn pod_of(explanation: &Explanation) -> Pod {
    explanation.pod.clone().unwrap_or_default()
}
