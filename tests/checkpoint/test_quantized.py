"""Casts of quantized weights. Expected values are worked out element by element."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError
from tests.checkpoint.samples import assert_holds, assert_same, flip, write_safetensors

FP8 = ml_dtypes.float8_e4m3fn
BF16 = ml_dtypes.bfloat16
NORM = np.array([1.001, 2.002], np.float32)


def stored(*shape):
    return np.random.default_rng(0).uniform(-448, 448, shape).astype(FP8)


def scales(*shape):
    return np.random.default_rng(1).uniform(1e-4, 1e-3, shape).astype(np.float32)


def products(weight, scale, block, dtype=BF16):
    grid = scale.reshape([-(-n // size) for n, size in zip(weight.shape, block, strict=True)])
    result = np.empty(weight.shape, np.float32)
    for at in np.ndindex(weight.shape):
        factor = grid[tuple(n // size for n, size in zip(at, block, strict=True))]
        result[at] = np.float32(weight[at]) * np.float32(factor)
    return result.astype(dtype)


@pytest.fixture
def write(tmp_path):
    def written(arrays, **quantization):
        write_safetensors(tmp_path / "in" / "model.safetensors", arrays)
        if quantization:
            config = {"torch_dtype": "float32", "quantization_config": quantization, "a": 1}
            (tmp_path / "in" / "config.json").write_text(json.dumps(config))
        return tmp_path / "in"

    return written


def test_a_stored_448_becomes_what_it_stands_for(write, cli, tmp_path):
    arrays = {
        "a.weight": np.full((2, 2), 448, FP8),
        "a.weight_scale_inv": np.full((1, 1), 0.0002, np.float32),
        "a.input_scale": np.array(0.3, np.float32),
        "norm.weight": NORM,
    }
    source = write(arrays, quant_method="fp8", weight_block_size=[128, 128])
    assert cli("checkpoint", "convert", source, tmp_path / "out", "--cast", "BF16").code == 0
    expected = {"a.weight": np.full((2, 2), 0.0896, BF16), "norm.weight": NORM.astype(BF16)}
    assert_holds(tmp_path / "out", expected)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config == {"torch_dtype": "bfloat16", "a": 1}


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
@pytest.mark.parametrize(
    ("shape", "suffix", "scale", "block", "config"),
    [
        ((192, 130), "_scale_inv", scales(2, 2), (128, 128), {}),
        ((10, 7), "_scale_inv", scales(3, 4), (4, 2), {"weight_block_size": [4, 2]}),
        ((3, 6, 8), "_scale_inv", scales(3, 2, 2), (1, 4, 4), {"weight_block_size": [4, 4]}),
        ((2, 3000), "_scale", scales(2, 94), (1, 32), {"w": {"block_structure": [1, 32]}}),
        ((4, 64), "_scale", scales(4, 2).astype(ml_dtypes.float8_e8m0fnu), (1, 32), {}),
        ((6, 6), "_scale", scales(), (6, 6), {}),
        ((6, 6), "_scale", scales(1), (6, 6), {}),
        ((6, 6), "_scale", scales(6), (1, 6), {}),
        ((6, 6), "_scale", scales(6, 1).astype(BF16), (1, 6), {}),
    ],
)
def test_every_layout_in_small_slabs(write, tmp_path, format, shape, suffix, scale, block, config):
    weight = stored(*shape)
    source = write({"a.weight": weight, f"a.weight{suffix}": scale}, **config)
    if format == "dcp":
        checkpoint.convert(source, source := tmp_path / "three", "dcp", ranks=3, sync=False)
    options = {"cast": "bf16", "max_memory": "128kB", "ranks": 2, "sync": False}
    checkpoint.convert(source, tmp_path / "out", "dcp", **options)
    assert_holds(tmp_path / "out", {"a.weight": products(weight, scale, block)})
    state = checkpoint.load(source, {"a": {"weight": np.zeros(shape, np.float32)}})
    assert_same(state["a"]["weight"], products(weight, scale, block, np.float32))


def test_dequantizing_keeps_to_the_memory_cap(write, tmp_path):
    source = write({"w": np.ones((2048, 2048), FP8), "w_scale_inv": scales(16, 16)})
    tracemalloc.start()
    checkpoint.convert(source, tmp_path / "out", cast="fp32", max_memory="16MB", sync=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_500_000
    assert checkpoint.open(tmp_path / "out").read("w", (2047, 130)) == scales(16, 16)[15, 1]


def packed(dtype=np.uint8):
    return np.ones((4, 4), dtype)


@pytest.mark.parametrize(
    "arrays",
    [
        {"e.up_blocks": packed(), "e.up_scales": packed()},
        {"a.qweight": packed(np.int32), "a.qzeros": packed(np.int32), "a.scales": scales(1, 4)},
        {"a.weight": packed(), "a.weight.absmax": scales(4)},
        {"a.weight": packed(np.float32), "a.weight.absmax": scales(4)},
        {"a.weight": packed(np.int8), "a.SCB": scales(4)},
        {"a.weight": packed(np.int8), "a.weight_scale": scales(4, 1)},
        {"a.weight_packed": packed(np.int32), "a.weight_scale": scales(4, 1)},
        {"a.weight": packed(), "a.weight_scale": stored(4, 1), "a.weight_scale_2": scales()},
        {"a.weight": stored(4, 4), "a.scale_weight": scales()},
        {"a.weight": stored(4, 4), "a.weight_scale": scales(), "a.weight_zero_point": scales()},
        {"a.weight": stored(4, 4), "a.weight_scale": scales(3)},
        {"a.weight": stored(6, 6), "a.weight_scale_inv": scales(2, 2)},
        {"a.weight": stored(4, 4), "a.weight_scale": packed()},
        {"a.weight": stored(4, 4), "scales.a": scales()},
    ],
)
def test_any_other_cast_of_quantized_weights_is_refused(write, cli, tmp_path, arrays):
    source = write(arrays | {"norm.weight": NORM})
    said = cli("checkpoint", "convert", source, tmp_path / "out", "--cast", "bf16").refusal
    assert repr(next(iter(arrays))) in said and not (tmp_path / "out").exists()
    checkpoint.convert(source, tmp_path / "out", cast={"norm": "bf16"}, sync=False)
    assert_holds(tmp_path / "out", arrays | {"norm.weight": NORM.astype(BF16)})


def test_a_shard_without_its_scales_is_refused_and_a_plain_file_is_not(tmp_path):
    arrays = {"a.weight": stored(2, 2), "a.norm.scale": stored(2)}
    shard = write_safetensors(tmp_path / "model-00001-of-00002.safetensors", arrays)
    with pytest.raises(CheckpointError, match="scale cannot be found"):
        checkpoint.convert(shard, tmp_path / "out", cast="bf16")
    checkpoint.convert(shard.rename(tmp_path / "a.safetensors"), tmp_path / "out", cast="bf16")
    assert_holds(tmp_path / "out", {name: own.astype(BF16) for name, own in arrays.items()})


def test_a_cast_that_keeps_scales_does_not_round_them(write, tmp_path):
    arrays = {"a.weight": stored(4, 4), "a.weight_scale": scales(4, 1), "k_scale": scales(1)}
    source = write(arrays | {"norm.weight": NORM}, quant_method="fp8")
    checkpoint.convert(source, tmp_path / "out", cast={"a.weight": "fp8", "": "bf16"})
    assert_holds(tmp_path / "out", arrays | {"norm.weight": NORM.astype(BF16)})
    assert "quantization_config" in (tmp_path / "out" / "config.json").read_text()


def test_a_model_is_not_left_half_quantized_under_its_config(write, tmp_path):
    arrays = {f"{n}.weight": stored(2, 2) for n in "ab"}
    source = write(arrays | {f"{name}_scale": scales() for name in arrays}, quant_method="fp8")
    with pytest.raises(CheckpointError, match=r"'b\.weight' would stay quantized"):
        checkpoint.convert(source, tmp_path / "out", cast={"a": "bf16"})


def test_a_damaged_scale_is_not_applied(write, tmp_path):
    scale = scales(2, 2)
    checkpoint.convert(write({"w": stored(256, 256), "w_scale_inv": scale}), tmp_path / "own")
    flip(tmp_path / "own" / "model.safetensors", scale)
    with pytest.raises(CheckpointError, match="checksum in w_scale_inv"):
        checkpoint.convert(tmp_path / "own", tmp_path / "out", cast="bf16")
    source = write({"w": stored(2, 2), "w_scale": np.array(np.nan, np.float32)})
    with pytest.raises(CheckpointError, match="'w_scale' holds NaN"):
        checkpoint.convert(source, tmp_path / "out", cast="bf16")


@pytest.mark.parametrize(
    ("dtypes", "words"),
    [
        ({"w": BF16, "w_scale": np.float32}, "applied twice"),
        ({"w": FP8, "w_scale": BF16}, "would round"),
        ({"norm": FP8}, "would need a new scale"),
    ],
)
def test_a_load_refuses_before_it_changes_anything(write, dtypes, words):
    arrays = {"w": stored(2, 2), "w_scale": scales(2, 1), "norm": NORM}
    state = {name: np.zeros(arrays[name].shape, dtype) for name, dtype in dtypes.items()}
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(write(arrays), state)
    assert not any(own.view(np.uint8).any() for own in state.values())


def test_restore_casts_nothing(write):
    source = write({"w": stored(2, 2), "w_scale": scales()})
    with pytest.raises(CheckpointError, match="is float8_e4m3fn"):
        checkpoint.restore(source, ["w"], dtypes=["bf16"])
