//! The CRI log.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use belay_lab::inspect::peak_memory;
use belay_lab::prelude::*;
use nix::libc::O_NONBLOCK;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::rig::{AWAIT_RELEASE, Rig, idle, log_lines, monitor_of, release, script};

with_each_runtime!(
    both_streams_are_logged_whole_by_the_time_of_the_exit,
    an_endless_line_is_split_with_flat_memory,
    rotation_loses_no_line_and_makes_no_file_for_an_ended_container,
    kubelet_reads_back_the_bytes_that_it_would_from_containerd,
    a_log_that_cannot_be_written_costs_no_exit_code,
);

pub async fn reopen(cri: &Cri, id: &str) -> Result<(), tonic::Status> {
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

    let burst = pod.finish(&idle("burst").command(&["seq", "20000"])).await?;
    assert_eq!(count_in(&[burst.log_path])?, 20_000);
    let unlogged = idle("unlogged").command(&["seq", "200000"]).with(|config| config.log_path.clear());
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
    let log = rig.container_status(&id).await?.log_path;
    let mut files = Vec::new();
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

/// What `kubectl logs` prints.
fn as_kubelet_reads(path: &str) -> Result<String> {
    Ok(log_lines(path)?.into_iter().map(|line| if line.is_partial { line.text } else { line.text + "\n" }).collect())
}

async fn kubelet_reads_back_the_bytes_that_it_would_from_containerd(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let long = " ".repeat(16 << 10);
    // A terminal turns LF into CR LF, and the log takes one CR off again.
    let cases = [
        ("printf done", false, "done".to_owned()),
        ("printf done >&2", false, "done".into()),
        (r"printf 'a\r\n\r\n\nb\r\r\nc\rd\r'", false, "a\n\n\nb\r\nc\rd\r".into()),
        (r"printf 'a\n\nb\r\nc'", true, "a\n\nb\r\nc".into()),
        (r"printf '%16384s\r\n%16384s\r' '' ''", false, format!("{long}\n{long}\r")),
    ];
    for (index, (text, tty, expected)) in cases.into_iter().enumerate() {
        let config = idle(&format!("case-{index}")).shell(text).with(|config| config.tty = tty);
        assert_eq!(as_kubelet_reads(&pod.finish(&config).await?.log_path)?, expected, "{text}");
    }
    let closes_early = pod.launch_until_ready(&script("printf done; exec sleep 999 >&-")).await?;
    assert_eq!(as_kubelet_reads(&rig.container_status(&closes_early).await?.log_path)?, "done");
    Ok(())
}

async fn a_log_that_cannot_be_written_costs_no_exit_code(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let logs = Path::new(&pod.config.log_directory);
    sh(format!(
        "mkdir -p {0}; cd {0}; mkfifo stopped.log ends.log unread.log; mkdir full; mount -t tmpfs -o size=4k tmpfs full",
        logs.display()
    ))
    .await?;
    let flood = format!("trap 'exit 3' TERM; yes & {AWAIT_RELEASE}; exit 7");
    let launch_with_full_fifo = async |name: &str| {
        let path = logs.join(format!("{name}.log"));
        let fifo = fs::File::options().read(true).write(true).custom_flags(O_NONBLOCK).open(path)?;
        let id = pod.launch(&idle(name).shell(&flood)).await?;
        let has_room = || poll(&mut [PollFd::new(fifo.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO);
        eventually(async || (has_room()? == 0).then_some(()).context("the FIFO is not full")).await?;
        anyhow::Ok((id, fifo))
    };
    let (stopped, _stopped_fifo) = launch_with_full_fifo("stopped").await?;
    let (ends, _ends_fifo) = launch_with_full_fifo("ends").await?;
    release(&ends)?;
    rig.stop_container(&stopped, 20).await?;
    assert_eq!(rig.container_status(&stopped).await?.exit_code, 3);
    assert_eq!(rig.exited(&ends).await?.exit_code, 7);
    assert!(rig.belay.log().contains("last output may be lost"));

    let full = idle("full").shell("seq 100000; exit 5").with(|config| config.log_path = "full/0.log".into());
    assert_eq!(pod.finish(&full).await?.exit_code, 5);
    assert_eq!(logs.join("full/0.log").metadata()?.len(), 4096);
    sh(format!("umount --lazy {}/full", logs.display())).await?;
    pod.attempt(&idle("unread")).await.failed(&["opening the log", "unread.log"]).map(drop)
}

/// A thread that the v1 freezer holds does not die of SIGKILL, just like one that waits for a hung disk.
#[test]
fn an_exit_is_heard_while_the_monitor_is_stuck_in_the_kernel_on_v1() {
    on_layout(Layout::V1, async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let config = pod("web").host_network();
        let job = container("job", &image).shell(&format!("{AWAIT_RELEASE}; exit 7"));
        let id = belay.launch(&belay.run(&config).await?, &config, &job).await?;
        // The newest thread is the one that writes the log.
        let monitor = monitor_of(&id)?;
        sh(format!(
            "cd /sys/fs/cgroup/freezer/belay/{id}; mkdir hung
            ls -U /proc/{monitor}/task | tail -1 >hung/tasks; echo FROZEN >hung/freezer.state
            until grep -q FROZEN hung/freezer.state; do sleep 0.01; done"
        ))
        .await?;
        release(&id)?;
        assert_eq!(belay.exited(&id).await?.exit_code, 7);
        assert!(belay.log().contains("last output may be lost"));
        belay.sweep_clean().await
    });
}

#[test]
fn a_stalled_reader_of_the_daemons_own_log_holds_up_no_stop_or_exit() {
    on_node(async |node| {
        let path = node.dir.join("stderr");
        sh(format!("mkfifo {}", path.display())).await?;
        let mut fifo = fs::File::options().read(true).write(true).custom_flags(O_NONBLOCK).open(&path)?;
        let redirect = format!(r#"exec "$@" 2>{}"#, path.display());
        let mut belay = node.launcher().through(&["sh", "-c", &redirect, "sh"]).start().await?;
        let image = belay.pull_busybox(node).await?;
        let config = pod("web").host_network();
        let id = belay.run(&config).await?;
        let job = container("job", &image).shell(&format!("{AWAIT_RELEASE}; exit 7"));
        let job = belay.launch(&id, &config, &job).await?;
        while fifo.write(b"\n").is_ok() {}
        release(&job)?;
        assert_eq!(bounded("the exit", belay.exited(&job)).await??.exit_code, 7);
        bounded("the stop", belay.stop(&id)).await??;

        // It never ends, so each read ends with an error once it is empty.
        let mut log = Vec::new();
        fifo.read_to_end(&mut log).unwrap_err();
        belay.sweep_clean().await?;
        fifo.read_to_end(&mut log).unwrap_err();
        assert!(String::from_utf8(log)?.contains("lines of this log were dropped"));
        Ok(())
    });
}

with_each_runtime!(the_console_is_logged_after_the_container_has_closed_its_stdio);

/// As systemd does. The terminal's buffer holds less than this output.
async fn the_console_is_logged_after_the_container_has_closed_its_stdio(rig: &mut Rig<'_>) -> Result<()> {
    let text = "exec </dev/null >/dev/null 2>&1; touch /closed; until [ -e /go ]; do sleep 0.05; done; seq 20000 >/dev/console";
    let id = rig.pod().await?.launch(&script(text).with(|config| config.tty = true)).await?;
    eventually(async || rig.shell_in(&id, "test -e /closed && touch /go").await).await?;
    let status = rig.exited(&id).await?;
    assert_eq!((status.exit_code, log_lines(&status.log_path)?.len()), (0, 20_000));
    Ok(())
}
