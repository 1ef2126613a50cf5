//! `belay import`, and images that are pinned.

use std::fs;
use std::path::PathBuf;

use belay_lab::image::{Artifact, Blob, architecture};
use belay_lab::inspect::{peak_memory, root_of};
use belay_lab::prelude::*;

use crate::{data, data_layer, nothing_left, remove_all, run, small, start, status, stored};

const NAME: &str = "docker.io/library/app:1";

fn save(node: &Node, archive: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = node.dir.join("an archive.tar");
    Ok(fs::write(&path, archive).map(|()| path)?)
}

async fn import(node: &Node, belay: &Daemon, archive: impl AsRef<[u8]>) -> Result<String> {
    belay.tool(&format!("import {:?}", save(node, archive)?)).await
}

fn add_blob(archive: Layer, blob: &Blob) -> Layer {
    archive.file(&format!("./blobs/{}", blob.digest.replace(':', "/")), blob.bytes.to_vec())
}

/// An OCI layout. Of an index it holds only the first child, as `ctr export` does.
fn layout(images: &[(Value, &Artifact)]) -> Layer {
    let mut archive = Layer::default().file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
    let mut manifests = Vec::new();
    for (annotations, image) in images {
        for part in [*image].into_iter().chain(image.children.first()) {
            archive = part.blobs().chain([&part.manifest]).fold(archive, add_blob);
        }
        manifests.push(image.manifest.descriptor());
        manifests.last_mut().unwrap()["annotations"] = annotations.clone();
    }
    archive.file("index.json", json!({"schemaVersion": 2, "manifests": manifests}).to_string())
}

fn named(name: &str) -> Value {
    json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": "1"})
}

/// As `docker save` wrote before version 25, with the list last and a repeated layer as a link.
fn docker_archive(image: &Artifact, tags: Value) -> Layer {
    let config = format!("{}.json", &image.id()[7..]);
    let mut archive = Layer::default().file(&config, image.config.as_ref().unwrap().bytes.to_vec());
    let path = |index| format!("{index}/layer.tar");
    for (index, layer) in image.layers.iter().enumerate() {
        archive = match image.layers[..index].iter().position(|earlier| earlier.digest == layer.digest) {
            Some(earlier) => archive.with(Entry::symlink(&path(index), &format!("../{}", path(earlier)))),
            None => archive.file(&path(index), layer.bytes.to_vec()),
        };
    }
    let layers: Vec<_> = (0..image.layers.len()).map(path).collect();
    archive.file("manifest.json", json!([{"Config": config, "RepoTags": tags, "Layers": layers}]).to_string())
}

#[test]
fn what_skopeo_writes_is_imported_and_runs() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let image = Image::busybox()?.layer(data_layer("a").gzip()).build();
        let copy = format!(
            "skopeo --insecure-policy copy -q --src-tls-verify=false docker://{}",
            registry.push("app", &image)
        );
        let dir = node.dir.display();
        sh(format!(
            "cd {dir}; {copy} docker-archive:docker.tar:app:1; {copy} oci-archive:oci.tar:{NAME}; {copy} oci:oci:1"
        ))
        .await?;
        for arguments in [
            format!("import {dir}/docker.tar"),
            format!("import {dir}/oci.tar"),
            format!("import - <{dir}/docker.tar"),
            format!("import - < <(gzip <{dir}/oci.tar)"),
            format!("import --name app:1 - < <(tar -C {dir}/oci -c .)"),
        ] {
            let said = belay.tool(&arguments).await?;
            assert!(said.contains(NAME) && said.contains(&image.id()[7..20]), "{arguments}: {said}");
            assert_eq!(stored(&belay, "scratch")?, [""; 0]);
            let id = run(&belay, "app:1").await?;
            assert!(fs::read(root_of(&id)?.join("a"))? == data("a"), "{arguments}");
            belay.sweep().await?;
            belay.remove_image("app:1").await?;
        }
        let directory = belay.tool(&format!("import {dir}/oci")).await.unwrap_err().to_string();
        assert!(directory.contains("is a directory") && directory.contains("tar -C"), "{directory}");
        Ok(())
    })
}

#[test]
fn dockers_older_form_keeps_every_tag_and_survives_a_restart() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = small(&["a", "b", "a"]);
        let archive = docker_archive(&image, json!(["app:1", "example.test/app:2"])).archive();
        import(node, &belay, zstd::encode_all(&archive[..], 1)?).await?;
        belay.crash().await?;
        let found = status(&belay, "app:1").await?.context("listed")?;
        assert_eq!((&*found.id, found.repo_digests.len()), (image.id(), 0));
        assert_eq!(found.repo_tags, [NAME, "example.test/app:2"]);
        import(node, &belay, archive).await?;
        assert_eq!((belay.list_images().await?, stored(&belay, "layers")?.len()), (vec![found], 2));
        remove_all(&belay).await
    })
}

#[test]
fn a_layout_gives_each_image_its_name_and_digest_and_needs_only_this_platform() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let (native, other) = (small(&["base", "a"]), small(&["base", "b"]));
        let index = Artifact::index(&[(&format!("linux/{}", architecture()), &native), ("linux/mips", &small(&["c"]))]);
        let podman = json!({"org.opencontainers.image.ref.name": "localhost/other:2"});
        let archive = layout(&[(named(NAME), &index), (podman, &other)]).archive();
        let path = save(node, &archive)?;
        let report: Value = serde_json::from_str(&belay.tool(&format!("import -o json {path:?}")).await?)?;
        assert_eq!((&report["images"][0]["name"], &report["images"][1]["id"]), (&json!(NAME), &json!(other.id())));
        let by_digest = format!("app@{}", index.manifest.digest);
        assert_eq!(status(&belay, &by_digest).await?.context("listed")?.id, native.id());
        assert_eq!(status(&belay, "localhost/other:2").await?.context("listed")?.id, other.id());
        let refusal = belay.tool(&format!("import --name one {path:?}")).await.unwrap_err().to_string();
        assert!(refusal.contains("has 2 images"), "{refusal}");
        remove_all(&belay).await
    })
}

#[test]
fn an_image_without_a_name_is_imported_with_advice() {
    on_node(async |node| {
        let (belay, image) = (node.belay().await?, small(&["a"]));
        for archive in [layout(&[(json!({}), &image)]), docker_archive(&image, Value::Null)] {
            assert!(import(node, &belay, archive.archive()).await?.contains("--name"));
            assert!(status(&belay, image.id()).await?.context("listed")?.repo_tags.is_empty());
            remove_all(&belay).await?;
        }
        Ok(())
    })
}

#[test]
fn images_beside_a_signature_and_an_sbom_get_the_names_that_ctr_gives() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let other = |layer: &str, config: &str| {
            small(&["other"]).edit_manifest(|manifest| {
                (manifest["layers"][0]["mediaType"], manifest["config"]["mediaType"]) = (layer.into(), config.into());
            })
        };
        let signature =
            other("application/vnd.dev.cosign.simplesigning.v1+json", "application/vnd.oci.image.config.v1+json");
        let sbom = other("application/spdx+json", "application/vnd.oci.empty.v1+json");
        let only_a_tag = json!({"org.opencontainers.image.ref.name": "2"});
        let (first, second) = (small(&["a"]), small(&["b"]));
        let entries =
            [(named("app:sha256-0.sig"), &signature), (named(NAME), &first), (json!({}), &sbom), (only_a_tag, &second)];
        import(node, &belay, layout(&entries).archive()).await?;
        let mut names = Vec::from_iter(belay.list_images().await?.into_iter().flat_map(|image| image.repo_tags));
        names.sort();
        let shapes = Vec::from_iter(names.iter().map(|name| name.replace(|c: char| c.is_ascii_digit(), "0")));
        assert_eq!(shapes, ["docker.io/library/app:0", "docker.io/library/import-0000-00-00:0"]);
        remove_all(&belay).await
    })
}

/// A few bytes of zstd for each MiB of a member of this kind.
fn bomb(kind: tar::EntryType, mib: usize) -> Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_path("member")?;
    header.set_entry_type(kind);
    header.set_size((mib << 20) as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    let pack = |bytes: &[u8]| zstd::encode_all(bytes, 1);
    Ok([pack(header.as_bytes())?, pack(&[b'n'; 1 << 20])?.repeat(mib), pack(&[0; 1024])?].concat())
}

#[test]
fn a_name_of_512_mib_is_refused_without_being_read() {
    on_node(async |node| {
        let belay = node.belay().await?;
        for kind in [tar::EntryType::GNULongName, tar::EntryType::GNULongLink, tar::EntryType::XHeader] {
            let said = import(node, &belay, bomb(kind, 512)?).await.unwrap_err().to_string();
            assert!(said.contains("larger than the limit"), "{said}");
        }
        assert!(peak_memory(belay.pid())? < 100);
        nothing_left(&belay).await
    })
}

#[test]
fn an_import_stops_writing_when_its_client_is_killed() {
    const MIB: usize = 8 << 10;
    on_node(async |node| {
        let belay = node.belay().await?;
        let open_the_member = async || {
            let scratch = stored(&belay, "scratch")?.pop().context("the import has not begun")?;
            Ok(fs::File::open(belay.root.join(format!("images/scratch/{scratch}/0")))?)
        };
        let member = tokio::select! {
            said = import(node, &belay, bomb(tar::EntryType::Regular, MIB)?) => bail!("it has ended: {said:?}"),
            member = eventually(open_the_member) => member?,
        };
        nothing_left(&belay).await?;
        assert!(member.metadata()?.len() < (MIB << 20) as u64);
        Ok(())
    })
}

#[test]
fn what_does_not_fit_fails_while_the_disk_still_has_room() {
    on_node(async |node| {
        let launcher = node.launcher();
        sh(format!("mount -t tmpfs -o X-mount.mkdir,size=100M tmpfs {:?}", launcher.root)).await?;
        let (belay, registry) = (launcher.start().await?, Registry::start(node).await?);
        let large = bomb(tar::EntryType::Regular, 200)?;
        let image = Image::of([Layer::raw(large.clone())]).build();
        belay.pull(&registry.push("large", &image)).await.refused(Code::ResourceExhausted, &["are kept for pods"])?;
        assert!(import(node, &belay, large).await.unwrap_err().to_string().contains("are kept for pods"));
        nothing_left(&belay).await
    })
}

#[test]
fn a_cut_or_damaged_archive_is_named_as_such_and_leaves_nothing() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let (good, image) = (small(&["good"]), small(&["a", "b"]));
        let oci = layout(&[(named("good:1"), &good), (named(NAME), &image)]).archive().to_vec();
        let docker = docker_archive(&image, json!(["app:1"])).archive().to_vec();
        let packed = zstd::encode_all(&oci[..], 1)?;
        let flipped = |archive: &[u8], part: &[u8]| {
            let mut archive = archive.to_vec();
            let at = archive.windows(part.len()).position(|window| window == part).expect("it is in the archive");
            archive[at] ^= 1;
            archive
        };
        let hollow = Artifact { layers: Vec::new(), ..image.clone() };
        let foreign = Artifact::index(&[("linux/mips", &image)]);
        let escape = Image::of([Layer::default().file("../../escaped", "")]).build();
        let link = Layer::of([Entry::symlink("manifest.json", "/etc/passwd")]);
        let long_name = Layer::default().file("first", "").file(&"n".repeat(2 << 20), "");
        let cases = [
            (Vec::new(), "empty"),
            (vec![b'x'; 4096], "not a tar file"),
            (b"\xfd7zXZ\0....".to_vec(), "xz"),
            (data_layer("only-files").archive().into(), "no image"),
            (oci[..oci.len() / 2].into(), "cut off"),
            (oci[..oci.len() - 1024].into(), "cut off"),
            (packed[..packed.len() - 9].into(), "cut off"),
            (flipped(&oci, &data("b")[..32]), "wrong digest"),
            (flipped(&docker, &data("b")[..32]), "wrong digest"),
            (flipped(&docker, b"usr/sbin"), "wrong digest"),
            (layout(&[(named(NAME), &hollow)]).archive().into(), "lacks blobs/sha256/"),
            (layout(&[(named(NAME), &foreign)]).archive().into(), "no manifest for platform"),
            (layout(&[(named("Not A Name"), &image)]).archive().into(), "invalid image name"),
            (layout(&[(named(NAME), &escape)]).archive().into(), "escaped"),
            (link.archive().into(), "lacks manifest.json"),
            (long_name.archive().into(), "larger than the limit of 1 MiB"),
        ];
        for (archive, cause) in cases {
            let said = import(node, &belay, archive).await.err().context(cause)?.to_string();
            assert!(said.contains(cause) && said.contains("exit status: 1"), "{cause}: {said}");
            nothing_left(&belay).await.context(cause)?;
        }
        Ok(())
    })
}

#[test]
fn an_import_that_is_interrupted_leaves_nothing() {
    on_node(async |node| {
        let mut belay = node.launcher().failpoints().start().await?;
        let arguments = format!("import {:?}", save(node, layout(&[(named(NAME), &small(&["a"]))]).archive())?);
        for point in ["import.save:after", "import.unpack:after"] {
            for kills_the_daemon in [false, true] {
                let mut held = node.failpoints.hold(point);
                tokio::select! {
                    said = belay.tool(&arguments) => bail!("it was not held: {said:?}"),
                    reached = held.reached() => drop(reached?),
                }
                if kills_the_daemon {
                    belay.crash().await?;
                }
                nothing_left(&belay).await.context(point)?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_pinned_image_is_reported_so_and_can_still_be_removed() {
    on_node(async |node| {
        let config = node.dir.join("config.toml");
        fs::write(&config, r#"pinned-image = ["app:1", "example.test/base/*"]"#)?;
        let belay = node.launcher().flag("--config", &config).start().await?;
        let names =
            [("app:1", true), ("app:2", false), ("example.test/base/os:3", true), ("example.test/basement:3", false)];
        for (name, is_pinned) in names {
            import(node, &belay, docker_archive(&small(&[name.replace('/', "-").as_str()]), json!([name])).archive())
                .await?;
            assert_eq!(status(&belay, name).await?.context(name)?.pinned, is_pinned, "{name}");
        }
        assert_eq!(belay.list_images().await?.iter().filter(|image| image.pinned).count(), 2);
        remove_all(&belay).await
    })
}
