"""`--merge-adapter`. The archive has what peft saved and merged; benchmarks/adapters.py made it."""

import json
import shutil
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, TensorMap
from steplens.checkpoint.conversion.copying import Checker
from tests.checkpoint.samples import assert_holds, run_commands_of, unpack, write_safetensors

BASES = {
    "llama": "plain patterns rslora dora embeddings saved resized resized-lora tokens",
    "biased": "biases",
    "gpt2": "conv1d conv1d-dora",
    "tied": "tied-layers tied-tokens tied-saved tied-kept",
    "mixtral": "mixtral mixtral-modules",
    "qwen3-moe": "qwen3-moe qwen3-moe-square",
    "gpt-oss": "gpt-oss gpt-oss-square",
}
A = "base_model.model.q.lora_A.weight"
B = "base_model.model.q.lora_B.weight"


@pytest.fixture(scope="module")
def peft(tmp_path_factory):
    return unpack(Path(__file__).with_name("adapters.tar.xz"), tmp_path_factory.mktemp("peft"))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("base", "case"), [(base, case) for base, cases in BASES.items() for case in cases.split()]
)
def test_the_weights_are_those_of_pefts_own_merge(peft, tmp_path, base, case):
    options = {"merge_adapter": peft / case / "adapter", "sync": False}
    checkpoint.convert(peft / "bases" / base, tmp_path / "out", **options)
    ours = load_file(tmp_path / "out" / "model.safetensors")
    theirs = load_file(peft / case / "expected" / "model.safetensors")
    before = load_file(peft / "bases" / base / "model.safetensors")
    assert ours.keys() == theirs.keys()
    assert any(not np.array_equal(theirs[name], before[name]) for name in before)
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-6, err_msg=name)
    for key in ("vocab_size", "tie_word_embeddings"):
        assert config_of(tmp_path / "out")[key] == config_of(peft / case / "expected")[key]


def test_an_adapter_on_a_tied_embedding_leaves_the_head_as_it_was(peft, cli, tmp_path):
    adapter = peft / "tied-embedding" / "adapter"
    base = peft / "bases" / "tied"
    done = cli("checkpoint", "convert", base, tmp_path / "out", "--merge-adapter", adapter)
    assert done.code == 0 and "tie_word_embeddings" in done.out
    before = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    factors = load_file(adapter / "adapter_model.safetensors")
    a, b = (factors[f"base_model.model.model.embed_tokens.lora_embedding_{x}"] for x in "AB")
    after = load_file(tmp_path / "out" / "model.safetensors")
    assert np.array_equal(after["lm_head.weight"], before)
    assert np.array_equal(after["model.embed_tokens.weight"], before + 2.5 * (b @ a).T)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False


def test_experts_that_peft_read_the_other_way_before_0_19(tmp_path):
    weight = np.zeros((2, 2, 2), np.float32)
    a = np.array([[1, 2], [3, 4]], np.float32)
    b = np.array([[1, 10], [100, 1000]], np.float32)
    write_safetensors(tmp_path / "in" / "model.safetensors", {"q.down_proj": weight})
    (tmp_path / "in" / "config.json").write_text('{"model_type": "olmoe"}')
    product = np.array([[[1, 2], [100, 200]], [[30, 40], [3000, 4000]]], np.float32)
    for version, expected in {"0.18.1": product.swapaxes(1, 2), "0.19.0": product}.items():
        config = {"r": 1, "lora_alpha": 1, "target_parameters": ["down_proj"]}
        adapter = write_adapter(tmp_path, {A: a, B: b}, **config, peft_version=version)
        checkpoint.convert(tmp_path / "in", tmp_path / version, merge_adapter=adapter, sync=False)
        assert_holds(tmp_path / version, {"q.down_proj": np.ascontiguousarray(expected)})


def write_adapter(tmp_path, arrays, **config):
    write_safetensors(tmp_path / "lora" / "adapter_model.safetensors", arrays)
    stated = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps(stated))
    return tmp_path / "lora"


def numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(np.float32)


@pytest.fixture
def base(tmp_path):
    write_safetensors(tmp_path / "in" / "model.safetensors", {"q.weight": numbers(6, 4)})
    return tmp_path / "in"


FACTORS = {A: numbers(2, 4), B: numbers(6, 2)}


@pytest.mark.parametrize(
    ("arrays", "config", "words"),
    [
        ({}, {"peft_type": "IA3"}, "'IA3'"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({}, {"use_something_new": True}, "use_something_new"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication"),
        ({}, {"r": 4}, "gives 'q' the rank 4"),
        ({}, {"r": 0}, "not a sound adapter configuration"),
        ({}, {"lora_alpha": "16"}, "not a sound adapter configuration"),
        ({}, {"rank_pattern": {"(": 2}}, "no regular expression"),
        ({}, {"use_dora": True}, "use_dora"),
        ({B: None}, {}, "lacks its lora_B.weight"),
        ({B: numbers(5, 2)}, {}, "[5, 2] does not fit 'q.weight' of shape [6, 4]"),
        ({B: numbers(0)}, {}, "is empty"),
        ({B: numbers(6, 2) * np.nan}, {}, "holds NaN"),
        ({"base_model.model.q.lora_E": numbers(2, 1)}, {}, "q.lora_E' is unknown"),
        ({"base_model.model.k.lora_A.weight": numbers(2, 4)}, {}, "has no 'k.weight'"),
        ({"base_model.model.norm.weight": numbers(4)}, {}, "has no 'norm.weight'"),
        ({"base_model.model.q.lora_B.bias": numbers(6)}, {}, "has no 'q.bias'"),
    ],
)
def test_what_cannot_be_folded_is_named(base, cli, tmp_path, arrays, config, words):
    kept = {name: array for name, array in (FACTORS | arrays).items() if array is not None}
    adapter = write_adapter(tmp_path, kept, **config)
    said = cli("checkpoint", "convert", base, tmp_path / "out", "--merge-adapter", adapter).refusal
    assert words in said and not (tmp_path / "out").exists()


def test_a_trainers_folder_and_one_without_its_configuration(base, tmp_path):
    adapter = write_adapter(tmp_path, FACTORS)
    write_safetensors(adapter / "optimizer.safetensors", {"step": numbers(1)})
    checkpoint.convert(base, tmp_path / "out", merge_adapter=adapter, sync=False)
    assert_holds(tmp_path / "out", {"q.weight": numbers(6, 4) + 2 * FACTORS[B] @ FACTORS[A]})
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"adapter_config\.json is missing"):
        checkpoint.convert(base, tmp_path / "again", merge_adapter=adapter)


def test_the_adapter_is_not_copied_to_where_it_would_apply_twice(base, tmp_path):
    shutil.copytree(write_adapter(tmp_path, FACTORS), base, dirs_exist_ok=True)
    checkpoint.convert(base, tmp_path / "out", merge_adapter=base, sync=False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def test_the_output_never_replaces_the_adapter(base, tmp_path):
    adapter = write_adapter(tmp_path, FACTORS)
    with pytest.raises(CheckpointError, match="would change the source"):
        checkpoint.convert(base, adapter, merge_adapter=adapter, overwrite=True)


def test_an_untied_head_of_another_name_is_left_alone(tmp_path):
    arrays = {"embed_in.weight": numbers(4, 6), "embed_out.weight": numbers(4, 6)}
    base = write_safetensors(tmp_path / "in" / "model.safetensors", arrays).parent
    config = {"architectures": ["GPTNeoXForCausalLM"], "tie_word_embeddings": False}
    (base / "config.json").write_text(json.dumps(config))
    factors = {"embed_in.lora_embedding_A": FACTORS[A], "embed_in.lora_embedding_B": FACTORS[B]}
    checkpoint.convert(base, tmp_path / "out", merge_adapter=write_adapter(tmp_path, factors))
    merged = arrays["embed_in.weight"] + 2 * (FACTORS[B] @ FACTORS[A]).T
    assert_holds(tmp_path / "out", arrays | {"embed_in.weight": merged})


def test_an_interrupted_merge_is_not_resumed_with_another_adapter(base, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"merge_adapter": write_adapter(tmp_path, FACTORS), "sync": False}
    for output, alpha in (("same", 4), ("changed", 6)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checker, "reads_back", interrupt)
            checkpoint.convert(base, tmp_path / output, **options)
        config = {"r": 2, "lora_alpha": alpha}
        (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps(config))
        done = checkpoint.convert(base, tmp_path / output, **options)
        assert bool(done.bytes_resumed) == (output == "same")
        merged = numbers(6, 4) + alpha // 2 * FACTORS[B] @ FACTORS[A]
        assert_holds(tmp_path / output, {"q.weight": merged})


def test_a_quantized_base_is_widened_first(tmp_path):
    arrays = {"q.weight": numbers(6, 4).astype(ml_dtypes.float8_e4m3fn)}
    arrays["q.weight_scale"] = np.array(0.5, np.float32)
    base = write_safetensors(tmp_path / "in" / "model.safetensors", arrays)
    options = {"merge_adapter": write_adapter(tmp_path, FACTORS), "sync": False}
    with pytest.raises(CheckpointError, match=r"'q\.weight' is quantized; add --cast"):
        checkpoint.convert(base, tmp_path / "out", **options)
    checkpoint.convert(base, tmp_path / "out", cast="fp32", **options)
    assert_holds(tmp_path / "out", {"q.weight": numbers(6, 4) / 2 + 2 * FACTORS[B] @ FACTORS[A]})


def test_it_merges_on_the_side_of_a_map_that_has_its_names(base, tmp_path):
    turn = TensorMap([{"from": "q.weight", "to": "wq", "axes": "a b -> b a"}])
    options = {"merge_adapter": write_adapter(tmp_path, FACTORS), "sync": False}
    merged = numbers(6, 4) + 2 * FACTORS[B] @ FACTORS[A]
    checkpoint.convert(base, tmp_path / "before", tensor_map=turn, **options)
    assert_holds(tmp_path / "before", {"wq": np.ascontiguousarray(merged.T)})
    checkpoint.convert(base, tmp_path / "turned", tensor_map=turn, sync=False)
    checkpoint.convert(
        tmp_path / "turned", tmp_path / "after", tensor_map=turn.inverse(), **options
    )
    assert_holds(tmp_path / "after", {"q.weight": merged})


def test_a_convolution(tmp_path):
    weight = numbers(3, 4, 2, 2)
    base = write_safetensors(tmp_path / "in" / "model.safetensors", {"q.weight": weight})
    factors = {A: numbers(2, 4, 2, 2), B: numbers(3, 2, 1, 1)}
    checkpoint.convert(base, tmp_path / "out", merge_adapter=write_adapter(tmp_path, factors))
    update = np.einsum("or,rihw->oihw", factors[B][:, :, 0, 0], factors[A])
    assert_holds(tmp_path / "out", {"q.weight": weight + 2 * update})


def test_dora_in_small_slabs_keeps_to_the_memory_cap(tmp_path):
    weight = numbers(1024, 1000)
    base = write_safetensors(tmp_path / "in" / "model.safetensors", {"q.weight": weight})
    lengths = np.abs(numbers(1024)) + 1
    factors = {A: numbers(2, 1000), B: numbers(1024, 2), "q.lora_magnitude_vector": lengths}
    adapter = write_adapter(tmp_path, factors, use_dora=True)
    tracemalloc.start()
    checkpoint.convert(base, tmp_path / "out", merge_adapter=adapter, max_memory="16MB", sync=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000
    summed = weight + 2 * factors[B] @ factors[A]
    expected = summed * (lengths / np.linalg.norm(summed, axis=1))[:, None]
    np.testing.assert_allclose(checkpoint.open(tmp_path / "out").read("q.weight"), expected, 1e-5)


def test_the_command_in_the_docs(peft, tmp_path, monkeypatch, cli):
    shutil.copytree(peft / "bases" / "llama", tmp_path / "model")
    shutil.copytree(peft / "plain" / "adapter", tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    assert run_commands_of("adapters.md", cli) == 1
    assert checkpoint.diff("merged", peft / "plain" / "expected").same
