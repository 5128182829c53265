"""A barrier in which rank 0 names the ranks that are missing. Its errors have the words that programs look for."""

import time

import torch.distributed as dist

from .._native import PRIVATE_TAGS, RECV, SEND, Request
from .dtypes import BYTE
from .member import Member


def monitored_barrier(member: Member, seconds: float, wait_all_ranks: bool) -> None:
    if member.rank == 0:
        _monitor(member, seconds, wait_all_ranks)
        return
    try:
        _signal(member, SEND, 0, seconds).wait()
        _signal(member, RECV, 0, 2 * seconds).wait()  # rank 0 may come late, and then wait as long for another
    except dist.DistBackendError as error:
        raise dist.DistBackendError(
            f"Rank {member.rank} successfully reached monitoredBarrier, but received errors while waiting for "
            f"send/recv from rank 0: {error}"
        ) from None


def _monitor(member: Member, seconds: float, wait_all_ranks: bool) -> None:
    deadline = time.monotonic() + seconds
    arrivals = {rank: _signal(member, RECV, rank, seconds) for rank in range(1, member.size)}
    if missing := [rank for rank, arrival in arrivals.items() if not arrival.wait(deadline - time.monotonic())]:
        first = len(missing) if wait_all_ranks else 1
        _fail(member, seconds, missing[:first], missing[first:])
    for rank in arrivals:
        _signal(member, SEND, rank, seconds).wait()


def _signal(member: Member, kind: int, peer: int, seconds: float) -> Request:
    """The group's timeout ends it, but not within `seconds`."""
    request = member.comm.start(kind, None, 0, 0, 0, BYTE, PRIVATE_TAGS, peer)
    request.extend_timeout(seconds)
    return request


def _fail(member: Member, seconds: float, first: list[int], others: list[int]) -> None:
    cause = f"{_listed(first).capitalize()} failed to pass monitoredBarrier in {seconds:g} s"
    cause += f", as did {_listed(others)}" if others else ""
    missing = first + others
    if (global_ranks := [member.global_ranks[rank] for rank in missing]) != missing:
        cause += f" (global {_listed(global_ranks)})"
    member.comm.abort(cause if seconds else f"Rank 0 timed out in monitoredBarrier at once: {cause}")
    member.comm.check()


def _listed(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
