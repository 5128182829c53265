"""One rank's part of a process group: its communicators, on the host and on its devices."""

import contextlib
import os
import weakref
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist

from .. import _exit
from .._native import Comm, begin_exit, check_vendor
from . import bootstrap
from .call import Call, DeviceCall, DeviceMessage, StagedMessage
from .completer import Completer, join_threads
from .device import Device
from .work import StreamWork

CPU = torch.device("cpu")

_FLUSH_SECONDS = 5

_members: "weakref.WeakSet[Member]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_members.clear)


def _close_all() -> None:
    begin_exit()
    for member in list(_members):
        member.flush_devices(_FLUSH_SECONDS)
        member.close()
    join_threads(_FLUSH_SECONDS)


_exit.handlers.append(_close_all)


class Member:
    def __init__(self, comm: Comm, rank: int, global_ranks: list[int], name: str, timeout: timedelta) -> None:
        self.comm, self.rank, self.size, self.global_ranks = comm, rank, len(global_ranks), global_ranks
        self.name, self.timeout = name, timeout
        self.completer = Completer()
        self._devices: dict[torch.device, Device] = {}
        self._attached: dict[Device, Comm] = {}
        _members.add(self)
        weakref.finalize(self, self.completer.close)

    @classmethod
    def join(
        cls,
        store: dist.Store,
        rank: int,
        global_ranks: list[int],
        name: str,
        timeout: timedelta,
        is_one_job: bool = True,
    ) -> Self:
        comm = bootstrap.join(store, rank, global_ranks, name, timeout, is_one_job)
        return cls(comm, rank, global_ranks, name, timeout)

    def shrink(self, excluded: list[int], global_ranks: list[int]) -> "Member":
        """It needs no store, whose server may have been on a rank that is lost."""
        comm, name = Comm(dist.DistBackendError), f"{self.name}, shrunk"
        self.comm.shrink(comm, excluded).wait()
        comm.set_name(name)
        comm.set_global_ranks(global_ranks)
        comm.set_timeout(self.timeout.total_seconds())
        return Member(comm, comm.rank_and_size[0], global_ranks, name, self.timeout)

    def _comms(self) -> list[Comm]:
        return [*self._attached.values(), self.comm]

    def set_name(self, name: str) -> None:
        self.name = name
        self.comm.set_name(name)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for comm in self._comms():
            comm.set_timeout(timeout.total_seconds())

    def _device(self, device: torch.device) -> Device:
        if device not in self._devices:
            self._devices[device] = Device(device)
        return self._devices[device]

    def call(self, device: torch.device, is_async: bool) -> Call:
        if device == CPU:
            return Call(self.comm, self.completer, device, is_async)
        owner = self._device(device)
        if owner not in self._attached:  # the first collective on a device creates its communicator
            check_vendor(owner.vendor)
            comm = Comm(dist.DistBackendError)
            self.comm.split(comm, 0, 0).wait()
            comm.set_name(f"{self.name} on {owner.vendor.upper()}")
            comm.attach(owner.vendor, device.index).wait()
            self._attached[owner] = comm
        return DeviceCall(self._attached[owner], owner, is_async)

    def message(self, device: torch.device) -> Call:
        if device == CPU:
            return Call(self.comm, None, CPU, is_async=True)
        owner = self._device(device)
        return (DeviceMessage if owner.is_known_to_engine else StagedMessage)(self.comm, owner)

    def synchronize_devices(self) -> None:
        """Unlike a stream's own synchronize(), this can be interrupted by Ctrl-C."""
        for device, comm in self._attached.items():
            for stream in (device.collective_stream, device.current_stream()):
                StreamWork(comm, device, stream, [])._wait_for(None)

    def flush_devices(self, seconds: float | None) -> None:
        """A call on a device returns before it has run, and closing would then fail it on all ranks."""
        for comm in self._attached.values():
            with contextlib.suppress(dist.DistBackendError):  # it has failed, or is closed already
                comm.finalize().wait(seconds)

    def abort(self) -> None:
        for comm in self._comms():
            with contextlib.suppress(dist.DistBackendError):  # it is closed already
                comm.abort("the program aborted its process group")
        self.close()

    def shutdown(self) -> None:
        """Gives pending operations a little time: a receive that nothing will match must not hold the program."""
        try:
            self.flush_devices(None)
            with contextlib.suppress(dist.DistBackendError):  # it has failed, or is closed already
                self.comm.finalize().wait(min(self.timeout.total_seconds(), _FLUSH_SECONDS))
        finally:
            self.close()

    def close(self, reason: str = "the group has been closed") -> None:
        for comm in self._comms():
            comm.close(reason)
        self.completer.close()
