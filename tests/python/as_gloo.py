"""Which backend a program gets for each way to name Gloo, on two ranks. Each group is made on the launcher's store
after the last one has been destroyed. With TUTTI_AS unset, they must all be Gloo's."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import run_checks

IS_SWITCHED, CPU, CUDA = bool(os.environ.get("TUTTI_AS")), torch.device("cpu"), torch.device("cuda")
rank = int(os.environ["RANK"])
file_store = dist.FileStore(os.environ["FOLDER"] + "/store", 2)


def init(backend):
    """Gloo itself cannot be made again on a store that has its old keys."""
    own_store = (
        {} if IS_SWITCHED else {"store": dist.PrefixStore(str(backend), file_store), "rank": rank, "world_size": 2}
    )
    dist.init_process_group(backend, timeout=timedelta(seconds=30), **own_store)


def is_tuttis(group, device=CPU):
    return type(group._get_backend(device)).__module__.startswith("tutti_ccl")


def check_each_way_to_name_it():
    for backend in (None, "gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo"):
        init(backend)
        assert "tutti" not in dist.get_backend() + dist.get_backend_config()
        for group in (dist.group.WORLD, dist.new_group(), dist.new_group([0, 1], backend="gloo")):
            assert (is_tuttis(group), group.name()) == (IS_SWITCHED, "gloo")
            dist.all_reduce(tensor := torch.tensor(rank + 1), group=group)
            assert tensor == 3
        time.sleep(0.2 * (rank == 0))  # so rank 1 asks for the next group while rank 0 is still in this one
        dist.destroy_process_group()


def check_gloo_beside_tutti_still_reads_negated_views():
    init("tutti")
    store = dist.PrefixStore("beside", file_store)
    gloo = dist.ProcessGroup(store, rank, 2)
    gloo._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, 2))
    gloo._allgather_base(output := torch.zeros(2), torch._neg_view(torch.tensor([rank + 1.0]))).wait()
    assert output.tolist() == [-1, -2]
    dist.destroy_process_group()


class OnDevice(torch.Tensor):
    """Host memory, which only Python takes for a device's."""

    device = CUDA


def sum_as_on_a_device(group):
    tensor = torch.tensor([rank + 1.0]).as_subclass(OnDevice)
    with torch.profiler.profile() as profile:
        group.allreduce([tensor]).wait()
    assert tensor.tolist() == [3]
    return [event.name for event in profile.events() if event.name.endswith(":all_reduce")]


if IS_SWITCHED:

    def check_a_devices_tensors_stay_with_gloo():
        """Tutti would refuse this one, for lack of a driver."""
        init("gloo")
        assert sum_as_on_a_device(dist.group.WORLD) == ["gloo:all_reduce"]
        dist.destroy_process_group()

    def check_another_backend_keeps_its_devices():
        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cuda"])
        for backend in ("cpu:gloo,cuda:other", "cuda:other,cpu:gloo"):
            dist.init_process_group(backend, store=dist.PrefixStore(backend, file_store), rank=rank, world_size=2)
            assert is_tuttis(dist.group.WORLD) and type(dist.group.WORLD._get_backend(CUDA)) is dist.ProcessGroupGloo
            dist.all_reduce(tensor := torch.tensor(rank + 1))
            assert tensor == 3
            dist.destroy_process_group()


run_checks(globals())
