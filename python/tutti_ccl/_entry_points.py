"""What the distribution's metadata points to. Every `import torch` runs this file, so it imports little."""

import functools
import os
import sys
from typing import Any

from . import _exit  # noqa: F401
from ._vendors import device_types


def run_command() -> None:
    import signal

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin", "tutti")
    os.execv(program, [program, *sys.argv[1:]])


@functools.cache
def register_backend() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    # Torch makes a new backend the default for its devices, but that place belongs to the maker's own backend.
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend("tutti", _create_backend, extended_api=True, devices=device_types())
    dist.Backend.default_device_backend_map.clear()
    dist.Backend.default_device_backend_map.update(defaults)
    is_gloo = _stands_in_for_gloo()
    # Tutti has its own flight recorder, and torch's would add a third to the time of a small call.
    if not os.environ.get("TORCH_FR_BUFFER_SIZE"):
        getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).update(["tutti", *["gloo"] * is_gloo])

    if torch.__version__ < "2.14.0a0":
        _register_before_2_14(dist, is_gloo)
    elif is_gloo:
        devices, kind = dist.Backend.backend_capability["gloo"], dist.ProcessGroup.BackendType.GLOO
        dist.Backend.register_backend("gloo", _create_backend, extended_api=True, devices=devices, _backend_type=kind)


def _stands_in_for_gloo() -> bool:
    value = os.environ.get("TUTTI_AS", "").strip()
    if value.lower() not in ("", "gloo"):
        raise ValueError(f"TUTTI_AS is {value!r}, but must be gloo or empty")
    return bool(value)


def _register_before_2_14(dist: Any, is_gloo: bool) -> None:
    """These versions make Gloo themselves, and make no further backend once one has turned out to be a whole group. So
    the CPU's entry is given Tutti's name, and goes last."""
    original = dist.BackendConfig.get_device_backend_map
    # While any plug-in is registered, torch gives a group like "cpu:gloo" no default backend.
    plugin = dist.Backend._plugins.pop("TUTTI")

    def get_device_backend_map(config: Any) -> dict[str, str]:
        names: dict[str, str] = original(config)
        if names.get("cpu") == "tutti" or (is_gloo and names.get("cpu") == "gloo"):
            names = {device: name for device, name in names.items() if name != names["cpu"]} | {"cpu": "tutti"}
        if "tutti" in names.values():
            dist.Backend._plugins["TUTTI"] = plugin
        return names

    dist.BackendConfig.get_device_backend_map = get_device_backend_map


def _create_backend(options: Any, _backend_options: object) -> object:
    import torch

    if torch.__version__ < "2.9.0a0":
        raise ValueError(f'the backend "tutti" needs torch 2.9 or later, but this is {torch.__version__}')
    from ._torch import groups

    # Torch does not say which name the program chose, which other backends share the group, or before 2.16 what the
    # group is for, but its caller knows.
    caller = sys._getframe(1).f_locals
    names = caller["backend_config"].device_backend_map
    return groups.create(options, names[caller["device"]], names, caller["pg"], caller["group_desc"])
