#!/usr/bin/env bash
# Installs the Debian packages that a command lacks, then runs it.
set -euo pipefail
cd "$(dirname "$0")"

build_packages=(
    build-essential gfortran cmake ninja-build pkg-config python3
    libhwloc-dev libsodium-dev libjansson-dev libpmix-dev libfabric-dev libucx-dev libdw-dev
)
quick_test_packages=(ccache libcmocka-dev python3-pytest python3-pytest-xdist)
test_packages=(
    "${quick_test_packages[@]}" python3-dev python3-venv autoconf
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    groff-base iproute2 nftables bindfs libjemalloc2 valgrind python3-h5py-serial
    mpich libmpich-dev openmpi-bin libopenmpi-dev python3-torch slurm-wlm-basic-plugins
    clang libclang-rt-dev gdb hpcc lammps lammps-examples python3-mpi4py scalapack-mpi-test
)
slurm_packages=(munge slurm-client slurmctld slurmd)
qemu_packages=(qemu-system-x86 busybox-static kmod iproute2 libcmocka-dev)
nfs_packages=(nfs-common nfs-kernel-server rpcbind)
nfs_library_packages=(libevent-core-2.1-7 libsqlite3-0 libtirpc3 libwrap0 netbase)
lint_packages=(git clang-format clang-tidy shellcheck)
pack_packages=(file xz-utils)
wheel_packages=(python3-dev python3-venv)
wheel_python_packages=(auditwheel patchelf scikit-build-core)
torch_packages=(torch==2.16.0 numpy accelerate==1.16.0 transformers==5.27.1)
full_torch_packages=(
    deepspeed==0.20.4 lightning==2.6.6 'ray[train]==2.61.0'
    torchft-nightly==2026.10.26 # in 0.2.0, DDP's hook crashes when a replica is lost
    opentelemetry-sdk==1.45.0   # torchft imports a class that 1.46 lacks
    expecttest==0.3.0           # for torch's own suite
)
jax_version=0.10.2
lint_python_packages=(ruff==0.17.8 mypy==2.5.0)

usage() {
    cat <<END
usage: ./setup.sh COMMAND [--seed=N]

  demo           build, then measure allreduce with one process a core
  build          fill build/, which has the layout of an install prefix
  wheel          put the Python package in dist/, with the libraries that it needs
  package        put an archive, a Debian package and that wheel in build/dist/
  gpu-kit        fill build-gpu/, whose \`run\` tests and measures a real GPU with no network
  test --quick   run a little of everything, with assertions, in under a minute once built
  test [--full]  run a sample of the tests, also with assertions and sanitizers; --full runs all, and for longer
  test-rdma      run the collectives over real verbs, on soft-RoCE in QEMU
  test-nfs       run the tests of files on real NFS, in QEMU
  test-yama      run the tests of reading stacks on a kernel that restricts ptrace and perf, in QEMU
  lint [--full]  check format, warnings and types; --full analyzes ten times deeper

The tests' seed picks the sample and the random cases. It has up to nine digits, and is 1 by default.
END
}

install_missing() {
    if ! command -v apt-get >/dev/null; then
        echo "There is no apt here. Going on, in the hope that you have the like of Debian's: $*"
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID)); then
        echo "Packages are missing. Install them as root: apt-get install ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing ${missing[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# unpack FOLDER PACKAGE...
unpack() {
    local package
    mkdir -p "$1"
    (cd "$1" && apt-get download -qq -o APT::Sandbox::User=root "${@:2}")
    for package in "$1"/*.deb; do
        dpkg-deb --extract "$package" "$1"
        rm "$package"
    done
}

# Installing these would start their daemons for the whole machine. The tests run their own, in namespaces.
unpack_slurm() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/slurm version
    command -v apt-get >/dev/null || return 0
    version=$(dpkg-query -Wf '${Version}' slurm-wlm-basic-plugins)
    [[ ! -e $folder/$version ]] || return 0
    unpack "$folder" "${slurm_packages[@]}"
    touch "$folder/$version"
}

# Installing it would make it this machine's own.
unpack_kernel() {
    local package
    [[ ! -d $1/boot ]] || return 0
    package=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')
    unpack "$1" "$package"
    depmod --basedir "$1" "${package#linux-image-}"
}

# NVIDIA's header and library, which the NCCL face is compared with: the version that it mirrors, and the newest.
fetch_nccl() {
    local version folder
    for version in 2.30.7 2.32.7; do
        folder=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/nccl-$version
        [[ -d $folder/nvidia ]] || pip_install --no-deps --target "$folder" "nvidia-nccl-cu13==$version"
    done
}

pip_install() {
    [[ -x .venv/bin/pip ]] || python3 -m venv .venv
    .venv/bin/pip install --disable-pip-version-check "$@" | sed -n '/^Successfully/p'
}

# Other people's MPI programs, as they were built, and the MPIs' headers and libraries. Two MPIs cannot share a folder.
install_prebuilt() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/tutti create=(micromamba create --quiet --yes --channel conda-forge)
    if ! command -v micromamba >/dev/null; then
        echo "There is no micromamba here, so the tests of prebuilt MPI programs will be skipped."
        return
    fi
    [[ -e $folder/mpi4py/bin/python ]] || "${create[@]}" --prefix "$folder/mpi4py" python=3.12 mpi4py mpich=5 numpy
    [[ -e $folder/h5py/bin/python ]] || "${create[@]}" --prefix "$folder/h5py" python=3.12 mpich=5 'h5py=*=mpi_mpich*'
    [[ -e $folder/petsc/bin/python ]] || "${create[@]}" --prefix "$folder/petsc" python=3.12 mpich=5 petsc4py
    [[ -e $folder/openmpi/bin/python ]] || "${create[@]}" --prefix "$folder/openmpi" python=3.12 mpi4py openmpi=5 numpy
    [[ -e $folder/mpich4/lib/libmpi.so.12 ]] || "${create[@]}" --prefix "$folder/mpich4" mpich=4
    [[ -e $folder/imb/bin/IMB-MPI1 || $(uname -m) != x86_64 ]] || "${create[@]}" --prefix "$folder/imb" impi_rt
}

# fetch_torch [--full]
# PyTorch's tests run in this environment, or in the one whose interpreter pytest's --python names.
fetch_torch() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/torch packages=("${torch_packages[@]}")
    [[ ${1-} != --full ]] || packages+=("${full_torch_packages[@]}")
    [[ -x $folder/bin/pip ]] || python3 -m venv "$folder"
    "$folder/bin/pip" install --disable-pip-version-check "${packages[@]}" | sed -n '/^Successfully/p'
}

fetch_jax() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/jax
    [[ -x $folder/bin/pip ]] || python3 -m venv "$folder"
    "$folder/bin/pip" install --disable-pip-version-check "jax==$jax_version" | sed -n '/^Successfully/p'
}

# Each version keeps its frames in another way. Debian has 3.11, and mpi4py's folder 3.12.
fetch_pythons() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/tutti package
    command -v micromamba >/dev/null || return 0
    for package in python={3.9,3.10,3.13,3.14} python-freethreading={3.13,3.14}; do
        [[ -e $folder/${package/=/-}/bin/python ]] ||
            micromamba create --quiet --yes --channel conda-forge --prefix "$folder/${package/=/-}" "$package"
    done
}

# build_wheel [PIP_OPTION...]
build_wheel() {
    pip_install "${wheel_python_packages[@]}"
    rm -f build-wheel/*.whl dist/tutti_ccl-*.whl
    .venv/bin/pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation "$@" \
        --config-settings=build-dir=build-wheel --wheel-dir build-wheel .
    PATH=$PWD/.venv/bin:$PATH auditwheel repair --wheel-dir dist build-wheel/*.whl
}

# Packs what build/ and dist/ hold.
pack() {
    rm -rf build/dist
    cpack --config build/CPackConfig.cmake -B build/dist | sed '/^CPack: /d'
    rm -r build/dist/_CPack_Packages
    cp dist/tutti_ccl-*.whl build/dist
}

# build PRESET [CMAKE_OPTION...]
build() {
    cmake --preset "$@" --log-level=WARNING
    cmake --build --preset "$1"
}

# The tests need five builds, which share much with each other and with those of other checkouts.
cache_compilations() {
    export CC=${CC:-cc} CMAKE_C_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
}

build_strictly() {
    build "$1" -DBUILD_TESTING=ON -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
}

run_pytest() {
    pytest -q --numprocesses=$(($(nproc) + 1)) --seed="$TEST_SEED" "$@" # many tests sleep
}

run_quick_tests() {
    build_strictly checked
    ctest --preset checked --parallel "$(nproc)"
    run_pytest --build=build-checked -m quick
}

# run_tests [--full]
run_tests() {
    local preset
    for preset in default checked asan tsan; do
        build_strictly "$preset"
    done
    pack
    ctest --preset default --parallel "$(nproc)" --output-junit units.xml
    if [[ ${CI-} ]] && grep -q '<skipped' build/units.xml; then
        echo "No unit test may skip in CI." >&2
        exit 1
    fi
    ctest --preset asan --parallel "$(nproc)"
    ctest --test-dir build-tsan --tests-regex engines --output-on-failure --no-tests=error
    # A sample runs the engine's suites with assertions, and repeats only a part of them on the release build.
    local sanitized=(--sample) release=(--sample -m "not checked or release or quick or asan")
    [[ ${1-} != --full ]] || sanitized=() release=(--full)
    run_pytest --build=build-asan -m asan "${sanitized[@]}"
    run_pytest --build=build-tsan -m tsan "${sanitized[@]}"
    run_pytest --build=build-checked -m checked --sample
    run_pytest --build=build "${release[@]}"
}

# files SUFFIX [INTERPRETER] lists the project's files with that suffix or #! line. Both are regular expressions.
files() {
    local file
    git ls-files --cached --others --exclude-standard | while read -r file; do
        [[ -f $file ]] || continue
        if [[ $file =~ \.($1)$ ]] || { (($# > 1)) && sed 1q "$file" | grep -qE "^#!.*\b($2)\b"; }; then
            echo "$file"
        fi
    done
}

# The analyzer follows up to that many states of each function, and takes nearly all of clang-tidy's time.
lint() {
    local states=20000
    [[ ${1-} != --full ]] || states=225000
    local tidy=(clang-tidy --quiet -p build --extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=$states})
    pip_install "${lint_python_packages[@]}"
    files 'c|h' | xargs clang-format --dry-run --Werror
    files sh 'bash|sh' | xargs shellcheck
    files py python3 | xargs .venv/bin/ruff check --quiet
    files py python3 | xargs .venv/bin/ruff format --quiet --diff
    files py python3 | sed '/^tests\//d' | xargs -r .venv/bin/mypy --scripts-are-modules
    build_strictly default
    files c | xargs -n 1 -P "$(nproc)" "${tidy[@]}" 2>&1 | sed '/ warnings\? generated\.$/d'
    echo "Lint found nothing."
}

export TEST_SEED=1
words=()
for word; do
    if [[ $1 == test* && $word =~ ^--seed=(0|[1-9][0-9]{0,8})$ ]]; then
        TEST_SEED=${BASH_REMATCH[1]}
    else
        words+=("$word")
    fi
done
set -- "${words[@]}"

case "$*" in
test | "test --quick" | "test --full" | test-rdma | test-nfs | test-yama) echo "The seed is $TEST_SEED." ;;&
demo)
    install_missing "${build_packages[@]}"
    build default
    build/bin/tutti run build/bin/tutti perf allreduce -b 8 -e 64M -f 4
    ;;
build)
    install_missing "${build_packages[@]}"
    build default
    ;;
wheel)
    install_missing "${build_packages[@]}" "${wheel_packages[@]}"
    build_wheel
    ;;
package)
    install_missing "${build_packages[@]}" "${wheel_packages[@]}" "${pack_packages[@]}"
    build default
    build_wheel
    pack
    ls build/dist/*
    ;;
gpu-kit)
    install_missing "${build_packages[@]}" libcmocka-dev python3-venv
    build default -DBUILD_TESTING=ON
    rm -rf build-gpu
    tests/device/kit pack build build-gpu
    pip_install --no-compile --target build-gpu/python pytest exceptiongroup tomli # the last two for Python 3.10
    du -sh build-gpu
    ;;
"test --quick")
    install_missing "${build_packages[@]}" "${quick_test_packages[@]}"
    cache_compilations
    run_quick_tests
    ;;
test | "test --full")
    install_missing "${build_packages[@]}" "${test_packages[@]}" "${pack_packages[@]}"
    unpack_slurm
    fetch_nccl
    install_prebuilt
    fetch_torch "${@:2}"
    [[ ${2-} != --full ]] || fetch_jax
    [[ ${2-} != --full ]] || fetch_pythons
    cache_compilations
    build_wheel --config-settings=cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
    run_tests "${@:2}"
    ;;
test-rdma)
    install_missing "${build_packages[@]}" "${qemu_packages[@]}" ibverbs-providers
    kernel=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/kernel
    unpack_kernel "$kernel"
    build default -DBUILD_TESTING=ON
    tests/soft_roce "$kernel" build
    ;;
test-nfs)
    install_missing "${build_packages[@]}" "${qemu_packages[@]}" "${nfs_library_packages[@]}"
    kernel=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/kernel
    unpack_kernel "$kernel"
    [[ -d $kernel/nfs/sbin ]] || unpack "$kernel/nfs" "${nfs_packages[@]}" # installing them would start their daemons
    build default -DBUILD_TESTING=ON
    tests/nfs "$kernel" build
    ;;
test-yama)
    install_missing "${build_packages[@]}" "${qemu_packages[@]}" "${quick_test_packages[@]}"
    kernel=${XDG_CACHE_HOME:-$HOME/.cache}/tutti/kernel
    unpack_kernel "$kernel"
    build default -DBUILD_TESTING=ON
    tests/yama "$kernel" build
    ;;
lint | "lint --full")
    install_missing "${build_packages[@]}" "${test_packages[@]}" "${lint_packages[@]}"
    cache_compilations
    lint "${@:2}"
    ;;
help | -h | --help)
    usage
    ;;
*)
    usage >&2
    exit 2
    ;;
esac
