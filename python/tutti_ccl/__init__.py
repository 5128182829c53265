"""Collective communication for NumPy arrays and other buffers. PyTorch finds its backend "tutti" with no import.

with tutti_ccl.world() as comm:
    comm.allreduce(array)
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Literal, Self

from . import _native
from ._native import Request

if TYPE_CHECKING:
    from typing_extensions import Buffer

__all__ = ["ANY", "Communicator", "Element", "Error", "Op", "Request", "world"]
__version__ = _native.VERSION

Op = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "land", "lor", "lxor"]
Element = Literal["bfloat16", "e4m3", "e5m2"]  # the floats for which buffers have no format
ANY = -1  # source or tag

_BYTE = _native.TYPES["uint8"]
_KINDS = dict.fromkeys("bhilqn", "int") | dict.fromkeys("BHILQN?", "uint") | dict.fromkeys("efd", "float")
_ELEMENT_SIZES = {"bfloat16": 2, "e4m3": 1, "e5m2": 1}
_NATIVE_ORDER = "@=<" if sys.byteorder == "little" else "@=>!"
_OPS_OF_BOOL = {"sum": "lor", "prod": "land"}


class Error(RuntimeError):
    """A communicator has failed: a rank is lost or late, or the ranks made different calls. The text says which."""


def _view(buffer: Buffer | None, name: str, is_written: bool) -> memoryview:
    if buffer is None:
        raise ValueError(f"{name} is None, but this rank needs it")
    view = memoryview(buffer)
    if not view.c_contiguous:
        raise ValueError(f"{name} is not contiguous in C order; numpy.ascontiguousarray() makes a copy that is")
    if is_written and view.readonly:
        raise ValueError(f"{name} is read-only")
    if "O" in "".join(view.format.split(":")[::2]):  # the other parts are the names of fields
        raise TypeError(f"{name} holds Python objects, which mean nothing in another process")
    return view


def _reduction(view: memoryview, op: Op, element: Element | None) -> tuple[int, int, int]:
    """The size of an element, its type and the operator, for the engine."""
    if op not in _native.OPS:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(_native.OPS)}")
    code, size = view.format.lstrip(_NATIVE_ORDER), view.itemsize
    if element is not None:
        if _ELEMENT_SIZES.get(element) != size:
            raise TypeError(f"items of the format {view.format!r} cannot hold elements of the type {element!r}")
        return size, _native.TYPES[element], _native.OPS[op]
    if code in ("Zf", "Zd") and op in ("sum", "avg"):
        code, size = code[1], size // 2
    if code not in _KINDS or (code == "?" and op == "avg"):
        raise TypeError(f"cannot take the {op} of elements of the format {view.format!r}")
    name = _OPS_OF_BOOL.get(op, op) if code == "?" else op
    return size, _native.TYPES[f"{_KINDS[code]}{8 * size}"], _native.OPS[name]


class Communicator:
    """One rank of a group. All ranks call its collectives in the same order.

    Buffers are contiguous. Where one has a block for each rank, a call is in place if the other is this rank's block.
    With wait=False a call returns at once, and its buffers belong to Tutti until the request's wait() has returned.
    A reduction that is given an `element` reads the bits of each item as that type, such as uint16 as "bfloat16".
    """

    def __init__(self, comm: _native.Comm) -> None:
        """Use world() or split()."""
        self._comm = comm
        self.rank, self.size = comm.rank_and_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for no other rank. Operations that are still pending fail."""
        self._comm.close()

    def abort(self, reason: str) -> None:
        """Fails the communicator on every rank."""
        self._comm.abort(reason)

    def set_timeout(self, seconds: float) -> None:
        """How long an operation may wait with no progress; 0 means for ever."""
        self._comm.set_timeout(seconds)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Ranks of one color (0 or more) form a communicator, ordered by key and then by rank."""
        if color is not None and color < 0:
            raise ValueError(f"color is {color}, but must be 0 or more, or None")
        child = _native.Comm(Error)
        self._comm.split(child, -1 if color is None else color, key).wait()
        return None if color is None else Communicator(child)

    def barrier(self, *, wait: bool = True) -> Request:
        return self._start(wait, _native.BARRIER, None, None)

    def broadcast(self, data: Buffer, root: int = 0, *, wait: bool = True) -> Request:
        """Every rank's `data` becomes the root's."""
        view = _view(data, "data", self.rank != root)
        if view.readonly:  # the root's buffer is an output too
            view = memoryview(bytearray(view))
        return self._start(wait, _native.BROADCAST, view, view, root=root)

    def allreduce(
        self,
        data: Buffer,
        op: Op = "sum",
        out: Buffer | None = None,
        *,
        element: Element | None = None,
        wait: bool = True,
    ) -> Request:
        """Reduces all ranks' `data` into `out`, or in place."""
        send = _view(data, "data", out is None)
        recv = send if out is None else _view(out, "out", True)
        return self._start(wait, _native.ALLREDUCE, send, recv, op=op, element=element)

    def reduce(
        self,
        data: Buffer,
        op: Op = "sum",
        out: Buffer | None = None,
        root: int = 0,
        *,
        element: Element | None = None,
        wait: bool = True,
    ) -> Request:
        """The same, on the root alone."""
        recv = None if self.rank != root else _view(data, "data", True) if out is None else _view(out, "out", True)
        return self._start(wait, _native.REDUCE, _view(data, "data", False), recv, op=op, element=element, root=root)

    def reduce_scatter(
        self, data: Buffer, out: Buffer, op: Op = "sum", *, element: Element | None = None, wait: bool = True
    ) -> Request:
        """Rank r's `out` becomes the reduction of all ranks' block r of `data`."""
        send, recv = _view(data, "data", False), _view(out, "out", True)
        return self._start(wait, _native.REDUCE_SCATTER, send, recv, (self.size, 1), op, element)

    def allgather(self, data: Buffer, out: Buffer, *, wait: bool = True) -> Request:
        """Block r of `out` becomes rank r's `data`."""
        return self._start(wait, _native.ALLGATHER, _view(data, "data", False), _view(out, "out", True), (1, self.size))

    def gather(self, data: Buffer, out: Buffer | None, root: int = 0, *, wait: bool = True) -> Request:
        """The same, on the root alone."""
        recv = _view(out, "out", True) if self.rank == root else None
        return self._start(wait, _native.GATHER, _view(data, "data", False), recv, (1, self.size), root=root)

    def scatter(self, data: Buffer | None, out: Buffer, root: int = 0, *, wait: bool = True) -> Request:
        """Rank r's `out` becomes block r of the root's `data`."""
        send = _view(data, "data", False) if self.rank == root else None
        return self._start(wait, _native.SCATTER, send, _view(out, "out", True), (self.size, 1), root=root)

    def alltoall(self, data: Buffer, out: Buffer, *, wait: bool = True) -> Request:
        """Block s of rank r's `out` becomes block r of rank s's `data`."""
        send, recv = _view(data, "data", False), _view(out, "out", True)
        return self._start(wait, _native.ALLTOALL, send, recv, (self.size, self.size))

    def send(self, data: Buffer, destination: int, tag: int = 0, *, wait: bool = True) -> Request:
        view = _view(data, "data", False)
        address = _native.address(view)
        return _waited(wait, self._comm.start(_native.SEND, view, address, 0, view.nbytes, _BYTE, tag, destination))

    def recv(self, out: Buffer, source: int = ANY, tag: int = ANY, *, wait: bool = True) -> Request:
        """The message may be shorter than `out`. The request's `envelope` then has its source, tag and bytes."""
        view = _view(out, "out", True)
        address = _native.address(view)
        return _waited(wait, self._comm.start(_native.RECV, view, 0, address, view.nbytes, _BYTE, tag, source))

    def _block_bytes(self, send: memoryview | None, recv: memoryview | None, blocks: tuple[int, int]) -> int:
        sizes = set()
        for name, view, count in (("data", send, blocks[0]), ("out", recv, blocks[1])):
            if view is not None:
                if view.nbytes % (count * view.itemsize):
                    raise ValueError(f"{name} has {view.nbytes // view.itemsize} elements, not {count} equal blocks")
                sizes.add(view.nbytes // count)
        if send is None or recv is None or send is recv:
            return max(sizes, default=0)
        if len(sizes) > 1:
            raise ValueError(f"data has {send.nbytes} bytes, so out must have {send.nbytes * blocks[1] // blocks[0]}")
        if _item_type(send) != _item_type(recv):
            raise TypeError(f"data has elements of the format {send.format!r}, but out has {recv.format!r}")
        distance, (block,) = _native.address(send) - _native.address(recv), sizes
        in_place = self.rank * block * ((blocks[0] < blocks[1]) - (blocks[0] > blocks[1]))
        if -send.nbytes < distance < recv.nbytes and distance != in_place:
            raise ValueError("data and out overlap, and not as in a call in place")
        return block

    def _start(
        self,
        wait: bool,
        kind: int,
        send: memoryview | None,
        recv: memoryview | None,
        blocks: tuple[int, int] = (1, 1),
        op: Op = "sum",
        element: Element | None = None,
        root: int = 0,
    ) -> Request:
        """`blocks` is how many each of the two buffers has."""
        reduces = kind in (_native.ALLREDUCE, _native.REDUCE, _native.REDUCE_SCATTER)
        unit, type_, operator = _reduction(send, op, element) if reduces and send is not None else (1, _BYTE, 0)
        count = self._block_bytes(send, recv, blocks) // unit
        source, target = (0 if view is None else _native.address(view) for view in (send, recv))
        return _waited(wait, self._comm.start(kind, (send, recv), source, target, count, type_, operator, root))


def _waited(wait: bool, request: Request) -> Request:
    if wait:
        request.wait()
    return request


def _item_type(view: memoryview) -> tuple[str, int]:
    code = view.format.lstrip(_NATIVE_ORDER)
    return _KINDS.get(code, code), view.itemsize


def world() -> Communicator:
    """One rank for each process that the launcher started, or a world of one. All of them call it."""
    comm = _native.Comm(Error)
    comm.init_world()
    return Communicator(comm)
