"""Groups that are made again and again on one store, which keeps the keys of all before. Two ranks."""

import ctypes
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import raises, run_checks

rank = int(os.environ["RANK"])
store = dist.FileStore(os.environ["FOLDER"] + "/store", 2)


def init(name, seconds=30):
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("tutti", store=dist.PrefixStore(name, store), rank=rank, world_size=2, timeout=timeout)


def check_a_missing_rank_is_named():
    with raises(dist.DistBackendError, f"rank {1 - rank} (did not open|of 2 never came)"):
        init(f"without{1 - rank}", 0.3)
    store.set(f"gave up {rank}", "")
    store.wait([f"gave up {1 - rank}"])


def check_old_keys_do_no_harm():
    for name in ("without0", "without1") * 5:
        init(name)
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor == 2
        dist.destroy_process_group()


def check_destroy_lets_a_send_arrive():
    init("last")
    if rank == 0:
        dist.isend(torch.ones(1 << 22), 1)
    else:
        dist.recv(tensor := torch.zeros(1 << 22), 0)
        assert tensor.all()
    dist.destroy_process_group()


def check_a_strangers_id_is_refused():
    """Rank 0 plays a stranger who can write to the store, and whose id asks for no proof beyond itself."""
    if rank == 1:
        with raises((ValueError, dist.DistBackendError), "a stranger may have put it"):
            init("planted")
        store.set("refused", "")
        return
    tutti, planted = ctypes.CDLL("libtutti.so.0"), ctypes.create_string_buffer(128)
    assert tutti.tutti_id_create(planted) == 0
    asked = dist.PrefixStore("planted/0//cpu//tutti", store)
    asked.set(f"id/{asked.get('requests').decode()}", planted.raw)
    store.wait(["refused"])
    assert tutti.tutti_id_discard(planted) == 0


run_checks(globals())
