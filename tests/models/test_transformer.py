import json

import pytest

from steplens import SteplensError
from steplens.cluster import Transformer
from tests.cluster.models import DEEPSEEK_V3, LLAMA_8B, MIXTRAL

TINY = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "vocab_size": 500}
GROUPED = TINY | {"intermediate_size": 96, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("config", "total", "active"),
    [(LLAMA_8B, 8.03, 8.03), (MIXTRAL, 46.7, 12.9), (DEEPSEEK_V3, 671, 37.5)],
)
def test_parameters_equal_the_published_counts(config, total, active):
    model = Transformer.from_config(config)
    counts = model.parameters / 1e9, model.active_parameters / 1e9
    assert counts == pytest.approx((total, active), rel=0.003)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", GROUPED | {"head_dim": 32}),
        ("gpt2", TINY),
        *((ungated, GROUPED) for ungated in ("arcee", "jais2", "nanochat", "apertus")),
        ("gpt_neox", TINY | {"intermediate_size": 96}),
        *((family, GROUPED) for family in ("gemma2", "qwen3", "olmo2", "granite", "starcoder2")),
        ("falcon", TINY | {"multi_query": False}),
        ("qwen3_moe", GROUPED | EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]}),
    ],
)
def test_parameters_equal_the_matrices_that_transformers_builds(family, settings, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    matrices = [p for name, p in built.named_parameters() if p.ndim > 1 and "wpe" not in name]
    assert Transformer.from_config(tmp_path).parameters == sum(p.numel() for p in matrices)


def test_flops_follow_palm():
    model = Transformer.from_config(LLAMA_8B)
    multiplied = 8_029_995_008 - 128256 * 4096
    assert model.flops_per_token(8192) == 6 * multiplied + 12 * 32 * 4096 * 8192


def test_only_a_window_on_every_layer_counts():
    windowed = LLAMA_8B | {"sliding_window": 1024}
    assert Transformer.from_config({"text_config": windowed}).window == 1024
    assert Transformer.from_config(windowed | {"use_sliding_window": False}).window is None
    assert Transformer.from_config(windowed | {"layer_types": ["full_attention"]}).window is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA_8B, indent=2), encoding, newline="\r\n")
    assert Transformer.from_config(path).parameters == 8_029_995_008


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ("{}", "hidden_size"),
        (json.dumps(LLAMA_8B | {"vocab_size": "many"}), "vocab_size"),
        (json.dumps(LLAMA_8B | {"num_hidden_layers": -1}), "num_hidden_layers"),
        (json.dumps(LLAMA_8B | {"num_key_value_heads": 5}), "kv_heads"),
        (json.dumps(LLAMA_8B | {"is_encoder_decoder": True}), "is_encoder_decoder"),
        (json.dumps(LLAMA_8B | {"mamba_d_state": 16}), "mamba_d_state"),
        (json.dumps(MIXTRAL | {"num_experts_per_tok": 9}), "active_experts"),
    ],
)
def test_a_bad_config_names_the_file_and_the_field(tmp_path, text, named):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(SteplensError, match=rf"c\.json: .*{named}"):
        Transformer.from_config(tmp_path / "c.json")
