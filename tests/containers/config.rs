//! Command, environment, working directory, stdio and the pod's own files.

use belay_lab::prelude::*;
use belay_lab::request::owned;

use crate::rig::{Rig, idle, script};

with_each_runtime!(
    command_and_args_replace_the_images_entrypoint_and_cmd,
    the_environment_and_working_directory_override_the_images,
    stdin_and_a_terminal_are_there_only_when_asked_for,
    the_pods_name_dns_and_shared_memory_reach_each_container,
    each_container_writes_to_a_layer_of_its_own,
);

async fn command_and_args_replace_the_images_entrypoint_and_cmd(rig: &mut Rig<'_>) -> Result<()> {
    let image = Image::busybox()?.set("Entrypoint", json!(["echo", "entry"])).set("Cmd", json!(["cmd"]));
    let image = rig.install("app", &image).await?;
    let pod = rig.pod().await?;
    let cases: [(&[&str], &[&str], &str); 4] = [
        (&[], &[], "entry cmd"),
        (&[], &["$HOME \"ü\"", "--help"], "entry $HOME \"ü\" --help"),
        (&["echo", "own"], &[], "own"),
        (&["echo", "own"], &["arg"], "own arg"),
    ];
    for (command, args, expected) in cases {
        let config = container("app", &image).command(command).with(|config| config.args = owned(args));
        assert_eq!(pod.output(&config).await?, expected);
    }
    Ok(())
}

async fn the_environment_and_working_directory_override_the_images(rig: &mut Rig<'_>) -> Result<()> {
    let image = Image::busybox()?.set("Env", json!(["A=image", "B=image"])).set("WorkingDir", "/var/www");
    // Next.js binds to the address that its image gives here.
    let server = rig.install("server", &Image::busybox()?.set("Env", json!(["HOSTNAME=0.0.0.0"]))).await?;
    let image = rig.install("app", &image).await?;
    let pod = rig.pod_of(pod("web")).await?;
    let config = container("app", &image).shell(r#"pwd; echo "$A|$B|$C|${D-unset}|$HOME|$HOSTNAME""#);
    assert_eq!(pod.output(&config).await?, "/var/www\nimage|image||unset|/root|web");
    let config = config.env("B", "first").env("B", "a=b").env("C", "two\nlines $A ü").env("D", "");
    let config = config.with(|config| config.working_dir = "/made/on demand".into());
    assert_eq!(pod.output(&config).await?, "/made/on demand\nimage|a=b|two\nlines $A ü||/root|web");
    let listing = pod.output(&container("app", &image).command(&["env"]).env("B", "own")).await?;
    assert_eq!(listing.lines().filter(|line| line.starts_with("B=")).collect::<Vec<_>>(), ["B=own"]);
    assert_eq!(pod.output(&container("server", &server).shell("echo $HOSTNAME")).await?, "0.0.0.0");
    Ok(())
}

async fn stdin_and_a_terminal_are_there_only_when_asked_for(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let probe = script("if [ -t 1 ]; then echo terminal; else readlink /proc/self/fd/0 | cut -d: -f1; fi");
    assert_eq!(pod.output(&probe).await?, "/dev/null");
    assert_eq!(pod.output(&probe.clone().with(|config| config.stdin = true)).await?, "pipe");
    assert_eq!(pod.output(&probe.with(|config| config.tty = true)).await?.trim_end(), "terminal");
    let reader = script("if timeout 1 cat; then echo closed; else echo open; fi 2>/dev/null");
    assert!(pod.output(&reader.with(|config| config.stdin = true)).await?.ends_with("open"));
    Ok(())
}

async fn the_pods_name_dns_and_shared_memory_reach_each_container(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod_of(pod("web").dns(&["10.0.0.10"], &["shop.svc"], &["ndots:5"])).await?;
    pod.output(&script("echo note > /dev/shm/note")).await?;
    let seen = pod.output(&script("hostname; cat /etc/hostname /dev/shm/note; sort /etc/resolv.conf")).await?;
    assert_eq!(seen, "web\nweb\nnote\nnameserver 10.0.0.10\noptions ndots:5\nsearch shop.svc");
    assert!(pod.output(&script("ip address show eth0")).await?.contains(&format!("inet {}/", rig.ip(&pod.id).await?)));
    Ok(())
}

async fn each_container_writes_to_a_layer_of_its_own(rig: &mut Rig<'_>) -> Result<()> {
    let pod = rig.pod().await?;
    let writer = pod.launch(&idle("writer")).await?;
    rig.shell_in(&writer, "echo changed > /etc/group; rm /bin/ls; touch /new").await?;
    let seen = pod.output(&script("test ! -e /new; ls -d /bin/ls; head -1 /etc/group; stat -c '%u %a' /")).await?;
    assert_eq!(seen, "/bin/ls\nroot:x:0:\n0 755");
    Ok(())
}
