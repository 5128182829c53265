"""What runs when Python exits. Every `import torch` runs this file, so a program's own exit handlers, which may still
use its groups, are registered later and run first."""

import atexit
from collections.abc import Callable

handlers: list[Callable[[], None]] = []


@atexit.register
def _run_handlers() -> None:
    for handler in handlers:
        handler()
