"""The source has the shape that docs/architecture.md gives it: layers, folders and files all depend one way."""

import graphlib
import itertools
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
# From the top down, as docs/architecture.md lists them.
LAYERS = re.findall(r"^\| `(src/\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
USERS = [*(f"faces/{face.name}" for face in (ROOT / "faces").iterdir()), "python", "cli"]


def includes(part):
    """(file, header) for each of the project's headers that a file in that folder includes."""
    for file in (ROOT / part).rglob("*"):
        if file.suffix in (".c", ".h", ".cu", ".in"):
            for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE):
                places = (folder / name for folder in (file.parent, ROOT / part, ROOT / "src", ROOT / "include"))
                if header := next((place for place in places if place.is_file()), None):
                    yield str(file.relative_to(ROOT)), str(header.resolve().relative_to(ROOT))


def strays(part, allowed):
    found = set(includes(part))
    assert found, f"{part} includes nothing"
    folders = tuple(f"{folder}/" for folder in allowed)
    return {(file, header) for file, header in found if header != "include/tutti.h" and not header.startswith(folders)}


def test_a_layer_includes_only_those_under_it():
    assert sorted(LAYERS) == sorted(f"src/{path.name}" for path in (ROOT / "src").iterdir() if path.is_dir())
    for depth, layer in enumerate(LAYERS):
        assert strays(layer, LAYERS[depth:]) == set()


def test_a_face_includes_only_the_public_header():
    assert {stray for user in USERS for stray in strays(user, [user])} == set()


def test_only_one_header_of_the_links_is_seen_from_outside():
    seen = {header for layer in LAYERS for file, header in includes(layer) if not file.startswith("src/link/")}
    assert {header for header in seen if header.startswith("src/link/")} == {"src/link/link.h"}


@pytest.fixture(scope="module")
def uses(build):
    """{file: {other file: why}}, for each header that it includes and each file whose symbols its object needs."""
    sources = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = str(Path(entry["file"]).resolve()).removeprefix(f"{ROOT}/")
        part = next((part for part in LAYERS + USERS if file.startswith(f"{part}/")), None)
        words = shlex.split(entry["command"])
        object_file = Path(entry["directory"], words[words.index("-o") + 1])
        if part and "tests" not in object_file.relative_to(build).parts:
            sources[str(object_file)] = part, file
    listing = subprocess.run(["nm", "-gPA", *sources], capture_output=True, text=True, check=True).stdout
    defined, needed = {}, {}
    for object_file, name, kind in re.findall(r"^(.*): (\S+) (\S)", listing, re.MULTILINE):
        part, file = sources[object_file]
        if kind == "U":
            needed.setdefault((part, file), set()).add(name)
        else:
            defined.setdefault((part, name), set()).add(file)
    graph = {}
    for (part, file), names in needed.items():
        for name in sorted(names):
            for other in defined.get((part, name), set()) - {file}:
                graph.setdefault(file, {}).setdefault(other, name)
    for part in LAYERS + USERS:
        for file, header in includes(part):
            graph.setdefault(file, {})[header] = "#include"
    return graph


def find_cycle(graph):
    """A cycle in words, or ""."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        files = error.args[1][::-1]
        return "".join(f"{file} needs {graph[file][other]} of {other}\n" for file, other in itertools.pairwise(files))
    return ""


def test_the_files_of_a_folder_form_no_cycle(uses):
    assert not (cycle := find_cycle(uses)), cycle


def test_fault_agree_create_and_watchdog_each_call_only_those_before(uses):
    """A call from an earlier one to a later one, however indirect, closes a cycle with the edges that this adds."""
    order = [f"src/comm/{name}.c" for name in ("fault", "agree", "create", "watchdog")]
    graph = uses | {later: uses[later] | {earlier: "its place after"} for earlier, later in itertools.pairwise(order)}
    assert not (cycle := find_cycle(graph)), cycle


def test_a_call_that_runs_backward_is_found(uses):
    backward = {"src/comm/fault.c": uses["src/comm/fault.c"] | {"src/comm/create.c": "creations_review"}}
    assert "src/comm/fault.c needs creations_review of src/comm/create.c" in find_cycle(uses | backward)
