"""Against PyTorch, safetensors and transformers themselves, in one process."""

import argparse
import collections
import io
import os
import shutil
import zipfile

import numpy as np
import pytest

from steplens import SteplensWarning, checkpoint
from steplens.checkpoint import CheckpointError, DamageError
from steplens.checkpoint._storage import zstd
from steplens.checkpoint._writers.dcp import tensor_frame
from tests.checkpoint import samples
from tests.versions import has, needs

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

COMMON = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    "complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
EVERY = f"{COMMON} complex128 float8_e8m0fnu float4_e2m1fn_x2"


def random_bits(names):
    """NaNs with payloads included. Types that this version lacks or cannot save are left out."""
    unsaved = "" if has("torch", "2.5") else "uint16 uint32 uint64 float8_e4m3fnuz float8_e5m2fnuz"
    bits = torch.randint(0, 256, (5, 48), dtype=torch.uint8, generator=torch.manual_seed(0))
    return {
        n: (bits % 2 if n == "bool" else bits.clone()).view(getattr(torch, n))
        for n in names.split()
        if hasattr(torch, n) and n not in unsaved.split()
    }


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_reads_as(path, state):
    opened = checkpoint.open(path)
    for name, tensor in state.items():
        entry = opened.entries[name]
        assert (entry.shape, f"torch.{entry.dtype}") == (tensor.shape, str(tensor.dtype))
        assert opened.read(name).tobytes() == raw(tensor), name
        if tensor.ndim > 1 and tensor.numel():
            # Some versions cannot copy their narrowest floats.
            part = (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor)[1:, 1:2].clone()
            assert opened.read(name, np.s_[1:, 1:2]).tobytes() == raw(part), name
        (restored,) = checkpoint.restore(opened, [name], framework="torch")
        assert restored.dtype == tensor.dtype and raw(restored) == raw(tensor)
    assert {problem.kind for problem in checkpoint.verify(opened).problems} <= {"nan", "inf"}


def views():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "transposed": base[0, 0].clone().t(),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "part": base[1, :, 1:3, ::2],
        "expanded": base[0, 0, 0].expand(3, 5),
        "parameter": torch.nn.Parameter(base[1]),
        "scalar": base[1, 1, 1, 1],
        "empty": torch.zeros(0, 3),
    }


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before 1.6"])
def test_torch_save(tmp_path, is_zip):
    state = random_bits(EVERY) | views()
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert_reads_as(tmp_path / "a.pt", state)
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "b", "dcp", ranks=2, sync=False)
    assert_reads_as(tmp_path / "b", state)


@needs("torch", "2.8", "compressed and safetensors pieces")
def test_dcp_in_each_of_its_forms(tmp_path):
    from torch.distributed.checkpoint._extension import StreamTransformExtension
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    class Compressed(StreamTransformExtension):
        """PyTorch's own needs another package, for the same frames."""

        registry_name = from_descriptor = transform_from = None

        def get_descriptor(self):
            return "stream.zstd/1"

        def transform_to(self, output):
            return zstd.open(output, "wb")

    forms = {
        "plain": ({"thread_count": 2}, random_bits(EVERY) | views()),
        "files": ({"single_file_per_rank": False}, views()),
        "zstd": ({"_extensions": [Compressed()]}, views()),
        "safe": ({"serialization_format": SerializationFormat.SAFETENSORS}, random_bits(COMMON)),
    }
    for name, (options, state) in forms.items():
        writer = dcp.FileSystemWriter(tmp_path / name, sync_files=False, **options)
        dcp.save(state | {"lr": {"now": 0.5}}, storage_writer=writer)
        assert_reads_as(tmp_path / name, state)
        checkpoint.convert(tmp_path / name, tmp_path / f"{name}2", "dcp", sync=False)
        assert checkpoint.open(tmp_path / f"{name}2").read("lr.now") == 0.5


def test_our_dcp_loads_in_pytorch(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    state = random_bits(f"{COMMON} complex128") | {"empty": torch.zeros(0, 3)}
    nested = {"layers": [{"w": torch.ones(3)}], "step": 7, "betas": (0.9, 0.99)}
    torch.save(state | nested, tmp_path / "a.pt")
    options = {"mesh": "dp=2,tp=3", "layouts": {"float*": "tp,dp", "int*": "*,dp"}, "sync": False}
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "b", "dcp", **options)
    # This builds the state from the index alone, and fills it with dcp.load.
    dcp_to_torch_save(tmp_path / "b", tmp_path / "c.pt")
    loaded = torch.load(tmp_path / "c.pt")
    for name, tensor in state.items():
        assert loaded[name].dtype == tensor.dtype and raw(loaded[name]) == raw(tensor)
    assert (loaded["step"], loaded["betas"]) == (7, (0.9, 0.99))
    assert loaded["layers"][0]["w"].tolist() == [1, 1, 1]
    # PyTorch ignores the CRCs, and zipfile does not.
    for place in dcp.FileSystemReader(tmp_path / "b").read_metadata().storage_data.values():
        data = (tmp_path / "b" / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None


def test_a_piece_over_4_gib_is_zip64(tmp_path):
    size = (4 << 30) + 64
    head, tail = tensor_frame((size,), "uint8")
    with (tmp_path / "sparse.pt").open("wb") as file:
        file.write(head)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7" + tail)
    assert torch.load(tmp_path / "sparse.pt", mmap=True)[-2:].tolist() == [0, 7]
    assert checkpoint.open(tmp_path / "sparse.pt").read("tensor", np.s_[-2:]).tolist() == [0, 7]


def test_safetensors_both_ways(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    state = random_bits(f"{COMMON} float4_e2m1fn_x2") | {"empty": torch.zeros(0, 3)}
    library.save_file(state, tmp_path / "a.safetensors")
    assert_reads_as(tmp_path / "a.safetensors", state)
    options = {"max_file_size": "1kB", "sync": False}
    checkpoint.convert(tmp_path / "a.safetensors", tmp_path / "b", "safetensors", **options)
    files = [library.load_file(path) for path in (tmp_path / "b").glob("*.safetensors")]
    loaded = {name: (t.dtype, raw(t)) for file in files for name, t in file.items()}
    assert len(files) > 3 and loaded == {name: (t.dtype, raw(t)) for name, t in state.items()}


@needs("torch", "2.8", "float4")
def test_a_lone_pair_of_float4_is_refused_by_name(tmp_path):
    pair = torch.tensor(3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"scale": pair}, tmp_path / "a.pt")
    with pytest.raises(checkpoint.CheckpointError, match="cannot hold 'scale'"):
        checkpoint.convert(tmp_path / "a.pt", tmp_path / "b", "safetensors")


@needs("torch", "2.9", "reading sharded safetensors")
def test_our_sharded_safetensors_load_in_pytorch(tmp_path, model):
    options = {"ranks": 3, "layouts": {"embed": "*,ranks"}, "drop": "nothing"}
    checkpoint.convert(model, tmp_path / "out", "safetensors", **options)
    state = {"embed.weight": torch.zeros(10, 6), "conv.weight": torch.zeros(4, 3, 2, 2).long()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "out")))
    for name, tensor in state.items():
        samples.assert_same(tensor.numpy(), samples.weights()[name])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_casts_round_as_pytorch_does(tmp_path, dtype):
    tensor = torch.randn(50, 50, generator=torch.manual_seed(0))
    torch.save({"w": tensor}, tmp_path / "a.pt")
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "b", "dcp", cast=getattr(torch, dtype))
    assert checkpoint.open(tmp_path / "b").read("w").tobytes() == raw(
        tensor.to(getattr(torch, dtype))
    )


def test_a_whole_module_needs_no_model_code(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3))
    torch.save(module, tmp_path / "a.pt")
    assert set(checkpoint.open(tmp_path / "a.pt")) == set(module.state_dict())
    assert_reads_as(tmp_path / "a.pt", module.state_dict())


def test_values_survive_every_format(tmp_path):
    values = {"best": float("inf"), "blob": b"\0\xff", "none": None, "ids": {1, 2}, "big": 2**70}
    values |= {"size": torch.Size([2]), "z": 1j, "number": np.float32(0.5), "names": ["a", (1,)]}
    torch.save(
        values | {"array": np.eye(2, order="F"), "w": torch.ones(1)}, path := tmp_path / "a.pt"
    )
    for format in ("dcp", "safetensors", "orbax", "dcp"):
        checkpoint.convert(path, path := path.with_suffix(f".{format}{len(str(path))}"), format)
        opened = checkpoint.open(path)
        assert {name: opened.read(name) for name in values} == values
        samples.assert_same(opened.read("array"), np.eye(2))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol(tmp_path, protocol):
    arrays = {"c": samples.numbered(2, 3), "f": np.asfortranarray(samples.numbered(2, 3))}
    values = {"blob": b"\0\xff", "ids": {1, 2}, "number": np.float32(0.5)}
    torch.save(views() | arrays | values, tmp_path / "a.pt", pickle_protocol=protocol)
    assert_reads_as(tmp_path / "a.pt", views())
    opened = checkpoint.open(tmp_path / "a.pt")
    for name, array in arrays.items():
        samples.assert_same(opened.read(name), array)
    assert {name: opened.read(name) for name in values} == values


@needs("torch", "2.8", "a PT2 archive")
def test_an_exported_program_is_named_for_what_it_is(tmp_path):
    from torch.export.pt2_archive import PT2ArchiveWriter

    with PT2ArchiveWriter(str(tmp_path / "a.pt2")) as archive:
        archive.write_string("models/model.json", "{}")
    with pytest.raises(CheckpointError, match=r"a\.pt2 is a program from torch\.export"):
        checkpoint.open(tmp_path / "a.pt2")


def test_tensors_inside_a_dcp_value(tmp_path):
    dcp.save({"pair": (torch.ones(2, 3).t().bfloat16(), 5)}, checkpoint_id=tmp_path / "a")
    tensor, number = checkpoint.load(tmp_path / "a", {"pair": None})["pair"]
    assert number == 5 and torch.equal(tensor, torch.ones(3, 2, dtype=torch.bfloat16))


def test_what_needs_foreign_code_is_listed_and_needs_a_choice(tmp_path, cli):
    odd = {"args": argparse.Namespace(lr=1), "conj": torch.tensor([1j]).conj()}
    torch.save({"w": torch.ones(2), "sparse": torch.eye(2).to_sparse()} | odd, tmp_path / "a.pt")
    command = ("checkpoint", "convert", tmp_path / "a.pt", tmp_path / "b", "--format", "dcp")
    assert "likewise args, conj); pass --drop" in cli(*command).refusal
    assert cli(*command, "--drop", "args", "--drop", "conj", "--drop", "sparse").code == 0
    with pytest.raises(CheckpointError, match=r"running argparse\.Namespace"):
        checkpoint.open(tmp_path / "a.pt").read("args")


def test_a_dcp_value_that_needs_foreign_code_is_copied_unopened(tmp_path):
    dcp.save({"args": argparse.Namespace(lr=1)}, checkpoint_id=tmp_path / "a")
    checkpoint.convert(tmp_path / "a", tmp_path / "b", "dcp")
    dcp.load(state := {"args": None}, checkpoint_id=tmp_path / "b")
    assert state["args"].lr == 1 and checkpoint.diff(tmp_path / "a", tmp_path / "b").same


def test_a_flipped_bit_that_pytorch_loads_silently_is_caught(tmp_path):
    dcp.save({"w": (tensor := torch.rand(9))}, checkpoint_id=tmp_path / "a")
    samples.flip(tmp_path / "a" / "__0_0.distcp", tensor.numpy())
    with pytest.raises(DamageError, match="fails its checksum in w"):
        checkpoint.load(tmp_path / "a", {"w": torch.zeros(9)})


def test_load_fills_modules_and_schedulers_in_place(tmp_path):
    def job(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
        for _ in range(1 + seed):
            model(torch.ones(3)).sum().backward()
            optimizer.step(), schedule.step()
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    checkpoint.save(tmp_path / "a", saved := job(1))
    address = (fresh := job(0))["model"][0].weight.data_ptr()
    assert checkpoint.load(tmp_path / "a", fresh) is fresh
    assert fresh["model"][0].weight.data_ptr() == address
    for name in ("model", "schedule"):
        torch.testing.assert_close(
            fresh[name].state_dict(), saved[name].state_dict(), rtol=0, atol=0
        )
    torch.testing.assert_close(fresh["optimizer"].state_dict(), saved["optimizer"].state_dict())
    assert isinstance(fresh["schedule"].milestones, collections.Counter)


def test_an_optimizer_with_no_state_yet_is_not_left_empty_in_silence(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    (stepped := torch.optim.Adam([weight])).step()
    checkpoint.save(tmp_path / "a", {"adam": stepped})
    with pytest.warns(SteplensWarning, match=r"no place for adam\.state\.0\.step"):
        checkpoint.load(tmp_path / "a", {"adam": torch.optim.Adam([weight])})


def test_load_casts_floats_and_writes_through_strides(model):
    state = {"embed": {"weight": torch.zeros(6, 10).t()}, "block.0.weight": torch.zeros(5, 7)}
    with pytest.warns(SteplensWarning, match="has no 'new'"):
        checkpoint.load(model, state | {"new": torch.zeros(1)}, strict=False)
    samples.assert_same(state["embed"]["weight"].numpy(), samples.numbered(10, 6))
    samples.assert_same(state["block.0.weight"].numpy(), samples.numbered(5, 7))
    with pytest.raises(CheckpointError, match=r"'step'.*meta"):
        checkpoint.load(model, {"step": torch.zeros((), device="meta")})


def test_a_hugging_face_model_goes_to_four_way_dcp_and_back(tmp_path, cli):
    hub = pytest.importorskip("huggingface_hub")
    transformers = pytest.importorskip("transformers")
    try:
        files = ["config.json", "model.safetensors"]
        original = hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {type(error).__name__}")
    there, back = tmp_path / "dcp", tmp_path / "back"
    convert = ("checkpoint", "convert", "--no-sync", "--json")
    assert cli(*convert, original, there, "--format=dcp", "--ranks=4").json["files"] >= 5
    assert len([*there.glob("*.distcp")]) == 4
    assert cli(*convert, there, back, "--format=safetensors", "--max-file-size=200MB").code == 0
    assert (back / "model.safetensors.index.json").exists()
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]])
    with torch.no_grad():
        before, after = (
            transformers.GPT2LMHeadModel.from_pretrained(path)(tokens).logits
            for path in (original, back)
        )
    assert before.std() > 1 and torch.equal(before, after)
    for folder in (there, back):
        shutil.rmtree(folder)
