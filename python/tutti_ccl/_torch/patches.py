"""Two things that torch's C++ cannot do with a backend in Python. Importing this mends them for Tutti's groups."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .group import Group
from .work import held_by

_UNKNOWN_OP_TYPE = 100  # c10d::OpType::UNKNOWN, which no Work of torch's own backends has


def _passed_on(name: str, original: Callable[[dist.Work], Any]) -> Callable[[dist.Work], Any]:
    def method(self: dist.Work) -> Any:
        work = held_by(self) if type(self) is dist.Work and self._get_op_type() == _UNKNOWN_OP_TYPE else None
        return original(self) if work is None else getattr(work, name)()

    return method


def _pass_on_to_held_work() -> None:
    """The Work that the dispatcher returns answers these by itself, wrongly."""
    names = ["is_success", "exception"]
    if torch.__version__ < "2.16.0a0":
        names += ["is_completed", "result", "source_rank", "_source_rank", "synchronize"]
    for name in names:
        setattr(dist.Work, name, _passed_on(name, getattr(dist.Work, name)))


def _replace_builtin_fp16_hook() -> None:
    """The hook in C++ demands a future of a type that Python cannot make. Torch has the same hook in Python."""
    original = DistributedDataParallel._register_builtin_comm_hook

    def register(model: DistributedDataParallel, hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        backend = model.process_group._get_backend(model.device)
        if hook_type == dist.BuiltinCommHookType.FP16_COMPRESS and isinstance(
            getattr(backend, "wrapped_pg", backend), Group
        ):
            model.register_comm_hook(model.process_group, fp16_compress_hook)
        else:
            original(model, hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register


_replace_builtin_fp16_hook()
if torch.__version__ >= "2.14.0a0":
    _pass_on_to_held_work()
