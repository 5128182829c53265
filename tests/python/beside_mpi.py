"""Tutti and a real MPICH in one process, both on libfabric: beside_mpi.py LIBTUTTI tutti,mpi|mpi,tutti"""

import ctypes
import os
import sys

rank = int(os.environ["PMI_RANK"])
tutti, libc, comm = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None), ctypes.c_void_p()


def fabric_variables():
    variables = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
    return {entry for entry in iter(iter(variables).__next__, None) if entry.startswith(b"FI_")}


def use_tutti():
    if not comm:
        before, comm_id = fabric_variables(), ctypes.create_string_buffer(128)
        assert tutti.tutti_id_at(comm_id, b"127.0.0.1:29500") == 0
        assert tutti.tutti_comm_init(ctypes.byref(comm), comm_id, rank, 2, None) == 0
        assert fabric_variables() == before
    assert tutti.tutti_barrier(comm, None) == 0


def use_mpi():
    """The first message is received last, so libfabric must save it to get at the second."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    sends = [world.Isend(bytes([tag]), 1 - rank, tag) for tag in (1, 2)]
    for tag in (2, 1):
        world.Recv(data := bytearray(1), 1 - rank, tag)
        assert data[0] == tag
    MPI.Request.Waitall(sends)


for name in sys.argv[2].split(",") * 2:
    globals()[f"use_{name}"]()
assert tutti.tutti_comm_destroy(comm) == 0
print("right")
