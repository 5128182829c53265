"""The kit for a real GPU, device/kit: what it chooses, kills and reports. It runs here on the stand-in."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.checked

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"
STAGES = ["check", "bench", "runtime", "nccl", "plugin", "torch", "nccl-tests", "suite"]
SAMPLES = "test_device_samples.py"
# In place of the device suite. The hang leaves an orphan in a session of its own, where no process group reaches it.
SAMPLE_TESTS = """
import pytest, subprocess, time
from pathlib import Path

def test_hangs():
    pid = Path(__file__).with_name("pid")
    subprocess.run(["setsid", "sh", "-c", 'sleep 100 & echo $! >"$0.new"; mv "$0.new" "$0"', pid])
    time.sleep(100)

@pytest.mark.smoke
def test_smokes(): pass

@pytest.mark.parametrize("word", ["a b", "c"])
def test_passes(word): pass

def test_fails(): assert "this" == "that"

def test_skips(): pytest.skip("for a reason")
"""
# Tutti's face with one operator changed, in the place of the real NCCL.
OTHER_NCCL = """
#include <nccl.h>
ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream)
{
    return pncclAllReduce(send, recv, count, type, op == CHANGED ? ncclMax : op, comm, stream);
}
"""
# In place of a program of nccl-tests.
PERF = r"""
#include <nccl.h>
#include <stdio.h>
int main(int argc, char **argv)
{
    int version;
    for (int i = 1; i < argc; i++)
        printf("%s ", argv[i]);
    printf("\n# Out of bounds values : %s\n", VERDICT);
    return ncclGetVersion(&version);
}
"""


@pytest.fixture
def folder(build, run, standin, tmp_path):
    run(ROOT / "tests/device/kit", "pack", build, tmp_path / "kit")
    return tmp_path / "kit"


@pytest.fixture
def samples(folder):
    for file in folder.glob("suite/test_*.py"):
        file.unlink()
    (folder / "suite" / SAMPLES).write_text(SAMPLE_TESTS)


@pytest.fixture
def kit(folder, run):
    """kit(*arguments, status=0) gives the output of a run on the stand-in."""

    def kit(*arguments, status=0, mode=("--stand-in",), env=None):
        result = run(sys.executable, folder / "run", *mode, *arguments, env=env, timeout=120, check=False)
        assert (result.returncode, result.stderr) == (status, ""), result.stdout
        return result.stdout

    return kit


@pytest.fixture
def link(build, run):
    """link(source, file, *options) builds a program or library on the NCCL face."""

    def link(source, file, *options):
        face = [f"-I{build}/include/tutti/nccl", "-DTUTTI_NO_GPU_HEADERS", f"-L{build}/lib/tutti/nccl", "-lnccl"]
        run("cc", "-xc", "-", "-o", file, *face, *options, input=source)
        return file

    return link


def verdicts(output):
    return dict(re.findall(r"^\[ *\d+ s\] (.*)\n(?:.*\n)*? {8}(\w+|not run) in [\d.]+ s", output, re.MULTILINE))


def listed(output):
    return re.findall(r"^(\S.*)  \(\d+ s\)$", output, re.MULTILINE)


def orphan_of_hang(folder):
    return Path("/proc", (folder / "suite/pid").read_text().strip())


# ---- Packing and choosing ----


def test_kit_is_small_and_needs_no_build(build, run, folder):
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(file.stat().st_size for file in files) < 32 << 20
    assert all(path.resolve().is_relative_to(folder) for path in folder.rglob("*"))
    programs = [folder / "bin/tutti", *folder.glob("tests/device_*")]
    libraries = run("ldd", *programs, env={"LD_LIBRARY_PATH": f"{folder}/extra:{folder}/tests/driver"}).stdout
    assert f"{folder}/extra/libhwloc" in libraries
    assert f"{build}/" not in libraries
    assert "not found" not in libraries


def test_list_has_every_stage_in_order_and_the_whole_suite(kit):
    names = listed(kit("--list"))
    assert list(dict.fromkeys(name.partition("/")[0] for name in names)) == STAGES
    assert len(set(names)) == len(names)
    assert not [name for name in names if name.endswith(".py")], "these cannot be imported in the kit"
    files = {name.partition("/")[2].partition("::")[0] for name in names if "::" in name}
    assert files == {file.name for file in ROOT.glob("tests/test_device*.py")}


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [
        (["check"], ["check/one_process", "check/processes", f"check/{SAMPLES}::test_smokes"]),
        (["-k", "smokes or fails"], [f"check/{SAMPLES}::test_smokes", f"suite/{SAMPLES}::test_fails"]),
        ([f"suite/{SAMPLES}::test_passes"], [f"suite/{SAMPLES}::test_passes[{word}]" for word in ("a b", "c")]),
        (["runtime/hosts/malloc", "bench/large/2_ranks"], ["bench/large/2_ranks", "runtime/hosts/malloc"]),
        (["suite", "--from", f"suite/{SAMPLES}::test_skips"], [f"suite/{SAMPLES}::test_skips"]),
    ],
    ids=["stage", "expression", "cases", "tests", "rest"],
)
def test_choice(kit, samples, arguments, chosen):
    assert listed(kit("--list", *arguments)) == chosen


def test_nothing_runs_on_a_wrong_choice_or_without_a_gpu(kit, samples):
    assert "no test is named bench/sm" in kit("check", "bench/sm", status=2)
    assert "no test matches -k absent" in kit("-k", "absent", status=2)
    assert re.search("no CUDA-capable device.*\n(.*\n)*Nothing ran", kit(status=2, env={"STANDIN_DEVICES": 0}))


# ---- Verdicts and limits ----


def test_hang_is_killed_with_its_processes_and_the_rest_run(kit, folder, samples, tmp_path):
    output = kit("suite", "--limit=5", "--log", tmp_path / "logs", status=1)
    assert list(verdicts(output).values()) == ["HUNG", "passed", "passed", "FAILED", "skipped"]
    assert not orphan_of_hang(folder).exists()
    assert "'this' == 'that'" in output
    assert "for a reason" in output
    summary = output.partition("==== Summary")[2]
    assert "suite: 1 HUNG, 2 passed, 1 FAILED, 1 skipped" in summary
    assert f"FAILED suite/{SAMPLES}::test_fails" in summary
    assert set(output.splitlines()) < set((tmp_path / "logs/kit.log").read_text().splitlines())


def test_budget_ends_the_run_and_blames_no_test(kit, samples):
    output = kit("suite", "--budget=5", status=3)
    assert "suite: 5 not run" in output
    assert f"to go on: suite --from suite/{SAMPLES}::test_hangs" in output


def test_stage_that_is_out_of_time_leaves_the_next_its_turn(kit, folder, samples):
    source = (folder / "run").read_text()
    (folder / "run").write_text(re.sub(r'Stage\("check", \d+', 'Stage("check", 1', source))
    (folder / "suite" / SAMPLES).write_text(
        SAMPLE_TESTS.replace("def test_hangs", "@pytest.mark.smoke\ndef test_hangs")
    )
    summary = kit("-k", "hangs or smokes or passes", status=3).partition("==== Summary")[2]
    assert "check: 2 not run" in summary
    assert "suite: 2 passed" in summary


def test_output_comes_at_once_and_a_signal_ends_only_the_test(folder, samples, start):
    after_a_job = ["sh", "-c", 'sleep 100 & exec "$@"', "sh"]
    process = start(*after_a_job, sys.executable, folder / "run", "--stand-in", "suite", env={"PYTHONUNBUFFERED": ""})
    deadline = time.monotonic() + 30
    while not (folder / "suite/pid").exists():
        assert time.monotonic() < deadline, process.output()
        time.sleep(0.05)
    assert process.output().endswith("test_hangs\n")
    process.send_signal(signal.SIGTERM)
    assert process.finish(check=False).returncode == 3
    assert "suite: 5 not run" in process.output()
    assert not orphan_of_hang(folder).exists()
    assert [Path(f"/proc/{pid}/comm").read_text() for pid in process.family()] == ["sleep\n"]


def test_file_that_cannot_be_imported_fails_alone(kit, folder, samples):
    (folder / "suite/test_device_broken.py").write_text("import absent\n")
    assert verdicts(kit("check", status=1)) == {
        "check/one_process": "passed",
        "check/processes": "passed",
        "check/test_device_broken.py": "FAILED",
        f"check/{SAMPLES}::test_smokes": "passed",
    }


# ---- The stages ----


def test_summary_has_the_goal_in_each_way(kit):
    output = kit("bench/small/2_ranks", "bench/small/2_processes_on_all_gpus")
    ways = re.findall(r"one process, (.*), 1024 bytes: .* goal of 10 us", output.partition("==== Summary")[2])
    assert ways == ["own streams", "shared stream", "graph replay"]
    assert re.search("2 ranks in processes, graph replay, .* on 2 GPUs", output)


@pytest.mark.parametrize("layout", ["thread", "processes", "hosts"])
def test_program_on_the_runtime(kit, layout):
    assert "runtime: 12 passed" in kit(f"runtime/{layout}", env={"STANDIN_DEVICES": 1})


def test_program_for_a_real_gpu_starts_on_the_real_nccl(run, folder):
    library = CACHE / "nccl-2.30.7/nvidia/nccl/lib/libnccl.so.2"
    if not library.exists():
        pytest.skip("./setup.sh test fetches NCCL")
    command = [folder / "tests/device_runtime", "malloc", "hosts", 1 << 20]
    result = run(*command, env={"LD_PRELOAD": library, "LD_BIND_NOW": 1}, check=False)
    assert result.returncode == 1
    assert "FAILED: cudaGetDeviceCount" in result.stderr  # the tests see no GPU
    assert result.stdout == f"library: {library}, version 23007\n"


def test_comparison_with_another_nccl(kit, link, build, tmp_path):
    def other(changed):
        options = ["-shared", "-fPIC", f"-DCHANGED={changed}", f"-Wl,-rpath,{build}/lib/tutti/nccl"]
        return f"--nccl={link(OTHER_NCCL, tmp_path / 'other.so', *options)}"

    output = kit(other("ncclMin"), "nccl/processes/malloc", "nccl/processes/types", status=1)
    assert list(verdicts(output).values()) == ["passed", "FAILED"]
    assert re.search(r"allreduce of 1024 bytes: Tutti [\d.]+ us, NCCL [\d.]+ us", output)
    assert re.search("the digest is .* on Tutti, and .* on NCCL", output)

    output = kit(other("ncclSum"), "nccl/processes/graph", status=1)
    assert re.search("FAILED: round 0, allreduce of 256 floats: rank . has", output)
    assert "on the real NCCL and not on Tutti" in output


def test_only_the_plugin_counts_as_naming_a_late_rank(kit, folder):
    """Tutti's face loads no plug-in, and names the rank itself."""
    face = f"--nccl={folder}/lib/tutti/nccl/libnccl.so.2"
    output = kit(face, "plugin/late/graph", "plugin/silent/graph", status=1)
    assert verdicts(output) == {"plugin/late/graph": "FAILED", "plugin/silent/graph": "passed"}
    assert re.search("warning: .* waited .* for rank 1 ", output)
    assert "the plug-in has not named the late rank" in output


def test_older_nccl_shares_a_gpu_only_between_hosts(kit, folder):
    def layouts(version):
        env = {"STANDIN_DEVICES": 1, "TUTTI_NCCL_VERSION": version}
        names = listed(kit("--list", "nccl", "--nccl", folder / "lib/tutti/nccl/libnccl.so.2", env=env))
        return {name.split("/")[1] for name in names}

    assert layouts(22809) == {"hosts"}
    assert layouts(23007) == {"hosts", "processes", "thread"}


def test_nccl_tests_are_found_and_judged(kit, link, folder, standin, tmp_path):
    link(PERF, tmp_path / "all_reduce_perf", '-DVERDICT="0 OK"')
    link(PERF, tmp_path / "reduce_perf", '-DVERDICT="3 FAILED"')
    path = f"{folder}/bin:{tmp_path}"  # Tutti's own programs of those names come first
    output = kit("nccl-tests", mode=(), env=standin | {"PATH": f"{path}:{os.environ['PATH']}"}, status=1)
    assert verdicts(output) == {
        "nccl-tests/all_reduce": "passed",
        "nccl-tests/all_reduce_in_graph": "passed",
        "nccl-tests/reduce": "FAILED",
    }
    assert "-g 2 -G 2 " in output


def test_what_the_machine_lacks_is_skipped(kit, run, folder, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    lacking = [f"--python={tmp_path}/bare/bin/python", f"--nccl-tests={folder}/bin"]
    output = kit("nccl", "torch", "nccl-tests", *lacking)
    assert verdicts(output) == dict.fromkeys(["nccl", "torch", "nccl-tests"], "skipped")
    assert "has no torch" in output


def test_ddp(kit, pytestconfig):
    python = (pytestconfig.getoption("python") or CACHE / "torch/bin/python").absolute()
    if not python.exists():
        pytest.skip(f"{python} is missing: ./setup.sh test installs it")
    assert verdicts(kit("torch", f"--python={python}")) == {"torch/ddp": "passed"}
