//! Each fault gets an error that names its cause, and leaves nothing.

use belay_lab::image::{Artifact, Blob, digest};
use belay_lab::inspect::peak_memory;
use belay_lab::prelude::*;
use belay_lab::registry::Reply;

use crate::{data_layer, nothing_left, small, start};

#[test]
fn a_missing_image_or_a_malformed_name_is_named() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let name = format!("{}/absent:1", registry.address);
        belay.pull(&name).await.refused(Code::NotFound, &[&name, "not found", "unknown to registry"])?;
        for (name, cause) in
            [("App", "lower case"), ("http://a.test/b", "scheme"), ("a:", "tag"), ("a@sha256:1", "digest")]
        {
            belay.pull(name).await.refused(Code::InvalidArgument, &[name, cause])?;
        }
        nothing_left(&belay).await
    })
}

#[test]
fn a_wrong_digest_is_found_in_a_manifest_a_config_and_a_layer() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = Image::of([data_layer("plain"), data_layer("gzip").gzip(), data_layer("zstd").zstd()]).build();
        let name = format!("{}@{}", registry.push("app", &image), image.manifest.digest);
        for blob in image.blobs().chain([&image.manifest]) {
            let mut bytes = blob.bytes.to_vec();
            bytes[20] ^= 1;
            let _damage = registry.on(&blob.digest, Fault::Reply(Reply::new(200, bytes)));
            belay.pull(&name).await.failed(&["wrong digest", &blob.digest])?;
            nothing_left(&belay).await?;
        }
        let lying = image.edit_config(|config| config["rootfs"]["diff_ids"][1] = digest(b"other").into());
        belay.pull(&registry.push("app", &lying)).await.failed(&["wrong digest", "config names"])?;
        nothing_left(&belay).await
    })
}

#[test]
fn a_wrong_size_is_named() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        for (field, size) in [("/layers/0/size", 9), ("/layers/0/size", 1 << 20), ("/config/size", 9)] {
            let image = small(&["a"]).edit_manifest(|manifest| *manifest.pointer_mut(field).unwrap() = size.into());
            belay.pull(&registry.push("app", &image)).await.failed(&["wrong size", &size.to_string()])?;
        }
        let image = small(&["a"]);
        let mut endless = registry.on(&image.layers[0].digest, Fault::Endless);
        belay.pull(&registry.push("app", &image)).await.failed(&["wrong size"])?;
        endless.abandoned().await?;
        nothing_left(&belay).await
    })
}

#[test]
fn a_blob_that_is_always_cut_off_ends_the_pull() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = small(&["a", "b"]);
        let _cut = registry.on(&image.layers[1].digest, Fault::Cut(1000));
        let parts = ["cut off", "5 tries", &image.layers[1].digest];
        belay.pull(&registry.push("app", &image)).await.refused(Code::Unavailable, &parts)?;
        nothing_left(&belay).await
    })
}

#[test]
fn no_manifest_for_this_platform_lists_those_there_are() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = small(&["a"]);
        let index = Artifact::index(&[("linux/mips", &image), ("windows/amd64", &image)]);
        let parts = ["no manifest for platform linux/", "linux/mips, windows/amd64"];
        belay.pull(&registry.push("app", &index)).await.refused(Code::NotFound, &parts)?;
        nothing_left(&belay).await
    })
}

#[test]
fn what_is_not_a_usable_image_is_refused_with_the_reason() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = || small(&["a"]);
        let manifest = |text: &'static str| Artifact { manifest: Blob::new("application/json", text), ..image() };
        let layer = |layer: Layer| Image::of([data_layer("good"), layer]).build();
        let cases = [
            (manifest("<html>Please log in to the proxy</html>"), "malformed"),
            (manifest("7"), "expected an object"),
            (manifest(r#"{"schemaVersion": 1, "fsLayers": []}"#), "schema 1"),
            (image().edit_manifest(|file| file["manifests"] = json!([])), "either an index or"),
            (image().edit_manifest(|file| file["layers"][0]["digest"] = "sha256:../x".into()), "a digest is"),
            (image().edit_manifest(|file| file["config"]["mediaType"] = "text/helm".into()), "not a container image"),
            (image().edit_manifest(|file| file["layers"][0]["mediaType"] = "tar+encrypted".into()), "encrypted"),
            (image().edit_config(|file| file["rootfs"]["diff_ids"] = json!([])), "the config names 0"),
            (image().edit_config(|file| file["os"] = "windows".into()), "not for Linux"),
            ((0..6).fold(image(), |inner, _| Artifact::index(&[("", &inner)])), "nested"),
            (layer(Layer::raw(vec![b'x'; 4096])), "not a tar archive"),
            (layer(Layer::raw(data_layer("cut").archive()[..9000].to_vec())), "middle of a file"),
            (layer(Layer::raw(b"\xfd7zXZ\0....".to_vec())), "xz"),
            (layer(Layer::of([Entry::hard_link("a", "good")])), "not in this layer"),
            (layer(Layer::of([Entry::file("a", "").record("GNU.sparse.major", "1")])), "sparse"),
        ];
        for (artifact, cause) in cases {
            belay.pull(&registry.push("app", &artifact)).await.refused(Code::InvalidArgument, &[cause])?;
        }
        nothing_left(&belay).await
    })
}

#[test]
fn documents_past_their_limits_are_refused_unread() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let name = registry.push("app", &small(&["a"]));
        let mut endless = registry.on("/manifests/", Fault::Endless);
        belay.pull(&name).await.refused(Code::InvalidArgument, &["manifest", "limit of 4 MiB"])?;
        endless.abandoned().await?;
        drop(endless);

        let huge = small(&["a"]).edit_manifest(|manifest| manifest["config"]["size"] = (5 << 20).into());
        belay.pull(&registry.push("app", &huge)).await.refused(Code::InvalidArgument, &["config", "limit of 4 MiB"])?;
        let tall = Image::of(vec![Layer::default(); 501]).build();
        belay.pull(&registry.push("app", &tall)).await.refused(Code::InvalidArgument, &["limit of 500"])?;
        assert!(registry.requests("/blobs/").is_empty());

        let wordy = Image::of([Layer::of([Entry::file("a", "").record("comment", vec![b'x'; 2 << 20])])]).build();
        belay.pull(&registry.push("app", &wordy)).await.refused(Code::InvalidArgument, &["limit of 1 MiB"])?;
        nothing_left(&belay).await
    })
}

#[test]
fn memory_stays_flat_whatever_the_size_of_a_layer() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let big = |name| Layer::default().file(name, vec![0; 96 << 20]);
        belay.pull(&registry.push("big", &Image::of([big("plain"), big("packed").zstd()]).build())).await?;
        let peak = peak_memory(belay.pid())?;
        assert!(peak < 48, "the daemon held {peak} MiB");
        Ok(())
    })
}

#[test]
fn a_full_disk_fails_the_pull_and_does_not_hinder_removal() {
    on_node(async |node| {
        let root = node.dir.join("small");
        let disk = root.display();
        sh(format!("mkdir {disk}; mount -t tmpfs -o size=16M small {disk}")).await?;
        let mut launcher = node.launcher().flag("--root", &root);
        launcher.root = root.clone();
        let belay = launcher.start().await?;
        let registry = Registry::start(node).await?;
        let (first, second) = (registry.push("first", &small(&["a", "b"])), registry.push("second", &small(&["c"])));
        belay.pull(&first).await?;

        sh(format!("cd {disk}; for size in 1M 1K; do dd if=/dev/zero of=fill$size bs=$size || sync -f .; done"))
            .await?;
        belay.pull(&second).await.failed(&["No space left"])?;
        belay.remove_image(&first).await?;
        nothing_left(&belay).await?;
        // What the removal has freed is kept for pods.
        belay.pull(&second).await.failed(&["kept for pods"])?;
        std::fs::remove_file(root.join("fill1M"))?;
        belay.pull(&second).await?;
        Ok(())
    })
}
