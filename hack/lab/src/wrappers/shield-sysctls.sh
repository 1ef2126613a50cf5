#!/usr/bin/env -S unshare --mount --propagation unchanged bash
# shellcheck shell=bash
# kubelet writes these sysctls at start, and they belong to the whole machine, so it is shown copies. Only its own /proc is
# covered: its volumes must still reach the runtime, and a covered /proc would break user-namespace containers.
set -e
mount --make-rprivate /proc
copies=$(mktemp -d /run/sysctls.XXXXXX)
for key in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$key" >"$copies/${key##*/}"
    mount --bind "$copies/${key##*/}" "/proc/sys/$key"
done
exec "$@"
