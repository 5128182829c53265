"""What the programs in this folder share. Each runs as every rank of a job, and an assertion's failure ends it."""

import contextlib
import os
import re
import sys


@contextlib.contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"no {kind.__name__} that says {pattern}")


def run_checks(names):
    """Runs the functions named check_*, or those of them that the command line names."""
    chosen = sys.argv[1:] or [name.removeprefix("check_") for name in names if name.startswith("check_")]
    for name in chosen:
        names[f"check_{name}"]()
    os.write(1, f"rank {os.environ['RANK']} passed {len(chosen)} checks\n".encode())
