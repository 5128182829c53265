"""The backend's path for devices on the stand-in drivers, where torch itself cannot use one. VENDOR names the maker.

Its tensors are pinned host memory that claims to be on device 0, and its streams are the stand-in's. Copying into a
tensor waits for the current stream, which gives the order that a kernel there would have.
"""

import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
import time
import types
from datetime import timedelta
from pathlib import Path

from checks import raises, run_checks

VENDOR, NOT_READY, WAIT_EQUAL = os.environ["VENDOR"], 600, 1
if VENDOR == "musa":
    sys.modules["torch_musa"] = types.ModuleType("torch_musa")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

# The stand-ins are separate drivers, so each refuses the others' streams and memory.
driver = ctypes.CDLL({"cuda": "libcuda.so.1", "hip": "libamdhip64.so.6", "musa": "libmusart.so.4"}[VENDOR])
CUDA_NAMES = {
    "EventCreateWithFlags": "cuEventCreate",
    "EventRecord": "cuEventRecordWithFlags",
    "StreamCreateWithFlags": "cuStreamCreate",
    "HostRegister": "cuMemHostRegister_v2",
    "Malloc": "cuMemAlloc_v2",
}


def function(name):
    """By its name in a runtime. Arguments beyond those that a vendor's version takes are ignored."""
    return getattr(driver, CUDA_NAMES.get(name, f"cu{name}") if VENDOR == "cuda" else VENDOR + name)


def call(name, *arguments):
    assert function(name)(*arguments) == 0, name


def created(name, argument):
    handle = ctypes.c_void_p()
    call(name, ctypes.byref(handle), argument)
    return handle


class Event:
    def __init__(self, stream):
        self.handle = created("EventCreateWithFlags", 2)
        call("EventRecord", self.handle, stream.handle, 0)

    def query(self):
        return function("EventQuery")(self.handle) != NOT_READY


class Stream:
    def __init__(self, device):
        self.device, self.handle = device, created("StreamCreateWithFlags", 1)
        self.last_hold = None
        setattr(self, f"{device.type}_stream", self.handle.value)

    def query(self):
        return self.last_hold is None or self.last_hold.query()

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        call("StreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        call("StreamSynchronize", self.handle)

    def hold(self):
        """It stands still until the function that this returns is called."""
        gate = pinned(torch.tensor([0]))
        if VENDOR == "cuda":
            call("StreamBatchMemOp_v2", self.handle, 1, (ctypes.c_uint64 * 6)(4, gate.data_ptr(), 1, WAIT_EQUAL), 0)
        else:
            wait = driver.muStreamWaitValue64 if VENDOR == "musa" else driver.hipStreamWaitValue64
            assert wait(self.handle, ctypes.c_void_p(gate.data_ptr()), ctypes.c_uint64(1), WAIT_EQUAL) == 0
        self.last_hold = self.record_event()
        return lambda: gate.fill_(1)

    def hold_briefly(self):
        timer = threading.Timer(0.2, self.hold())
        timer.daemon = True
        timer.start()


class Pinned(torch.Tensor):
    @property
    def device(self):
        return DEVICE

    def record_stream(self, _stream):
        pass

    def copy_(self, source):
        streams[-1].synchronize()
        return super().copy_(source)


class OnDevice(Pinned):
    """Its data_ptr() is the stand-in's device memory, which only the driver can touch."""

    def data_ptr(self):
        return self.address.value

    def load(self):
        self.transfer(self.address, ctypes.c_void_p(super().data_ptr()))

    def fetch(self):
        self.transfer(ctypes.c_void_p(super().data_ptr()), self.address)
        return self.as_subclass(torch.Tensor)

    def transfer(self, to, source):
        any_direction = () if VENDOR == "cuda" else (4,)
        call("MemcpyAsync", to, source, ctypes.c_size_t(self.nbytes), *any_direction, current.handle)
        current.synchronize()


def on_device(values):
    tensor = values.as_subclass(OnDevice)
    tensor.address = created("Malloc", ctypes.c_size_t(values.nbytes))
    tensor.load()
    return tensor


def pinned(tensor):
    call("HostRegister", ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), 3)
    kept.append(tensor)
    return tensor.as_subclass(Pinned)


def empty(*shape, device=None, on_the_host=torch.empty, **options):
    return pinned(on_the_host(*shape, **options)) if device == DEVICE else on_the_host(*shape, device=device, **options)


@contextlib.contextmanager
def using(stream):
    streams.append(stream)
    yield
    streams.pop()


if VENDOR == "cuda":
    call("Init", 0)
    call("CtxSetCurrent", created("DevicePrimaryCtxRetain", 0))
elif VENDOR == "hip":
    torch.version.hip = "6.4"
else:  # as importing torch_musa does
    torch.utils.rename_privateuse1_backend("musa")
    torch._register_device_module("musa", types.ModuleType("torch.musa"))
    torch.accelerator.current_accelerator = lambda **_: None  # torch's C++ has no hooks for this imitation

DEVICE = torch.device("musa" if VENDOR == "musa" else "cuda", 0)
kept, streams, module = [], [current := Stream(DEVICE)], getattr(torch, DEVICE.type)
module.Stream, module.current_stream, module.stream = Stream, lambda _: streams[-1], using
torch.empty = empty

dist.init_process_group("tutti", timeout=timedelta(seconds=30))
rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
ranks, total = range(size), size * (size + 1) / 2


def filled(value, *shape):
    return pinned(torch.full(shape, float(value)))


def options_of(kind, is_async):
    options = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    options.asyncOp = is_async
    return options


def attached(group):
    group.allreduce([filled(0, 1)]).wait()
    current.synchronize()
    return group


def check_the_device_type_is_registered_but_not_taken_over():
    assert dist.Backend.backend_capability["tutti"] == ["cpu", "cuda", *["musa"] * (VENDOR == "musa")]
    assert torch.device(DEVICE.type) in world._device_types
    assert "tutti" not in dist.Backend.default_device_backend_map.values()


def check_calls_follow_the_current_stream():
    for is_async in (False, True):
        data, gathered, release = filled(0, 1000), filled(0, 1000 * size), current.hold()
        world.allreduce([data], options_of("Allreduce", is_async)).wait()
        world._allgather_base(gathered, data).wait()
        data.fill_(rank + 1)  # after the calls, but before the stream gets to them
        assert not current.query()
        release()
        current.synchronize()
        assert gathered.tolist() == [total] * 1000 * size


def check_lists_and_strides():
    for is_async in (False, True):
        strided, part = filled(rank + 1, 3, 2).t(), filled(0, rank + 1)
        gathered, swapped = [filled(0, peer + 1) for peer in ranks], [filled(0, 2, 2).t() for _ in ranks]
        for work in [
            world.allreduce([strided], options_of("Allreduce", is_async)),
            world.allgather([gathered], [filled(rank, rank + 1)], options_of("Allgather", is_async)),
            world.reduce_scatter(
                [part], [[filled(rank + 1, peer + 1) for peer in ranks]], options_of("ReduceScatter", is_async)
            ),
            world.alltoall(
                swapped, [filled(10 * rank + peer, 2, 2) for peer in ranks], options_of("AllToAll", is_async)
            ),
        ]:
            work.wait()
        current.synchronize()
        assert (strided.tolist(), part.tolist()) == ([[total] * 3] * 2, [total] * (rank + 1))
        assert [tensor.tolist() for tensor in gathered] == [[peer] * (peer + 1) for peer in ranks]
        assert [tensor.tolist() for tensor in swapped] == [[[10 * peer + rank] * 2] * 2 for peer in ranks]


def bytes_through_the_host():
    header = (Path(__file__).parents[1] / "driver/counts.h").read_text()
    fields = ", ".join(re.findall(r"uint64_t ([^;]+);", header)).split(", ")

    class Counts(ctypes.Structure):
        _fields_ = [(name, ctypes.c_uint64) for name in fields]

    driver.cuStandinCounts.restype = Counts
    counts = driver.cuStandinCounts(0)
    return counts.to_host + counts.from_host


def check_messages_of_device_memory():
    values, other = torch.arange(1 << 20, dtype=torch.float32), 1 - rank
    sent, received = on_device(values + rank), on_device(torch.zeros_like(values))
    before = VENDOR == "cuda" and bytes_through_the_host()
    works = [world.recv_anysource([received], 7), world.send([sent], other, 7)]
    assert all(work.wait() for work in works) and works[0].source_rank() == other
    assert VENDOR != "cuda" or bytes_through_the_host() == before
    assert torch.equal(received.fetch(), values + other)

    on_host = values * 2
    works = [world.recv([received], other, 8), world.send([on_host], other, 8)]
    assert all(work.wait() for work in works) and torch.equal(received.fetch(), on_host)
    works = [world.recv([on_host], other, 9), world.send([sent], other, 9)]
    assert all(work.wait() for work in works) and torch.equal(on_host, values + other)


def check_a_send_follows_the_current_stream():
    data = filled(0, 1000)
    if rank == 0:
        release = current.hold()
        threading.Timer(0.2, lambda: (data.fill_(5), release())).start()
        dist.send(data, 1)
    else:
        dist.recv(data, 0)
    assert data.tolist() == [5] * 1000


def check_a_receive_spares_what_the_stream_still_uses():
    data = filled(rank + 1, 1 << 20)
    if rank == 0:
        dist.send(data, 1)
        dist.send(torch.zeros(1), 1, tag=1)
        return
    release = current.hold()
    work = dist.irecv(data, 0)
    dist.recv(torch.zeros(1), 0, tag=1)  # the sender has not had to wait for this rank's stream
    time.sleep(0.1)
    assert data.unique().tolist() == [2]
    release()
    work.wait()
    assert data.unique().tolist() == [1]


def check_messages_with_strides():
    data = pinned(torch.arange(6.0).view(2, 3) * (1 - rank)).t()
    (dist.recv if rank else dist.send)(data, 1 - rank)
    assert data.tolist() == [[0, 3], [1, 4], [2, 5]]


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


def check_only_messages_pass_while_the_vendor_is_off():
    """Without a load() or a fetch(), such a tensor's values are only where torch itself finds them."""
    data = on_device(torch.zeros(1000))
    data.fill_(rank + 1)
    (dist.recv if rank else dist.send)(data, 1 - rank)
    assert data.tolist() == [1] * 1000
    with raises(ValueError, f"{VENDOR} is off: TUTTI_DEVICE is host"):
        dist.all_reduce(data)


if os.environ.get("TUTTI_DEVICE") != "host":
    del check_only_messages_pass_while_the_vendor_is_off
    attached(world)
run_checks(globals())
