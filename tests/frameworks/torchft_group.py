"""Tutti's process group for torchft, with no manager."""

import ctypes
import gc
import itertools
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from checks import raises, run_checks
from torch.distributed import distributed_c10d as c10d
from torchft.checkpointing.pg_transport import PGTransport
from torchft.process_group import ReconfigureOptions, reconfigure_with_store
from tutti_ccl.torchft import ProcessGroupTutti

store, rank, size = next(dist.rendezvous("env://"))
address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
total = size * (size + 1) // 2
quorums = itertools.count()
group = ProcessGroupTutti()
group.set_rank_info(f"replica{rank}", 0, 1, global_rank=10 + rank)


def meet():
    """A barrier that needs no group."""
    key = f"meeting {next(quorums)}"
    if store.add(key, 1) == size:
        store.set(f"{key} is complete", "")
    store.wait([f"{key} is complete"])


def configure(members=range(size)):
    meet()  # as a quorum does
    quorum = next(quorums)
    if rank in members:
        group.set_timeout(timedelta(seconds=60))
        reconfigure_with_store(group, f"{address}/{quorum}", members.index(rank), len(members))


def sum_of_ranks():
    tensor = torch.full((1 << 16,), rank + 1.0)
    group.allreduce([tensor], c10d.AllreduceOptions()).get_future().wait()
    return tensor[-1].item()


def check_operations():
    configure()
    assert (group.size(), group.getBackendName(), group.errored()) == (size, "torchft-tutti", None)

    def own():
        return torch.tensor([rank + 1])

    def blocks():
        return list(torch.zeros(size, 1, dtype=torch.int64))

    ranks = list(range(1, size + 1))
    group.allreduce([tensor := own()], dist.ReduceOp.MAX).wait()
    assert tensor.item() == size
    group.allreduce_coalesced(pair := [own(), -own()], c10d.AllreduceCoalescedOptions()).wait()
    assert torch.cat(pair).tolist() == [total, -total]
    group.allgather([parts := blocks()], [own()], c10d.AllgatherOptions()).wait()
    assert torch.cat(parts).tolist() == ranks
    group.allgather_into_tensor_coalesced([tensor := torch.cat(blocks())], [own()], c10d.AllgatherOptions()).wait()
    assert tensor.tolist() == ranks
    group.alltoall_base(tensor := torch.cat(blocks()), own().repeat(size), [], [], c10d.AllToAllOptions()).wait()
    assert tensor.tolist() == ranks
    group.broadcast_one(tensor := own(), 1).wait()
    assert tensor.item() == 2
    group.reduce_scatter([tensor := own()], [[own()] * size], c10d.ReduceScatterOptions()).wait()
    assert tensor.item() == total
    group.reduce_scatter_tensor_coalesced([tensor := own()], [own().repeat(size)], c10d.ReduceScatterOptions()).wait()
    assert tensor.item() == total
    sent = group.send([own()], (rank + 1) % size, 7)
    group.recv([tensor := own()], (rank - 1) % size, 7).wait()
    assert sent.wait() and tensor.item() == ranks[rank - 1]
    group.barrier(c10d.BarrierOptions()).wait()
    group.barrier().wait()
    dist.all_reduce(tensor := own(), group=group)
    assert tensor.item() == total


def check_a_checkpoint_travels():
    configure()
    timeout = timedelta(seconds=60)
    transport = PGTransport(group, timeout, torch.device("cpu"))
    if rank == 0:
        transport.send_checkpoint(
            list(range(1, size)), 5, {"weights": torch.arange(6).view(2, 3).T, "epoch": 2}, timeout
        )
    else:
        state = transport.recv_checkpoint(0, transport.metadata(), 5, timeout)
        assert state["weights"].tolist() == [[0, 3], [1, 4], [2, 5]] and state["epoch"] == 2


def check_members_change():
    for members in ([2, 0], [1], [1, 2, 0]):
        configure(members)
        assert rank not in members or sum_of_ranks() == sum(members) + len(members)


def check_abort_ends_a_wait_on_all_ranks():
    configure()
    meet()
    if rank == 1:
        work = group.recv([torch.empty(1)], 0, 0)
        threading.Timer(0.1, group.abort).start()
        with raises(RuntimeError, "rank 1 .*abort"):
            work.wait()
    else:
        with raises(RuntimeError, "rank 1 .*abort"):
            sum_of_ranks()
    assert "abort" in str(group.errored())
    configure()
    assert group.errored() is None and sum_of_ranks() == total


def check_a_late_rank_is_named():
    configure([0, 2])
    meet()
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.3))
        with raises(RuntimeError, r"rank 1 \(global rank 12\b"):
            sum_of_ranks()
        assert "global rank 12" in str(group.errored())


def check_a_rank_that_never_comes_is_named():
    configure()
    meet()
    if rank == 0:
        options = ReconfigureOptions()
        options.handles = [each.get_reconfigure_handle() for each in (group, ProcessGroupTutti())]
        group.set_timeout(timedelta(seconds=3))
        with raises(RuntimeError, "rank 1 of 2 never came"):
            group.reconfigure(options)
        assert "never came" in str(group.errored())


def check_a_rank_that_has_finished_spoils_no_step():
    configure()
    assert sum_of_ranks() == total
    if rank == 1:
        group.shutdown()
    meet()
    time.sleep(0.3)
    assert group.errored() is None


class Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("bytes_in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def usage():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": Path("/proc/self/maps").read_text().count(" rw-s "),
        "Python objects": len(gc.get_objects()),
        "heap in 4 KiB": mallinfo().bytes_in_use >> 12,
    }


def check_reconfiguring_leaks_nothing():
    def usage_after(rounds):
        for turn in range(rounds):
            configure([1, 2, 0])  # torchft's store and this program's each keep a few keys a round, so keep them apart
            assert sum_of_ranks() == total
            if turn % 2:
                meet()
                group.abort()
        return usage()

    before, after = usage_after(10), usage_after(100)
    assert all(after[name] - before[name] < 50 for name in before), (before, after)  # half of one a round


run_checks(globals())
store.set(f"rank {rank} is done", "")
if rank == 0:  # which serves the store
    store.wait([f"rank {peer} is done" for peer in range(size)])
