"""The operations of a process group, under the names that each version of torch calls them by.

Each first offers its arguments to the extension, which runs a call on plain host tensors with no more Python.
"""

import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECV,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
)
from .call import IN_PLACE
from .member import CPU, Member
from .monitored_barrier import monitored_barrier
from .other_devices import OtherDevices
from .profiler import Profiler, is_profiling
from .work import DONE, Tensors, Work, Works, flattened

_ANY_SOURCE = -1
_IS_TORCH_2_9 = torch.__version__ < "2.10.0a0"


class _Kind(NamedTuple):
    title: str  # in the profiler
    short_form: tuple[str, ...] = ()  # the parameters that may stand in place of the options, before a timeout


_KINDS = {
    BARRIER: _Kind("barrier"),
    BROADCAST: _Kind("broadcast", ("root",)),
    ALLREDUCE: _Kind("all_reduce", ("op",)),
    REDUCE: _Kind("reduce", ("root", "op")),
    REDUCE_SCATTER: _Kind("reduce_scatter", ("op",)),
    ALLGATHER: _Kind("all_gather"),
    GATHER: _Kind("gather", ("root",)),
    SCATTER: _Kind("scatter", ("root",)),
    ALLTOALL: _Kind("all_to_all"),
}

_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "allreduce_sparse": "allreduce",
    "gather_single": "gather_into_tensor",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


class _Options:
    """What a call like group.reduce(tensor, root, op) has in place of one of torch's classes of options."""

    asyncOp = True

    def __init__(self, root: int = 0, op: Any = dist.ReduceOp.SUM, timeout: timedelta | None = None) -> None:
        self.rootRank = root
        self.reduceOp = op if type(op) is dist.ReduceOp else dist.ReduceOp(op)
        self.timeout = timeout or timedelta()


def _options(kind: int, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Reads them from the arguments that follow a call's tensors."""
    opts = arguments[0] if arguments else keywords.get("opts")
    if hasattr(opts, "asyncOp"):
        return opts
    return _Options(**dict(zip((*_KINDS[kind].short_form, "timeout"), arguments, strict=False)), **keywords)


# Each of these turns a call's arguments, up to the options, into those of the collectives that it is made of.
Parts = Callable[..., list[tuple[Any, ...]]]


def _whole(*arguments: Any) -> list[tuple[Any, ...]]:
    return [arguments]


def _each(*lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len(lists[0]) != len(lists[-1]):
        raise ValueError(f"there are {len(lists[-1])} inputs, but {len(lists[0])} outputs")
    return list(zip(*lists, strict=True))


def _each_column(outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """outputs[r][i] gets rank r's inputs[i]."""
    if any(len(row) != len(inputs) for row in outputs):
        raise ValueError(f"each rank's list of outputs must have one for each of the {len(inputs)} inputs")
    return _each(list(zip(*outputs, strict=True)), inputs)


def _collective(name: str, kind: int, count: int = 2) -> Callable[..., Work]:
    """The method of that name, which has `count` arguments before its options."""

    def method(self: "Operations", *arguments: Any, **keywords: Any) -> Work:
        if not keywords and not is_profiling():
            request = self._member.comm.run_tensors(kind, arguments)
            if request is None:
                return DONE
            if request is not NotImplemented:
                return self._track(Work((request,), arguments[0], self._member.completer))
        return self._run(name, kind, count, _whole, arguments, keywords)

    return method


def _coalesced(name: str, kind: int, count: int, parts: Parts = _each) -> Callable[..., Work]:
    def method(self: "Operations", *arguments: Any, **keywords: Any) -> Work:
        # Functional collectives, and so DTensor, make such calls with one pair of tensors.
        if parts is _each and len(arguments) == 3 and len(arguments[0]) == len(arguments[1]) == 1:
            single: Callable[..., Work] = getattr(self, name.removesuffix("_coalesced"))
            return single(arguments[0][0], arguments[1][0], arguments[2])
        return self._run(name, kind, count, parts, arguments, keywords)

    return method


def _is_pipeline_handshake(tensor: Tensor) -> bool:
    """Torch 2.9's pipelines start by sending an int64 to a receive of one float, which nobody reads."""
    return tensor.dim() == 0 and any(
        frame.f_code.co_name.startswith("_initialize_stage")
        and frame.f_globals.get("__name__") == "torch.distributed.pipelining.schedules"
        for frame, _ in traceback.walk_stack(None)
    )


class Operations:
    """A mixin, for a ProcessGroup and for a Backend."""

    _collected: list[Work] | None = None  # while the group is coalescing

    def __init__(self, member: Member, backend_name: str, others: OtherDevices | None) -> None:
        self._member = member
        self._backend_name = backend_name
        self._others = others
        self._profiler = Profiler(backend_name)
        self._are_receives_exact = backend_name != "gloo"  # which lets a message be shorter than its tensor

    def _track(self, work: Work) -> Work:
        if self._collected is not None and work is not DONE:
            self._collected.append(work)
        return work

    def _others_method(self, name: str, device: torch.device) -> Callable[..., Work] | None:
        """The method that serves this device, unless Tutti does."""
        if self._others is None or device.type == "cpu":
            return None
        group = self._others.group_for(device)
        method: Callable[..., Work] = getattr(group, name, None) or getattr(group, _OLDER_NAMES[name])
        return method

    def _start(self, title: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
        return self._track(self._profiler.record(title, inputs, start) if is_profiling() else start())

    # ---- Collectives ----

    allreduce = _collective("allreduce", ALLREDUCE, 1)
    allreduce_sparse = _collective("allreduce_sparse", ALLREDUCE, 1)
    allreduce_coalesced = _coalesced("allreduce_coalesced", ALLREDUCE, 1)
    broadcast = _collective("broadcast", BROADCAST, 1)
    reduce = _collective("reduce", REDUCE, 1)
    reduce_scatter = _collective("reduce_scatter", REDUCE_SCATTER)
    reduce_scatter_single = _reduce_scatter_base = _collective("reduce_scatter_single", REDUCE_SCATTER)
    reduce_scatter_single_coalesced = _coalesced("reduce_scatter_single_coalesced", REDUCE_SCATTER, 2)
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather = _collective("allgather", ALLGATHER)
    allgather_coalesced = _coalesced("allgather_coalesced", ALLGATHER, 2, _each_column)
    all_gather_single = _allgather_base = _collective("all_gather_single", ALLGATHER)
    all_gather_single_coalesced = _coalesced("all_gather_single_coalesced", ALLGATHER, 2)
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather = _collective("gather", GATHER)
    gather_single = gather_into_tensor = _collective("gather_single", GATHER)
    scatter = _collective("scatter", SCATTER)
    alltoall = _collective("alltoall", ALLTOALL)
    all_to_all_single = alltoall_base = _collective("all_to_all_single", ALLTOALL, 4)

    def _run(
        self, name: str, kind: int, count: int, parts: Parts, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Work:
        if len(arguments) < count:
            raise TypeError(f"{name}() takes {count} positional arguments before its options")
        outputs, inputs = arguments[0], arguments[0 if kind in IN_PLACE else 1]
        device = next((tensor.device for tensor in flattened([inputs, outputs])), CPU)
        if method := self._others_method(name, device):
            return method(*arguments, **keywords)
        opts = _options(kind, arguments[count:], keywords)

        def start() -> Work:
            call = self._member.call(device, opts.asyncOp)
            for part in parts(*arguments[:count]):
                if kind == ALLREDUCE and [tensor.layout for tensor in flattened(part)] == [torch.sparse_coo]:
                    self._allreduce_sparse(flattened(part)[0], opts)
                else:
                    call.start(kind, (*part, opts))
            return call.finish(outputs)

        return self._start(_KINDS[kind].title, inputs, start)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> None:
        """Every rank gathers all entries. It waits, since it needs their number first."""
        if (op := opts.reduceOp.op) != dist.ReduceOp.RedOpType.SUM:
            raise ValueError(f"tutti can only sum sparse tensors, not take their {op.name}")

        def gather(part: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
            parts = [part.new_empty(shape) for shape in shapes]
            call = self._member.call(part.device, is_async=False)
            call.start(ALLGATHER, (parts, part, opts))
            call.finish(parts)
            return parts

        own = tensor.detach().coalesce()
        counts = [int(count) for count in gather(torch.tensor(own._nnz(), device=CPU), [()] * self._member.size)]
        indices = torch.cat(gather(own.indices(), [(own.sparse_dim(), count) for count in counts]), dim=1)
        values = torch.cat(gather(own.values(), [(count, *own.values().shape[1:]) for count in counts]))
        with torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce())

    # ---- Barriers ----

    def barrier(self, *arguments: Any, **keywords: Any) -> Work:
        opts = _options(BARRIER, arguments, keywords)
        if method := self._others_method("barrier", getattr(opts, "device", None) or CPU):
            return method(opts)
        earlier = list(self._member.completer.with_epilogues)

        def finish_earlier() -> None:
            """Programs read the results of earlier collectives after a barrier, and some have yet to be copied back."""
            for work in earlier:
                work._try_wait()

        def start() -> Work:
            self._member.synchronize_devices()
            request = self._member.comm.run_tensors(BARRIER, (opts,))
            if request is None:
                finish_earlier()
                return DONE
            work = Work((request,), [], self._member.completer)
            if earlier:
                work.add_epilogue(finish_earlier)
            return work

        return self._start("barrier", [], start)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """`timeout` may be the options."""
        timeout = getattr(timeout, "timeout", timeout)
        is_set = timeout is not None and timeout >= timedelta()
        monitored_barrier(self._member, (timeout if is_set else self._member.timeout).total_seconds(), wait_all_ranks)

    # ---- Messages ----

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        if _IS_TORCH_2_9 and _is_pipeline_handshake(tensor := flattened(tensors)[0]):
            tensors = [tensor.to(torch.get_default_dtype())]
        return self._message("send", SEND, tensors, destination, tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._message("recv", RECV, tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message("recv_anysource", RECV, tensors, _ANY_SOURCE, tag)

    recvAnysource = recv_anysource

    def _message(self, name: str, kind: int, tensors: Tensors, peer: int, tag: int) -> Work:
        if not is_profiling():
            request = self._member.comm.start_message(kind, tensors, peer, tag, self._are_receives_exact)
            if request is not NotImplemented:
                return self._track(Work((request,), tensors))
        device, has_peer = flattened(tensors)[0].device, name != "recv_anysource"
        # Gloo has no messages for devices, and could not connect in a call that only two ranks make.
        if self._others and self._others.has(device) and (method := self._others_method(name, device)):
            return method(tensors, peer, tag) if has_peer else method(tensors, tag)

        def start() -> Work:
            call = self._member.message(device)
            call.start_message(kind, tensors, peer, tag, self._are_receives_exact or device != CPU)
            return call.finish(tensors)

        return self._start(name if has_peer else "recvAnySource", tensors, start)

    # ---- Coalescing. Operations never wait for one another to start, so it only collects their Work. ----

    def start_coalescing(self, device: torch.device = CPU) -> None:
        if method := self._others_method("_start_coalescing", device):
            method(device)
        else:
            self._collected = []

    def end_coalescing(self, device: torch.device = CPU) -> Work:
        if method := self._others_method("_end_coalescing", device):
            return method(device)
        parts, self._collected = self._collected or [], None
        return Works(parts)

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing
