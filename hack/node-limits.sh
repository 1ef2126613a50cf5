# shellcheck shell=bash
# Keeps throwaway nodes from using up their machine. hack/in-node sources this.
#
# Three quarters of the machine's memory and process ids are divided into slots. A node waits for one slot, or for all
# of them, and is capped at what it holds.

slot_count=4

# take_slots COUNT: sets $slots to the descriptors that hold them. They are free again once those are closed.
take_slots() {
    local queue slot number directory=/run/lock/belay-nodes taken=()
    mkdir -p "$directory"
    # One node gathers slots at a time. Otherwise two could each hold a part of what they need, for ever.
    exec {queue}>"$directory/queue"
    flock "$queue"
    slots=()
    for ((number = 0; ${#slots[@]} < $1; number = (number + 1) % slot_count)); do
        [[ -z ${taken[number]-} ]] || continue
        exec {slot}>"$directory/$number"
        if flock --timeout 0.02 "$slot"; then slots+=("$slot") taken[number]=yes; else exec {slot}>&-; fi
    done
    exec {queue}>&-
}

close_slots() {
    local slot
    for slot in "${slots[@]}"; do exec {slot}>&-; done
}

# Sets $max_bytes, $max_pids and $max_cpu_percent for the slots that are held.
choose_limits() {
    local kib pids threads quarters=$((3 * ${#slots[@]}))
    read -r _ kib _ </proc/meminfo
    pids=$(</proc/sys/kernel/pid_max) threads=$(</proc/sys/kernel/threads-max)
    max_bytes=$((kib * 1024 * quarters / (4 * slot_count)))
    max_pids=$(((pids < threads ? pids : threads) * quarters / (4 * slot_count)))
    max_cpu_percent=$(($(nproc) * ${BELAY_NODE_CPU_PERCENT:-90}))
}

# cap CGROUP: writes the limits that this directory has files for, and fails if it has none.
cap() {
    local limit status=1 quota=$((max_cpu_percent * 1000))
    for limit in {memory.limit_in_bytes,memory.memsw.limit_in_bytes,memory.max}="$max_bytes" pids.max="$max_pids" \
        {cpu.cfs_quota_us,cpu.max}="$quota"; do
        [[ -e $1/${limit%=*} ]] || continue
        status=0
        # Cgroup v1 refuses a quota above that of an ancestor, which then is the cap.
        echo "${limit#*=}" 2>/dev/null >"$1/${limit%=*}" || [[ $limit == cpu.cfs_quota_us=* ]] ||
            fail 1 "could not write $1/${limit%=*}"
    done
    return "$status"
}
