"""Runs the examples of the pages on tensor maps and on converting models."""

import re
import shlex

import numpy as np
import pytest

from steplens import checkpoint
from tests.checkpoint import samples
from tests.checkpoint.samples import numbered
from tests.checkpoint.test_conventions import RECORDS, weights_of, write_model

LLAMA = RECORDS["megatron llama"]


@pytest.fixture
def follow(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)

    def run(page):
        text = (samples.ROOT / "docs" / f"{page}.md").read_text("utf-8")
        names = {}
        for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "toml":
                (tmp_path / "map.toml").write_text(code)
            elif language == "python":
                exec(code, names)
            else:
                for line in code.splitlines():
                    outcome = cli(*shlex.split(line)[1:])
                    assert outcome.code == 0 and outcome.out, (line, outcome)
        return names

    return run


def test_tensor_maps(follow, tmp_path):
    arrays = {"embed.weight": numbered(10, 4), "norm.weight": numbered(4)}
    for role, rows in (("q", 16), ("k", 8), ("v", 8)):
        arrays |= {
            f"blocks.0.{role}.weight": numbered(rows, 4),
            f"blocks.0.{role}.bias": numbered(rows),
        }
    arrays |= {f"blocks.0.experts.{e}.weight": numbered(6, 4) + e for e in range(3)}
    checkpoint.save("old", arrays | {"rotary.inv_freq": numbered(2)})
    assert follow("tensor-maps")["experts"].shape == (3, 4, 6)
    samples.assert_holds(tmp_path / "old-again", arrays)


def test_converting_models(follow, tmp_path):
    pytest.importorskip("transformers")
    write_model(tmp_path / "hub", LLAMA)
    state = follow("model-conversion")["model"].state_dict()
    for name, array in weights_of(LLAMA).items():
        np.testing.assert_array_equal(state[name], array)
