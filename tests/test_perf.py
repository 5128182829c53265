"""`tutti perf`, and its names from nccl-tests."""

import json
import math
import os
import re
import signal
import time
from collections import namedtuple
from xml.etree import ElementTree

import pytest

# Each one's program, and its bus bandwidth over its algorithm bandwidth on three ranks.
OPERATIONS = {
    "allreduce": ("all_reduce_perf", 4 / 3),
    "reduce": ("reduce_perf", 1),
    "broadcast": ("broadcast_perf", 1),
    "allgather": ("all_gather_perf", 2 / 3),
    "reduce_scatter": ("reduce_scatter_perf", 2 / 3),
    "alltoall": ("alltoall_perf", 2 / 3),
    "gather": ("gather_perf", 2 / 3),
    "scatter": ("scatter_perf", 2 / 3),
    "sendrecv": ("sendrecv_perf", 1),
    "scan": ("scan_perf", 1),
    "exscan": ("exscan_perf", 1),
}
REDUCTIONS = {"allreduce", "reduce", "reduce_scatter", "scan", "exscan"}
ROOTED = {"reduce", "broadcast", "gather", "scatter"}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["f8e4m3", "f8e5m2", "half", "bfloat16", "float", "double"]
ARITHMETIC = ["sum", "prod", "max", "min", "avg", "mulsum"]
BITS = ["band", "bor", "bxor", "land", "lor", "lxor"]
PAIRS = {(kind, op) for kind in INTEGERS + FLOATS for op in ARITHMETIC} | {(k, op) for k in INTEGERS for op in BITS}

Row = namedtuple("Row", "size count type op root time algbw busbw wrong time2 algbw2 busbw2 wrong2")


def table(result):
    return [Row(*line.split()) for line in result.stdout.splitlines() if line and not line.startswith("#")]


def checked_table(result):
    rows = table(result)
    assert {(row.wrong, row.wrong2) for row in rows} == {("0", "0")}
    assert "# Out of bounds values : 0 OK\n" in result.stdout
    return rows


@pytest.fixture
def perf(build, run, job):
    """perf("allreduce -g 2", *more) runs alone, or with `processes` under the launcher."""

    def perf(words, *more, processes=0, **options):
        command = [build / "bin/tutti", "perf", *words.split(), *more]
        return job(processes, *command, **options) if processes else run(*command, **options)

    return perf


@pytest.mark.quick
def test_the_layout_is_that_of_nccl_tests(perf):
    output = perf("allreduce -g 2 -b 8 -e 1M -f 8").stdout
    assert "# nThread 1 nGpus 2 minBytes 8 maxBytes 1048576 step: 8(factor) warmup iters: 1 iters: 20 " in output
    assert (
        "#                                                              out-of-place                       in-place"
        "          \n"
        "#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw"
        "  #wrong \n"
        "#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)"
        "         \n"
    ) in output
    outcome = r"  [ \d.]{7}  [ \d.]{6}  [ \d.]{6}       0"
    rows = "".join(f"{8**i:12}  {8**i // 4:12}     float     sum      -1{outcome * 2}\n" for i in range(1, 7))
    assert re.search(rows + r"# Out of bounds values : 0 OK\n# Avg bus bandwidth    : [\d.e-]+ \n#\n", output)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_type_operator_and_root(perf, operation):
    rows = checked_table(perf(f"{operation} -d all -o all -r all -b 4800 -e 4800 -n 1 -w 0", processes=3))
    pairs = PAIRS if operation in REDUCTIONS else {(kind, "none") for kind in INTEGERS + FLOATS}
    roots = ["0", "1", "2"] if operation in ROOTED else ["-1"]
    assert sorted(row[2:5] for row in rows) == sorted((*pair, root) for pair in pairs for root in roots)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_programs_and_their_figures(build, run, tmp_path, operation):
    program, factor = OPERATIONS[operation]
    file = tmp_path / "results.json"
    result = run(build / "bin" / program, "-g", 3, "-b", 1000, "-e", "1M", "-f", 30, "-n", 2, "-u", 1, "-J", file)
    in_blocks = factor < 1
    sizes = [960, 30000, 900000] if in_blocks else [1000, 30000, 900000]
    assert [int(row.size) for row in checked_table(result)] == sizes
    report = json.loads(file.read_text())
    assert [row["count"] for row in report["results"]] == [size // (12 if in_blocks else 4) for size in sizes]
    outcomes = [(row["size"], row[side]) for row in report["results"] for side in ("out_of_place", "in_place")]
    for size, outcome in outcomes:
        assert outcome["alg_bw"] == pytest.approx(size / outcome["time"] / 1000)
        assert outcome["bus_bw"] == pytest.approx(outcome["alg_bw"] * factor)
    mean = sum(outcome["bus_bw"] for _, outcome in outcomes) / len(outcomes)
    assert report["average_bus_bandwidth"] == {"bandwidth": pytest.approx(mean), "okay": "unchecked"}
    assert float(re.search(r"Avg bus bandwidth +: (\S+)", result.stdout)[1]) == pytest.approx(mean, rel=1e-5)


@pytest.mark.parametrize(("processes", "threads", "each"), [(0, 1, 1), (0, 3, 1), (0, 1, 19), (2, 2, 2)])
def test_processes_times_threads_times_ranks(perf, processes, threads, each):
    result = perf(f"allreduce -t {threads} -g {each} -d all -o all -b 512 -e 512 -n 1", processes=processes)
    assert len(checked_table(result)) == len(PAIRS)
    ranks = re.findall(r"^#  Rank +(\d+) Group  0 Pid +(\d+)", result.stdout, re.MULTILINE)
    assert [int(rank) for rank, _ in ranks] == list(range(max(processes, 1) * threads * each))
    assert len({pid for _, pid in ranks}) == max(processes, 1)


@pytest.mark.parametrize("operation", ["reduce_scatter", "sendrecv"])
@pytest.mark.parametrize("flags", ["-m 3", "-z 1 -m 2 -g 2", "-z 3 -a 3", "-a 0 -c 3 -w 0", "-a 2 -T 30 -p 1 -G 0"])
def test_ways_of_calling(perf, operation, flags):
    assert len(checked_table(perf(f"{operation} -b 0 -e 256K -f 64 -n 3 {flags}", processes=2))) == 5


def test_barrier_has_one_row(build, run):
    (row,) = table(run(build / "bin/barrier_perf", "-t", 2, "-d", "all"))
    assert (row[:5], row.wrong) == (("0", "0", "none", "none", "-1"), "N/A")
    assert float(row.time) > 0


def test_defaults_steps_and_cycles(perf):
    assert [row[:5] for row in checked_table(perf("reduce"))] == [("33554432", "8388608", "float", "sum", "0")]
    assert [row.size for row in table(perf("allreduce -b 4 -e 25 -i 10 -N 2"))] == ["4", "12", "24"] * 2
    assert [(row.wrong, row.wrong2) for row in table(perf("allreduce -b 8 -e 8 -c 0"))] == [("N/A", "N/A")]
    assert re.search(r"cputime.* timestamp\n.*\n.* 0  20\d\d-.*:\d\d\n", perf("allreduce -b 8 -e 8 -S 1 -C 1").stdout)


@pytest.mark.parametrize(
    "size", ["1M", "1m", "1MB", "1MiB", " 1 mib\r", "1024k", "1048576", "1048576B", ".0009765625G"]
)
def test_sizes_as_typed(perf, size):
    assert [row.size for row in table(perf("allreduce -n 1", "-b", size, f"--maxbytes={size}"))] == ["1048576"]


def test_names_as_typed(perf):
    (row,) = checked_table(perf("--minbytes 64 -e64 --ngpus=2 Reduce-Scatter --datatype Float16 --op", "MAX\r"))
    assert row[:4] == ("64", "16", "half", "max")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name an operation"),
        ("alreduce", "did you mean 'allreduce'"),
        ("allreduce 8", "unexpected argument '8'"),
        ("allreduce --minbyts=8", "unknown option '--minbyts'; did you mean '--minbytes'"),
        ("allreduce -Q", "unknown option '-Q'"),
        ("allreduce -b", "-b needs a value"),
        *[
            (f"allreduce -b {size}", "-b (--minbytes) must be a size")
            for size in ("M", "1X", "-1", "nan", "1e30", "1,5M")
        ],
        ("allreduce -e 1M", "-b (33554432 bytes) is more than -e"),
        ("allreduce -e 512T", "-e is too large"),
        ("allreduce -i 0", "-i (--stepbytes) must be at least"),
        ("allreduce -f 1.5", "-f (--stepfactor) must be a whole number"),
        ("allreduce -n 0", "-n (--iters) must be a whole number from 1"),
        ("allreduce -t 64 -g 64", "at most 1024"),
        ("allreduce -d flaot", "did you mean 'float'"),
        ("allreduce -o mean", "unknown operator 'mean'"),
        ("allreduce -o band", "-o band takes integers"),
        ("broadcast -g 2 -r 2", "the ranks are 0 to 1"),
        ("allreduce -G 1", "-G (--cudagraph) is not supported"),
        ("allreduce -R 3", "-R (--local_register) must be a whole number from 0"),
        ("allreduce --plot", "--plot needs a value"),
        ("barrier --plot /dev/null", "barrier has no size"),
        *[(f"reduce -{flag} all --plot /dev/null", "--plot draws one type") for flag in "dor"],
        ("allreduce -N 0 --plot /dev/null", "with -N 0 it never does"),
    ],
)
def test_bad_flags(perf, words, cause):
    result = perf(words, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_help_lists_what_can_be_chosen(perf):
    assert {*OPERATIONS, *INTEGERS, *FLOATS, *ARITHMETIC, *BITS, "--minbytes"} <= set(perf("--help").stdout.split())


def test_json_keeps_earlier_results_and_any_file_name(perf, tmp_path):
    file = tmp_path / os.fsdecode(b'"odd\x1b\xff.json')
    file.write_text("earlier")
    assert "\x1b" not in perf("allreduce -b 8 -e 8 -J", file, processes=2).stdout
    assert file.read_text() == "earlier"
    (new,) = set(tmp_path.iterdir()) - {file}
    report = json.loads(new.read_text())
    assert [device["rank"] for device in report["config"]["devices"]] == [0, 1]
    assert (report["out_of_bounds"], report["errors"]) == ({"count": 0, "okay": "true"}, [])
    result = perf("allreduce -J", tmp_path / "absent/results.json", check=False)
    assert result.returncode == 1
    assert "No such file" in result.stderr


def read_plot(file):
    """Its texts with their places, and the points of each line."""
    picture = ElementTree.parse(file)
    texts = {text.text: (float(text.get("x")), float(text.get("y"))) for text in picture.iterfind(".//{*}text")}
    lines = [line.get("points").split() for line in picture.iterfind(".//{*}polyline")]
    return texts, [[tuple(map(float, point.split(","))) for point in line] for line in lines]


def test_the_plot_has_each_least_time_where_its_axes_say(perf, tmp_path):
    file, results = tmp_path / "plot.svg", tmp_path / "results.json"
    file.write_text("earlier")
    perf("allgather -b 8 -e 512K -f 16 -n 2 -N 2 --plot", file, "-J", results, processes=2)
    rows = json.loads(results.read_text())["results"]
    texts, lines = read_plot(file)
    assert any(text.endswith(": allgather of float, 2 ranks") for text in texts)
    units = {"ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6}
    marks = [(text.split(), y - 4) for text, (_, y) in texts.items() if re.fullmatch(r"\d+ [num]?s", text)]
    ((number, unit), bottom), (_, above) = marks[:2]
    left, right = texts["128 B"][0], texts["512 KiB"][0]
    for line, side in zip(lines, ("out_of_place", "in_place"), strict=True):
        for (x, y), size in zip(line, (128, 2048, 32768, 524288), strict=True):
            least = min(row[side]["time"] for row in rows if row["size"] == size)
            assert x == pytest.approx(left + (right - left) * math.log2(size / 128) / 12, abs=0.2)
            assert int(number) * units[unit] * 10 ** ((bottom - y) / (bottom - above)) == pytest.approx(least, rel=0.02)


def test_a_plot_of_one_size_on_a_host_of_any_name(build, run, unshare, tmp_path):
    rename = r"""printf '<a>&\033\377' >/proc/sys/kernel/hostname && exec "$@" """
    command = [build / "bin/all_reduce_perf", "-b", 8, "-e", 8, "--plot", tmp_path / "plot.svg"]
    run(*unshare("--uts"), "sh", "-c", rename, "sh", *command)
    texts, lines = read_plot(tmp_path / "plot.svg")
    assert any(text.endswith(" on <a>&??: allreduce of float, sum, 1 rank") for text in texts)
    assert [[x for x, _ in line] for line in lines] == [[texts["8 B"][0]]] * 2


@pytest.mark.parametrize(
    ("size", "path", "rows", "cause"),
    [
        (8, "absent/plot.svg", 0, "cannot create 'absent/plot.svg' for --plot: No such file"),
        (8, "/dev/full", 1, "cannot write '/dev/full' for --plot: No space"),
        (0, "plot.svg", 1, "every row has size 0"),
    ],
)
def test_a_plot_that_cannot_be_made(perf, tmp_path, size, path, rows, cause):
    result = perf(f"allreduce -b {size} -e {size} --plot {path}", cwd=tmp_path, check=False)
    assert (result.returncode, len(table(result))) == (1, rows)
    assert cause in result.stderr


@pytest.mark.parametrize(("flag", "answer"), [(0, "private"), (1, "shared"), (2, "shared")])
def test_registered_buffers_come_from_the_allocator(build, perf, run, tmp_path, flag, answer):
    (tmp_path / "spy.c").write_text("""
        #include <dlfcn.h>
        #include <stdio.h>
        #include <tutti.h>
        tutti_status tutti_alltoall(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                    tutti_request **request) {
            __typeof__(tutti_alltoall) *real = dlsym(RTLD_NEXT, "tutti_alltoall");
            fputs(tutti_mem_key(send, 1) && tutti_mem_key(recv, 1) ? "shared\\n" : "private\\n", stderr);
            return real(comm, send, recv, count, type, request);
        }""")
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{build}/include", "spy.c", "-o", "spy.so", cwd=tmp_path)
    env = {"LD_PRELOAD": tmp_path / "spy.so"}
    result = perf(f"alltoall -R {flag} -b 64 -e 256K -f 64 -n 2", processes=2, env=env)
    assert len(checked_table(result)) == 3
    assert set(result.stderr.split()) == {answer}


@pytest.mark.parametrize(
    ("env", "groups"),
    [
        ({"NCCL_TESTS_SPLIT": "mod 2"}, "0101"),
        ({"NCCL_TESTS_SPLIT": "/0b10"}, "0011"),
        ({"NCCL_TESTS_SPLIT_MASK": "0x2"}, "0022"),
    ],
)
def test_split(perf, env, groups):
    result = perf("allgather -b 256 -e 256", processes=4, env=env)
    assert re.findall(r"Group +(\d)", result.stdout) == list(groups)
    assert [row.count for row in checked_table(result)] == ["32"]


@pytest.mark.parametrize(("name", "value"), [("SPLIT", "MOD 0"), ("SPLIT", "8"), ("MIN_BW", "fast")])
def test_bad_variables(perf, name, value):
    result = perf("allreduce", env={f"NCCL_TESTS_{name}": value}, check=False)
    assert result.returncode == 2
    assert f"NCCL_TESTS_{name} must be" in result.stderr


@pytest.mark.parametrize(("least", "status", "verdict"), [("0", 0, "OK"), ("1e9", 1, "FAILED")])
def test_least_bandwidth(perf, least, status, verdict):
    result = perf("allreduce -g 2 -b 8 -e 8", env={"NCCL_TESTS_MIN_BW": least}, check=False)
    assert result.returncode == status
    assert re.search(rf"Avg bus bandwidth +: \S+ {verdict}\n", result.stdout)


def test_one_wrong_bit_is_found_in_every_type_and_operator(build, perf, run, tmp_path):
    (tmp_path / "fault.c").write_text("""
        #include <dlfcn.h>
        #include <tutti.h>
        tutti_status tutti_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                  tutti_op op, int root, tutti_request **request) {
            __typeof__(tutti_reduce) *real = dlsym(RTLD_NEXT, "tutti_reduce");
            tutti_status status = real(comm, send, recv, count, type, op, root, request);
            ((char *)recv)[(count - 1) * tutti_type_size(type)] ^= 1;
            return status;
        }""")
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{build}/include", "fault.c", "-o", "fault.so", cwd=tmp_path)
    env = {"LD_PRELOAD": tmp_path / "fault.so"}
    result = perf("reduce -d all -o all -r 1 -b 40000 -e 40000 -n 1", processes=2, env=env, check=False)
    assert result.returncode == 1
    assert [(row.wrong, row.wrong2) for row in table(result)] == [("1", "1")] * len(PAIRS)
    assert f"# Out of bounds values : {2 * len(PAIRS)} FAILED\n" in result.stdout
    assert "rank 1: wrong result, first at element 9999: reduce of 10000 float, operator sum, in place" in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_or_stalled_rank_is_named(build, start, tmp_path, ending):
    tutti, file = build / "bin/tutti", tmp_path / "results.json"
    job = start(tutti, "run", "-n", 2, tutti, "perf", "allreduce", "-b", "1M", "-e", "1M", "-N", 0, "-T", 1, "-J", file)
    while " float " not in job.output():
        assert job.poll() is None, job.output(2)
        time.sleep(0.01)
    os.kill(int(re.search(r"Rank  1 Group  0 Pid +(\d+)", job.output())[1]), ending)
    result = job.finish(check=False)
    assert result.returncode != 0
    assert re.search(r"tutti perf: .*rank 1", result.stderr)
    report = json.loads(file.read_text())
    assert report["results"]
    assert "rank 1" in report["errors"][0]
