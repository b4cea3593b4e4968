"""Runs converted models in Megatron Core, on the CPU, and converts its checkpoints back.

    PYTHONPATH=.:MEGATRON python benchmarks/conventions/in_megatron.py

MEGATRON is a folder with megatron-core 0.16. Its own layers run, as Transformer Engine needs a GPU.
"""

import math
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from models import TOKENS, check, config_of, main
from torch.nn import functional

from scripts.make_megatron_fixtures import without_cuda

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
FAMILIES += ("deepseek_v3", "gpt_oss", "gemma")
PLAIN = {"torch.save": True}


def settings_for(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of Megatron's config that say what the Hugging Face config does."""
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    family = config["model_type"]
    settings = {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config["head_dim"],
        "layernorm_epsilon": config["rms_norm_eps"],
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": functional.silu,
        "add_bias_linear": family == "gpt_oss",
        "add_qkv_bias": family.startswith("qwen2"),
        "qk_layernorm": family.startswith(("qwen3", "deepseek")),
        "use_cpu_initialization": True,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if "num_experts_per_tok" in config:
        settings |= {
            "num_moe_experts": 4,
            "moe_router_topk": config["num_experts_per_tok"],
            "moe_ffn_hidden_size": config.get("moe_intermediate_size", config["intermediate_size"]),
            "moe_router_load_balancing_type": "none",
            "moe_shared_expert_intermediate_size": config.get("shared_expert_intermediate_size"),
            "moe_shared_expert_gate": family == "qwen2_moe",
        }
    if family == "gpt_oss":
        settings |= {"activation_func": quick_gelu, "softmax_type": "learnable"}
        settings |= {"activation_func_clamp_value": 7.0, "glu_linear_offset": 1.0}
    if family == "gemma":
        settings["activation_func"] = partial(functional.gelu, approximate="tanh")
    if family == "deepseek_v3":
        settings |= {key: config[key] for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        settings |= {
            "multi_latent_attention": True,
            "qk_head_dim": config["qk_nope_head_dim"],
            "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
            "kv_channels": config["v_head_dim"],
            "rope_type": "rope",
            "rotary_scaling_factor": 1,
            "moe_layer_freq": [0, 1, 1],
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_shared_expert_intermediate_size": 2 * config["moe_intermediate_size"],
        }
    return settings


class Megatron:
    def __init__(self, config: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.transformer import MLATransformerConfig, TransformerConfig

        settings = settings_for(config)
        kind = MLATransformerConfig if "kv_lora_rank" in settings else TransformerConfig
        own = kind(**settings)
        self.is_gemma = config["model_type"] == "gemma"
        # Its own norms cannot be zero-centered.
        variant = ["local", "one-centered"] if self.is_gemma else ["local"]
        self.convert_options = {"variant": variant, "vocab": 128}
        self.back_options = {"variant": variant}
        self.metadata = metadata
        self.vocab = config["vocab_size"]
        self.model = GPTModel(
            own,
            gpt_layer_specs.get_gpt_decoder_block_spec(own, False, normalization="RMSNorm"),
            vocab_size=128,
            max_sequence_length=64,
            position_embedding_type="rope",
            share_embeddings_and_output_weights=config["tie_word_embeddings"],
        ).eval()
        if self.is_gemma:
            # Megatron Bridge's Gemma adds this to the core's model.
            scale = math.sqrt(own.hidden_size)
            self.model.embedding.register_forward_hook(lambda _, __, output: output * scale)

    def load(self, folder: Path) -> None:
        from megatron.core import dist_checkpointing

        state = dist_checkpointing.load(self.model.sharded_state_dict(), str(folder))
        assert (state.pop("checkpoint_version"), state.pop("iteration")) == (3.0, 0)
        self.model.load_state_dict(state)

    def logits(self) -> torch.Tensor:
        count = TOKENS.shape[1]
        hidden = torch.ones(1, 1, count, count, dtype=torch.bool).triu(1)
        return self.model(TOKENS, torch.arange(count)[None], hidden)[0, :, : self.vocab]

    def save(self, folder: Path) -> Path:
        from megatron.core import dist_checkpointing

        folder.mkdir()
        if self.metadata == PLAIN:
            torch.save(self.model.state_dict(), folder / "model.pt")
            return folder
        dist_checkpointing.save(self.model.sharded_state_dict(metadata=self.metadata), str(folder))
        return folder


def _allow_narrow_values() -> None:
    """Latent attention tells its core the widths, which only Transformer Engine's takes."""
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    plain = DotProductAttention.__init__

    def start(self: Any, *, k_channels: int = 0, v_channels: int = 0, **others: Any) -> None:
        plain(self, **others)

    DotProductAttention.__init__ = start
    for name in ("TELinear", "TEColumnParallelLinear", "Linear"):
        setattr(multi_latent_attention, name, type(name, (), {}))


def run(family: str, label: str) -> dict[str, Any]:
    config = config_of(family)
    # These other ways to save are read, but not written.
    for way, metadata in (("singletons", {"singleton_local_shards": True}), ("plain", PLAIN)):
        other = Megatron(config, metadata)
        other.convert_options["variant"] = other.convert_options["variant"][1:]
        assert check(f"{label}, {way}", "megatron", config, other)["is_right"]
    return check(label, "megatron", config, Megatron(config))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    without_cuda()
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    _allow_narrow_values()

    with tempfile.TemporaryDirectory() as scratch:
        torch.distributed.init_process_group(
            "gloo", f"file://{scratch}/store", rank=0, world_size=1
        )
        parallel_state.initialize_model_parallel()
        random.CudaRNGStatesTracker.fork = mock.MagicMock()
        main(__doc__, {f"megatron {name}": partial(run, name) for name in FAMILIES})
