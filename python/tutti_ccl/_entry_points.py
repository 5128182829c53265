"""What the distribution's metadata points to. Every `import torch` runs this file, so it imports little."""

import os
import sys
from typing import Any


def run_command() -> None:
    import signal

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin", "tutti")
    os.execv(program, [program, *sys.argv[1:]])


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("tutti", _create_backend, extended_api=True, devices=["cpu", "cuda"])
        # Tutti has its own flight recorder, and torch's cannot attach to a group that is written in Python.
        getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("tutti")


def _create_backend(options: Any, _backend_options: object) -> object:
    import torch

    if torch.__version__ < "2.9.0a0":
        raise ValueError(f'the backend "tutti" needs torch 2.9 or later, but this is {torch.__version__}')
    from ._torch import groups

    # Torch does not say whether other backends share the group, as in "cpu:tutti,cuda:nccl", but its caller knows.
    config = sys._getframe(1).f_locals.get("backend_config")
    names = config.get_device_backend_map() if config else {"cpu": "tutti", "cuda": "tutti"}
    return groups.create(options, list(names), is_only_backend=set(names.values()) == {"tutti"})
