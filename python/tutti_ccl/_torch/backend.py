"""Tutti as a Backend of torch 2.14 and later, which the dispatcher calls as it does Gloo and NCCL."""

import secrets
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as TorchBackend

from .._native import Comm
from .group import Group, title_of
from .member import Member
from .other_devices import OtherDevices
from .work import DONE, Work


class Backend(Group, TorchBackend):
    supports_splitting = supports_shrinking = True
    supports_reconfigure = False

    def __init__(self, member: Member, backend_name: str, store: dist.Store, is_default: bool) -> None:
        TorchBackend.__init__(self, member.rank, member.size)
        Group.__init__(self, member, backend_name, _others_of(member, backend_name, store))
        self._store = store
        self._is_default = is_default

    getBackendName = Group.name

    @property
    def options(self) -> Any:
        options = TorchBackend.Options(self._backend_name, self._member.timeout)
        options.global_ranks_in_group = self._member.global_ranks
        return options

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self._member.rank not in ranks:
            if torch.__version__ < "2.16.0a0":  # which would crash on None
                raise ValueError("before torch 2.16, split_group() must put every rank in a group")
            return None
        global_ranks = [self._member.global_ranks[rank] for rank in ranks]
        title = title_of(options.group_name, getattr(options, "group_desc", ""))
        member = Member.join(store, ranks.index(self._member.rank), global_ranks, title, options._timeout)
        return Backend(member, self._backend_name, store, is_default=False)

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """Torch calls it on the ranks that a new group leaves out, but only the members take part in making one."""

    def shrink(self, ranks_to_exclude: list[int], _flags: int = 0, _options: object = None) -> "Backend":
        """The default group's ranks are the global ones, so they are renumbered with it."""
        excluded = set(ranks_to_exclude)
        global_ranks = [each for rank, each in enumerate(self._member.global_ranks) if rank not in excluded]
        member = self._member.shrink(
            ranks_to_exclude, list(range(len(global_ranks))) if self._is_default else global_ranks
        )
        store = dist.PrefixStore(f"without {ranks_to_exclude}/", self._store)
        return Backend(member, self._backend_name, store, self._is_default)


def _others_of(member: Member, backend_name: str, store: dist.Store) -> OtherDevices | None:
    if backend_name != "gloo":
        return None
    return OtherDevices(dist.ProcessGroup(store, member.rank, member.size), store, member.timeout)


class ReconfigurableBackend(Backend):
    """For enable_reconfigure=True. Like Gloo's, it meets its peers only in reconfigure(), so a process can replace a
    rank of a job that is running."""

    supports_reconfigure = True

    def __init__(self, options: Any, title: str, backend_name: str) -> None:
        comm = Comm(dist.DistBackendError)
        comm.close("this group was made with enable_reconfigure=True, so call reconfigure() before using it")
        member = Member(comm, options.group_rank, list(range(options.group_size)), title, options.timeout)
        super().__init__(member, backend_name, options.store, is_default=not options.global_ranks_in_group)
        self._handle = f"tutti:{options.group_rank:07}:{secrets.token_hex(8)}"  # a set of them sorts by the first ranks

    def rank(self) -> int:
        return self._member.rank

    def size(self) -> int:
        return self._member.size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, options: Any) -> Work:
        handles = options.handles if isinstance(options.handles, list) else sorted(options.handles)
        if self._handle not in handles or len(set(handles)) != len(handles):
            raise ValueError(f"the handles must all differ and include this rank's, {self._handle}, but are {handles}")
        old, store = self._member, dist.PrefixStore(f"reconfigured {options.uuid}/", self._store)
        old.close("this group's last reconfigure() has ended this operation, or has failed")
        ranks, timeout = list(range(len(handles))), options.timeout or old.timeout
        self._member = Member.join(store, handles.index(self._handle), ranks, old.name, timeout, is_one_job=False)
        self._member.set_timeout(old.timeout)
        self._others = _others_of(self._member, self._backend_name, store)
        return DONE


class ReconfigurableGroup(dist.ProcessGroup):
    """Torch's own group takes its rank and size from fields of the Backend that Python cannot change."""

    def __init__(self, store: dist.Store, backend: ReconfigurableBackend, device_types: list[str]) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        register(self, backend, device_types)

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()


def register(group: dist.ProcessGroup, backend: Backend, device_types: list[str]) -> None:
    backend_type = dist.Backend.backend_type_map.get(backend.name(), dist.ProcessGroup.BackendType.CUSTOM)
    group._set_default_backend(backend_type)
    for name in device_types:
        group._register_backend(torch.device(name), backend_type, backend)
