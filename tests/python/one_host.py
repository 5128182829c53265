"""A job that its launcher keeps on one host."""

import os
import subprocess

import torch.distributed as dist
from checks import run_checks


def check_only_the_store_has_a_port():
    dist.init_process_group("tutti")
    dist.barrier(dist.new_group())
    sockets = subprocess.check_output(["ss", "-Htlnp"], text=True).splitlines()
    ports = {line.split()[3].rpartition(":")[2] for line in sockets if f"pid={os.getpid()}," in line}
    assert ports <= {os.environ["MASTER_PORT"]}, ports
    dist.destroy_process_group()


run_checks(globals())
