# shellcheck shell=bash disable=SC2154,SC2317
# An OCI runtime with gates. An answer may call `fail`.

fail() {
    echo "${1:-fault injected}" >&2
    exit 1
}

for word; do
    if [[ -z $verb && $word =~ ^(create|start|run|exec|update|kill|delete|state)$ ]]; then verb=$word; fi
    if [[ -z $id && $word =~ ^[0-9a-f]{64}$ ]]; then id=$word; fi
done
[[ $verb ]] || exec "$real" "$@"

gate "$verb:before" "$id" "$*"
"$real" "$@"
status=$?
gate "$verb:after" "$id" "$*" "$status"
exit "$status"
