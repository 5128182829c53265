"""Going on without a rank, on four ranks: rank 1 is killed, and the others shrink a subgroup and then the world."""

import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import raises, run_checks
from torch.nn.parallel import DistributedDataParallel

BACKEND = os.environ.get("BACKEND", "tutti")
rank = int(os.environ["RANK"])


def total(group=None):
    dist.all_reduce(tensor := torch.tensor(10**rank), group=group)
    return int(tensor)


def check_reconfigure():
    store = dist.FileStore(os.environ["FOLDER"] + "/store", 4)
    dist.init_process_group(BACKEND, store=store, rank=rank, world_size=4, enable_reconfigure=True)
    with raises(dist.DistBackendError, "call reconfigure"):
        total()
    store.set(f"handle {rank}", dist._get_reconfigure_handle())
    handles = [store.get(f"handle {peer}").decode() for peer in range(4)]
    dist._reconfigure(1, set(handles)).wait()
    assert (dist.get_rank(), dist.get_world_size(), total()) == (rank, 4, 1111)
    with raises(ValueError, "include this rank's"):
        dist._reconfigure(2, [handles[rank - 1]])

    members = [3, 2, 0] if rank != 1 else [1]
    dist._reconfigure(3 + (rank == 1), [handles[peer] for peer in members]).wait()
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), len(members))
    assert total() == sum(10**peer for peer in members)
    DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()

    if rank == 0:
        with raises(dist.DistBackendError, "rank 1 of 2 never came"):
            dist._reconfigure(5, handles[:2], timeout=timedelta(seconds=1)).wait()
    dist._reconfigure(6, handles).wait()
    assert total() == 1111
    dist.destroy_process_group()


def check_shrink():
    dist.init_process_group(BACKEND, timeout=timedelta(seconds=60))
    group = dist.new_group([1, 2, 3])
    assert total() == 1111
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(dist.DistBackendError, "rank 1 "):
        total()
    if rank:
        with raises(dist.DistBackendError, "global rank 1"):
            total(group)
        assert total(dist.shrink_group([0], group, dist.distributed_c10d.SHRINK_ABORT)) == 1100
    dist.shrink_group([1])
    assert (dist.get_rank(), dist.get_world_size(), total()) == (max(rank - 1, 0), 3, 1101)
    DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    dist.destroy_process_group()


run_checks(globals())
