"""Runs the examples of docs/clusters.md, up to those of workloads."""

import re
import shlex
from pathlib import Path

import pytest

from steplens import cluster
from tests import machine
from tests.cluster.test_surface import FLAGS

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "clusters.md").read_text("utf-8")
ESTIMATES, WORKLOADS = PAGE.split("\n## Measuring and simulating a step\n")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", ESTIMATES, re.DOTALL)


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(blocks("json")[0])
    for text in blocks("toml"):
        Path(text.split()[1]).write_text(text)
    machine.write_job(tmp_path / "traces", [machine.repeated(lambda rank: rank.op(1000))])


@pytest.mark.parametrize("lines", blocks("sh"), ids=range(len(blocks("sh"))))
def test_commands(cli, lines):
    for line in re.findall("^steplens (.*)", lines, re.M):
        outcome = cli(*shlex.split(line, comments=True))
        assert outcome.code == 0 and outcome.out.strip(), outcome.err


@pytest.mark.parametrize("code", blocks("python"), ids=range(len(blocks("python"))))
def test_python(code):
    exec(code, {})


def test_every_name_and_flag_is_described():
    flags = [name for command in ("plan", "predict") for name in FLAGS[command].split()]
    words = [*cluster.__all__, *(f"--{f.replace('_', '-')}" for f in flags if f != "config")]
    assert [word for word in words if not re.search(rf"{word}\b", PAGE)] == []
