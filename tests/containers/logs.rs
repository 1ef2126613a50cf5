//! The CRI log.

use std::fs;

use belay_lab::inspect::peak_memory;
use belay_lab::prelude::*;

use crate::rig::{AWAIT_RELEASE, Rig, log_lines, monitor_of, release, script};

with_each_runtime!(
    both_streams_are_logged_whole_by_the_time_of_the_exit,
    an_endless_line_is_split_with_flat_memory,
    rotation_loses_no_line_and_makes_no_file_for_an_ended_container,
);

async fn reopen(cri: &Cri, id: &str) -> Result<(), tonic::Status> {
    cri.runtime().reopen_container_log(api::ReopenContainerLogRequest { container_id: id.into() }).await.map(drop)
}

/// The lines of these logs must count from 1 up, with no gap. Returns the last number.
pub fn count_in(paths: &[String]) -> Result<usize> {
    let mut count = 0;
    for path in paths {
        for line in log_lines(path)? {
            count += 1;
            ensure!(line.text == count.to_string(), "line {count} is {line:?}");
        }
    }
    Ok(count)
}

async fn both_streams_are_logged_whole_by_the_time_of_the_exit(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let config = script("echo ' one '; echo; echo warning >&2; printf unfinished")
        .with(|config| config.log_path = "app/0.log".into());
    let lines = log_lines(&pod.finish(&config).await?.log_path)?;
    let of =
        |stream: &str| lines.iter().filter(|line| line.stream == stream).map(|line| &*line.text).collect::<Vec<_>>();
    assert_eq!((of("stdout"), of("stderr")), (vec![" one ", "", "unfinished"], vec!["warning"]));

    let burst = pod.finish(&crate::rig::idle("burst").command(&["seq", "20000"])).await?;
    assert_eq!(count_in(&[burst.log_path])?, 20_000);
    let unlogged = crate::rig::idle("unlogged").command(&["seq", "200000"]).with(|config| config.log_path.clear());
    assert_eq!(pod.finish(&unlogged).await?.exit_code, 0);
    Ok(())
}

async fn an_endless_line_is_split_with_flat_memory(rig: &mut Rig<'_>) -> Result<()> {
    const LENGTH: usize = 32 << 20;
    let config = script(&format!("head -c {LENGTH} /dev/zero; echo; touch /tmp/written; {AWAIT_RELEASE}"));
    let id = rig.pod().await?.launch(&config).await?;
    eventually(async || Ok(belay_lab::inspect::root_of(&id)?.join("tmp/written").metadata()?)).await?;
    let peak = peak_memory(monitor_of(&id)?)?;
    assert!(peak < 8, "the monitor held {peak} MiB");
    release(&id)?;
    let lines = log_lines(&rig.exited(&id).await?.log_path)?;
    assert_eq!(lines.iter().map(|line| line.text.len()).sum::<usize>(), LENGTH);
    assert_eq!(lines.iter().position(|line| !line.is_partial), Some(lines.len() - 1));
    Ok(())
}

async fn rotation_loses_no_line_and_makes_no_file_for_an_ended_container(rig: &mut Rig<'_>) -> Result<()> {
    let counter = script("n=0; until [ -e /tmp/go ]; do echo $((n += 1)); usleep 1000; done");
    let id = rig.pod().await?.launch_until_ready(&counter).await?;
    let (log, mut files) = (rig.container_status(&id).await?.log_path, Vec::new());
    for round in 0..4 {
        files.push(format!("{log}.{round}"));
        fs::rename(&log, &files[round])?;
        if round == 2 {
            rig.belay.crash().await?;
        }
        reopen(rig, &id).await?;
        fs::metadata(&log).context("the new file is there when the call returns")?;
        eventually(async || log_lines(&log)?.pop().context("nothing in the new file")).await?;
    }
    release(&id)?;
    rig.exited(&id).await?;
    files.push(log.clone());
    count_in(&files)?;

    fs::remove_file(&log)?;
    reopen(rig, &id).await.refused(Code::FailedPrecondition, &["not running"])?;
    assert!(!fs::exists(&log)?);
    Ok(())
}
