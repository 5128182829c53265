"""`tutti info`."""

import json
import os
import re

import pytest

SECTIONS = ["build", "components", "kernels", "devices", "topology", "settings"]


@pytest.fixture
def info(build, run):
    return lambda *arguments, **options: run(build / "bin/tutti", "info", *arguments, **options)


def test_json_has_every_section_and_help_for_every_setting(build, run, info):
    facts = json.loads(info("--json").stdout)
    assert facts.pop("error") is None
    assert list(facts) == SECTIONS
    assert all(facts.values())
    assert facts["build"]["version"]["value"] == run(build / "bin/tutti", "--version").stdout.split()[1]
    assert all(name.startswith("TUTTI_") and setting["note"] for name, setting in facts["settings"].items())
    assert facts["settings"]["TUTTI_TIMEOUT"]["value"] == "0"


def test_text_has_the_same_facts_and_fits_a_terminal(info):
    text, facts = info().stdout, json.loads(info("--json").stdout)
    assert re.findall(r"^\S.*", text, re.MULTILINE) == SECTIONS
    assert max(map(len, text.splitlines())) <= 80
    for section in SECTIONS:
        for name, fact in facts[section].items():
            words = f"{name} {fact['value'] or '(empty)'} {fact['note']}".split()
            assert " ".join(words) in " ".join(text.split())


def test_a_setting_shows_its_value(info):
    assert re.search(r"^  TUTTI_TIMEOUT +12.5$", info(env={"TUTTI_TIMEOUT": "12.5"}).stdout, re.MULTILINE)


def test_a_bad_setting_is_shown_and_fails(info):
    text = info(env={"TUTTI_TIMEOUT": "soon"}, check=False)
    assert text.returncode == 1
    assert re.search(r"TUTTI_TIMEOUT +soon", text.stdout)
    assert "TUTTI_TIMEOUT" in text.stderr
    as_json = info("--json", env={"TUTTI_TIMEOUT": "soon"}, check=False)
    assert as_json.returncode == 1
    assert "TUTTI_TIMEOUT" in json.loads(as_json.stdout)["error"]


def test_a_value_stays_text(info):
    env = {"TUTTI_TIMEOUT": os.fsdecode(b'\x1b[2J"\\\n\xff')}
    text = info(env=env, check=False)
    assert "[2J" in text.stdout
    assert "\x1b" not in text.stdout + text.stderr
    assert '[2J"\\' in json.loads(info("--json", env=env, check=False).stdout)["settings"]["TUTTI_TIMEOUT"]["value"]


def test_options(info):
    assert "--json" in info("--help").stdout
    result = info("--jsn", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "did you mean '--json'" in result.stderr


def test_a_full_disk_is_an_error(info):
    with open("/dev/full", "w") as full:
        result = info(stdout=full, check=False)
    assert result.returncode == 1
    assert "cannot write" in result.stderr
