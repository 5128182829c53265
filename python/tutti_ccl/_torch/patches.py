"""What torch's C++ cannot do with a backend in Python. Importing this mends it, and leaves other groups as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from .group import Group
from .profiler import end_open_events
from .work import held_by

_UNKNOWN_OP_TYPE = 100  # c10d::OpType::UNKNOWN, which no Work of torch's own backends has

Function = Callable[..., Any]


def _patch(owner: object, name: str, replacement: Function) -> None:
    """`replacement` takes the original function, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    setattr(owner, name, method)


def _tuttis_backend(group: dist.ProcessGroup, device: torch.device) -> Group | None:
    backend = group._get_backend(device) if torch.device(device.type) in group._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it
    return backend if isinstance(backend, Group) else None


def _ask_held_work(name: str, original: Function, holder: dist.Work) -> Any:
    """The Work that the dispatcher returns answers some questions by itself, and wrongly."""
    work = held_by(holder) if type(holder) is dist.Work and holder._get_op_type() == _UNKNOWN_OP_TYPE else None
    return original(holder) if work is None else getattr(work, name)()


def _register_builtin_hook(original: Function, model: DistributedDataParallel, hook_type: Any) -> None:
    """The float16 hook in C++ demands a future of a type that Python cannot make. Torch has the same hook in Python."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    if hook_type == dist.BuiltinCommHookType.FP16_COMPRESS and _tuttis_backend(model.process_group, model.device):
        model.register_comm_hook(model.process_group, fp16_compress_hook)
    else:
        original(model, hook_type)


def _init_ddp(original: Function, model: DistributedDataParallel, *arguments: Any, **keywords: Any) -> None:
    """DDP's logger casts the backend of a group named gloo to Gloo's C++ class, and would crash. Tutti's has that name
    in Gloo's place and after shrink_group(), so it has none while the logger starts."""
    group, types = model.process_group, dist.ProcessGroup.BackendType
    if not (
        isinstance(group, dist.ProcessGroup) and group.name() == "gloo" and _tuttis_backend(group, torch.device("cpu"))
    ):
        original(model, *arguments, **keywords)
        return
    group._set_default_backend(types.UNDEFINED)
    try:
        original(model, *arguments, **keywords)
    finally:
        group._set_default_backend(types.GLOO)


def _gather_single(original: Function, group: dist.ProcessGroup, output: Any, tensor: Any, opts: Any) -> Any:
    """The dispatcher cannot call this method of a Python backend."""
    if backend := _tuttis_backend(group, tensor.device):
        return backend.gather_single(output, tensor, opts)
    return original(group, output, tensor, opts)


def _on_negated_view(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Torch's operators do not say which tensors they write, so its own kernel for a lazily negated view passes a copy
    on, and a result in that is lost. Other backends still get the copy, since they would ignore the negation."""
    boxed = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
    device = next(leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    if _tuttis_backend(dist.ProcessGroup.unbox(boxed), device):
        return operator.redispatch(keys.remove(torch.DispatchKey.Negative), *arguments)
    return operator(*tree_map_only(torch.Tensor, torch.resolve_neg, arguments))


def _serve_negated_views(library: torch.library.Library) -> None:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name.endswith("_"):  # those with outputs
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(operator, functools.partial(_on_negated_view, operator), "Negative", with_keyset=True)


def _stop_profiler(original: Function, *arguments: Any, **keywords: Any) -> Any:
    end_open_events()
    return original(*arguments, **keywords)


_patch(torch.autograd.profiler, "_disable_profiler", _stop_profiler)
_patch(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)
if torch.__version__ >= "2.14.0a0":
    _patch(DistributedDataParallel, "_ddp_init_helper", _init_ddp)
    _serve_negated_views(_library := torch.library.Library("c10d", "IMPL"))
    _questions = ["is_success", "exception"]
    if torch.__version__ < "2.16.0a0":
        _questions += ["is_completed", "result", "source_rank", "_source_rank", "synchronize"]
        _patch(dist.ProcessGroup, "gather_single", _gather_single)
    for _name in _questions:
        _patch(dist.Work, _name, functools.partial(_ask_held_work, _name))
