"""The backend's CUDA path on the stand-in driver, where torch itself cannot use a GPU.

Its tensors are pinned host memory that claims to be on cuda:0, and its torch.cuda.Stream is one of the stand-in's. So
this shows the attaching and the order of streams, for tensors that the backend need not copy.
"""

import contextlib
import ctypes
from datetime import timedelta

import torch
import torch.distributed as dist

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


class Pinned(torch.Tensor):
    device = DEVICE

    def record_stream(self, _stream):
        pass


def pinned(values, dtype=torch.float32):
    tensor = torch.tensor(values, dtype=dtype).as_subclass(Pinned)
    call("cuMemHostRegister_v2", ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), 3)
    kept.append(tensor)
    return tensor


@contextlib.contextmanager
def held(stream):
    """The stream stands still meanwhile."""
    gate = pinned([0], torch.int64)
    call("cuStreamBatchMemOp_v2", stream.handle, 1, (ctypes.c_uint64 * 6)(4, gate.data_ptr(), 1, 1), 0)
    yield
    assert cuda.cuStreamQuery(stream.handle) == NOT_READY
    gate[0] = 1
    stream.synchronize()


kept = []
call("cuInit", 0)
call("cuCtxSetCurrent", created("cuDevicePrimaryCtxRetain", 0))
current = Stream(DEVICE)
torch.cuda.Stream, torch.cuda.current_stream, torch.cuda.stream = Stream, lambda _: current, contextlib.nullcontext

dist.init_process_group("tutti", timeout=timedelta(seconds=30))
rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
total, checks = size * (size + 1) / 2, 0
group.allreduce([pinned([0.0])]).wait()
current.synchronize()

for is_async in (False, True):
    options = dist.AllreduceOptions()
    options.asyncOp = is_async
    data, gathered = pinned([0.0] * 1000), pinned([0.0] * 1000 * size)
    with held(current):
        group.allreduce([data], options).wait()
        group._allgather_base(gathered, data).wait()
        data.fill_(rank + 1)  # after the calls, but before the stream gets to them
    assert gathered.tolist() == [total] * 1000 * size
    checks += 1

dist.destroy_process_group()
print(f"rank {rank} passed {checks} checks")
