"""The manual's examples run, its links lead somewhere, and its account of the source names what is there."""

import re

import pytest
from manual import ROOT, code_blocks, run_readme_example

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def example(build, run, tmp_path):
    (tmp_path / "build").symlink_to(build)
    paths = code_blocks("README.md", "The four faces")["sh"]
    return lambda heading, **options: run_readme_example(run, heading, tmp_path, paths, **options)


def test_the_readmes_examples_in_c(example):
    for heading in ("tutti.h", "NCCL and MCCL", "MPI"):
        assert example(heading) == "4\n" * 4
    assert example("NCCL and MCCL", edit=lambda text: text.replace("nccl", "mccl")) == "4\n" * 4


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("## Pages")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_the_architecture_names_what_is_there():
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("architecture", "extending", "shared-memory"))
    files = [*ROOT.glob("src/**/*.[ch]"), ROOT / "tests/driver/CMakeLists.txt"]
    source = "".join(file.read_text() for file in files)
    assert [path for path in re.findall(r"`((?:src|faces|cli|tests)/\S*)`", page) if not (ROOT / path).exists()] == []
    assert [name for name in re.findall(r"`(\w+\(|struct \w+)\)?`", page) if name not in source] == []
