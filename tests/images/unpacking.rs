//! What a container sees of its layers.

use std::fs;

use belay_lab::image::{EntryType, MODIFIED};
use belay_lab::inspect::root_of;
use belay_lab::prelude::*;

use crate::{nothing_left, remove_all, run, start};

/// Runs busybox with these layers on top.
async fn view(node: &Node, layers: impl IntoIterator<Item = Layer>) -> Result<(Daemon, String)> {
    let (belay, registry) = start(node).await?;
    let image = layers.into_iter().fold(Image::busybox()?, Image::layer);
    let id = run(&belay, &belay.pull(&registry.push("app", &image.build())).await?).await?;
    Ok((belay, id))
}

fn files(paths: &[&str]) -> Layer {
    Layer::of(paths.iter().map(|path| if path.ends_with('/') { Entry::dir(path) } else { Entry::file(path, *path) }))
}

#[test]
fn owners_modes_times_links_devices_and_xattrs_are_kept() {
    on_node(async |node| {
        // cap_dac_override and cap_fowner, whose bits make a newline.
        let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
        let long = format!("t/{}", "ü".repeat(120));
        let layer = Layer::of([
            Entry::dir("./t").owner(5, 6).mode(0o2750),
            Entry::file("t/suid", "x")
                .owner(3_000_000, 8)
                .mode(0o6755)
                .xattr("security.capability", capability.clone()),
            Entry::hard_link("/t/hard", "./t/suid"),
            Entry::symlink("t/soft", "/no/where").owner(9, 10),
            Entry::device(EntryType::Char, "t/char", 1, 3).mode(0o666),
            Entry::device(EntryType::Block, "t/block", 7, 200).owner(0, 6),
            Entry::new(EntryType::Fifo, "t/fifo").mode(0o600),
            Entry::file(&long, "first"),
            Entry::file(&long, "second").mode(0).xattr("user.note", "two\nlines").xattr("com.apple.provenance", "x"),
        ]);
        let (belay, id) = view(node, [layer]).await?;
        let expected = [
            "t directory 5:6 2750 0,0",
            "t/suid regular file 3000000:8 6755 0,0",
            "t/soft symbolic link 9:10 777 0,0",
            "t/char character special file 0:0 666 1,3",
            "t/block block special file 0:6 644 7,c8",
            "t/fifo fifo 0:0 600 0,0",
        ];
        let seen = belay.shell_in(&id, "stat -c '%n %F %u:%g %a %t,%T' t t/suid t/soft t/char t/block t/fifo").await?;
        assert_eq!(seen.lines().collect::<Vec<_>>(), expected);
        assert_eq!(belay.shell_in(&id, "stat -c %Y t t/* | uniq").await?, MODIFIED.to_string());
        let script = format!("test t/hard -ef t/suid; readlink t/soft; cat {long}");
        assert_eq!(belay.shell_in(&id, &script).await?, "/no/where\nsecond");
        for (path, name, expected) in
            [("t/hard", "security.capability", &capability[..]), (&long, "user.note", b"two\nlines")]
        {
            let mut value = [0; 64];
            let length = rustix::fs::getxattr(root_of(&id)?.join(path), name, &mut value)?;
            assert_eq!(&value[..length], expected);
        }
        remove_all(&belay).await
    })
}

#[test]
fn whiteouts_and_opaque_directories_hide_only_the_layers_below() {
    on_node(async |node| {
        let lower = files(&["t/file", "t/tree/a", "t/kept", "t/opaque/old", "t/early/old", "t/late/old", "t/same"]);
        let upper = files(&[
            "t/.wh.file",
            "t/.wh.tree",
            "t/opaque/new",
            "t/opaque/.wh..wh..opq",
            "t/.wh.early",
            "t/early/new",
            "t/late/new",
            "t/.wh.late",
            "t/same",
            "t/.wh.same",
        ]);
        let (belay, id) = view(node, [lower, upper]).await?;
        let seen = belay.shell_in(&id, "cd t; echo $(find * | sort)").await?;
        assert_eq!(seen, "early early/new kept late late/new opaque opaque/new same");
        Ok(())
    })
}

#[test]
fn an_opaque_root_hides_every_layer_below() {
    on_node(async |node| {
        let (belay, id) = view(node, [files(&["old"]), Layer::busybox()?.file(".wh..wh..opq", "")]).await?;
        belay.shell_in(&id, "test ! -e /old").await.map(drop)
    })
}

#[test]
fn an_archives_own_overlay_attributes_have_no_effect() {
    on_node(async |node| {
        let forged = Entry::dir("t").xattr("trusted.overlay.opaque", "y").xattr("trusted.overlay.redirect", "/etc");
        let (belay, id) = view(node, [files(&["t/kept"]), Layer::of([forged])]).await?;
        assert_eq!(belay.shell_in(&id, "ls t").await?, "kept");
        Ok(())
    })
}

#[test]
fn a_directory_that_a_layer_uses_without_listing_it_stays_as_it_was() {
    on_node(async |node| {
        let lower =
            Layer::of([Entry::dir("a").owner(1, 2), Entry::dir("a/b").mode(0o700).owner(33, 33), Entry::dir("c")]);
        let upper = files(&["tmp/x", "a/b/x", "new/x", "c/x"]).with(Entry::dir("c").mode(0o711));
        let (belay, id) = view(node, [lower, upper, files(&["tmp/y"])]).await?;
        let seen = belay.shell_in(&id, "echo $(stat -c %n=%u:%a tmp a a/b new c) tmp/*").await?;
        assert_eq!(seen, "tmp=0:1777 a=1:755 a/b=33:700 new=0:755 c=0:711 tmp/x tmp/y");
        remove_all(&belay).await
    })
}

#[test]
fn no_entry_writes_outside_its_layer() {
    on_node(async |node| {
        let outside = node.dir.join("outside");
        fs::create_dir(&outside)?;
        fs::write(outside.join("canary"), "alive")?;
        let target = outside.to_str().unwrap();
        let canary = format!("{}/canary", outside.display());
        let climb = format!("{}{target}", "../".repeat(20));
        let listing = async || sh(format!("cd {target}; stat -c '%n %a %h %s %Z' . *")).await;
        let before = listing().await?;

        let (belay, registry) = start(node).await?;
        let pull = |entries: Vec<Entry>| belay.pull(&registry.push("app", &Image::of([Layer::of(entries)]).build()));
        pull(vec![Entry::file(&format!("{climb}/new"), "")]).await.failed(&["outside the layer"])?;
        pull(vec![Entry::hard_link("a", &format!("{climb}/canary"))]).await.failed(&["outside the layer"])?;
        pull(vec![Entry::symlink("s", target), Entry::hard_link("a", "s/canary")])
            .await
            .failed(&["not in this layer"])?;
        pull(vec![Entry::file(".wh...", "")]).await.failed(&["whiteout"])?;
        pull(vec![Entry::symlink("s", "s"), Entry::file("s/a", "")]).await.failed(&["symbolic links"])?;
        nothing_left(&belay).await?;

        for link in [target, &climb] {
            pull(vec![Entry::symlink("s", link), Entry::file("s/new", ""), Entry::file("s/.wh.canary", "")]).await?;
            pull(vec![Entry::symlink("s", link), Entry::dir("s").mode(0o777)]).await?;
        }
        pull(vec![Entry::symlink("s", &canary), Entry::file("s", "dead"), Entry::file(&canary, "dead")]).await?;
        remove_all(&belay).await?;
        assert_eq!(listing().await?, before);
        Ok(())
    })
}

#[test]
fn a_layer_may_come_twice() {
    on_node(async |node| {
        let numbered = |index: u32| Layer::default().file(&format!("n/{index}"), "").file("top", index.to_string());
        let (belay, id) = view(node, (1..10).chain([5]).map(numbered)).await?;
        assert_eq!(belay.shell_in(&id, "ls n | wc -l; cat top").await?, "9\n5");
        remove_all(&belay).await
    })
}
