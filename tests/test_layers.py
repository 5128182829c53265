"""Each layer includes only those under it, and whatever is outside the engine includes only tutti.h of it."""

import re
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
