"""Tutti as a backend of ray.util.collective, for NumPy arrays and torch's host tensors.

from tutti_ccl.ray import TUTTI

ray.util.collective.init_collective_group(world_size, rank, backend=TUTTI)
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy
import ray
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from ray.util.collective import register_collective_backend, types
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from . import Communicator, Element, Error, Op, _native

__all__ = ["TUTTI", "TuttiGroup"]

Array: TypeAlias = numpy.ndarray
Tensor: TypeAlias = Any  # an Array, or a torch.Tensor

_DEFAULT_TIMEOUT = 1800  # seconds, as Ray's groups on Gloo have
_POLL_SECONDS = 0.02
_OPS: dict[str, Op] = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_ELEMENTS: dict[str, Element] = {
    "torch.bfloat16": "bfloat16",
    "torch.float8_e4m3fn": "e4m3",
    "torch.float8_e5m2": "e5m2",
}


class _BackendName(str):
    """Ray wants a backend registered in each process. To unpickle this name, an actor imports the module that does."""


TUTTI = _BackendName("tutti")


# ---- Bootstrap ----


def _timeout() -> float:
    """Ray passes a timeout only to Gloo's groups."""
    text = os.environ.get("TUTTI_TIMEOUT", "").strip()
    try:
        return float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        raise ValueError(f"TUTTI_TIMEOUT is {text!r}, but must be a number of seconds") from None


def _join(name: str, rank: int, size: int) -> Communicator:
    """The id goes through Ray's key-value store, which any job of the cluster may read, so it is a public id.

    The store may still hold the id of a group that died. So the other ranks delete the key before they read it, and
    rank 0 writes it again and again until all have joined.
    """
    key = f"tutti_ccl {ray.get_runtime_context().namespace!r} {name!r}"
    seconds = _timeout()
    comm = _native.Comm(Error)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(comm.close)
        comm_id = comm.create_id(False) if rank == 0 else _fetch_id(key, name, seconds)
        joined = comm.init(comm_id, rank, size)
        comm.set_name(name)
        comm.set_timeout(seconds)
        if rank == 0:
            _offer_id(key, comm_id, joined)
        joined.wait()
        communicator = Communicator(comm)
        communicator.barrier()  # or a rank that makes the group anew could fetch this id again
        on_failure.pop_all()
    return communicator


def _offer_id(key: str, comm_id: bytes, joined: _native.Request) -> None:
    try:
        while not joined.wait(_POLL_SECONDS):
            _internal_kv_put(key, comm_id)
    finally:
        _internal_kv_del(key)


def _fetch_id(key: str, name: str, seconds: float) -> bytes:
    _internal_kv_del(key)
    start = time.monotonic()
    while (comm_id := _internal_kv_get(key)) is None:
        if 0 < seconds < time.monotonic() - start:
            raise Error(f'rank 0 did not open the group "{name}" within {seconds:g} s')
        time.sleep(_POLL_SECONDS)
    return bytes(comm_id)


# ---- Tensors as buffers ----


def _element(tensor: Tensor) -> Element | None:
    return None if isinstance(tensor, numpy.ndarray) else _ELEMENTS.get(str(tensor.dtype))


def _array(tensor: Tensor) -> Array:
    """A view of the tensor's memory. Floats that NumPy lacks appear as integers of their size."""
    if isinstance(tensor, numpy.ndarray):
        return tensor
    if not getattr(tensor, "is_cpu", False):
        raise ValueError(f"the backend takes NumPy arrays and host tensors, but this one is on {tensor.device}")
    if _element(tensor):
        import torch

        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.uint16)
    return numpy.asarray(tensor.detach())


def _writable(tensor: Tensor) -> Array:
    array = _array(tensor)
    if not array.flags.writeable:
        raise ValueError("an output is read-only, as arrays from Ray's object store are; pass its copy()")
    if array.size and any(count > 1 and not stride for count, stride in zip(array.shape, array.strides, strict=True)):
        raise ValueError("an output is expanded, so several of its elements share one place; pass a copy")
    return array


@contextlib.contextmanager
def _buffer(tensor: Tensor, *, is_written: bool) -> Iterator[memoryview]:
    """The tensor's memory if that is contiguous, and otherwise a copy, which for an output is written back."""
    array = _writable(tensor) if is_written else _array(tensor)
    buffer = numpy.asarray(array, order="C")
    yield buffer.data
    if is_written and not array.flags.c_contiguous:
        array[...] = buffer


def _check_alike(tensor: Tensor, blocks: list[Tensor]) -> None:
    own, *others = ((_element(each) or _array(each).dtype.name, tuple(each.shape)) for each in (tensor, *blocks))
    for rank, other in enumerate(others):
        if other != own:
            raise ValueError(f"the tensor's dtype and shape are {own}, but entry {rank} of the list has {other}")


# ---- The group ----


class TuttiGroup(BaseGroup):
    """Ray passes each operand in a list, which for a backend without GPUs has one entry."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self._comm = _join(group_name, rank, world_size)

    @classmethod
    def backend(cls) -> str:
        return TUTTI.upper()

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._comm.close()

    def barrier(self, options: types.BarrierOptions | None = None) -> None:
        self._comm.barrier()

    def broadcast(self, tensors: list[Tensor], options: types.BroadcastOptions) -> None:
        (tensor,) = tensors
        with _buffer(tensor, is_written=self.rank != options.root_rank) as data:
            self._comm.broadcast(data, options.root_rank)

    def allreduce(self, tensors: list[Tensor], options: types.AllReduceOptions) -> None:
        (tensor,) = tensors
        with _buffer(tensor, is_written=True) as data:
            self._comm.allreduce(data, _OPS[options.reduceOp.name], element=_element(tensor))

    def reduce(self, tensors: list[Tensor], options: types.ReduceOptions) -> None:
        (tensor,) = tensors
        with _buffer(tensor, is_written=self.rank == options.root_rank) as data:
            self._comm.reduce(data, _OPS[options.reduceOp.name], root=options.root_rank, element=_element(tensor))

    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], options: types.AllGatherOptions) -> None:
        (blocks,), (tensor,) = lists, tensors
        _check_alike(tensor, blocks)
        outputs = [_writable(block) for block in blocks]
        gathered = numpy.empty((self.world_size, *tensor.shape), outputs[0].dtype)
        with _buffer(tensor, is_written=False) as data:
            self._comm.allgather(data, gathered.data)
        for output, block in zip(outputs, gathered, strict=True):
            output[...] = block

    def reducescatter(
        self, tensors: list[Tensor], lists: list[list[Tensor]], options: types.ReduceScatterOptions
    ) -> None:
        (tensor,), (blocks,) = tensors, lists
        _check_alike(tensor, blocks)
        stacked = numpy.array([_array(block) for block in blocks], order="C")
        with _buffer(tensor, is_written=True) as out:
            self._comm.reduce_scatter(stacked.data, out, _OPS[options.reduceOp.name], element=_element(tensor))

    def send(self, tensors: list[Tensor], options: types.SendOptions) -> None:
        (tensor,) = tensors
        with _buffer(tensor, is_written=False) as data:
            self._comm.send(data, options.dst_rank)

    def recv(self, tensors: list[Tensor], options: types.RecvOptions) -> None:
        (tensor,) = tensors
        with _buffer(tensor, is_written=True) as out:
            self._comm.recv(out, options.src_rank)


register_collective_backend(TUTTI, TuttiGroup)
