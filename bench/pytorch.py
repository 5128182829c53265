"""Tutti beside Gloo, called from Python: each call on one rank, allreduce by size, and steps of training and decoding.

    torchrun --nproc-per-node 2 bench/pytorch.py

The backends take turns in several rounds. A figure is the median of its rounds, each timed by its slowest rank.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_transformer as example

BACKENDS = ("gloo", "tutti")
Step = Callable[[], object]


def seconds_for(step: Step, repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def compare(name: str, steps: list[Step], rounds: int, round_seconds: float) -> float:
    """Prints a row, and returns how many times faster Tutti is."""
    for step in steps:
        seconds_for(step, 2)
    repeats = [max(1, round(round_seconds / seconds_for(step, 3))) for step in steps]
    times = [[seconds_for(*pair) for pair in zip(steps, repeats, strict=True)] for _ in range(rounds)]
    gloo, tutti = (statistics.median(column) for column in zip(*times, strict=True))
    report(f"{name:<32}{gloo * 1e6:>12.1f}{tutti * 1e6:>12.1f}{gloo / tutti:>8.2f}")
    return float(gloo / tutti)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def lone_calls(group: dist.ProcessGroup) -> dict[str, Step]:
    """In a group of one rank, where only the overhead counts."""
    data, out = torch.ones(2), torch.ones(2)
    return {
        "all_reduce": lambda: dist.all_reduce(data, group=group),
        "all_reduce, async": lambda: dist.all_reduce(data, group=group, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(data, group=group, group_src=0),
        "all_gather": lambda: dist.all_gather([out], data, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter(out, [data], group=group),
        "all_to_all_single": lambda: dist.all_to_all_single(out, data, group=group),
        "barrier": lambda: dist.barrier(group),
    }


def allreduce(group: dist.ProcessGroup, size: int) -> Step:
    tensor, ranks = torch.full((size // 4,), dist.get_rank() + 1.0), dist.get_world_size()
    dist.all_reduce(tensor, group=group)
    if not bool((tensor == ranks * (ranks + 1) / 2).all()):
        sys.exit(f"{group.name()} gave a wrong sum of {size} bytes")
    tensor.zero_()  # so that repeated sums stay finite
    return lambda: dist.all_reduce(tensor, group=group)


def training(group: dist.ProcessGroup) -> Step:
    torch.manual_seed(0)
    model = DistributedDataParallel(example.Transformer(), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens = example.batch(0, dist.get_rank())
    return lambda: example.train_step(model, optimizer, tokens)


def sharded_training(group: dist.ProcessGroup) -> Step:
    """With one sequence a rank and plain SGD, there is little to compute for each weight that is gathered."""
    torch.manual_seed(0)
    model, mesh = example.Transformer(), DeviceMesh.from_group(group, "cpu")
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    tokens = example.batch(0, dist.get_rank(), rows=1)
    return lambda: example.train_step(model, optimizer, tokens)


def decoding(group: dist.ProcessGroup, width: int = 512, depth: int = 8, context: int = 128) -> Step:
    """One token through layers whose heads and hidden units are split over the ranks: two allreduces a layer."""
    share = width // dist.get_world_size()
    shapes = [(width, 3 * share), (share, width), (width, 4 * share), (4 * share, width)]
    layers = [[torch.randn(shape) / width for shape in shapes] for _ in range(depth)]
    cache = torch.randn(depth, 2, 1, share // 64, context, 64)
    token = torch.ones(1, width)

    def step() -> None:
        x = token
        for (project, mix, up, down), (keys, values) in zip(layers, cache, strict=True):
            query, keys[:, :, -1:], values[:, :, -1:] = (x @ project).view(3, 1, -1, 1, 64)
            part = torch.nn.functional.scaled_dot_product_attention(query, keys, values).view(1, share) @ mix
            dist.all_reduce(part, group=group)
            x = x + part
            part = torch.nn.functional.gelu(x @ up) @ down
            dist.all_reduce(part, group=group)
            x = x + part

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.05, help="of one backend's round at one size")
    parser.add_argument("--largest", type=int, default=128 << 20, help="bytes")
    arguments = parser.parse_args()

    dist.init_process_group("tutti")
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]
    report(f"torch {torch.__version__}, {dist.get_world_size()} ranks")
    report(f"{'microseconds':<32}{BACKENDS[0]:>12}{BACKENDS[1]:>12}{'ratio':>8}")
    gloo_calls, tutti_calls = (lone_calls(dist.new_subgroups(1, backend=backend)[0]) for backend in BACKENDS)
    for name, step in gloo_calls.items():
        compare(f"one rank: {name}", [step, tutti_calls[name]], arguments.rounds, arguments.seconds)
    ratios = [
        compare(
            f"allreduce {size} B", [allreduce(group, size) for group in groups], arguments.rounds, arguments.seconds
        )
        for size in (8 << shift for shift in range(0, (arguments.largest // 8).bit_length(), 2))
    ]
    report(f"allreduce: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    for name, make in (("DDP step", training), ("FSDP2 step", sharded_training), ("decode one token", decoding)):
        compare(name, [make(group) for group in groups], arguments.rounds, 6 * arguments.seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
