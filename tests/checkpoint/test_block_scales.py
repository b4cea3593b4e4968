"""MXFP4 to wide floats, and wide floats to block-scaled fp8, against transformers' own code."""

import json
import tracemalloc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, TensorMap
from tests.checkpoint.samples import assert_holds, assert_same, run_commands_of, write_safetensors

FP8 = ml_dtypes.float8_e4m3fn
BF16 = ml_dtypes.bfloat16
LAYER = "model.layers.0"
Q = f"{LAYER}.self_attn.q_proj.weight"


def random_bytes(*shape, low=0, high=256):
    return np.random.default_rng(len(shape)).integers(low, high, shape).astype(np.uint8)


def unpacked(packed, exponents):
    """As defined: a sign, two bits of exponent and one of mantissa, times 2^(e-127)."""
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*exponents.shape, 32).astype(int)
    exponent = codes >> 1 & 3
    size = np.where(exponent, 2.0 ** (exponent - 1) * (1 + (codes & 1) / 2), (codes & 1) / 2)
    values = np.where(codes & 8, -size, size) * 2.0 ** (exponents.astype(int)[..., None] - 127)
    return values.reshape(*exponents.shape[:-1], -1).astype(BF16)


def write(tmp_path, arrays, **config):
    write_safetensors(tmp_path / "in" / "model.safetensors", arrays)
    (tmp_path / "in" / "config.json").write_text(json.dumps({"a": 1} | config))
    return tmp_path / "in"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


BLOCKS = random_bytes(3, 70, 5, 16)
EXPONENTS = random_bytes(3, 70, 5, low=110, high=140)
GPT_OSS = {"e.down_proj_blocks": BLOCKS, "e.down_proj_scales": EXPONENTS}
DOWN = np.ascontiguousarray(unpacked(BLOCKS, EXPONENTS).swapaxes(1, 2))


@pytest.mark.parametrize("max_memory", ["64KiB", "1GB"])
def test_gpt_oss_gets_the_names_and_shapes_of_its_plain_model(tmp_path, max_memory):
    arrays = GPT_OSS | {f"e.up_{name[7:]}": own[:, :9] for name, own in GPT_OSS.items()}
    source = write(tmp_path, arrays, quantization_config={"quant_method": "mxfp4"})
    options = {"cast": "bf16", "max_memory": max_memory, "ranks": 2, "sync": False}
    done = checkpoint.convert(source, tmp_path / "out", "dcp", **options)
    up = np.ascontiguousarray(DOWN[..., :9])
    assert_holds(tmp_path / "out", {"e.down_proj": DOWN, "e.up_proj": up})
    assert config_of(tmp_path / "out") == {"a": 1}
    assert {row.source_dtype for row in done.rows} == {"uint8"}


def test_mxfp4_goes_through_a_map_and_into_a_state(tmp_path):
    source = write(tmp_path, GPT_OSS)
    rule = {"from": "e.down_proj", "to": "w2", "axes": "e i (o p) -> e (p o) i", "sizes": {"p": 2}}
    checkpoint.convert(source, tmp_path / "out", cast="bf16", tensor_map=TensorMap([rule]))
    expected = np.concatenate([DOWN[..., ::2], DOWN[..., 1::2]], -1).swapaxes(1, 2)
    assert_holds(tmp_path / "out", {"w2": np.ascontiguousarray(expected)})
    state = checkpoint.load(source, {"e": {"down_proj": np.zeros(DOWN.shape, BF16)}})
    assert_same(state["e"]["down_proj"], DOWN)
    state = {"w2": np.zeros(expected.shape, np.float32)}
    checkpoint.load(source, state, tensor_map=TensorMap([rule]))
    assert_same(state["w2"], np.ascontiguousarray(expected, np.float32))


@pytest.mark.parametrize(
    ("names", "shape", "dtypes", "config"),
    [
        (("m.weight.blocks", "m.weight.scales"), (70, 5, 16), (np.uint8, np.uint8), {}),
        (
            ("m.weight_packed", "m.weight_scale"),
            (70, 80),
            (np.uint8, np.uint8),
            {"format": "mxfp4"},
        ),
        (("m.weight", "m.scale"), (70, 80), (np.int8, "float8_e8m0fnu"), {"expert_dtype": "fp4"}),
    ],
)
def test_other_ways_to_store_mxfp4(tmp_path, names, shape, dtypes, config):
    arrays = (BLOCKS[0].reshape(shape).view(dtypes[0]), EXPONENTS[0].view(dtypes[1]))
    source = write(tmp_path, dict(zip(names, arrays, strict=True)), quantization_config=config)
    checkpoint.convert(source, tmp_path / "out", cast="bf16", max_memory="64KiB", sync=False)
    assert_holds(tmp_path / "out", {"m.weight": unpacked(BLOCKS[0], EXPONENTS[0])})
    if config:
        (source / "config.json").unlink()
        with pytest.raises(CheckpointError, match="is quantized"):
            checkpoint.convert(source, tmp_path / "guessed", cast="bf16")


def test_an_exponent_that_means_nan_is_damage(tmp_path):
    source = write(tmp_path, GPT_OSS | {"e.down_proj_scales": EXPONENTS | 255})
    with pytest.raises(CheckpointError, match=r"'e\.down_proj_scales' holds NaN"):
        checkpoint.convert(source, tmp_path / "out", cast="bf16")


def test_a_routing_bias_is_rounded_only_by_name(tmp_path):
    bias = np.array([4.001, 4.002], np.float32)
    source = write(tmp_path, {"gate.e_score_correction_bias": bias, "gate.weight": bias})
    checkpoint.convert(source, tmp_path / "out", cast="bf16", sync=False)
    kept = {"gate.e_score_correction_bias": bias, "gate.weight": bias.astype(BF16)}
    assert_holds(tmp_path / "out", kept)
    checkpoint.convert(source, tmp_path / "all", cast={"gate": "bf16"}, sync=False)
    assert_holds(tmp_path / "all", dict.fromkeys(kept, bias.astype(BF16)))


def weights(*shape):
    generator = np.random.default_rng(sum(shape))
    return (generator.normal(size=shape) * generator.lognormal(size=shape[-1])).astype(BF16)


def quantized(weight):
    """DeepSeek-V3's rule, a block at a time."""
    values = np.zeros(weight.shape, FP8)
    scales = np.ones([size // 128 for size in weight.shape], np.float32)
    for i, j in np.ndindex(scales.shape):
        at = np.s_[128 * i : 128 * i + 128, 128 * j : 128 * j + 128]
        if weight[at].any():
            scales[i, j] = np.abs(weight[at].astype(np.float32)).max() / np.float32(448)
            values[at] = (weight[at].astype(np.float32) / scales[i, j]).astype(FP8)
    return values, scales


@pytest.mark.parametrize("max_memory", ["200kB", "1GB"])
def test_only_projections_become_fp8_and_the_config_lists_the_rest(tmp_path, cli, max_memory):
    weight = weights(384, 256)
    weight[128:256, :128] = 0
    kept = {
        "model.embed_tokens.weight": weights(128, 128),
        f"{LAYER}.input_layernorm.weight": weights(128),
        f"{LAYER}.self_attn.q_proj.bias": weights(384),
        f"{LAYER}.mlp.gate.weight": weights(128, 128),
        f"{LAYER}.mlp.experts.0.up_proj.weight": weights(128, 128),
        f"{LAYER}.mlp.experts.1.up_proj.weight": weights(128, 128),
        f"{LAYER}.self_attn.q_a_proj.weight": weights(128, 128),
        f"{LAYER}.self_attn.kv_a_proj_with_mqa.weight": weights(192, 128),
    }
    source = write(tmp_path, kept | {Q: weight})
    flags = ["--quantize", "fp8", "--unquantized", "*.experts.1.*", "--max-memory", max_memory]
    done = cli("checkpoint", "convert", source, tmp_path / "out", *flags, "--no-sync")
    assert done.code == 0 and "128 does not divide" in done.out
    values, scales = quantized(weight)
    assert_holds(tmp_path / "out", kept | {Q: values, f"{Q}_scale_inv": scales})
    stated = config_of(tmp_path / "out")["quantization_config"]
    assert (stated["quant_method"], stated["weight_block_size"]) == ("fp8", [128, 128])
    inside = ("mlp.gate", "mlp.experts", "self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")
    skipped = {"lm_head", "model.embed_tokens", *(f"{LAYER}.{name}" for name in inside)}
    assert set(stated["modules_to_not_convert"]) == skipped


def test_quantizing_anew_changes_nothing_and_keeps_to_the_memory_cap(tmp_path):
    source = write(tmp_path, {Q: weights(1024, 2048)})
    checkpoint.convert(source, tmp_path / "once", quantize="fp8", sync=False)
    with pytest.raises(CheckpointError, match="quantized already; add --cast"):
        checkpoint.convert(tmp_path / "once", tmp_path / "twice", quantize="fp8")
    options = {"cast": "fp32", "quantize": "fp8", "max_memory": "16MB", "sync": False}
    tracemalloc.start()
    checkpoint.convert(tmp_path / "once", tmp_path / "twice", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000
    assert checkpoint.diff(tmp_path / "once", tmp_path / "twice", rtol=2e-7).same
    assert config_of(tmp_path / "twice") == config_of(tmp_path / "once")


@pytest.mark.parametrize(
    ("arrays", "flags", "words"),
    [
        ({"layers.0.attention.wq.weight": weights(128, 128)}, [], "add --to hf"),
        ({Q: weights(100, 128)}, [], "128 must divide"),
        ({Q: weights(128, 128) * BF16(np.inf)}, [], f"{Q!r} holds NaN or Inf"),
        ({Q: weights(128, 128)}, ["--unquantized", "typo"], "has no 'typo'"),
        ({Q: random_bytes(128, 128)}, [], "is uint8"),
    ],
)
def test_what_cannot_be_quantized(tmp_path, cli, arrays, flags, words):
    source = write(tmp_path, arrays)
    done = cli("checkpoint", "convert", source, tmp_path / "out", "--quantize", "fp8", *flags)
    assert words in done.refusal and not (tmp_path / "out").exists()


def test_the_commands_in_the_docs(tmp_path, monkeypatch, cli):
    write(tmp_path, {Q: weights(128, 128)}).rename(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    assert run_commands_of("quantized-weights.md", cli) == 2
    # Three bits of mantissa, and a little more where a value is subnormal.
    assert checkpoint.diff("bf16", "model", rtol=2**-4 + 2**-8, atol=1e-3).same
    assert config_of(tmp_path / "bf16") == {"a": 1}


@pytest.mark.slow
def test_transformers_agrees(tmp_path):
    torch = pytest.importorskip("torch")
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    theirs = mxfp4.convert_moe_packed_tensors(torch.tensor(BLOCKS), torch.tensor(EXPONENTS))
    assert_same(theirs.view(torch.int16).numpy().view(BF16), DOWN)

    weight = weights(256, 384)
    checkpoint.convert(write(tmp_path, {Q: weight}), tmp_path / "out", quantize="fp8", sync=False)
    settings = SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    quantizer = SimpleNamespace(quantization_config=settings)
    theirs = fp8.Fp8Quantize(quantizer).convert({Q: torch.tensor(weight.astype(np.float32))})
    ours = checkpoint.load(tmp_path / "out", {k: torch.empty_like(v) for k, v in theirs.items()})
    torch.testing.assert_close(ours[f"{Q}_scale_inv"], theirs[f"{Q}_scale_inv"], rtol=3e-7, atol=0)
    # It multiplies by a rounded inverse, which breaks some ties the other way.
    codes = (ours[Q].view(torch.uint8).int() - theirs[Q].view(torch.uint8).int()).abs()
    assert codes.max() <= 1 and codes.float().mean() < 0.01
    parts = {"weight": ours[Q], "weight_scale_inv": ours[f"{Q}_scale_inv"]}
    wide = fp8.Fp8Dequantize(quantizer).convert(parts)["weight"]
    assert torch.equal(checkpoint.load(tmp_path / "out", {Q: torch.empty_like(wide)})[Q], wide)
