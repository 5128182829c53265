"""The NCCL and MCCL faces: the suite in ccl/, their binary interface, their settings and their tools."""

import ctypes
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from beds import Bed

pytestmark = pytest.mark.checked

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"
VERSIONS = {"nccl": 23007, "mccl": 20300}
HOST = {"TUTTI_DEVICE": "host", "TUTTI_TIMEOUT": 30, "TUTTI_TRACE": "none"}


def nvidia(version):
    folder = CACHE / f"nccl-{version}/nvidia/nccl"
    return folder if folder.exists() else pytest.skip(f"NCCL {version} is missing: ./setup.sh test installs it")


@pytest.fixture
def nvidia_flags(tmp_path):
    """For NVIDIA's header, with as much of CUDA's as it needs."""
    for name in ("cuda_runtime.h", "cuda_fp16.h"):
        (tmp_path / name).write_text("#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;\n")
    return [f"-I{nvidia('2.30.7')}/include", f"-I{tmp_path}", "-DNCCL_OS_LINUX"]


@pytest.fixture(params=VERSIONS)
def ccl(request):
    return request.param


def suite_of(build, ccl):
    return build / f"tests/{ccl}_suite"


def assert_passed(output, ranks, version):
    assert sorted(re.findall(rf"rank (\d+) passed on version {version}\n", output)) == [str(rank) for rank in ranks]


def exports(run, library):
    return {line.split()[-1] for line in run("nm", "-D", "--defined-only", library).stdout.splitlines()}


# ---- The suite ----


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.quick
def test_suite_on_one_host(build, job, tmp_path, ccl):
    assert_passed(job(3, suite_of(build, ccl), tmp_path / "id", env=HOST).stdout, range(3), VERSIONS[ccl])


def test_suite_across_hosts(build, start, tmp_path, ccl):
    with Bed(2) as bed:
        ranks = bed.start_ranks(start, suite_of(build, ccl), tmp_path / "id", per_host=2, env=HOST)
        assert_passed("".join(rank.finish().stdout for rank in ranks), range(4), VERSIONS[ccl])
        assert bed.sent(0) > 1 << 20


def test_survivors_name_a_lost_rank_and_shrink(build, start, tmp_path, ccl):
    with Bed(2) as bed:
        ranks = bed.start_ranks(start, suite_of(build, ccl), tmp_path / "id", "loss", per_host=2, env=HOST)
        assert_passed("".join(rank.finish().stdout for rank in ranks), [0, 2, 3], VERSIONS[ccl])


def test_abort_does_not_wait_for_a_stopped_rank(build, start, tmp_path, ccl):
    with Bed(3) as bed:
        ranks = bed.start_ranks(start, suite_of(build, ccl), tmp_path / "id", "stopped", env=HOST)
        assert_passed("".join(rank.finish().stdout for rank in ranks[:2]), range(2), VERSIONS[ccl])


@pytest.mark.parametrize("deadline", ["", 600])
def test_long_checkpoint_is_a_warning_unless_a_deadline_is_set(build, start, tmp_path, deadline):
    env = HOST | {"TUTTI_TIMEOUT": deadline, "TUTTI_STALL": 0.2, "NCCL_COMM_ID": "host0:29500"}
    with Bed(1) as bed:
        _, waiter = bed.start_ranks(start, build / "tests/checkpoint", tmp_path / "saved", per_host=2, env=env)
        result = waiter.finish(check=not deadline)
    assert result.stdout == ("timeout\n" if deadline else "no error\n")
    assert re.search(r"warning: .* has waited .* for rank 0 .* has not made the call", result.stderr)


def test_rank_that_is_kept_out_logs_what_to_add(build, start, tmp_path):
    with Bed(2) as bed:
        envs = [HOST | {"RANK": r, "NCCL_COMM_ID": "host0:29500", "XDG_CONFIG_HOME": tmp_path / str(r)} for r in (0, 1)]
        ranks = [start(*bed.on(env["RANK"]), build / "tests/checkpoint", tmp_path, env=env) for env in envs]
        assert re.search(r"rank 0 does not admit .* export TUTTI_SECRET=", ranks[1].finish(check=False).stderr)


@pytest.mark.release
def test_suite_built_for_nvidias_library(build, run, job, start, tmp_path, nvidia_flags):
    """One object file: linked with our library, and linked with NVIDIA's and then swapped."""
    sources = sorted((ROOT / "tests/ccl").glob("*.c"))
    run("cc", "-r", "-nostdlib", "-fPIC", *nvidia_flags, *sources, "-o", tmp_path / "suite.o")
    for name, folder in (("relinked", build / "lib/tutti/nccl"), ("prebuilt", nvidia("2.30.7") / "lib")):
        flags = [f"-Wl,--disable-new-dtags,-rpath,{folder}", "-pthread"]
        run("cc", tmp_path / "suite.o", folder / "libnccl.so.2", *flags, "-o", tmp_path / name)
    assert_passed(job(3, "--as", "nccl", tmp_path / "prebuilt", tmp_path / "id", env=HOST).stdout, range(3), 23007)
    with Bed(3) as bed:
        ranks = bed.start_ranks(start, tmp_path / "relinked", tmp_path / "id2", env=HOST)
        assert_passed("".join(rank.finish().stdout for rank in ranks), range(3), 23007)


# ---- The binary interface ----


def interface_printer(header):
    """A program that prints every constant and layout that the header names, and declares its functions again."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.DOTALL)
    numbers = re.findall(r"^#define (NCCL_\w+) +[-\dI]", text, re.MULTILINE)
    numbers += [f"NCCL_VERSION(2, {minor}, 4)" for minor in (8, 9)]
    for body, name in re.findall(r"typedef enum \{([^}]*)\} (\w+);", text):
        if "dummy" not in name:
            numbers += [*re.findall(r"(\w+) *=", body), f"sizeof({name})"]
    for body, name in re.findall(r"typedef struct *\w* *\{([^}]*)\} (\w+);", text):
        numbers += [f"sizeof({name})", f"_Alignof({name})"]
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
            numbers += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    lines = [f'printf("{number} %.17g\\n", (double)({number}));' for number in numbers]
    for name, initializer in (("ncclConfig_t", "CONFIG"), ("ncclSimInfo_t", "SIM_INFO")):
        lines.append(f"{{ static {name} s = NCCL_{initializer}_INITIALIZER;")
        lines.append('for (size_t i = 0; i < sizeof s; i++) printf("%d ", ((char *)&s)[i]); }')
    prototypes = re.findall(r"^(?:ncclResult_t|const char\*|void) +p?nccl\w+\([^;]*;", text, re.MULTILINE)
    assert len(numbers) > 120 and len(prototypes) > 120
    return "\n".join(["#include <nccl.h>", "#include <stdio.h>", *prototypes, "int main(void) {", *lines, "}"])


def test_constants_layouts_and_prototypes_are_nvidias(build, run, tmp_path, nvidia_flags):
    (tmp_path / "printer.c").write_text(interface_printer(nvidia("2.30.7") / "include/nccl.h"))
    outputs = []
    for flags in (nvidia_flags, [f"-I{build}/include/tutti/nccl"]):
        run("cc", *flags, tmp_path / "printer.c", "-o", tmp_path / "printer")
        outputs.append(run(tmp_path / "printer").stdout.splitlines())
    assert outputs[0] == outputs[1]


@pytest.mark.release
def test_exported_names_are_nvidias(build, run):
    ours = exports(run, build / "lib/tutti/nccl/libnccl.so.2")
    reference, newest = (exports(run, nvidia(version) / "lib/libnccl.so.2") for version in ("2.30.7", "2.32.7"))
    assert ours == reference | newest | {"pncclResetDebugInitInternal"}
    mirrored = {"m" + name[1:].replace("CuDevice", "MuDevice") for name in ours if name.startswith("nccl")}
    assert exports(run, build / "lib/tutti/mccl/libmccl.so.2") == mirrored


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c11"), ("c++", "c++11")])
def test_headers_need_no_gpu_toolkit(build, run, compiler, standard):
    source = "#include <nccl.h>\n#include <mccl.h>\nncclConfig_t n = NCCL_CONFIG_INITIALIZER;\n"
    source += "mcclSimInfo_t m = MCCL_SIM_INFO_INITIALIZER;\nmusaStream_t s;\nint e = mcclUnhandledMusaError;\n"
    flags = [f"-I{build}/include/tutti/{ccl}" for ccl in VERSIONS] + ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    run(compiler, "-x", standard[:-2], f"-std={standard}", *flags, "-fsyntax-only", "-", input=source)


def test_a_profiler_replaces_a_call_and_reaches_its_twin(build, run, job, tmp_path):
    source = """#include <nccl.h>
        ncclResult_t ncclGetVersion(int *version) { pncclGetVersion(version); return *version += 1, ncclSuccess; }"""
    flags = [f"-I{build}/include/tutti/nccl", "-shared", "-fPIC", "-o", tmp_path / "profiler.so"]
    run("cc", *flags, "-xc", "-", input=source)
    command = ["env", f"LD_PRELOAD={tmp_path}/profiler.so", suite_of(build, "nccl"), tmp_path / "id", "split"]
    assert_passed(job(3, *command, env=HOST).stdout, range(3), 23008)


def test_the_manual_lists_the_calls_that_are_not_supported(build, monkeypatch):
    monkeypatch.setenv("TUTTI_DEBUG", "none")
    library = ctypes.CDLL(str(build / "lib/tutti/nccl/libnccl.so.2"))
    library.ncclGetLastError.restype = ctypes.c_char_p
    section = (ROOT / "docs/nccl.md").read_text().partition("## Not supported")[2].partition("\n## ")[0]
    patterns = [name.replace("*", r"\w*") for name in re.findall(r"`(nccl[\w*]+)`", section)]
    source = (ROOT / "faces/ccl/unsupported.c").read_text()
    names = re.findall(r"^UNSUPPORTED(?:_GIVING\(\w+, \S+ |\()(\w+)", source, re.MULTILINE)
    assert len(names) == source.count("\nUNSUPPORTED")
    for name in names:
        result = getattr(library, "nccl" + name)()
        assert result == 5 or re.match("Team|LLA2ACalc", name)
        assert library.ncclGetLastError(None).startswith(f"nccl{name}: Tutti does not support".encode())
        assert any(re.fullmatch(pattern, "nccl" + name) for pattern in patterns), name


@pytest.mark.release
def test_the_engine_leaves_room_for_other_libraries_that_are_loaded_late(build, run):
    (segment,) = re.findall(r"^ *TLS .*", run("readelf", "-lW", build / "lib/libtutti.so").stdout, re.MULTILINE)
    assert int(segment.split()[5], 16) <= 128


def test_loading_through_ctypes_and_the_version_setting(build, run):
    program = "import ctypes as c, sys; v = c.c_int(); print(c.CDLL(sys.argv[1]).ncclGetVersion(c.byref(v)), v.value)"
    command = [sys.executable, "-c", program, build / "lib/tutti/nccl/libnccl.so.2"]
    assert run(*command).stdout == "0 23007\n"
    assert run(*command, env={"TUTTI_NCCL_VERSION": " 22809\r"}).stdout == "0 22809\n"
    result = run(*command, env={"TUTTI_NCCL_VERSION": "2.28"})
    assert result.stdout == "5 23007\n"
    assert 'TUTTI_NCCL_VERSION is "2.28", but must be' in result.stderr


# ---- Settings ----


@pytest.fixture
def facts(build, run):
    return lambda **env: json.loads(run(build / "bin/tutti", "info", "--json", env=env, check=False).stdout)


@pytest.mark.parametrize(
    ("alias", "value", "setting", "result"),
    [
        ("DEBUG", " INFO\r", "DEBUG", "INFO"),
        ("DEBUG", "Abort", "DEBUG", "warn"),
        ("DEBUG_FILE", "/dev/null", "DEBUG_FILE", "/dev/null"),
        ("SOCKET_IFNAME", "=lo", "SOCKET_IFNAME", "=lo"),
        ("COMM_ID", "host0:1234", "COMM_ID", "host0:1234"),
        ("HOSTID", "left", "HOSTID", "left"),
        ("ALGO", "Ring, NVLS,tree", "ALGO", "ring,tree"),
        ("ALGOS", "1", "ALGO", "ring"),
        ("SHM_DISABLE", "1", "TRANSPORTS", "tcp"),
        ("TOPO_DUMP_FILE", "topology.xml", "TOPO_DUMP_FILE", "topology.xml"),
    ],
)
def test_aliases(facts, ccl, alias, value, setting, result):
    name = f"{ccl.upper()}_{alias}"
    shown = facts(**{name: value})
    assert shown["error"] is None
    assert shown["settings"][f"TUTTI_{setting}"]["value"].startswith(result)
    assert shown["aliases"][name]["note"].startswith(f"acts as TUTTI_{setting}={result}")


def test_aliases_with_no_effect_say_why(build, run, facts):
    env = {"MCCL_PROTOS": 2, "NCCL_PROTO": "Simple", "NCCL_IB_DISABLE": 0, "NCCL_IB_TC": 106, "NCCL_ALGO": "NVLS"}
    env |= {"MCCL_NET_SHARED_BUFFERS": 0, "NCCL_NET_GDR_LEVEL": "PHB", "NCCL_P2P_DISABLE": 1, "NCCL_BUFFSIZE": 4096}
    env |= {"MCCL_ALGO": "ring;allreduce:tree", "NCCL_SHM_DISABLE": 0}
    shown = facts(**env)
    assert shown["settings"] == facts()["settings"]
    command = [build / "bin/all_reduce_perf", "-b8", "-e8"]
    log = run(*command, env=env | {"NCCL_DEBUG": "INFO"}).stderr
    for name, value in env.items():
        assert re.fullmatch(r"has no effect: .{20,}", shown["aliases"][name]["note"])
        assert f"{name}={value} {shown['aliases'][name]['note']}\n" in log
    assert run(*command, env=env).stderr == ""
    assert "NCCL_DEBUG=loud has no effect: the value is not" in run(*command, env={"NCCL_DEBUG": "loud"}).stderr


def test_which_name_counts(facts):
    shown = facts(TUTTI_HOSTID="a", NCCL_HOSTID="b", MCCL_DEBUG="none", NCCL_DEBUG="info", NCCL_ALGO="^Tree")
    assert [shown["settings"][f"TUTTI_{name}"]["value"] for name in ("HOSTID", "DEBUG")] == ["a", "none"]
    assert "TUTTI_HOSTID is set" in shown["aliases"]["NCCL_HOSTID"]["note"]
    assert "MCCL_DEBUG is set" in shown["aliases"]["NCCL_DEBUG"]["note"]
    assert {"ring", "tree", "hd"} & set(shown["settings"]["TUTTI_ALGO"]["value"].split(",")) == {"ring", "hd"}
    assert facts(NCCL_HOSTID="x" * 600)["error"] == "NCCL_HOSTID is longer than 511 bytes"


def test_a_job_script_takes_effect(build, start, tmp_path, ccl):
    script = {"COMM_ID": "host0:4000", "SOCKET_IFNAME": "eth", "SHM_DISABLE": 1, "ALGOS": 1, "DEBUG": "TRACE"}
    script |= {"DEBUG_FILE": tmp_path / "%h.log", "TOPO_DUMP_FILE": tmp_path / "%p.xml"}
    env = HOST | {f"{ccl.upper()}_{name}": value for name, value in script.items()}
    with Bed(2) as bed:
        ranks = bed.start_ranks(start, suite_of(build, ccl), "-", "collectives", per_host=2, env=env)
        assert_passed("".join(rank.finish().stdout for rank in ranks), range(4), VERSIONS[ccl])
        assert bed.sent(1, "lo") > 1 << 20
    assert set(re.findall(r"allreduce.*\b(ring|tree|rd|hd)\b", (tmp_path / "host0.log").read_text())) == {"ring"}
    assert '<object type="Machine"' in (tmp_path / f"{ranks[3].pid}.xml").read_text()


@pytest.mark.parametrize("address", ["localhost", "localhost:0", "localhost:80x", ":80", "::1:80"])
def test_a_bad_comm_id_is_refused(build, run, address):
    result = run(suite_of(build, "nccl"), "-", env={"RANK": 0, "WORLD_SIZE": 1, "NCCL_COMM_ID": address}, check=False)
    assert f'NCCL_COMM_ID: the address is "{address}", but must be HOST:PORT' in result.stderr


# ---- Tools and the manual ----


def test_mccl_version(build, run):
    lines = dict(line.split(": ") for line in run(build / "bin/mccl_version").stdout.splitlines())
    assert list(lines) == ["MCCL version", "architecture", "git branch", "git commit", "commit time", "Tutti version"]
    assert (lines["MCCL version"], lines["architecture"]) == ("2.3.0", os.uname().machine)
    assert re.fullmatch("[0-9a-f]{40}" if (ROOT / ".git").exists() else "unknown", lines["git commit"])


@pytest.mark.parametrize(
    "launcher", ["", "mpirun.mpich -n 2", "mpirun.openmpi --allow-run-as-root --oversubscribe -n 2"]
)
def test_the_usual_validation(build, run, full, launcher):
    if launcher and not shutil.which(launcher.split()[0]):
        pytest.skip(f"{launcher.split()[0]} is missing")
    program, last = build / "bin/all_reduce_perf", 1024 if full else 4
    output = run(
        *launcher.split(), program, "-b", "1M", "-e", f"{last}M", "-f", 2, "-g", 1, env=HOST, timeout=900
    ).stdout
    assert len(re.findall(r"^ *\d+ .* float +sum", output, re.MULTILINE)) == last.bit_length()
    assert len(re.findall(r"^# +Rank ", output, re.MULTILINE)) == (2 if launcher else 1)
    assert "# Out of bounds values : 0 OK" in output
    assert "mpi" not in run("readelf", "-d", program).stdout


@pytest.mark.asan
def test_the_manuals_replacement_for_alltoallv(build, run):
    (code,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/nccl.md").read_text(), re.DOTALL)
    assert code in (ROOT / "examples/alltoallv.c").read_text()
    assert run(build / "examples/alltoallv", env=HOST).stdout == "0 wrong elements\n"
