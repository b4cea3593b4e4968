import gzip
import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, DamageError
from steplens.checkpoint._readers.tensorflow import _stored_crc
from steplens.sharding import Layout, Mesh
from tests.checkpoint.samples import HERE, assert_same, flip, numbered

OWN = HERE / "tensorflow"
SLICED = OWN / "sliced"


@pytest.mark.parametrize("prefix", ["bundle/ckpt", "object/ckpt", "dtensor/ckpt"])
def test_the_goldens_read_bit_exact_before_and_after_conversion(shared, tmp_path, prefix):
    folder = shared / "tensorflow" / "checkpoints"
    expected = json.loads((folder / "values.json").read_text())[prefix]
    assert checkpoint.verify(folder / prefix).ok
    checkpoint.convert(folder / prefix, tmp_path / "out", "orbax", ranks=2, sync=False)
    for path in (folder / prefix, (folder / prefix).parent, tmp_path / "out"):
        opened = checkpoint.open(path)
        assert set(opened) == set(expected)
        for name, golden in expected.items():
            entry, array = opened.entries[name], opened.read(name)
            assert (list(entry.shape), entry.dtype) == (golden["shape"], golden["dtype"])
            if "values_hex" in golden:
                assert [text.hex() for text in array.flat] == golden["values_hex"]
            else:
                assert array.tobytes().hex() == golden["le_hex"]


def test_slice_texts_do_what_tensorflows_do(shared):
    golden = json.loads((shared / "tensorflow" / "layouts.json").read_text())["shape_and_slices"]
    for case in golden["cases"]:
        if isinstance(case["result"], dict):
            with pytest.raises(CheckpointError):
                checkpoint.restore(SLICED, ["t"], [case["spec"]])
        else:
            assert checkpoint.restore(SLICED, ["t"], [case["spec"]])[0].tolist() == case["result"]


def test_sliced_variables_in_two_data_files():
    opened = checkpoint.open(SLICED)
    assert_same(opened.read("grid"), numbered(3, 20, dtype=np.int16))
    assert_same(opened.read("long"), (np.arange(9000) % 5).astype(np.uint8))
    assert_same(opened.read("bf16"), np.array([1, -2.5], ml_dtypes.bfloat16))
    assert_same(opened.read("f8"), np.array([1, -2.5], ml_dtypes.float8_e5m2))
    assert_same(opened.read("step"), np.array(7))
    assert opened.read("words").tolist() == [b"\xff\0", b"", b"x" * 200]
    assert checkpoint.restore(opened, ["words"], ["3 1,1"], dtypes=["string"])[0].tolist() == [b""]
    # In slabs, so that each CRC-32C is put together from several.
    assert checkpoint.verify(opened, max_memory="64KiB").checksums == 9


def test_an_index_of_several_blocks(tmp_path):
    (tmp_path / "many.index").write_bytes(gzip.decompress((OWN / "many.index.gz").read_bytes()))
    shutil.copy(OWN / "many.data-00000-of-00001", tmp_path)
    opened = checkpoint.open(tmp_path)
    assert [int(opened.read(name)) for name in opened] == list(range(100))


def test_restore_gives_each_device_its_part():
    layout = Layout("x,y", Mesh("x=2,y=3", [5, 4, 3, 2, 1, 0]))
    arguments = (SLICED, ["grid"], ["3 20 -:2,7"], [[3, 20]], [layout], [np.int16])
    (parts,) = checkpoint.restore(*arguments)
    full = numbered(3, 20, dtype=np.int16)
    expected = [full[a, b] for a in np.s_[:2, 2:] for b in np.s_[2:5, 5:8, 8:9]]
    for part, own in zip(parts, expected, strict=True):
        assert_same(part, own)
    assert_same(checkpoint.restore(*arguments, rank=1)[0], expected[4])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tensor_names": ["gird"]}, "has no 'gird'; did you mean 'grid'"),
        ({"tensor_names": "t"}, r"pass \['t'\]"),
        ({"dtypes": ["float64"]}, "is float32 in .*, not float64"),
        ({"dtypes": []}, "dtypes needs one item for each of the 1 names"),
        ({"input_shapes": [[6, 4]]}, r"shape \[4, 6\] in .*, not \[6, 4\]"),
        ({"shape_and_slices": ["4 6 3,2:-"]}, "reaches outside"),
        ({"shape_and_slices": ["4 6 0,0:-"]}, "is empty"),
        ({"shape_and_slices": ["4 6 0,2"]}, "each of 2 axes"),
        ({"shape_and_slices": ["4 5 -:-"]}, r"whose shape is \[4, 6\]"),
        ({"shape_and_slices": ["4 6"]}, "is no slice"),
        ({"input_layouts": [Layout("x", Mesh("x=2"))]}, "'t'.*has rank 1"),
        ({"input_layouts": [Layout("*,*;partial=x", Mesh("x=2"))]}, "partial sums"),
        ({"input_layouts": [Layout("x,*", Mesh("x=2"))], "rank": 2}, "device 2 is not in"),
        ({"input_layouts": [3]}, "is no layout"),
    ],
)
def test_restore_refuses(arguments, words):
    with pytest.raises(CheckpointError, match=words):
        checkpoint.restore(SLICED, **{"tensor_names": ["t"]} | arguments)


def test_damage(tmp_path):
    shutil.copytree(OWN, tmp_path, dirs_exist_ok=True)
    flip(tmp_path / "sliced.data-00000-of-00002", numbered(4, 6))
    (tmp_path / "sliced.data-00001-of-00002").unlink()
    found = {
        (p.kind, p.message.split(":  ")[0].split(": ")[0])
        for p in checkpoint.verify(tmp_path).problems
    }
    assert {("missing", "grid[0:3, 8:20]"), ("missing", "long[8500:9000]")} < found
    with pytest.raises(DamageError, match="fails its checksum in t"):
        checkpoint.open(tmp_path).read("t")
    flip(tmp_path / "sliced.index", np.frombuffer(b"step", np.uint8))
    with pytest.raises(DamageError, match="a block fails its checksum"):
        checkpoint.open(tmp_path)


def test_a_checksum_that_spells_a_signalling_nan():
    assert _stored_crc(b"\x08\x01\x12\x01\x35\x35\x01\x00\x80\x7f") == 0x7F800001
