"""Tutti as a backend of ray.util.collective. This is the driver, and the functions on_* run in every actor."""

import os
import signal
import sys
import time
from functools import partial

import numpy as np
import ray
import torch
import tutti_ccl
from checks import raises, run_checks
from ray.experimental.internal_kv import _internal_kv_list
from ray.util import collective
from ray.util.collective.types import ReduceOp
from tutti_ccl.ray import TUTTI

SIZE = 3


@ray.remote(num_cpus=0)
class Actor:
    def run(self, function, rank):
        return function(rank)


def start_everywhere(function):
    return [actor.run.remote(function, rank) for rank, actor in enumerate(actors)]


def everywhere(function):
    return ray.get(start_everywhere(function), timeout=120)


def on_init(rank, name="default", size=SIZE):
    collective.init_collective_group(size, rank, backend=TUTTI, group_name=name)


def on_sum(rank, name="default"):
    data = np.array([rank + 1])
    collective.allreduce(data, name)
    return data.item()


def on_destroy(rank, name="default"):
    collective.destroy_collective_group(name)


def in_a_group(function):
    return [everywhere(step) for step in (on_init, function, on_destroy)][1]


def check_a_declared_group_needs_no_import_in_the_actors():
    assert not any(everywhere(lambda rank: "tutti_ccl.ray" in sys.modules))
    collective.create_collective_group(actors, SIZE, [2, 0, 1], backend=TUTTI, group_name="declared")
    assert everywhere(partial(on_sum, name="declared")) == [6] * SIZE
    assert everywhere(lambda rank: collective.get_rank("declared")) == [2, 0, 1]
    everywhere(partial(on_destroy, name="declared"))


def on_operations(rank, make):
    """make(n) is a tensor whose elements differ, and are n times those of make(1)."""

    def same(tensor, expected):
        return tensor.tolist() == expected.tolist()

    results = {ReduceOp.SUM: make(6), ReduceOp.MIN: make(1), ReduceOp.MAX: make(3)}
    for op, expected in (results | {ReduceOp.PRODUCT: make(1) * make(2) * make(3)}).items():
        collective.allreduce(tensor := make(rank + 1), op=op)
        assert same(tensor, expected), op
        collective.reduce(tensor := make(rank + 1), dst_rank=1, op=op)
        assert same(tensor, expected if rank == 1 else make(rank + 1)), op

    collective.broadcast(tensor := make(rank), src_rank=2)
    assert same(tensor, make(2))

    collective.allgather(blocks := [make(9) for _ in range(SIZE)], make(rank))
    assert all(same(block, make(peer)) for peer, block in enumerate(blocks))

    collective.reducescatter(tensor := make(9), [make(rank + peer) for peer in range(SIZE)])
    assert same(tensor, make(3 + SIZE * rank))
    collective.reducescatter(blocks[rank], blocks, op=ReduceOp.MAX)
    assert same(blocks[rank], make(rank))

    if rank == 2:
        collective.send(make(5), 0)
    elif rank == 0:
        collective.recv(tensor := make(9), 2)
        assert same(tensor, make(5))
    collective.barrier()


def on_every_kind_of_tensor(rank):
    table = np.array([[1, 2, 0], [2, 1, 1]])
    for make in (
        lambda n: (n * table).astype(np.float32),
        lambda n: (n * table).astype(np.int16).T,
        lambda n: np.repeat(n * table, 2)[::-2],
        lambda n: np.array(float(n)),
        lambda n: np.empty((0, 2)),
        lambda n: np.full(1 << 17, n),
        lambda n: torch.tensor(n * table, dtype=torch.float32, requires_grad=True),
        lambda n: torch.tensor(n * table, dtype=torch.bfloat16).T,
        lambda n: torch.tensor(n, dtype=torch.bfloat16),
        lambda n: torch.tensor(n * table, dtype=torch.float16)[:, ::2],
    ):
        on_operations(rank, make)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        collective.allreduce(tensor := torch.tensor([rank + 1.0]).to(dtype))
        assert tensor.item() == 6


def check_operations():
    in_a_group(on_every_kind_of_tensor)


def on_refusals(rank):
    stored, row = ray.get(ray.put(np.full(1 << 17, rank))), np.zeros(2)
    for pattern, call in {
        "object store": lambda: collective.allreduce(stored),
        "expanded": lambda: collective.allreduce(torch.ones(1).expand(2)),
        "on meta": lambda: collective.allreduce(torch.ones(1, device="meta")),
        r"entry 1 .*float64.*\(3,\)": lambda: collective.allgather([row, np.zeros(3), row], row),
        "entry 0 .*int64": lambda: collective.reducescatter(row, [row.astype(np.int64)] * SIZE),
    }.items():
        with raises(ValueError, pattern):
            call()
    collective.broadcast(data := stored if rank == 1 else stored.copy(), src_rank=1)
    assert (data == 1).all()


def check_refusals_leave_the_group_usable():
    in_a_group(on_refusals)


def on_mismatch(rank):
    with raises(tutti_ccl.Error, r'on "default": rank 1 .* passed 2 bfloat16'):
        collective.allreduce(torch.ones(2, dtype=torch.bfloat16 if rank == 1 else torch.float16))


def check_a_mismatch_is_named():
    in_a_group(on_mismatch)


def on_many_groups(rank):
    for _ in range(20):
        on_init(rank)
        assert on_sum(rank) == 6
        on_destroy(rank)
    on_init(0, f"alone {rank}", size=1)
    assert on_sum(rank, f"alone {rank}") == rank + 1


def check_a_name_is_used_again():
    everywhere(on_many_groups)
    assert not _internal_kv_list("tutti_ccl")


def check_a_dead_actor_is_named_and_replaced():
    def on_loss(rank):
        if rank == 1:
            os._exit(1)
        with raises(tutti_ccl.Error, r'on "default": rank 1 .* exited'):
            on_sum(rank)
        on_destroy(rank)

    everywhere(on_init)
    ray.get(start_everywhere(on_loss)[::2], timeout=120)
    actors[1] = Actor.remote()
    assert in_a_group(on_sum) == [6] * SIZE


def check_the_id_of_a_dead_root_is_not_taken():
    pid = everywhere(lambda rank: os.getpid())[0]
    waiting = actors[0].run.remote(on_init, 0)
    while not _internal_kv_list("tutti_ccl"):
        time.sleep(0.01)
    os.kill(pid, signal.SIGKILL)
    with raises(ray.exceptions.ActorDiedError, "died"):
        ray.get(waiting)
    actors[0] = Actor.remote()  # which comes last, since it has yet to start
    assert in_a_group(on_sum) == [6] * SIZE


def on_waiting_alone(rank):
    os.environ["TUTTI_TIMEOUT"] = "0.5"
    with raises(tutti_ccl.Error, "rank 0 did not open .* within 0.5 s" if rank else "ranks 1-2 of 3 never came"):
        on_init(rank, f"only {rank}")
    os.environ["TUTTI_TIMEOUT"] = "soon"
    with raises(ValueError, "TUTTI_TIMEOUT is 'soon'"):
        on_init(rank)
    del os.environ["TUTTI_TIMEOUT"]


def check_a_rank_that_never_comes_is_named():
    everywhere(on_waiting_alone)


ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
actors = [Actor.remote() for _ in range(SIZE)]
run_checks(globals())
