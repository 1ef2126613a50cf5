# shellcheck shell=bash disable=SC2154
# The host's side of the virtual machine: its image, the directory that it shares with us, and booting it.

export BELAY_VM_SUITE=${BELAY_VM_SUITE:-trixie}
layout=${BELAY_VM_CGROUPS:-v2}
case $layout in
    v2) boot_flag= ;;
    hybrid) boot_flag="systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1" ;;
    *) die "BELAY_VM_CGROUPS takes v2 or hybrid" ;;
esac
# It takes AppArmor's place.
[[ -z ${BELAY_VM_SELINUX-} ]] || boot_flag+=" security=selinux enforcing=1"

architecture=${BELAY_VM_ARCH:-amd64}
case $architecture in
    amd64) emulator=(qemu-system-x86_64) console=ttyS0 triple= ;;
    arm64) emulator=(qemu-system-aarch64 -machine virt) console=ttyAMA0 ;;
    *) die "BELAY_VM_ARCH takes amd64 or arm64" ;;
esac

# Sets $image, and builds it if the recipe or its settings have changed.
need_image() {
    local cache=${XDG_CACHE_HOME:-$HOME/.cache}/belay recipe=(image job.service containers.cil) digest
    [[ $(uname -m) == x86_64 ]] || die "the virtual machine needs an x86-64 host"
    if [[ $architecture == arm64 ]]; then
        need qemu-system-aarch64=qemu-system-arm mmdebstrap cpio depmod=kmod mke2fs=e2fsprogs
        recipe=(image-arm64 init-arm64)
    else
        need qemu-system-x86_64=qemu-system-x86 debootstrap mke2fs=e2fsprogs
    fi
    digest=$(cd "$repo/hack/vm" && cat "${recipe[@]}" - <<<"$BELAY_VM_SUITE${BELAY_VM_SELINUX:+ selinux}" | sha256sum)
    image=$cache/vm-${digest:0:12}
    [[ ! -d $image ]] || return 0
    echo "Building $image" >&2
    mkdir -p "$cache"
    as_root flock "$cache/vm.lock" "$repo/hack/vm/${recipe[0]}" "$image" >"$cache/vm.log" 2>&1 ||
        die "failed: see $cache/vm.log"
}

# Sets $accelerator, and the $time_factor that goes with it.
choose_accelerator() {
    accelerator=(-accel tcg -cpu qemu64) time_factor=20
    if [[ $architecture == arm64 ]]; then
        accelerator=(-accel tcg -cpu cortex-a72)
    # Some nested hosts offer a /dev/kvm that opens and cannot run a stock kernel. They lack these flags.
    elif grep -qwE 'vmx|svm' /proc/cpuinfo &&
        qemu-system-x86_64 -accel kvm -nodefaults -display none -S -monitor stdio <<<quit &>/dev/null; then
        accelerator=(-accel kvm -cpu host) time_factor=2
    else
        # Otherwise the kernel falls back to the HPET, and each reading of the clock is a system call to a device.
        boot_flag+=" tsc=reliable"
        # The emulator translates a program anew for each address at which it is loaded.
        boot_flag+=" norandmaps"
    fi
    time_factor=${BELAY_TEST_TIME_FACTOR:-$time_factor}
    echo "Accelerator: ${accelerator[1]}. Time limits are stretched $time_factor times." >&2
}

# Sets $share, which the guest sees as /share, and $results inside it.
new_share() {
    share=$target/${triple:+$triple/}vm/$1
    results=$share/results
    rm -rf "$share"
    mkdir -p "$share/root" "$results"
    cp "$repo/hack/vm/guest" "$share/"
    ship "$repo/hack"
}

# ship PATH...: gives these the same paths in the guest, since test programs have them compiled in.
ship() { cp -rL --parents "$@" "$share/root"; }

# ship_tools NAME...: puts programs from our PATH on the guest's.
ship_tools() {
    local name
    for name; do
        have "$name" || die "this needs $name on PATH"
        install -D -t "$share/root/usr/local/bin" "$(command -v "$name")"
    done
}

# job COMMAND...: adds to what the guest runs. Each command runs even if an earlier one has failed.
job() {
    [[ -e $share/job ]] || printf 'cd %q\nexport BELAY_TEST_TIME_FACTOR=%q CARGO_TARGET_DIR=%q\n' \
        "$repo" "$time_factor" "$target" >"$share/job"
    echo "step ${*@Q}" >>"$share/job"
}

# boot [QEMU-ARGUMENT...]: starts the machine as process $qemu, and shows the job's output. Its root disk is a throwaway.
boot() {
    if [[ -d $share/root ]]; then
        mke2fs -q -t ext4 -O ^has_journal -d "$share/root" "$share/shipped" 2G >/dev/null
        rm -r "$share/root"
    fi
    rm -f "$results/status"
    : >"$results/output"
    setpriv --pdeathsig KILL "${emulator[@]}" "${accelerator[@]}" -smp "${BELAY_VM_CPUS:-2}" -m 3G \
        -nodefaults -display none -nic none -no-reboot -device virtio-rng-pci \
        -kernel "$image/kernel" -initrd "$image/initramfs" -serial "file:$results/console" \
        -append "root=/dev/vda rw console=$console quiet panic=-1 mitigations=off cryptomgr.notests $boot_flag" \
        -drive "file=${image//,/,,}/disk,format=raw,if=virtio,snapshot=on" \
        -drive "file=${share//,/,,}/shipped,format=raw,if=virtio,readonly=on" \
        -virtfs "local,path=${share//,/,,},mount_tag=share,security_model=none" "$@" &
    qemu=$!
    tail -n +1 -s 0.2 -f --pid "$qemu" "$results/output" &
    follower=$!
}

# Waits for the machine to power off, and fails unless the job has passed.
finish() {
    wait "$qemu" "$follower"
    [[ -s $results/status ]] || die "the machine stopped before the job ended: see $results/console"
    [[ $(<"$results/status") == 0 ]] || die "failed under ${accelerator[1]}: see $results"
    echo "Passed under ${accelerator[1]}. The output and the journal are in $results." >&2
}
