"""subject.c's counterpart: `subject.py DRIVER WAY [TWIST]`."""

import ctypes
import os
import queue
import sys
import threading
import time


def say_ready():
    os.write(1, b"ready\t%d\n" % threading.get_native_id())


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def recurse(depth):
    return recurse(depth - 1) if depth else (say_ready(), time.sleep(1000))


def größe():
    say_ready()
    time.sleep(1000)


def 读取𠀀():
    größe()


class Loader:
    def __init__(self):
        next(self.batches())

    def batches(self):
        say_ready()
        yield time.sleep(1000)


def fetch_shard(way):
    if way == "sleep":
        say_ready()
        time.sleep(1000)  # at sleep
    elif way == "compute":
        say_ready()
        while True: way = way[:]  # at compute  # fmt: skip  # noqa: E701
    elif way == "hold":
        say_ready()
        ctypes.PyDLL(None).pause()  # at hold
    elif way == "calls":
        say_ready()
        fibonacci(55)  # at calls
    elif way == "queue":
        say_ready()
        queue.Queue().get()
    elif way == "names":
        读取𠀀()
    elif way == "generator":
        for _ in range(100):  # by the last, the interpreter has specialized the call
            Lazy(_ == 99)
    elif way == "recurse":
        recurse(100)
    elif way == "import":
        __import__(sys.argv[3]).call(größe)


class Lazy:
    def __init__(self, waits):
        if waits:
            Loader()


def train_step():
    fetch_shard(sys.argv[2])  # at train_step


driver = ctypes.CDLL(sys.argv[1])
driver.driver_start()
if sys.argv[3:] == ["granted"]:
    driver.driver_allow_siblings()
os.chdir("/")
if sys.argv[3:] == ["thread"]:
    threading.Thread(target=train_step).start()
else:
    train_step()  # at main
