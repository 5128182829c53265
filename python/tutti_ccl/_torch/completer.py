"""The threads that complete Work while the program does something else."""

import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._native import keep_thread_at_exit

if TYPE_CHECKING:
    from .work import Work

_threads: set[threading.Thread] = set()


def start_thread(body: Callable[[], object]) -> None:
    def run() -> None:
        keep_thread_at_exit()
        body()
        _threads.discard(thread)

    thread = threading.Thread(target=run, name="tutti futures", daemon=True)
    _threads.add(thread)
    thread.start()


def join_threads(seconds: float) -> None:
    """A thread that is inside torch when the interpreter exits would abort the process. Threads may start others."""
    deadline = time.monotonic() + seconds
    while (living := [thread for thread in list(_threads) if thread.is_alive()]) and time.monotonic() < deadline:
        living[0].join(deadline - time.monotonic())


class Completer:
    """The threads for one group's collectives, which complete in order. They are started on demand.

    Only one thread at a time waits for a Work. Before a thread runs a future's callbacks, it makes sure that another
    is free to wait, since the callbacks may wait for later futures.
    """

    def __init__(self) -> None:
        self._works: queue.SimpleQueue[tuple[Work, bool] | None] = queue.SimpleQueue()
        self._wait_lock, self._lock = threading.Lock(), threading.Lock()
        self.with_epilogues: set[Work] = set()  # that have yet to run
        self._free_threads = 0
        self._is_closed = False

    def add(self, work: "Work", has_future: bool) -> bool:
        """Queues `work`, or returns False if the Completer is closed."""
        with self._lock:
            if not self._is_closed:
                self._works.put((work, has_future))
                self._keep_one_free()
            return not self._is_closed

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._works.put(None)

    def _keep_one_free(self) -> None:
        if not self._free_threads:
            self._free_threads = 1
            start_thread(self._serve)

    def _serve(self) -> None:
        while self._complete_next():
            pass
        self._works.put(None)  # for the other threads

    def _complete_next(self) -> bool:
        with self._wait_lock:
            if not (entry := self._works.get()):
                return False
            work, has_future = entry
            work._try_wait()
        if has_future:
            with self._lock:
                self._free_threads -= 1
                self._keep_one_free()
            work._complete_future()
            with self._lock:
                self._free_threads += 1
        return True
