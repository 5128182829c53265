"""The ways of training in parallel, each beside the same steps in one process. Two ranks; FOLDER is shared."""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from checks import run_checks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from train_transformer import Transformer, batch, shard, train_step

dist.init_process_group(os.environ.get("BACKEND", "tutti"))
rank, size = dist.get_rank(), dist.get_world_size()


def new_model(seed=0):
    torch.manual_seed(seed)
    return Transformer(width=32 * size, depth=size).double()


def trained(model, ranks):
    """On the batches of those ranks."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for step in range(3):
        train_step(model, optimizer, torch.cat([batch(step, peer) for peer in ranks]))
    return model


def weights(model):
    return [(weight.full_tensor() if isinstance(weight, DTensor) else weight).detach() for weight in model.parameters()]


ALONE = weights(trained(new_model(), range(size)))


def check_ddp():
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True, "bucket_cap_mb": 0.1}):
        model = DistributedDataParallel(new_model(seed=rank), **options)
        if options:
            model.register_comm_hook(None, allreduce_hook)
        assert_close(weights(trained(model, [rank])), ALONE)


def check_ddp_with_sparse_gradients():
    torch.manual_seed(0)
    alone = torch.nn.Embedding(10, 3, sparse=True)
    model = DistributedDataParallel(copy.deepcopy(alone))
    model(torch.tensor([rank, 9])).square().sum().backward()
    (alone(torch.tensor([*range(size), *[9] * size])).square().sum() / size).backward()
    assert_close(model.module.weight.grad.to_dense(), alone.weight.grad.to_dense())


def check_fsdp_and_checkpoint():
    model = trained(shard(new_model()), [rank])
    assert_close(weights(model), ALONE)
    checkpoint.save(model.state_dict(), checkpoint_id=os.environ["FOLDER"])
    for fresh in (shard(new_model(seed=1)), new_model(seed=2)):
        checkpoint.load(state := fresh.state_dict(), checkpoint_id=os.environ["FOLDER"])
        fresh.load_state_dict(state)
        assert_close(weights(fresh), ALONE)


def check_tensor_parallelism():
    model, mesh = new_model(), init_device_mesh("cpu", (size,))
    for block in model.blocks:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(block, mesh, plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()})
    assert_close(weights(trained(model, range(size))), ALONE)


def check_pipeline():
    blocks, alone = new_model().blocks, new_model().blocks
    data, target = torch.randn(2, 8, 5, 32 * size, dtype=torch.float64)
    loss = torch.nn.functional.mse_loss
    loss(alone(data), target).backward()
    schedule = Schedule1F1B(PipelineStage(blocks[rank], rank, size, torch.device("cpu")), 4, loss_fn=loss)
    schedule.step(*[data] * (rank == 0), target=target if rank == size - 1 else None)
    assert_close(*([weight.grad for weight in model[rank].parameters()] for model in (blocks, alone)))


def check_compiled_functional_collectives():
    group = dist.group.WORLD

    @torch.compile(backend=os.environ.get("COMPILER", "aot_eager"), fullgraph=True)
    def together(x):
        summed = functional.all_reduce(x.sin(), "sum", group)
        gathered = functional.all_gather_tensor(x + summed, 0, group)
        scattered = functional.reduce_scatter_tensor(gathered * 2, "avg", 0, group)
        swapped = functional.all_to_all_single(scattered + 1, None, None, group)
        result = functional.broadcast(x * 3, 1, group) + swapped
        dist.all_reduce(result)
        return result

    inputs = torch.arange(size * size * 3.0).view(size, size, 3)
    swapped = (2 * (inputs + inputs.sin().sum(0)) + 1).transpose(0, 1)
    assert_close(together(inputs[rank]), (3 * inputs[1] + swapped).sum(0))


run_checks(globals())
dist.destroy_process_group()
