//! What in the folder of static pods counts as proof, with the test in kubelet's place.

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

/// Returns once belay has looked at the folder, and all that was done to it before has settled.
async fn control_is_aborted(node: &Node, belay: &Daemon) -> Result<()> {
    let control = hung_static_pod(node, belay, "control").await?;
    fs::remove_file(file("control"))?;
    control.run.await.refused(Code::Aborted, &["shop/control-node", "CNI ADD", "its manifest was removed"]).map(drop)
}

#[test]
fn a_manifest_that_is_gone_or_means_something_else_aborts_the_create() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let edits = [
            ("removed", "rm $f", "was removed"),
            ("hidden", "mv $f .$f", "was removed"),
            ("renamed", "mv $f other-$f", "was changed"),
            ("image", "sed -i s/web:1/web:2/ $f", "was changed"),
            ("grown", "echo '  hostNetwork: true' >>$f", "was changed"),
            ("another", "sed -i s/another/yet-another/ $f", "was removed"),
        ];
        let mut creates = Vec::new();
        for (name, script, cause) in edits {
            creates.push((hung_static_pod(node, &belay, name).await?, cause));
            sh(format!("cd {STATIC_PODS}; f={name}.yaml; {script}")).await?;
        }
        for (hung, cause) in creates {
            hung.run.await.refused(Code::Aborted, &["CNI ADD", "its manifest", cause])?;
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
            ("defaulted", "echo '  restartPolicy: Always' >>$f"),
        ];
        let mut creates = Vec::new();
        for (name, script) in edits {
            creates.push(hung_static_pod(node, &belay, name).await?);
            sh(format!("cd {STATIC_PODS}; f={name}.yaml; {script}")).await?;
        }
        creates.push(hang(node, &belay, &static_pod("from-another-folder")).await?);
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
        fs::write(file("web"), text("web"))?;
        let withdrawn = static_pod("web");
        control_is_aborted(node, &belay).await?;
        fs::remove_file(file("web"))?;
        // On a slow machine the abort comes before the plugin has reached the gate, so that is not waited for.
        let gate = node.cni.hold_add_of("web-node");
        belay.run(&withdrawn).await.refused(Code::Aborted, &["its manifest was removed"])?;
        gate.open();
        let adds = node.cni.adds_for("web-node").len();
        belay.run(&withdrawn).await.refused(Code::Aborted, &["shop/web-node", "its manifest was removed"])?;
        ensure!(node.cni.adds_for("web-node").len() == adds, "the next call was not refused at once");

        // kubelet gives it the same UID.
        let Hung { run, gate, .. } = hung_static_pod(node, &belay, "web").await?;
        control_is_aborted(node, &belay).await?;
        gate.open();
        run.await?;
        belay.sweep_clean().await
    });
}

#[test]
fn the_path_may_be_one_file_or_a_folder_that_is_made_later() {
    on_node(async |node| {
        let folder = node.dir.join("later");
        for (path, manifest) in [(folder.clone(), folder.join("web.yaml")), (folder.join("one"), folder.join("one"))] {
            let mut belay = node.launcher().flag("--static-pod-path", &path).start().await?;
            fs::create_dir_all(&folder)?;
            fs::write(&manifest, text("web"))?;
            let hung = hang(node, &belay, &static_pod("web")).await?;
            // belay opens a watch on the path when it first finds it, in the same look that reads the manifest.
            eventually(async || sh(format!("grep -qs '^inotify wd' /proc/{}/fdinfo/*", belay.pid())).await).await?;
            fs::remove_file(&manifest)?;
            hung.run.await.refused(Code::Aborted, &["its manifest was removed"])?;
            belay.terminate().await?;
        }
        Ok(())
    });
}
