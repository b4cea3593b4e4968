"""Runs converted models in MaxText, on the CPU, and converts its checkpoints back.

    PYTHONPATH=.:MAXTEXT/src:EXTRA python benchmarks/conventions/in_maxtext.py

MAXTEXT is a checkout, and EXTRA a folder with Flax and what else its models import. Its data
loaders, TPU kernels and cloud libraries are replaced by stand-ins, and nothing asks for a cluster.
"""

import abc
import importlib.machinery
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "cpu", "DECOUPLE_GCLOUD": "TRUE"}

import jax
import numpy as np
import orbax.checkpoint as ocp
import torch
from models import LLAMA3_ROPE, TOKENS, check, config_of, main

UNUSED = ("google.cloud", "grain", "tensorflow", "datasets", "pathwaysutils", "tokamax", "drjax")
UNUSED += ("tiktoken", "sentencepiece", "PIL", "maxtext.kernels", "maxtext.common.grain_utility")
# The name of each model's own config, and changes to the Hugging Face one.
MODELS = {
    "llama": ("llama3-8b", {}),
    "llama 3.1": ("llama3.1-8b", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral-7b", {}),
    "mixtral": ("mixtral-8x7b", {}),
    "qwen2": ("qwen2.5-7b", {}),
    "qwen3": ("qwen3-0.6b", {}),
    "qwen3_moe": ("qwen3-30b-a3b", {}),
    "deepseek_v3": ("deepseek3-671b", {}),
    "deepseek_v3 without q_a": ("deepseek3-671b", {"q_lora_rank": None}),
    "gpt_oss": ("gpt-oss-20b", {}),
    "gemma": ("gemma-2b", {}),
    "gemma2": ("gemma2-2b", {}),
    "gemma3_text": ("gemma3-4b", {}),
}


class _StandIns:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_unused = any(f"{name}.".startswith(f"{each}.") for each in UNUSED)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_unused else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        module = type(sys)(spec.name)
        module.__getattr__ = lambda name: _stand_in(name)
        return module

    def exec_module(self, module: Any) -> None:
        pass


class _Anything(abc.ABCMeta):
    def __getattr__(cls, name: str) -> Any:
        return _stand_in(name)

    def __getitem__(cls, _: object) -> Any:
        return cls


def _stand_in(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if name.startswith("is_"):
        return lambda *_: False
    return _Anything(name, (), {"__init__": mock.Mock(return_value=None)})


def settings_for(config: dict[str, Any]) -> dict[str, Any]:
    family = config["model_type"]
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    settings = {
        "base_emb_dim": config["hidden_size"],
        "base_mlp_dim": config["intermediate_size"],
        "base_num_query_heads": config["num_attention_heads"],
        "base_num_kv_heads": config["num_key_value_heads"],
        "base_num_decoder_layers": config["num_hidden_layers"] // (2 if family == "gemma2" else 1),
        "head_dim": config["head_dim"],
        "vocab_size": config["vocab_size"],
        "normalization_layer_epsilon": config["rms_norm_eps"],
        "rope_max_timescale": int(rope["rope_theta"]),
        "rope_linear_scaling_factor": 1.0,
    }
    if "num_experts_per_tok" in config:
        width = config.get("moe_intermediate_size", config["intermediate_size"])
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": width}
        settings |= {"sparse_matmul": False, "megablox": False}
        settings |= {"base_mlp_dim": width} if family != "deepseek_v3" else {}
    if family in ("deepseek_v3", "gpt_oss"):
        settings |= {"rope_factor": 1, "max_position_embeddings": 64}
        settings["original_max_position_embeddings"] = 64
    if family == "deepseek_v3":
        same = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        settings |= {key: config[key] for key in (*same, "routed_scaling_factor")}
        settings |= {"q_lora_rank": config["q_lora_rank"] or 0}
        settings |= {"first_num_dense_layers": 1, "shared_experts": 2}
    return settings


class MaxText:
    def __init__(self, name: str, config: dict[str, Any], is_scanned: bool) -> None:
        import maxtext
        from flax import linen
        from maxtext.configs import pyconfig
        from maxtext.models import models
        from maxtext.utils import maxtext_utils

        self.convert_options = {} if is_scanned else {"variant": "unscanned"}
        own = pyconfig.initialize(
            ["", str(Path(maxtext.__file__).with_name("configs") / "base.yml")],
            model_name=name,
            override_model_config=True,
            hardware="cpu",
            skip_jax_distributed_system=True,
            enable_checkpointing=False,
            log_config=False,
            scan_layers=is_scanned,
            attention="dot_product",
            dtype="float32",
            matmul_precision="highest",
            per_device_batch_size=1,
            max_target_length=TOKENS.shape[1],
            max_prefill_predict_length=4,
            **settings_for(config),
        )
        mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(own), own.mesh_axes)
        self.model = models.transformer_as_linen(own, mesh, quant=None)
        abstract = linen.unbox(maxtext_utils.get_abstract_param(self.model, own))
        here = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        self.params = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here),
            {"params": abstract["params"]},
        )

    def load(self, folder: Path) -> None:
        from maxtext.common import checkpointing

        self.params = checkpointing.load_params_from_path(str(folder), self.params, 1)

    def logits(self) -> torch.Tensor:
        tokens = TOKENS.numpy()
        positions = np.arange(tokens.shape[1])[None]
        segments = np.ones_like(tokens)
        run = jax.jit(partial(self.model.apply, enable_dropout=False))
        rngs = dict.fromkeys(("params", "dropout", "aqt"), jax.random.key(0))
        return torch.tensor(np.asarray(run(self.params, tokens, positions, segments, rngs=rngs)[0]))

    def save(self, folder: Path) -> Path:
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)
        ocp.Checkpointer(handler).save(folder, {"params": self.params, "step": 0})
        return folder


def run(model: str, is_scanned: bool, label: str) -> dict[str, Any]:
    name, changes = MODELS[model]
    config = config_of(model.split()[0], **changes)
    return check(label, "maxtext", config, MaxText(name, config, is_scanned))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.meta_path.insert(0, _StandIns())
    from maxtext.layers import decoders, nnx_decoders

    # MaxText rounds a tied output layer to bfloat16, which would hide smaller errors.
    for module in (decoders, nnx_decoders):
        module.attend_on_embedding = lambda states, table, *_: states @ table.T
    cases = {
        f"maxtext {model}, {word}": partial(run, model, word == "scanned")
        for model in MODELS
        for word in ("scanned", "unscanned")
    }
    main(__doc__, cases)
