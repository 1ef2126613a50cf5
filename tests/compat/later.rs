//! What this release does with what a later one left.

use std::fs;
use std::io::IoSlice;

use belay::testing::formats as channel;
use belay_lab::inspect::processes_of;
use belay_lab::prelude::*;

#[test]
fn a_pod_with_a_container_of_a_later_format_gets_no_twin_and_is_not_called_stopped() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let pod = pod("web");
        let app = container("app", &belay.pull_busybox(node).await?).shell("sleep 600");
        let sandbox = belay.run(&pod).await?;
        let id = belay.launch(&sandbox, &pod, &app).await?;
        let record = belay.root.join(format!("containers/{id}.jsonl"));
        let set_format = |from: u32, to: u32| {
            let text = fs::read_to_string(&record)?;
            fs::write(&record, text.replacen(&format!("\"format\":{from}"), &format!("\"format\":{to}"), 1))
        };

        set_format(1, 99)?;
        belay.crash().await?;
        belay.create_container(&sandbox, &pod, &app).await.failed(&[&id, "later release"])?;
        belay.stop(&sandbox).await.failed(&[&id, "later release"])?;
        belay.remove(&sandbox).await.failed(&[&id, "later release"])?;
        assert!(!processes_of(&id).is_empty());

        set_format(99, 1)?;
        belay.crash().await?;
        belay.sweep().await?;
        assert!(processes_of(&id).is_empty());
        Ok(())
    })
}

#[test]
fn a_monitor_names_its_release_when_it_does_not_know_an_order() -> Result<()> {
    let (ours, theirs) = channel::pair()?;
    channel::send(&ours, &[IoSlice::new(br#"{"Checkpoint":{}}"#)], &[])?;
    let status = std::process::Command::new(env!("CARGO_BIN_EXE_belay-monitor")).stdin(theirs).status()?;
    let report: Value = serde_json::from_slice(&channel::receive(&ours)?.bytes)?;
    let message = report["Failed"]["message"].as_str().context("no failure was reported")?;
    assert!(!status.success() && message.contains("another release") && message.contains("Checkpoint"), "{message}");
    Ok(())
}
