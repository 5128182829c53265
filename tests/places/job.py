"""job.py mpi4py|torch SCENE: as job.c."""

import ctypes
import itertools
import os
import sys
import threading
import time

interface, scene = sys.argv[1:]

if interface == "torch":
    import torch
    import torch.distributed as dist

    dist.init_process_group("tutti")
    rank, zeros, allreduce = dist.get_rank(), torch.zeros, dist.all_reduce
else:
    from functools import partial

    from mpi4py import MPI
    from numpy import zeros

    rank, allreduce = MPI.COMM_WORLD.rank, partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE)


def fetch_shard():
    if scene == "computes":
        while True: pass  # fmt: skip # noqa: E701 # computes
    if scene == "holds-gil":
        ctypes.PyDLL(None).pause()  # holds-gil
    if scene == "computes-in-c":
        sum(itertools.repeat(0))  # computes-in-c
    if scene == "waits":
        threading.Event().wait()  # waits
    time.sleep(1000)  # sleeps


def sum_metrics():
    allreduce(zeros(3))  # sums metrics


def sum_loss():
    allreduce(zeros(8))  # sums loss


def train_step():
    if rank == 2 and scene == "differs":
        sum_metrics()
    elif rank == 2:
        fetch_shard()  # fetches
    sum_loss()


def train():
    sum_loss()
    os.write(1, f"ready {rank} {os.getpid()}\n".encode())
    try:
        train_step()  # trains
    except Exception as error:
        os.write(1, f"{rank}: {error}\n".encode())
    time.sleep(1000)


if scene == "in-thread":
    time.sleep(0.1)
    (thread := threading.Thread(target=train)).start()
    thread.join()
elif scene == "named":
    fetch_shard.__code__ = fetch_shard.__code__.replace(co_name='a"b\\\x1b[2J\n<é>%s', co_filename="/x/\t%n.py")
train()
