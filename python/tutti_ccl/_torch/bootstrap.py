"""How the ranks of a group find each other through torch's store."""

import contextlib
import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from .._native import BARRIER, Comm
from .dtypes import BYTE

_REQUESTS, _REPLY, _NONCE_DIGITS = "tutti/requests", "tutti/id/", 16

# Where rank 0 serves the launcher's store, a rank that makes its next group early connects to that server, and fails if
# rank 0 then drops it. A new TCPStore shares a server that is still alive, so this keeps it, as torchrun keeps its own.
_launchers_stores: dict[int, dist.Store] = {}


def _launchers_store(store: dist.Store) -> dist.Store | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    is_launchers = isinstance(store, dist.TCPStore) and str(store.port) == os.environ.get("MASTER_PORT")
    return store if is_launchers and "LOCAL_WORLD_SIZE" in os.environ else None


def _is_job_on_one_host() -> bool:
    env = os.environ
    is_one_agent = env.get("GROUP_WORLD_SIZE") == "1"
    return is_one_agent or (env.get("MASTER_ADDR") == "127.0.0.1" and env["LOCAL_WORLD_SIZE"] == env.get("WORLD_SIZE"))


def join(
    store: dist.Store, rank: int, global_ranks: list[int], name: str, timeout: timedelta, is_one_job: bool
) -> Comm:
    """Unless `is_one_job`, the ranks may come from several launchers, so this one's variables say nothing of them."""
    launchers = _launchers_store(store) if is_one_job else None
    if launchers and len(global_ranks) > 1:
        _launchers_stores[launchers.port] = launchers
    is_local = launchers is not None and _is_job_on_one_host()  # other stores may span hosts
    comm = Comm(dist.DistBackendError)
    try:
        _join(comm, store, rank, global_ranks, name, timeout, is_local)
    except BaseException:
        comm.close()
        raise
    return comm


def _join(
    comm: Comm, store: dist.Store, rank: int, global_ranks: list[int], name: str, timeout: timedelta, is_local: bool
) -> None:
    """The store may hold the keys of a run before a restart, so each rank asks for the id with a new nonce."""
    nonce = secrets.token_hex(_NONCE_DIGITS // 2)
    store.append(_REQUESTS, nonce)
    if rank == 0:
        comm_id = comm.create_id(is_local)
    else:
        try:
            store.wait([_REPLY + nonce], timeout)
        except RuntimeError as error:
            root = f"rank 0 (global rank {global_ranks[0]})" if global_ranks[0] else "rank 0"
            raise dist.DistBackendError(f'{root} did not open the group "{name}": {error}') from error
        comm_id = store.get(_REPLY + nonce)
    joined = comm.init(comm_id, rank, len(global_ranks))
    comm.set_name(name)
    comm.set_global_ranks(global_ranks)
    comm.set_timeout(timeout.total_seconds())
    answered, pause = 0, 0.001
    while rank == 0 and not joined.wait(pause):
        requests = store.get(_REQUESTS).decode()
        for start in range(answered, len(requests), _NONCE_DIGITS):
            store.set(_REPLY + requests[start : start + _NONCE_DIGITS], comm_id)
        answered, pause = len(requests), min(pause * 1.2, 0.05)
    joined.wait()
    # No rank may request the id of its next group while rank 0 still answers requests for this one. A rank that is
    # past the barrier may abort the group while others are in it; the group exists then, and its first call says why.
    with contextlib.suppress(dist.DistBackendError):
        comm.start(BARRIER, None, 0, 0, 0, BYTE, 0, 0).wait()
