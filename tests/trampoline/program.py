"""A JAX program that knows nothing of Tutti."""

import argparse
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Result = TypeVar("Result")

TYPES = ("int8", "uint32", "int64", "bfloat16", "float32", "float64", "complex64")  # XLA gives MPI no float16


def shard(mesh: Mesh, array: np.ndarray, spec: P) -> jax.Array:
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda index: array[index])


def apply(mesh: Mesh, collective: Callable[[jax.Array], Result], array: np.ndarray) -> Result:
    spec = P(mesh.axis_names)
    return jax.jit(jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec))(shard(mesh, array, spec))


def collectives(mesh: Mesh, axis: str, types: tuple[str, ...]) -> dict[str, list[float]]:
    """The values are small integers, so the order of a sum does not matter."""
    size = mesh.shape[axis]
    ring = [(rank, (rank + 1) % size) for rank in range(size)]
    calls = {
        "psum": lambda x: lax.psum(x, axis),
        "pmax": lambda x: lax.pmax(x.real, axis),
        "all_gather": lambda x: lax.all_gather(x, axis, tiled=True),
        "all_to_all": lambda x: lax.all_to_all(x, axis, 0, 0, tiled=True),
        "ppermute": lambda x: lax.ppermute(x, axis, ring),
        "psum_scatter": lambda x: lax.psum_scatter(x, axis, tiled=True),
    }
    results = {}
    for dtype in types:
        array = (np.arange(mesh.size * size * 3) % 23).astype(jnp.dtype(dtype))
        outcomes = apply(mesh, lambda x: {name: call(x) for name, call in calls.items()}, array)
        for name, outcome in outcomes.items():
            results[f"{name} {axis} {dtype}"] = process_allgather(outcome, tiled=True).real.astype(float).tolist()
    return results


def train(mesh: Mesh) -> list[float]:
    """The batch is sharded, and the compiler adds the allreduce of the gradients."""
    random = np.random.default_rng(1)
    inputs = random.normal(size=(96, 256)).astype(np.float32)
    batch = [shard(mesh, array, P("all")) for array in (inputs, np.sin(inputs[:, :4]))]
    weights = [shard(mesh, random.normal(size=size).astype(np.float32) / 16, P()) for size in ((256, 512), (512, 4))]

    def loss_of(weights: list[jax.Array], inputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean((jnp.tanh(inputs @ weights[0]) @ weights[1] - targets) ** 2)

    @jax.jit
    def step(weights: list[jax.Array], batch: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        return [weight - 0.05 * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss

    losses = []
    for _ in range(20):
        weights, loss = step(weights, batch)
        losses.append(loss)
    return [float(loss) for loss in losses]


def compute(mesh: Mesh) -> None:
    results = collectives(mesh, "all", TYPES)
    if mesh.size == 4:
        for axis in ("rows", "columns"):
            results |= collectives(Mesh(mesh.devices.reshape(2, 2), ("rows", "columns")), axis, ("float32",))
    losses = train(mesh)
    if jax.process_index() == 0:
        print(json.dumps({"collectives": results, "losses": losses}))


def leave_running(mesh: Mesh) -> None:
    """After so much arithmetic XLA makes its first collective in a thread of its pool, as the program ends."""

    def work(x: jax.Array) -> jax.Array:
        return sum(lax.psum(jnp.tanh((x + i).T @ x), "all").sum() for i in range(12))[None]

    apply(mesh, work, np.ones((1024 * mesh.size, 1024), np.float32))


def fail_on_rank_1(mesh: Mesh, fault: str) -> None:
    for _ in range(2):
        apply(mesh, lambda x: lax.psum(x, "all"), np.ones(mesh.size)).block_until_ready()
        if jax.process_index() == 1:
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("rank 1 gives up")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["compute", "background", "killed", "raises", "absent"])
    parser.add_argument("--coordinator", help="pass JAX this, and number the processes against the order of RANK")
    parser.add_argument("--then", help="a command for process 0 to run at the end")
    options = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    if options.coordinator:
        size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        jax.distributed.initialize(options.coordinator, size, size - 1 - rank)
    else:
        jax.distributed.initialize()
    if options.task == "absent" and os.environ["RANK"] == "1":
        time.sleep(600)

    mesh = Mesh(np.array(jax.devices()), ("all",))
    if options.task == "compute":
        compute(mesh)
    elif options.task == "background":
        leave_running(mesh)
    else:
        fail_on_rank_1(mesh, options.task)
    if options.then and jax.process_index() == 0:
        subprocess.run(options.then, shell=True, check=True)


if __name__ == "__main__":
    main()
