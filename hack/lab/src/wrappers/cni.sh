# shellcheck shell=bash disable=SC2154,SC2317
# A CNI plugin with gates. An answer may use or change $config, $output and $status, and may call `fail` and `plugin`.

IFS='' read -r -d '' config

point() {
    gate "$CNI_COMMAND:$1" "$CNI_CONTAINERID" "${0##*/}" "$CNI_NETNS" "$CNI_ARGS" "$status" "$config"
}

fail() {
    printf '{"code": 999, "msg": "%s"}' "${1:-fault injected}"
    exit 1
}

plugin() {
    output=$("$real" <<<"$config")
    status=$?
}

trap 'status=$?; point exit' EXIT
point before
plugin
point after
printf '%s' "$output"
exit "$status"
