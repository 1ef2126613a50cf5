//! What in the directory of static pods counts as proof, with the test in kubelet's place.

use std::fs;
use std::path::{Path, PathBuf};

use belay_lab::node::STATIC_PODS;
use belay_lab::prelude::*;
use belay_lab::request::static_pod;

use crate::{Hung, hang};

fn text(name: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\n  namespace: shop\nspec:\n  containers:\n  - name: main\n    image: web:1\n    args: [one]\n"
    )
}

fn file(name: &str) -> PathBuf {
    Path::new(STATIC_PODS).join(format!("{name}.yaml"))
}

async fn hung_static_pod(node: &Node, belay: &Daemon, name: &str) -> Result<Hung> {
    fs::write(file(name), text(name))?;
    hang(node, belay, &static_pod(name)).await
}

/// Returns once belay has had the time to act on any earlier change.
async fn control_is_aborted(node: &Node, belay: &Daemon) -> Result<()> {
    let control = hung_static_pod(node, belay, "control").await?;
    fs::remove_file(file("control"))?;
    control.run.await.refused(Code::Aborted, &["shop/control-node", "CNI ADD", "its manifest was removed"]).map(drop)
}

#[test]
fn a_manifest_that_is_gone_aborts_the_create() {
    on_node(async |node| {
        let belay = node.belay().await?;
        fs::write(file("broken-bystander"), "oops: [")?;
        let edits = [("removed", "rm $f"), ("hidden", "mv $f .$f"), ("another", "sed -i s/another/yet-another/ $f")];
        let mut creates = Vec::new();
        for (name, script) in edits {
            creates.push(hung_static_pod(node, &belay, name).await?);
            sh(format!("cd {STATIC_PODS}; f={name}.yaml; {script}")).await?;
        }
        for hung in creates {
            hung.run.await.refused(Code::Aborted, &["CNI ADD", "its manifest was removed"])?;
        }
        belay.clean().await
    });
}

#[test]
fn nothing_else_does() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let edits = [
            ("touched", "touch $f; chmod 600 $f"),
            ("swapped", "echo b0VIM >.$f.swp; cp $f $f~; rm $f~"),
            ("saved", "cp $f /run/$f; rm $f; cp /run/$f $f"),
            ("emptied", ": >$f"),
            ("half-written", "truncate -s -19 $f"),
            ("mistyped", "echo 'oops: [' >>$f"),
            ("commented", "sed -i '1i # The shop.' $f"),
            ("windows", r"sed -i 's/$/\r/; 1s/^/\xef\xbb\xbf/' $f"),
            ("misplaced", "echo '  args: [two]' >>$f"),
            ("dangling", "ln -sf /nowhere $f"),
            ("defaulted", "echo '  restartPolicy: Always' >>$f"),
        ];
        let mut creates = Vec::new();
        for (name, script) in edits {
            creates.push(hung_static_pod(node, &belay, name).await?);
            sh(format!("cd {STATIC_PODS}; f={name}.yaml; {script}")).await?;
        }
        creates.push(hang(node, &belay, &static_pod("from-another-directory")).await?);
        fs::write(file("from-a-url"), text("from-a-url"))?;
        creates.push(
            hang(node, &belay, &static_pod("from-a-url").annotation("kubernetes.io/config.source", "http")).await?,
        );
        fs::remove_file(file("from-a-url"))?;
        let with_uid = text("with-uid").replace("  namespace", "  uid: fixed\n  namespace");
        fs::write(file("with-uid"), &with_uid)?;
        creates.push(hang(node, &belay, &static_pod("with-uid")).await?);
        fs::write(file("with-uid"), with_uid.replace("web:1", "web:2"))?;

        control_is_aborted(node, &belay).await?;
        for Hung { run, gate, .. } in creates {
            gate.open();
            run.await?;
        }
        belay.sweep_clean().await
    });
}

#[test]
fn a_manifest_that_went_before_the_first_call_counts_and_can_be_put_back() {
    on_node(async |node| {
        let belay = node.belay().await?;
        fs::create_dir_all("/var/lib/kubelet")?;
        fs::write("/var/lib/kubelet/config.yaml", format!("staticPodPath: {STATIC_PODS}"))?;
        let withdrawn = static_pod("web");
        // On a slow machine the abort comes before the plugin has reached the gate, so that is not waited for.
        let gate = node.cni.hold_add_of("web-node");
        belay.run(&withdrawn).await.refused(Code::Aborted, &["its manifest was removed"])?;
        gate.open();
        let image = "127.0.0.1:1/web:1";
        belay
            .pull_for(image, &withdrawn)
            .await
            .refused(Code::Aborted, &["shop/web-node", "its manifest was removed"])?;

        // kubelet gives it the same UID.
        let Hung { run, gate, .. } = hung_static_pod(node, &belay, "web").await?;
        control_is_aborted(node, &belay).await?;
        gate.open();
        run.await?;
        belay.sweep_clean().await
    });
}

#[test]
fn a_pull_ends_once_its_image_is_no_longer_named_and_only_once() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let registry = Registry::start(node).await?;
        let image = Image::busybox()?.build();
        let (dropped, kept) = (registry.push("dropped:latest", &image), registry.push("kept:1", &image));
        let with_volume = |reference: &str| {
            text("web").replace("web:1", &kept) + &format!("  volumes: [{{image: {{reference: '{reference}'}}}}]\n")
        };
        fs::write(file("web"), with_volume(dropped.trim_end_matches(":latest")))?;
        let config = static_pod("web");
        belay.run(&config).await?;
        let mut crawl = registry.on("GET /blobs/", Fault::Crawl(64));
        let (of_dropped, of_kept) = (belay.pull_for(&dropped, &config), belay.pull_for(&kept, &config));
        crawl.reached().await?;
        fs::write(file("web"), with_volume("other"))?;
        of_dropped.await.refused(Code::Aborted, &["shop/web-node", "no longer names the image"])?;

        // kubelet keeps the pod for a while if it finds the new manifest invalid.
        let repeated = belay.pull_for(&dropped, &config);
        control_is_aborted(node, &belay).await?;
        drop(crawl);
        assert_eq!(repeated.await?, of_kept.await?);
        Ok(())
    });
}

#[test]
fn the_path_may_be_one_file_or_a_directory_that_is_made_later() {
    on_node(async |node| {
        let directory = node.dir.join("later");
        for (path, manifest) in
            [(directory.clone(), directory.join("web.yaml")), (directory.join("one"), directory.join("one"))]
        {
            let mut belay = node.launcher().flag("--static-pod-path", &path).start().await?;
            fs::create_dir_all(&directory)?;
            fs::write(&manifest, text("web"))?;
            let hung = hang(node, &belay, &static_pod("web")).await?;
            fs::remove_file(&manifest)?;
            hung.run.await.refused(Code::Aborted, &["its manifest was removed"])?;
            belay.terminate().await?;
        }
        Ok(())
    });
}
