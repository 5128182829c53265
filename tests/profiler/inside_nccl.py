"""inside_nccl.py LIBRARY RANK: has NVIDIA's NCCL 2.32.7 load the plug-in and send it events, with no GPU.

A communicator needs a GPU, so this calls the library's internal functions on made-up structs. Their offsets are those
of that one build, for x86-64. Rank 0 starts a third allreduce, which rank 1 never calls.
"""

import ctypes
import os
import re
import signal
import struct
import subprocess
import sys

path, rank = sys.argv[1], int(sys.argv[2])
symbols = subprocess.run(
    ["nm", "--demangle", "--defined-only", path], capture_output=True, text=True, check=True
).stdout
offsets = {name: int(at, 16) for at, name in re.findall(r"^(\w+) [tTW] (\w+)(?:\(.*\))?$", symbols, re.MULTILINE)}
base = ctypes.cast(ctypes.CDLL(path).ncclGetVersion, ctypes.c_void_p).value - offsets["ncclGetVersion"]
ALLREDUCE, BFLOAT16, MASK = 4, 9, 0x46


def call(name, argument):
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64)(base + offsets[name])(argument, 0) == 0


def make(size, *fields):
    made = ctypes.create_string_buffer(size)
    for offset, kind, value in fields:
        struct.pack_into(kind, made, offset, value)
    return made


def word_at(made, offset):
    return struct.unpack_from("Q", made, offset)[0]


name = ctypes.create_string_buffer(b"real")
comm = make(
    2 << 20,
    (0x120F20, "Q", os.getppid()),
    (0x120F28, "i", rank),
    (0x120F2C, "i", 2),
    (0x124218, "P", ctypes.addressof(name)),
)
call("ncclInitEnv", None)
call("ncclProfilerPluginInit", comm)
for number in range(1, 4 - rank):
    task = make(1024, (0x8, "i", ALLREDUCE), (0x20, "Q", 1000), (0x2C, "i", BFLOAT16), (0xE8, "i", MASK))
    plan = make(1024, (0x10, "P", ctypes.addressof(comm)), (0x118, "P", ctypes.addressof(task)))
    call("ncclProfilerStartTaskEvents", plan)
    channel = make(1024, (0x10, "i", MASK), (0x28, "Q", word_at(comm, 0x124290)))
    channel[0x18:0x28] = task[0x110:0x120]
    call("ncclProfilerStopTaskEvents", plan)
    call("ncclProfilerStartKernelChEvent", channel)
    if number < 3:
        call("ncclProfilerStopKernelChEvent", channel)
signal.pause()
