"""Holds the small calls to the instruction counts in instructions.json, so that none slows unseen, and
holds the cost of many pending operations to their number.

After a change that is meant to move them: pytest tests/test_instructions.py --record
"""

import json
import os
import platform
import re
from pathlib import Path

import pytest

BUDGETS = Path(__file__).with_name("instructions.json")
SLACK = 0.03  # either way, so that a gain is kept too
RUNS = 4  # a busy machine can spoil all tries of a run: the other rank falls asleep, and waking it is counted
CALLGRIND = "valgrind -q --tool=callgrind --instr-atstart=no --collect-atstart=no --combine-dumps=yes"


@pytest.mark.parametrize(
    "case", ["posted", "unexpected", "synchronous", "any", "collectives", "communicators", "datatypes"]
)
def test_instructions_grow_in_step_with_what_is_pending(build, run, tmp_path, case):
    def count(pending):
        counter = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--callgrind-out-file=counts"]
        run(*counter, build / "tests/growth", case, pending, cwd=tmp_path, env={"TUTTI_DEVICE": "host"})
        return int(re.search(r"totals: (\d+)", (tmp_path / "counts").read_text())[1])

    few = 1000 if case in ("collectives", "communicators") else 10000
    assert 2 < count(4 * few) / count(few) < 6


def test_small_calls_keep_to_their_budgets(build, job, tmp_path, pytestconfig):
    for fifo in ("go", "gone"):
        os.mkfifo(tmp_path / fifo)
    script = f'[ "$RANK" != 0 ] || exec {CALLGRIND} --callgrind-out-file=dumps "$0"; exec "$0"'
    budgets = json.loads(BUDGETS.read_text())["instructions"]
    counts = {}
    for _ in range(RUNS):
        result = job(2, "sh", "-c", script, build / "tests/instructions", cwd=tmp_path, env={"TUTTI_DEVICE": "host"})
        dumps = (tmp_path / "dumps").read_text()
        for name, count in re.findall(r"Client Request: (.*)\n(?s:.*?)\ntotals: (\d+)", dumps):
            counts[name] = min(int(count), counts.get(name, int(count)))
        if counts == pytest.approx(budgets, rel=SLACK):
            break
    compiler = f"{result.stdout.strip()} on {platform.machine()}"
    if pytestconfig.getoption("record"):
        BUDGETS.write_text(json.dumps({"compiler": compiler, "instructions": counts}, indent=2) + "\n")
    recorded = json.loads(BUDGETS.read_text())
    if compiler != recorded["compiler"]:
        pytest.skip(f"the budgets are for compiler {recorded['compiler']}, and this is {compiler}")
    budgets = recorded["instructions"]
    assert counts.keys() == budgets.keys()
    moved = [
        f"{name}: {count} instructions, and its budget is {budgets[name]}"
        for name, count in counts.items()
        if count != pytest.approx(budgets[name], rel=SLACK)
    ]
    assert not moved, "\n".join([*moved, "If that is meant: pytest tests/test_instructions.py --record"])
