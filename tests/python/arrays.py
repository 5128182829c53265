"""The interface for NumPy arrays and other buffers."""

import array
import sys
import time

import numpy as np
import tutti_ccl
from checks import raises, run_checks

comm = tutti_ccl.world()
rank, size = comm.rank, comm.size
total = size * (size + 1) // 2


def check_reductions():
    for dtype in "bBhHiIlLqQefdFD":
        data = np.full((2, 3), rank + 1, dtype)
        comm.allreduce(data)
        assert (data == total).all(), dtype
    flags, out = np.array([rank == 1, True, False]), np.empty(3, bool)
    comm.allreduce(flags, "sum", out)
    assert out.view(np.uint8).tolist() == [1, 1, 0]
    numbers = array.array("d", [rank])
    comm.reduce(numbers, "max", root=1)
    assert numbers[0] == (size - 1 if rank == 1 else rank)
    blocks = np.arange(size * 2.0).reshape(size, 2)
    comm.reduce_scatter(blocks, blocks[rank])
    assert blocks[rank].tolist() == [size * 2 * rank, size * (2 * rank + 1)]


def check_movement():
    text = b"tutti" if rank == 1 else bytearray(5)
    comm.broadcast(text, root=1)
    assert text == b"tutti"
    table = np.zeros((size, 2), np.int16)
    table[rank] = rank
    comm.allgather(table[rank], table)
    assert table[:, 1].tolist() == list(range(size))
    comm.gather(np.full(2, -rank, np.int16), table if rank == 0 else None)
    row = np.empty(2, np.int16)
    comm.scatter(table if rank == 0 else None, row)
    assert row.tolist() == [-rank, -rank]
    out = np.empty(size, np.int64)
    comm.alltoall(np.arange(size) + 10 * rank, out)
    assert out.tolist() == [rank + 10 * peer for peer in range(size)]
    comm.allreduce(np.empty(0))


def check_messages_and_requests():
    inbox = bytearray(9)
    request = comm.recv(inbox, wait=False)
    assert not request.wait(0.01)
    with raises(BufferError, "resize|re-size"):
        inbox.clear()
    comm.barrier()
    comm.send(bytes([rank] * 3), (rank + 1) % size, tag=7)
    assert request.wait() and request.envelope == ((rank - 1) % size, 7, 3) and inbox[2] == (rank - 1) % size

    data = np.ones(1 << 20)
    comm.allreduce(data, wait=False)
    deadline = time.monotonic() + 20
    while not (data == size).all():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def check_refusals():
    data = np.zeros((4, 4))
    for kind, pattern, call in [
        (ValueError, "not contiguous", lambda: comm.allreduce(data.T)),
        (ValueError, "read-only", lambda: comm.allreduce(b"abc")),
        (ValueError, "must be one of sum", lambda: comm.allreduce(data, "mean")),
        (ValueError, "takes integers", lambda: comm.allreduce(data, "bor")),
        (ValueError, "out must have", lambda: comm.allgather(data, np.zeros(size))),
        (ValueError, "equal blocks", lambda: comm.alltoall(np.zeros(size + 1), np.zeros(size + 1))),
        (ValueError, "overlap", lambda: comm.allreduce(data[:2], out=data[1:3])),
        (ValueError, "root is 99", lambda: comm.broadcast(data, 99)),
        (ValueError, "out of range", lambda: comm.send(data, 1 << 40)),
        (TypeError, "format '>d'", lambda: comm.allreduce(data.astype(">f8"))),
        (TypeError, "but out has", lambda: comm.allreduce(data, out=data.astype(np.int64))),
        (TypeError, "Python objects", lambda: comm.broadcast(data.astype(object))),
        (TypeError, "bytes-like", lambda: comm.broadcast([1, 2])),
    ]:
        with raises(kind, pattern):
            call()


def check_split_and_failure():
    assert (comm.split(None if rank else 0) is None) == bool(rank)
    with comm.split(0, key=-rank) as child:
        assert (child.rank, child.size) == (size - 1 - rank, size)
        comm.barrier()
        with raises(tutti_ccl.Error, "rank 0"):
            child.allreduce(np.zeros(1 + (child.rank == 0)))
        comm.barrier()
    with raises(tutti_ccl.Error, "closed"):
        child.barrier()
    assert "torch" not in sys.modules


with comm:
    run_checks(globals())
