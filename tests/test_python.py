"""The Python package, as its wheel installs it: PyTorch's backend, the interface for buffers, and the command.

`./setup.sh wheel` builds what these tests install. The programs that they run are in python/.
"""

import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from beds import Bed
from manual import code_blocks, run_readme_example

pytest_plugins = ["wheels"]

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests/python"


def assert_passed(output, size):
    assert sorted(re.findall(r"rank (\d+) passed [1-9]\d* checks", output)) == [str(rank) for rank in range(size)], (
        output
    )


# ---- The wheel ----


def test_wheel_needs_only_the_c_library(installed, run):
    site = installed["PYTHONPATH"]
    binaries = [site / "tutti_ccl/_native.abi3.so", site / "tutti_ccl/bin/tutti"]
    outside = {
        name for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", *binaries).stdout) if str(site) not in path
    }
    assert outside <= {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libutil.so.1"}


def test_command(env, run, tutti_run):
    program = "import ctypes, tutti_ccl; print(tutti_ccl.__version__, ctypes.CDLL('libnccl.so.2').ncclCommAbort(None))"
    version = run("tutti", "--version", env=env).stdout.split()[1]
    assert run("tutti", "run", "-n1", "--as", "nccl", sys.executable, "-c", program, env=env).stdout == f"{version} 0\n"
    assert "Out of bounds values : 0 OK" in run("tutti", "perf", "allreduce", "-b8", "-e8", "-g2", env=env).stdout
    ignored = run("tutti", "run", "--as", "nccl", "grep", "SigIgn", "/proc/self/status", env=env).stdout.split()[1]
    assert not int(ignored, 16) >> signal.SIGPIPE - 1 & 1


@pytest.mark.full
def test_install_from_git(python, install, run, tmp_path):
    env = install(f"git+file://{ROOT}", tmp_path)
    assert_passed(run("tutti", "run", "-n", 3, python, PROGRAMS / "arrays.py", env=env, cwd=tmp_path).stdout, 3)


def test_arrays(tutti_run):
    assert_passed(tutti_run(3, PROGRAMS / "arrays.py"), 3)


# ---- PyTorch ----

ANY_DEVICE = ["collectives_in_any_layout", "shared_memory_between_input_and_output", "dtypes_and_operators", "objects"]
ANY_DEVICE += ["coalesced_forms", "messages", "groups_and_meshes"]
AS_GLOO = {"TUTTI_AS": "gloo", "BACKEND": "gloo"}


@pytest.fixture(scope="module")
def has_python_backends(python):
    program = "import importlib.metadata as m; print(m.version('torch').split('.')[1])"
    if int(subprocess.run([python, "-c", program], capture_output=True, check=True).stdout) < 14:
        pytest.skip("it needs torch 2.14")


def test_collectives(tutti_run):
    assert_passed(tutti_run(3, PROGRAMS / "collectives.py"), 3)


@pytest.mark.full
def test_collectives_across_hosts(torchrun):
    assert_passed(torchrun(2, 2, PROGRAMS / "collectives.py"), 4)


def test_beside_another_backend(tutti_run):
    assert_passed(tutti_run(3, PROGRAMS / "collectives.py", *ANY_DEVICE, BACKEND="cpu:tutti,cuda:gloo"), 3)


@pytest.mark.parametrize("env_of_name", [pytest.param({}, marks=pytest.mark.full), AS_GLOO], ids=["tutti", "gloo"])
def test_torchs_tools(tutti_run, env_of_name):
    assert_passed(tutti_run(3, PROGRAMS / "tools.py", TORCH_FR_BUFFER_SIZE=100, **env_of_name), 3)


@pytest.mark.parametrize("switch", [" Gloo ", ""])
def test_the_switch_decides_who_serves_gloo(python, env, run, switch):
    with Bed(1) as bed:
        env = env | {"TUTTI_AS": switch, "TUTTI_DEBUG": "info", "GLOO_SOCKET_IFNAME": "lo"}
        job = run(*bed.on(0), "tutti", "run", "-n", 2, python, PROGRAMS / "as_gloo.py", env=env, timeout=120)
    assert_passed(job.stdout, 2)
    assert job.stderr.count("Tutti serves the host tensors") == (2 if switch else 0)


def test_exit_handlers_and_daemon_threads_may_use_groups(tutti_run):
    program = """
import atexit, threading, time, torch, torch.distributed as dist
atexit.register(lambda: (dist.barrier(), print("met")))
dist.init_process_group("tutti")
group = dist.new_group()
if dist.get_rank() == 0:
    threading.Thread(target=lambda: dist.all_reduce(torch.ones(1), group=group), daemon=True).start()
    time.sleep(0.2)
"""
    assert tutti_run(2, "-c", program) == "met\n" * 2


def test_a_wrong_switch_is_named(python, env, run):
    stderr = run(python, "-c", "import torch", env=env | {"TUTTI_AS": "glue"}, check=False).stderr
    assert "TUTTI_AS is 'glue', but must be gloo" in stderr


@pytest.mark.full
def test_torchs_own_suite_passes_where_it_does_on_gloo(python, env, run, has_python_backends):
    def passed(**switch):
        with Bed(1) as bed:
            more = switch | {"GLOO_SOCKET_IFNAME": "lo"}
            output = run(*bed.on(0), python, PROGRAMS / "torch_suite.py", env=env | more, timeout=1800).stdout
        return set(re.findall(r"^(test_\w+) passed$", output, re.MULTILINE))

    on_gloo = passed()
    assert len(on_gloo) > 100
    assert on_gloo - passed(TUTTI_AS="gloo") == {"test_ddp_logging_data_cpu"}  # it wants the number of Gloo's threads


@pytest.mark.parametrize("env_of_name", [{}, pytest.param(AS_GLOO, marks=pytest.mark.full)], ids=["tutti", "gloo"])
def test_reconfigure_and_shrink(python, env, run, has_python_backends, env_of_name):
    command = ["tutti", "run", "-n", 4, "--keep-going", python, PROGRAMS / "recovery.py"]
    job = run(*command, env=env | env_of_name, check=False, timeout=120)
    assert sorted(re.findall(r"rank (\d) passed 2 checks", job.stdout)) == ["0", "2", "3"], job.stderr


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.full)])
def test_example_trains_through_a_failure(python, env, run, has_python_backends, tmp_path, victim):
    def train(name, *options):
        (folder := tmp_path / name).mkdir()
        program = [python, ROOT / "examples/train_through_failure.py", folder, "--steps=4", *options]
        return run("tutti", "run", "-n", 2, "--respawn", *program, env=env, timeout=120).stdout

    calm, output = train("calm"), train("killed", f"--kill-rank={victim}")
    assert re.search(rf"rank {1 - victim}: .*rank {victim} .* exited", output)
    starts = re.findall(rf"rank {1 - victim}, pid (\d+), goes on after step (\d+)", output)
    assert [step for _, step in starts] == ["0", "2"] and starts[0][0] == starts[1][0]
    losses = [sorted(re.findall(r"ends with a loss of (\d\S+)", text)) for text in (calm, output)]
    assert losses[0] == losses[1] and len(losses[0]) == 2


@pytest.mark.full
def test_an_old_torch_is_refused(python, env, run):
    program = "import torch; torch.__version__ = torch.torch_version.TorchVersion('2.8.0'); "
    program += (
        "torch.distributed.init_process_group('tutti', store=torch.distributed.HashStore(), rank=0, world_size=1)"
    )
    assert "needs torch 2.9 or later, but this is 2.8.0" in run(python, "-c", program, env=env, check=False).stderr


@pytest.mark.gpu
def test_cuda_tensors(tutti_run):
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("no GPU")
    assert_passed(tutti_run(3, PROGRAMS / "collectives.py", *ANY_DEVICE, DEVICE="cuda", CUDA_VISIBLE_DEVICES=0), 3)


@pytest.mark.parametrize("vendor", ["cuda", "hip", "musa"])
def test_streams_on_the_stand_in(build, tutti_run, vendor):
    if not (build / "tests/driver/libcuda.so.1").exists():
        pytest.skip("the stand-in is built only where there is a CUDA toolkit")
    assert_passed(tutti_run(2, PROGRAMS / "streams.py", VENDOR=vendor, LD_LIBRARY_PATH=build / "tests/driver"), 2)


def test_messages_of_a_vendor_that_is_off(build, tutti_run):
    if not (build / "tests/driver/libcuda.so.1").exists():
        pytest.skip("the stand-in is built only where there is a CUDA toolkit")
    env = {"VENDOR": "cuda", "TUTTI_DEVICE": "host", "LD_LIBRARY_PATH": build / "tests/driver"}
    checks = ["only_messages_pass_while_the_vendor_is_off", "messages_with_strides"]
    assert_passed(tutti_run(2, PROGRAMS / "streams.py", *checks, **env), 2)


def test_bootstrap(tutti_run):
    assert_passed(tutti_run(2, PROGRAMS / "bootstrap.py"), 2)


JOIN = "import torch.distributed as d; d.init_process_group('tutti'); d.barrier(); print('joined')"


@pytest.mark.parametrize(
    ("hosts", "differs", "message"),
    [(1, "TUTTI_SECRET", "TUTTI_SECRET differs"), (2, "XDG_CONFIG_HOME", "export TUTTI_SECRET=")],
)
def test_the_store_is_not_enough_to_join(python, env, start, tmp_path, hosts, differs, message):
    with Bed(hosts) as bed:
        first, second = (
            start(
                *bed.on(rank % hosts),
                python,
                "-c",
                JOIN,
                env=env | bed.variables(rank, 2) | {differs: tmp_path / str(rank)},
            )
            for rank in range(2)
        )
        assert message in second.finish(check=False).stderr
        assert first.poll() is None and first.output() == second.output() == ""


def test_job_on_one_host_needs_no_port_and_no_home(torchrun, tutti_run):
    program = ROOT / "tests/python/one_host.py"
    assert_passed(torchrun(1, 2, program, HOME="/proc/none", XDG_CONFIG_HOME=""), 2)
    assert_passed(tutti_run(2, program, HOME="/proc/none", XDG_CONFIG_HOME=""), 2)


@pytest.mark.parametrize(("hosts", "per_host"), [(1, 2), (2, 1), pytest.param(2, 2, marks=pytest.mark.full)])
def test_parallel_training_matches_one_process(torchrun, hosts, per_host):
    assert_passed(torchrun(hosts, per_host, PROGRAMS / "training.py"), hosts * per_host)


@pytest.mark.parametrize(("hosts", "per_host"), [(1, 3), (2, 1)])
def test_a_killed_worker_is_named_and_the_job_restarts(torchrun, hosts, per_host):
    output = torchrun(hosts, per_host, "--max-restarts=1", PROGRAMS / "restart.py")
    reports = re.findall(r"learned after (\S+) s: (.*)", output)
    assert len(reports) == hosts * per_host - 1
    assert all(float(seconds) < 2 and "rank 1 " in cause for seconds, cause in reports), reports
    assert_passed(output, hosts * per_host)


def test_the_readmes_example(python, env, run, tmp_path):
    env = env | {"PATH": f"{python.parent}:{env['PATH']}"}
    halve = partial(re.sub, "-n 4", "-n 2")  # each rank takes seconds to import torch
    assert run_readme_example(run, "PyTorch", tmp_path, edit=halve, env=env, timeout=120) == "2\n" * 2


def test_the_manuals_example_without_torch(tutti_run):
    program = code_blocks("docs/pytorch.md", "Without torch")["python"] + "    print(*data)"
    assert tutti_run(3, "-c", program) == "3.0 3.0 3.0 3.0\n" * 3


def test_example_takes_a_step(tutti_run):
    assert re.match(r"step 1: loss \d", tutti_run(1, ROOT / "examples/train_transformer.py", "--steps=1"))


@pytest.mark.full
@pytest.mark.parametrize("options", [[], ["--fsdp"]])
def test_example_learns(torchrun, options):
    losses = re.findall(r"loss (\S+),", torchrun(1, 2, ROOT / "examples/train_transformer.py", *options))
    assert float(losses[-1]) < float(losses[0]) / 4


@pytest.mark.full
def test_benchmark_runs(torchrun):
    output = torchrun(1, 2, ROOT / "bench/pytorch.py", "--rounds=1", "--seconds=0.001", "--largest=512")
    assert re.findall(r"^(\w+)\b.* [\d.]+$", output, re.MULTILINE) == ["one"] * 7 + ["allreduce"] * 5 + [
        "DDP",
        "FSDP2",
        "decode",
    ]
