#!/bin/bash
# Debian's runsc takes a network namespace that has net.core.rmem_default for the host's, and refuses to start a pod in
# it. Recent kernels show that sysctl in every namespace, so it is hidden from `runsc start`.
[[ " $* " == *" start "* ]] || exec runsc "$@"
# shellcheck disable=SC2016
exec unshare --mount --propagation slave sh -ec '
    mount -t tmpfs tmpfs /mnt
    for part in fs kernel vm; do mount --bind -o X-mount.mkdir "/proc/sys/$part" "/mnt/$part"; done
    mount --move /mnt /proc/sys
    exec runsc "$@"' - "$@"
