"""The flags of `mpirun` for variables, output and limits: on one host, and on two through each real launcher."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from beds import Bed
from manual import ROOT
from prebuilt import from_conda, from_debian
from test_mpi import PROGRAM
from test_run import alive, await_text, lines, sh, until

LAUNCHERS = {
    "hydra": lambda: ("mpiexec.hydra", from_debian("mpiexec.hydra")),
    "open-mpi": lambda: ("mpirun.openmpi", from_debian("mpirun.openmpi")),
    "hydra-5": lambda: ("mpiexec.hydra", from_conda("mpi4py/bin/mpiexec.hydra")),
    "open-mpi-5": lambda: ("mpirun.openmpi", from_conda("openmpi/bin/mpirun")),
}
ACROSS = ["hydra", "open-mpi", *(pytest.param(name, marks=pytest.mark.full) for name in ("hydra-5", "open-mpi-5"))]
across = pytest.mark.parametrize("where", ACROSS)
everywhere = pytest.mark.parametrize("where", ["here", *ACROSS])
BOTH = sh("echo out $PMI_RANK; echo err $PMI_RANK >&2")


@pytest.fixture(scope="module")
def bed():
    with Bed(2) as bed:
        bed.remote_shell()
        yield bed


@pytest.fixture
def where():
    return "here"


@pytest.fixture
def launch(request, build, start, tmp_path, where):
    """launch(flags, *command) starts mpirun. `where` is "here", or the launcher that reaches host0 and host1."""
    prefix, path, hosts = [], os.environ["PATH"], []
    if where != "here":
        bed = request.getfixturevalue("bed")
        name, program = LAUNCHERS[where]()
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{program}" "$@"\n')
        (tmp_path / name).chmod(0o755)
        prefix, path, hosts = bed.on(0), f"{tmp_path}:{bed.folder}:{Path(program).parent}:{path}", ["-H", "host0,host1"]

    def launch(flags, *command, env=None, **options):
        words = [*(hosts if "-H " not in flags else []), *shlex.split(flags), *command]
        env = {"PATH": path} | (env or {})
        return start(*prefix, "env", "-C", tmp_path, build / "lib/tutti/mpi/bin/mpirun", *words, env=env, **options)

    return launch


@pytest.fixture
def mpirun(launch):
    return lambda *words, check=True, **options: launch(*words, **options).finish(check=check)


@pytest.fixture
def compile_mpi(build, run, tmp_path):
    def compile_mpi(statements):
        source = "#include <stdlib.h>\n" + PROGRAM % ("", statements)
        run(build / "bin/tutti-mpicc", "-xc", "-", "-o", tmp_path / "program", input=source)
        return tmp_path / "program"

    return compile_mpi


# ---- The table


def test_the_page_is_current(build, run, tmp_path):
    page = (ROOT / "docs/mpirun.md").read_text()
    (tmp_path / "page").write_text(page.partition("\n## Flags\n")[0])
    run(sys.executable, ROOT / "package/pages.py", "mpirun", build / "bin/tutti", tmp_path / "page")
    assert "| `-wdir`, `-wd` | FOLDER | where this program starts |" in page
    assert page == (tmp_path / "page").read_text(), "run: cmake --build build --target mpirun_page"


def test_every_flag_of_the_real_launchers_is_known(mpirun, run):
    def dashed(pattern, text):
        return {word.lstrip("-") for found in re.findall(pattern, text) for word in re.split("[|/]", found)}

    manual = run(from_debian("mpirun.openmpi"), "--allow-run-as-root", "--help", "all").stdout
    theirs = dashed(r"(?m)^ {0,3}(-[-\w|]+)", manual)
    for hydra in from_debian("mpiexec.hydra"), from_conda("mpi4py/bin/mpiexec.hydra"):
        theirs |= dashed(r"(?m)^    (-[-\w/]+)", run(hydra, "--help").stdout)
    manual = from_conda("openmpi/share/prte/help-prterun.txt").read_text().partition("\n[dvm]")[0]
    theirs |= dashed(r'"(--\w[-\w]*\w)[" ]', manual)
    ours = dashed(r"[ ,] (-[-\w]+)", mpirun("--help").stdout)
    assert len(theirs) > 150 and sorted(theirs - ours) == []


def test_each_refusal_has_advice_and_each_idle_flag_is_accepted(mpirun):
    idle, refused = mpirun("--help").stdout.partition("Accepted, with no effect:")[2].split("Refused:")

    def uses(section):
        for names, value in re.findall(r"(?s)\n  (-.*?)( VALUE)?\n      ", section):
            for name in re.split(r",\s+", names):
                yield name + ("" if not value else "=1" if " " in name else " 1")

    result = mpirun(f"-n 1 {' '.join(uses(idle))} echo ran")
    assert (result.stdout, result.stderr) == ("ran\n", "")
    assert len(list(uses(refused))) > 20
    for flag in uses(refused):
        result = mpirun(f"{flag} echo ran", check=False)
        assert result.returncode == 2 and re.fullmatch(f"mpirun: {flag} is not supported: .+\n", result.stderr)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output loud", "--output has no 'loud'"),
        ("--output dir", "--output dir needs FOLDER"),
        ("-prepend-pattern %x", "after % comes r"),
        ("--timeout soon", "--timeout must be a whole number"),
        ("--stdin 1", "no such rank"),
        ("--stdin all", "let each rank open the file"),
        ("-usize many", "-usize or MPIEXEC_UNIVERSE_SIZE must be"),
        ("--prepend-env PATH /x", "like PATH[:]"),
        ("-configfile /dev/null", "no program or other such file can follow"),
        ("-H a;b", "-H: 'a;b' is not a valid host name"),
    ],
)
def test_mistakes(mpirun, flags, message):
    result = mpirun(f"-n 1 {flags} true", check=False)
    assert result.returncode == 2 and message in result.stderr


def test_programs_from_a_file(mpirun, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/say").symlink_to("/bin/echo")
    text = "# two programs\r\n-n 2 -env A a \\\r\n  printenv A\r\n\r\n-path tools say b // c\r\n"
    (tmp_path / "programs").write_bytes(text.encode())
    assert lines(mpirun("-l -configfile programs").stdout) == ["[0] a", "[1] a", "[2] b // c"]


# ---- Places and variables

PLACE = "$PMI_RANK/$PMI_SIZE $MPI_LOCALRANKID/$MPI_LOCALNRANKS"
PLACE_TOO = "$OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK/$OMPI_COMM_WORLD_LOCAL_SIZE"
SUM = """int sum, *number, found;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, ALL);
    MPI_Comm_get_attr(ALL, MPI_APPNUM, &number, &found);
    printf("%d %s sum %d program %d\\n", rank, getenv("PLACE"), sum, found ? *number : -1)"""


@pytest.mark.parametrize(
    ("where", "flags", "hosts"),
    [
        ("here", "", "00000"),
        *(
            pytest.param(where, flags, hosts, marks=[pytest.mark.full] * where.endswith("5"))
            for where in LAUNCHERS
            for flags, hosts in [
                ("-H host0:3,host1:4", "00011"),
                ("-H host1:3,host0:2", "11100"),
                ("-H host0:3,host1:3 --map-by node", "01010"),
                ("-H host1,host0,host1,host1,host0 --map-by seq", "10110"),
            ]
        ),
    ],
)
def test_each_rank_knows_its_place_by_both_families_names(mpirun, compile_mpi, where, flags, hosts):
    host = "$(hostname)" if where != "here" else "host0"
    command = *sh(f'PLACE="{host} {PLACE} {PLACE_TOO}" exec "$0"'), compile_mpi(SUM)
    output = mpirun(f"{flags} -n 2", *command, ":", "-n", 3, *command).stdout
    places = [f"{rank}/5 {hosts[:rank].count(host)}/{hosts.count(host)}" for rank, host in enumerate(hosts)]
    assert lines(output) == [
        f"{rank} host{hosts[rank]} {place} {place} sum 10 program {int(rank >= 2)}" for rank, place in enumerate(places)
    ]


@across
def test_slots_that_are_left_take_spawned_processes(mpirun, compile_mpi):
    statements = """MPI_Comm other; char host[MPI_MAX_PROCESSOR_NAME], self[4096] = ""; int length;
        MPI_Comm_get_parent(&other);
        MPI_Get_processor_name(host, &length);
        printf("%s %s\\n", other == MPI_COMM_NULL ? "parent" : "child", host);
        if (other == MPI_COMM_NULL && readlink("/proc/self/exe", self, sizeof self - 1) > 0)
            MPI_Comm_spawn(self, MPI_ARGV_NULL, 3, MPI_INFO_NULL, 0, ALL, &other, MPI_ERRCODES_IGNORE);
        MPI_Comm_disconnect(&other)"""
    output = mpirun("-H host0:2,host1:2 -n 1", compile_mpi(statements)).stdout
    assert lines(output) == ["child host0", "child host1", "child host1", "parent host0"]


@pytest.mark.parametrize("inner", ["mpiexec.hydra", "mpirun.openmpi --allow-run-as-root --oversubscribe"])
def test_a_launcher_that_a_rank_starts_makes_a_job_of_its_own(mpirun, compile_mpi, inner):
    """The inner job's rank 0 has the same rank and size as the outer one's."""
    from_debian(inner.split()[0])
    result = mpirun("-n 2 -x PLACE=in", *sh(f'[ $RANK = 1 ] || exec {inner} -n 2 "$0"'), compile_mpi(SUM))
    assert (lines(result.stdout), result.stderr) == (["0 in sum 1 program 0", "1 in sum 1 program 0"], "")


def test_the_variables_stay_out_of_other_jobs(build, mpirun, job):
    show = sh("env | grep -cE '^(OMPI_COMM|PMI_[RS]|MPI_LOCAL)'; true")
    assert mpirun("-n 1", *show).stdout == "9\n"
    assert job(1, *show).stdout == mpirun("-n 1 --keep-mpi", *show).stdout == "0\n"
    assert mpirun("-n 2", build / "bin/tutti", "run", "-n", 1, *show).stdout == "0\n0\n"


@across
def test_each_host_binds_its_own_ranks(mpirun, tmp_path):
    if len(processors := sorted(os.sched_getaffinity(0))[:2]) < 2:
        pytest.skip("needs two processors")
    (tmp_path / "places").write_text("rank 0=host1 slot=1\nrank 1=host0 slot=0\nrank 2=host1 slot=0\n")
    show = sh("echo $PMI_RANK $(hostname) $(grep Cpus_allowed_list /proc/self/status | cut -f2)")
    result = mpirun("-rf places --mca rmaps_rank_file_physical 0 --use-hwthread-cpus --report-bindings", *show)
    reported = re.findall(r"(?m)^rank (\d) on (\w+): .*processor (\d+)$", result.stderr)
    assert [tuple(line.split()) for line in lines(result.stdout)] == sorted(reported)
    assert [host for _, host, _ in sorted(reported)] == ["host1", "host0", "host1"]
    assert sorted(reported)[0][2] != sorted(reported)[1][2] == sorted(reported)[2][2]

    output = mpirun(f"-ppn 2 --rank-by node -bind-to user:{processors[1]},{processors[0]}", *show).stdout
    assert lines(output) == [f"{rank} host{rank % 2} {processors[1 - rank // 2]}" for rank in range(4)]


@everywhere
def test_flags_that_set_variables(mpirun):
    flags = "-x 'MY_*' --unset-env MY_B --prepend-env MY_A[:] 0 --append-env MY_A[,] 2 -usize 7 -g 2 -ppn 2"
    env = {"MY_A": 1, "MY_B": "b", "MY_C": "c d", "CUDA_VISIBLE_DEVICES": "7,5,3"}
    show = sh("echo $MY_A ${MY_B-none} $MY_C $MPIEXEC_UNIVERSE_SIZE $CUDA_VISIBLE_DEVICES")
    output = mpirun(f"{flags} -x CUDA_VISIBLE_DEVICES", *show, env=env).stdout
    assert set(output.splitlines()) == {"0:1,2 none c d 7 7,5", "0:1,2 none c d 7 3"}


@everywhere
def test_each_program_may_export_its_own_value(mpirun):
    show = sh("echo $PMI_RANK $A $B $C")
    flags = "--mca mca_base_env_list 'B=b;C' -x A=first"
    output = mpirun(flags, *show, ":", "-x", "A=second", *show, ":", *show, env={"C": "c"}).stdout
    assert lines(output) == ["0 first b c", "1 second b c", "2 first b c"]


def test_files_of_flags(mpirun, tmp_path):
    (tmp_path / "a").write_text("# for our cluster\r\n-x A=1 --mca pml ob1\r\n\r\n  btl_tcp_if_include = lo\r\n")
    (tmp_path / "b").write_text('-x B="2"\n')
    show = sh("echo $A $B $TUTTI_SOCKET_IFNAME")
    assert mpirun(f"-n 1 --tune {tmp_path}/a,{tmp_path}/b", *show).stdout == "1 2 =lo\n"
    for text, words in (("\nstray", "b:2: 'stray' is neither"), (f"--tune {tmp_path}/b", "cannot name another")):
        (tmp_path / "b").write_text(text)
        assert words in mpirun(f"--tune {tmp_path}/b true", check=False).stderr


def test_the_universe_may_be_the_slots(mpirun):
    show = sh("echo ${MPIEXEC_UNIVERSE_SIZE-none}")
    assert mpirun("-n 1 -H localhost:6", *show, env={"MPIEXEC_UNIVERSE_SIZE": "SYSTEM"}).stdout == "6\n"
    assert mpirun("-n 1 -usize infinite", *show, env={"MPIEXEC_UNIVERSE_SIZE": 3}).stdout == "none\n"


@across
def test_variables_that_are_sent_to_another_host(mpirun):
    show = sh("echo $PMI_RANK $A $B $C $TUTTI_STALL")
    env = {"A": "a", "B": "b", "C": "c", "TUTTI_STALL": 9}
    output = mpirun("-H host1:3 -genvlist A -x C -envnone", *show, ":", "-envall", *show, ":", *show, env=env).stdout
    assert lines(output) == ["0 c 9", "1 a b c 9", "2 a c 9"]


# ---- Input and output


@everywhere
def test_output_to_files_by_pattern(mpirun, tmp_path):
    for name in "out.0", "errors":
        (tmp_path / name).write_text("of the last job\n")
    result = mpirun("-n 2 -wdir / -outfile-pattern out.%r -errfile-pattern errors -prepend-pattern '%r%% '", *BOTH)
    assert result.stdout == "" and "err " not in result.stderr
    assert [(tmp_path / f"out.{rank}").read_text() for rank in (0, 1)] == ["0% out 0\n", "1% out 1\n"]
    assert lines((tmp_path / "errors").read_text()) == ["0% err 0", "1% err 1"]


@everywhere
def test_output_is_copied_to_a_folder(mpirun, tmp_path):
    result = mpirun("-n 2 --output-filename 'my 100%r/log'", *BOTH)
    assert lines(result.stdout) == ["out 0", "out 1"] and "err 1\n" in result.stderr
    files = {str(file.relative_to(tmp_path / "my 100%r")): file.read_text() for file in tmp_path.glob("my*/*/*/*/*")}
    assert files == {f"log/1/rank.{rank}/std{name}": f"{name} {rank}\n" for rank in (0, 1) for name in ("out", "err")}


@everywhere
def test_merged_and_stamped_output_of_one_rank(mpirun):
    result = mpirun("-n 2 --output tag,time,merge -output-from 1", *BOTH)
    stamp = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert sorted(re.findall(f"(?m)^{stamp} (.*)", result.stdout)) == ["[1] err 1", "[1] out 1"]
    assert result.stdout.count("\n") == 2 and "err " not in result.stderr


def test_one_file_for_each_rank_and_no_copy(mpirun, tmp_path):
    result = mpirun("-n 1 --output file=log:nocopy", *BOTH)
    assert (result.stdout, result.stderr, lines((tmp_path / "log.0").read_text())) == ("", "", ["err 0", "out 0"])


@pytest.mark.parametrize(("file", "cause"), [("/dev/full", "No space left"), ("/dev/null/%r", "'/dev/null/0'")])
def test_a_file_that_cannot_be_written_fails_the_job(mpirun, file, cause):
    result = mpirun(f"-n 1 -outfile-pattern {file} echo", check=False)
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize(("where", "reader"), [("here", 1), ("here", "none"), ("open-mpi", 1), ("hydra", "none")])
def test_who_gets_input(mpirun, reader):
    script = '[ $PMI_RANK = "$0" -o $PMI_RANK = 0 ] && read word; echo $PMI_RANK $word'
    output = mpirun(f"-n 2 --stdin {reader}", *sh(script), reader, input="text\n").stdout
    assert lines(output) == ["0", "1 text" if reader == 1 else "1"]


# ---- The time limit


@everywhere
def test_time_limit_ends_ranks_that_ignore_it(launch):
    process = launch("-n 2", *sh("trap '' TERM; echo $$; while :; do sleep 0.1; done"), env={"MPIEXEC_TIMEOUT": 1})
    result = process.finish(check=False)
    assert result.returncode == 110 and result.stderr.endswith(": the job has reached its time limit of 1 s\n")
    until(lambda: not any(map(alive, re.findall(r"(?m)^\d+$", result.stdout))), "the end of the ranks")


@everywhere
def test_time_limit_shows_what_the_ranks_wait_for(launch, compile_mpi):
    """A loaded machine may not start the job in time, so the limit grows until it has."""
    program = compile_mpi('if (rank == 1) puts("started"), fflush(stdout), pause(); MPI_Barrier(ALL)')
    for seconds in 2, 8, 32:
        result = launch(f"-n 2 --timeout 0:{seconds} --get-stack-traces", program).finish(check=False)
        if re.search(r": +0 .* waiting .*[Bb]arrier", result.stderr):
            break
    else:
        pytest.fail(result.stderr)
    assert result.returncode == 110 and "started" in result.stdout
    assert re.search(r": rank 1 \(host .*\)\n(.*\n)*.*:   main \(", result.stderr), result.stderr


@everywhere
def test_a_job_within_its_limit_keeps_its_status(mpirun):
    assert (
        mpirun("-n 1 --timeout 600", *sh("sleep 1.2; exit 3"), env={"MPIEXEC_TIMEOUT": 1}, check=False).returncode == 3
    )


@across
def test_a_signal_passes_through_the_time_limit(launch):
    process = launch("-n 2 --timeout 600", *sh("echo ready; exec sleep 600"))
    await_text(process, "ready", 2)
    process.terminate()
    assert "time limit" not in process.finish(check=False).stderr


def test_time_limit_of_tutti_run(job):
    assert job(2, "--timeout", 1, "--respawn", "sleep", 600, check=False).returncode == 110
    job(1, "sleep", 1.2, env={"MPIEXEC_TIMEOUT": 1})
