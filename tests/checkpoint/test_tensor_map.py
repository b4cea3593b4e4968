"""Maps that users write. Each expected array comes from NumPy's own reshapes and joins."""

import json
import random

import ml_dtypes
import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, DamageError, TensorMap
from steplens.checkpoint._pieces import Box
from steplens.checkpoint.conversion.copying import Copier
from steplens.sharding import Layout, Mesh
from tests.checkpoint import samples
from tests.checkpoint.samples import assert_holds, assert_same, numbered

MAP = """
version = 1
keep = ["norm"]
sizes = { groups = 2, per = 3, dim = 4 }

[[rules]]
from = ["l.{n}.q.{kind}", "l.{n}.k.{kind}", "l.{n}.v.{kind}"]
to = "h.{n}.qkv.{kind}"
axes = '''(groups per dim) ..., (groups dim) ..., (groups dim) ...
    -> (groups (per dim + dim + dim)) ...'''

[[rules]]
from = "l.{n}.rotary"
to = "h.{n}.rotary"
axes = "(heads pairs 2) hidden -> (heads 2 pairs) hidden"
sizes = { heads = 3 }

[[rules]]
from = ["l.{n}.e.{e}.gate", "l.{n}.e.{e}.up"]
to = "experts"
axes = "ffn hidden, ffn hidden -> hidden n e (ffn (1 + 1))"

[[rules]]
from = "table"
to = "padded"
axes = "vocab hidden -> (vocab + pad) hidden"
sizes = { pad = 5 }

[[rules]]
from = "model.{rest*}"
to = "inner.{rest*}"
"""


def weights(seed=0, dtype=np.float32):
    generator = np.random.default_rng(seed)
    shapes = {"norm": (7,), "table": (11, 7), "model.a.b": (3, 2)}
    for n in range(2):
        shapes[f"l.{n}.rotary"] = (12, 7)
        for role, rows in (("q", 24), ("k", 8), ("v", 8)):
            shapes |= {f"l.{n}.{role}.weight": (rows, 7), f"l.{n}.{role}.bias": (rows,)}
        for e in range(11):
            shapes |= {f"l.{n}.e.{e}.gate": (5, 7), f"l.{n}.e.{e}.up": (5, 7)}
    return {name: generator.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def mapped(old):
    new = {"norm": old["norm"], "inner.a.b": old["model.a.b"]}
    new["padded"] = np.concatenate([old["table"], np.zeros((5, 7), old["table"].dtype)])
    for n in range(2):
        new[f"h.{n}.rotary"] = (
            old[f"l.{n}.rotary"].reshape(3, 2, 2, 7).swapaxes(1, 2).reshape(12, 7)
        )
        for kind in ("weight", "bias"):
            halves = [np.split(old[f"l.{n}.{role}.{kind}"], 2) for role in "qkv"]
            new[f"h.{n}.qkv.{kind}"] = np.concatenate([h[g] for g in range(2) for h in halves])
    new["experts"] = np.empty((7, 2, 11, 10), old["table"].dtype)
    for n, e in np.ndindex(2, 11):
        new["experts"][:, n, e, 0::2] = old[f"l.{n}.e.{e}.gate"].T
        new["experts"][:, n, e, 1::2] = old[f"l.{n}.e.{e}.up"].T
    return new


@pytest.fixture
def path(tmp_path):
    (tmp_path / "map.toml").write_text(MAP)
    return tmp_path / "map.toml"


@pytest.fixture
def source(tmp_path):
    return samples.write_dcp(tmp_path / "source", weights(), ranks=3)


@pytest.mark.parametrize(("format", "ranks"), [("dcp", 5), ("safetensors", 1), ("orbax", 2)])
def test_there_and_back(source, path, tmp_path, format, ranks):
    options = {"max_memory": "64KiB", "sync": False}
    out = tmp_path / "out"
    done = checkpoint.convert(source, out, format, ranks=ranks, tensor_map=path, **options)
    assert_holds(out, mapped(weights()))
    assert "unchecked" not in {note.kind for note in done.notes}
    back = TensorMap.read(path).inverse()
    checkpoint.convert(out, tmp_path / "back", "dcp", tensor_map=back, **options)
    assert_holds(tmp_path / "back", weights())


def test_any_box_of_the_result_can_be_read(source, path):
    chance = random.Random(0)
    opened = checkpoint.open(source)
    for name, array in mapped(weights()).items():
        for _ in range(8):
            bounds = [sorted(chance.sample(range(size + 1), 2)) for size in array.shape]
            extents = ":".join(f"{start},{stop - start}" for start, stop in bounds)
            text = f"{' '.join(map(str, array.shape))} {extents}"
            (part,) = checkpoint.restore(opened, [name], [text], tensor_map=path)
            assert_same(part, array[tuple(slice(*each) for each in bounds)])


def test_links_cut_by_both_sides_move_each_element_once(path):
    old = weights()
    plan = TensorMap.read(path).plan({name: array.shape for name, array in old.items()})
    for name, expected in mapped(old).items():
        out = np.zeros_like(expected)
        for target in Box.whole(out.shape).slabs(17):
            for link in plan.links_into(name):
                array = old[link.source.name]
                whole = Box.whole(array.shape)
                for inside in link.within_target(target):
                    for part in (p for box in whole.slabs(23) for p in inside.within_source(box)):
                        view = part.target.select(part.extent, out, Box.whole(out.shape))
                        view += part.source.select(part.extent, array, whole)
        assert_same(out, expected)


def test_a_rank_reads_only_its_experts(tmp_path):
    experts = {f"e.{number}": numbered(64, 256) + number for number in range(8)}
    opened = checkpoint.open(samples.write_safetensors(tmp_path / "in.safetensors", experts))
    stack = TensorMap([{"from": "e.{e}", "to": "all", "axes": "a b -> e b a"}])
    before = opened.bytes_read
    layout = Layout("ep,*,*", Mesh("ep=4"))
    (part,) = checkpoint.restore(opened, ["all"], None, None, [layout], rank=1, tensor_map=stack)
    assert_same(part, np.stack([experts["e.2"].T, experts["e.3"].T]))
    assert opened.bytes_read - before == part.nbytes


def test_load_and_diff(source, path, tmp_path, cli):
    expected = mapped(weights())
    state = {name: np.ones(array.shape, np.float64) for name, array in expected.items()}
    checkpoint.load(source, state, tensor_map=path)
    for name, array in expected.items():
        assert_same(state[name], array.astype(np.float64))
    second = samples.write_safetensors(tmp_path / "second.safetensors", expected)
    assert checkpoint.diff(source, second, tensor_map=path).same
    assert cli("checkpoint", "diff", second, source, "--map", path, "--inverse").code == 0
    expected["experts"][3, 1, 10, 9] += 1
    samples.write_safetensors(second, expected)
    (found,) = checkpoint.diff(source, second, tensor_map=path).differences
    assert (found.name, found.count) == ("experts", 1)


def test_moments_follow_their_weights(path, tmp_path):
    old = weights()
    first = weights(1)
    moments = {name: {"exp_avg": first[name], "step": np.array(7.0)} for name in old}
    groups = [{"lr": 0.1, "params": ["l.0.q.weight", "l.0.k.weight", "table", "norm"]}]
    checkpoint.save(tmp_path / "in", {**old, "optim": {"state": moments, "param_groups": groups}})
    checkpoint.convert(tmp_path / "in", tmp_path / "out", tensor_map=path, sync=False)
    opened = checkpoint.open(tmp_path / "out")
    for name, array in mapped(first).items():
        assert_same(opened.read(f"optim.state.{name}.exp_avg"), array)
        assert opened.read(f"optim.state.{name}.step") == 7
    assert opened.read("optim.param_groups.0.params") == ["h.0.qkv.weight", "padded", "norm"]
    assert len(opened) == 3 * len(mapped(old)) + 2


def test_a_cast_and_a_renaming_go_with_it(source, path, tmp_path):
    options = {"cast": "bf16", "rename": {"^": "x."}, "sync": False}
    checkpoint.convert(source, tmp_path / "out", tensor_map=path, **options)
    expected = mapped(weights(dtype=np.float32))
    assert_holds(
        tmp_path / "out", {f"x.{n}": a.astype(ml_dtypes.bfloat16) for n, a in expected.items()}
    )


def test_the_dry_run_shows_the_map(source, path, tmp_path, cli):
    arguments = ["checkpoint", "convert", source, tmp_path / "out", "--map", path]
    answer = json.loads(cli(*arguments, "--dry-run", "--json").out)
    rows = {row["name"]: row for row in answer["rows"]}
    assert rows["h.1.qkv.bias"]["sources"] == ["l.1.q.bias", "l.1.k.bias", "l.1.v.bias"]
    changes = [rows[name]["change"] for name in ("h.0.qkv.bias", "h.0.rotary", "experts", "padded")]
    assert changes == ["join", "permute", "stack, transpose", "pad"]
    assert rows["inner.a.b"]["change"] is None
    assert "l.0.e.0.gate and 43 more" in cli(*arguments, "--dry-run", "--top=0").out
    assert not (tmp_path / "out").exists()


def test_it_resumes_unless_the_map_has_changed(source, path, tmp_path, monkeypatch):
    def interrupted():
        copy = Copier.copy

        def failing(self, batch):
            if batch.number == 3:
                raise KeyboardInterrupt
            return copy(self, batch)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Copier, "copy", failing)
            checkpoint.convert(source, tmp_path / "out", **options)

    options = {"tensor_map": path, "max_memory": "64KiB", "sync": False, "overwrite": True}
    interrupted()
    assert checkpoint.convert(source, tmp_path / "out", **options).bytes_resumed
    assert_holds(tmp_path / "out", mapped(weights()))
    interrupted()
    # The names and shapes stay the same.
    path.write_text(MAP.replace("(ffn (1 + 1))", "(ffn + ffn)"))
    assert not checkpoint.convert(source, tmp_path / "out", **options).bytes_resumed


def test_a_flipped_bit_is_found_through_a_transpose(source, path, tmp_path):
    samples.flip(next(source.glob("__0_0.distcp")), weights()["l.1.e.4.up"][0])
    with pytest.raises(DamageError, match=r"fails its checksum in l\.1\.e\.4\.up"):
        checkpoint.convert(source, tmp_path / "out", tensor_map=path, max_memory="64KiB")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stray": numbered(2)}, "does not place 'stray'"),
        ({"l.1.k.weight": None}, "rule 1 of .*: there is no tensor 'l.1.k.weight'"),
        ({"l.1.e.3.up": None}, "there is no tensor 'l.1.e.3.up'"),
        ({"l.0.v.weight": numbered(9, 7)}, r"'l.0.v.weight' is \[9, 7\], where .* give \[8, 7\]"),
        ({"l.0.rotary": numbered(13, 7)}, r"'l.0.rotary' is \[13, 7\]"),
        ({"l.0.k.bias": numbered(8, dtype=np.int32)}, "would mix or scale 'l.0.k.bias'"),
    ],
)
def test_tensors_that_do_not_fit_stop_it_first(path, tmp_path, change, message):
    arrays = {name: array for name, array in (weights() | change).items() if array is not None}
    source = samples.write_safetensors(tmp_path / "in.safetensors", arrays)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.convert(source, tmp_path / "out", tensor_map=path)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"axes": "a b"}, "needs one arrow"),
        ({"axes": "a (b -> a b"}, "open or empty bracket"),
        ({"axes": "a b) -> a b"}, r"stray '\)'"),
        ({"axes": "a b -> a 0"}, "stray '0'"),
        ({"axes": "a b -> a c", "sizes": {"c": 6}}, "'b' is on one side only"),
        ({"axes": "a a -> a"}, "where its axes and sizes give"),
        ({"axes": "(a c) b -> c a b"}, "size of 'a' is left open"),
        ({"axes": "a b -> (a + a) b"}, "sides have 1 and 2 parts"),
        ({"axes": "a ... -> a"}, "every name, or of none"),
        ({"axes": "a b -> (a + pad) b", "sizes": {"pad": 1 << 39}}, "absurd shape"),
        ({"to": ["x", "y"]}, "a list for each name"),
        ({"to": "x.{n}"}, "{n} is in no name or axes"),
        ({"to": "x.{"}, "is no name"),
        ({"to": "other"}, "makes 'other' twice"),
        ({"form": "w"}, "unknown field `form`"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rule, message):
    with pytest.raises(CheckpointError, match=message):
        TensorMap([{"from": "w", "to": "x", **rule}], keep=["other"]).plan(
            {"w": (4, 60), "other": (1,)}
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [("keep = []", "has no version"), ("version = 2", "has version 2"), ("version = ", "map.toml")],
)
def test_a_file_needs_a_version_that_we_know(path, text, message):
    path.write_text(text)
    with pytest.raises(CheckpointError, match=message):
        TensorMap.read(path)
