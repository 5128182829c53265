"""A call whose tensors the extension cannot take as they are: it makes them plain, and its operations one Work."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ALLREDUCE, ANY_MEMORY, BROADCAST, GATHER, RECV, REDUCE, SCATTER, Comm, Request
from .completer import Completer
from .device import Device
from .dtypes import BYTE
from .work import DONE, StreamWork, Tensors, Work

IN_PLACE = (ALLREDUCE, BROADCAST, REDUCE)


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its elements, in order."""
    return bool(tensor.is_contiguous()) and not tensor.is_conj() and not tensor.is_neg()


class Call:
    """A call on host memory. It may run several operations, whose requests make one Work."""

    byte_type = BYTE  # of data that is only moved

    def __init__(self, comm: Comm, completer: Completer | None, device: torch.device, is_async: bool) -> None:
        self.comm = comm
        self.completer = completer
        self.device = device
        self.is_async = is_async
        self.requests: list[Request] = []
        self.keepalive: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # (an output, the contiguous buffer to copy into it)

    def checked(self, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "trigger_wait"):  # the pending result of a functional collective
            tensor = tensor.trigger_wait()
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
            raise ValueError(f"tutti takes dense tensors, and sparse COO ones in all_reduce, but this one is {kind}")
        if tensor.device != self.device:
            raise ValueError(f"a call's tensors must be on one device, but are on {self.device} and {tensor.device}")
        if tensor.numel() and not tensor.data_ptr():
            raise ValueError(f"this {type(tensor).__name__} has no memory of its own; of a DTensor, pass to_local()")
        return tensor

    def copy_of(self, tensor: Tensor) -> Tensor:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
        self.keepalive.append(copy)
        return copy

    def source(self, tensor: Tensor, must_copy: bool = False) -> Tensor:
        tensor = self.checked(tensor)
        if must_copy or not is_plain(tensor):
            return self.copy_of(tensor)
        self.keepalive.append(tensor)
        return tensor

    def target(self, tensor: Tensor, is_read: bool = False) -> Tensor:
        tensor = self.checked(tensor)
        if not is_plain(tensor):
            buffer = (
                self.copy_of(tensor) if is_read else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            )
            self.copy_later(tensor, buffer)
            tensor = buffer
        self.keepalive.append(tensor)
        return tensor

    def copy_later(self, tensor: Tensor, buffer: Tensor) -> None:
        if tensor.numel() and any(
            size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise ValueError("an output is expanded, so several of its elements share one place; clone() it")
        self.copies.append((tensor, buffer))

    def sources(self, tensors: Tensors, must_copy: bool = False) -> Tensors:
        """Keeps the nesting of the lists, as does targets()."""
        if isinstance(tensors, Tensor):
            return self.source(tensors, must_copy)
        return [self.sources(item, must_copy) for item in tensors]

    def targets(self, tensors: Tensors, is_read: bool = False) -> Tensors:
        if isinstance(tensors, Tensor):
            return self.target(tensors, is_read)
        return [self.targets(item, is_read) for item in tensors]

    def start(self, kind: int, arguments: Sequence[Any]) -> None:
        """A collective. `arguments` are those of torch's method: its tensors, any split sizes, and its options."""
        opts = arguments[-1]
        is_root = getattr(opts, "rootRank", None) == self.comm.rank_and_size[0]
        if kind in IN_PLACE:
            is_written = kind == ALLREDUCE or is_root == (kind == REDUCE)
            tensors = self.targets(arguments[0], kind != BROADCAST) if is_written else self.sources(arguments[0])
            self.requests.append(self._start(kind, (tensors, opts)))
            return
        outputs, inputs, *splits = arguments[:-1]
        rest = (*([] if sizes is None else list(sizes) for sizes in splits), opts)
        if kind != GATHER or is_root:
            outputs = self.targets(outputs)
        has_inputs = kind != SCATTER or is_root
        request = self._start(kind, (outputs, self.sources(inputs) if has_inputs else inputs, *rest))
        if request is NotImplemented:  # an input overlaps an output
            request = self._start(kind, (outputs, self.sources(inputs, must_copy=True), *rest))
        assert request is not NotImplemented
        self.requests.append(request)

    def _start(self, kind: int, arguments: tuple[Any, ...]) -> Request:
        return self.comm.start_tensors(kind, arguments)

    def start_message(self, kind: int, tensors: Tensors, peer: int, tag: int, is_exact: bool) -> None:
        prepared = self.targets(tensors, is_read=not is_exact) if kind == RECV else self.sources(tensors)
        self.requests.append(self.comm.start_message(kind, prepared, peer, tag, is_exact, self.byte_type))

    def copy_back(self) -> None:
        with torch.inference_mode():  # autograd must not see this copy, as it does not see the engine's writes
            for tensor, buffer in self.copies:
                tensor.data.copy_(buffer)

    def finish(self, outputs: Tensors) -> Work:
        if self.is_async:
            work = Work(self.requests, outputs, self.completer)
            if self.copies:
                work.add_epilogue(self.copy_back)
            return work
        for request in self.requests:
            request.wait()
        if self.copies:
            self.copy_back()
        return DONE


class DeviceMessage(Call):
    """A send or a receive of a device's tensor. It runs on the host's communicator, which has tags and wildcards but
    knows no stream, so its order with the current stream is kept here."""

    byte_type = BYTE | ANY_MEMORY

    def __init__(self, comm: Comm, owner: Device) -> None:
        super().__init__(comm, None, owner.torch_device, is_async=True)
        self.owner = owner
        self.stream = owner.current_stream()

    def source(self, tensor: Tensor, must_copy: bool = False) -> Tensor:
        tensor = super().source(tensor, must_copy)
        self.stream.synchronize()
        return tensor

    def target(self, tensor: Tensor, is_read: bool = False) -> Tensor:
        """Pending work may still use the tensor, and may itself be waiting for the sender. So while the stream is
        busy, the message goes to a buffer of its own, and the copy from there follows that work."""
        tensor = self.checked(tensor)
        if not is_plain(tensor) or not self.stream.query():
            with self.owner.using(self.owner.idle_stream):
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
            self.owner.idle_stream.synchronize()  # torch's streams come from a pool, so another user may have it too
            self.copy_later(tensor, buffer)
            tensor = buffer
        return super().target(tensor)

    def copy_back(self) -> None:
        with self.owner.using(self.stream):
            super().copy_back()
        self.stream.synchronize()


class StagedMessage(DeviceMessage):
    """A message of a device whose vendor is off in the engine. torch itself copies it to or from the host."""

    byte_type = BYTE

    def source(self, tensor: Tensor, must_copy: bool = False) -> Tensor:
        tensor = self.checked(tensor)
        buffer = self._on_host(tensor)
        buffer.copy_(tensor.detach())
        return buffer

    def target(self, tensor: Tensor, is_read: bool = False) -> Tensor:
        tensor = self.checked(tensor)
        buffer = self._on_host(tensor)
        self.copy_later(tensor, buffer)
        return buffer

    def _on_host(self, tensor: Tensor) -> Tensor:
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self.keepalive.append(buffer)
        return buffer


class DeviceCall(Call):
    """A collective on a device. A blocking one runs on the current stream, and any other on the group's own."""

    def __init__(self, comm: Comm, owner: Device, is_async: bool) -> None:
        super().__init__(comm, None, owner.torch_device, is_async)
        self.owner = owner
        self.current = owner.current_stream()
        self.stream = owner.collective_stream if is_async else self.current

    def sources(self, tensors: Tensors, must_copy: bool = False) -> Tensors:
        if not _are_blocks(tensors):
            return super().sources(tensors, must_copy)
        parts = self._one_allocation(tensors)
        for tensor, part in zip(tensors, parts, strict=True):
            part.copy_(self.checked(tensor).detach())
        return parts

    def targets(self, tensors: Tensors, is_read: bool = False) -> Tensors:
        if not _are_blocks(tensors):
            return super().targets(tensors, is_read)
        parts = self._one_allocation(tensors)
        for tensor, part in zip(tensors, parts, strict=True):
            self.keepalive.append(tensor := self.checked(tensor))
            self.copy_later(tensor, part)
        return parts

    def _one_allocation(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """On a device, all blocks of a buffer must lie in one allocation."""
        whole = torch.empty(sum(tensor.numel() for tensor in tensors), dtype=tensors[0].dtype, device=self.device)
        self.keepalive.append(whole)
        parts = whole.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for tensor, part in zip(tensors, parts, strict=True)]

    def _start(self, kind: int, arguments: tuple[Any, ...]) -> Request:
        if self.is_async:
            self.stream.wait_stream(self.current)
        self.comm.set_stream(self.owner.handle_of(self.stream))
        return super()._start(kind, arguments)

    def finish(self, outputs: Tensors) -> Work:
        if not self.is_async:
            self.copy_back()
            return DONE
        if not self.requests:  # a sparse sum, which has run on the current stream
            self.stream.wait_stream(self.current)
        with self.owner.using(self.stream):
            self.copy_back()
        for tensor in itertools.chain(self.keepalive, (tensor for tensor, _ in self.copies)):
            tensor.record_stream(self.stream)
        return StreamWork(self.comm, self.owner, self.stream, outputs)


def _are_blocks(tensors: Tensors) -> bool:
    """Whether it is a list of several tensors. One of mixed dtypes is left for the extension to refuse."""
    if isinstance(tensors, Tensor) or len(tensors) < 2:
        return False
    return all(isinstance(tensor, Tensor) and tensor.dtype == tensors[0].dtype for tensor in tensors)
