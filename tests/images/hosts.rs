//! hosts.toml, TLS and proxies.

use std::fs;

use belay_lab::prelude::*;
use belay_lab::registry::{Distribution, Reply, Scheme, Security, login};

use crate::{nothing_left, remove_all, small, start};

#[test]
fn mirrors_are_tried_in_the_files_order_and_then_the_registry() {
    on_node(async |node| {
        let (belay, origin) = start(node).await?;
        // Their names sort the other way round.
        let first = Registry::start_at(node, "127.0.0.1:5002").await?;
        let second = Registry::start_at(node, "127.0.0.1:5001").await?;
        let mirrors =
            ["http://127.0.0.1:5003".into(), first.url(), second.url()].map(|url| format!("[host.'{url}']\n"));
        node.configure_registry("shop.test", format!("server = '{}'\n{}", origin.url(), mirrors.concat()))?;

        let hosts = ["127.0.0.1:5003", "refused", &first.address, &second.address, &origin.address];
        belay.pull("shop.test/app").await.refused(Code::NotFound, &hosts)?;
        for registry in [&origin, &second, &first] {
            let image = small(&[&registry.address]);
            registry.push("app", &image);
            assert_eq!(belay.pull("shop.test/app").await?, image.id());
        }
        let requests = [first.requests(""), origin.requests("")].concat();
        assert!(requests.iter().all(|request| request.target.ends_with("?ns=shop.test")));
        Ok(())
    })
}

#[test]
fn a_pull_only_mirror_resolves_no_tag_and_its_damaged_blob_is_fetched_elsewhere() {
    on_node(async |node| {
        let ((belay, origin), mirror) = (start(node).await?, Registry::start(node).await?);
        let hosts = format!("server = '{}'\n[host.'{}']\ncapabilities = ['pull']", origin.url(), mirror.url());
        node.configure_registry("_default", hosts)?;
        let image = small(&["a", "b"]);
        origin.push("app", &image);
        mirror.push("app", &image);
        let damaged = &image.layers[1];
        let _damage = mirror.on(&damaged.digest, Fault::Reply(Reply::new(200, vec![1; damaged.bytes.len()])));
        belay.pull("shop.test/app").await?;
        assert!(mirror.requests("/manifests/").is_empty());
        assert_eq!((origin.requests("/blobs/").len(), origin.requests(&damaged.digest).len()), (1, 1));
        remove_all(&belay).await
    })
}

#[test]
fn a_mirrors_answer_outranks_a_host_that_cannot_be_reached() {
    on_node(async |node| {
        let (belay, mirror) = start(node).await?;
        node.configure_registry("shop.test", format!("server = 'http://127.0.0.1:5003'\n[host.'{}']", mirror.url()))?;
        let refusal = belay.pull("shop.test/absent").await.refused(Code::NotFound, &["404", "Connection refused"])?;
        assert!(!refusal.message().contains("(Connect)"), "{refusal}");
        mirror.push("tall", &Image::of(vec![Layer::default(); 501]).build());
        belay.pull("shop.test/tall").await.refused(Code::InvalidArgument, &["limit of", "Connection refused"])?;
        mirror.push("junk", &Image::of([Layer::raw(vec![b'x'; 4096])]).build());
        belay.pull("shop.test/junk").await.refused(Code::InvalidArgument, &["not a tar archive"])?;
        for (status, code) in [(403, Code::PermissionDenied), (402, Code::FailedPrecondition)] {
            let _refusal = mirror.on("", Fault::Reply(Reply::error(status, "no")));
            belay.pull("shop.test/app").await.refused(code, &["Connection refused"])?;
        }
        Ok(())
    })
}

#[test]
fn keys_mean_what_they_mean_to_containerd() {
    on_node(async |node| {
        let ((belay, registry), mirror) = (start(node).await?, Registry::start(node).await?);
        let (image, other) = (small(&["a"]), small(&["b"]));
        let name = registry.push("app", &image);
        mirror.push("app", &other);
        let url = registry.url();
        let address = &registry.address;
        let cases = [
            ("capabilities = ['push']\noverride_path = true".to_owned(), &image),
            (format!("Server = '{}'", mirror.url()), &other),
            (format!("[Host.'{}']\nCapabilities = ['pull']\nDial_Timeout = '0'", mirror.url()), &image),
            (format!("[host.'{}']\ncapabilities = ['resolve']\ndial_timeout = ''", mirror.url()), &image),
            (format!("[host.'{}']\ncapabilities = ['pull']\ndial_timeout = '+.5m'", mirror.url()), &image),
            (format!("[host.'{}']\nserver = '{url}'\ndial_timeout = '900000µs'", mirror.url()), &other),
            (format!("server = 'http://ada:s3cret@{address}//v2/?x'\nheader.host = 'other.test'"), &image),
        ];
        let mut wrong = Vec::new();
        for (file, expected) in cases {
            node.configure_registry(address, &file)?;
            let outcome = belay.pull(&name).await;
            if outcome.as_deref().ok() != Some(expected.id()) {
                wrong.push(format!("{file:?}: {outcome:?}"));
            }
        }
        ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
        assert!(registry.requests("").iter().all(|one| one.header("host") == address && !one.target.contains('?')));
        assert!(belay.log().contains("ignoring the login") && !belay.log().contains("s3cret"));
        Ok(())
    })
}

#[test]
fn a_default_port_in_a_name_does_not_make_the_registry_a_mirror() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let registry = Registry::start_at(node, "127.0.0.1:80").await?;
        registry.ask_for_login(Scheme::Basic);
        let name = registry.push("private/app", &small(&["a"]));
        belay.pull_as(&name, Some(login())).await?;
        node.configure_registry(&registry.address, "server = 'http://127.0.0.1:5003'\n[host.'http://127.0.0.1']")?;
        belay.pull_as(&name, Some(login())).await?;
        assert!(registry.requests("ns=").is_empty());
        Ok(())
    })
}

#[test]
fn a_broken_hosts_file_is_reported_by_line_without_its_secrets() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        let name = registry.push("app", &small(&["a"]));
        for broken in ["\nheader.authorization = 'Basic s3cret", "\nheader = 'Basic s3cret'"] {
            node.configure_registry(&registry.address, broken)?;
            let refusal = belay.pull(&name).await.refused(Code::InvalidArgument, &["hosts.toml", "line 2"])?;
            assert!(!refusal.message().contains("s3cret"), "{refusal}");
        }
        assert!(registry.requests("").is_empty());
        node.configure_registry(&registry.address, "skip_verfy = true")?;
        belay.pull(&name).await?;
        assert!(belay.log().contains("unknown key skip_verfy"));
        Ok(())
    })
}

#[test]
fn only_a_loopback_registry_may_be_plain_without_saying_so() {
    on_node(async |node| {
        sh("ip address add 192.0.2.1/32 dev lo").await?;
        let ((belay, local), remote) = (start(node).await?, Registry::start_at(node, "192.0.2.1:0").await?);
        let [local_name, remote_name] = [&local, &remote].map(|registry| registry.push("app", &small(&["a"])));
        belay.pull(&remote_name).await?;
        fs::remove_dir_all(node.registry_config_dir())?;
        belay.pull(&local_name).await?;
        belay.pull(&remote_name).await.refused(Code::Unavailable, &[&remote.address]).map(drop)
    })
}

#[test]
fn a_private_authority_is_trusted_only_when_named_and_needs_no_system_bundle() {
    on_node(async |node| {
        sh("rm -rf /etc/ssl/certs").await?;
        let belay = node.launcher().env("SSL_CERT_FILE", "/absent").start().await?;
        for security in [Security::Tls, Security::SelfSigned] {
            let registry = Distribution::start(node, security).await?;
            let name = registry.push("app", &small(&["a"])).await?;
            belay.pull(&name).await?;
            let dir = node.configure_registry(&registry.address, format!("server = '{}'", registry.url))?;
            belay.pull(&name).await.refused(Code::Unavailable, &["certificate"])?;

            let misnamed = registry.url.replace("127.0.0.1", "localhost");
            node.configure_registry(&registry.address, format!("server = '{misnamed}'\nca = 'ca.crt'"))?;
            belay.pull(&name).await.failed(&["ca.crt", "No such file"])?;
            fs::copy(registry.dir.join("ca.crt"), dir.join("ca.crt"))?;
            belay.pull(&name).await.failed(&["not valid for name"])?;
            node.configure_registry(&registry.address, format!("server = '{misnamed}'\nskip_verify = true"))?;
            belay.pull(&name).await?;
        }
        Ok(())
    })
}

#[test]
fn the_systems_authorities_are_trusted_and_a_client_certificate_is_shown() {
    on_node(async |node| {
        let registry = Distribution::start(node, Security::ClientCertificate).await?;
        let belay = node.launcher().env("SSL_CERT_FILE", registry.dir.join("ca.crt")).start().await?;
        let name = registry.push("app", &small(&["a"])).await?;
        let server = format!("server = '{}'", registry.url);
        node.configure_registry(&registry.address, &server)?;
        belay.pull(&name).await.refused(Code::Unavailable, &[&registry.address])?;
        nothing_left(&belay).await?;
        let identity = ["client.cert", "client.key"].map(|file| registry.dir.join(file));
        node.configure_registry(&registry.address, format!("{server}\nclient = {}", json!([identity])))?;
        belay.pull(&name).await?;
        Ok(())
    })
}

#[test]
fn the_proxy_variables_are_honoured_except_for_loopback() {
    on_node(async |node| {
        sh("ip address add 192.0.2.1/32 dev lo").await?;
        let (proxy, local) = (Registry::start(node).await?, Registry::start(node).await?);
        let exempt = Registry::start_at(node, "192.0.2.1:0").await?;
        let launcher = node.launcher().env("HTTP_PROXY", proxy.url()).env("HTTPS_PROXY", proxy.url());
        let belay = launcher.env("NO_PROXY", "192.0.2.0/24").start().await?;
        for direct in [&local, &exempt] {
            belay.pull(&direct.push("app", &small(&["a"]))).await?;
        }
        assert!(proxy.requests("").is_empty());

        proxy.push("app", &small(&["b"]));
        node.configure_registry("plain.test", "server = 'http://plain.test'")?;
        belay.pull("plain.test/app").await?;
        assert_eq!(proxy.requests("http://plain.test/v2/app/manifests/latest").len(), 1);
        belay.pull("secure.test/app").await.refused(Code::Unavailable, &["through the proxy 127.0.0.1:", "tunnel"])?;
        assert_eq!(proxy.requests("CONNECT secure.test:443").len(), 1);
        belay.pull("plain.test/absent").await.refused(Code::NotFound, &["through the proxy"]).map(drop)
    })
}

#[test]
fn no_proxy_takes_ports_and_wildcards_and_all_proxy_is_ignored_as_in_go() {
    on_node(async |node| {
        sh("ip address add 192.0.2.1/32 dev lo; echo 192.0.2.1 a.corp.test host >>/etc/hosts").await?;
        let (proxy, direct) = (Registry::start(node).await?, Registry::start_at(node, "192.0.2.1:5000").await?);
        direct.push("app", &small(&["a"]));
        let cases =
            [("*.corp.test", "a.corp.test"), ("host:5000", "host"), ("192.0.2.1:5000", "192.0.2.1"), ("", "host")];
        for (exempt, host) in cases {
            let variable = if exempt.is_empty() { "ALL_PROXY" } else { "HTTP_PROXY" };
            let mut belay = node.launcher().env(variable, proxy.url()).env("NO_PROXY", exempt).start().await?;
            node.configure_registry("shop.test", format!("server = 'http://{host}:5000'"))?;
            belay.pull("shop.test/app").await.context(exempt)?;
            belay.terminate().await?;
        }
        assert!(proxy.requests("").is_empty());
        Ok(())
    })
}

#[test]
fn of_several_config_directories_the_first_that_has_the_registry_counts() {
    on_node(async |node| {
        let (first, second) = (Registry::start(node).await?, Registry::start(node).await?);
        for (dir, name, registry) in [("a", "one.test", &first), ("b", "one.test", &second), ("b", "two.test", &second)]
        {
            registry.push("app", &small(&["a"]));
            sh(format!(
                "mkdir -p /run/{dir}/{name}; echo 'server = \"{}\"' >/run/{dir}/{name}/hosts.toml",
                registry.url()
            ))
            .await?;
        }
        let belay = node.launcher().flag("--registry-config-dir", "/run/a:/run/b").start().await?;
        belay.pull("one.test/app").await?;
        assert!(!first.requests("").is_empty() && second.requests("").is_empty());
        belay.pull("two.test/app").await?;
        Ok(())
    })
}
