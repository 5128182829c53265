"""Tutti as a whole ProcessGroup, before torch 2.14 lets a Backend be written in Python. It bypasses the dispatcher."""

from typing import Any

import torch
import torch.distributed as dist

from .group import Group, title_of
from .member import Member
from .other_devices import OtherDevices


class ProcessGroup(Group, dist.ProcessGroup):
    supports_splitting = supports_shrinking = False

    def __init__(
        self, member: Member, backend_name: str, others: OtherDevices | None, store: dist.Store, device_types: list[str]
    ) -> None:
        dist.ProcessGroup.__init__(self, member.rank, member.size)
        Group.__init__(self, member, backend_name, others)
        self._store = store
        self._devices = [torch.device(name) for name in device_types]
        self._name = self._description = ""

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices

    def _get_backend(self, device: torch.device) -> Any:
        if device.type != "cpu" and self._others and self._others.has(device):
            return self._others.group._get_backend(device)
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        """Never "gloo", for which DDP's logger would ask for Gloo's C++ object."""
        return "tutti"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        if self._others:
            self._others.group._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._member.set_name(title_of(self._name, description))
        if self._others:
            self._others.group._set_group_desc(description)
