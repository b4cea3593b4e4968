"""Checkpoints that once caused a traceback, a hang or a huge allocation."""

import json
import pickle
import struct

import numpy as np
import pytest

from fuzz import folders
from fuzz.mutation.messages import table_of
from fuzz.targets import plain_checkpoints
from steplens import checkpoint
from steplens.checkpoint._readers import orbax
from steplens.checkpoint._writers.dcp import Name, dumps
from steplens.checkpoint.source import Loss
from tests.checkpoint import samples
from tests.checkpoint.test_bad_input import tensor, write_archive
from tests.formats import varint


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": "05,f"}, "unknown dtype"),
        ({"shape": [4, 2**40, 2**40, 0], "chunks": [4, 1, 1, 1]}, "absurd shape"),
        ({"shape": [400], "chunks": [1]}, "lacks more than 99 of its chunks"),
        ({"shape": [2**61] * 65}, "65 axes"),
    ],
)
def test_a_zarr_array_that_lies(tmp_path, cli, monkeypatch, changes, words):
    monkeypatch.setattr(orbax, "_MAX_ABSENT_CHUNKS", 99)
    model = samples.write_safetensors(tmp_path / "model.safetensors", samples.weights())
    checkpoint.convert(model, tmp_path / "orbax", "orbax", sync=False)
    path = tmp_path / "orbax/embed.weight/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert words in cli("checkpoint", "list", tmp_path / "orbax").refusal


def test_of_a_thousand_lost_chunks_only_those_named_are_worded(tmp_path, cli, monkeypatch):
    model = samples.write_safetensors(tmp_path / "model.safetensors", samples.weights())
    checkpoint.convert(model, tmp_path / "orbax", "orbax", sync=False)
    path = tmp_path / "orbax/embed.weight/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shape": [1000], "chunks": [1]}))
    worded = []
    monkeypatch.setattr(Loss, "__str__", lambda loss: worded.append(loss) or loss.name)
    refusal = cli("checkpoint", "convert", tmp_path / "orbax", tmp_path / "copy").refusal
    assert "and 996 more" in refusal and len(worded) == 4


def test_a_table_whose_keys_or_blocks_multiply(tmp_path, cli):
    def refusal(block, mentions):
        place = varint(0) + varint(len(block))
        (tmp_path / "a.index").write_bytes(table_of(block, [place] * mentions))
        return cli("checkpoint", "list", tmp_path / "a.index").refusal

    rows, end = [varint(shared) + b"\1\0k" for shared in range(2000)], struct.pack("<II", 0, 1)
    assert "keys unfold" in refusal(b"".join(rows) + end, 1)
    assert "blocks overlap" in refusal(rows[0] + end, 2)


def test_a_stride_or_offset_that_is_never_followed_may_be_anything(tmp_path):
    state = {"row": tensor((1, 2), (2**62 - 1, 0)), "none": tensor((0,), (2**62 - 1,), 2**62 - 1)}
    stored = samples.numbered(2) + 5
    path = write_archive(tmp_path / "a.pt", dumps(state), stored.tobytes())
    samples.assert_holds(path, {"row": stored[None, [0, 0]], "none": stored[:0]})


def test_an_expanded_tensor_inside_a_value_is_not_loaded(tmp_path):
    inside = Name("collections", "deque")
    pickled = dumps({"x": inside()}).replace(
        b"R", b"R" + dumps(tensor((2**29,), (0,)))[2:-1] + b"a"
    )
    with pytest.raises(checkpoint.CheckpointError, match="expanded to the shape"):
        checkpoint.open(write_archive(tmp_path / "a.pt", pickled)).read("x")


@pytest.mark.parametrize(
    ("pickled", "words"),
    [
        (pickle.dumps({"x": "\ud800"}), "text that is not Unicode"),
        (pickle.dumps({"x": 10**5000}), "a number of 16,610 bits"),
        (b"\x80\4}\x8c\1x\x8c\3\xed\xa0\x80\x8c\1a\x93)Rs.", "only running ?.a"),
    ],
    ids=["text", "number", "class"],
)
def test_a_value_that_json_cannot_hold(tmp_path, cli, pickled, words):
    path = write_archive(tmp_path / "a.pt", pickled)
    assert cli("checkpoint", "verify", path, "--json").code in (0, 3)
    command = ("checkpoint", "convert", path, tmp_path / "out", "--format=safetensors")
    assert words in cli(*command).refusal


def test_a_whole_module_in_the_format_before_pytorch_1_6(tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(2, 3)
    torch.save(module, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    weights = {name: np.array(each.tolist(), "f4") for name, each in module.state_dict().items()}
    samples.assert_holds(tmp_path / "a.pt", weights)


@pytest.mark.parametrize(
    ("name", "stem", "words"),
    [
        ("w", "\ud800", "no file name"),
        ("\ud800", "a", "not a sound"),
        ("w", "\udcff", "not a sound"),
    ],
    ids=["file", "tensor", "bytes"],
)
def test_an_index_with_half_a_surrogate_pair(tmp_path, cli, name, stem, words):
    index = {"weight_map": {name: f"{stem}.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert words in cli("checkpoint", "verify", tmp_path, "--json").refusal


@pytest.mark.parametrize(
    "line",
    [
        '{"type":"copied","batch":99,"crcs":[],"evidence":[]}',
        '{"type":"copied","batch":0,"crcs":[],"evidence":[]}',
        '{"type":"copied","batch":0,"crcs":[-1,0,0,0,0],"evidence":[]}',
        "[" * 5000,
    ],
    ids=["batch", "count", "range", "deep"],
)
def test_a_conversion_redoes_what_its_journal_garbles(tmp_path, line):
    """The target interrupts a conversion, puts in the line, resumes, and checks the result."""
    assert plain_checkpoints.run(folders.pack({"journal.jsonl": f"{line}\n".encode()}), tmp_path)
