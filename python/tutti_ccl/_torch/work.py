"""What an operation returns."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native import Comm, Request
from .completer import Completer, start_thread
from .device import Device, Stream

Tensors = Any  # a tensor, a list of tensors, or a list of such lists


class _Lookup(threading.local):
    """While `found` is a list, get_future() only puts its Work there. See held_by()."""

    found: list["Work"] | None = None


_lookup = _Lookup()


def flattened(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else [each for item in tensors for each in flattened(item)]


def seconds_of(timeout: timedelta | None) -> float | None:
    """Torch's "no timeout" is zero, or negative."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None


class Work(dist.Work):
    """Requests, which are on no stream. Only a collective has a completer."""

    _future: "torch.futures.Future[list[torch.Tensor]] | None" = None
    _epilogues: tuple[tuple[Callable[[], None], bool], ...] = ()
    _failure: Exception | None = None

    def __init__(self, requests: Sequence[Request], outputs: Tensors, completer: Completer | None = None) -> None:
        dist.Work.__init__(self)
        self._requests = requests
        self._outputs = outputs
        self._completer = completer

    def add_epilogue(self, epilogue: Callable[[], None], *, runs_on_failure: bool = False) -> None:
        """It runs once when the requests have succeeded, even if nobody waits, and before any wait returns."""
        if is_first := "_lock" not in vars(self):
            self._lock = threading.Lock()
        with self._lock:
            self._epilogues += ((epilogue, runs_on_failure),)
            if self._completer:
                self._completer.with_epilogues.add(self)
        if is_first:
            self._complete_later(has_future=False)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and not self._epilogues:  # by far the commonest case
            for request in self._requests:
                request.wait()
            return True
        if (seconds := seconds_of(timeout)) and self._completer is None:  # as Gloo does for messages
            for request in self._requests:
                request.extend_timeout(seconds)
        if not self._wait_for(seconds):
            raise dist.DistBackendError(f"the operation is still pending after the {timeout} given to wait()")
        return True

    def is_completed(self) -> bool:
        return self.exception() is not None or self.is_success()

    def is_success(self) -> bool:
        return self._try_wait(0)

    def exception(self) -> Exception | None:
        self._try_wait(0)
        return self._failure

    def synchronize(self) -> None:
        """A request has no stream to synchronize."""

    def result(self) -> list[torch.Tensor]:
        return flattened(self._outputs)

    def source_rank(self) -> int:
        return self._requests[0].envelope[0] if self._requests else -1

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        if _lookup.found is not None:
            _lookup.found.append(self)
            return torch.futures.Future()
        if self._future is None:
            self._future = self._new_future()
        return self._future

    def _new_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        # Torch's C++ mistakes what set_exception() stores for a result, and crashes. So a failure is raised from a
        # then() callback, which sets a real error.
        self._ended: torch.futures.Future[Work] = torch.futures.Future()
        future = self._ended.then(_outputs_of)
        if self.is_completed():
            self._complete_future()
        else:
            self._complete_later(has_future=True)
        return future

    def _complete_later(self, has_future: bool) -> None:
        if not (self._completer and self._completer.add(self, has_future)):
            start_thread(self._complete_future if has_future else self._try_wait)

    def _complete_future(self) -> None:
        self._try_wait()
        ended = self._ended
        del self._ended  # avoids a reference cycle, since the future is about to hold self
        ended.set_result(self)

    def _wait_for(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            for request in self._requests:
                if not request.wait(None if deadline is None else deadline - time.monotonic()):
                    return False
        except dist.DistBackendError:
            self._run_epilogues(has_failed=True)
            raise
        self._run_epilogues(has_failed=False)
        return True

    def _run_epilogues(self, has_failed: bool) -> None:
        if not self._epilogues:
            return
        with self._lock:
            for epilogue, runs_on_failure in self._epilogues:
                if runs_on_failure or not has_failed:
                    epilogue()
            self._epilogues = ()
            if self._completer:
                self._completer.with_epilogues.discard(self)

    def _try_wait(self, seconds: float | None = None) -> bool:
        """Like _wait_for(), but stores a failure instead of raising it."""
        try:
            return self._wait_for(seconds)
        except Exception as failure:
            self._failure = failure.with_traceback(None)
            return False


def _done() -> Work:
    """The dispatcher waits for a Work in C++ sooner than for one in Python. Before 2.16, see held_by()."""
    if torch.__version__ < "2.16.0a0":
        return Work((), [])
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    work: Work = torch._C._distributed_c10d._create_work_from_future(future)
    return work


DONE = _done()  # what a blocking call returns


def held_by(holder: dist.Work) -> Work | None:
    """The dispatcher wraps a Python backend's Work in a C++ object, which shows it only by calling its methods."""
    found: list[Work] = []
    _lookup.found = found
    try:
        with contextlib.suppress(RuntimeError):  # another backend's, with no future
            holder.get_future()
    finally:
        _lookup.found = None
    return found[0] if found else None


def _outputs_of(ended: "torch.futures.Future[Work]") -> list[torch.Tensor]:
    work: Work = ended.value()
    work.wait()
    return work.result()


class Works(Work):
    """All the Work that was started while a group was coalescing."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__((), [part._outputs for part in parts])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def _wait_for(self, seconds: float | None) -> bool:
        return all(part._wait_for(seconds) for part in self._parts)


class StreamWork(Work):
    """Operations that have been enqueued on a device's stream. Waiting makes the current stream follow them."""

    def __init__(self, comm: Comm, device: Device, stream: Stream, outputs: Tensors) -> None:
        super().__init__((), outputs)
        self._comm = comm
        self._device = device
        self._stream = stream
        self._event = stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        if seconds_of(timeout):
            return super().wait(timeout)
        self._comm.check()
        return True

    def synchronize(self) -> None:
        self._device.current_stream().wait_event(self._event)

    def _new_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        """It is complete at once, and whoever uses its value follows the stream, as with NCCL."""
        self._comm.check()
        future = torch.futures.Future(devices=[self._device.torch_device])
        with self._device.using(self._stream):
            future.set_result(self.result())
        return future

    def _wait_for(self, seconds: float | None) -> bool:
        deadline = float("inf") if seconds is None else time.monotonic() + seconds
        while not (is_done := bool(self._event.query())) and time.monotonic() < deadline:
            time.sleep(1e-4)
        self._comm.check()
        return is_done
