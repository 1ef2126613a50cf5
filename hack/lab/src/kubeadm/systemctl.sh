#!/bin/bash
# Stands in for systemctl on a machine of hack/cluster, for kubeadm and for the manual's commands.
# A service is the script /usr/local/lib/services/NAME, and is started again whenever it ends.
set -euo pipefail
services=/usr/local/lib/services

is_active() { [[ -e /run/$1.active ]]; }

supervise() {
    while is_active "$1"; do
        bash "$services/$1" &
        echo "$!" >"/run/$1.pid"
        is_active "$1" || kill "$!"
        wait "$!" || true
        rm "/run/$1.pid"
        ! is_active "$1" || sleep 1
    done
}

start() {
    ! is_active "$1" || return 0
    touch "/run/$1.active"
    setsid flock --close "/run/$1.lock" "$0" supervise "$1" </dev/null &>>"$MACHINE_LOGS-$1.log" &
}

stop() {
    rm -f "/run/$1.active"
    [[ ! -e /run/$1.pid ]] || kill "$(<"/run/$1.pid")" || true
    flock "/run/$1.lock" true
}

verb=$1 name=${!#}
name=${name%.service}
case $verb in
    daemon-reload) exit ;;
    default)
        for file in "$services"/*.enabled; do [[ ! -e $file ]] || start "$(basename "$file" .enabled)"; done
        exit
        ;;
esac
[[ -e $services/$name ]] || { echo "Unit $name.service could not be found." && exit 4; }
case $verb in
    start | stop | supervise) "$verb" "$name" ;;
    restart) stop "$name" && start "$name" ;;
    status | is-active) is_active "$name" && echo active ;;
    is-enabled) [[ -e $services/$name.enabled ]] ;;
    enable) touch "$services/$name.enabled" && if [[ $2 == --now ]]; then start "$name"; fi ;;
    disable) rm -f "$services/$name.enabled" && if [[ $2 == --now ]]; then stop "$name"; fi ;;
    *) echo "this stand-in has no verb $verb" >&2 && exit 1 ;;
esac
