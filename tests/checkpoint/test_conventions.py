"""`--to`, against what torchtitan, Megatron and MaxText saved of the same models."""

import json
import lzma
import zlib

import ml_dtypes
import numpy as np
import pytest

from steplens import checkpoint
from steplens.checkpoint import CheckpointError, TensorMap
from tests.checkpoint import samples
from tests.checkpoint.recorded_layouts import LAYOUTS, seeded_weight
from tests.checkpoint.samples import assert_holds, assert_same

RECORDS = json.loads(lzma.decompress(LAYOUTS.read_bytes()))
LLAMA = RECORDS["megatron llama"]
QUICK = {"sync": False}


def weights_of(record, dtype=np.float32, salt=""):
    return {n: seeded_weight(salt + n, shape).astype(dtype) for n, shape in record["hf"].items()}


def write_model(folder, record, arrays=None, **changes):
    arrays = weights_of(record) if arrays is None else arrays
    samples.write_safetensors(folder / "model.safetensors", arrays)
    (folder / "config.json").write_text(json.dumps(record["config"] | changes))
    return folder


def in_memory(path, to, config, **options):
    """The checkpoint's tensors in another convention."""
    tensor_map = TensorMap.for_model(config, to, **options)
    shapes = {name: entry.shape for name, entry in checkpoint.open(path).entries.items()}
    names = [name for name, shape in tensor_map.plan(shapes).shapes.items() if shape]
    return dict(zip(names, checkpoint.restore(path, names, tensor_map=tensor_map), strict=True))


def assert_recorded(arrays, record):
    found = {
        name: [list(a.shape), zlib.crc32(np.ascontiguousarray(a))] for name, a in arrays.items()
    }
    assert found == record["own"]


@pytest.mark.parametrize("label", RECORDS)
def test_the_framework_saved_the_same_tensors_and_they_come_back(label, tmp_path):
    record = RECORDS[label]
    weights = weights_of(record, ml_dtypes.bfloat16)
    source = write_model(tmp_path / "hf", record, weights)
    checkpoint.convert(
        source, tmp_path / "there", "dcp", to=record["to"], **record["options"], **QUICK
    )
    opened = checkpoint.open(tmp_path / "there")
    tensors = [name for name, entry in opened.entries.items() if entry.shape]
    assert_recorded({name: opened.read(name).astype(np.float32) for name in tensors}, record)
    checkpoint.convert(opened, tmp_path / "back", to="hf", **record["back_options"], **QUICK)
    assert_holds(tmp_path / "back", weights)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("megatron deepseek_v3", "maxtext deepseek_v3, scanned"),
        ("maxtext gpt_oss, unscanned", "megatron gpt_oss"),
        ("maxtext llama, scanned", "maxtext llama, unscanned"),
        ("torchtitan 0.2 qwen3_moe", "torchtitan 0.5 qwen3_moe"),
    ],
)
def test_between_two_trainers(first, second, tmp_path):
    old = RECORDS[first]
    new = RECORDS[second]
    source = write_model(tmp_path / "hf", old)
    checkpoint.convert(source, tmp_path / "first", to=old["to"], **old["options"], **QUICK)
    assert_recorded(in_memory(tmp_path / "first", new["to"], source, **new["options"]), new)


def test_an_output_for_serving(tmp_path, cli):
    config = write_model(tmp_path / "hub", LLAMA, dtype="bfloat16", quantization_config={"a": 1})
    (config / "tokenizer.json").write_text("{}")
    (config / "notes.txt").write_text("not the model's")
    titan = in_memory(write_model(tmp_path / "hf", LLAMA), "torchtitan", config, variant="0.2")
    state = {
        "model": {f"_orig_mod.{name}": array for name, array in titan.items()},
        "optimizer": {"state": {name: {"exp_avg": array} for name, array in titan.items()}},
        "dataloader": {f"dp_rank_{rank}": b"position" for rank in range(3)},
        "train_state": {"step": np.array(5)},
    }
    source = samples.write_dcp(tmp_path / "step-5", state, ranks=3)
    out = tmp_path / "out"
    done = cli("checkpoint", "convert", source, out, "--to", "hf", "--config", config, "--json")
    assert_holds(out, weights_of(LLAMA))
    assert {path.name for path in out.iterdir()} == {
        *("model.safetensors", "config.json", "tokenizer.json")
    }
    stated = {"dtype": "float32", "architectures": ["LlamaForCausalLM"]}
    assert json.loads((out / "config.json").read_text()) == LLAMA["config"] | stated
    kinds = {note["kind"]: note["count"] for note in json.loads(done.out)["notes"]}
    assert kinds["training_state"] == len(titan) + 4
    assert cli("checkpoint", "diff", source, out, "--to", "hf").code == 0


def test_megatrons_own_files_are_written(tmp_path):
    checkpoint.convert(
        write_model(tmp_path / "hf", LLAMA), tmp_path / "out", to="megatron", **QUICK
    )
    assert checkpoint.open(tmp_path / "out" / "common.pt").read("checkpoint_version") == 3.0
    backends = json.loads((tmp_path / "out" / "metadata.json").read_text())
    assert backends["sharded_backend"] == "torch_dist"
    key = "decoder.layers.mlp.linear_fc2._extra_state/shard_1_2"
    assert checkpoint.open(tmp_path / "out").read(key) == [None]
    into_megatron = TensorMap.for_model(tmp_path / "hf", "megatron")
    found = checkpoint.diff(tmp_path / "hf", tmp_path / "out", tensor_map=into_megatron)
    assert [each.name for each in found.differences] == ["common.pt"]
    checkpoint.convert(tmp_path / "out", tmp_path / "titan", to="torchtitan", **QUICK)
    assert not {"common.pt", "metadata.json"} & {p.name for p in (tmp_path / "titan").iterdir()}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_by_default_both_of_megatrons_kinds_of_layer_find_their_norms(family, tmp_path):
    record = RECORDS[f"megatron {family}"]
    source = write_model(tmp_path / "hf", record)
    checkpoint.convert(source, tmp_path / "out", to="megatron", vocab=128, **QUICK)
    opened = checkpoint.open(tmp_path / "out")
    assert_recorded({name: opened.read(name) for name in record["own"]}, record)
    fused = in_memory(source, "megatron", source, variant="te")
    assert set(record["own"]) != set(fused) < set(opened)
    checkpoint.convert(opened, tmp_path / "back", to="hf", **QUICK)
    assert_holds(tmp_path / "back", weights_of(record))


def test_large_layers_of_a_scan_are_each_read_once(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
    config = LLAMA["config"] | sizes | {"num_attention_heads": 4, "head_dim": 64}
    widths = {56: 512, 72: 256, 24: 128, 96: 96}
    shapes = {
        name.replace(".0.", f".{layer}."): [widths[size] for size in shape]
        for name, shape in LLAMA["hf"].items()
        for layer in range(6)
        if ".1." not in name
    }
    record = {"hf": shapes, "config": config}
    weights = weights_of(record)
    source = write_model(tmp_path / "hf", record, weights)
    done = checkpoint.convert(source, tmp_path / "out", to="maxtext", max_memory="32MB", **QUICK)
    assert done.bytes_read < 1.1 * sum(array.nbytes for array in weights.values())
    ups = [weights[f"model.layers.{layer}.mlp.up_proj.weight"].T for layer in range(6)]
    found = checkpoint.open(tmp_path / "out").read("params.params.decoder.layers.mlp.wi_1.kernel")
    assert_same(found, np.stack(ups, axis=1))


def test_a_large_transpose_into_orbax_reads_its_source_once(tmp_path, monkeypatch):
    monkeypatch.setattr("steplens.checkpoint.mapping.mapped._MAX_REGION_BYTES", 100_000)
    table = samples.numbered(3003, 64)
    source = samples.write_dcp(tmp_path / "in", {"a": table})
    transpose = TensorMap([{"from": "a", "to": "b", "axes": "x y -> y x"}])
    options = {"tensor_map": transpose, "max_memory": "4MB", **QUICK}
    done = checkpoint.convert(source, tmp_path / "out", "orbax", **options)
    assert done.bytes_read < 1.1 * table.nbytes
    assert_holds(tmp_path / "out", {"b": np.ascontiguousarray(table.T)})


def with_moments(weights, first, second):
    state = {
        name: {"exp_avg": first[name], "exp_avg_sq": second[name], "step": np.array(9.0)}
        for name in weights
    }
    groups = [{"lr": 0.5, "params": list(weights)}]
    return {"model": weights, "optimizer": {"state": state, "param_groups": groups}}


@pytest.mark.parametrize(
    ("label", "pattern"),
    [
        ("torchtitan 0.5 llama", "optimizer.state.{}.exp_avg_sq"),
        ("megatron mixtral", "optimizer.state.exp_avg_sq.{}"),
    ],
)
def test_moments_follow_their_weights(label, pattern, tmp_path):
    record = RECORDS[label]
    # The second moments have the values that the framework's weights were recorded with.
    state = with_moments(*(weights_of(record, salt=salt) for salt in ("w", "m", "")))
    checkpoint.save(tmp_path / "in", state)
    options = {"config": record["config"], **QUICK}
    checkpoint.convert(
        tmp_path / "in", tmp_path / "out", to=record["to"], **record["options"], **options
    )
    opened = checkpoint.open(tmp_path / "out")
    assert_recorded({name: opened.read(pattern.format(name)) for name in record["own"]}, record)
    checkpoint.convert(opened, tmp_path / "back", "dcp", to="hf", **options)
    # Megatron keeps no step for each weight.
    drop = ["*.step"] if record["to"] == "megatron" else []
    differences = checkpoint.diff(tmp_path / "in", tmp_path / "back", drop=drop).differences
    assert [each.name for each in differences if not each.name.endswith("params")] == []


def test_the_moments_of_a_scaled_weight_are_those_of_its_gradient(tmp_path):
    state = with_moments(*(weights_of(LLAMA, salt=salt) for salt in "wmv"))
    checkpoint.save(tmp_path / "in", state)
    found = in_memory(tmp_path / "in", "maxtext", LLAMA["config"], variant="unscanned")
    old = state["optimizer"]["state"]["model.layers.1.self_attn.q_proj.weight"]
    # The weight is divided by the root of 12, so its gradient is multiplied by that.
    for moment, slot, factor in (("mu", "exp_avg", 12**0.5), ("nu", "exp_avg_sq", 12)):
        new = found[f"opt_state.0.{moment}.params.decoder.layers_1.self_attention.query.kernel"]
        np.testing.assert_allclose(new, factor * old[slot].T.reshape(72, 6, 12), rtol=1e-6)


def test_torchtitan_03_trains_a_fused_matrix_that_it_saves_apart(tmp_path):
    record = RECORDS["torchtitan 0.5 llama"]
    checkpoint.save(tmp_path / "in", with_moments(*[weights_of(record)] * 3))
    found = in_memory(tmp_path / "in", "torchtitan", record["config"], variant="0.3")
    fused = "layers.0.attention.qkv_linear.wqkv.weight"
    assert "layers.0.attention.qkv_linear.wq.weight" in found and fused not in found
    assert zlib.crc32(found[f"optimizer.state.{fused}.exp_avg"]) == record["own"][fused][1]


def test_load_takes_the_layout_of_the_state(tmp_path):
    record = RECORDS["torchtitan 0.2 deepseek_v3"]
    source = write_model(tmp_path / "hf", record)
    state = {
        "model": {name: np.ones(shape, np.float32) for name, (shape, _) in record["own"].items()}
    }
    checkpoint.load(source, state, tensor_map=TensorMap.for_model(source, "torchtitan"))
    assert_recorded(state["model"], record)


def test_layers_that_predict_further_tokens(tmp_path):
    record = RECORDS["megatron deepseek_v3"]
    weights = weights_of(record)
    last = {n.replace(".2.", ".3.", 1): s for n, s in record["hf"].items() if "layers.2." in n}
    last |= {f"model.layers.3.{n}.weight": [40] for n in ("enorm", "hnorm", "shared_head.norm")}
    weights |= weights_of({"hf": last | {"model.layers.3.eh_proj.weight": [40, 80]}})
    weights["model.layers.3.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.3.shared_head.head.weight"] = weights["lm_head.weight"]
    source = write_model(tmp_path / "hf", record, weights, num_nextn_predict_layers=1)
    for to, name in (("torchtitan", "mtp_layers.0.enorm"), ("megatron", "mtp.layers.0.enorm")):
        checkpoint.convert(source, tmp_path / to, to=to, **QUICK)
        found = checkpoint.open(tmp_path / to).read(f"{name}.weight")
        assert_same(found, weights["model.layers.3.enorm.weight"])
        checkpoint.convert(tmp_path / to, tmp_path / f"{to}-back", to="hf", **QUICK)
        assert_holds(tmp_path / f"{to}-back", weights)
    with pytest.raises(CheckpointError, match=r"MaxText has no place for 'model\.layers\.3\."):
        checkpoint.convert(source, tmp_path / "maxtext", to="maxtext")


def test_gemma_3_beside_its_vision_tower(tmp_path):
    record = RECORDS["maxtext gemma3_text, scanned"]
    weights = {f"language_model.{name}": array for name, array in weights_of(record).items()}
    weights["vision_tower.head.weight"] = samples.numbered(2, 2)
    source = samples.write_safetensors(tmp_path / "in.safetensors", weights)
    config = {"model_type": "gemma3", "text_config": record["config"]}
    with pytest.raises(CheckpointError, match=r"no place for 'vision_tower\.head\.weight'"):
        checkpoint.convert(source, tmp_path / "out", to="hf", config=config)
    checkpoint.convert(
        source, tmp_path / "out", to="hf", config=config, drop="vision_tower", **QUICK
    )
    assert_holds(tmp_path / "out", weights_of(record))
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (written["model_type"], written["architectures"]) == (
        "gemma3_text",
        ["Gemma3ForCausalLM"],
    )


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("arrays", "changes", "options", "message"),
    [
        (
            {"model.layers.0.extra": samples.numbered(3)},
            {},
            {},
            "no place for 'model.layers.0.extra'",
        ),
        ({}, {"num_hidden_layers": 1}, {}, "no place for 'model.layers.1."),
        ({}, {"num_hidden_layers": 3}, {}, "lacks 'model.layers.2.input_layernorm.weight'"),
        ({UP: None}, {}, {}, f"lacks '{UP}'"),
        (
            {UP: samples.numbered(56, 71)},
            {},
            {},
            rf"'{UP}' is \[56, 71\], where .* gives \[56, 72\]",
        ),
        ({}, {"num_key_value_heads": 3}, {}, r"k_proj.weight' is \[24, 72\]"),
        ({}, {"vocab_size": 90}, {}, r"embed_tokens.weight' is \[96, 72\]"),
        ({}, {"tie_word_embeddings": True}, {}, "ties 'lm_head.weight' to .* but they differ"),
        ({}, {"model_type": "qwen2"}, {}, "torchtitan has no qwen2 model"),
        (
            {"model.layers.0.k_scale": np.array(1, np.float32)},
            {},
            {"to": "hf"},
            "no place for .*k_scale",
        ),
        ({}, {"attention_bias": True}, {}, "torchtitan cannot give a llama biases"),
        ({}, {"mlp_bias": True}, {"to": "maxtext"}, "MaxText cannot give a llama biases"),
        ({}, {"attention_bias": True}, {"to": "megatron"}, "biases on only these matrices"),
        ({}, {"model_type": "gemma2", "num_hidden_layers": 3}, {"to": "maxtext"}, "an odd number"),
        ({}, {"model_type": "phi3"}, {}, "describes a 'phi3'"),
        ({}, {}, {"variant": "0.1"}, "'0.1' is no variant here"),
        ({}, {}, {"vocab": 128}, "pads no embedding"),
        ({}, {}, {"to": "megatron", "vocab": 64}, "no padding for the 96 tokens"),
        ({}, {}, {"to": "nemo"}, "'nemo' is no convention"),
        ({}, {}, {"to": None, "variant": "0.3"}, "--variant only serves --to"),
        ({}, {}, {"tensor_map": TensorMap()}, "leave out that or --map"),
        ({}, {}, {"config": "nowhere.json"}, "nowhere.json"),
        ({}, {}, {"select": "lm_head.weight"}, "are not those of a llama"),
        (
            {"optimizer.flat": samples.numbered(9)},
            {},
            {},
            "'optimizer.flat' cannot follow any one weight",
        ),
        (
            {UP: np.ones((56, 72), ml_dtypes.float8_e4m3fn), f"{UP}_scale": np.ones(1, np.float32)},
            *({}, {}, "is quantized, and --to moves plain weights; add --cast bf16"),
        ),
    ],
)
def test_what_does_not_fit_stops_it_first(tmp_path, arrays, changes, options, message):
    weights = {n: array for n, array in (weights_of(LLAMA) | arrays).items() if array is not None}
    source = write_model(tmp_path / "hf", LLAMA, weights, **changes)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.convert(source, tmp_path / "out", **{"to": "torchtitan", **options})
    assert not list(tmp_path.glob("*out*"))


def test_a_window_that_the_target_lacks_is_a_warning(tmp_path):
    source = write_model(tmp_path / "hf", RECORDS["megatron mistral"], sliding_window=16)
    for to, count in (("torchtitan", 1), ("maxtext", 1), ("megatron", 0)):
        notes = checkpoint.convert(source, tmp_path / to, to=to, dry_run=True).notes
        assert sum("another model beyond 16 tokens" in note.message for note in notes) == count


def test_a_model_under_a_trainers_state(tmp_path):
    checkpoint.save(tmp_path / "in", {"state": {"model": weights_of(LLAMA), "epoch": 2}})
    checkpoint.convert(tmp_path / "in", tmp_path / "out", to="hf", config=LLAMA["config"], **QUICK)
    assert_holds(tmp_path / "out", weights_of(LLAMA))


def test_a_routing_bias_that_the_target_lacks_must_be_zero(tmp_path):
    record = RECORDS["torchtitan 0.3 qwen3_moe"]
    source = write_model(tmp_path / "hf", record)
    titan = in_memory(source, "torchtitan", source, variant="0.3")
    titan["layers.1.moe.expert_bias_E"][2] = 0.01
    checkpoint.save(tmp_path / "in", titan)
    options = {"to": "hf", "config": source, **QUICK}
    with pytest.raises(CheckpointError, match=r"pass --drop '\*\.expert_bias_E'"):
        checkpoint.convert(tmp_path / "in", tmp_path / "out", **options)
    checkpoint.convert(tmp_path / "in", tmp_path / "out", drop="*.expert_bias_E", **options)
    assert_holds(tmp_path / "out", weights_of(record))


TITAN_TO_HF = {r"attention\.w([qkvo])\.": r"self_attn.\1_proj.", "^layers": "model.layers"}


@pytest.mark.parametrize(
    ("label", "rename", "message"),
    [
        ("torchtitan 0.2 llama", TITAN_TO_HF, "rotary heads differently; pass --to hf"),
        ("torchtitan 0.2 gpt_oss", TITAN_TO_HF, "experts differently"),
        ("torchtitan 0.2 qwen3", TITAN_TO_HF, None),
        ("torchtitan 0.2 llama", {"^": "model."}, None),
        ("megatron qwen2", {"self_attention.linear_qkv": "self_attn.qkv_proj"}, "join their"),
        (
            "maxtext qwen3, unscanned",
            {"self_attention.query.kernel": "self_attn.q_proj.weight"},
            "axes",
        ),
    ],
)
def test_a_renaming_between_layouts_that_differ_is_refused(label, rename, message, tmp_path):
    arrays = {name: np.zeros(1, np.float32) for name in RECORDS[label]["own"]}
    source = samples.write_safetensors(tmp_path / "in.safetensors", arrays)
    if message is None:
        done = checkpoint.convert(source, tmp_path / "out", rename=rename, dry_run=True)
        assert any(row.name.startswith("model.layers.0.") for row in done.rows)
    else:
        with pytest.raises(CheckpointError, match=message):
            checkpoint.convert(source, tmp_path / "out", rename=rename)


def megatrons_own(name, tmp_path, **changes):
    """A job's folder from scripts/make_megatron_fixtures.py, and the config of its model."""
    folder = samples.unpack(samples.HERE / "megatron" / f"{name}.tar.xz", tmp_path / name)
    config = {"model_type": "qwen2", "vocab_size": 15, "hidden_size": 8, "intermediate_size": 12}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    return folder, config | {"num_hidden_layers": 4} | changes


def test_megatrons_rank_folders_become_a_model(tmp_path):
    folder, config = megatrons_own("llama", tmp_path)
    checkpoint.convert(folder / "torch", tmp_path / "out", to="hf", config=config, **QUICK)
    ours = checkpoint.open(tmp_path / "out")
    theirs = checkpoint.open(folder / "expected.safetensors")
    assert len(ours) == 3 + 4 * 12
    assert_same(ours.read("lm_head.weight"), theirs.read("output_layer.weight")[:15])
    groups = theirs.read("decoder.layers.self_attention.linear_qkv.weight")[3].reshape(2, 4, 2, 8)
    assert_same(ours.read("model.layers.3.self_attn.k_proj.weight"), groups[:, 2].reshape(4, 8))
    with pytest.raises(
        CheckpointError, match="trained with 4 attention heads, but the config has 2"
    ):
        wrong = config | {"num_attention_heads": 2, "num_key_value_heads": 1}
        checkpoint.convert(folder / "torch", tmp_path / "wrong", to="hf", config=wrong)


def test_the_moments_of_megatrons_distributed_optimizer_follow(tmp_path):
    folder, config = megatrons_own("optimizer", tmp_path, num_hidden_layers=2)
    options = {"to": "hf", "config": config, "rank_state": "drop", **QUICK}
    checkpoint.convert(folder / "torch_dist", tmp_path / "out", "dcp", **options)
    opened = checkpoint.open(tmp_path / "out")
    names = [name.removeprefix("model.") for name in opened if name.startswith("model.")]
    assert len(names) == 3 + 2 * 12
    # That job made each first moment twice its weight.
    for name in names:
        assert_same(
            opened.read(f"optimizer.state.{name}.exp_avg"), 2 * opened.read(f"model.{name}")
        )


def test_megatrons_arguments_tell_what_its_names_do_not(tmp_path):
    source = write_model(tmp_path / "hf", LLAMA)
    stored = in_memory(source, "megatron", source)
    arguments = {"rotary_interleaved": True, "apply_layernorm_1p": True}
    checkpoint.save(tmp_path / "in", stored | {"args": arguments})
    checkpoint.convert(tmp_path / "in", tmp_path / "out", to="hf", config=source, **QUICK)
    opened = checkpoint.open(tmp_path / "out")
    before = weights_of(LLAMA)
    assert_same(opened.read("model.norm.weight"), before["model.norm.weight"] + 1)
    heads = before[key := "model.layers.1.self_attn.k_proj.weight"].reshape(2, 12, 72)
    assert_same(opened.read(key), np.hstack([heads[:, 0::2], heads[:, 1::2]]).reshape(24, 72))


def test_a_compressed_scan_is_not_decoded_for_each_layer(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    stack = np.random.default_rng(0).random((300, 12, 90), np.float32)
    orbax.PyTreeCheckpointer(use_ocdbt=False).save(tmp_path / "in", {"stack": stack})
    unstack = TensorMap([{"from": "stack", "to": "layer.{n}", "axes": "a n b -> b a"}])
    options = {"tensor_map": unstack, "max_memory": "256KiB", **QUICK}
    done = checkpoint.convert(tmp_path / "in", tmp_path / "out", "safetensors", **options)
    assert_holds(tmp_path / "out", {f"layer.{n}": stack[:, n].T for n in range(12)})
    assert done.bytes_read < 2.1 * stack.nbytes


def test_an_adapter_and_quantized_weights_go_through(tmp_path):
    weights = weights_of(LLAMA)
    key = "model.layers.0.self_attn.q_proj"
    stored = weights[f"{key}.weight"].astype(ml_dtypes.float8_e4m3fn)
    scaled = {f"{key}.weight": stored, f"{key}.weight_scale": np.full(1, 2, np.float32)}
    source = write_model(tmp_path / "hf", LLAMA, weights | scaled)
    first = np.eye(2, 72, dtype=np.float32)
    lora = {f"base_model.model.{key}.lora_A.weight": first}
    lora[f"base_model.model.{key}.lora_B.weight"] = np.ones((72, 2), np.float32)
    samples.write_safetensors(tmp_path / "lora" / "adapter_model.safetensors", lora)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps(settings))
    checkpoint.convert(source, tmp_path / "titan", to="torchtitan", cast="float32", **QUICK)
    options = {"to": "hf", "merge_adapter": tmp_path / "lora", **QUICK}
    checkpoint.convert(tmp_path / "titan", tmp_path / "out", **options)
    merged = 2 * stored.astype(np.float32) + first.sum(axis=0)
    assert_holds(tmp_path / "out", weights | {f"{key}.weight": merged})
