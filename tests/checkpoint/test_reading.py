"""Any box of any pieces equals direct slicing, and costs the bytes that it should."""

import itertools
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, DamageError
from steplens.checkpoint._pieces import Box, Piece, Span, flat_boxes, plan_fetches
from steplens.checkpoint._writers.dcp import _tensor_pickle
from tests.checkpoint import samples
from tests.checkpoint.samples import assert_holds, assert_same, numbered

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, max_side=6)


def box_in(data, shape):
    ends = [sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in shape]
    return Box(tuple(a for a, _ in ends), tuple(b for _, b in ends))


def cut(array, box):
    return array[tuple(map(slice, *box))]


@given(SHAPES, st.data())
def test_a_flat_range_is_its_boxes(shape, data):
    full = numbered(*shape, dtype=int)
    (start,), (stop,) = box_in(data, [full.size])
    found = list(flat_boxes(shape, start, stop))
    assert [n for _, box in found for n in np.ravel(cut(full, box))] == [*range(start, stop)]
    assert all(index == full[box.start] for index, box in found)
    assert len(found) <= max(1, 2 * len(shape) - 1)


@given(SHAPES, st.integers(1, 40), st.data())
def test_a_slab_is_one_stretch_of_any_box(shape, limit, data):
    piece, seen = box_in(data, shape), []
    own = numbered(*piece.shape, dtype=int)
    for slab in Box.whole(shape).slabs(limit):
        assert slab.size <= limit
        if common := slab.intersect(piece):
            seen += own[common.within(piece)].ravel().tolist()
    assert seen == list(range(piece.size))


@settings(max_examples=200)
@given(SHAPES, st.sampled_from([0, 6, 4096]), st.integers(2, 300), st.data())
def test_fetches_hold_the_box_whatever_the_strides(shape, gap, limit, data):
    order = data.draw(st.permutations(range(len(shape))))
    stored = numbered(*(shape[axis] for axis in order), dtype=np.int16)
    full, file = stored.transpose(np.argsort(order).astype(int)), b"head" + stored.tobytes()
    strides = tuple(stride // 2 for stride in full.strides)
    piece, box = Piece(Box.whole(shape), Span("f", 4, len(file)), 0, strides), box_in(data, shape)
    found = list(plan_fetches(0, piece, box, 2, gap, limit))
    for fetch in found:
        fetched = b"".join(file[start : start + fetch.length] for start in fetch.starts)
        assert len(fetched) <= limit
        view = np.ndarray(fetch.box.shape, np.int16, fetched, strides=fetch.strides)
        assert np.array_equal(view, cut(full, fetch.box))
    assert sum(fetch.box.size for fetch in found) == box.size
    assert gap or sum(fetch.nbytes for fetch in found) == 2 * box.size


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cube") / "dcp"
    options = {"mesh": "x=3,y=2,z=4", "layouts": {"t": "y,z,x"}}
    return checkpoint.open(samples.write_dcp(folder, {"t": numbered(5, 9, 7)}, **options))


@given(arrays.basic_indices((5, 9, 7)))
def test_indexing_is_numpys(cube, index):
    assert_same(cube.read("t", index), np.asarray(numbered(5, 9, 7)[index]))


@pytest.mark.parametrize("index", [5, (0, 0, 0, 0), "x", [1, 2], None, (..., ...)])
def test_bad_indexes(cube, index):
    with pytest.raises(CheckpointError, match=r"does not index 't' of shape \(5, 9, 7\)"):
        cube.read("t", index)


def test_an_eighth_reads_an_eighth(tmp_path):
    full = np.random.default_rng(0).random((512, 4096), np.float32)
    samples.write_dcp(tmp_path / "a", {"w": full}, ranks=4)
    for index in (np.s_[64:128], np.s_[:, 512:1024], ...):
        opened = checkpoint.open(tmp_path / "a")
        assert_same(opened.read("w", index), full[index])
        assert full[index].nbytes < opened.bytes_read < 1.01 * full[index].nbytes


def test_weights_among_256_shards_leave_the_optimizers_bytes_unread(tmp_path):
    rng = np.random.default_rng(0)
    state = {f"model.{n}": rng.random((256, 16)) for n in range(3)}
    weights = dict(state)
    state |= {f"adam.{n}": rng.random((256, 512)) for n in range(3)}
    folder = samples.write_dcp(tmp_path / "a", state, ranks=256)
    opened = checkpoint.open(folder)
    before = opened.bytes_read
    for found, expected in zip(checkpoint.restore(opened, weights), weights.values(), strict=True):
        assert_same(found, expected)
    # Of each file: one read for the three archives' frames, and one for their data.
    assert opened.reads <= 2 + 2 * 256
    first_of_adam = (folder / "__9_0.distcp").read_bytes().index(state["adam.0"][9].tobytes())
    assert opened.bytes_read - before < 2 * 256 * first_of_adam < state["adam.0"].nbytes * 2

    samples.flip(folder / "__9_0.distcp", state["adam.0"][9])
    checkpoint.restore(folder, weights)
    samples.flip(folder / "__200_0.distcp", state["model.1"][200])
    with pytest.raises(DamageError, match=r"__200_0.distcp fails its checksum in model.1\[200:201"):
        checkpoint.restore(folder, weights)
    (taken,) = checkpoint.restore(checkpoint.open(folder, checksums=False), ["model.1"])
    assert (taken != state["model.1"]).sum() == 1


def test_a_copy_stands_in_for_a_short_file(tmp_path):
    full = numbered(4, 3)
    folder = samples.write_parts(
        tmp_path, "w", [([0, 0], full), ([0, 0], full[:3]), ([2, 0], full[2:])]
    )
    first = min(folder.iterdir())
    first.write_bytes(first.read_bytes()[:-1])
    assert_same(checkpoint.open(folder).read("w"), full)


def test_a_file_from_a_big_endian_machine(tmp_path):
    full = numbered(3, 2)
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", _tensor_pickle((3, 2), "float32"))
        archive.writestr("a/byteorder", "big")
        archive.writestr("a/data/0", full.astype(">f4").tobytes())
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "b", "dcp")
    for name in ("a.pt", "b"):
        assert_holds(tmp_path / name, {"tensor": full})


def test_older_orbax_leaves_out_chunks_of_zeros(model, tmp_path):
    checkpoint.convert(model, out := tmp_path / "out", "orbax", ranks=2, select="embed")
    (out / "embed.weight" / "0.0").unlink()
    tree = out / "_METADATA"
    tree.write_text(tree.read_text().replace('fill_value": true', 'fill_value": false'))
    (expected := numbered(10, 6))[:5] = 0
    assert_holds(out, {"embed.weight": expected})
    assert "a lost chunk reads as zeros" in checkpoint.open(out).notes[0].message


@pytest.fixture
def store():
    system = fsspec.filesystem("memory")
    yield system
    system.store.clear()
    system.pseudo_dirs[:] = [""]


@pytest.mark.parametrize(
    ("format", "name"), [("dcp", "a"), ("orbax", "a"), ("safetensors", "a.safetensors")]
)
def test_to_and_from_an_object_store(store, sharded, format, name):
    url = f"memory://bucket/{name}"
    checkpoint.convert(sharded, url, format)
    assert_holds(url, samples.weights())
    with pytest.raises(CheckpointError, match="exists"):
        checkpoint.convert(sharded, url, format)
    with pytest.raises(CheckpointError, match="would change the source"):
        checkpoint.convert(url, url, format, overwrite=True)
    checkpoint.convert(sharded, url, format, select="step", overwrite=True)
    assert_holds(url, {"step": samples.weights()["step"]})


def test_an_interrupted_upload_is_no_checkpoint_and_resumes(store, sharded, monkeypatch):
    put, calls = type(store).put_file, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(type(store), "put_file", lambda *a: put(*a) if next(calls) < 2 else 1 / 0)
        with pytest.raises(CheckpointError, match="cannot reach memory://b/out"):
            checkpoint.convert(sharded, "memory://b/out", "dcp")
    with pytest.raises(DamageError, match="never finished"):
        checkpoint.open("memory://b/out")
    assert checkpoint.convert(sharded, "memory://b/out", "dcp").bytes_resumed
    assert_holds("memory://b/out", samples.weights())


def test_saving_to_an_object_store(store):
    checkpoint.save("memory://bucket/a", {"old": numbered(2)})
    checkpoint.save("memory://bucket/a", samples.weights(), overwrite=True)
    assert_holds("memory://bucket/a", samples.weights())


class Ranges(BaseHTTPRequestHandler):
    def __init__(self, data, log, *arguments):
        self.data, self.log = data, log
        super().__init__(*arguments)

    def do_HEAD(self, body=None):
        self.send_response(404 if self.path != "/m.safetensors" else 200 if body is None else 206)
        self.send_header("Content-Length", len(self.data if body is None else body))
        self.end_headers()

    def do_GET(self):
        first, last = map(int, self.headers.get("Range", "bytes=0-0")[6:].split("-"))
        self.log.append(last + 1 - first)
        self.do_HEAD(body := self.data[first : last + 1])
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_over_a_network_near_ranges_are_one_request(tmp_path):
    pytest.importorskip("aiohttp")
    full, log = numbered(256, 2048), []
    data = samples.write_safetensors(tmp_path / "m", {"w": full}).read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Ranges, data, log)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            address = f"127.0.0.1:{server.server_port}"
            opened = checkpoint.open(f"http://{address}/m.safetensors")
            log.clear()
            assert_same(opened.read("w", np.s_[32:64, :9]), full[32:64, :9])
            assert log == [31 * 2048 * 4 + 9 * 4]
            with pytest.raises(CheckpointError) as caught:
                checkpoint.open(f"http://me:secret@{address}/other?signature=secret")
            assert "secret" not in str(caught.value) and address in str(caught.value)
        finally:
            server.shutdown()
