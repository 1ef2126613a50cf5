//! Faults that other runtimes have had in pulling and unpacking. docs/development/advisories.md lists them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use belay_lab::image::{Artifact, Blob, EntryType};
use belay_lab::inspect::root_of;
use belay_lab::prelude::*;
use belay_lab::registry::{Reply, Scheme, login};

use crate::{nothing_left, run, small, start, status, stored};

/// CVE-2020-15157
#[test]
fn a_descriptors_urls_get_neither_a_login_nor_a_header() {
    on_node(async |node| {
        let ((belay, registry), foreign) = (start(node).await?, Registry::start(node).await?);
        node.configure_registry(&registry.address, "header.cookie = 'secret'")?;
        registry.ask_for_login(Scheme::Basic);
        foreign.ask_for_login(Scheme::Basic);
        let image = small(&["a"]).edit_manifest(|manifest| {
            let urls = json!([format!("{}/v2/private/layer", foreign.url())]);
            manifest["config"]["urls"] = urls.clone();
            manifest["layers"][0]["urls"] = urls;
            manifest["layers"][0]["mediaType"] = "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip".into();
        });
        let hollow = Artifact { layers: Vec::new(), ..image.clone() };
        belay.pull_as(&registry.push("private/hollow", &hollow), Some(login())).await.refused(Code::NotFound, &[])?;
        belay.pull_as(&registry.push("private/whole", &image), Some(login())).await?;
        assert!(foreign.requests("").is_empty());
        Ok(())
    })
}

/// CVE-2021-32760, CVE-2025-47290
#[test]
fn no_link_carries_an_owner_a_mode_or_a_file_to_the_node() {
    on_node(async |node| {
        let outside = node.dir.join("outside");
        fs::create_dir(&outside)?;
        fs::write(outside.join("canary"), "alive")?;
        let directory = outside.to_str().unwrap();
        let canary = format!("{}/canary", outside.display());
        let listing = async || sh(format!("cd {directory}; stat -c '%n %a %u %h %s %Y %Z' . *")).await;
        let before = listing().await?;
        let hostile = |entry: Entry| entry.mode(0o4777).owner(7, 7).xattr("security.note", "x");
        let (belay, registry) = start(node).await?;
        let layers = [
            vec![hostile(Entry::symlink("s", &canary)), hostile(Entry::hard_link("h", "s"))],
            vec![Entry::symlink("s", &canary), hostile(Entry::new(EntryType::Fifo, "s"))],
            // The directory has been used, and is then swapped for a link.
            vec![
                Entry::dir("d"),
                Entry::file("d/a", ""),
                Entry::symlink("d", directory),
                hostile(Entry::file("d/canary", "")),
            ],
            vec![
                Entry::file("d/e/a", ""),
                Entry::symlink("d/e/../e", directory),
                hostile(Entry::file("d/e/canary", "")),
            ],
        ];
        for entries in layers {
            belay.pull(&registry.push("app", &Image::of([Layer::of(entries)]).build())).await?;
        }
        // A link in a lower layer, which the upper one uses as a directory.
        let stacked = [Layer::of([Entry::symlink("d", directory)]), Layer::of([hostile(Entry::file("d/canary", ""))])];
        belay.pull(&registry.push("app", &Image::of(stacked).build())).await?;
        assert_eq!(listing().await?, before);
        Ok(())
    })
}

/// Opening a FIFO would hang the pull, and opening a device that has no driver would fail it.
#[test]
fn no_device_or_fifo_of_a_layer_is_opened_by_a_pull_or_a_removal() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let special = |name: &str| {
            let device = Entry::device(EntryType::Char, &format!("{name}-device"), 240, 0);
            [Entry::new(EntryType::Fifo, &format!("{name}-fifo")), device]
        };
        let lower = Layer::of(["kept", "replaced", "covered"].into_iter().flat_map(special));
        let lower =
            lower.file("replaced-fifo", "x").file("replaced-device", "x").with(Entry::hard_link("h", "kept-fifo"));
        let upper = Layer::default().file("covered-fifo/a", "").file("covered-device/a", "");
        let id = belay.pull(&registry.push("app", &Image::of([lower, upper]).build())).await?;
        let beneath = Layer::of(special("a")).file("a-fifo/file", "");
        belay.pull(&registry.push("app", &Image::of([beneath]).build())).await.failed(&["Not a directory"])?;
        belay.remove_image(&id).await?;
        nothing_left(&belay).await
    })
}

/// CVE-2021-41190
#[test]
fn one_digest_is_one_image_whatever_type_the_registry_claims() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let (image, other) = (small(&["a"]), small(&["b"]));
        registry.push("app", &other);
        let both = image.clone().edit_manifest(|file| file["manifests"] = json!([other.manifest.descriptor()]));
        for kind in ["application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"] {
            let served_as =
                |one: &Artifact| Artifact { manifest: Blob::new(kind, one.manifest.bytes.clone()), ..one.clone() };
            belay.pull(&registry.push("app", &served_as(&both))).await.failed(&["either an index or"])?;
            assert_eq!(belay.pull(&registry.push("app", &served_as(&image))).await?, image.id());
            belay.remove_image(image.id()).await?;
        }
        Ok(())
    })
}

/// CVE-2021-21334
#[test]
fn images_with_the_same_layers_keep_their_own_environments() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        for name in ["one", "two"] {
            let image = Image::busybox()?.set("Env", json!(["PATH=/bin", format!("OWN_{name}=1")])).build();
            let id = run(&belay, &belay.pull(&registry.push(name, &image)).await?).await?;
            assert_eq!(belay.shell_in(&id, "env | grep OWN_").await?, format!("OWN_{name}=1"));
        }
        Ok(())
    })
}

/// CVE-2026-53488
#[test]
fn an_images_labels_and_annotations_name_no_image_and_reach_no_container() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let victim = "docker.io/library/victim:latest";
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name", "containerd.io/restart.loguri"];
        let claims: Value = keys.iter().map(|&key| (key, victim)).collect();
        let image = Image::busybox()?.set("Labels", claims.clone()).build();
        let name = registry.push("app", &image.edit_manifest(|manifest| manifest["annotations"] = claims));
        let id = run(&belay, &belay.pull(&name).await?).await?;
        assert_eq!(status(&belay, victim).await?, None);
        let container = belay.container_status(&id).await?;
        assert!(!format!("{container:?}").contains("victim"));
        let root = belay.root.display();
        let state = belay.state.display();
        let written = sh(format!(
            "find {root}/containers {root}/pods {state} -name rootfs -prune -o -name '*.json*' -type f -exec cat {{}} +"
        ))
        .await?;
        assert!(written.contains("ociVersion") && !written.contains("victim"));
        Ok(())
    })
}

/// CVE-2021-41103, CVE-2024-25621
#[test]
fn the_set_id_programs_of_layers_are_out_of_other_users_reach() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let layer = Layer::of([
            Entry::dir(".").mode(0o777),
            Entry::dir("..x/..").mode(0o777),
            Entry::file("su", "").mode(0o4755),
        ]);
        belay.pull(&registry.push("app", &Image::of([layer]).build())).await?;
        for directory in ["layers", "scratch", "records"] {
            assert_eq!(belay.root.join("images").join(directory).metadata()?.permissions().mode() & 0o777, 0o700);
        }
        Ok(())
    })
}

#[test]
fn an_image_sets_no_trusted_attribute() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let file = Entry::file("a", "").xattr("trusted.note", "x").xattr("user.note", "x");
        let image = Image::busybox()?.layer(Layer::of([file])).build();
        let path = root_of(&run(&belay, &belay.pull(&registry.push("app", &image)).await?).await?)?.join("a");
        let has = |name| rustix::fs::getxattr(&path, name, &mut [0; 8]).is_ok();
        assert_eq!([has("user.note"), has("trusted.note")], [true, false]);
        Ok(())
    })
}

/// CVE-2020-1702, CVE-2023-25153
#[test]
fn no_answer_of_a_registry_is_read_without_end() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = small(&["a"]);
        let name = registry.push("app", &Artifact::index(&[("", &image)]));
        registry.ask_for_login(Scheme::Bearer);
        for part in ["/token", "/manifests/latest", &image.manifest.digest, image.id()] {
            let mut endless = registry.on(part, Fault::Endless);
            belay.pull(&name).await.failed(&[]).context(part.to_owned())?;
            endless.abandoned().await?;
        }
        let circle = registry.on("", Fault::Redirect(registry.url()));
        belay.pull(&name).await.refused(Code::InvalidArgument, &["10 redirects"])?;
        drop(circle);
        let _to_a_file = registry.on("", Fault::Reply(Reply::new(307, "").header("Location", "file:///absent")));
        belay.pull(&name).await.refused(Code::InvalidArgument, &["not an http"])?;
        nothing_left(&belay).await
    })
}

/// CVE-2024-3727, CVE-2026-95839
#[test]
fn no_digest_becomes_a_path() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let climb = format!("sha256:{}a", "../".repeat(21));
        let image = || small(&["a"]);
        let cases = [
            image().edit_manifest(|file| file["config"]["digest"] = json!(climb)),
            image().edit_manifest(|file| file["layers"][0]["digest"] = json!(climb)),
            image().edit_config(|file| file["rootfs"]["diff_ids"][0] = json!(climb)),
            Artifact::index(&[("", &image())]).edit_manifest(|file| file["manifests"][0]["digest"] = json!(climb)),
            Artifact::index(&[("", &image())]).edit_manifest(|file| {
                file["manifests"][0]["digest"] = "no-colon".into();
                file["manifests"][0]["annotations"] = json!({"io.containerd.manifest.subject": climb});
            }),
        ];
        for artifact in cases {
            belay.pull(&registry.push("app", &artifact)).await.refused(Code::InvalidArgument, &["a digest is"])?;
        }
        nothing_left(&belay).await
    })
}

/// CVE-2021-20291
#[test]
fn a_large_layer_that_is_no_archive_ends_its_pull_and_hinders_no_other() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let junk = || Layer::raw(belay_lab::image::noise(1, 2 << 20));
        for layer in [junk(), junk().zstd(), Layer::raw([&b"\xfd7zXZ\0"[..], &junk().archive()].concat())] {
            belay.pull(&registry.push("app", &Image::of([layer]).build())).await.refused(Code::InvalidArgument, &[])?;
        }
        belay.remove_image(&belay.pull(&registry.push("app", &small(&["a"]))).await?).await?;
        nothing_left(&belay).await
    })
}

/// CVE-2026-53493
#[test]
fn one_path_is_followed_through_nested_indexes_and_only_so_far() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = small(&["a"]);
        let mut index = image.clone();
        for depth in 1..=5 {
            let repeated = json!(vec![index.manifest.descriptor(); 1000]);
            index = Artifact::index(&[("", &index)]).edit_manifest(|file| file["manifests"] = repeated);
            let pulled = belay.pull(&registry.push(&format!("depth-{depth}"), &index)).await;
            if depth <= 4 {
                assert_eq!(pulled?, image.id());
            } else {
                pulled.refused(Code::InvalidArgument, &["nested more than 4 deep"])?;
            }
            assert_eq!(registry.requests(&format!("/depth-{depth}/manifests/")).len(), depth + 1);
        }
        Ok(())
    })
}

/// CVE-2026-95838. If each whiteout walked its directory, this would take 40 million steps.
#[test]
fn repeated_opaque_whiteouts_do_not_walk_their_directory() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let files = (0..2000).map(|index| Entry::file(&format!("d/{index}"), ""));
        let whiteouts = std::iter::repeat_n(Entry::file("d/.wh..wh..opq", ""), 20_000);
        let image = Image::of([Layer::of(files.chain(whiteouts))]).build();
        belay.with_deadline(belay_lab::wait::time_limit()).pull(&registry.push("app", &image)).await?;
        assert_eq!(stored(&belay, &format!("layers/{}/fs/d", &image.layers[0].digest[7..]))?.len(), 2000);
        Ok(())
    })
}

/// GHSA-8647-2jxj-p2rc
#[test]
fn no_length_that_a_registry_announces_is_allocated() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let vast = i64::MAX;
        let image = small(&["a"]).edit_manifest(|manifest| manifest["layers"][0]["size"] = vast.into());
        let name = registry.push("app", &image);
        for (part, cause) in
            [("/manifests/", "limit of"), (image.id(), "limit of"), (&image.layers[0].digest, "cut off")]
        {
            let _lie = registry.on(part, Fault::Announce(vast as u64));
            belay.pull(&name).await.failed(&[cause])?;
        }
        nothing_left(&belay).await
    })
}
