"""The backend's CUDA path on the stand-in driver, where torch itself cannot use a GPU.

Its tensors are pinned host memory that claims to be on cuda:0, and its torch.cuda.Stream is one of the stand-in's.
Copying into one waits for the current stream, which gives the order that a kernel there would have.
"""

import contextlib
import ctypes
import os
import signal
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import raises, run_checks

cuda = ctypes.CDLL("libcuda.so.1")
DEVICE, NOT_READY = torch.device("cuda", 0), 600


def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


def created(name, flags):
    handle = ctypes.c_void_p()
    call(name, ctypes.byref(handle), flags)
    return handle


class Event:
    def __init__(self, stream):
        self.handle = created("cuEventCreate", 2)
        call("cuEventRecordWithFlags", self.handle, stream.handle, 0)

    def query(self):
        return cuda.cuEventQuery(self.handle) == 0


class Stream:
    def __init__(self, device):
        self.device, self.handle = device, created("cuStreamCreate", 1)
        self.cuda_stream = self.handle.value

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)

    def hold(self):
        """It stands still until the function that this returns is called."""
        gate = pinned(torch.tensor([0]))
        call("cuStreamBatchMemOp_v2", self.handle, 1, (ctypes.c_uint64 * 6)(4, gate.data_ptr(), 1, 1), 0)
        return lambda: gate.fill_(1)

    def hold_briefly(self):
        timer = threading.Timer(0.2, self.hold())
        timer.daemon = True
        timer.start()


class Pinned(torch.Tensor):
    device = DEVICE

    def record_stream(self, _stream):
        pass

    def copy_(self, source):
        streams[-1].synchronize()
        return super().copy_(source)


def pinned(tensor):
    call("cuMemHostRegister_v2", ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), 3)
    kept.append(tensor)
    return tensor.as_subclass(Pinned)


def empty(*shape, device=None, on_the_host=torch.empty, **options):
    return pinned(on_the_host(*shape, **options)) if device == DEVICE else on_the_host(*shape, device=device, **options)


@contextlib.contextmanager
def using(stream):
    streams.append(stream)
    yield
    streams.pop()


kept = []
call("cuInit", 0)
call("cuCtxSetCurrent", created("cuDevicePrimaryCtxRetain", 0))
streams = [current := Stream(DEVICE)]
torch.cuda.Stream, torch.cuda.current_stream, torch.cuda.stream = Stream, lambda _: streams[-1], using
torch.empty = empty

dist.init_process_group("tutti", timeout=timedelta(seconds=30))
rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
ranks, total = range(size), size * (size + 1) / 2


def filled(value, *shape):
    return pinned(torch.full(shape, float(value)))


def both_modes():
    for is_async in (False, True):
        options = dist.AllreduceOptions()
        options.asyncOp = is_async
        yield options


def attached(group):
    group.allreduce([filled(0, 1)]).wait()
    current.synchronize()
    return group


def check_calls_follow_the_current_stream():
    for options in both_modes():
        data, gathered, release = filled(0, 1000), filled(0, 1000 * size), current.hold()
        world.allreduce([data], options).wait()
        world._allgather_base(gathered, data).wait()
        data.fill_(rank + 1)  # after the calls, but before the stream gets to them
        assert cuda.cuStreamQuery(current.handle) == NOT_READY
        release()
        current.synchronize()
        assert gathered.tolist() == [total] * 1000 * size


def check_lists_and_strides():
    for options in both_modes():
        strided, part = filled(rank + 1, 3, 2).t(), filled(0, rank + 1)
        gathered, swapped = [filled(0, peer + 1) for peer in ranks], [filled(0, 2, 2).t() for _ in ranks]
        for work in [
            world.allreduce([strided], options),
            world.allgather([gathered], [filled(rank, rank + 1)], options),
            world.reduce_scatter([part], [[filled(rank + 1, peer + 1) for peer in ranks]], options),
            world.alltoall(swapped, [filled(10 * rank + peer, 2, 2) for peer in ranks], options),
        ]:
            work.wait()
        current.synchronize()
        assert (strided.tolist(), part.tolist()) == ([[total] * 3] * 2, [total] * (rank + 1))
        assert [tensor.tolist() for tensor in gathered] == [[peer] * (peer + 1) for peer in ranks]
        assert [tensor.tolist() for tensor in swapped] == [[[10 * peer + rank] * 2] * 2 for peer in ranks]


def check_a_barrier_waits_for_the_stream_and_takes_ctrl_c():
    release = current.hold()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with raises(KeyboardInterrupt, ""):
        world.barrier()
    release()


def check_destroy_lets_the_calls_of_any_stream_run():
    group, data = attached(dist.new_group()), filled(rank + 1, 1000)
    with using(other := Stream(DEVICE)):
        other.hold_briefly()
        dist.all_reduce(data, group=group)
    dist.destroy_process_group(group)
    assert data.tolist() == [total] * 1000


def check_exit_lets_them_run_too():
    data = filled(rank + 1, 1000)
    if rank:
        current.hold_briefly()
    dist.all_reduce(data)
    if rank == 0:
        current.synchronize()
        assert data.tolist() == [total] * 1000


attached(world)
run_checks(globals())
