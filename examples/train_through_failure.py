"""Trains on while a rank is killed and replaced. The others keep their processes and their state, and wait for it.

tutti run -n 3 --respawn python examples/train_through_failure.py "$(mktemp -d)" --kill-rank 0

It needs torch 2.14. The folder holds the store, which must outlive any rank; across hosts, use a shared one.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from train_transformer import Transformer, batch


def regroup(store: dist.Store, rank: int, size: int) -> None:
    """All ranks come here once after each failure, so the number of arrivals tells which meeting this is."""
    meeting = (store.add("arrivals", 1) - 1) // size
    store.set(f"handle {meeting} {rank}", dist._get_reconfigure_handle())
    dist._reconfigure(meeting, [store.get(f"handle {meeting} {peer}").decode() for peer in range(size)]).wait()


def catch_up(model: nn.Module, optimizer: torch.optim.Optimizer, steps_done: int) -> int:
    """All ranks take the state of the one that is furthest. A failed allreduce may have succeeded on some."""
    progress = [0] * dist.get_world_size()
    dist.all_gather_object(progress, steps_done)
    state = [model.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, progress.index(max(progress)))
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return max(progress)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    """The state changes only after the last collective, so a step that has failed can be taken again."""
    optimizer.zero_grad()
    loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    for tensor in (loss.detach(), *(weight.grad for weight in model.parameters())):
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
    optimizer.step()
    return float(loss.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="an empty one")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--kill-rank", type=int, help="which kills itself once, halfway")
    arguments = parser.parse_args()

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(arguments.folder / "store"))
    dist.init_process_group("tutti", store=store, rank=rank, world_size=size, enable_reconfigure=True)
    torch.manual_seed(0)
    model = Transformer(width=64, depth=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    step, loss = 0, float("nan")
    while step < arguments.steps and not store.check(["done"]):  # a replacement may come too late
        try:
            regroup(store, rank, size)
            step = catch_up(model, optimizer, step)
            print(f"rank {rank}, pid {os.getpid()}, goes on after step {step}", flush=True)
            while step < arguments.steps:
                if rank == arguments.kill_rank and step == arguments.steps // 2 and store.add("kills", 1) == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                loss = train_step(model, optimizer, batch(step, rank))
                step += 1
        except dist.DistBackendError as error:
            print(f"rank {rank}: {error}", flush=True)
    store.set("done", "")
    print(f"rank {rank} ends with a loss of {loss:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
