//! No plugin holds up the node, and belay takes the socket from nobody.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use belay_lab::nri::wire::{CALLED, CALLING, frame};
use belay_lab::nri::{SOCKET, plugin};
use belay_lab::prelude::*;
use belay_lab::rig::{Rig, idle};
use futures_util::future::join_all;

use crate::{shares, start, update};

async fn logs(belay: &Daemon, words: &str) -> Result<()> {
    eventually(async || belay.log().contains(words).then_some(()).with_context(|| format!("{words:?} is not logged")))
        .await
}

#[test]
fn a_plugin_that_hangs_is_dropped_and_the_pod_goes_on_or_ends() {
    on_node(async |node| {
        let rig = Rig::new(node, node.belay().await?).await?;
        for event in ["RunPodSandbox", "StartContainer", "StopPodSandbox"] {
            let hung = plugin("10-hung").start().await?;
            let mut hang = hung.hold(event);
            let web = rig.pod().await?;
            web.launch(&idle("app")).await?;
            rig.remove(&web.id).await?;
            hang.reached().await?;
            hung.dropped().await?;
            logs(&rig.belay, &format!("10-hung was dropped: it did not answer {event}")).await?;
        }
        let hung = plugin("10-hung").start().await?;
        let mut hang = hung.hold("RunPodSandbox");
        let run = rig.run(&pod("aborted"));
        rig.remove(&hang.reached().await?.subject).await?;
        run.await.refused(Code::Aborted, &["NRI RunPodSandbox (10-hung)"])?;
        rig.belay.clean().await
    })
}

#[test]
fn a_silent_plugin_delays_no_exit_or_list_and_is_named() {
    on_node(async |node| {
        let (rig, plugin) = (start(node).await?, plugin("10-slow").start().await?);
        let web = rig.pod().await?;
        let id = web.launch(&idle("app").shell("until [ -e /quit ]; do sleep 0.05; done; exit 3")).await?;
        let mut hang = plugin.hold("RunPodSandbox");
        let run = rig.run(&pod("late"));
        let late = hang.reached().await?.subject;
        std::fs::write(belay_lab::inspect::root_of(&id)?.join("quit"), "")?;
        assert_eq!(rig.exited(&id).await?.exit_code, 3);
        assert_eq!(rig.list_containers().await?.len(), 1);
        let explained = rig.belay.tool(&format!("explain {late}")).await?;
        assert!(explained.contains("NRI RunPodSandbox (10-slow)"), "{explained}");
        assert!(!plugin.beliefs().stopped.contains(&id), "it has heard two events at once");
        hang.open();
        run.await?;
        rig.sweep().await?;
        plugin.knows_of_nothing().await
    })
}

#[test]
fn a_plugin_registers_during_a_long_graceful_stop() {
    on_node(async |node| {
        let rig = start(node).await?;
        let web = rig.pod().await?;
        let stubborn = idle("app").shell("trap 'touch /asked' TERM; echo ready; while :; do sleep 0.05; done");
        let id = web.launch_until_ready(&stubborn).await?;
        let stop = rig.stop_container(&id, 3600);
        eventually(async || Ok(belay_lab::inspect::root_of(&id)?.join("asked").metadata()?)).await?;
        let plugin = plugin("10-late").start().await?;
        let other = rig.pod_of(pod("other")).await?;
        other.launch(&idle("app")).await?;
        rig.remove(&other.id).await?;
        assert!(!stop.is_finished() && plugin.beliefs().running.contains(&id));
        rig.remove(&web.id).await?;
        assert_eq!(plugin.heard_of(&id), ["StopContainer", "RemoveContainer"]);
        plugin.knows_of_nothing().await
    })
}

#[test]
fn a_flood_of_updates_is_refused_and_stops_get_through() {
    on_node(async |node| {
        let (rig, plugin) = (start(node).await?, plugin("10-flood").start().await?);
        let web = rig.pod().await?;
        let id = web.launch(&idle("app")).await?;
        let flood = Vec::from_iter((0..5000).map(|index| plugin.update(vec![update(&id, shares(2 + index))])));
        rig.remove(&web.id).await?;
        let refused = join_all(flood).await.into_iter().filter_map(Result::err);
        let refused = refused.inspect(|error| assert!(error.to_string().contains("too many requests"), "{error}"));
        assert!(refused.count() > 0);
        plugin.knows_of_nothing().await
    })
}

#[test]
fn a_bad_frame_ends_only_that_plugins_connection() {
    on_node(async |node| {
        let (rig, sound) = (start(node).await?, plugin("10-sound").start().await?);
        let header = |length: u32, kind: u8| [&length.to_be_bytes()[..], &[0, 0, 0, 1, kind, 0]].concat();
        let cases = [
            (frame(7, b"a"), "unknown channel 7"),
            ([CALLING, u32::MAX].map(u32::to_be_bytes).concat(), "frame of 4294967295 bytes"),
            (frame(CALLING, &header(5 << 20, 1)), "message of 5242880 bytes"),
            (frame(CALLED, &header(0, 9)), "type 9"),
            (frame(CALLING, &[header(1, 1), vec![0xff]].concat()), "malformed message"),
        ];
        for (bytes, cause) in cases {
            let broken = plugin("20-broken").start().await?;
            broken.send_raw(bytes)?;
            broken.dropped().await.context(cause)?;
            logs(&rig.belay, cause).await?;
        }
        for (name, cause) in [("1-short", "is not two digits"), ("10-a b", "is not of letters")] {
            plugin(name).spawn().dropped().await?;
            logs(&rig.belay, cause).await?;
        }
        let web = rig.pod().await?;
        assert_eq!(sound.heard_of(&web.id), ["RunPodSandbox"]);
        Ok(())
    })
}

#[test]
fn a_socket_that_another_program_serves_is_left_alone_until_it_is_free() {
    on_node(async |node| {
        std::fs::create_dir_all("/var/run/nri")?;
        let theirs = UnixListener::bind(SOCKET)?;
        let inodes = || anyhow::Ok([std::fs::metadata("/var/run/nri")?.ino(), std::fs::metadata(SOCKET)?.ino()]);
        let before = inodes()?;
        let mut belay = node.belay().await?;
        logs(&belay, "another program is serving").await?;
        belay.terminate().await?;
        belay.start().await?;
        assert_eq!(inodes()?, before);
        drop(theirs);
        plugin("10-a").start().await?;
        assert_eq!(inodes()?[0], before[0], "plugins mount the directory");
        Ok(())
    })
}
