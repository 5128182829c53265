# shellcheck shell=bash
# For scripts that need a kernel of their own: boots Debian's in QEMU, with this machine's files as its root and no
# network, and runs the script again in there. The script sets `modules` and `checks`, defines `prepare_guest` and a
# function check_NAME for each check "NAME ARGUMENT...", and ends with `main "$@"`. TEST_SEED gives
# the checks their `seed`.
declare -a modules checks
verdict="Every check has passed."
seed=${TEST_SEED:-1}

boot() {
    local version module
    version=$(basename "$kernel"/lib/modules/*)
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    mkdir -p "$folder"/initrd/{bin,host}
    cp "$(command -v busybox)" "$folder/initrd/bin"
    {
        echo '#!/bin/busybox sh'
        modprobe --dirname "$kernel" --set-version "$version" --all --show-depends virtio_pci 9pnet_virtio 9p \
            "${modules[@]}" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
            cp "$module" "$folder/initrd"
            echo "busybox insmod /${module##*/}"
        done
        echo 'busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host'
        printf 'TEST_SEED=%q busybox chroot /host %q --guest %q %q %q\n' \
            "$seed" "$(realpath "$0")" "$kernel" "$build" "$pattern"
        echo 'busybox poweroff -n -f'
    } >"$folder/initrd/init"
    chmod +x "$folder/initrd/init"
    (cd "$folder/initrd" && find . | busybox cpio -o -H newc 2>/dev/null) >"$folder/initrd.cpio"

    timeout --foreground 1800 qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot -m 3G -smp 2 \
        -kernel "$kernel/boot/vmlinuz-$version" -initrd "$folder/initrd.cpio" \
        -append 'console=ttyS0 loglevel=1 panic=-1 mitigations=off' \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
        tee "$folder/console"
    grep -qF "$verdict" "$folder/console" # QEMU's status is not the guest's
}

# ---- In the guest ----

prepare_system() {
    hostname guest
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run
    mount -t proc none /proc
    mount -t sysfs none /sys
    mount -t devtmpfs none /dev
    mount -t tmpfs none /run
    ln -s /proc/self/fd /dev/fd
    mkdir /dev/shm
    ip link set lo up
}

job() {
    timeout 200 "$build/bin/tutti" run -n "$@" >/run/log 2>&1
}

run_checks() {
    local check words status failed=1 ran=0
    for check in "${checks[@]}"; do
        [[ $check =~ $pattern ]] || continue
        ((ran++)) || failed=0
        read -ra words <<<"$check"
        set +e
        (
            set -e
            trap 'echo "line $LINENO has failed: $BASH_COMMAND"' ERR
            set -E
            "check_${words[0]}" "${words[@]:1}"
        )
        status=$?
        set -e
        echo "$( ((status)) && echo FAILED || echo passed): $check, at $SECONDS s"
        if ((status)); then
            failed=1
            echo "To repeat: TEST_SEED=$seed $0 $kernel $build '^$check\$'"
            sed /algorithm/d /run/log | tail -n 60
        fi
    done
    ((failed)) || echo "$verdict"
}

# main KERNEL_FOLDER BUILD_FOLDER [PATTERN]
main() {
    if [[ $1 == --guest ]]; then
        kernel=$2 build=$3 pattern=$4
        prepare_system
        prepare_guest
        run_checks
    else
        kernel=$(realpath "$1") build=$(realpath "$2") pattern=${3-}
        boot
    fi
}
