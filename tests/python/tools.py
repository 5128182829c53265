"""Torch's own tools, and what it offers for groups, on three ranks. BACKEND is the name by which they get Tutti."""

import json
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import raises, run_checks
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

BACKEND = os.environ.get("BACKEND", "tutti")
dist.init_process_group(BACKEND, timeout=timedelta(seconds=60))
rank, size = dist.get_rank(), dist.get_world_size()


def check_profiler():
    tensor, strided = torch.ones(4), torch.ones(2, 3).t()
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor)
        dist.all_reduce(strided, async_op=True).get_future().wait()
        dist.all_gather([torch.empty(4) for _ in range(size)], tensor)
        sent = dist.isend(strided, (rank + 1) % size)
        assert dist.recv(torch.empty(6)) == (rank - 1) % size
        sent.wait()
        with raises(ValueError, "root is 99"):
            dist.broadcast(tensor, group_src=99)
        dist.barrier()
    events = [event for event in profile.events() if event.name.startswith(f"{BACKEND}:")]
    assert all(event.is_async for event in events)
    assert [(event.name.split(":")[1], event.input_shapes) for event in events] == [
        ("all_reduce", [[4]]),
        ("all_reduce", [[3, 2]]),
        ("all_gather", [[4]]),
        ("send", [[3, 2]]),
        ("recvAnySource", [[6]]),
        ("broadcast", [[4]]),
        ("barrier", []),
    ]
    assert (tensor == size).all() and (strided == size).all()


def check_a_call_may_outlast_the_profiler():
    with torch.profiler.profile() as profile:
        work = dist.irecv(tensor := torch.zeros(1), (rank - 1) % size)
    dist.barrier()
    dist.send(torch.ones(1), (rank + 1) % size)
    assert work.wait() and tensor == 1
    assert [event.cpu_time > 0 for event in profile.events() if event.name == f"{BACKEND}:recv"] == [True]


def check_builtin_hooks():
    for hook in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
        model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        model._register_builtin_comm_hook(hook)
        model(torch.full((1, 4), 3.0 * rank + 2**-13)).sum().backward()
        is_rounded = model.module.weight.grad.tolist() == [[3.0] * 4]
        torch.testing.assert_close(model.module.weight.grad, torch.full((1, 4), 3.0), rtol=1e-3, atol=0)
        assert is_rounded == (hook == dist.BuiltinCommHookType.FP16_COMPRESS)


def check_a_calls_timeout_may_be_longer_or_shorter():
    group, options = dist.new_group(), dist.AllreduceOptions()
    group.set_timeout(timedelta(seconds=0.1))
    options.timeout = timedelta(seconds=60)
    time.sleep(0.5 * (rank == 1))
    group.allreduce([tensor := torch.ones(1)], options).wait()
    assert tensor == size

    group.set_timeout(timedelta(seconds=600))
    options.timeout = timedelta(seconds=0.2)
    dist.barrier()
    if rank != 1:
        with raises(RuntimeError, "rank 1 .* timeout "):
            group.allreduce([tensor], options).get_future().wait()
    dist.barrier()


def check_a_wait_may_outlast_the_groups_timeout():
    group, ample = dist.new_group(), timedelta(seconds=60)
    group.set_timeout(timedelta(seconds=0.1))
    for late in (0, 1):
        time.sleep(0.4 * (rank == late))
        group.monitored_barrier(ample)
    if rank == 0:
        assert dist.irecv(tensor := torch.zeros(2, 2).t(), 1, group).wait(ample) and tensor.all()
    if rank == 1:
        time.sleep(0.4)
        dist.send(torch.ones(4), 0, group)
    dist.barrier()


def check_a_barrier_completes_earlier_collectives():
    for turn in range(40):
        dist.all_reduce(tensor := torch.ones(200, 200).t(), async_op=True)
        if work := dist.barrier(async_op=turn % 2 == 1):
            work.wait()
        assert tensor[-1, -1] == size


def check_errors_name_the_global_rank():
    late, short, monitored = (dist.new_group([0, 2]) for _ in range(3))
    if rank == 0:
        late.set_timeout(timedelta(seconds=0.2))
        with raises(dist.DistBackendError, "global rank 2"):
            dist.all_reduce(torch.ones(1), group=late)
        with raises(dist.DistBackendError, "Rank 1 failed .*global rank 2"):
            monitored.monitored_barrier(timedelta(seconds=0.1))
        with raises(dist.DistBackendError, "global rank 2.* sent 12 bytes"):
            dist.recv(torch.ones(2), 2, short)
        if BACKEND == "gloo":
            assert dist.recv(tensor := torch.full((8,), 7.0)[::2], 2, short) == 2 and tensor.tolist() == [1, 1, 1, 7]
        else:
            with raises(dist.DistBackendError, "global rank 2.* sent 12 bytes"):
                dist.recv(torch.ones(4), 2, short)
    for _ in range(2 if rank == 2 else 0):
        dist.send(torch.ones(3), 0, short)
    dist.barrier()


if torch.__version__ >= "2.14":

    def check_dispatch_modes():
        with CommDebugMode() as mode:
            dist.all_reduce(tensor := torch.ones(4))
        assert mode.get_total_counts() == 1 and (tensor == size).all()
        if rank == 0:  # these reach no backend
            dist.all_reduce(torch.ones(2, device="meta"))
            with FakeTensorMode():
                dist.all_reduce(torch.ones(2))

    def check_nan_check():
        os.environ["TORCH_DIST_NAN_CHECK"] = "1"
        group = dist.new_group()
        del os.environ["TORCH_DIST_NAN_CHECK"]
        with raises(RuntimeError, "NaN"):
            dist.all_reduce(torch.tensor([float("nan")]), group=group)

    def check_debug_wrapper():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)(torch.ones(2)).sum().backward()
        with raises(RuntimeError, "mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank), group=group)


if torch.__version__ >= "2.15":

    def check_split_group():
        if torch.__version__ < "2.16" and rank == 1:
            with raises(ValueError, "every rank in a group"):
                dist.split_group(split_ranks=[[0, 2]])
            dist.barrier()
            return
        pair = dist.split_group(split_ranks=[[0, 2]], group_desc="pair", timeout=timedelta(seconds=30))
        if rank != 1:
            dist.all_reduce(tensor := torch.tensor(rank + 1), group=pair)
            assert (tensor, dist.get_process_group_ranks(pair)) == (4, [0, 2])
            alone = dist.split_group(pair, [[0], [1]])
            dist.all_reduce(tensor, group=alone)
            assert (tensor, dist.get_process_group_ranks(alone)) == (4, [rank])
        if rank == 0:
            pair.set_timeout(timedelta(seconds=0.2))
            with raises(dist.DistBackendError, "global rank 2"):
                dist.barrier(pair)
        dist.barrier()


if torch.__version__ >= "2.16":

    def check_flight_recorder():
        dist.broadcast(torch.ones(7), 0)
        last = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend=BACKEND))["entries"][-1]
        assert (last["profiling_name"], last["input_sizes"]) == (f"{BACKEND}:broadcast", [[7]])


run_checks(globals())
dist.destroy_process_group()
