"""The engine's calls, on addresses and on torch's tensors; tutti.h has their meaning. A refusal raises ValueError."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, final

VERSION: str
TYPES: dict[str, int]
OPS: dict[str, int]
PRIVATE_TAGS: int
ANY_MEMORY: int
BARRIER: int
BROADCAST: int
ALLREDUCE: int
REDUCE: int
REDUCE_SCATTER: int
ALLGATHER: int
GATHER: int
SCATTER: int
ALLTOALL: int
SEND: int
RECV: int

def address(view: memoryview, /) -> int: ...
def check_vendor(name: str, /) -> None:
    """Loads its driver, and raises ValueError with the reason if it has no device."""

def begin_exit() -> None:
    """From now on, a wait returns only in this thread, and in those that have called keep_thread_at_exit()."""

def keep_thread_at_exit() -> None: ...
def inform(text: str, /) -> None:
    """Logs at the level info."""

def bind_torch(
    tensor: type,
    parameter: type,
    strided: object,
    plain_dtypes: frozenset[object],
    reductions: Mapping[Any, dict[int, tuple[int, int]]],
    other_reduction: Callable[[Any, Any], tuple[int, bytes]],
    no_time: timedelta,
    /,
) -> None:
    """Comes before any call on tensors.

    reductions[dtype][hash(op)] has the engine's type and operator for a ReduceOp. For one that is not there,
    other_reduction(dtype, op) raises, or gives the type and the scalar of a premultiplied sum.
    """

@final
class Request:
    """An operation that has started. If it is dropped, the operation goes on and keeps its buffers."""

    def wait(self, seconds: float | None = None, /) -> bool:
        """False if it is still pending after `seconds`. Raises if it failed. Signals are handled meanwhile."""

    def extend_timeout(self, seconds: float, /) -> None:
        """Keeps the communicator's timeout from ending this operation within `seconds`."""

    @property
    def envelope(self) -> tuple[int, int, int]:
        """The source, tag and bytes of a receive that is complete."""

@final
class Comm:
    """Empty until its init() or init_world(), or a parent's split() or shrink(), creates it. Failures raise `error`."""

    def __new__(cls, error: type[Exception], /) -> Comm: ...
    def start(
        self, kind: int, keepalive: object, send: int, recv: int, count: int, type: int, op: int, root: int, /
    ) -> Request:
        """`keepalive` stays alive until the operation is complete. A message's tag is `op`, and its peer `root`."""

    def run_tensors(self, kind: int, arguments: tuple[Any, ...], /) -> Request | None:
        """A collective, on the arguments of a torch backend's method. A blocking one gives None, once it is complete.

        It gives NotImplemented unless all tensors are plain: contiguous host memory, whose input and output are apart
        or in place. It does the same if the last argument is not the options.
        """

    def start_tensors(self, kind: int, arguments: tuple[Any, ...], /) -> Request:
        """The same, but it never waits, and trusts that the tensors are contiguous and on the communicator's device."""

    def start_message(self, kind: int, tensor: Any, peer: int, tag: int, is_exact: bool, type: int = ..., /) -> Request:
        """With no `type`, it gives NotImplemented unless the tensor is plain. An exact receive must be filled."""

    @property
    def rank_and_size(self) -> tuple[int, int]: ...
    def create_id(self, is_local: bool, /) -> bytes:
        """A public id, as in tutti.h."""

    def init(self, id: bytes, rank: int, size: int, /) -> Request:
        """Takes only a public id."""

    def init_world(self) -> None: ...
    def split(self, child: Comm, color: int, key: int, /) -> Request: ...
    def shrink(self, child: Comm, excluded: list[int], /) -> Request: ...
    def attach(self, vendor: str, index: int, /) -> Request: ...
    def set_stream(self, stream: int, /) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def set_name(self, name: str, /) -> None: ...
    def set_global_ranks(self, ranks: list[int], /) -> None: ...
    def check(self) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def finalize(self) -> Request: ...
    def close(self, reason: str = ..., /) -> None:
        """Later calls fail with `reason`."""
