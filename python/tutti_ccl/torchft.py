"""Tutti as a process group that torchft can reconfigure.

manager = torchft.Manager(ProcessGroupTutti(), ...)
"""

from datetime import timedelta

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from ._torch.groups import create_group
from ._torch.member import CPU, Member

__all__ = ["ProcessGroupTutti"]


def _member_of(group: dist.ProcessGroup) -> Member:
    member: Member = group._get_backend(CPU)._member
    return member


class ProcessGroupTutti(ProcessGroupWrapper):
    """Each quorum gets a new communicator. `timeout` bounds the wait for other ranks, then and in each operation."""

    _pg: dist.ProcessGroup | None

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._error: Exception | None = None  # why there is no group

    def getBackendName(self) -> str:
        return "torchft-tutti"

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        self._error = None
        # torchft takes global ranks from the digits that end the replicas' ids. Ids without any give all the same one.
        global_ranks = self._global_ranks if len(set(self._global_ranks or ())) == world_size else None
        try:
            return create_group(store, rank, world_size, self._timeout, "torchft", global_ranks)
        except dist.DistError as error:
            self._error = error
            raise

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if (group := self._pg) is not None:
            _member_of(group).set_timeout(timeout)

    def errored(self) -> Exception | None:
        """Waits for the devices, where a collective fails after its work has been waited for."""
        if (group := self._pg) is None:
            return self._error
        try:
            _member_of(group).synchronize_devices()
            _member_of(group).comm.check()
        except dist.DistBackendError as error:
            failure: Exception = error
            return failure
        return None

    def abort(self, errored: bool = True) -> None:
        """torchft calls this with errored=False before each new quorum, which must not fail the other ranks."""
        if errored:
            self._error = dist.DistBackendError("the program aborted its process group")
        # The group is taken first, since a thread that the abort wakes may go on to make the next one.
        group, self._pg = self._pg, None
        super().abort(errored)  # which now only logs
        if group is not None and errored:
            _member_of(group).abort()
        elif group is not None:
            _member_of(group).close("torchft has gone on to another quorum")

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        if group is not None:
            _member_of(group).shutdown()
