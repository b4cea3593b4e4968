"""docs/architecture.md and docs/extending.md describe the source as it is."""

import re
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "src" / "steplens"
WRITTEN_BY_THE_READER = {"api/longest.py", "analysis/longest.py", "readers/span_list.py"}


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


@pytest.mark.parametrize("name", ["architecture", "extending"])
def test_every_path_exists(name):
    paths = set(re.findall(r"`(\w+/[\w/.]*)`", page(name))) - WRITTEN_BY_THE_READER
    assert paths
    assert not [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())]


def test_the_table_of_packages_is_the_import_contract():
    table = page("architecture").partition("## Packages")[2].partition("## ")[0]
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", table, re.M)]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    assert rows == [layer.split(" | ") for layer in layers]
