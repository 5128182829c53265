"""Makes a group in the shape that this version of torch can take."""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native import inform
from .._vendors import device_types
from . import patches  # noqa: F401
from .backend import Backend, ReconfigurableBackend, ReconfigurableGroup, register
from .group import title_of
from .member import Member
from .other_devices import OtherDevices
from .process_group import ProcessGroup

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14.0a0"

_wrapped_backends: list[Backend] = []  # torch's wrapper for debugging may keep only the C++ half of each alive


def create(options: Any, backend_name: str, names: dict[str, str], group: dist.ProcessGroup, description: str) -> Any:
    """For torch's registry. `names` has the backend of each device type, and `group` is what torch has made so far."""
    if backend_name == "gloo":
        _announce()
    title = title_of(options.group_id, description)
    types = [name for name in names if hasattr(torch, name)]  # a package may be installed, and not imported
    is_shared = len(set(names.values())) > 1
    if getattr(options, "enable_reconfigure", False) and not is_shared:  # torch reconfigures no shared group
        return ReconfigurableGroup(options.store, ReconfigurableBackend(options, title, backend_name), types)
    if not HAS_PYTHON_BACKENDS and is_shared and names.get("cpu") != backend_name:
        raise ValueError(f'before torch 2.14, "tutti" can share a group only as the backend of the CPU, not in {names}')

    global_ranks = options.global_ranks_in_group or list(range(options.group_size))
    member = Member.join(options.store, options.group_rank, global_ranks, title, options.timeout)
    if HAS_PYTHON_BACKENDS:
        backend = Backend(member, backend_name, options.store, is_default=not options.global_ranks_in_group)
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            _wrapped_backends.append(backend)
        return backend
    others = OtherDevices(group, options.store, options.timeout) if is_shared or backend_name == "gloo" else None
    return ProcessGroup(member, backend_name, others, options.store, types)


def create_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta, name: str, global_ranks: list[int] | None = None
) -> dist.ProcessGroup:
    """A group on its own, which torch's functions do not know by name. Its ranks may be of different jobs."""
    member = Member.join(store, rank, global_ranks or list(range(size)), name, timeout, is_one_job=False)
    types = [each for each in device_types() if hasattr(torch, each)]
    if not HAS_PYTHON_BACKENDS:
        return ProcessGroup(member, "tutti", None, store, types)
    group = dist.ProcessGroup(store, rank, size)
    register(group, Backend(member, "tutti", store, is_default=True), types)
    return group


@functools.cache
def _announce() -> None:
    inform("TUTTI_AS is gloo, so Tutti serves the host tensors of torch's Gloo groups")
