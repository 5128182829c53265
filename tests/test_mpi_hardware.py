"""MPI_Comm_split_type and MPI_Get_hw_resource_info, on topologies that hwloc makes up around two real CPUs."""

import os

import pytest

pytestmark = pytest.mark.checked

LEVELS = ["Package", "NUMANode", "L3Cache", "L2Cache", "L1Cache", "Core", "PU"]
SPELLINGS = {
    "Package": ["socket", " HWLOC://package "],
    "NUMANode": ["numa", "numanode"],
    "L3Cache": ["l3cache", "l3ucache"],
    "Core": ["core"],
    "PU": ["hwthread"],
}
OPEN_MPI_TYPES = {"PU": 1, "Core": 2, "L1Cache": 3, "L2Cache": 4, "L3Cache": 5, "Package": 6, "NUMANode": 7}


def topology(parting):
    """A host whose two CPUs share all that is above the level `parting`."""
    return " ".join(f"{level}:{1 + (level == parting)}" for level in LEVELS)


@pytest.fixture
def split(build, job):
    """split(topology, *arguments) gives {argument: what each rank printed}. Ranks 0 and 2 have one CPU, rank 1 the
    other, and rank 3 both."""
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")

    def split(synthetic, *arguments, library="mpi_abi", host="one"):
        first, second = cpus[:2]
        script = (
            f'export HWLOC_THISSYSTEM=1 HWLOC_SYNTHETIC="{synthetic}(indexes={first},{second})" TUTTI_HOSTID={host};'
            f"case $RANK in 1) cpus={second};; 3) cpus={first},{second};; *) cpus={first};; esac;"
            'exec taskset -c $cpus "$@"'
        )
        output = job(4, "--bind=none", "sh", "-c", script, "sh", build / f"tests/hardware_{library}", *arguments).stdout
        lines = sorted(line.split("|") for line in output.splitlines())
        return {asked: [text.strip() for _, word, text in lines if word == str(asked)] for asked in arguments}

    return split


@pytest.mark.parametrize("parting", LEVELS)
def test_split_by_each_level_agrees_with_the_resource_info(split, parting):
    names = {level: [f"hwloc://{level}", *SPELLINGS.get(level, [])] for level in LEVELS}
    parts = split(
        topology(parting), "info", "unguided", "machine", "gpu", *(name for each in names.values() for name in each)
    )
    shared = LEVELS[: LEVELS.index(parting)]
    for level in LEVELS:
        for name in names[level]:
            assert parts[name] == (["0123"] * 4 if level in shared else ["02", "1", "02", "none"]), name
    assert (parts["machine"], parts["gpu"]) == (["0123"] * 4, ["none"] * 4)
    for rank, text in enumerate(parts["info"]):
        bound = {f"hwloc://{level}={str(rank < 3 or level in shared).lower()}" for level in LEVELS}
        assert set(text.split()) == bound | {"hwloc://Machine=true"}
    assert parts["unguided"] == [*(f"by=hwloc://{parting} {part} none" for part in ("02", "1", "02")), "none"]


@pytest.mark.asan
def test_levels_do_not_span_hosts(split):
    parts = split(topology("Core"), "socket", "mpi_shared_memory", "cluster", "unguided", host="host$((RANK / 2))")
    assert parts["socket"] == parts["mpi_shared_memory"] == ["01", "01", "23", "23"]
    assert parts["cluster"] == ["0123"] * 4
    assert parts["unguided"] == [
        "by=mpi_shared_memory 01 by=hwloc://Core 0 none",
        "by=mpi_shared_memory 01 by=hwloc://Core 1 none",
        "by=mpi_shared_memory 23 by=hwloc://Core 2 none",
        "by=mpi_shared_memory 23 none",
    ]


@pytest.mark.parametrize("parting", ["NUMANode", "L2Cache", "PU"])
def test_open_mpis_split_types_leave_no_rank_out(split, parting):
    host = 9
    parts = split(topology(parting), host, *OPEN_MPI_TYPES.values(), library="openmpi")
    assert parts[host] == ["0123"] * 4
    for level, number in OPEN_MPI_TYPES.items():
        is_shared = LEVELS.index(level) < LEVELS.index(parting)
        assert parts[number] == (["0123"] * 4 if is_shared else ["02", "1", "02", "3"]), level
