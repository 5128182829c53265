"""Tutti as torch's ProcessGroup and as its Backend. The names in camel case are those that its C++ looks up."""

from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as TorchBackend

from .member import Member
from .operations import Operations


class Common(Operations):
    supports_coalescing = supports_splitting = supports_shrinking = supports_reconfigure = False
    supports_window = supports_abort_hooks = supports_time_estimate = _supports_time_estimate = False

    def name(self) -> str:
        return "tutti"

    getBackendName = _get_backend_name = name

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout)

    def abort(self) -> None:
        self._member.abort()

    def shutdown(self) -> None:
        self._member.shutdown()

    def _get_sequence_number_for_group(self) -> int:
        """Torch compares these to find ranks that are out of step, which the engine does in every call."""
        return 0

    def _set_sequence_number_for_group(self) -> None:
        pass


class ProcessGroup(Common, dist.ProcessGroup):
    """A whole group. Python calls it directly, with no pass through torch's dispatcher."""

    def __init__(self, member: Member, store: dist.Store, device_types: list[str]) -> None:
        dist.ProcessGroup.__init__(self, member.rank, member.size)
        self._member = member
        self._store = store
        self._devices = [torch.device(name) for name in device_types]
        self._name = self._description = ""

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices

    def _get_backend(self, _device: torch.device) -> Self:
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._member.set_name(_title(self._name, description))


class Backend(Common, TorchBackend):
    """The part of a group that serves some of its devices."""

    options = None

    def __init__(self, member: Member) -> None:
        TorchBackend.__init__(self, member.rank, member.size)
        self._member = member


def _title(name: str, description: str) -> str:
    return name if description in ("", "undefined") else f"{description} ({name})"


def create(options: Any, device_types: list[str], is_only_backend: bool) -> ProcessGroup | Backend:
    if not is_only_backend and torch.__version__ < "2.14":
        raise ValueError(
            f'before torch 2.14, "tutti" cannot share a group with another backend; this is {torch.__version__}'
        )
    title = _title(options.group_id, getattr(options, "group_desc", ""))
    member = Member(options.store, options.group_rank, options.group_size, title, options.timeout)
    return ProcessGroup(member, options.store, device_types) if is_only_backend else Backend(member)
