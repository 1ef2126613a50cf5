# shellcheck shell=bash disable=SC2154
# The start of every wrapper. The rig puts $real and $gates above it, and the rest of the wrapper below.

# gate POINT SUBJECT DETAIL...: tells the test, waits for its answer, and runs that as shell.
gate() {
    local connection answer IFS=$'\t'
    local details=("$$" "${@:3}")
    exec {connection}<>"$gates"
    printf '%s %s\t%s\n' "$1" "$2" "${details[*]//[$'\t\r\n']/ }" >&"$connection"
    IFS='' read -r -d '' answer <&"$connection"
    exec {connection}>&-
    IFS=$' \t\n'
    eval "$answer"
}

