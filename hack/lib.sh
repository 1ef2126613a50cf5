# shellcheck shell=bash
# What the scripts in hack/ share. Source it; it sets $repo and $target.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=${CARGO_TARGET_DIR:-$repo/target}
PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# have COMMAND-OR-PATH[,ALTERNATIVE]...
have() {
    local choice
    for choice in ${1//,/ }; do
        if [[ $choice == /* && -e $choice ]] || command -v "$choice" >/dev/null; then return 0; fi
    done
    return 1
}

# need WHAT[=PACKAGE]...: installs the Debian package of each command or absolute path that is missing.
need() {
    local want packages=()
    for want; do have "${want%=*}" || packages+=("${want#*=}"); done
    ((${#packages[@]})) || return 0
    have apt-get || die "please install what Debian calls: ${packages[*]}"
    echo "Installing ${packages[*]}" >&2
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    as_root "${apt[@]}" update >&2 || echo "Going on with the package lists at hand" >&2
    as_root "${apt[@]}" install --yes --no-install-recommends "${packages[@]}" >/dev/null ||
        die "could not install ${packages[*]}"
}

# need_server PROGRAM: unpacks the Debian package of that name into target/tools. Installing it would leave a service
# listening on the host.
need_server() {
    local prefix=$target/tools/servers
    PATH=$PATH:$prefix/usr/bin:$prefix/usr/sbin
    ! have "$1" || return 0
    have apt-get || die "please install $1"
    echo "Unpacking $1" >&2
    as_root apt-get -qq update >&2 || echo "Going on with the package lists at hand" >&2
    mkdir -p "$prefix"
    (cd "$prefix" && apt-get -qq download "$1" >&2 && dpkg-deb --extract "$1"_*.deb . && rm "$1"_*.deb) ||
        die "could not fetch $1"
    have "$1" || die "please install $1"
}

# need_conda NAME SPEC...: keeps conda-forge packages in target/tools/NAME, and puts their programs first on PATH.
need_conda() {
    local prefix=$target/tools/$1
    shift
    if [[ $(cat "$prefix/.specs" 2>/dev/null) != "$*" ]]; then
        have micromamba || die "please install micromamba, which fetches these from conda-forge: $*"
        echo "Installing $*" >&2
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$@" >&2 || die "could not install $*"
        echo "$*" >"$prefix/.specs"
    fi
    PATH=$prefix/bin:$PATH
}

# A C compiler, OpenSSL's headers, and a Rust as new as Cargo.toml asks for.
need_toolchain() {
    local wanted found
    need cc=build-essential pkg-config
    pkg-config --exists openssl || need /usr/include/openssl/ssl.h=libssl-dev
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
    found=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
    if printf '%s\n' "$wanted" "${found:-0}" | sort --version-sort --check=quiet; then return; fi
    if have rustup; then
        rustup toolchain install "$wanted" --profile minimal --component clippy,rustfmt >&2
        export RUSTUP_TOOLCHAIN=$wanted
    elif have micromamba; then
        need_conda rust "rust>=$wanted"
    else
        die "please install Rust $wanted or newer, for example with rustup"
    fi
}

# Has cargo build for arm64, with Debian's cross toolchain, and sets $triple to the directory in target/ for that.
need_arm64_toolchain() {
    need_toolchain
    triple=aarch64-unknown-linux-gnu
    have /usr/lib/aarch64-linux-gnu/libssl.so || as_root dpkg --add-architecture arm64
    need aarch64-linux-gnu-gcc=gcc-aarch64-linux-gnu /usr/aarch64-linux-gnu/lib/libc.a=libc6-dev-arm64-cross \
        /usr/lib/aarch64-linux-gnu/libssl.so=libssl-dev:arm64 aarch64-linux-gnu-pkg-config=pkgconf:arm64
    [[ -d $(rustc --print target-libdir --target "$triple") ]] || rustup target add "$triple" >&2 ||
        die "please install Rust's standard library for $triple"
    export CARGO_BUILD_TARGET=$triple CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export PKG_CONFIG_aarch64_unknown_linux_gnu=aarch64-linux-gnu-pkg-config
}

# What hack/in-node, and a pod on a bridge network, need of the host.
need_node() {
    need ip=iproute2 iptables setpriv=util-linux crun,runc=crun \
        /usr/lib/cni/bridge,/opt/cni/bin/bridge=containernetworking-plugins
}

# What critest's stand-in images are made of.
need_critest() {
    need busybox pgrep=procps ipcs=util-linux
    need_server nginx
}

# etcd, the control plane, kubeadm, kubectl, and kubelet unless one is on PATH. They fill 650 MB, so all checkouts share them.
need_kubernetes() {
    local kubelet
    need openssl busybox
    kubelet=$(command -v kubelet) || true
    target=${XDG_CACHE_HOME:-$HOME/.cache}/belay need_conda kubernetes etcd kubernetes-{client,node,server}=1.34
    if [[ $kubelet ]]; then
        mkdir -p "$target/tools/kubelet"
        ln -sf "$(readlink -f "$kubelet")" "$target/tools/kubelet/kubelet"
        PATH=$target/tools/kubelet:$PATH
    fi
}

# Puts a debug build of each released format on PATH, as belay-format-N, if this clone has its commit.
need_releases() {
    local format commit out=$target/tools/releases
    # Cargo would mistake the release's packages for today's, unless their profiles differ.
    local apart=(--config=profile.dev.package.{belay,belay-lab}.codegen-units=255)
    PATH=$PATH:$out
    while read -r format commit; do
        if have "belay-format-$format" || ! git -C "$repo" cat-file -e "$commit" 2>/dev/null; then continue; fi
        echo "Building the release $commit" >&2
        mkdir -p "$out/$commit/source"
        git -C "$repo" archive "$commit" | tar -x -C "$out/$commit/source"
        # With a test among the targets, most dependencies get the same features as for our tests, and are compiled once.
        (cd "$out/$commit/source" && cargo build --locked --workspace --bins --test critest --target-dir "$target" "${apart[@]}")
        mv "$target"/debug/belay{,-monitor} "$out/$commit/"
        ln -s "$commit/belay" "$out/belay-format-$format"
    done <"$repo/tests/compat/releases.txt"
}

# Release builds of belay, unless $BELAY_BIN names one, and of lab, with what it takes to compare runtimes.
need_comparison() {
    need_toolchain
    need_node
    need busybox
    # containerd 2 needs a newer crun than Debian 12 has. conda-forge's cannot run on cgroup v2.
    if [[ ! -e /sys/fs/cgroup/cgroup.controllers ]]; then
        target=${XDG_CACHE_HOME:-$HOME/.cache}/belay need_conda crun crun=1.27
    fi
    need crun
    (cd "$repo" && cargo build --release --workspace ${BELAY_BIN:+--bin lab})
}
