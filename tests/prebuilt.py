"""Where the other MPIs and their programs are. ./setup.sh test installs them."""

import os
import shutil
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tutti")


def from_conda(path):
    if not (CACHE / path).exists():
        pytest.skip(f"needs {path} from conda-forge, which ./setup.sh test installs")
    return CACHE / path


def from_debian(name):
    """A program, or a file in the folder of libraries."""
    found = shutil.which(name) or next(Path("/usr/lib").glob(f"*-linux-gnu/{name}"), None)
    return Path(found) if found else pytest.skip(f"needs Debian's {name}, which ./setup.sh test installs")


def wrapper(build, abi, name):
    """The compiler of that name for an ABI: Tutti's, or Debian's MPICH's or Open MPI's."""
    if abi != "standard":
        return from_debian(f"{name}.{abi}")
    return path if (path := build / f"bin/tutti-{name}").exists() else pytest.skip(f"this build has no {name}")
