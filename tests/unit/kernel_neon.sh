#!/bin/sh
# Usage: kernel_neon.sh NATIVE_KERNEL_TEST [--sample] [SEED]
# Builds the kernels and their test for AArch64, runs it under QEMU, and requires the native test's digest.
set -eu

for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    if ! command -v "$tool" >/dev/null; then
        echo "skipped: $tool is not installed"
        exit 77
    fi
done

root=$(dirname "$0")/../..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

compile() {
    ${CMAKE_C_COMPILER_LAUNCHER-} aarch64-linux-gnu-gcc -std=c11 -D_GNU_SOURCE -O2 -ffp-contract=off -Wall -Wextra -Werror \
        -I"$root/include" -I"$root/src" "$@"
}
for set in neon plain; do
    compile "-DKERNEL_$(echo $set | tr '[:lower:]' '[:upper:]')" -DKERNEL_SET=kernel_$set -DKERNEL_NAME=\"$set\" \
        -c "$root/src/kernel/loops.c" -o "$work/$set.o"
done
for source in tests/unit/kernel_test src/kernel/kernel; do
    compile -c "$root/$source.c" -o "$work/${source##*/}.o"
done
compile -static "$work"/*.o -lm -o "$work/kernel_test"

native=$("$@")
shift
emulated=$(qemu-aarch64 "$work/kernel_test" "$@")
echo "digest here: $native, on AArch64: $emulated"
[ "$native" = "$emulated" ]
