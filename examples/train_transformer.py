"""Trains a small transformer to continue arithmetic sequences, with DDP or with FSDP2.

torchrun --nproc-per-node 2 examples/train_transformer.py [--fsdp] [--backend gloo]
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, LENGTH, HEAD_WIDTH = 64, 16, 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        parts = (
            part(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = x + self.mix(functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Transformer(nn.Module):
    def __init__(self, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.places(torch.arange(tokens.shape[1]))))


def batch(step: int, rank: int, rows: int = 4) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step * 1000 + rank)
    starts, strides = (torch.randint(limit, (rows, 1), generator=generator) for limit in (VOCABULARY, 2))
    return (starts + (strides + 1) * torch.arange(LENGTH + 1)) % VOCABULARY


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> torch.Tensor:
    loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def shard(model: Transformer) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tutti")
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    torch.manual_seed(0)
    model = shard(Transformer()) if arguments.fsdp else DistributedDataParallel(Transformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    seconds = []
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        loss = train_step(model, optimizer, batch(step, dist.get_rank()))
        dist.all_reduce(loss)
        seconds.append(time.perf_counter() - start)
        if dist.get_rank() == 0 and (step in (1, arguments.steps) or step % 10 == 0):
            mean, milliseconds = loss / dist.get_world_size(), 1000 * statistics.median(seconds)
            print(f"step {step}: loss {mean:.3f}, {milliseconds:.1f} ms a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
