"""Megatron-LM's own saves, which scripts/make_megatron_fixtures.py made."""

import pickle
import re
import shutil
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, DamageError
from tests.checkpoint.samples import HERE, assert_same, run_commands_of, unpack

ITERATION = "torch/iter_0000007"
TRACKER = "torch/latest_checkpointed_iteration.txt"
FILE = "model_optim_rng.pt"
FC1 = "decoder.layers.mlp.linear_fc1.weight"


@pytest.fixture
def saved(tmp_path):
    return lambda name: unpack(HERE / "megatron" / f"{name}.tar.xz", tmp_path / name)


def weights_of(path):
    opened = checkpoint.open(path)
    tensors = (name for name, entry in opened.entries.items() if entry.kind == "tensor")
    return {n: opened.read(n) for n in tensors if not n.startswith(("optimizer", "rng_state"))}


def assert_equal_weights(path, expected):
    ours = weights_of(path)
    theirs = weights_of(expected)
    assert ours.keys() == theirs.keys() and len(ours) >= 10
    for name, array in theirs.items():
        assert_same(ours[name], array)


@pytest.mark.parametrize("name", ["llama", "gpt", "mixtral", "grouped", "deepseek", "optimizer"])
def test_rank_folders_read_as_pytorch_reads_torch_dist(saved, cli, tmp_path, name):
    folder = saved(name)
    assert_equal_weights(folder / "torch", folder / "expected.safetensors")
    assert cli("checkpoint", "verify", folder / "torch").code == 0
    options = {"rank_state": "drop", "max_memory": "64KiB", "sync": False}
    checkpoint.convert(folder / "torch", tmp_path / "out", "safetensors", **options)
    assert_equal_weights(tmp_path / "out", folder / "expected.safetensors")


def test_a_model_from_before_megatron_core(saved):
    torch = pytest.importorskip("torch")
    whole = saved("legacy-whole") / "torch"
    assert_equal_weights(saved("legacy") / "torch", whole)
    assert weights_of(whole).keys() == weights_of(saved("gpt") / "expected.safetensors").keys()
    layers = load(torch, whole / "iter_0000007/mp_rank_00" / FILE)["model"]["language_model"]
    for old, new in {
        "input_norm.bias": "self_attention.linear_qkv.layer_norm_bias",
        "post_attention_norm.weight": "mlp.linear_fc1.layer_norm_weight",
        "self_attention.dense.bias": "self_attention.linear_proj.bias",
    }.items():
        found = checkpoint.open(whole).read(f"decoder.layers.{new}", 1)
        assert_same(found, layers["encoder"][f"layers.1.{old}"].numpy())


def test_flattened_moments_get_their_weights_shapes(saved):
    folder = saved("optimizer")
    opened = checkpoint.open(folder / "torch_dist")
    for name, weight in weights_of(folder / "expected.safetensors").items():
        assert_same(opened.read(name), weight)
        assert_same(opened.read(f"optimizer.state.exp_avg.{name}"), 2 * weight)
        assert_same(opened.read(f"optimizer.state.exp_avg_sq.{name}"), weight**2)
    assert [each.name for each in checkpoint.verify(opened).unchecked] == ["common.pt"]
    (shard := folder / "torch_dist/iter_0000007/__3_0.distcp").write_bytes(b"")
    problems = checkpoint.verify(folder / "torch_dist").problems
    assert any(p.name.startswith("optimizer.state") and shard.name in p.message for p in problems)


def test_the_arguments_are_values(saved):
    folder = saved("optimizer")
    for path in (folder / "torch", folder / "torch_dist/iter_0000007/common.pt"):
        opened = checkpoint.open(path)
        found = [opened.read(f"args.{key}") for key in ("num_layers", "swiglu", "params_dtype")]
        assert found == [2, True, "float32"] and opened.read("iteration") == 7
    opened = checkpoint.open(folder / "torch")
    assert [note.kind for note in opened.notes] == ["unnamed_state"]
    assert "optimizer.buckets.0.(torch.float32, torch.float32).exp_avg.rank1" in opened


@pytest.mark.parametrize("text", [b"7\n", b"\xef\xbb\xbf7\r\n", b" 0000007 ", b"release"])
def test_the_tracker_picks_the_iteration(saved, text):
    folder = saved("gpt")
    (folder / "torch/iter_0000009/mp_rank_00_000").mkdir(parents=True)
    if text == b"release":
        (folder / ITERATION).rename(folder / "torch/release")
    (folder / TRACKER).write_bytes(text)
    assert checkpoint.open(folder / "torch").read("iteration") == 7


@pytest.mark.parametrize(
    ("text", "words"), [("8", "names iter_0000008, which is missing"), ("", "no iteration")]
)
def test_a_tracker_that_leads_nowhere(saved, cli, text, words):
    folder = saved("gpt")
    (folder / TRACKER).write_text(text)
    assert words in cli("checkpoint", "list", folder / "torch").refusal


@pytest.mark.parametrize(
    ("name", "rank", "lost"),
    [
        ("llama", "mp_rank_01_000", rf"{FC1}\[0:1, 6:12, 0:8\]"),
        ("mixtral", "mp_rank_00_001", r"experts.linear_fc2.weight\[0:1, 2:4, 0:8, 0:3\]"),
    ],
)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_lost_rank_is_named_with_what_it_held(saved, cli, tmp_path, name, rank, lost, is_cut):
    folder = saved(name)
    if is_cut:
        (path := folder / ITERATION / rank / FILE).write_bytes(path.read_bytes()[:-100])
    else:
        shutil.rmtree(folder / ITERATION / rank)
    problems = checkpoint.verify(folder / "torch").problems
    assert all(f"{rank}/{FILE} is" in problem.message for problem in problems)
    assert any(re.search(lost, f"{p.name}{box}") for p in problems for box in boxes(p.message))
    done = cli("checkpoint", "convert", folder / "torch", tmp_path / "out", "--format=dcp")
    assert rank in done.refusal and not (tmp_path / "out").exists()
    norm = "decoder.final_layernorm.weight"
    expected = checkpoint.open(folder / "expected.safetensors").read(norm)
    assert_same(checkpoint.open(folder / "torch").read(norm), expected)


def boxes(message):
    return re.findall(r"\[[^]]*\]", message)


def test_a_lost_stage_and_folders_of_another_job_are_refused(saved):
    folder = saved("gpt")
    stray = shutil.copytree(
        folder / ITERATION / "mp_rank_00_000", folder / ITERATION / "mp_rank_00"
    )
    with pytest.raises(CheckpointError, match="is not of a job with tp=2, pp=2"):
        checkpoint.open(folder / "torch")
    assert [note.kind for note in checkpoint.open(stray).notes] == ["one_rank"]
    for name in ("mp_rank_00", "mp_rank_00_000", "mp_rank_01_000"):
        shutil.rmtree(folder / ITERATION / name)
    with pytest.raises(DamageError, match=r"mp_rank_00_000.*all of its pipeline stage"):
        checkpoint.open(folder / "torch")


def load(torch, path):
    """Loads one of the fixtures, without the enums that only Megatron has."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if np.__version__.startswith("1."):
                module = module.replace("numpy._core", "numpy.core")
            return str if module.startswith("megatron") else super().find_class(module, name)

    module = SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
    return torch.load(path, pickle_module=module, weights_only=False)


def rewrite(folder, change):
    torch = pytest.importorskip("torch")
    for number, path in enumerate(sorted((folder / ITERATION).glob(f"*/{FILE}"))):
        change(state := load(torch, path), number, torch)
        torch.save(state, path)
    return folder / "torch"


def test_the_names_of_transformer_engine(saved):
    def rename(state, _, torch):
        model = {"decoder.layers.0.mlp._extra_state": torch.ones(3, dtype=torch.uint8)}
        for name, value in state["model"].items():
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            model[re.sub(r"local_experts\.(\d)\.(.*weight)", r"\2\1", name)] = value
        state["model"] = model

    folder = saved("mixtral")
    expected = weights_of(folder / "expected.safetensors")
    norm = expected.pop("decoder.layers.mlp.linear_fc1.layer_norm_weight")
    expected["decoder.layers.pre_mlp_layernorm.weight"] = norm
    found = weights_of(rewrite(folder, rename))
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], array) for name, array in expected.items())


def test_weights_that_are_views_of_one_buffer_and_files_without_arguments(saved):
    def pack(state, _, torch):
        del state["args"]
        weights = {name: w for name, w in state["model"].items() if w is not None}
        flat = torch.cat([weight.flatten() for weight in weights.values()])
        parts = flat.split([weight.numel() for weight in weights.values()])
        state["model"] = {
            n: part.view_as(weights[n]) for n, part in zip(weights, parts, strict=True)
        }

    folder = saved("optimizer")
    assert_equal_weights(rewrite(folder, pack), folder / "expected.safetensors")
    kinds = {note.kind for note in checkpoint.open(folder / "torch").notes}
    assert "inferred_shape" in kinds and "copies_differ" not in kinds


def test_what_is_not_known_to_be_equal_or_cut_is_not_passed_over(saved):
    def add(state, number, torch):
        state["model"]["mixer.A_log"] = torch.full([2], float(number))
        state["model"]["mlp.experts.linear_fc1.weight"] = torch.full([4, 2], float(number))
        state["model"]["decoder.final_layernorm.weight"] += number

    folder = saved("optimizer")
    opened = checkpoint.open(rewrite(folder, add))
    assert opened.read("mixer.A_log.rank1").tolist() == [1, 1] and "mixer.A_log" not in opened
    assert opened.entries["mlp.experts.linear_fc1.weight.rank0"].shape == (4, 2)
    notes = {note.kind: note.message for note in opened.notes}
    assert "mixer.A_log" in notes["unknown_split"] and "final_layernorm" in notes["copies_differ"]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt", lambda number: {"iteration": number}, "is of iteration 1"),
        ("gpt", lambda _: {"model": {"fc.weight": Namespace()}}, "'fc.weight' in"),
        ("legacy", lambda _: {"checkpoint_version": 1.0}, "before checkpoint version 2"),
        ("gpt", lambda _: {"args": Namespace(tensor_model_parallel_size=1 << 40)}, "it claims"),
    ],
)
def test_files_that_cannot_be_joined(saved, cli, name, changes, words):
    path = rewrite(saved(name), lambda state, number, _: state.update(changes(number)))
    assert words in cli("checkpoint", "list", path).refusal


def test_a_model_that_was_exported_beside_the_folders_is_what_is_read(saved):
    folder = saved("gpt")
    for place in ("torch", ITERATION):
        shutil.copy(folder / "expected.safetensors", folder / place / "model.safetensors")
        assert checkpoint.open(folder / place).format == "safetensors"


def test_the_commands_in_the_docs(saved, tmp_path, monkeypatch, cli):
    (saved("llama") / "torch").rename(tmp_path / "megatron-run")
    ranks = unpack(HERE / "rank_files" / "torch-2.13.tar.xz", tmp_path / "global_step_40")
    (ranks / "fsdp2").rename(ranks / "actor")
    monkeypatch.chdir(tmp_path)
    assert run_commands_of("checkpoint-sources.md", cli) == 3
