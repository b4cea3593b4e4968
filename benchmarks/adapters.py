"""Checks `--merge-adapter` against peft, on small random models.

    pip install peft
    python benchmarks/adapters.py [--record] [CASE...]

For each case, peft saves a random adapter, steplens folds it into the saved base, and transformers
loads the result. Its logits are compared with those of the unmerged peft model, and its weights
with those of peft's own merge. `--record` keeps the files for tests/checkpoint/test_adapters.py.
"""

import argparse
import copy
import json
import tarfile
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from safetensors.torch import load_file

from steplens import checkpoint

FIXTURE = Path(__file__).resolve().parents[1] / "tests" / "checkpoint" / "adapters.tar.xz"
SIZES = {
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
MOE = {"num_hidden_layers": 1, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "num_hidden_layers": 1}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 1}),
    "gpt2": ("gpt2", {"max_position_embeddings": 8, "num_hidden_layers": 1}),
    "mixtral": ("mixtral", MOE | {"num_local_experts": 3}),
    # Its fused gate and up projections are square.
    "qwen3-moe": ("qwen3_moe", MOE | {"num_experts": 3, "moe_intermediate_size": 4}),
    # Its down projections are square, and all its experts are transposed.
    "gpt-oss": ("gpt_oss", MOE | {"num_local_experts": 3, "intermediate_size": 8}),
}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EMBEDDINGS = ["embed_tokens", "lm_head"]


class Case(NamedTuple):
    model: str
    options: dict[str, Any]
    vocabulary: int | None = None
    is_tie_broken: bool = False
    """peft's own merge is not the model that was trained, so only the logits are compared."""


CASES = {
    "plain": Case("llama", {"target_modules": "all-linear"}),
    "patterns": Case(
        "llama",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"v_proj": 3, r"layers\.1\.mlp\..*": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 11, "proj": 99, "v_proj": 1},
        },
    ),
    "rslora": Case("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 3}}),
    "dora": Case("llama", {"use_dora": True, "target_modules": ["q_proj", "up_proj", *EMBEDDINGS]}),
    "embeddings": Case("llama", {"target_modules": EMBEDDINGS}),
    "saved": Case("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "resized": Case("llama", {"modules_to_save": EMBEDDINGS}, vocabulary=15),
    "resized-lora": Case("llama", {"target_modules": EMBEDDINGS}, vocabulary=15),
    "tokens": Case("llama", {"trainable_token_indices": [7, 3]}),
    "biases": Case("biased", {"bias": "all", "lora_bias": True}),
    "conv1d": Case("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "lm_head"]}),
    "conv1d-dora": Case("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "tied-layers": Case("tied", {}),
    "tied-tokens": Case("tied", {"trainable_token_indices": {"embed_tokens": [7, 3]}}),
    "tied-embedding": Case("tied", {"target_modules": ["embed_tokens"]}, is_tie_broken=True),
    "tied-head": Case("tied", {"target_modules": ["lm_head"]}, is_tie_broken=True),
    "tied-saved": Case("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied-resized": Case("tied", {"target_modules": EMBEDDINGS}, 15, is_tie_broken=True),
    "tied-kept": Case("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-kept-lora": Case(
        "tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None, True
    ),
    "mixtral": Case("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "mixtral-modules": Case("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "qwen3-moe": Case(
        "qwen3-moe",
        {
            "target_modules": [],
            "target_parameters": [*EXPERTS, "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 1},
        },
    ),
    "qwen3-moe-square": Case("qwen3-moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "gpt-oss": Case("gpt-oss", {"target_modules": "all-linear", "target_parameters": EXPERTS}),
    "gpt-oss-square": Case("gpt-oss", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
}


def randomize(parameters: Any) -> None:
    """Sixteenths, which compress well."""
    for parameter in parameters:
        parameter.data.copy_(torch.randint(-8, 9, parameter.shape) / 16)


def base_model(name: str, folder: Path) -> Any:
    kind, sizes = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model.parameters())
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def check(name: str, root: Path) -> tuple[float, float | None]:
    """The largest difference from peft in the logits, and in the merged weights."""
    case = CASES[name]
    base = root / "bases" / case.model
    model = base_model(case.model, base)
    if case.vocabulary:
        model.resize_token_embeddings(case.vocabulary, mean_resizing=False)
    options = {"r": 2, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | copy.deepcopy(case.options)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    randomize(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    adapted.save_pretrained(root / name / "adapter")
    tokens = torch.tensor([[1, 7, 3, 11, 5]])
    expected = adapted(tokens).logits

    output = root / "merged" / name
    checkpoint.convert(base, output, merge_adapter=root / name / "adapter", sync=False)
    merged, loading = transformers.AutoModelForCausalLM.from_pretrained(
        output, output_loading_info=True, experts_implementation="eager"
    )
    if any(loading.values()):
        raise SystemExit(f"{name}: {loading}")
    logits = (merged(tokens).logits - expected).abs().max().item()
    if case.is_tie_broken:
        return logits, None
    adapted.merge_and_unload().save_pretrained(root / name / "expected")
    theirs = load_file(root / name / "expected" / "model.safetensors")
    ours = load_file(output / "model.safetensors")
    return logits, max((ours[key] - theirs[key]).abs().max().item() for key in theirs)


def record(root: Path) -> None:
    with tarfile.open(FIXTURE, "w:xz") as archive:
        for path in sorted(root.rglob("*")):
            if path.name == "adapter_config.json":
                stated = json.loads(path.read_text()) | {"base_model_name_or_path": "base"}
                path.write_text(json.dumps(stated))
            is_kept = path.suffix == ".safetensors" or path.stem in ("config", "adapter_config")
            if is_kept and "merged" not in path.parts:
                member = tarfile.TarInfo(str(path.relative_to(root)))
                member.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(member, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"peft {peft.__version__}, transformers {transformers.__version__}")
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases:
            logits, weights = check(name, Path(scratch))
            shown = "differ by design" if weights is None else f"{weights:.1e}"
            print(f"{name:18} logits {logits:.1e}  weights {shown}")
            worst = max(worst, logits, weights or 0)
        if args.record:
            record(Path(scratch))
    raise SystemExit(0 if worst < 1e-4 else "a difference is over 1e-4")


if __name__ == "__main__":
    main()
