//! What is kept, and what survives a crash or damage.

use std::fs;
use std::path::{Path, PathBuf};

use belay_lab::prelude::*;
use belay_lab::request::image_spec;

use crate::{nothing_left, remove_all, run, small, start, status, stored};

fn record(belay: &Daemon, id: &str) -> PathBuf {
    belay.root.join(format!("images/records/{}.json", &id[7..]))
}

#[test]
fn a_tag_moves_to_the_newer_image_even_if_a_crash_left_it_on_both() {
    on_node(async |node| {
        let (mut belay, registry) = start(node).await?;
        let (old, new) = (small(&["old"]), small(&["new"]));
        let name = registry.push("app", &old);
        belay.pull(&name).await?;
        let still_tagged = fs::read(record(&belay, old.id()))?;
        belay.pull(&registry.push("app", &new)).await?;
        let listed = belay.list_images().await?;
        assert_eq!(status(&belay, &name).await?.context("listed")?.id, new.id());
        assert!(status(&belay, old.id()).await?.context("listed")?.repo_tags.is_empty());

        belay.kill().await?;
        fs::write(record(&belay, old.id()), still_tagged)?;
        belay.start().await?;
        assert_eq!(belay.list_images().await?, listed);
        belay.remove_image(&name).await?;
        belay.crash().await?;
        assert_eq!(status(&belay, &name).await?, None);
        Ok(())
    })
}

#[test]
fn the_list_can_be_filtered_and_a_removal_takes_every_name() {
    on_node(async |node| {
        let ((belay, registry), image) = (start(node).await?, small(&["a"]));
        let names = ["app:1", "app:2"].map(|name| registry.push(name, &image));
        for name in names.iter().chain(&names) {
            belay.pull(name).await?;
        }
        assert_eq!(registry.requests("/blobs/").len(), 2, "a known manifest needs no blob");
        let other = belay.pull(&registry.push("other", &small(&["b"]))).await?;
        let filter = Some(api::ImageFilter { image: Some(image_spec(&names[0])) });
        let listed = belay.images().list_images(api::ListImagesRequest { filter }).await?.into_inner().images;
        assert_eq!(listed.into_iter().map(|image| image.repo_tags).collect::<Vec<_>>(), [&names]);
        for name in [&names[0], &names[0], &other] {
            belay.remove_image(name).await?;
        }
        nothing_left(&belay).await
    })
}

#[test]
fn the_file_system_report_counts_each_layer_once() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let used = async || -> Result<(u64, u64)> {
            let reply = belay.images().image_fs_info(api::ImageFsInfoRequest {}).await?.into_inner();
            let usage = reply.image_filesystems.into_iter().next().context("a file system")?;
            ensure!(usage.timestamp > 0 && Path::new(&usage.fs_id.context("an id")?.mountpoint).is_dir());
            Ok((usage.used_bytes.context("bytes")?.value >> 16, usage.inodes_used.context("inodes")?.value))
        };
        assert_eq!(used().await?, (0, 0));
        for files in [["base", "one"], ["base", "two"]] {
            belay.pull(&registry.push(files[1], &small(&files))).await?;
        }
        assert_eq!(used().await?, (3, 6));
        remove_all(&belay).await?;
        assert_eq!(used().await?, (0, 0));
        Ok(())
    })
}

#[test]
fn a_damaged_record_is_set_aside_and_the_image_can_be_pulled_again() {
    on_node(async |node| {
        let (mut belay, registry) = start(node).await?;
        let image = Image::busybox()?.build();
        let bystander = small(&["other"]);
        let name = registry.push("app", &image);
        belay.pull(&registry.push("bystander", &bystander)).await?;
        let running = run(&belay, &belay.pull(&name).await?).await?;
        let layer_record = belay.root.join(format!("images/layers/{}/layer.json", &image.layers[0].digest[7..]));
        for (path, keep, set_aside) in
            [(record(&belay, image.id()), 0, 1), (record(&belay, image.id()), 50, 2), (layer_record, 9, 4)]
        {
            belay.kill().await?;
            fs::File::options().write(true).open(&path)?.set_len(keep)?;
            belay.start().await?;
            assert_eq!(belay.list_images().await?.iter().map(|one| &one.id).collect::<Vec<_>>(), [bystander.id()]);
            assert_eq!(belay.root.join("damaged").read_dir()?.count(), set_aside);
            assert!(belay.log().contains(&format!("{} is damaged", path.display())));
            belay.pull(&name).await?;
            assert_eq!(belay.shell_in(&running, "tail -1 /etc/group").await?, "nogroup:x:65534:");
        }
        sh(format!("rm {}/damaged/*", belay.root.display())).await?;
        remove_all(&belay).await
    })
}

#[test]
fn a_record_of_a_newer_format_is_refused_and_keeps_its_layers() {
    on_node(async |node| {
        let ((mut belay, registry), image) = (start(node).await?, small(&["a"]));
        let name = registry.push("app", &image);
        let path = record(&belay, image.id());
        belay.pull(&name).await?;
        belay.kill().await?;
        let newer = r#"{"format": 2, "shape": "unknown"}"#;
        fs::write(&path, newer)?;
        belay.start().await?;
        belay.pull(&name).await.refused(Code::FailedPrecondition, &["format 2", "newer belay"])?;
        belay.remove_image(&belay.pull(&registry.push("other", &small(&["b"]))).await?).await?;
        assert_eq!(fs::read_to_string(&path)?, newer);
        assert_eq!(stored(&belay, "layers")?, [&image.layers[0].digest[7..]]);
        Ok(())
    })
}
