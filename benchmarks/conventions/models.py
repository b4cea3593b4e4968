"""Small random models in transformers, and the check that each other framework is put through."""

import argparse
import json
import lzma
import multiprocessing
import tempfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers

from steplens import checkpoint
from tests.checkpoint.recorded_layouts import LAYOUTS, seeded_weight

TOKENS = torch.randint(0, 96, (1, 12), generator=torch.Generator().manual_seed(0))
MAX_LOGIT_ERROR = 2e-4
_BASE = {
    "vocab_size": 96,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
_GEMMA = {"tie_word_embeddings": True, "query_pre_attn_scalar": 12, "sliding_window": 64}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
CONFIGS = {
    "llama": {"hidden_size": 72},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {},
    "qwen2_moe": {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "deepseek_v3": {
        **_EXPERTS,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 6,
        "n_routed_experts": 4,
        "n_shared_experts": 2,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 20,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 4,
        "v_head_dim": 14,
        "head_dim": 4,
        "routed_scaling_factor": 1.0,
    },
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 128,
        "num_hidden_layers": 4,
    },
    "gemma": {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"},
    "gemma2": {**_GEMMA, "num_hidden_layers": 4, "hidden_size": 60, "query_pre_attn_scalar": 10},
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 14,
        "hidden_size": 36,
        "rope_parameters": dict.fromkeys(
            ("full_attention", "sliding_attention"), _BASE["rope_parameters"]
        ),
    },
}


class Framework(Protocol):
    """One model in another framework."""

    convert_options: Mapping[str, Any]

    def load(self, folder: Path) -> None:
        """Loads a checkpoint as the framework does."""

    def logits(self) -> torch.Tensor:
        """The logits for `TOKENS`."""

    def save(self, folder: Path) -> Path:
        """Saves the model as the framework does, and gives the checkpoint's folder."""


def config_of(family: str, **changes: Any) -> dict[str, Any]:
    return {"model_type": family, **_BASE, **CONFIGS[family], **changes}


def save_random_model(config: Mapping[str, Any], folder: Path) -> None:
    """Has transformers save a model, and gives each tensor in the file values from its name."""
    from safetensors.numpy import load_file, save_file

    made = transformers.AutoConfig.for_model(**config)
    transformers.AutoModelForCausalLM.from_config(made).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    weights = {name: seeded_weight(name, array.shape) for name, array in saved.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def logits_in_transformers(folder: Path) -> torch.Tensor:
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(found.values()), found
    with torch.no_grad():
        return model(TOKENS).logits[0]


def _quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


# transformers runs in a process that has none of the patches which the others need on a CPU.
CLEAN = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quiet)


def check(label: str, to: str, config: Mapping[str, Any], framework: Framework) -> dict[str, Any]:
    """Runs a model in both frameworks, and brings the other's own checkpoint back."""
    with tempfile.TemporaryDirectory() as scratch:
        first, there, own, back = (Path(scratch, name) for name in ("hf", "there", "own", "back"))
        CLEAN.submit(save_random_model, config, first).result()
        expected = CLEAN.submit(logits_in_transformers, first).result()
        checkpoint.convert(first, there, to=to, sync=False, **framework.convert_options)
        framework.load(there)
        with torch.no_grad():
            error = float((framework.logits() - expected).abs().max() / expected.abs().max())
        own = framework.save(own)
        options = getattr(framework, "back_options", {})
        checkpoint.convert(own, back, to="hf", config=first, sync=False, **options)
        again = float((CLEAN.submit(logits_in_transformers, back).result() - expected).abs().max())
        differences = checkpoint.diff(first, back).differences
        largest = max((each.max_abs or 0 for each in differences), default=0)
        returned = f"within {largest:.0e}" if differences else "bit for bit"
        print(f"{label:<42} logits within {error:.0e}; back {returned}", flush=True)
        return {
            "is_right": max(error, again) < MAX_LOGIT_ERROR and largest < 1e-6,
            "to": to,
            "options": framework.convert_options,
            "back_options": options,
            "config": config,
            "hf": {name: entry.shape for name, entry in checkpoint.open(first).entries.items()},
            "own": _tensors(checkpoint.open(own)),
        }


def _tensors(opened: checkpoint.Checkpoint) -> dict[str, Any]:
    arrays = {name: opened.read(name) for name, entry in opened.entries.items() if entry.shape}
    return {name: [a.shape, zlib.crc32(np.ascontiguousarray(a))] for name, a in arrays.items()}


def main(description: str | None, cases: Mapping[str, Callable[[str], dict[str, Any]]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="parts of the labels of the cases to run")
    parser.add_argument("--record", action="store_true", help="keep the layouts for the tests")
    args = parser.parse_args()
    chosen = [label for label in cases if not args.only or any(p in label for p in args.only)]
    results = {label: cases[label](label) for label in chosen}
    if wrong := [label for label, result in results.items() if not result.pop("is_right")]:
        raise SystemExit(f"wrong: {', '.join(wrong)}")
    if args.record:
        before = json.loads(lzma.decompress(LAYOUTS.read_bytes())) if LAYOUTS.exists() else {}
        LAYOUTS.write_bytes(lzma.compress(json.dumps(before | results, sort_keys=True).encode()))
