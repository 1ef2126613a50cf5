//! What needs a disk of its own. Loop devices belong to the whole machine and can wedge its kernel.

use belay_lab::prelude::*;

in_the_vm!(belay_lab::harness::on_node: an_image_is_whole_on_the_disk_once_its_pull_has_answered);

/// A copy of a mounted disk holds what had reached it, and nothing of the page cache: just what a power cut leaves.
async fn an_image_is_whole_on_the_disk_once_its_pull_has_answered(node: &Node) -> Result<()> {
    let dir = node.dir.display();
    sh(format!(
        "cd {dir}; truncate -s 64M disk; mkfs.ext4 -q disk; mkdir live after; mount -o loop,commit=600 disk live"
    ))
    .await?;
    let registry = Registry::start(node).await?;
    let few = Layer::default().file("few", vec![1; 1 << 20]);
    let many = (0..300).fold(Layer::default(), |layer, index| layer.file(&format!("d/{index}"), "small"));
    let name = registry.push("app", &Image::of([few, many]).build());
    let mut belay = node.launcher().flag("--root", node.dir.join("live")).start().await?;
    let id = belay.pull(&name).await?;
    // The removal of the pull's record is not synced. If it comes back, it expires like any stopped pull's.
    sh(format!("cd {dir}; cp disk cut; mount -o loop cut after; diff -r -x pulls live/images after/images")).await?;
    belay.kill().await?;
    let belay = node.launcher().flag("--root", node.dir.join("after")).start().await?;
    let listed: Vec<_> = belay.list_images().await?.into_iter().map(|image| image.id).collect();
    assert_eq!(listed, [id]);
    Ok(())
}
