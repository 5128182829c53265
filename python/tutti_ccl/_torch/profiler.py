"""Events for torch's profiler, as its own backends give them: one for each call, from its start to its completion."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from .work import DONE, StreamWork, Tensors, Work, flattened

is_profiling = torch.autograd._profiler_enabled

_lock = threading.Lock()
_open_events: dict["torch.futures.Future[None]", ThreadPoolExecutor] = {}  # the future's result ends each


def _end(event: "torch.futures.Future[None]") -> None:
    with _lock:
        if thread := _open_events.pop(event, None):
            thread.submit(event.set_result, None).result()


def end_open_events() -> None:
    """Before the profiler stops: an event that ended later would write to memory that the profiler has freed."""
    for event in list(_open_events):
        _end(event)
    with _lock:  # another thread may be ending one
        pass


class Profiler:
    """The profiler takes an event that ends in the thread that began it for a scope, which must nest with the others.
    A call may be pending beside any, so its event ends in a thread of this class."""

    def __init__(self, backend_name: str) -> None:
        self._backend_name = backend_name
        self._thread = ThreadPoolExecutor(1, "tutti profiler")  # started by the first event

    def record(self, title: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
        name = f"{self._backend_name}:{title}"
        record = torch.autograd._record_function_with_args_enter(name, *flattened(inputs))
        event: torch.futures.Future[None] = torch.futures.Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, event)
        _open_events[event] = self._thread
        work = DONE
        try:
            work = start()
        finally:
            if work is DONE or isinstance(work, StreamWork):
                _end(event)
            else:
                work.add_epilogue(lambda: _end(event), runs_on_failure=True)
        return work
