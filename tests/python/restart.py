"""DDP, in which rank 1 is killed at one step of the first run. The next run goes on from a checkpoint in FOLDER."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun would end the survivors before they can speak
folder = Path(os.environ["FOLDER"])
dist.init_process_group("tutti")
rank, size = dist.get_rank(), dist.get_world_size()


def train(model, ranks, steps, before_backward=lambda step: None):
    for step in steps:
        loss = model(torch.tensor([[step, peer] for peer in ranks], dtype=torch.float64)).square().mean()
        before_backward(step)
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.sub_(0.01 * weight.grad)
        model.zero_grad()


def die(step):
    if step == 3 and rank == 1:
        (folder / "death").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 2).double()


model, is_restarted = new_model(), (folder / "death").exists()
if is_restarted:
    model.load_state_dict(torch.load(folder / "weights"))
parallel = torch.nn.parallel.DistributedDataParallel(model)
if not is_restarted:
    train(parallel, [rank], range(2))
    if rank == 0:
        torch.save(model.state_dict(), folder / "weights")
    try:
        train(parallel, [rank], range(2, 5), die)
    except RuntimeError as error:
        delay = time.monotonic() - float((folder / "death").read_text())
        try:
            dist.barrier()
        except dist.DistBackendError as again:
            assert str(again) in str(error)
            os.write(1, f"rank {rank} learned after {delay:.3f} s: {again}\n".encode())
    sys.exit(1)
train(parallel, [rank], range(2, 5))
train(alone := new_model(), range(size), range(5))
torch.testing.assert_close(model.state_dict(), alone.state_dict())
os.write(1, f"rank {rank} passed 1 checks\n".encode())
