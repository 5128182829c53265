"""Events for torch's profiler, as its own backends give them: one for each call, from its start to its completion."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from .work import DONE, StreamWork, Tensors, Work, flattened

is_profiling = torch.autograd._profiler_enabled


class Profiler:
    """The profiler takes an event that ends in the thread that began it for a scope, which must nest with the others.
    A call may be pending beside any, so its event ends in a thread of this class."""

    def __init__(self, backend_name: str) -> None:
        self._backend_name = backend_name
        self._thread = ThreadPoolExecutor(1, "tutti profiler")  # started by the first event

    def record(self, title: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
        event = torch.autograd._record_function_with_args_enter(f"{self._backend_name}:{title}", *flattened(inputs))
        ended: torch.futures.Future[None] = torch.futures.Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)

        def end() -> None:
            self._thread.submit(ended.set_result, None).result()

        work = DONE
        try:
            work = start()
        finally:
            if work is DONE or isinstance(work, StreamWork):
                end()
            else:
                work.add_epilogue(end, runs_on_failure=True)
        return work
