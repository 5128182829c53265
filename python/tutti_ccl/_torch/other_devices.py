"""The backends that a program chose for its devices, where Tutti serves only the host's tensors of a group and torch's
dispatcher does not route the others: in Gloo's place, and before torch 2.14."""

from datetime import timedelta

import torch
import torch.distributed as dist


class OtherDevices:
    def __init__(self, group: dist.ProcessGroup, store: dist.Store, timeout: timedelta) -> None:
        """`group` has the backends that torch has made already, if any. The remaining devices get Gloo."""
        self.group = group
        self._store = store
        self._timeout = timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self.group.set_timeout(timeout)

    def has(self, device: torch.device) -> bool:
        return torch.device(device.type) in self.group._device_types

    def group_for(self, device: torch.device) -> dist.ProcessGroup:
        """Most programs never need Gloo, so it connects in the first collective on a device, which all ranks call."""
        if device.type != "meta" and not self.has(device):
            if not self.has(cpu := torch.device("cpu")):
                store = dist.PrefixStore("gloo/", self._store)
                gloo = dist.ProcessGroupGloo(store, self.group.rank(), self.group.size(), timeout=self._timeout)
                self.group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, gloo)
            self.group._register_backend(device, dist.ProcessGroup.BackendType.GLOO, self.group._get_backend(cpu))
        return self.group
