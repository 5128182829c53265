"""The MPI face, through programs built as a user would build them."""

import fcntl
import os
import re
import shutil
import time
from pathlib import Path

import pytest
from beds import Bed
from prebuilt import from_debian
from test_network import wait_until

pytestmark = pytest.mark.checked

asan, tsan, slow, quick = pytest.mark.asan, pytest.mark.tsan, pytest.mark.full, pytest.mark.quick

CHECKS = re.findall(r"X\((\w+)\)", (Path(__file__).parent / "mpi/checks.h").read_text())
PROPERTIES = ["datatypes", "matching", "queues", "collectives", "files", "windows", "partitions"]
AT_SCALE = ["in_pieces", "many_communicators", "many_shadows", "file_calls"]
RUN_APART = ["full_disk", "huge_file", "file_split_locks", "file_full_server"]  # here, or by `nfs`
FAULTS = [name for name in CHECKS if name.startswith("fault_")]  # test_mpi_faults.py runs these
SCENARIOS = [name for name in CHECKS if name not in (*PROPERTIES, *AT_SCALE, *RUN_APART, *FAULTS)]

PROGRAM = r"""
#include <assert.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#define ALL MPI_COMM_WORLD
%s
int main(void) {
    int rank, size, flag, in[64] = {0}, out[64] = {0};
    MPI_Status status;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(ALL, &rank);
    MPI_Comm_size(ALL, &size);
    %s;
    return MPI_Finalize();
}
"""

INTEGERS = {
    **{f"MPI_{sign.upper()}INT{bits}_T": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"MPI_{name.upper().replace(' ', '_')}": name for name in ("char", "signed char", "unsigned char", "short")},
    **{f"MPI_{name.upper().replace(' ', '_')}": name for name in ("int", "long", "long long", "unsigned")},
    **{f"MPI_UNSIGNED_{name.upper().replace(' ', '_')}": f"unsigned {name}" for name in ("short", "long", "long long")},
}
ADDRESSES = {"MPI_AINT": "MPI_Aint", "MPI_COUNT": "MPI_Count", "MPI_OFFSET": "MPI_Offset"}
FAMILIES = [
    (
        {"SUM": "a + b", "PROD": "a * b", "MIN": "a < b ? a : b", "MAX": "a > b ? a : b"},
        INTEGERS | ADDRESSES | {"MPI_FLOAT": "float", "MPI_DOUBLE": "double"},
    ),
    ({"BAND": "a & b", "BOR": "a | b", "BXOR": "a ^ b"}, INTEGERS | ADDRESSES | {"MPI_BYTE": "unsigned char"}),
    ({"LAND": "a && b", "LOR": "a || b", "LXOR": "!a != !b"}, INTEGERS | {"MPI_C_BOOL": "bool"}),
]


@pytest.fixture
def program(build, run, tmp_path):
    """program(statements, definitions) builds them into a program, between MPI_Init and MPI_Finalize."""

    def program(statements, definitions=""):
        source = PROGRAM % (definitions, statements)
        run(build / "bin/tutti-mpicc", "-xc", "-", "-Werror", "-o", tmp_path / "program", input=source)
        return tmp_path / "program"

    return program


@pytest.fixture
def checks(build, seed, full):
    """checks(name, abi, salt) is the command that runs one of mpi/checks.h. Its files go to its working folder."""

    def checks(name, abi="mpi_abi", salt=0):
        return [
            build / f"tests/checks_{abi}",
            name,
            seed + salt,
            600 if full else 50 if name in ("files", "windows", "queues", "partitions") else 200,
        ]

    return checks


@pytest.fixture
def check(checks, job, tmp_path):
    """check(ranks, name, abi) runs one. Odd and even numbers of ranks get different thread levels."""

    def check(ranks, name, abi="mpi_abi", **options):
        __tracebackhide__ = True
        job(ranks, *checks(name, abi, ranks), cwd=tmp_path, timeout=600, **options)

    return check


@asan
@pytest.mark.parametrize("name", PROPERTIES)
@pytest.mark.parametrize(
    ("ranks", "abi"),
    [
        (1, "mpi"),
        (2, "mpi_abi"),
        pytest.param(3, "mpi", marks=quick),
        (4, "openmpi"),
        pytest.param(5, "mpi_abi", marks=slow),
    ],
)
def test_property(check, ranks, name, abi):
    check(ranks, name, abi)


@asan
@pytest.mark.parametrize("name", [pytest.param(name, marks=[tsan] * name.endswith("threads")) for name in SCENARIOS])
def test_scenario(check, name, full):
    for ranks, abi in [(1, "mpi_abi"), (2, "mpi"), (2, "openmpi"), (3, "mpi_abi"), *[(5, "mpi")] * full]:
        check(ranks, name, abi)


@pytest.mark.parametrize(
    "name",
    [
        *PROPERTIES,
        "progress",
        "groups",
        "in_pieces",
        "busy_target",
        "window_errors",
        "bursts",
        "cancelled_sends",
        "cancel_races",
    ],
)
def test_over_tcp(check, name):
    check(3, name, env={"TUTTI_TRANSPORTS": "tcp"})


@pytest.mark.parametrize(
    "name", [pytest.param("collectives", marks=pytest.mark.asan), "files", "locks", "atomics", "file_pointers"]
)
def test_on_hosts_of_several_ranks(checks, start, tmp_path, name):
    hosts = [0, 1, 1, 0, 0, 1]
    command = ["env", "-C", tmp_path, *checks(name)]
    with Bed(2) as bed:
        ranks = [start(*bed.on(host), *command, env=bed.variables(rank, len(hosts))) for rank, host in enumerate(hosts)]
        for rank in ranks:
            rank.finish(timeout=600)


@pytest.mark.parametrize("name", ["windows", "files"])
def test_on_a_host_whose_ranks_connect_on_first_use(check, name):
    check(9, name)


@pytest.mark.parametrize("name", AT_SCALE)
def test_at_scale(check, name):
    check(2, name)


@slow
def test_one_call_past_2_gib(check):
    check(1, "huge_file")


FORKS = """
#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void)
{
    void *buffers[2000];
    int status = 1;
    MPI_Init(0, 0);
    for (int i = 0; i < 2000; i++)
        MPI_Alloc_mem(65536, MPI_INFO_NULL, &buffers[i]);
    for (int i = 0; i < 2000; i++)
        MPI_Free_mem(buffers[i]); /* the engine keeps a record of each, which the child frees */
    if (fork() == 0)
        _exit(0);
    wait(&status);
    return MPI_Finalize() || status;
}
"""


def test_fork_with_an_allocator_that_has_fork_handlers(build, job, run, tmp_path):
    """The program links only libmpi, since Tutti's constructors then run before jemalloc's."""
    (tmp_path / "a.c").write_text(FORKS)
    run(build / "bin/tutti-mpicc", "a.c", cwd=tmp_path)
    job(1, "env", f"LD_PRELOAD={from_debian('libjemalloc.so.2')}", tmp_path / "a.out")


def require_bindfs():
    if not (shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK)):
        pytest.skip("needs bindfs and /dev/fuse")


@pytest.mark.parametrize(
    "name",
    ["file_neighbours", "file_visibility", "file_own_writes", "file_resize", "file_recreation", "file_split_locks"],
)
def test_on_hosts_that_each_cache_a_fuse_mount(checks, start, tmp_path, name):
    require_bindfs()
    for folder in ("under", "mounted"):
        (tmp_path / folder).mkdir()
    with Bed(2) as bed:
        for host in bed.hosts:
            bed.shell(host, f"bindfs -o attr_timeout=60 {tmp_path}/under {tmp_path}/mounted")
        for rank in bed.start_ranks(start, "env", "-C", tmp_path / "mounted", *checks(name), per_host=2):
            rank.finish(timeout=600)


@pytest.mark.parametrize(
    ("name", "mount"), [("files", "bindfs under mounted"), ("full_disk", "mount -t tmpfs -o size=1m none mounted")]
)
def test_on_a_mount(build, checks, run, tmp_path, unshare, name, mount):
    if "bindfs" in mount:
        require_bindfs()
    script = f'mkdir under mounted; {mount}; cd mounted; "$@"'
    namespaces = unshare("--mount", "--pid", "--fork", "--kill-child", "--mount-proc")  # bindfs ends with them
    run(
        *namespaces,
        "sh",
        "-ec",
        script,
        "sh",
        build / "bin/tutti",
        "run",
        "-n",
        3,
        *checks(name),
        cwd=tmp_path,
        timeout=600,
    )


def test_a_denied_file(job, program, tmp_path, unshare):
    (tmp_path / "denied").touch(0)
    executable = program("""
        MPI_File file;
        MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
        MPI_File_open(ALL, "denied", MPI_MODE_WRONLY, MPI_INFO_NULL, &file)""")
    result = job(
        1, *unshare(), "setpriv", "--bounding-set=-all", "--inh-caps=-all", executable, cwd=tmp_path, check=False
    )
    assert result.returncode == 20
    assert "MPI_File_open: cannot open 'denied': Permission denied" in result.stderr


def test_finalize_syncs_a_file_that_is_left_open_and_warns_of_an_error(job, program, tmp_path):
    executable = program(
        """
        MPI_File file;
        MPI_File_open(ALL, "open", MPI_MODE_WRONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file);
        MPI_File_write(file, in, 1, MPI_INT, &status)""",
        "#include <errno.h>\nint fsync(int descriptor) { return errno = EIO, -1; }",
    )
    assert "cannot flush 'open': Input/output error" in job(1, executable, cwd=tmp_path).stderr


def test_a_rank_that_dies_with_a_lock_is_named(job, program):
    executable = program("""
        MPI_Win win;
        MPI_Win_allocate(8, 1, MPI_INFO_NULL, ALL, in, &win);
        if (rank == 1)
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Barrier(ALL);
        if (rank == 1)
            usleep(100000), _exit(0);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win)""")
    assert re.search("rank 0: MPI_Win_lock: .*rank 1", job(2, executable, check=False).stderr)


def test_every_type_and_operator(job, program):
    statements = "".join(
        f"""{{
            {c_type} mine[5], all[5] = {{0, 0, 0, 0, 1}};
            for (int i = 0; i < 5; i++)
                mine[i] = inputs[rank][i];
            MPI_Allreduce(mine, all, 4, {datatype}, MPI_{op}, ALL);
            for (int i = 0; i < 4; i++) {{
                {c_type} a = inputs[0][i], b = inputs[1][i];
                assert(all[i] == ({c_type})({expression}) && "{op} of {datatype}");
            }}
            assert(all[4] == 1);
        }}"""
        for ops, types in FAMILIES
        for op, expression in ops.items()
        for datatype, c_type in types.items()
    )
    job(2, program(statements, "int inputs[2][5] = {{-3, 0, 6, 0, 0}, {5, 0, -7, 2, 0}};"))


def test_collectives_in_place_and_with_unlike_datatypes(job, program):
    executable = program("""
        for (int pass = 0; pass < 2; pass++) {
            MPI_Comm comm = pass ? MPI_COMM_SELF : ALL;
            MPI_Comm_rank(comm, &rank);
            MPI_Comm_size(comm, &size);
            assert(!pass || (rank == 0 && size == 1));
            int last = size - 1, ranks_sum = size * last / 2;

            out[0] = rank;
            MPI_Allreduce(MPI_IN_PLACE, out, 1, MPI_INT, MPI_SUM, comm);
            assert(out[0] == ranks_sum);

            out[0] = rank + 1;
            MPI_Reduce(rank == last ? MPI_IN_PLACE : out, rank == last ? out : NULL, 1, MPI_INT, MPI_SUM, last, comm);
            assert(out[0] == (rank == last ? ranks_sum + size : rank + 1));

            MPI_Bcast(out, rank ? 1 : sizeof(int), rank ? MPI_INT : MPI_BYTE, last, comm);
            assert(out[0] == ranks_sum + size);

            for (int i = 0; i < 2 * size; i++)
                out[i] = 100 * i + rank;
            MPI_Reduce_scatter_block(MPI_IN_PLACE, out, 2, MPI_INT, MPI_SUM, comm);
            assert(out[0] == 200 * rank * size + ranks_sum && out[1] == out[0] + 100 * size);

            out[rank] = 7 + rank;
            MPI_Allgather(MPI_IN_PLACE, -1, MPI_DATATYPE_NULL, out, 1, MPI_INT, comm);
            for (int i = 0; i < size; i++)
                assert(out[i] == 7 + i);

            for (int i = 0; i < size; i++)
                in[i] = 10 * rank + i;
            MPI_Alltoall(in, sizeof(int), MPI_BYTE, out, 1, MPI_INT, comm);
            MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 1, MPI_INT, comm);
            for (int i = 0; i < size; i++)
                assert(in[i] == 10 * i + rank && out[i] == in[i]);

            MPI_Allreduce(NULL, NULL, 0, MPI_INT, MPI_SUM, comm);
            MPI_Allgather(MPI_IN_PLACE, 0, MPI_INT, NULL, 0, MPI_INT, comm);
            MPI_Barrier(comm);
        }""")
    for ranks in (1, 2, 5):
        job(ranks, executable)


@pytest.mark.quick
def test_messages(job, program):
    executable = program("""
        if (rank > 0)
            MPI_Send(in, rank, MPI_INT, 0, 10 + rank, ALL);
        for (int i = 1; i < size && rank == 0; i++) {
            MPI_Recv(out, 64, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, ALL, &status);
            MPI_Get_count(&status, MPI_INT, &flag);
            assert(flag == status.MPI_SOURCE && status.MPI_TAG == 10 + flag);
            MPI_Get_count(&status, MPI_DOUBLE, &flag);
            assert(flag == (status.MPI_SOURCE % 2 ? MPI_UNDEFINED : status.MPI_SOURCE / 2));
        }
        MPI_Barrier(ALL);

        /* A shift along a line, whose ends have no neighbour. */
        out[0] = -1;
        MPI_Sendrecv(&rank, 1, MPI_INT, rank + 1 < size ? rank + 1 : MPI_PROC_NULL, 3,
                     out, 1, MPI_INT, rank ? rank - 1 : MPI_PROC_NULL, 3, ALL, &status);
        MPI_Get_count(&status, MPI_INT, &flag);
        assert(out[0] == rank - 1 && flag == (rank > 0));
        assert(status.MPI_SOURCE == (rank ? rank - 1 : MPI_PROC_NULL) && status.MPI_TAG == (rank ? 3 : MPI_ANY_TAG));

        /* Too large to be buffered: round a ring, and to oneself. */
        static char sent[8 << 20], received[8 << 20];
        memset(sent, rank + 1, sizeof sent);
        MPI_Sendrecv(sent, sizeof sent, MPI_CHAR, (rank + 1) % size, 0,
                     received, sizeof received, MPI_CHAR, MPI_ANY_SOURCE, 0, ALL, MPI_STATUS_IGNORE);
        assert(received[sizeof received - 1] == (rank ? rank : size));
        MPI_Sendrecv(sent, sizeof sent, MPI_CHAR, 0, 0,
                     received, sizeof received, MPI_CHAR, 0, 0, MPI_COMM_SELF, &status);
        assert(memcmp(sent, received, sizeof sent) == 0)""")
    for ranks in (1, 4):
        job(ranks, executable)


def test_waitany_gives_the_oldest_request_that_is_complete(job, program):
    executable = program("""
        MPI_Request requests[3];
        for (int i = 0; i < 9; i++) {
            int slot = i;
            if (i >= 3) {
                MPI_Waitany(3, requests, &slot, &status);
                assert(status.MPI_TAG == i - 3);
            }
            MPI_Irecv(NULL, 0, MPI_INT, 0, MPI_ANY_TAG, ALL, &requests[slot]);
            MPI_Ssend(NULL, 0, MPI_INT, 0, i, ALL);
        }
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE)""")
    job(1, executable)


def test_a_generalized_request_is_complete_at_once_though_another_thread_polls(job, program):
    executable = program(
        """
        pthread_t thread;
        pthread_create(&thread, NULL, poll_on, NULL);
        for (int i = 0; i < 5000; i++) {
            MPI_Request request;
            MPI_Grequest_start(NULL, NULL, NULL, NULL, &request);
            MPI_Grequest_complete(request);
            i % 2 ? MPI_Test(&request, &flag, &status) : MPI_Testany(1, &request, in, &flag, &status);
            assert(flag);
        }
        is_over = true;
        pthread_join(thread, NULL)""",
        """#include <pthread.h>
        _Atomic bool is_over;
        int MPI_Init(int *argc, char ***argv) { return MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &(int){0}); }
        void *poll_on(void *unused) {
            while (!is_over)
                MPI_Iprobe(0, 0, ALL, &(int){0}, MPI_STATUS_IGNORE);
            return unused;
        }""",
    )
    job(1, executable)


def test_the_first_nonblocking_collective_goes_on_while_a_rank_computes(job, program, tmp_path):
    executable = program("""
        MPI_Request request;
        MPI_Iallreduce(&size, out, 1, MPI_INT, MPI_SUM, ALL, &request);
        while (rank == 0 && access("done", F_OK) != 0)
            usleep(1000);
        MPI_Wait(&request, &status);
        assert(out[0] == 4 && fopen("done", "w"))""")
    job(2, executable, cwd=tmp_path)


def test_queries_and_profiling_with_no_launcher(run, program):
    executable = program(
        r"""
        char host[MPI_MAX_PROCESSOR_NAME];
        MPI_Get_processor_name(host, &flag);
        printf("%d of %d on %.*s\n", rank, size, flag, host);
        double start = MPI_Wtime();
        usleep(20000);
        assert(MPI_Wtime() - start >= 0.02);
        assert(!MPI_Initialized(&flag) && flag && !MPI_Finalized(&flag) && !flag);
        MPI_Finalize();
        assert(!MPI_Initialized(&flag) && flag && !MPI_Finalized(&flag) && flag);
        return 0""",
        """int MPI_Init(int *argc, char ***argv) {
            int flag;
            assert(!MPI_Initialized(&flag) && !flag);
            PMPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &flag);
            return puts(flag == MPI_THREAD_MULTIPLE ? "any thread" : "one thread") < 0;
        }""",
    )
    assert run(executable).stdout == f"any thread\n0 of 1 on {os.uname().nodename}\n"


@pytest.mark.parametrize(
    ("statement", "status", "message"),
    [
        ("MPI_Bcast(in, -1, MPI_INT, 0, ALL)", 2, "MPI_Bcast: count is -1, which is negative"),
        ("MPI_Bcast(in, 1, MPI_DATATYPE_NULL, 0, ALL)", 3, "MPI_Bcast: datatype is null"),
        ("MPI_Bcast(in, 1, MPI_INT, 9, ALL)", 8, "MPI_Bcast: .*root"),
        ("MPI_Bcast(NULL, 1, MPI_INT, 0, ALL)", 1, "MPI_Bcast: buffer is NULL"),
        ("MPI_Barrier(MPI_COMM_NULL)", 5, "MPI_Barrier: comm is MPI_COMM_NULL"),
        (
            "MPI_Allreduce(in, out, 1, MPI_FLOAT, MPI_BAND, ALL)",
            10,
            "MPI_Allreduce: op is MPI_BAND, which is not defined on MPI_FLOAT",
        ),
        ("MPI_Allreduce(in, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, ALL)", 1, "recvbuf cannot be MPI_IN_PLACE"),
        ("MPI_Reduce(MPI_IN_PLACE, out, 1, MPI_INT, MPI_SUM, 0, ALL)", 1, "sendbuf cannot be MPI_IN_PLACE"),
        ("MPI_Allgather(in, 1, MPI_INT, out, 2, MPI_INT, ALL)", 2, "4 bytes, but recvcount to 8"),
        ("MPI_Send(in, 1, MPI_INT, 2, 0, ALL)", 6, "MPI_Send: dest is 2"),
        ("MPI_Recv(in, 1, MPI_INT, 0, -1, ALL, &status)", 4, "MPI_Recv: tag is -1"),
        ("MPI_Sendrecv(in, 2, MPI_INT, 1, 0, out, 1, MPI_INT, 1, 0, ALL, &status)", 15, "MPI_Sendrecv: "),
        ("MPI_Comm_rank(ALL, NULL)", 13, "MPI_Comm_rank: rank is NULL"),
        ("MPI_Init(NULL, NULL)", 16, "MPI_Init has already been called"),
        ("MPI_Abort(ALL, 7)", 7, "MPI_Abort: called with error code 7"),
        ("MPI_Abort(MPI_COMM_SELF, 256)", 1, "error code 256"),
    ],
)
def test_an_error_ends_the_job_and_both_ranks_say_why(job, program, statement, status, message):
    source = f'if (rank == 1) {{ puts("before"); {statement}; puts("after"); }}'
    result = job(2, program(f"MPI_Barrier(ALL); {source}"), check=False)  # or rank 0 may still be in MPI_Init
    assert (result.returncode, result.stdout) == (status, "before\n")
    assert re.search(f"^tutti: rank 1: .*{message}", result.stderr, re.MULTILINE)
    assert re.search(f"^tutti: rank 0: .*rank 1.*{message}", result.stderr, re.MULTILINE)


def test_a_call_after_the_end(run, program):
    result = run(program("MPI_Finalize(); MPI_Barrier(ALL)"), check=False)
    assert (result.returncode, result.stderr) == (16, "tutti: MPI_Barrier: MPI_Finalize has already been called\n")


@pytest.mark.quick
def test_unlike_calls_are_reported(job, program):
    result = job(2, program("MPI_Allreduce(in, out, 1, MPI_INT, rank ? MPI_SUM : MPI_MAX, ALL)"), check=False)
    assert result.returncode == 40
    assert "sum" in result.stderr
    assert "max" in result.stderr


def test_a_write_that_waits_for_a_lock_names_the_file(start, program, tmp_path):
    path = tmp_path / "held"
    source = f"""MPI_File file; MPI_File_open(ALL, "{path}", MPI_MODE_RDWR, MPI_INFO_NULL, &file);
                 MPI_File_write(file, "data", 4, MPI_BYTE, &status); MPI_File_close(&file)"""
    with path.open("w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        process = start(program(source), env={"TUTTI_STALL": 0.1})
        wait_until(lambda: f"a lock on '{path}' has been held up" in process.output(2))
        assert path.stat().st_size == 0
    process.finish()
    assert path.read_text() == "data"


def test_a_nonblocking_collective_that_a_rank_never_joins_names_it(job, program):
    executable = program("MPI_Request r; if (rank) pause(); MPI_Ibarrier(ALL, &r); MPI_Wait(&r, &status)")
    result = job(2, executable, env={"TUTTI_TIMEOUT": 0.5}, check=False)
    assert re.search("rank 0: MPI_Wait: .*rank 1", result.stderr)


def test_a_cancel_that_a_stopped_rank_cannot_answer_names_it(build, start, program):
    statements = """MPI_Request r; MPI_Barrier(ALL); if (rank) raise(SIGSTOP);
        for (;;) MPI_Isend(in, 1, MPI_INT, 1, 0, ALL, &r), MPI_Cancel(&r), MPI_Wait(&r, &status)"""
    executable = program(statements, "#include <signal.h>")
    process = start(build / "bin/tutti", "run", "-n", 2, executable, env={"TUTTI_STALL": 0.2})
    wait_until(lambda: re.search("warning: MPI_(Cancel|Isend) on .* for rank 1 .* is stopped", process.output(2)))


# Ranks 0 and 1 face ranks 2 and 3 in `inter`, and all four form `ring`.
SPECIAL_OBJECTS = """MPI_Comm half, inter, ring; MPI_Datatype wide; MPI_Op op; static int many[200];
    int ones[] = {1, 1, 1, 1}, places[] = {0, 4, 8, 12}, root = rank == 0 ? MPI_ROOT : rank == 1 ? MPI_PROC_NULL : 0;
    MPI_Datatype ints[] = {MPI_INT, MPI_INT, MPI_INT, MPI_INT};
    MPI_Comm_split(ALL, rank / 2, 0, &half); MPI_Intercomm_create(half, 0, ALL, rank < 2 ? 2 : 0, 0, &inter);
    MPI_Cart_create(ALL, 1, &size, ones, 0, &ring);
    MPI_Comm_set_name(inter, "inter"); MPI_Comm_set_name(ring, "ring");
    MPI_Type_contiguous(100, MPI_INT, &wide); MPI_Type_commit(&wide); MPI_Op_create(keep_right, 1, &op);"""
KEEP_RIGHT = "static void keep_right(void *left, void *right, int *count, MPI_Datatype *type) {}"

# Each call has a count of n, and is listed under the kind of collective that the engine runs for it.
SPECIAL_CALLS = {
    "sparse_allgather": ("ring", "MPI_Neighbor_allgather(in, n, MPI_INT, out, n, MPI_INT, ring)"),
    "sparse_alltoall": ("ring", "ones[0] = n; MPI_Alltoallw(in, ones, places, ints, out, ones, places, ints, ring)"),
    "sparse_gather": ("inter", "MPI_Gather(in, n, MPI_INT, out, n, MPI_INT, root, inter)"),
    "inter_allreduce": ("inter", "MPI_Allreduce(in, out, n, MPI_INT, MPI_SUM, inter)"),
    "inter_reduce": ("inter", "MPI_Reduce(in, out, n, MPI_INT, MPI_SUM, root, inter)"),
    "allreduce": ("ring", "MPI_Allreduce(MPI_IN_PLACE, many, n, wide, op, ring)"),
}


def function_of(name):
    return re.search(r"(MPI_\w+)\(", SPECIAL_CALLS[name][1])[1]


@pytest.fixture
def special(program):
    """special(name, before) is a program in which one of SPECIAL_CALLS follows that statement."""

    def special(name, before):
        comm, call = SPECIAL_CALLS[name]
        return program(
            f"{SPECIAL_OBJECTS} MPI_Comm comm = {comm}; int n = 1; {before} {{ {call}; }} MPI_Barrier(comm)", KEEP_RIGHT
        )

    return special


@pytest.mark.parametrize("transports", ["shm", "tcp"])
@pytest.mark.parametrize("name", SPECIAL_CALLS)
def test_a_rank_that_makes_another_call_is_named_in_any_kind_of_collective(job, special, name, transports):
    other = "MPI_Neighbor_alltoall" if name == "sparse_allgather" else "MPI_Allgather"
    executable = special(name, f"if (rank == 3) {other}(in, 1, MPI_INT, out, 1, MPI_INT, comm); else")
    result = job(4, executable, env={"TUTTI_TRANSPORTS": transports}, check=False)
    calls = rf"rank 3 \(.*\) called {other}\b.*, ranks 0-2 called {function_of(name)}\b"
    assert re.search(rf"#\d+ on .*: {calls}", result.stderr), result.stderr


@pytest.mark.parametrize("name", SPECIAL_CALLS)
def test_a_rank_with_another_count_is_named_in_any_kind_of_collective(job, special, name):
    result = job(4, special(name, "n += rank == 3;"), check=False)
    assert re.search(rf"{function_of(name)} #\d+ on .*rank 3 \(", result.stderr), result.stderr


@pytest.mark.parametrize("name", SPECIAL_CALLS)
def test_a_late_rank_is_named_in_any_kind_of_collective(build, run, start, special, name):
    executable = special(name, "if (rank == 3) pause();")
    process = start(build / "bin/tutti", "run", "-n", 4, executable, env={"TUTTI_STALL": 0.3})
    wait_until(lambda: re.search(r"#\d+ on .*rank 3 \(.* has not", process.output(2)))
    assert re.search(rf"waiting .*\b{function_of(name)} #\d+", run(build / "bin/tutti", "status").stdout)


def test_the_deadline_is_the_one_that_is_set(job, program):
    executable, start = program("if (rank) pause(); MPI_Barrier(ALL)"), time.monotonic()
    result = job(2, executable, env={"TUTTI_TIMEOUT": 2}, check=False)
    assert time.monotonic() - start >= 2
    assert result.returncode == 16
    assert re.search("rank 0: MPI_Barrier: .*rank 1", result.stderr)


@pytest.mark.parametrize(
    "wait",
    [
        "MPI_Recv(in, 1, MPI_INT, (rank + 1) % size, 7, ALL, &status)",
        "MPI_Request r; MPI_Irecv(in, 1, MPI_INT, (rank + 1) % size, 7, ALL, &r); MPI_Waitany(1, &r, in, &status)",
    ],
)
def test_a_deadlock_of_receives_is_reported_with_who_waits_for_whom(build, start, program, wait):
    process = start(build / "bin/tutti", "run", "-n", 3, program(wait), env={"TUTTI_STALL": 0.5})
    deadline = time.monotonic() + 30
    while not (cycle := re.search(".*a cycle", process.output(2))):
        assert time.monotonic() < deadline, process.output(2)
        time.sleep(0.05)
    ranks = [int(rank) for rank in re.findall(r"rank (\d)", cycle[0])]
    assert ranks == [(ranks[0] + step) % 3 for step in range(4)]
    assert process.poll() is None  # MPI has no deadline


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        ("", "MPI_Wait(&r, &status)"),
        ("MPI_Psend_init(out, 2, 1, MPI_INT, 0, 7, ALL, MPI_INFO_NULL, &r)", "MPI_Wait(&r, &status)"),
        ("", "do MPI_Parrived(r, 1, &flag); while (!flag)"),
    ],
)
def test_a_partitioned_receive_that_stalls_names_its_sender(build, start, program, sender, receiver):
    source = f"""MPI_Request r; if (rank) {{ {sender}; pause(); }}
                 MPI_Precv_init(in, 2, 1, MPI_INT, 1, 7, ALL, MPI_INFO_NULL, &r); MPI_Start(&r); {receiver}"""
    process = start(build / "bin/tutti", "run", "-n", 2, program(source), env={"TUTTI_STALL": 0.3})
    wait_until(lambda: re.search(r"warning: .*rank 1 \(", process.output(2)))
    assert not re.search(r"tag \d\d", process.output(2))
