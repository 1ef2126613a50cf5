//! Certificates as people make them, and when TLS is used.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use belay_lab::certificates;
use belay_lab::daemon::belay_binary;
use belay_lab::prelude::*;
use belay_lab::registry::{Scheme, login};
use hyper_openssl::SslStream;
use hyper_util::rt::TokioIo;
use openssl::ssl::{Ssl, SslContext, SslFiletype, SslMethod, SslVerifyMode};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::{small, start};

/// Runs a recipe in the config directory of `shop.test`, whose name leads to loopback. `$SAN` names that host.
async fn make(node: &Node, recipe: &str) -> Result<PathBuf> {
    let dir = node.configure_registry("shop.test", "")?;
    let hosts = node.dir.join("hosts");
    if !hosts.exists() {
        fs::write(&hosts, "127.0.0.1 localhost shop.test\n")?;
        sh(format!("mount --bind {} /etc/hosts", hosts.display())).await?;
    }
    certificates::make(&dir, &format!("SAN=subjectAltName=DNS:shop.test\n{recipe}")).await?;
    Ok(dir)
}

/// Puts TLS in front of a registry with `server.crt`, and returns the port. Clients need a certificate from the
/// authority in `clients.crt`, if there is one.
async fn serve_tls(registry: &Registry, dir: &Path, port: u16) -> Result<u16> {
    let mut context = SslContext::builder(SslMethod::tls_server())?;
    context.set_security_level(0);
    context.set_certificate_chain_file(dir.join("server.crt"))?;
    context.set_private_key_file(dir.join("server.key"), SslFiletype::PEM)?;
    if dir.join("clients.crt").exists() {
        context.set_ca_file(dir.join("clients.crt"))?;
        context.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    }
    let context = context.build();
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    let port = listener.local_addr()?.port();
    let behind = registry.address.clone();
    let relay = |ssl: Ssl, client: TcpStream, behind: String| async move {
        let mut client = SslStream::new(ssl, TokioIo::new(client))?;
        Pin::new(&mut client).accept().await?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TcpStream::connect(behind).await?).await?;
        anyhow::Ok(())
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(Ssl::new(&context).expect("memory"), client, behind.clone()));
        }
    });
    Ok(port)
}

/// Pulls from a server whose certificate a recipe makes, with these keys in `hosts.toml`.
async fn pull_with(node: &Node, belay: &Cri, recipe: &str, keys: &str) -> Result<Result<String, tonic::Status>> {
    let registry = Registry::start(node).await?;
    registry.push("app", &small(&["a"]));
    let port = serve_tls(&registry, &make(node, recipe).await?, 0).await?;
    node.configure_registry("shop.test", format!("server = 'https://shop.test:{port}'\n{keys}"))?;
    Ok(belay.pull("shop.test/app").await)
}

#[test]
fn server_certificates_that_go_or_openssl_accept_are_accepted() {
    on_node(async |node| {
        let belay = node.launcher().env("SSL_CERT_FILE", "/absent").start().await?;
        let cases = [
            ("version 1, unverified", r#"issue server ca "$EC" ''"#, "skip_verify = true"),
            ("version 1, named by CN", r#"SUBJECT=/CN=shop.test issue server ca "$EC" ''"#, "ca = 'ca.crt'"),
            ("RSA 1024", "issue server ca rsa:1024 $SAN", "ca = 'ca.crt'"),
            ("P-521", "issue server ca 'ec -pkeyopt ec_paramgen_curve:P-521' $SAN", "ca = 'ca.crt'"),
            ("Ed25519", "issue server ca ed25519 $SAN", "ca = 'ca.crt'"),
            ("marked as an authority", r#"issue server ca "$EC" "$SAN\nbasicConstraints=CA:TRUE""#, "ca = 'ca.crt'"),
            ("a short wildcard", r#"issue server ca "$EC" 'subjectAltName=DNS:*.test'"#, "ca = 'ca.crt'"),
            ("the server's own as ca", r#"issue server ca "$EC" $SAN"#, "ca = 'server.crt'"),
            (
                "an intermediate as ca",
                r#"issue middle ca "$EC" basicConstraints=CA:TRUE; issue server middle "$EC" $SAN"#,
                "ca = 'middle.crt'",
            ),
            (
                "self-signed for signing certificates",
                "self_signed server -addext $SAN -addext keyUsage=keyCertSign",
                "ca = 'server.crt'",
            ),
            (
                "a bundle with comments, CRLF and a damaged entry",
                r#"issue server ca "$EC" $SAN; { echo '# ours'; sed 3d server.crt; cat ca.crt; } | sed 's/$/\r/' >all.pem"#,
                "ca = 'all.pem'",
            ),
        ];
        let mut refused = Vec::new();
        for (case, recipe, keys) in cases {
            refused.extend(pull_with(node, &belay, recipe, keys).await?.err().map(|why| format!("{case}: {why}")));
        }
        ensure!(refused.is_empty(), "{}", refused.join("\n"));
        Ok(())
    })
}

#[test]
fn a_bad_server_certificate_is_refused_in_plain_words() {
    on_node(async |node| {
        let belay = node.launcher().env("SSL_CERT_FILE", "/absent").start().await?;
        let cases = [
            (r#"self_signed other; issue server other "$EC" $SAN"#, "unable to get local issuer certificate"),
            (r#"issue server other "$EC" 'subjectAltName=DNS:*.test'"#, "unable to get local issuer certificate"),
            ("self_signed server -addext $SAN", "self-signed certificate"),
            (r#"issue server ca "$EC" $SAN -days -1"#, "expired"),
            (
                r#"SUBJECT=/CN=shop.test issue server ca "$EC" 'subjectAltName=DNS:*.shop.test'"#,
                "not valid for name shop.test",
            ),
            (r#"issue server ca "$EC" "$SAN\nextendedKeyUsage=clientAuth""#, "purpose"),
            (r#"issue server ca "$EC" $SAN -sha1"#, "too weak"),
            (r#"issue leaf ca "$EC" ''; issue server leaf "$EC" $SAN; cat leaf.crt >>server.crt"#, "invalid CA"),
        ];
        for (recipe, cause) in cases {
            pull_with(node, &belay, recipe, "ca = 'ca.crt'")
                .await?
                .refused(Code::Unavailable, &[cause])
                .context(recipe)?;
        }
        Ok(())
    })
}

#[test]
fn the_systems_authorities_are_read_afresh_from_files_of_any_name() {
    on_node(async |node| {
        let trusted = node.dir.join("trusted");
        let belay = node.launcher().env("SSL_CERT_DIR", format!("/absent:{}", trusted.display())).start().await?;
        let recipe = r#"issue server ca "$EC" $SAN"#;
        pull_with(node, &belay, recipe, "").await?.refused(Code::Unavailable, &["not trusted"])?;
        pull_with(node, &belay, &format!("install -D ca.crt {trusted:?}/ours"), "").await??;
        Ok(())
    })
}

/// A registry stands in for the API server, so a handshake that succeeds leads to an HTTP status.
#[test]
fn the_api_servers_certificate_is_checked_as_kubelet_checks_it() {
    const ANSWERED: &str = "for the pods of node \"a\": status ";
    on_node(async |node| {
        let registry = Registry::start(node).await?;
        let recipe = r#"self_signed other; issue middle ca "$EC" basicConstraints=CA:TRUE
            issue server middle "$EC" $SAN,IP:::ffff:127.0.0.1; cat middle.crt >>server.crt"#;
        let dir = make(node, recipe).await?;
        let port = serve_tls(&registry, &dir, 0).await?;
        let trusting = |name: &str| json!({"certificate-authority": dir.join(name)});
        let naming = |name: &str| json!({"certificate-authority": dir.join("ca.crt"), "tls-server-name": name});
        for (host, mut cluster, outcome) in [
            ("shop.test", trusting("ca.crt"), ANSWERED),
            ("shop.test", trusting("middle.crt"), ANSWERED),
            ("[::ffff:127.0.0.1]", trusting("ca.crt"), ANSWERED),
            ("127.0.0.1", naming("shop.test"), ANSWERED),
            ("localhost", json!({"insecure-skip-tls-verify": true}), ANSWERED),
            ("shop.test", trusting("other.crt"), "unable to get local issuer certificate"),
            ("shop.test", json!({}), "unable to get local issuer certificate"),
            ("shop.test", naming("other.test"), "hostname mismatch"),
            ("localhost", trusting("ca.crt"), "hostname mismatch"),
            ("127.0.0.1", trusting("ca.crt"), "IP address mismatch"),
        ] {
            cluster["server"] = format!("https://{host}:{port}").into();
            let kubeconfig = json!({
                "current-context": "lab",
                "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
                "clusters": [{"name": "lab", "cluster": cluster}],
            });
            fs::write("/run/lab.conf", kubeconfig.to_string())?;
            let doctor = format!("{:?} doctor --kubeconfig /run/lab.conf --node-name a || true", belay_binary());
            let report = sh(doctor).await?;
            ensure!(report.contains(outcome), "{cluster}: {report}");
        }
        Ok(())
    })
}

#[test]
fn client_certificates_of_any_recipe_are_offered_until_one_fits() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let recipe = r#"self_signed server; self_signed clients; self_signed stranger
            issue old clients rsa:1024 ''; openssl rsa -traditional -in old.key -out pkcs1.key
            cat old.key old.crt >both.pem; openssl pkey -in old.key -aes128 -passout pass:x -out locked.key"#;
        make(node, recipe).await?;
        let pull =
            async |client: &str| pull_with(node, &belay, "", &format!("skip_verify = true\nclient = {client}")).await;
        for client in ["[['old.crt', 'pkcs1.key']]", "'both.pem'", "[['stranger.crt', 'stranger.key'], 'both.pem']"] {
            pull(client).await?.context(client)?;
        }
        pull("[['old.crt', 'stranger.key']]").await?.refused(Code::InvalidArgument, &["old.crt"])?;
        pull("[['old.crt', 'locked.key']]").await?.refused(Code::InvalidArgument, &["locked.key", "unencrypted"])?;
        Ok(())
    })
}

#[test]
fn dockers_layout_counts_beside_an_empty_hosts_file_and_a_key_may_be_in_its_certificates_file() {
    on_node(async |node| {
        let (belay, registry) = start(node).await?;
        registry.push("app", &small(&["a"]));
        let recipe = r#"issue server ca "$EC" $SAN; cp ca.crt clients.crt; mkdir directory.crt
            issue me ca "$EC" basicConstraints=CA:FALSE; cat me.crt me.key >both.cert"#;
        serve_tls(&registry, &make(node, recipe).await?, 443).await?;
        belay.pull("shop.test/app").await?;
        Ok(())
    })
}

#[test]
fn an_http_host_with_a_tls_key_uses_tls_if_it_has_it() {
    on_node(async |node| {
        let (belay, secure) = start(node).await?;
        let plain = Registry::start_at(node, "127.0.0.1:80").await?;
        let other = Registry::start(node).await?;
        let (over_tls, in_clear) = (small(&["tls"]), small(&["plain"]));
        secure.push("app", &over_tls);
        plain.push("app", &in_clear);
        other.push("app", &in_clear);
        let pull = async |server: &str, keys: &str| {
            node.configure_registry("shop.test", format!("server = '{server}'\n{keys}"))?;
            belay.pull("shop.test/app").await.with_context(|| format!("{server} with {keys}"))
        };
        let dir = make(node, r#"issue server ca "$EC" $SAN"#).await?;
        for server in ["http://shop.test", &other.url()] {
            assert_eq!(pull(server, "skip_verify = true").await?, in_clear.id());
        }
        let port = serve_tls(&secure, &dir, 0).await?;
        serve_tls(&secure, &dir, 443).await?;
        for keys in ["skip_verify = true", "ca = 'ca.crt'"] {
            assert_eq!(pull(&format!("http://shop.test:{port}"), keys).await?, over_tls.id());
            assert_eq!(pull("http://shop.test", keys).await?, over_tls.id());
            assert_eq!(pull("http://shop.test:80", keys).await?, in_clear.id());
        }
        assert_eq!(pull("http://shop.test", "").await?, in_clear.id());
        // A bad certificate is no reason to go without TLS.
        node.configure_registry("shop.test", "server = 'http://shop.test'\nskip_verify = false")?;
        belay.pull("shop.test/app").await.refused(Code::Unavailable, &["not trusted"]).map(drop)
    })
}

#[test]
fn a_loopback_registry_needs_no_trusted_certificate_but_where_it_redirects_does() {
    on_node(async |node| {
        let ((belay, registry), storage) = (start(node).await?, Registry::start(node).await?);
        let dir = make(node, "self_signed server").await?;
        let port = serve_tls(&registry, &dir, 0).await?;
        registry.push("app", &small(&["a"]));
        for host in ["localhost", "127.0.0.1"] {
            belay.pull(&format!("{host}:{port}/app")).await?;
        }
        let elsewhere = format!("https://shop.test:{}", serve_tls(&storage, &dir, 0).await?);
        let _redirect = registry.on("", Fault::Redirect(elsewhere));
        belay.pull(&format!("localhost:{port}/app")).await.refused(Code::Unavailable, &["not trusted"]).map(drop)
    })
}

#[test]
fn a_login_follows_a_redirect_from_http_to_https_and_not_the_other_way() {
    on_node(async |node| {
        let secure = Registry::start(node).await?;
        let plain = Registry::start_at(node, "127.0.0.1:80").await?;
        let dir = make(node, r#"issue server ca "$EC" $SAN"#).await?;
        serve_tls(&secure, &dir, 443).await?;
        let belay = node.launcher().env("SSL_CERT_FILE", dir.join("ca.crt")).start().await?;
        secure.push("private/app", &small(&["a"]));
        node.configure_registry("shop.test", "server = 'http://shop.test'")?;
        let upgrade = plain.on("", Fault::Redirect("https://shop.test".into()));
        for scheme in [Scheme::Basic, Scheme::Bearer] {
            secure.ask_for_login(scheme);
            belay.pull_as("shop.test/private/app", Some(login())).await?;
        }
        drop(upgrade);

        node.configure_registry("shop.test", "server = 'https://shop.test'")?;
        belay.pull_as("shop.test/private/app", Some(login())).await.refused(Code::PermissionDenied, &["plain HTTP"])?;
        plain.ask_for_login(Scheme::Basic);
        let _downgrade = secure.on("", Fault::Redirect("http://shop.test".into()));
        belay.pull_as("shop.test/private/app", Some(login())).await.refused(Code::PermissionDenied, &["redirect"])?;
        assert!(plain.requests("").iter().all(|request| request.header("authorization").is_empty()));
        Ok(())
    })
}

#[test]
fn tls_goes_through_a_proxys_tunnel_with_the_proxys_login() {
    on_node(async |node| {
        let registry = Registry::start(node).await?;
        registry.push("app", &small(&["a"]));
        let port = serve_tls(&registry, &make(node, r#"issue server ca "$EC" $SAN"#).await?, 0).await?;
        node.configure_registry("shop.test", "ca = 'ca.crt'")?;
        let proxy = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://ada:secret@{}", proxy.local_addr()?);
        let tunnel = move |client: TcpStream| async move {
            let mut client = BufReader::new(client);
            let mut head = String::new();
            while client.read_line(&mut head).await? > 2 {}
            ensure!(head.starts_with("CONNECT shop.test:443 ") && head.contains("Basic YWRhOnNlY3JldA=="));
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            Ok(tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", port)).await?).await?)
        };
        tokio::spawn(async move {
            while let Ok((client, _)) = proxy.accept().await {
                tokio::spawn(tunnel(client));
            }
        });
        node.launcher().env("HTTPS_PROXY", url).start().await?.pull("shop.test/app").await?;
        assert!(registry.requests("").iter().all(|request| request.header("proxy-authorization").is_empty()));
        Ok(())
    })
}

#[test]
fn a_socks_proxy_carries_tls_and_plain_http() {
    on_node(async |node| {
        let registry = Registry::start(node).await?;
        registry.push("app", &small(&["a"]));
        let secure = serve_tls(&registry, &make(node, r#"issue server ca "$EC" $SAN"#).await?, 0).await?;
        let proxy = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("socks5://ada:secret@{}", proxy.local_addr()?);
        let tunnel = move |mut client: TcpStream, plain: String| async move {
            // The method, the login, and the destination as far as its port.
            let dialogue: [(&[u8], &[u8]); 3] =
                [(&[5, 1, 2], &[5, 2]), (b"\x01\x03ada\x06secret", &[1, 0]), (b"\x05\x01\0\x03\x09shop.test", &[])];
            for (expected, answer) in dialogue {
                let mut said = vec![0; expected.len()];
                client.read_exact(&mut said).await?;
                ensure!(said == expected);
                client.write_all(answer).await?;
            }
            let behind = if client.read_u16().await? == 80 { plain } else { format!("127.0.0.1:{secure}") };
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
            Ok(tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(behind).await?).await?)
        };
        let plain = registry.address.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = proxy.accept().await {
                tokio::spawn(tunnel(client, plain.clone()));
            }
        });
        let belay = node.launcher().env("HTTPS_PROXY", &url).env("HTTP_PROXY", &url).start().await?;
        for hosts in ["ca = 'ca.crt'", "server = 'http://shop.test'"] {
            node.configure_registry("shop.test", hosts)?;
            belay.pull("shop.test/app").await.context(hosts)?;
        }
        Ok(())
    })
}
