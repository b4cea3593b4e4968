"""Runs the examples of docs/sharding.md."""

import re
import shlex
from pathlib import Path

import pytest

from tests.sharding.processes import on_jax_devices, on_ranks
from tests.versions import needs

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "sharding.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def example_of(framework):
    (code,) = (code for code in blocks("python") if f"import {framework}\n" in code)
    return code


@pytest.mark.parametrize(
    "code",
    [c for c in blocks("python") if not re.search("import (torch|jax)", c)],
    ids=lambda code: code.split()[-1][:20],
)
def test_without_a_framework(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out in ("", *blocks("text"))


@needs("torch", "2.6", "the example's import of fully_shard")
@on_ranks(6)
def test_pytorch(rank):
    exec(example_of("torch"), {})


@on_jax_devices
def test_jax():
    exec(example_of("jax"), {})


@pytest.mark.parametrize("line", blocks("sh")[0].splitlines())
def test_commands(cli, line):
    outcome = cli(*shlex.split(line)[1:])
    assert outcome.code == 0 and outcome.out, outcome.err
